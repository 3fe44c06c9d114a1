//! The main thread during a recording: signals, marks and progress.

use std::os::fd::{AsFd, BorrowedFd};
use std::process::ExitStatus;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};

use super::marks::Marks;
use super::relay::Relay;
use super::writer::Writer;
use crate::cli::args::Recording;
use crate::cli::terminal;
use crate::engine::Order;
use crate::model::Pid;
use crate::model::words::counted;
use crate::session::{Session, destination};
use crate::sys::clock::{self, MILLISECOND, SECOND};
use crate::sys::inbox::{Inbox, Received};
use crate::sys::signals;
use crate::sys::spawn::Child;

/// A command that is quicker than this shows no progress.
const PROGRESS_INTERVAL: u64 = 500 * MILLISECOND;
/// A second Ctrl-C within this time is a bounce, not an order to give up.
const ABORT_AFTER: u64 = SECOND;

pub struct Supervisor {
    signals: Inbox,
    writer: Writer,
    marks: Option<Marks>,
    /// `None` when attached.
    relay: Option<Relay>,
    is_paused: bool,
    quiet: bool,
    duration: Option<Duration>,
}

/// Must be called before there are other threads.
pub fn divert_signals(is_attach: bool) -> Result<Inbox> {
    use Signal::*;
    // A shell starts background jobs with SIGINT ignored, yet scripts end `attach` with it.
    let is_heeded = |&signal: &Signal| {
        !signals::given().ignored.contains(signal) || is_attach && signal == SIGINT
    };
    // A command may send any signal to its own group, which the sampler is in.
    signals::ignore_real_time();
    let enders = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU]
        .into_iter()
        .chain([SIGALRM, SIGVTALRM, SIGPROF, SIGIO, SIGPWR])
        .filter(is_heeded);
    Ok(Inbox::open(enders.chain([SIGUSR1, SIGUSR2]).collect())?)
}

impl Supervisor {
    pub fn new(signals: Inbox, writer: Writer, marks: Option<Marks>, options: &Recording) -> Self {
        Self {
            signals,
            writer,
            marks,
            relay: None,
            is_paused: options.paused,
            quiet: options.output.quiet,
            duration: options.duration,
        }
    }

    /// Returns when sampling is over and the files are written.
    pub fn oversee(&mut self, mut session: Session, command: Option<Pid>) -> Result<()> {
        self.relay = command.map(|pid| Relay::new(pid, session.channel.clone()));
        self.allow_progress();
        self.sample(&session);
        let sampled = session.wait_for_engine();
        if let Some(marks) = &mut self.marks {
            marks.read(Some(&session));
        }
        let recorded = session.finish();
        terminal::erase_progress();
        if command.is_none() {
            self.allow_progress();
        }
        let written = self.await_writer();
        terminal::erase_progress();
        sampled.and(recorded).and(written)
    }

    fn allow_progress(&self) {
        if !self.quiet {
            terminal::allow_progress();
        }
    }

    fn sample(&mut self, session: &Session) {
        let mut progress_at = clock::now()
            + if self.relay.is_some() {
                PROGRESS_INTERVAL
            } else {
                0
            };
        loop {
            let until = if terminal::shows_progress() {
                progress_at
            } else {
                u64::MAX
            };
            let is_over = self.wait(until, session.descriptor(), Some(session));
            while let Some(received) = self.signals.take() {
                self.obey(&received, session);
            }
            if is_over {
                return;
            }
            if clock::now() >= progress_at {
                progress_at = clock::now() + PROGRESS_INTERVAL;
                terminal::progress(&self.progress(session));
            }
        }
    }

    fn obey(&mut self, received: &Received, session: &Session) {
        match (received.signal, &mut self.relay) {
            (Signal::SIGUSR1, _) => self.writer.write_so_far(session.capture_so_far()),
            (Signal::SIGUSR2, _) => {
                self.is_paused ^= true;
                session.channel.order(Order::TogglePause);
            }
            (_, Some(relay)) => relay.receive(received),
            (Signal::SIGTSTP | Signal::SIGTTIN | Signal::SIGTTOU, None) => {
                terminal::say("Suspending the sampler would stall its targets; end it with Ctrl-C");
            }
            (_, None) => session.channel.order(Order::Stop),
        }
    }

    fn await_writer(&mut self) -> Result<()> {
        let (began, done) = (clock::now(), self.writer.close());
        while !self.wait(u64::MAX, done.as_fd(), None) {
            while let Some(received) = self.signals.take() {
                match &mut self.relay {
                    Some(relay) if relay.has_command() => relay.receive(&received),
                    _ if received.signal == Signal::SIGINT
                        && clock::now() - began >= ABORT_AFTER =>
                    {
                        destination::remove_unfinished_file();
                        terminal::say(
                            "Interrupted; `sampler report` can read a capture that was kept",
                        );
                        signals::die_by(libc::SIGINT);
                        std::process::exit(128 + libc::SIGINT);
                    }
                    _ => {}
                }
            }
        }
        self.writer.join()
    }

    /// Goes on passing signals to the command until it ends.
    pub fn await_command(&mut self, child: &Child) -> Result<ExitStatus> {
        let changes = signals::divert(&SigSet::from(Signal::SIGCHLD))?;
        loop {
            while let Ok(Some(_)) = changes.read_signal() {}
            if let Some(status) = child.wait(false).context("can't wait for the command")? {
                return Ok(status);
            }
            self.wait(u64::MAX, changes.as_fd(), None);
            while let Some(received) = self.signals.take() {
                self.relay
                    .iter_mut()
                    .for_each(|relay| relay.receive(&received));
            }
        }
    }

    /// Sleeps until something may need doing, and says whether `awaited` is readable.
    fn wait(&mut self, until: u64, awaited: BorrowedFd, session: Option<&Session>) -> bool {
        let until = until.min(self.relay.as_ref().map_or(u64::MAX, Relay::wake_at));
        let marks = self
            .marks
            .as_ref()
            .map_or(self.signals.descriptor(), Marks::descriptor);
        let [is_ready, _, has_marks] =
            clock::sleep_until(until, [awaited, self.signals.descriptor(), marks]);
        if let Some(marks) = self.marks.as_mut().filter(|_| has_marks) {
            marks.read(session);
        }
        self.relay.iter_mut().for_each(Relay::act);
        is_ready
    }

    fn progress(&self, session: &Session) -> String {
        let seconds = (clock::now() - session.start_ns) / SECOND;
        let limit = self
            .duration
            .map_or(String::new(), |it| format!(" of {}", it.as_secs_f64()));
        let threads = counted(session.live.threads.load(Relaxed), "thread");
        let samples = counted(session.live.samples.load(Relaxed), "sample");
        let (verb, hint) = match (self.is_paused, &self.relay) {
            (true, _) => ("Paused", "; SIGUSR2 resumes"),
            (false, None) => ("Sampling", "; Ctrl-C ends"),
            (false, Some(_)) => ("Sampling", ""),
        };
        format!("{verb}: {seconds}{limit} s, {threads}, {samples}{hint}")
    }
}
