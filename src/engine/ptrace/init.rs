//! The first process of a pid namespace, such as a container's. The kernel shields it from
//! signals, and tracing changes which.

use super::event::Event;
use super::lifecycle::Facts;
use super::stop::Stop;
use crate::sys::ptrace;

/// A fault ends such a process only if the thread isn't traced. Otherwise it comes again for ever.
pub fn is_crashing(stop: &mut Stop, event: Event) -> bool {
    use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    let Event::Signal(signal @ (SIGSEGV | SIGBUS | SIGILL | SIGFPE | SIGTRAP | SIGSYS)) = event
    else {
        return false;
    };
    let is_fault = ptrace::signal_origin(stop.task.tid).is_ok_and(|(code, _)| code > 0);
    is_fault && is_init(stop) && !stop.has_handler(signal)
}

/// SIGSTOP from inside the namespace reaches it only if it is traced.
pub fn is_shielded_from(stop: &Stop, event: Event) -> bool {
    let is_from_inside = |(code, sender)| code <= 0 && sender != 0;
    event == Event::Signal(libc::SIGSTOP)
        && is_init(stop)
        && ptrace::signal_origin(stop.task.tid).is_ok_and(is_from_inside)
}

fn is_init(stop: &Stop) -> bool {
    (stop.task.status()).is_ok_and(|status| status.inner_pid() == Some(1))
}
