//! Reads a call's timeout from wherever the call keeps it.

use nix::errno::Errno;

use super::lifecycle::Limit;
use crate::arch::Call;
use crate::engine::calls::{self, Effect, Timeout};
use crate::model::resource::OpenFile;
use crate::sys::clock::{MILLISECOND, SECOND};
use crate::sys::memory::Remote;
use crate::sys::proc::Task;
use crate::sys::socket::Socket;

// Flags of `io_uring_enter`.
const EXTENDED_ARGUMENT: u64 = 1 << 3;
const ABSOLUTE_TIMER: u64 = 1 << 5;
const REGISTERED_ARGUMENT: u64 = 1 << 6;

pub fn limit(task: Task, call: &Call) -> Limit {
    let (timeout, result) = match calls::traits(call.number).effect {
        Effect::Fails(timeout, result) => (timeout, result),
        Effect::MayFail(timeout, _) => (timeout, 0),
        Effect::Resumes | Effect::Unknown => return Limit::Forever,
    };
    let (remote, arguments, result) = (Remote::of(task.tid), call.arguments, result.into());
    let timespec = |address| match remote.words(address) {
        _ if address == 0 => Limit::Forever,
        Some([s, ns]) => Limit::After(s.saturating_mul(SECOND).saturating_add(ns), result),
        None => Limit::Unknown,
    };
    match timeout {
        Timeout::Never => Limit::Forever,
        Timeout::Hidden => Limit::Unknown,
        Timeout::Milliseconds(at) => u64::try_from(arguments[at] as i32)
            .map_or(Limit::Forever, |ms| Limit::After(ms * MILLISECOND, result)),
        Timeout::Timespec(at) => timespec(arguments[at]),
        Timeout::Uring => match arguments[3] {
            flags if flags & (EXTENDED_ARGUMENT | ABSOLUTE_TIMER) != EXTENDED_ARGUMENT => {
                Limit::Forever
            }
            flags if flags & REGISTERED_ARGUMENT != 0 => Limit::Unknown,
            _ => (remote.words(arguments[4])).map_or(Limit::Unknown, |[_, _, ts]| timespec(ts)),
        },
        Timeout::Splicing => {
            match socket_limit(task, arguments[0] as i32, Timeout::Receiving, result) {
                Limit::Forever => socket_limit(task, arguments[2] as i32, Timeout::Sending, result),
                limit => limit,
            }
        }
        _ => socket_limit(task, arguments[0] as i32, timeout, result),
    }
}

fn socket_limit(task: Task, fd: i32, timeout: Timeout, result: i64) -> Limit {
    // Closing a borrowed file of another kind could flush it.
    if !matches!(
        task.descriptor(fd).name(),
        OpenFile::Socket(_) | OpenFile::Unknown(_)
    ) {
        return Limit::Forever;
    }
    let Ok(socket) = Socket::borrow(task, fd) else {
        return Limit::Unknown;
    };
    match socket.timeout(timeout != Timeout::Receiving) {
        Ok(0) | Err(Errno::ENOTSOCK) => Limit::Forever,
        Ok(ns) if timeout == Timeout::Connecting && !socket.is_unix() => {
            Limit::After(ns, -i64::from(libc::EINPROGRESS))
        }
        Ok(ns) => Limit::After(ns, result),
        Err(_) => Limit::Unknown,
    }
}
