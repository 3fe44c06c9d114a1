//! Applies the kernel's records, in time order, to the job.

use super::Perf;
use super::records::Record;
use super::supply::{Supply, Token};
use crate::engine::job::Job;
use crate::engine::{Backend, targets};
use crate::model::Pid;
use crate::model::observation::{Origin, Region};
use crate::sys::clock;
use crate::sys::proc::Task;

const EVENTS_DROPPED: &str = "{} is setuid or can't be read, so perf can't sample it or its \
    children; use --engine ptrace as root";

impl Perf {
    pub(super) fn follow(&mut self, job: &mut Job, ring: usize, record: Record) {
        match record {
            Record::Sample(tid, copy) => {
                self.on_sample(job, tid, copy.map_or(Token::InKernel, Token::Sampled));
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
                (job.processes.values_mut()).for_each(|process| process.memory.is_stale = true);
            }
            Record::Throttled => job.costs.rings[ring].throttles += 1,
        }
    }

    fn on_sample(&mut self, job: &mut Job, tid: Pid, token: Token) {
        let Some(thread) = job.thread(tid) else {
            return;
        };
        let supply = self.supplies.entry(tid).or_default();
        supply.add(token, self.rings.period_ns);
        if let Some(token) = thread.due.as_ref().and_then(|_| supply.fresh()) {
            self.pay(job, tid, token);
        }
    }

    fn on_mapping(&mut self, job: &mut Job, pid: Pid, new: Region) {
        let Some(process) = job.processes.get_mut(&pid) else {
            return;
        };
        let overlaps =
            |old: &Region| old.range.start < new.range.end && new.range.start < old.range.end;
        let regions = &mut process.memory.regions;
        if (regions.iter()).any(|old| overlaps(old) && old.inode != new.inode) {
            for tid in process.threads.keys() {
                self.supplies
                    .get_mut(tid)
                    .into_iter()
                    .for_each(Supply::discard);
            }
        }
        // Mappings that were there before we came have yet to be read.
        process.memory.is_stale |= regions.is_empty() && process.origin == Origin::Found;
        insert(regions, new);
        process.memory.is_unannounced = true;
    }

    fn on_exec(&mut self, job: &mut Job, task: Task, name: String) {
        let is_known = job.processes.contains_key(&task.pid) || job.command == Some(task.pid);
        if !is_known && !job.settings.with_children {
            return;
        }
        self.settle(job, task.tid);
        let parent = task.stat_once().map_or(0, |stat| stat.parent);
        job.start_process(task.pid, parent, name.clone(), Origin::Exec);
        job.start_thread(task, Some(name));
        self.supplies.entry(task.tid).or_default().discard();
        if targets::is_32_bit(task.pid) {
            targets::mark_foreign(job, task.pid);
        }
    }

    fn on_birth(&mut self, job: &mut Job, task: Task, parent: Task) {
        let name = job.thread(parent.tid).map(|thread| thread.name.clone());
        let Some(name) = name.filter(|_| !job.pids.contains_key(&task.tid)) else {
            return;
        };
        if task.pid == task.tid && job.settings.with_children {
            let inherited = job
                .processes
                .get(&parent.pid)
                .map(|p| p.memory.regions.clone());
            job.start_process(task.pid, parent.pid, name.clone(), Origin::Fork);
            if let Some((process, regions)) = job.processes.get_mut(&task.pid).zip(inherited) {
                process.memory.is_unannounced = !regions.is_empty();
                process.memory.regions = regions;
            }
        }
        if job.processes.contains_key(&task.pid) {
            job.start_thread(task, Some(name));
            self.supplies.insert(task.tid, Supply::from_birth());
        }
    }

    fn on_exit(&mut self, job: &mut Job, task: Task) {
        self.settle(job, task.tid);
        self.supplies.remove(&task.tid);
        // The kernel says the same when it takes the events from a program that has just begun.
        if task.tid == task.pid && task.stat_once().is_ok_and(|stat| !stat.is_exiting) {
            return job.warn("events dropped", task.pid, EVENTS_DROPPED);
        }
        job.end_thread(task.tid);
        if (job.processes.get(&task.pid)).is_some_and(|process| process.threads.is_empty()) {
            job.end_process(task.pid);
        }
    }
}

/// Adds a mapping, in place of whatever was there.
fn insert(regions: &mut Vec<Region>, new: Region) {
    let first = regions.partition_point(|old| old.range.end <= new.range.start);
    let end = regions
        .partition_point(|old| old.range.start < new.range.end)
        .max(first);
    let mut before = regions[first..end].first().cloned();
    let mut after = regions[first..end].last().cloned();
    if let Some(old) = &mut before {
        old.range.end = new.range.start;
    }
    if let Some(old) = &mut after {
        old.file_offset = old
            .file_offset
            .wrapping_add(new.range.end - old.range.start);
        old.range.start = new.range.end;
    }
    let parts = [before, Some(new), after].into_iter().flatten();
    regions.splice(first..end, parts.filter(|region| !region.range.is_empty()));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region(start: u64, end: u64) -> Region {
        Region {
            range: start..end,
            file_offset: 0,
            device: (0, 0),
            inode: start,
            path: Vec::new(),
        }
    }

    #[test]
    fn a_mapping_splits_the_one_that_it_lands_in() {
        let mut regions = vec![region(10, 50), region(60, 70)];
        insert(&mut regions, region(20, 30));
        insert(&mut regions, region(55, 80));
        let seen = regions
            .iter()
            .map(|r| (r.range.clone(), r.file_offset, r.inode));
        let expected = [
            (10..20, 0, 10),
            (20..30, 0, 20),
            (30..50, 20, 10),
            (55..80, 0, 55),
        ];
        assert!(seen.eq(expected));
    }
}
