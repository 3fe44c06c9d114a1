//! One tick: looks at the threads that have changed, and at the counters.

use super::activity::{CpuLimits, SearchBudgets};
use super::backend::Backend;
use super::examine::examine;
use super::targets::Job;
use crate::model::observation::{Observation, Retake, Stack};
use crate::model::resource::Resource;
use crate::model::{Pid, Tick};
use crate::sys::budget::Budget;
use crate::sys::clock::{self, MILLISECOND};
use crate::sys::proc::Task;

const COUNTER_INTERVAL: u64 = 100 * MILLISECOND;

/// What ticks may spend.
pub struct Ticker {
    searches: SearchBudgets,
    counters: Budget,
    next_counters_at: u64,
    titles: Budget,
    cpu_limits: CpuLimits,
}

impl Ticker {
    pub fn new() -> Self {
        Self {
            searches: SearchBudgets::default(),
            counters: Budget::new(1000, MILLISECOND),
            next_counters_at: 0,
            titles: Budget::of_cpu_time(200, 50 * MILLISECOND),
            cpu_limits: CpuLimits::default(),
        }
    }

    pub fn sample_process(
        &mut self,
        job: &mut Job,
        backend: &mut dyn Backend,
        pid: Pid,
        tick: Tick,
    ) {
        let Some(process) = job.process(pid) else {
            return;
        };
        let changed = process.changed_threads(&mut self.searches);
        if !changed.is_empty() {
            process.counters.mark_stale();
        }
        let may_have_new_owners = !changed.is_empty() || process.locks.is_incomplete();
        for (place, &tid) in changed.iter().enumerate() {
            if place > 0 {
                backend.pump(job);
            }
            if needs_a_look(job, backend, tid, tick) == Some(true) {
                examine(job, backend, tid, tick);
            }
            self.report_queued(job, Task { pid, tid }, tick);
        }
        if !changed.is_empty() {
            job.peers.note_run(pid);
        }
        self.report_title(job, pid, changed.first().copied(), tick);
        if may_have_new_owners {
            update_owners(job, pid, tick);
        }
        match job.process(pid).filter(|it| it.threads.is_empty()) {
            Some(process) if process.is_foreign || !backend.abilities().reports_every_exit => {
                job.end_process(pid)
            }
            Some(_) => backend.settle(job, pid),
            None => {}
        }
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
        let words = self.titles.spend(|| title.read(now))??;
        job.channel.send(Observation::Command { pid, tick, words });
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
        examine(job, backend, tid, since);
    }
    Some(())
}

fn needs_a_look(job: &mut Job, backend: &dyn Backend, tid: Pid, tick: Tick) -> Option<bool> {
    let period_ns = job.settings.period_ns;
    let is_count_true = !job.settings.suspend_always && !backend.abilities().distorts_run_times;
    let snapshots = &job
        .thread(tid)
        .filter(|it| it.snapshots.has_begun(tick))?
        .snapshots;
    let may_stand = is_count_true && snapshots.request.is_none() && snapshots.latest().is_some();
    Some(!(job.account(tid)?.is_state_short(clock::now(), period_ns) && may_stand))
}

fn update_owners(job: &mut Job, pid: Pid, tick: Tick) -> Option<()> {
    let process = job.process(pid)?;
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
