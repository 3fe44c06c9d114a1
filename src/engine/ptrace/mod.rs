//! The backend that stops running threads with ptrace.

mod clearance;
mod event;
mod family;
mod guard;
mod handle;
mod init;
mod inquiry;
mod lifecycle;
#[cfg(test)]
mod lifecycle_tests;
mod look;
mod reap;
mod seize;
mod stop;
mod timeouts;
mod transfers;
mod vigil;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use rustc_hash::{FxHashMap, FxHashSet};

use self::clearance::Clearance;
use self::guard::{Allowances, Guard};
use self::inquiry::{Inquiry, SeenWrite};
use self::lifecycle::{Limit, State};
use self::look::{BlockingSockets, Lookout};
use self::reap::Zombie;
use self::transfers::{Risk, Transfer};
use self::vigil::Vigil;
use super::calls::{self, Effect, Subject};
use super::job::{Due, Job};
use super::{Backend, Settings, refusal};
use crate::model::Pid;
use crate::model::observation::{Stack, Wait};
use crate::model::record::{self, StackEnd};
use crate::model::registers::Registers;
use crate::sys::clock::{self, MICROSECOND, MILLISECOND};
use crate::sys::proc::{Entry, Task};
use crate::sys::{ptrace, signals, wait};

/// A thread on another CPU stops sooner than this one could go to sleep and wake again.
const SPIN: u64 = 80 * MICROSECOND;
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
const REPORTS_PER_SCAN: usize = 64;

pub struct Tracer {
    tracees: FxHashMap<Pid, Tracee>,
    child_signals: SignalFd,
    /// When restarted calls are due to time out.
    deadlines: BTreeSet<(u64, Pid)>,
    /// When threads under an inquiry are to be looked at again.
    looks: BTreeSet<(u64, Pid)>,
    blocking_sockets: BlockingSockets,
    zombies: FxHashMap<Pid, Zombie>,
    /// The thread that forked each process.
    forking_threads: FxHashMap<Pid, Pid>,
    scan_at: u64,
    /// Tracees that are guarded or have been asked to stop, and some that no longer are.
    awaited: FxHashSet<Pid>,
    /// When there was last a report that was not awaited.
    event_at: u64,
    vigil: Vigil,
    allowances: Allowances,
    with_children: bool,
    guards_all: bool,
}

#[derive(Default)]
struct Tracee {
    state: State,
    /// The registers at its entry into the call that it is in.
    at_entry: Option<Box<Registers>>,
    guard: Guard,
    clearance: Clearance,
    inquiry: Option<Box<Inquiry>>,
    lookout: Lookout,
    write: Option<SeenWrite>,
}

impl Tracer {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self {
            tracees: FxHashMap::default(),
            child_signals: signals::divert(&Signal::SIGCHLD.into())?,
            deadlines: BTreeSet::new(),
            looks: BTreeSet::new(),
            blocking_sockets: BlockingSockets::default(),
            zombies: FxHashMap::default(),
            forking_threads: FxHashMap::default(),
            scan_at: u64::MAX,
            awaited: FxHashSet::default(),
            event_at: 0,
            vigil: Vigil::new(),
            allowances: Allowances::new(settings.period_ns),
            with_children: settings.with_children,
            guards_all: settings.guard_calls,
        })
    }

    /// Handles the thread's report, if it has one.
    fn poll(&mut self, job: &mut Job, tid: Pid) -> bool {
        let report = wait::peek(tid);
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
        self.scan_at = u64::MAX;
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

    /// Signals merge, so the one from `tid` may stand for other reports too.
    fn on_child_signal(&mut self, job: &mut Job, tid: Pid, now: u64) {
        self.poll(job, tid);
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

    fn request(&mut self, job: &mut Job, tid: Pid, due: Due) {
        let (is_prompt, blocked_at) = (due.is_prompt, due.blocked.as_ref().map(|it| it.0));
        let Some(thread) = job.thread(tid) else {
            return;
        };
        let task = thread.task;
        thread.due = Some(due);
        if self.poll(job, tid) {
            return;
        }
        // Its stack can't change before it leaves the call, and then it stops.
        if let Some(registers) = self.registers_in_call(tid) {
            if let Some(taken) = handle::copy_stack(job, tid, registers) {
                taken.send(job);
            }
            return;
        }
        let Some(tracee) = self.tracees.get_mut(&tid) else {
            return;
        };
        let is_safe = tracee.state.is_followed() || tracee.state.is_parked;
        match blocked_at {
            None if !is_safe => self.inquire(job, tid),
            // It has woken since, and may be anywhere.
            Some(at) if !is_safe && tracee.lookout.entry(task).is_none_or(|it| it.sp != at.sp) => {
                job.thread(tid).into_iter().for_each(|it| it.due = None);
            }
            _ => self.interrupt_for_sample(job, tid, is_prompt),
        }
    }

    fn interrupt_for_sample(&mut self, job: &mut Job, tid: Pid, is_prompt: bool) {
        self.interrupt(tid);
        let until = clock::now() + SPIN;
        while is_prompt && !self.poll(job, tid) && clock::now() < until {}
    }

    fn is_inquiring(&self, tid: Pid) -> bool {
        (self.tracees.get(&tid)).is_some_and(|tracee| tracee.inquiry.is_some())
    }
}

impl Backend for Tracer {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.child_signals.as_fd()
    }

    fn wake_at(&self) -> u64 {
        if self.vigil.is_kept() {
            return 0;
        }
        let timers = [&self.deadlines, &self.looks].map(|timers| timers.first().map(|it| it.0));
        let retries = self.zombies.values().map(|zombie| zombie.retry_at);
        (timers.into_iter().flatten().chain(retries)).fold(self.scan_at, u64::min)
    }

    fn await_exec(&mut self, pid: Pid) -> Result<()> {
        let seized = ptrace::seize(pid, self.with_children);
        seized.map_err(|errno| refusal::explain(Task::leader(pid), errno))?;
        self.tracees.entry(pid).or_default();
        Ok(())
    }

    fn attach(&mut self, job: &mut Job, pid: Pid) -> Result<()> {
        let stat = Task::leader(pid).stat_once()?;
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
        let now = clock::now();
        if let Ok(Some(signal)) = self.child_signals.read_signal() {
            self.on_child_signal(job, signal.ssi_pid as Pid, now);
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
            if self.is_inquiring(tid) && !self.poll(job, tid) {
                self.inquire(job, tid);
            }
        }
        let due = self.zombies.iter().filter(|(_, it)| it.retry_at <= now);
        for pid in due.map(|(&pid, _)| pid).collect::<Vec<_>>() {
            self.reap_process(job, pid);
        }
    }

    fn sample_running(&mut self, job: &mut Job, tid: Pid, due: Due) {
        let Some(thread) = job.thread(tid) else {
            return;
        };
        let Some(earlier) = &thread.due else {
            return self.request(job, tid, due);
        };
        let (since, is_late) = (earlier.since, due.asked_at - earlier.asked_at > PATIENCE);
        let is_covered = thread
            .latest
            .as_ref()
            .is_some_and(|latest| latest.0 == since);
        if !self.poll(job, tid) && is_late && !is_covered {
            self.settle(job, tid);
            if job.thread(tid).is_some_and(|thread| thread.due.is_some()) {
                give_up(job, tid, since);
            }
        }
    }

    fn settle(&mut self, job: &mut Job, tid: Pid) {
        if self.is_inquiring(tid) {
            self.close_inquiry(job, tid, Stack::Missing(StackEnd::MaybeInTransfer));
        }
    }

    fn is_busy(&self) -> bool {
        !self.looks.is_empty()
    }

    fn note_asleep(&mut self, task: Task, entry: &Entry, state: record::State, switches: u64) {
        if let Some(tracee) = self.tracees.get_mut(&task.tid) {
            tracee.note_asleep(task, entry, state, switches);
        }
    }

    fn confirm_asleep(&mut self, task: Task, has_run: bool) -> bool {
        let tracee = self.tracees.get_mut(&task.tid);
        tracee.map_or(!has_run, |tracee| tracee.confirm_asleep(task, has_run))
    }

    fn stop_blocked(&mut self, job: &mut Job, tid: Pid, due: Due) {
        let Some((task, (entry, wait))) = job.thread(tid).map(|t| t.task).zip(due.blocked.as_ref())
        else {
            return;
        };
        let Some(tracee) = self.tracees.get_mut(&tid) else {
            return;
        };
        let is_safe = wait.state == record::State::Blocked
            && !tracee.clearance.makes_transfers(clock::now())
            && survives_stop(task, entry);
        if tracee.state.is_parked || is_safe {
            self.request(job, tid, due);
        }
    }

    fn holds(&self, tid: Pid) -> bool {
        (self.tracees.get(&tid)).is_none_or(|tracee| !tracee.state.is_parked)
    }

    fn registers_in_call(&self, tid: Pid) -> Option<Registers> {
        self.tracees.get(&tid)?.at_entry.as_deref().copied()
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
            self.settle(job, tid);
        }
        self.poll_all(job);
        loop {
            let interrupted = self.tracees.iter().filter(|(_, t)| t.state.is_interrupted);
            let mut waiting: Vec<Pid> = interrupted.map(|(&tid, _)| tid).collect();
            waiting.retain(|&tid| self.poll(job, tid) || can_stop_soon(tid));
            if waiting.is_empty() || clock::now() > until {
                break;
            }
            self.pump(job);
            clock::sleep_until(clock::now() + MILLISECOND, [self.descriptor()]);
        }
        for tid in job.pids.keys().copied().collect::<Vec<_>>() {
            let due = job.thread(tid).and_then(|thread| thread.due.take());
            if let Some(due) = due.filter(|due| due.blocked.is_none()) {
                give_up(job, tid, due.since);
            }
        }
        self.pump(job);
    }
}

fn give_up(job: &mut Job, tid: Pid, since: crate::model::Tick) {
    let running = Wait::plain(record::State::Running);
    job.snapshot(tid, since, running, Stack::Missing(StackEnd::DidNotStop));
}

fn can_stop_soon(tid: Pid) -> bool {
    let stat = Task::leader(tid).stat_once();
    stat.is_ok_and(|stat| matches!(stat.state, b'R' | b't'))
}

/// Whether a thread that is asleep here would not notice a stop.
fn survives_stop(task: Task, entry: &Entry) -> bool {
    let Some(call) = entry.as_call() else {
        return false;
    };
    let (traits, transfer) = (calls::traits(call.number), Transfer::of(task, call));
    let resumes = match (traits.effect, traits.subject) {
        (Effect::Resumes, _) | (_, Subject::PollSet | Subject::SelectSet) => true,
        (Effect::Fails(..), _) => timeouts::limit(task, &call) != Limit::Unknown,
        (Effect::MayFail(..) | Effect::Unknown, _) => false,
    };
    resumes && transfer.risk_asleep(true) == Risk::None && !transfer.is_gathering()
}
