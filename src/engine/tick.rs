//! One tick: looks at the threads that have changed, and at the counters.

use super::activity::CpuLimits;
use super::backend::Backend;
use super::examine::examine;
use super::targets::{Job, SampleRequest};
use crate::model::observation::{Observation, Retake, Stack};
use crate::model::resource::Resource;
use crate::model::{Pid, Tick};
use crate::sys::budget::Budget;
use crate::sys::clock::{self, MILLISECOND};
use crate::sys::proc::{RunQueue, Task};

const COUNTER_INTERVAL: u64 = 100 * MILLISECOND;

/// What ticks may spend.
pub struct Ticker {
    run_queue: RunQueue,
    counters: Budget,
    next_counters_at: u64,
    titles: Budget,
    cpu_limits: CpuLimits,
}

impl Ticker {
    pub fn new() -> Self {
        Self {
            run_queue: RunQueue::open(),
            counters: Budget::new(1000, MILLISECOND),
            next_counters_at: 0,
            titles: Budget::new(200, 50 * MILLISECOND),
            cpu_limits: CpuLimits::default(),
        }
    }

    /// Returns whether the whole job is known to have done nothing but compute.
    pub fn sample(&mut self, job: &mut Job, backend: &mut dyn Backend, tick: Tick) -> bool {
        let runnable = || self.run_queue.length();
        let (processes, mut steady) = (job.process_count(), 0);
        for pid in job.begin_tick(tick, runnable, |tid| backend.has_made_no_call(tid)) {
            if let Some(request) = steady_request(job, backend, pid, tick) {
                backend.sample_running(job, pid, request);
                job.note_stale_counters(pid, true);
                self.report_title(job, pid, Some(pid), tick);
                steady += 1;
            } else {
                self.sample_process(job, backend, pid, tick);
            }
        }
        steady > 0 && steady == processes
    }

    fn sample_process(
        &mut self,
        job: &mut Job,
        backend: &mut dyn Backend,
        pid: Pid,
        tick: Tick,
    ) -> Option<()> {
        let (changed, process) = (job.changes(pid, tick)?.threads, job.process(pid)?);
        let may_have_new_owners = !changed.is_empty() || process.locks.is_incomplete();
        if !changed.is_empty() {
            let has_only_computed = changed.iter().all(|tid| {
                let thread = process.threads.get(tid);
                thread.is_some_and(|it| it.steady_run.goes_on(|| backend.has_made_no_call(*tid)))
            });
            job.note_stale_counters(pid, has_only_computed);
            job.peers.note_run(pid);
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

    /// Reads them in the order in which they went stale, as far as the budget goes.
    pub fn read_counters(&mut self, job: &mut Job, now: u64) {
        if now < self.next_counters_at {
            return;
        }
        self.next_counters_at = now + COUNTER_INTERVAL;
        let time_ns = job.elapsed();
        while let Some(&pid) = job.stale_counters.front() {
            let changes = match job.process(pid).filter(|it| it.counters.is_stale()) {
                Some(it) => (self.counters).spend(|| it.counters.read(pid, it.threads.len())),
                None => Some(Vec::new()),
            };
            let Some(changes) = changes else {
                break;
            };
            job.stale_counters.pop_front();
            for (kind, value) in changes {
                job.channel.send(Observation::Counter {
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

/// For a process whose one thread only computes, on a CPU of its own. Its run time can go unread
/// between two looks: a stop that doesn't come at once shows that it has lost the CPU.
fn steady_request(
    job: &mut Job,
    backend: &dyn Backend,
    pid: Pid,
    tick: Tick,
) -> Option<SampleRequest> {
    only_computes(job, backend, pid).then_some(())?;
    let process = job.process(pid).filter(|it| it.threads.len() == 1)?;
    let thread = process.threads.get(&pid)?;
    // A new interval or the end of a pause has yet to hear of it.
    (thread.has_run() && thread.snapshots.is_running()).then_some(())?;
    let (run, now) = (&thread.steady_run, clock::now());
    let cpu = run.cpu(now).filter(|_| run.shows_in_stops())?;
    let request = job.request_for_running(pid, tick, cpu)?;
    request.is_prompt.then_some(())?;
    Some(SampleRequest {
        runnable_ns: job.account(pid)?.assume_running(now),
        ..request
    })
}

/// Whether its latest snapshot may stand, on the evidence of its run time.
fn may_stand(job: &mut Job, backend: &dyn Backend, tid: Pid) -> bool {
    let is_run_time_true = !job.settings.suspend_always && !backend.abilities().distorts_run_times;
    is_run_time_true && job.thread(tid).is_some_and(|it| it.snapshots.is_answered())
}

fn only_computes(job: &mut Job, backend: &dyn Backend, tid: Pid) -> bool {
    backend.has_made_no_call(tid) && may_stand(job, backend, tid) && !job.is_excluded(tid)
}

fn sample_thread(job: &mut Job, backend: &mut dyn Backend, task: Task, tick: Tick) -> Option<()> {
    let (tid, period_ns, now) = (task.tid, job.settings.period_ns, clock::now());
    let thread = job.thread(tid).filter(|it| it.snapshots.has_begun(tick))?;
    let steady_cpu = thread.steady_run.cpu(now);
    let may_stand = may_stand(job, backend, tid);
    let account = job.account(tid)?;
    let is_state_short = account.is_state_short(now, period_ns) && may_stand;
    if may_stand && account.has_hardly_moved(period_ns) && backend.has_stayed_awake(job, tid) {
        // It is stopped once for each period that it gets to run, however many want a CPU.
        note_run(job, task, tick);
        return job.account(tid).map(|it| it.set_resting(true));
    }
    // A page fault can put it to sleep with no call.
    let is_awake = |job: &mut Job| {
        Some(job.account(tid)?.has_kept_running(now) || job.thread(tid)?.is_awake())
    };
    match (job.unseen_since(tid, tick), steady_cpu) {
        // Its next stack can stand for the time before.
        (Some(since), _) if job.thread(tid)?.is_awake() => examine(job, backend, tid, since),
        (Some(since), _) => {
            job.count_unseen_run(tid, since);
            examine(job, backend, tid, tick);
        }
        _ if is_state_short => {}
        (_, Some(cpu)) if only_computes(job, backend, tid) && is_awake(job)? => {
            note_run(job, task, tick);
            job.account(tid)?.set_resting(false);
            let request = job.request_for_running(tid, tick, cpu)?;
            backend.sample_running(job, tid, request);
        }
        _ => examine(job, backend, tid, tick),
    }
    job.account(tid).map(|it| it.note_look(now))
}

/// For a running thread that is not examined.
fn note_run(job: &mut Job, task: Task, tick: Tick) {
    job.note_run(task.tid);
    job.wakes.note_run(task, tick);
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
