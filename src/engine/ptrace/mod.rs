//! The backend that stops running threads with ptrace.

mod busy_poll;
mod event;
mod family;
mod guard;
mod handle;
mod init;
mod lifecycle;
#[cfg(test)]
mod lifecycle_tests;
mod look;
mod pipe_writes;
mod reap;
mod requests;
mod seize;
mod stop;
mod stop_safety;
mod timeouts;
mod tracee;
mod transfer_evidence;
mod transfers;

use std::collections::BTreeSet;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use self::busy_poll::BusyPoll;
use self::guard::Allowances;
use self::look::BlockingSockets;
use self::reap::Zombie;
use self::tracee::Tracee;
use super::backend::{Abilities, Backend};
use super::settings::Settings;
use super::targets::{Job, SampleRequest, refusal};
use crate::model::Pid;
use crate::model::observation::Stack;
use crate::model::record::{Engine, StackEnd, State};
use crate::model::registers::Registers;
use crate::sys::clock::{self, MICROSECOND, MILLISECOND};
use crate::sys::proc::{KernelEntry, Task};
use crate::sys::{ptrace, signals, wait};

/// After this, a thread's sample says that it did not stop.
const PATIENCE: u64 = 100 * MILLISECOND;
/// At the end, an interrupt that is still on its way is waited for this long.
const LAST_PATIENCE: u64 = 500 * MILLISECOND;
/// Asking for any report takes time for each tracee. Asking one tracee takes so many times that.
const POLL_COST: usize = 32;
/// A stop whose signal merged with that of a sample is rare, and the next tick finds it, since its
/// thread has run. So a scan for it can wait.
const SCAN_GAP_PER_TRACEE: u64 = 250 * MICROSECOND;
const LONGEST_SCAN_GAP: u64 = 250 * MILLISECOND;
/// Events come in bursts, so for this long after one no scan waits.
const BURST: u64 = 2 * MILLISECOND;
/// Where the signal of a report can be lost, a thread is left in its stop for about this long.
const UNSIGNALLED_SCAN_GAP: u64 = 10 * MILLISECOND;
const REPORTS_PER_SCAN: usize = 64;

pub struct Tracer {
    tracees: FxHashMap<Pid, Tracee>,
    /// When restarted calls are due to time out.
    deadlines: BTreeSet<(u64, Pid)>,
    /// When threads under a recheck are to be looked at again.
    looks: BTreeSet<(u64, Pid)>,
    blocking_sockets: BlockingSockets,
    zombies: FxHashMap<Pid, Zombie>,
    /// The thread that forked each process.
    forking_threads: FxHashMap<Pid, Pid>,
    /// The process that last got a new thread.
    last_grown: Pid,
    scan_at: u64,
    /// Tracees that are guarded or have been asked to stop, and some that no longer are.
    awaited: FxHashSet<Pid>,
    /// When there was last a report that was not awaited.
    event_at: u64,
    busy_poll: BusyPoll,
    allowances: Allowances,
    with_children: bool,
    guards_all: bool,
    may_lose_signals: bool,
}

impl Tracer {
    pub fn new(settings: &Settings) -> Self {
        Self {
            tracees: FxHashMap::default(),
            deadlines: BTreeSet::new(),
            looks: BTreeSet::new(),
            blocking_sockets: BlockingSockets::default(),
            zombies: FxHashMap::default(),
            forking_threads: FxHashMap::default(),
            last_grown: 0,
            scan_at: if settings.is_embedded { 0 } else { u64::MAX },
            awaited: FxHashSet::default(),
            event_at: 0,
            busy_poll: BusyPoll::new(),
            allowances: Allowances::new(settings.period_ns),
            with_children: settings.with_children,
            guards_all: settings.guard_calls,
            may_lose_signals: settings.is_embedded,
        }
    }

    /// Handles the thread's report, if it has one.
    fn poll(&mut self, job: &mut Job, tid: Pid) -> bool {
        // The command is another thread's child, and no tracee either once it has been let go.
        let report = match job.command == Some(tid) {
            true => wait::peek(tid),
            false => wait::peek_tracee(tid),
        };
        report
            .inspect(|&report| self.handle(job, tid, report))
            .is_some()
    }

    fn poll_all(&mut self, job: &mut Job) {
        for tid in self.tracees.keys().copied().collect::<Vec<_>>() {
            self.poll(job, tid);
        }
    }

    fn scan(&mut self, job: &mut Job) {
        let gap = UNSIGNALLED_SCAN_GAP.max(self.tracees.len() as u64 * SCAN_GAP_PER_TRACEE);
        self.scan_at = match self.may_lose_signals {
            true => clock::now() + gap.min(LONGEST_SCAN_GAP),
            false => u64::MAX,
        };
        if let Some(command) = job.command.filter(|it| !self.tracees.contains_key(it)) {
            self.poll(job, command);
        }
        for _ in 0..REPORTS_PER_SCAN {
            // A zombie that we hold would hide the reports behind it.
            let has_zombies = !self.zombies.is_empty();
            let report = match has_zombies {
                true => wait::peek_any_stop(),
                false => wait::peek_any(),
            };
            match report {
                None if has_zombies => return self.poll_all(job),
                Some((tid, report)) if !job.has_command_ended => self.handle(job, tid, report),
                _ => return,
            }
        }
        // The kernel looks in a fixed order, so a thread that stops without end could starve others.
        self.poll_all(job);
        self.scan_at = 0;
    }

    fn interrupt(&mut self, tid: Pid) {
        if let Some(tracee) = self.tracees.get_mut(&tid) {
            tracee.state.is_interrupted = ptrace::interrupt(tid).is_ok();
            self.awaited.insert(tid);
        }
    }

    fn wake_at(&self) -> u64 {
        if self.busy_poll.is_on() {
            return 0;
        }
        let timers = [&self.deadlines, &self.looks].map(|timers| timers.first().map(|it| it.0));
        let retries = self.zombies.values().map(|zombie| zombie.retry_at);
        (timers.into_iter().flatten().chain(retries)).fold(self.scan_at, u64::min)
    }

    /// `sender` is that of a SIGCHLD that has just been taken.
    fn handle_news(&mut self, job: &mut Job, sender: Option<Pid>) {
        let now = clock::now();
        if let Some(tid) = sender {
            self.on_child_signal(job, tid, now);
        }
        if self.scan_at <= now {
            self.scan(job);
        }
        while let Some(&(time, tid)) = self.deadlines.first().filter(|first| first.0 <= now) {
            self.deadlines.remove(&(time, tid));
            if !self.poll(job, tid) {
                self.interrupt(tid);
            }
        }
        while let Some(&(time, tid)) = self.looks.first().filter(|first| first.0 <= now) {
            self.looks.remove(&(time, tid));
            if self.is_rechecking(tid) && !self.poll(job, tid) {
                self.stop_if_safe(job, tid);
            }
        }
        let due = self.zombies.iter().filter(|(_, it)| it.retry_at <= now);
        for pid in due.map(|(&pid, _)| pid).collect::<Vec<_>>() {
            self.reap_process(job, pid);
        }
    }

    /// Signals merge, so the one from `tid` may stand for other reports too.
    fn on_child_signal(&mut self, job: &mut Job, tid: Pid, now: u64) {
        if self.tracees.len() > POLL_COST {
            self.poll(job, tid);
        }
        let tracees = &self.tracees;
        let is_awaited = |tracee: &Tracee| tracee.state.is_interrupted || tracee.state.guards;
        (self.awaited).retain(|tid| tracees.get(tid).is_some_and(is_awaited));
        let is_scan_cheaper = (self.awaited.len() + 2) * POLL_COST > tracees.len();
        let gap = match is_scan_cheaper || now < self.event_at + BURST {
            true => 0,
            false => tracees.len() as u64 * SCAN_GAP_PER_TRACEE,
        };
        if gap > 0 {
            for tid in self.awaited.clone() {
                self.poll(job, tid);
            }
        }
        self.scan_at = self.scan_at.min(now + gap.min(LONGEST_SCAN_GAP));
    }
}

impl Backend for Tracer {
    fn abilities(&self) -> Abilities {
        Abilities {
            engine: Engine::Ptrace,
            reports_mappings: false,
            reports_every_exit: true,
            samples_on_demand: true,
            distorts_run_times: self.guards_all,
            occupies_ptrace: true,
        }
    }

    fn wait(&mut self, job: &mut Job, until: u64) {
        let wake_at = self.wake_at();
        let sender = signals::await_child(until.min(wake_at).saturating_sub(clock::now()));
        if sender.is_none() && self.busy_poll.is_on() {
            // The thread that is to stop next may be queued for this very CPU.
            std::thread::yield_now();
        }
        if sender.is_some() || clock::now() >= wake_at {
            self.handle_news(job, sender);
        }
    }

    fn await_exec(&mut self, pid: Pid) -> Result<()> {
        let seized = ptrace::seize(pid, self.with_children);
        seized.map_err(|errno| refusal::explain(Task::leader(pid), errno))?;
        self.tracees.entry(pid).or_default();
        Ok(())
    }

    fn attach(&mut self, job: &mut Job, pid: Pid) -> Result<()> {
        let stat = Task::leader(pid).stat()?;
        let seized = seize::seize_process(pid, self.with_children)?;
        if !seized.is_empty() {
            job.found_process(pid, &stat);
        }
        for tid in seized {
            self.tracees.entry(tid).or_default();
            job.start_thread(Task { pid, tid }, None);
        }
        Ok(())
    }

    fn pump(&mut self, job: &mut Job) {
        self.handle_news(job, signals::await_child(0));
    }

    fn sample_running(&mut self, job: &mut Job, tid: Pid, request: SampleRequest) {
        match job.request(tid) {
            None => self.ask(job, tid, request),
            Some(earlier) => self.ask_again(job, tid, earlier),
        };
    }

    fn stop_blocked(&mut self, job: &mut Job, tid: Pid, request: SampleRequest) {
        if self.may_stop_blocked(job, tid, request) == Some(true) {
            self.ask(job, tid, request);
        }
    }

    fn watch_calls(&mut self, tid: Pid) -> bool {
        self.tracees.get_mut(&tid).is_some_and(Tracee::watch_calls)
    }

    fn settle(&mut self, job: &mut Job, tid: Pid) {
        self.abandon_recheck(job, tid);
        // Another thread of a program that embeds the sampler may have taken the signal.
        self.poll(job, tid);
    }

    fn is_busy(&self) -> bool {
        !self.looks.is_empty()
    }

    fn note_asleep(&mut self, job: &mut Job, tid: Pid, entry: &KernelEntry, state: State) {
        let switches = job.account(tid).map_or(0, |it| it.count().switches);
        if let Some((thread, tracee)) = job.thread(tid).zip(self.tracees.get_mut(&tid)) {
            (tracee.safety).note_asleep(&mut thread.files, entry, state, switches);
            tracee.note_sleep();
        }
    }

    fn confirm_asleep(&mut self, job: &mut Job, tid: Pid, has_run: bool) -> bool {
        let Some((thread, tracee)) = job.thread(tid).zip(self.tracees.get_mut(&tid)) else {
            return !has_run;
        };
        // A thread whose call is followed can't leave it unseen.
        let may_have_left = has_run && !tracee.state.is_inside_call();
        (tracee.safety).confirm_asleep(&mut thread.files, may_have_left)
    }

    fn has_made_no_call(&self, tid: Pid) -> bool {
        self.tracees.get(&tid).is_some_and(Tracee::has_made_no_call)
    }

    fn has_stayed_awake(&mut self, job: &mut Job, tid: Pid) -> bool {
        (self.tracees.get(&tid).zip(job.thread(tid)))
            .is_some_and(|(tracee, thread)| tracee.has_stayed_awake(&mut thread.files))
    }

    fn holds(&self, tid: Pid) -> bool {
        (self.tracees.get(&tid)).is_none_or(|tracee| !tracee.state.is_parked)
    }

    fn registers_in_call(&self, tid: Pid) -> Option<Registers> {
        self.tracees.get(&tid)?.registers_in_call()
    }

    /// An interrupt that lands once we are gone would leave its EINTR in place.
    fn finish(&mut self, job: &mut Job) {
        let until = clock::now()
            + if job.settings.once {
                PATIENCE
            } else {
                LAST_PATIENCE
            };
        for (_, tid) in std::mem::take(&mut self.looks) {
            self.abandon_recheck(job, tid);
        }
        self.poll_all(job);
        loop {
            let interrupted = self.tracees.iter().filter(|(_, t)| t.state.is_interrupted);
            let mut waiting: Vec<Pid> = interrupted.map(|(&tid, _)| tid).collect();
            waiting.retain(|&tid| self.poll(job, tid) || can_stop_soon(tid));
            if waiting.is_empty() || clock::now() > until {
                break;
            }
            self.wait(job, clock::now() + MILLISECOND);
        }
        for tid in job.tids() {
            if job.request(tid).is_some_and(|it| it.blocked.is_none()) {
                self.answer_without_stop(job, tid, Stack::Missing(StackEnd::DidNotStop));
            }
            job.take_request(tid);
        }
        self.pump(job);
    }
}

fn can_stop_soon(tid: Pid) -> bool {
    let stat = Task::leader(tid).stat();
    stat.is_ok_and(|stat| matches!(stat.state, b'R' | b't'))
}
