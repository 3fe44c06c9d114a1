//! Stands in for the command: passes on the signals meant for it, and stops when it does.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::signal::{Signal, kill, killpg};

use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{self, getpgid, getpgrp};

use crate::cli::terminal;
use crate::engine::Channel;
use crate::model::Pid;
use crate::sys::clock::{self, MILLISECOND};
use crate::sys::inbox::Received;
use crate::sys::proc::Task;
use crate::sys::signals;

/// A signal that was sent to the whole process group shows in the command within this time.
const ECHO_TIME: u64 = 30 * MILLISECOND;
/// The command's children need this long to stop too, which they can't once the sampler has.
const STOP_GRACE: u64 = 50 * MILLISECOND;
const LOOK_INTERVAL: u64 = 200 * MILLISECOND;
/// How long after a request to stop the command is watched closely.
const STOP_PATIENCE: u64 = 1000 * MILLISECOND;

pub struct Relay {
    command: unistd::Pid,
    channel: Arc<Channel>,
    /// With the time at which each came.
    held: Vec<(Signal, u64)>,
    stop_asked_at: Option<u64>,
    stopped_since: Option<u64>,
    /// Whoever continues the sampler may not know of the command.
    owes_continue: bool,
    has_terminal: bool,
}

impl Relay {
    pub fn new(command: Pid, channel: Arc<Channel>) -> Self {
        Self {
            command: unistd::Pid::from_raw(command),
            channel,
            held: Vec::new(),
            stop_asked_at: None,
            stopped_since: None,
            owes_continue: false,
            has_terminal: std::fs::File::open("/dev/tty").is_ok(),
        }
    }

    pub fn has_command(&self) -> bool {
        self.peek(WaitPidFlag::WEXITED).is_ok_and(|status| {
            !matches!(status, WaitStatus::Exited(..) | WaitStatus::Signaled(..))
        })
    }

    pub fn receive(&mut self, &Received { signal, sender }: &Received) {
        if matches!(signal, Signal::SIGUSR1 | Signal::SIGUSR2) {
            return;
        }
        if is_stop(signal) {
            self.stop_asked_at = Some(clock::now());
        }
        // The terminal signals a whole group, except that a hang-up goes to the session's leader.
        let is_from_terminal = sender.is_none() && signal != Signal::SIGHUP;
        if is_from_terminal && self.leads_own_group() {
            // Unprofiled, its group would have been the one in the foreground.
            let _ = killpg(self.command, signal);
            self.owes_continue |= is_stop(signal);
        } else if !is_from_terminal && sender != Some(self.command.as_raw()) {
            self.held.push((signal, clock::now()));
        }
    }

    pub fn wake_at(&self) -> u64 {
        let now = clock::now();
        let is_expecting = self
            .stop_asked_at
            .is_some_and(|asked| now - asked < STOP_PATIENCE);
        if !self.held.is_empty() || is_expecting || self.stopped_since.is_some() {
            now + 10 * MILLISECOND
        } else if self.has_terminal || self.stop_asked_at.is_some() {
            now + LOOK_INTERVAL
        } else {
            u64::MAX
        }
    }

    pub fn act(&mut self) {
        let now = clock::now();
        for (signal, came_at) in std::mem::take(&mut self.held) {
            if self.has_received(signal, came_at) {
                continue;
            } else if now - came_at < ECHO_TIME {
                self.held.push((signal, came_at));
            } else {
                let _ = kill(self.command, signal);
                self.owes_continue |= is_stop(signal);
            }
        }
        if !self.should_stop() {
            self.stopped_since = None;
        } else if now - *self.stopped_since.get_or_insert(now) >= STOP_GRACE {
            self.stop_until_continued();
        }
    }

    fn has_received(&self, signal: Signal, came_at: u64) -> bool {
        let status = Task::leader(self.command.as_raw()).status();
        status.is_ok_and(|status| status.has_bit("ShdPnd", signal as u32 - 1))
            || self.channel.delivered_at[signal as usize].load(Relaxed) + ECHO_TIME >= came_at
    }

    /// A command that someone else stopped may be continued by them, and then needs the sampler.
    fn should_stop(&self) -> bool {
        let signal = match self.peek(WaitPidFlag::WSTOPPED) {
            Ok(WaitStatus::Stopped(_, signal)) => signal as i32,
            _ => self.channel.stop_signal.load(Relaxed),
        };
        signal != 0 && self.stop_asked_at.is_some()
            || signal == libc::SIGTSTP && terminal::is_in_foreground()
    }

    fn stop_until_continued(&mut self) {
        terminal::erase_progress();
        signals::suspend();
        if self.leads_own_group() {
            let _ = killpg(self.command, Signal::SIGCONT);
        } else if self.owes_continue {
            let _ = kill(self.command, Signal::SIGCONT);
        }
        (self.stop_asked_at, self.stopped_since, self.owes_continue) = (None, None, false);
    }

    fn leads_own_group(&self) -> bool {
        getpgid(Some(self.command)) == Ok(self.command) && getpgrp() != self.command
    }

    /// Consumes nothing, so the engine still sees every event.
    fn peek(&self, what: WaitPidFlag) -> nix::Result<WaitStatus> {
        waitid(
            Id::Pid(self.command),
            what | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT,
        )
    }
}

fn is_stop(signal: Signal) -> bool {
    matches!(signal, Signal::SIGTSTP | Signal::SIGTTIN | Signal::SIGTTOU)
}
