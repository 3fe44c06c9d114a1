//! Each process's CPU time, memory, faults, I/O and threads, reported when they change.

use super::job::Job;
use crate::model::Pid;
use crate::model::observation::Observation;
use crate::model::record::CounterKind;
use crate::sys::budget::Budget;
use crate::sys::clock::{self, MILLISECOND};

const INTERVAL: u64 = 100 * MILLISECOND;

/// One process's counters.
#[derive(Default)]
pub struct Counters {
    values: [Option<u64>; 6],
    read_at: u64,
    /// One of its threads has run since.
    pub is_stale: bool,
}

/// Decides whose counters to read.
pub struct Meter {
    budget: Budget,
    next_at: u64,
}

impl Default for Meter {
    fn default() -> Self {
        Self {
            budget: Budget::new(1000, MILLISECOND),
            next_at: 0,
        }
    }
}

impl Meter {
    /// Reads those that are most out of date, as far as the budget goes.
    pub fn read(&mut self, job: &mut Job, now: u64) {
        if now < self.next_at {
            return;
        }
        self.next_at = now + INTERVAL;
        let stale = job.processes.iter().filter(|(_, p)| p.counters.is_stale);
        let mut stale: Vec<_> = stale.map(|(&pid, p)| (p.counters.read_at, pid)).collect();
        stale.sort_unstable();
        for (_, pid) in stale {
            if self.budget.spend(|| report(job, pid, now)).is_none() {
                break;
            }
        }
    }
}

fn report(job: &mut Job, pid: Pid, now: u64) {
    let time_ns = job.elapsed();
    let Some(process) = job.processes.get_mut(&pid) else {
        return;
    };
    let files = procfs::process::Process::new(pid).ok();
    let stat = files.as_ref().and_then(|files| files.stat().ok());
    let io = files.as_ref().and_then(|files| files.io().ok());
    let (stat, io) = (stat.as_ref(), io.as_ref());
    let resident = stat.map(|stat| stat.rss.saturating_mul(procfs::page_size()));
    let values = [
        (CounterKind::CpuNs, clock::process_cpu(pid)),
        (CounterKind::ResidentBytes, resident),
        (CounterKind::PageFaults, stat.map(|s| s.minflt + s.majflt)),
        (CounterKind::BytesRead, io.map(|io| io.rchar)),
        (CounterKind::BytesWritten, io.map(|io| io.wchar)),
        (CounterKind::Threads, Some(process.threads.len() as u64)),
    ];
    let counters = &mut process.counters;
    (counters.read_at, counters.is_stale) = (now, false);
    for (last, (kind, value)) in counters.values.iter_mut().zip(values) {
        if let Some(value) = value.filter(|&value| last.replace(value) != Some(value)) {
            job.channel.send(Observation::Counter {
                pid,
                time_ns,
                kind,
                value,
            });
        }
    }
}
