//! A process's CPU time, memory, faults, I/O and threads, reported when they change.

use crate::model::Pid;
use crate::model::record::CounterKind;
use crate::sys::clock;

#[derive(Default)]
pub struct Counters {
    values: [Option<u64>; 6],
    peak_bytes: u64,
    read_at: u64,
    is_stale: bool,
}

impl Counters {
    /// One of the process's threads has run.
    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// Has every value reported again.
    pub fn reset(&mut self) {
        (self.values, self.read_at, self.is_stale) = (Default::default(), 0, true);
    }

    /// When they were last read, if they may have changed since.
    pub fn stale_since(&self) -> Option<u64> {
        self.is_stale.then_some(self.read_at)
    }

    /// Says whether a size that was seen by the way is worth reporting. Many processes end before
    /// their counters' turn comes.
    pub fn is_new_peak(&mut self, resident_bytes: u64) -> bool {
        let is_new = resident_bytes > self.peak_bytes + self.peak_bytes / 16;
        if is_new {
            self.peak_bytes = resident_bytes;
            self.values[CounterKind::ResidentBytes as usize] = Some(resident_bytes);
        }
        is_new
    }

    /// The values that have changed.
    pub fn read(&mut self, pid: Pid, threads: usize, now: u64) -> Vec<(CounterKind, u64)> {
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
            (CounterKind::Threads, Some(threads as u64)),
        ];
        (self.read_at, self.is_stale) = (now, false);
        let pairs = self.values.iter_mut().zip(values);
        let changes = pairs.filter_map(|(last, (kind, value))| {
            (last.replace(value?) != value).then_some((kind, value?))
        });
        changes.collect()
    }
}
