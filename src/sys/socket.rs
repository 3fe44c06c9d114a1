//! Borrows a target's socket to ask for its options.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockaddrLike, SockaddrStorage};
use nix::sys::socket::{getsockname, getsockopt, sockopt};

use super::clock::{MICROSECOND, SECOND};
use super::pidfd;
use super::proc::Task;

/// A copy of a target's descriptor.
pub struct Socket(OwnedFd);

impl Socket {
    pub fn borrow(task: Task, fd: i32) -> nix::Result<Self> {
        // The kernel tags a socket with the class and the priority of whoever receives it.
        let own = network_cgroups("/proc/thread-self/cgroup");
        if !own.is_empty() && own != network_cgroups(&task.path("cgroup")) {
            return Err(Errno::EXDEV);
        }
        pidfd::get_fd(task.pid, fd).map(Self)
    }

    /// In nanoseconds; 0 if there is none.
    pub fn timeout(&self, sending: bool) -> nix::Result<u64> {
        let time = match sending {
            true => getsockopt(&self.0, sockopt::SendTimeout)?,
            false => getsockopt(&self.0, sockopt::ReceiveTimeout)?,
        };
        let whole = (time.tv_sec() as u64).saturating_mul(SECOND);
        Ok(whole.saturating_add(time.tv_usec() as u64 * MICROSECOND))
    }

    /// The fewest bytes that a read waits for.
    pub fn low_water_mark(&self) -> nix::Result<i32> {
        let (mut value, mut size) = (0i32, size_of::<i32>() as libc::socklen_t);
        let (fd, place) = (self.0.as_raw_fd(), (&raw mut value).cast());
        // SAFETY: the kernel writes at most `size` bytes to `value`.
        let result = unsafe {
            libc::getsockopt(
                fd,
                libc::SOL_SOCKET,
                libc::SO_RCVLOWAT,
                place,
                &raw mut size,
            )
        };
        Errno::result(result).map(|_| value)
    }

    pub fn is_unix(&self) -> bool {
        let address = getsockname::<SockaddrStorage>(self.0.as_raw_fd());
        address.is_ok_and(|address| address.family() == Some(AddressFamily::Unix))
    }
}

/// The lines for `net_cls` and `net_prio`, which exist only in version 1 hierarchies.
fn network_cgroups(path: &str) -> Vec<Vec<u8>> {
    let text = std::fs::read(path).unwrap_or_default();
    let is_network = |line: &&[u8]| {
        let controllers = line.split(|&byte| byte == b':').nth(1).unwrap_or_default();
        (controllers.split(|&byte| byte == b',')).any(|name| name.starts_with(b"net_"))
    };
    let lines = text.split(|&byte| byte == b'\n');
    lines.filter(is_network).map(<[u8]>::to_vec).collect()
}
