//! The allowance of open files.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// A recording needs this many, besides those that it keeps open by an [`Allowance`].
pub const FEWEST: u64 = 24;

static KEPT: AtomicU64 = AtomicU64::new(0);
static HAS_RUN_OUT: AtomicBool = AtomicBool::new(false);
static GIVEN: OnceLock<(u64, u64)> = OnceLock::new();
static LIMIT: OnceLock<u64> = OnceLock::new();

/// The limit on open files, raised as far as allowed on first use.
pub fn limit() -> u64 {
    *LIMIT.get_or_init(|| {
        let (soft, hard) = given_limit();
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard)
    })
}

/// How many more could be opened when this was first asked.
pub fn free() -> u64 {
    static FREE: OnceLock<u64> = OnceLock::new();
    *FREE.get_or_init(|| {
        let limit = limit();
        std::fs::read_dir("/proc/self/fd")
            .map_or(0, |open| limit.saturating_sub(open.count() as u64))
    })
}

/// Whether something has been missed for want of a descriptor.
pub fn has_run_out() -> bool {
    HAS_RUN_OUT.load(Relaxed)
}

pub fn is_shortage(error: &std::io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// To be told of each failure to open one of a target's files.
pub fn note_failure(error: &std::io::Error) {
    HAS_RUN_OUT.fetch_or(is_shortage(error), Relaxed);
}

/// Makes room for many descriptors at once. Once a process has threads, each doubling of its table
/// makes the kernel wait for milliseconds.
pub fn reserve() {
    let highest = limit().min(1 << 14).saturating_sub(1) as i32;
    if let Ok(copy) = fcntl(std::io::stderr(), FcntlArg::F_DUPFD_CLOEXEC(highest)) {
        let _ = nix::unistd::close(copy);
    }
}

/// The soft and hard limits that the sampler was started with.
pub fn given_limit() -> (u64, u64) {
    *GIVEN.get_or_init(|| getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024)))
}

/// Permission to keep a file open only to save time. It leaves room for those that must be open.
pub struct Allowance(());

impl Allowance {
    pub fn take() -> Option<Self> {
        Self::leaving((limit() / 2).clamp(96, 2048))
    }

    /// For a file without which something is lost.
    pub fn take_needed() -> Option<Self> {
        Self::leaving((limit() / 4).clamp(FEWEST, 512))
    }

    fn leaving(room: u64) -> Option<Self> {
        let spare = free().saturating_sub(room);
        let allowance = Self(());
        (KEPT.fetch_add(1, Relaxed) < spare).then_some(allowance)
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        KEPT.fetch_sub(1, Relaxed);
    }
}

/// A file with no name: in the temporary directory, or in memory where there is none.
pub fn scratch() -> std::io::Result<std::fs::File> {
    tempfile::tempfile().or_else(|_| in_memory())
}

pub fn in_memory() -> std::io::Result<std::fs::File> {
    use nix::sys::memfd::{MFdFlags, memfd_create};
    Ok(memfd_create("capture", MFdFlags::MFD_CLOEXEC)?.into())
}

/// Copies a file from its start, without moving the offset that its writer may use.
pub fn copy_whole(file: &std::fs::File, out: &mut dyn std::io::Write) -> std::io::Result<()> {
    use std::os::unix::fs::FileExt;
    let (mut buffer, mut offset) = (vec![0; 1 << 16], 0);
    loop {
        match file.read_at(&mut buffer, offset)? {
            0 => return Ok(()),
            length => {
                out.write_all(&buffer[..length])?;
                offset += length as u64;
            }
        }
    }
}
