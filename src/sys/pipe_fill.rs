//! Asks how full a target's pipe is.

use std::os::fd::AsRawFd;

use nix::fcntl::{FcntlArg, fcntl};

use super::descriptor::{Descriptor, FileKind};
use super::pidfd;

/// In bytes.
pub struct PipeFill {
    pub queued: u64,
    pub capacity: u64,
}

impl PipeFill {
    pub fn of(descriptor: Descriptor) -> Option<Self> {
        // To copy or close any other kind of file can have an effect on it.
        descriptor.kind().filter(|&kind| kind == FileKind::Pipe)?;
        let pipe = pidfd::get_fd(descriptor.task.pid, descriptor.number).ok()?;
        let capacity = fcntl(&pipe, FcntlArg::F_GETPIPE_SZ).ok()? as u64;
        let mut queued = 0u32;
        // SAFETY: the kernel writes one `int` to `queued`.
        let result = unsafe { libc::ioctl(pipe.as_raw_fd(), libc::FIONREAD, &raw mut queued) };
        let queued = queued.into();
        (result == 0).then_some(Self { queued, capacity })
    }
}
