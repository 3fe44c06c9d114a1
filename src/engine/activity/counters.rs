//! A process's CPU time, memory, faults, I/O and threads, reported when they change.

use crate::model::Pid;
use crate::model::record::CounterKind;
use crate::sys::clock;

#[derive(Default)]
pub struct Counters {
    values: [Option<u64>; 6],
    peak_bytes: u64,
    stale: Stale,
}

/// Which counters may have changed since they were read.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Stale {
    #[default]
    None,
    CpuTime,
    All,
}

impl Counters {
    /// One of the process's threads has run. Without a call or a fault, that changes only CPU time.
    pub fn note_run(&mut self, has_only_computed: bool) {
        self.stale = match has_only_computed {
            true => self.stale.max(Stale::CpuTime),
            false => Stale::All,
        };
    }

    pub fn is_stale(&self) -> bool {
        self.stale != Stale::None
    }

    /// Has every value reported again.
    pub fn reset(&mut self) {
        (self.values, self.stale) = (Default::default(), Stale::All);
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
    pub fn read(&mut self, pid: Pid, threads: usize) -> Vec<(CounterKind, u64)> {
        let files = match self.stale {
            Stale::All => procfs::process::Process::new(pid).ok(),
            _ => None,
        };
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
        self.stale = Stale::None;
        let pairs = self.values.iter_mut().zip(values);
        let changes = pairs.filter_map(|(last, (kind, value))| {
            (last.replace(value?) != value).then_some((kind, value?))
        });
        changes.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_read_only_after_a_run_that_may_have_changed_them() {
        let reads_files = |runs: &[bool]| {
            let mut counters = Counters::default();
            runs.iter().for_each(|&it| counters.note_run(it));
            let changes = counters.read(std::process::id() as Pid, 1);
            assert!(changes.iter().any(|it| it.0 == CounterKind::CpuNs));
            changes.iter().any(|it| it.0 == CounterKind::PageFaults)
        };
        assert!(!reads_files(&[true, true]));
        assert!(reads_files(&[false, true]));
    }
}
