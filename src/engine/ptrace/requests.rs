//! Gets a thread the snapshot that it is owed: by a stop where that is safe, or else without one.

use super::lifecycle::Limit;
use super::stop_safety::Verdict;
use super::transfers::{Risk, Transfer};
use super::{PATIENCE, Tracer, timeouts};
use crate::arch::SP;
use crate::engine::calls::{self, Effect, Subject};
use crate::engine::memory;
use crate::engine::targets::{Job, SampleRequest};
use crate::model::observation::{Stack, StackCopy, Wait};
use crate::model::record::{StackEnd, State};
use crate::model::registers::Registers;
use crate::model::{Pid, Tick};
use crate::sys::clock::{self, MICROSECOND};
use crate::sys::proc::{KernelEntry, Task};

/// A thread on another CPU stops sooner than this one could go to sleep and wake again.
const SPIN: u64 = 80 * MICROSECOND;

const LONGEST_PROMPT_STOP: u64 = 500 * MICROSECOND;

/// A stack that has been copied but not sent.
pub struct Taken {
    task: Task,
    since: Tick,
    pub wait: Wait,
    copy: StackCopy,
    /// The recorder may order it again.
    is_urgent: bool,
    /// When the thread stopped, as far as is known.
    pub stopped_at: u64,
    /// How long it had been runnable by then, if that was read.
    pub runnable_ns: Option<u64>,
}

impl Tracer {
    pub(super) fn ask(&mut self, job: &mut Job, tid: Pid, request: SampleRequest) -> Option<()> {
        let thread = job.thread(tid)?;
        thread.snapshots.request = Some(request);
        thread.stack.prepare_buffer();
        if self.poll(job, tid) {
            return Some(());
        }
        let (tracee, thread) = (self.tracees.get(&tid)?, job.thread(tid)?);
        // Its stack can't change before it leaves the call, and then it stops.
        if let Some(registers) = tracee.registers_in_call() {
            return Taken::copy(job, tid, registers, None).map(|taken| taken.send(job));
        }
        let is_safe = tracee.state.is_followed() || tracee.state.is_parked;
        let mut is_at =
            |at| matches!(thread.files.entry(), Ok(Some(it)) if it.is_at_same_place(&at));
        match request.blocked {
            None if !is_safe => return self.stop_if_safe(job, tid),
            // It has woken since, and may be anywhere.
            Some(at) if !is_safe && !is_at(at) => thread.snapshots.request = None,
            _ => self.interrupt_for_sample(job, tid, request.is_prompt),
        }
        Some(())
    }

    /// For a thread that is still running at the next tick, and has yet to answer.
    pub(super) fn ask_again(
        &mut self,
        job: &mut Job,
        tid: Pid,
        earlier: SampleRequest,
    ) -> Option<()> {
        let latest = job.thread(tid)?.snapshots.latest();
        let is_covered = latest.is_some_and(|latest| latest.0 >= earlier.since);
        if !self.poll(job, tid) && clock::now() - earlier.asked_at > PATIENCE && !is_covered {
            self.abandon_recheck(job, tid);
            // The request stands, so that a late stop still gives the stack.
            let (since, running) = (job.request(tid)?.since, Wait::plain(State::Running));
            job.snapshot(tid, since, running, Stack::Missing(StackEnd::DidNotStop));
        }
        Some(())
    }

    pub(super) fn may_stop_blocked(
        &mut self,
        job: &mut Job,
        tid: Pid,
        request: SampleRequest,
    ) -> Option<bool> {
        let (tracee, thread) = (self.tracees.get_mut(&tid)?, job.thread(tid)?);
        Some(
            tracee.state.is_parked
                || thread.snapshots.latest()?.1.state == State::Blocked
                    && !tracee.safety.history.makes_transfers(clock::now())
                    && survives_stop(thread.files.task, &request.blocked?),
        )
    }

    /// Stops a running thread that is not guarded, or arranges to look at it again.
    pub(super) fn stop_if_safe(&mut self, job: &mut Job, tid: Pid) -> Option<()> {
        let is_computing = job.is_computing(tid);
        let (thread, safety) = (job.thread(tid)?, &mut self.tracees.get_mut(&tid)?.safety);
        let Some(request) = &mut thread.snapshots.request else {
            safety.end_recheck();
            return None;
        };
        let can_guard = self.allowances.can_guard_transfers(clock::now());
        safety.sp = safety.sp.or(thread.stack.top());
        match safety.judge(
            &mut thread.files,
            (can_guard, is_computing),
            &mut self.blocking_sockets,
        ) {
            Verdict::Stop => {
                safety.end_recheck();
                request.asked_at = clock::now();
                let is_prompt = request.is_prompt;
                self.interrupt_for_sample(job, tid, is_prompt);
            }
            Verdict::LookAgain(gap) => {
                // At random, so that the looks don't keep step with the thread.
                let at = clock::now() + gap * 3 / 4 + fastrand::u64(..gap / 2);
                self.looks.insert((at, tid));
            }
            Verdict::SameWrite => self.answer_without_stop(job, tid, Stack::Unchanged),
            Verdict::Spare => {
                self.answer_without_stop(job, tid, Stack::Missing(StackEnd::MaybeInTransfer));
            }
        }
        Some(())
    }

    pub(super) fn answer_without_stop(&mut self, job: &mut Job, tid: Pid, stack: Stack) {
        if let Some(tracee) = self.tracees.get_mut(&tid) {
            tracee.safety.end_recheck();
        }
        if let Some(request) = job.take_request(tid) {
            job.snapshot(tid, request.since, Wait::plain(State::Running), stack);
        }
    }

    pub(super) fn abandon_recheck(&mut self, job: &mut Job, tid: Pid) {
        if self.is_rechecking(tid) {
            self.answer_without_stop(job, tid, Stack::Missing(StackEnd::MaybeInTransfer));
        }
    }

    pub(super) fn is_rechecking(&self, tid: Pid) -> bool {
        (self.tracees.get(&tid)).is_some_and(|tracee| tracee.safety.is_rechecking())
    }

    fn interrupt_for_sample(&mut self, job: &mut Job, tid: Pid, is_prompt: bool) {
        self.interrupt(tid);
        let until = clock::now() + SPIN;
        while is_prompt && !self.poll(job, tid) {
            if clock::now() >= until {
                // It may have moved to this CPU.
                return job
                    .thread(tid)
                    .into_iter()
                    .for_each(|it| it.steady_run.end());
            }
        }
    }
}

impl Taken {
    /// Answers a request, from a thread that can't change its stack for now. `awake_since` is a time
    /// since which it has not slept, with how long it had been runnable by then.
    pub fn copy(
        job: &mut Job,
        tid: Pid,
        registers: Registers,
        awake_since: Option<(u64, u64)>,
    ) -> Option<Self> {
        let (request, task) = (job.take_request(tid)?, job.task(tid)?);
        let may_rest = request.blocked.is_none() && !job.settings.suspend_always;
        let (process, noticed_at) = (job.process(task.pid)?, clock::now());
        let is_busy = process.runs.account(tid)?.is_busy();
        let (mut stopped_at, mut runnable_ns) = (request.asked_at, None);
        if !is_busy || noticed_at.saturating_sub(stopped_at) > LONGEST_PROMPT_STOP {
            // It may have waited long for a CPU to stop on, and may wait as long to go on.
            process.recount(tid);
            let account = process.runs.account(tid)?;
            let total = *runnable_ns.insert(account.count().runnable_ns());
            let (from, before) = awake_since.unwrap_or((request.asked_at, request.runnable_ns));
            stopped_at = noticed_at.min(stopped_at.max(from + total.saturating_sub(before)));
            account.set_resting(may_rest && !is_busy);
        }
        let needs_walk = process.needs_walks;
        if process.mappings.is_unloading_code() {
            process.mappings.mark_stale();
            job.update_maps(task);
        } else {
            process.mappings.look_up(task, registers.pc);
        }
        let (copy, wait) = match request.blocked {
            Some(entry) if entry.fits_stop_at(registers.get(SP).unwrap_or(0), registers.pc) => {
                let thread = job.thread(tid)?;
                thread.last_call.note_woken();
                let wait = thread.snapshots.latest()?.1.clone();
                (
                    job.stack_reader(tid)?.copy_and_remember(registers, entry),
                    wait,
                )
            }
            _ => {
                let copy = job.stack_reader(tid)?.copy_quickly(registers, needs_walk);
                (copy, Wait::plain(State::Running))
            }
        };
        Some(Self {
            is_urgent: job.may_lack_runtime(task.pid, &copy) || memory::is_blind(&copy),
            task,
            since: request.since,
            wait,
            copy,
            stopped_at,
            runnable_ns,
        })
    }

    pub fn send(self, job: &mut Job) {
        if let Some(thread) = job.thread(self.task.tid) {
            thread.steady_run.note_stop(&self.copy.registers);
        }
        job.find_code(self.task, self.copy.registers.pc);
        let stack = Stack::Copied(Box::new(self.copy));
        job.snapshot(self.task.tid, self.since, self.wait, stack);
        if self.is_urgent {
            job.channel.hurry();
        }
    }
}

/// Whether a thread that is asleep here would not notice a stop.
pub fn survives_stop(task: Task, entry: &KernelEntry) -> bool {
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
