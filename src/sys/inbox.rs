//! The signals that are sent to the sampler.
//!
//! A thread that waits on a signalfd is woken by every signal, even one that it hasn't asked for,
//! and each stop of a target sends SIGCHLD. A thread in `sigwaitinfo` sleeps through those.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, Signal};

use super::signals;
use crate::model::Pid;

/// Further signals stay pending in the kernel.
const MOST_UNREAD: usize = 16;

pub struct Inbox {
    received: mpsc::Receiver<Received>,
    filled: Arc<EventFd>,
}

pub struct Received {
    pub signal: Signal,
    /// `None` if the kernel sent it, as it does for a terminal.
    pub sender: Option<Pid>,
}

impl Inbox {
    /// Takes these signals from now on. Must be called before there are other threads.
    pub fn open(signals: SigSet) -> io::Result<Self> {
        signals.thread_block()?;
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        let filled = Arc::new(EventFd::from_flags(flags)?);
        let ((queue, received), bell) = (mpsc::sync_channel(MOST_UNREAD), filled.clone());
        let forward = move || {
            while wait_for(&signals).is_none_or(|signal| queue.send(signal).is_ok()) {
                let _ = bell.write(1);
            }
        };
        let thread = std::thread::Builder::new().name("signals".to_owned());
        thread.spawn(forward)?;
        Ok(Self { received, filled })
    }

    /// Once it is readable, `take` must be called until it gives nothing.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.filled.as_fd()
    }

    pub fn take(&self) -> Option<Received> {
        let _ = self.filled.read();
        self.received.try_recv().ok()
    }
}

/// Has SIGTERM and SIGHUP end the process only after `tidy`. Must be called before there
/// are other threads.
pub fn before_being_ended(tidy: fn()) -> io::Result<()> {
    let enders = [Signal::SIGTERM, Signal::SIGHUP].into_iter();
    let enders: SigSet = enders
        .filter(|&it| !signals::given().ignored.contains(it))
        .collect();
    enders.thread_block()?;
    let end = move || {
        if let Ok(signal) = enders.wait() {
            tidy();
            signals::die_by(signal as i32);
            std::process::exit(128 + signal as i32);
        }
    };
    std::thread::Builder::new().spawn(end).map(drop)
}

fn wait_for(signals: &SigSet) -> Option<Received> {
    // SAFETY: all zeros is a valid `siginfo_t`, and the call writes only to it. The pid is an
    // integer whichever member of the union was filled in.
    let (number, code, pid) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let number = libc::sigwaitinfo(signals.as_ref(), &raw mut info);
        (number, info.si_code, info.si_pid())
    };
    Some(Received {
        signal: Signal::try_from(number).ok()?,
        sender: (code != libc::SI_KERNEL).then_some(pid),
    })
}
