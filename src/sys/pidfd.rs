//! Copies a target's descriptor.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;

use crate::model::Pid;

/// Needs Linux 5.6, and many containers refuse it.
pub fn get_fd(pid: Pid, fd: i32) -> nix::Result<OwnedFd> {
    let process = new_descriptor(libc::SYS_pidfd_open, pid, 0)?;
    new_descriptor(libc::SYS_pidfd_getfd, process.as_raw_fd(), fd)
}

fn new_descriptor(call: libc::c_long, first: i32, second: i32) -> nix::Result<OwnedFd> {
    // SAFETY: both calls take only integers.
    let fd = Errno::result(unsafe { libc::syscall(call, first, second, 0) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
