//! One tick: looks at the threads that have changed, and at the counters.

use super::activity::{CpuLimits, Polling};
use super::backend::Backend;
use super::examine::examine;
use super::targets::Job;
use crate::model::observation::{Observation, Retake, Stack, Wait};
use crate::model::record::{StackEnd, State};
use crate::model::resource::Resource;
use crate::model::{Pid, Tick};
use crate::sys::budget::Budget;
use crate::sys::clock::{self, MILLISECOND};
use crate::sys::proc::{RunQueue, Task};

const COUNTER_INTERVAL: u64 = 100 * MILLISECOND;

/// What ticks may spend.
pub struct Ticker {
    polling: Polling,
    run_queue: RunQueue,
    counters: Budget,
    next_counters_at: u64,
    titles: Budget,
    cpu_limits: CpuLimits,
}

impl Ticker {
    pub fn new() -> Self {
        Self {
            polling: Polling::default(),
            run_queue: RunQueue::open(),
            counters: Budget::new(1000, MILLISECOND),
            next_counters_at: 0,
            titles: Budget::of_cpu_time(200, 50 * MILLISECOND),
            cpu_limits: CpuLimits::default(),
        }
    }

    pub fn sample(&mut self, job: &mut Job, backend: &mut dyn Backend, tick: Tick) {
        self.polling.begin_tick(tick, || {
            // The kernel counts the runnable threads of the whole machine, this one included.
            let others = self.run_queue.length().map(|it| it.saturating_sub(1));
            job.wakes.is_seeking_waker() || !others.is_some_and(|it| job.has_still_running(it))
        });
        let stride = self.polling.longest_stride().into();
        job.costs.longest_stride = job.costs.longest_stride.max(stride);
        let mut pids = Vec::new();
        for (&pid, rest) in &job.rests {
            pids.extend((!rest.is_some_and(|it| self.polling.passes_over(it))).then_some(pid));
        }
        for pid in pids {
            self.sample_process(job, backend, pid, tick);
        }
    }

    fn sample_process(
        &mut self,
        job: &mut Job,
        backend: &mut dyn Backend,
        pid: Pid,
        tick: Tick,
    ) -> Option<()> {
        let process = job.process(pid)?;
        let changes = process.changes(clock::now(), &mut self.polling);
        let changed = &changes.threads;
        let has_work_left = process.title.is_stale() || process.locks.is_incomplete();
        let rest = changes.rest.filter(|_| !has_work_left);
        let may_have_new_owners = !changed.is_empty() || process.locks.is_incomplete();
        if !changed.is_empty() {
            process.counters.mark_stale();
            job.peers.note_run(pid);
        }
        job.rests.insert(pid, rest);
        if changes.is_partial {
            job.wakes.note_unseen(pid, tick);
        }
        for (place, &tid) in changed.iter().enumerate() {
            if place > 0 {
                backend.pump(job);
            }
            sample_thread(job, backend, Task { pid, tid }, tick);
            self.report_queued(job, Task { pid, tid }, tick);
        }
        self.report_title(job, pid, changed.first().copied(), tick);
        if may_have_new_owners {
            update_owners(job, pid, tick);
        }
        let process = job.process(pid).filter(|it| it.threads.is_empty())?;
        match process.is_foreign || !backend.abilities().reports_every_exit {
            true => job.end_process(pid),
            false => backend.settle(job, pid),
        }
        Some(())
    }

    fn report_queued(&mut self, job: &mut Job, task: Task, tick: Tick) -> Option<()> {
        let (tid, now, period_ns) = (task.tid, clock::now(), job.settings.period_ns);
        let periods = Some(job.account(tid)?.take_queued(now, period_ns)).filter(|&it| it > 0)?;
        job.channel.send(Observation::Queued { tid, tick, periods });
        (job.channel).send(Observation::CpuLimit(self.cpu_limits.read(task, now)?));
        Some(())
    }

    fn report_title(
        &mut self,
        job: &mut Job,
        pid: Pid,
        runner: Option<Pid>,
        tick: Tick,
    ) -> Option<()> {
        let (now, no_arguments) = (job.schedule.time_of(tick), job.settings.no_arguments);
        let title = &mut job.process(pid).filter(|_| !no_arguments)?.title;
        if let Some(tid) = runner {
            title.note_run(Task { pid, tid });
        }
        title.is_due(now).then_some(())?;
        let line = self.titles.spend(|| title.read(now))??;
        job.channel.send(Observation::Command { pid, tick, line });
        Some(())
    }

    /// Reads those that are most out of date, as far as the budget goes.
    pub fn read_counters(&mut self, job: &mut Job, now: u64) {
        if now < self.next_counters_at {
            return;
        }
        self.next_counters_at = now + COUNTER_INTERVAL;
        let (time_ns, channel) = (job.elapsed(), job.channel.clone());
        let mut stale = Vec::from_iter(
            job.processes()
                .filter(|it| it.counters.stale_since().is_some()),
        );
        stale.sort_unstable_by_key(|process| (process.counters.stale_since(), process.pid));
        for process in stale {
            let (pid, threads) = (process.pid, process.threads.len());
            let Some(changes) = self
                .counters
                .spend(|| process.counters.read(pid, threads, now))
            else {
                break;
            };
            for (kind, value) in changes {
                channel.send(Observation::Counter {
                    pid,
                    time_ns,
                    kind,
                    value,
                });
            }
        }
    }
}

/// Takes a snapshot again, if the thread is still where it was.
pub fn retake(job: &mut Job, backend: &mut dyn Backend, retake: Retake) -> Option<()> {
    let (tid, is_once) = (retake.tid, job.settings.once);
    let process = job.process_of(tid)?;
    process.needs_walks |= retake.needs_walk;
    let snapshots = &mut process.threads.get_mut(&tid)?.snapshots;
    let since = snapshots.retake(retake.since)?;
    // For a running thread, any moment of the period is as good as another.
    let can_stop = snapshots.is_running() && backend.abilities().samples_on_demand;
    process.recount(tid);
    if process.runs.account(tid)?.is_resting() || is_once || can_stop {
        process.runs.watch(tid);
        let pid = process.pid;
        job.end_rest(pid);
        examine(job, backend, tid, since);
    }
    Some(())
}

fn sample_thread(job: &mut Job, backend: &mut dyn Backend, task: Task, tick: Tick) -> Option<()> {
    let (tid, period_ns) = (task.tid, job.settings.period_ns);
    let is_count_true = !job.settings.suspend_always && !backend.abilities().distorts_run_times;
    let snapshots = &job.thread(tid)?.snapshots;
    snapshots.has_begun(tick).then_some(())?;
    let may_stand = is_count_true && snapshots.request.is_none() && snapshots.latest().is_some();
    let account = job.account(tid)?;
    let unseen = account.take_unseen(period_ns);
    let now = clock::now();
    let is_state_short = account.is_state_short(now, period_ns);
    if may_stand && account.has_hardly_moved(period_ns) && backend.has_stayed_awake(job, tid) {
        // It is stopped once for each period that it gets to run, however many want a CPU.
        job.wakes.note_run(task, tick);
        job.account(tid)?.set_resting(true);
        return Some(());
    }
    if unseen > 0 {
        let since = make_up_for_run(job, tid, tick.saturating_sub(unseen));
        examine(job, backend, tid, since.unwrap_or(tick));
    } else if let Some(cpu) = (job.thread(tid)?.steady_run.cpu(now))
        .filter(|_| may_stand && !is_state_short && backend.has_made_no_call(tid))
    {
        job.wakes.note_run(task, tick);
        job.account(tid)?.set_resting(false);
        let request = job.request_for_running(tid, tick, cpu)?;
        backend.sample_running(job, tid, request);
    } else if !(may_stand && is_state_short) {
        examine(job, backend, tid, tick);
    }
    job.account(tid)?.note_look(now);
    Some(())
}

/// A thread has run unseen from about `since` on. Returns that tick if it is still running, so that
/// its next stack can stand for it.
fn make_up_for_run(job: &mut Job, tid: Pid, since: Tick) -> Option<Tick> {
    let thread = job.thread(tid)?;
    let since = since.max(thread.snapshots.latest()?.0);
    if thread.is_awake() {
        return Some(since);
    }
    let no_stack = Stack::Missing(StackEnd::BetweenLooks);
    job.snapshot(tid, since, Wait::plain(State::Running), no_stack);
    None
}

fn update_owners(job: &mut Job, pid: Pid, tick: Tick) -> Option<()> {
    let process = job.process(pid).filter(|it| it.has_lock_waiters())?;
    let memory = process.mappings.remote(Task::leader(pid));
    let mutexes = process.locks.owners(pid, memory);
    for (tid, mutex, holder) in mutexes.into_iter().chain(job.runtime_owners(pid)) {
        let latest = job
            .thread(tid)
            .and_then(|it| it.snapshots.latest().cloned());
        if let Some((_, mut wait)) = latest
            && let Resource::Futex { address, owner, .. } = &mut wait.resource
            && *address == mutex
            && holder != Some(tid)
            && std::mem::replace(owner, holder) != holder
        {
            job.snapshot(tid, tick, wait, Stack::Unchanged);
        }
    }
    Some(())
}
