//! The sampler's own signals, and the state that it was given and must hand on to a command.

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::TimeSpec;

use crate::model::Pid;

/// The state of the process before anything in it had changed any.
pub struct Given {
    pub mask: SigSet,
    pub ignored: SigSet,
    /// Which standard descriptors were closed.
    pub closed: [bool; 3],
}

/// Rust's runtime ignores SIGPIPE and fills closed standard descriptors before `main`, so this
/// has to look earlier.
#[used]
#[unsafe(link_section = ".init_array")]
static LOOK_BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn look() {
        given();
    }
    look
};

pub fn given() -> &'static Given {
    static GIVEN: OnceLock<Given> = OnceLock::new();
    GIVEN.get_or_init(|| Given {
        mask: SigSet::thread_get_mask().unwrap_or(SigSet::empty()),
        ignored: Signal::iterator().filter(|&s| is_ignored(s)).collect(),
        // SAFETY: `F_GETFD` only asks about a number.
        closed: [0, 1, 2].map(|fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0),
    })
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action nothing is changed.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Ignores a signal, or gives it its default action. Safe between fork and exec.
pub fn set_ignored(signal: Signal, ignored: bool) {
    let handler = match ignored {
        true => SigHandler::SigIgn,
        false => SigHandler::SigDfl,
    };
    // SAFETY: neither disposition runs any code.
    let _ = unsafe { signal::signal(signal, handler) };
}

pub fn ignore_real_time() {
    for signal in libc::SIGRTMIN()..=libc::SIGRTMAX() {
        // SAFETY: this disposition runs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// Blocks signals in this thread and those it starts, and returns a descriptor that reads them.
pub fn divert(signals: &SigSet) -> io::Result<SignalFd> {
    signals.thread_block()?;
    let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
    Ok(SignalFd::with_flags(signals, flags)?)
}

/// Takes a SIGCHLD, which must be blocked, after waiting at most so long. Returns who sent it.
pub fn await_child(most_ns: u64) -> Option<Pid> {
    let timeout = TimeSpec::from(Duration::from_nanos(most_ns));
    let child = SigSet::from(Signal::SIGCHLD);
    // SAFETY: all zeros is a valid `siginfo_t`, the call writes only to it, and the pid is an
    // integer whichever member of the union was filled in.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let taken = libc::sigtimedwait(child.as_ref(), &raw mut info, timeout.as_ref());
        (taken > 0).then(|| info.si_pid())
    }
}

/// To a thread of our own.
pub fn send_child_signal(tid: Pid) {
    // SAFETY: takes no pointer.
    unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), tid, libc::SIGCHLD) };
}

/// Stops the sampler as the terminal would have, and returns once it has been continued.
pub fn suspend() {
    let stop = SigSet::from(Signal::SIGTSTP);
    let _ = signal::raise(Signal::SIGTSTP);
    let _ = stop.thread_unblock();
    let _ = stop.thread_block();
}

/// Ends the sampler by the signal that ended the command, without a core file of its own.
pub fn die_by(signal: i32) {
    let Ok(signal) = Signal::try_from(signal) else {
        return;
    };
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    let _ = nix::sys::prctl::set_dumpable(false);
    set_ignored(signal, false);
    let _ = SigSet::from(signal).thread_unblock();
    let _ = signal::raise(signal);
}
