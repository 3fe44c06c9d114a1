//! Applies the kernel's records, in time order, to the job.

use rustc_hash::FxHashSet;

use super::records::Record;
use super::sample_queue::{CpuSample, SampleQueue};
use super::{Perf, SEARCH_DELAY};
use crate::engine::backend::Backend;
use crate::engine::targets::{Job, refusal};
use crate::model::Pid;
use crate::model::observation::{Origin, Region};
use crate::sys::clock;
use crate::sys::proc::{self, Task};

const EVENTS_DROPPED: &str = "{} is setuid or can't be read, so perf can't sample it or its \
    children; use --engine ptrace as root";

impl Perf {
    pub(super) fn follow(&mut self, job: &mut Job, ring: usize, record: Record) {
        match record {
            Record::Sample {
                tid,
                period_ns,
                copy,
            } => {
                let sample = copy.map_or(CpuSample::InKernel, CpuSample::Sampled);
                self.on_sample(job, tid, sample, period_ns);
            }
            Record::Mapped(pid, region) => self.on_mapping(job, pid, region),
            Record::Named {
                task,
                name,
                is_exec: true,
            } => self.on_exec(job, task, name),
            Record::Named { task, name, .. } => job.rename_in_retrospect(task.tid, &name),
            Record::Born { task, parent } => self.on_birth(job, task, parent),
            Record::Ended(task) => self.on_exit(job, task),
            Record::Lost(count) => {
                job.costs.rings[ring].lost_records += count;
                self.lost_at = Some(clock::now());
                self.search_at.get_or_insert(clock::now() + SEARCH_DELAY);
                (job.processes()).for_each(|process| process.mappings.mark_stale());
            }
            Record::Throttled => job.costs.rings[ring].throttles += 1,
        }
    }

    fn on_sample(&mut self, job: &mut Job, tid: Pid, sample: CpuSample, period_ns: u64) {
        if job.task(tid).is_none() {
            return;
        }
        job.note_event(tid);
        let queue = self.queues.entry(tid).or_default();
        // The command's own event goes on reporting the period that it was opened with.
        let changed_ns = self
            .first_period
            .short_ns()
            .filter(|_| job.command == Some(tid));
        let period_ns = changed_ns.unwrap_or(period_ns);
        if period_ns < self.rings.period_ns {
            // An older one would shift a short life towards its start.
            queue.discard();
        }
        queue.add(sample, period_ns);
        if let Some(sample) = job.request(tid).and_then(|_| queue.fresh()) {
            self.answer(job, tid, sample);
        }
    }

    fn on_mapping(&mut self, job: &mut Job, pid: Pid, new: Region) {
        let Some(process) = job.process(pid) else {
            return;
        };
        // Mappings that were there before we came have yet to be read.
        if process.mappings.is_empty() && process.origin == Origin::Found {
            process.mappings.mark_stale();
        }
        if process.mappings.add(new) {
            for tid in process.threads.keys() {
                (self.queues.get_mut(tid).into_iter()).for_each(SampleQueue::discard);
            }
        }
    }

    /// Adds the threads and children whose births were lost. They have their events all the same.
    pub(super) fn find_unannounced(&mut self, job: &mut Job) {
        let mut others = proc::processes();
        others.retain(|&pid| job.settings.with_children && !job.has_process(pid));
        let mut others = Vec::from_iter(others.into_iter().filter_map(|pid| {
            let stat = Task::leader(pid).stat().ok()?;
            (!stat.is_exiting && pid != Task::own().pid).then_some((pid, stat))
        }));
        while let Some(at) = others.iter().position(|it| job.has_process(it.1.parent)) {
            let (pid, stat) = others.swap_remove(at);
            job.found_process(pid, &stat);
        }
        for pid in job.pids() {
            for tid in proc::threads(pid) {
                let task = Task { pid, tid };
                if job.task(tid).is_none() && task.stat().is_ok_and(|stat| !stat.is_exiting) {
                    job.start_thread(task, None);
                    self.queues.entry(tid).or_default();
                }
            }
        }
    }

    /// Gives up what is kept for the threads whose exits were lost.
    pub(super) fn forget_ended(&mut self, job: &Job) {
        let alive = FxHashSet::from_iter(job.pids().into_iter().flat_map(proc::threads));
        let ended = self.events.extract_if(|tid, _| !alive.contains(tid));
        self.orphans.extend(ended.flat_map(|(_, events)| events));
        self.queues.retain(|tid, _| alive.contains(tid));
    }

    fn on_exec(&mut self, job: &mut Job, task: Task, name: String) {
        let is_known = job.has_process(task.pid) || job.command == Some(task.pid);
        if !is_known && !job.settings.with_children {
            return;
        }
        self.settle(job, task.tid);
        let parent = task.stat().map_or(0, |stat| stat.parent);
        job.start_process(task.pid, parent, name.clone(), Origin::Exec);
        job.start_thread(task, Some(name));
        self.queues.entry(task.tid).or_default().discard();
        if refusal::is_32_bit(task.pid) {
            job.mark_foreign(task.pid);
        }
    }

    fn on_birth(&mut self, job: &mut Job, task: Task, parent: Task) {
        let name = job
            .thread(parent.tid)
            .map(|thread| thread.name().to_owned());
        let Some(name) = name.filter(|_| job.task(task.tid).is_none()) else {
            return;
        };
        if task.pid == task.tid && job.settings.with_children {
            let inherited = job.process(parent.pid).map(|it| it.mappings.inherited());
            job.start_process(task.pid, parent.pid, name.clone(), Origin::Fork);
            if let Some((process, mappings)) = job.process(task.pid).zip(inherited) {
                process.mappings = mappings;
            }
        }
        if job.has_process(task.pid) {
            job.start_thread(task, Some(name));
            job.note_creation(parent, task.tid);
            self.queues.insert(task.tid, SampleQueue::from_birth());
        }
    }

    fn on_exit(&mut self, job: &mut Job, task: Task) {
        // After an attach, every thread that was there would get the shorter period too.
        if job.command.is_some() && job.request(task.tid).is_some() {
            self.first_period.note_unsampled_end(clock::now());
        }
        self.settle(job, task.tid);
        self.queues.remove(&task.tid);
        (self.orphans).extend(self.events.remove(&task.tid).into_iter().flatten());
        // The kernel says the same when it takes the events from a program that has just begun.
        if task.tid == task.pid && task.stat().is_ok_and(|stat| !stat.is_exiting) {
            return job.warn("events dropped", task.pid, EVENTS_DROPPED);
        }
        job.end_thread(task.tid);
        if (job.process(task.pid)).is_some_and(|process| process.threads.is_empty()) {
            job.end_process(task.pid);
        }
    }
}
