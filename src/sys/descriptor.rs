//! What a target's descriptor is open on, found out without touching the file.

use std::ffi::CString;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use super::proc::{self, Status, Task};
use crate::model::resource::OpenFile;
use crate::model::text::printable_bytes;
use crate::model::waits::FileId;

/// One of a thread's descriptors.
#[derive(Clone, Copy)]
pub struct Descriptor {
    pub task: Task,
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

/// The kinds of socket whose other end can be found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
    Unix,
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
    file_system: [u32; 2],
    rest: [u64; 14],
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
        Self::listed(task).take(MOST)
    }

    /// However many there are.
    pub fn listed(task: Task) -> impl Iterator<Item = Self> + use<> {
        proc::numbered_entries(&task.path("fd")).map(move |number| task.descriptor(number))
    }

    pub fn kind(self) -> Option<FileKind> {
        self.identity().map(|(kind, _)| kind)
    }

    /// A plain `stat` could wait for a FUSE server that is itself waiting for the sampler.
    pub fn identity(self) -> Option<(FileKind, FileId)> {
        const DONT_SYNC: i32 = 0x4000;
        const TYPE_INODE_AND_SIZE: u32 = 0x301;
        let path = CString::new(self.link()).ok()?;
        let mut status = Statx::default();
        // SAFETY: the path is a C string, and `Statx` has the size of what the kernel writes.
        let result = unsafe {
            let (path, status) = (path.as_ptr(), &raw mut status);
            libc::syscall(
                libc::SYS_statx,
                -1,
                path,
                DONT_SYNC,
                TYPE_INODE_AND_SIZE,
                status,
            )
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
        let [major, minor] = status.file_system.map(u64::from);
        let (device, inode) = (major << 20 | minor, status.inode);
        (result == 0).then_some((kind, FileId { device, inode }))
    }

    /// Whether it is open for reading, and for writing.
    pub fn access(self) -> (bool, bool) {
        let mode = std::fs::symlink_metadata(self.link()).map_or(0, |link| link.mode());
        (mode & libc::S_IRUSR != 0, mode & libc::S_IWUSR != 0)
    }

    pub fn protocol(self) -> Option<Protocol> {
        let (path, mut name) = (CString::new(self.link()).ok()?, [0u8; 32]);
        // SAFETY: both names are C strings, and the kernel writes at most the size that it is given.
        unsafe {
            let (attribute, value) = (c"system.sockprotoname", name.as_mut_ptr().cast());
            libc::getxattr(path.as_ptr(), attribute.as_ptr(), value, name.len());
        }
        match &name[..3] {
            b"TCP" | b"MPT" => Some(Protocol::Tcp),
            b"UDP" => Some(Protocol::Udp),
            b"UNI" => Some(Protocol::Unix),
            _ => None,
        }
    }

    /// What `/proc` calls it.
    pub fn name(self) -> OpenFile {
        let Ok(link) = std::fs::read_link(self.link()) else {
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

    /// The process that a pidfd stands for.
    pub fn pid(self) -> Option<i32> {
        self.info()?.number("Pid")
    }

    /// All of its `fdinfo`, which lists its locks, or the members of an epoll set.
    pub fn info_text(self) -> Option<String> {
        const MOST_BYTES: u64 = 16 << 20;
        let file = std::fs::File::open(self.task.path(&format!("fdinfo/{}", self.number))).ok()?;
        let mut text = String::with_capacity(4096);
        file.take(MOST_BYTES).read_to_string(&mut text).ok()?;
        Some(text)
    }

    fn link(self) -> String {
        self.task.path(&format!("fd/{}", self.number))
    }

    fn info(self) -> Option<Status> {
        Status::read(&self.task.path(&format!("fdinfo/{}", self.number))).ok()
    }
}

const _: () = assert!(size_of::<Statx>() == 256);
