//! ptrace requests. Any of them fails with `ESRCH` once the thread has been killed.
//!
//! nix can't forward real-time signals, has no `PTRACE_LISTEN` and hides the length of a register
//! set, so those requests go through libc.

use nix::Result;
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};

use crate::model::Pid;

/// The register set that holds arm64's system call number.
const NT_ARM_SYSTEM_CALL: usize = 0x404;

/// How a stopped thread goes on. The number is the signal to deliver, or 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    Continue(i32),
    /// Continue, and stop at the next entry to or exit from a system call.
    ToCall(i32),
    /// Stay stopped for job control, until SIGCONT.
    Listen,
    Detach,
}

/// Begins to trace a thread without disturbing it. Its new threads are traced from birth.
pub fn seize(tid: Pid, with_children: bool) -> Result<()> {
    let mut options =
        Options::PTRACE_O_TRACECLONE | Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD;
    if with_children {
        options |= Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK;
    }
    ptrace::seize(nix::unistd::Pid::from_raw(tid), options)
}

pub fn interrupt(tid: Pid) -> Result<()> {
    ptrace::interrupt(nix::unistd::Pid::from_raw(tid))
}

/// At an exec stop, the id that the thread had before. At a fork's, the child.
pub fn event_tid(tid: Pid) -> Result<Pid> {
    Ok(ptrace::getevent(nix::unistd::Pid::from_raw(tid))? as Pid)
}

/// At a signal's stop: its `si_code`, and the sender if a process sent it.
pub fn signal_origin(tid: Pid) -> Result<(i32, Pid)> {
    let info = ptrace::getsiginfo(nix::unistd::Pid::from_raw(tid))?;
    // SAFETY: the pid is an integer whichever member of the union was filled in.
    Ok((info.si_code, unsafe { info.si_pid() }))
}

pub fn release(tid: Pid, release: Release) -> Result<()> {
    let (request, signal) = match release {
        Release::Continue(signal) => (libc::PTRACE_CONT, signal),
        Release::ToCall(signal) => (libc::PTRACE_SYSCALL, signal),
        Release::Listen => (libc::PTRACE_LISTEN, 0),
        Release::Detach => (libc::PTRACE_DETACH, 0),
    };
    // SAFETY: these requests take no pointer.
    Errno::result(unsafe { libc::ptrace(request, tid, 0usize, signal as usize) }).map(drop)
}

/// Reads the general registers and returns how many bytes they took: fewer for a 32-bit thread.
pub fn read_registers(tid: Pid, words: &mut [u64]) -> Result<usize> {
    let set = libc::NT_PRSTATUS as usize;
    register_set(false, tid, set, words)
}

pub fn write_registers(tid: Pid, words: &mut [u64]) -> Result<()> {
    register_set(true, tid, libc::NT_PRSTATUS as usize, words).map(drop)
}

/// Sets the number of the call that a thread is in, where that is no general register (arm64).
pub fn write_call_number(tid: Pid, number: i32) -> Result<()> {
    register_set(true, tid, NT_ARM_SYSTEM_CALL, &mut [number]).map(drop)
}

/// `T` must be an integer type.
fn register_set<T: Copy>(write: bool, tid: Pid, set: usize, values: &mut [T]) -> Result<usize> {
    let request = match write {
        true => libc::PTRACE_SETREGSET,
        false => libc::PTRACE_GETREGSET,
    };
    let mut buffer = libc::iovec {
        iov_base: values.as_mut_ptr().cast(),
        iov_len: size_of_val(values),
    };
    // SAFETY: the kernel touches at most `iov_len` bytes of `values`, and any bytes make an integer.
    Errno::result(unsafe { libc::ptrace(request, tid, set, &raw mut buffer) })?;
    Ok(buffer.iov_len)
}

pub fn is_thread_of(pid: Pid, tid: Pid) -> bool {
    // SAFETY: takes no pointer, and signal 0 is not sent.
    let result = unsafe { libc::syscall(libc::SYS_tgkill, pid, tid, 0) };
    !matches!(Errno::result(result), Err(Errno::ESRCH | Errno::EINVAL))
}
