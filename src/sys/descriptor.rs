//! What a target's descriptor is open on, found out without touching the file.

use std::ffi::CString;

use super::proc::{self, Status, Task};
use crate::model::resource::OpenFile;
use crate::model::text::printable_bytes;

/// One of a thread's descriptors.
#[derive(Clone, Copy)]
pub struct Descriptor {
    task: Task,
    pub number: i32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileKind {
    /// Or a block device.
    Regular {
        size: u64,
    },
    Pipe,
    Socket,
    Zero,
    Random,
    Null,
    /// Such as a terminal.
    Other,
}

/// `struct statx` of `linux/stat.h`, which musl's bindings lack.
#[repr(C)]
#[derive(Default)]
struct Statx {
    before_mode: [u32; 7],
    mode: u16,
    inode: u64,
    size: u64,
    before_device: [u64; 10],
    device: [u32; 2],
    rest: [u64; 15],
}

impl Task {
    pub fn descriptor(self, number: i32) -> Descriptor {
        Descriptor { task: self, number }
    }
}

impl Descriptor {
    /// Those that a thread has open, up to a number that can be gone through in milliseconds.
    pub fn all(task: Task) -> impl Iterator<Item = Self> {
        const MOST: usize = 1024;
        let numbers = proc::numbered_entries(&task.path("fd")).take(MOST);
        numbers.map(move |number| task.descriptor(number))
    }

    /// A plain `stat` could wait for a FUSE server that is itself waiting for the sampler.
    pub fn kind(self) -> Option<FileKind> {
        const DONT_SYNC: i32 = 0x4000;
        const TYPE_AND_SIZE: u32 = 0x201;
        let path = CString::new(self.task.path(&format!("fd/{}", self.number))).ok()?;
        let mut status = Statx::default();
        // SAFETY: the path is a C string, and `Statx` has the size of what the kernel writes.
        let result = unsafe {
            let (path, status) = (path.as_ptr(), &raw mut status);
            libc::syscall(libc::SYS_statx, -1, path, DONT_SYNC, TYPE_AND_SIZE, status)
        };
        let kind = match (u32::from(status.mode) & libc::S_IFMT, status.device) {
            (libc::S_IFREG | libc::S_IFBLK, _) => FileKind::Regular { size: status.size },
            (libc::S_IFIFO, _) => FileKind::Pipe,
            (libc::S_IFSOCK, _) => FileKind::Socket,
            (libc::S_IFCHR, [1, 3]) => FileKind::Null,
            (libc::S_IFCHR, [1, 5 | 7]) => FileKind::Zero,
            (libc::S_IFCHR, [1, 8 | 9]) => FileKind::Random,
            _ => FileKind::Other,
        };
        (result == 0).then_some(kind)
    }

    /// What `/proc` calls it.
    pub fn name(self) -> OpenFile {
        let Ok(link) = std::fs::read_link(self.task.path(&format!("fd/{}", self.number))) else {
            return OpenFile::Unknown(self.number);
        };
        let name = printable_bytes(link.as_os_str().as_encoded_bytes());
        let inode = |text: &str| text.trim_matches(['[', ']']).parse().unwrap_or(0);
        match name.split_once(':') {
            Some(("pipe", rest)) => OpenFile::Pipe(inode(rest)),
            Some(("socket", rest)) => OpenFile::Socket(inode(rest)),
            Some(("anon_inode", kind)) => {
                OpenFile::Anonymous(kind.trim_matches(['[', ']']).to_owned(), self.number)
            }
            _ => OpenFile::Path(name),
        }
    }

    pub fn is_nonblocking(self) -> bool {
        let flags =
            (self.info()).and_then(|info| i32::from_str_radix(info.field("flags")?, 8).ok());
        flags.is_some_and(|flags| flags & libc::O_NONBLOCK != 0)
    }

    pub fn position(self) -> Option<u64> {
        self.info()?.number("pos")
    }

    fn info(self) -> Option<Status> {
        Status::read(&self.task.path(&format!("fdinfo/{}", self.number))).ok()
    }
}

const _: () = assert!(size_of::<Statx>() == 256);
