//! Wait statuses, seen without being consumed.
//!
//! A signal whose stop has been consumed is lost if the tracer dies before forwarding it. So stops
//! are only peeked at, and releasing the thread clears them.

use crate::model::Pid;

/// What the kernel reports about a thread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Report {
    Ended,
    /// A signal number, with a ptrace event in the second byte.
    Stopped(i32),
}

/// The report that is waiting for one thread.
pub fn peek(tid: Pid) -> Option<Report> {
    wait(libc::P_PID, tid, libc::WNOWAIT | libc::WEXITED).map(|(_, report)| report)
}

/// The same, unless it is for another thread of this program, whose child or tracee that is.
pub fn peek_tracee(tid: Pid) -> Option<Report> {
    let flags = libc::WNOWAIT | libc::WEXITED | libc::__WNOTHREAD;
    wait(libc::P_PID, tid, flags).map(|(_, report)| report)
}

/// A report for any tracee of the calling thread. Takes time in proportion to their number.
pub fn peek_any() -> Option<(Pid, Report)> {
    wait(
        libc::P_ALL,
        0,
        libc::WNOWAIT | libc::WEXITED | libc::__WNOTHREAD,
    )
}

/// Like [`peek_any`], but looks past the tracees that have ended.
pub fn peek_any_stop() -> Option<(Pid, Report)> {
    let flags = libc::WNOWAIT | libc::WSTOPPED | libc::__WNOTHREAD;
    wait(libc::P_ALL, 0, flags)
}

/// Consumes the report of a thread that has ended, which hands it on to its real parent.
pub fn reap(tid: Pid) {
    wait(libc::P_PID, tid, libc::WEXITED);
}

/// Consumes the report of an exec. If that changed the thread's id, the kernel refuses every
/// request until then.
pub fn acknowledge_exec(tid: Pid) {
    wait(libc::P_PID, tid, libc::WSTOPPED);
}

fn wait(kind: libc::idtype_t, id: Pid, flags: i32) -> Option<(Pid, Report)> {
    let flags = flags | libc::WNOHANG | libc::__WALL;
    // SAFETY: all zeros is a valid `siginfo_t`; `waitid` writes only to it, and fills in the
    // fields of a SIGCHLD, which are the ones read.
    let (result, tid, code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let result = libc::waitid(kind, id as libc::id_t, &raw mut info, flags);
        (result, info.si_pid(), info.si_code, info.si_status())
    };
    let report = match code {
        libc::CLD_EXITED | libc::CLD_KILLED | libc::CLD_DUMPED => Report::Ended,
        _ => Report::Stopped(status),
    };
    (result == 0 && tid != 0).then_some((tid, report))
}
