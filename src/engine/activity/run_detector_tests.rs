//! The run detector against a process whose clocks are set by hand.

use super::{Polling, RunClocks, RunDetector};
use crate::model::{Pid, Tick};
use crate::sys::clock::{MILLISECOND, SECOND};
use crate::sys::proc::RunCount;

const THREADS: Pid = 100;
const BUSY: Pid = 0;

/// Thread 0 runs on every tick, and the others sleep until they are told to run.
struct Process {
    now: u64,
    run_ns: Vec<u64>,
    reads: usize,
    clock_reads: usize,
    /// The busy thread gains this much between any two reads.
    drift_ns: u64,
    polling: Polling,
    /// The machine has a runnable thread that is not known to be.
    is_suspicious: bool,
}

impl RunClocks for Process {
    fn now(&self) -> u64 {
        self.now
    }
    fn process_cpu(&mut self) -> Option<u64> {
        self.clock_reads += 1;
        self.run_ns[0] += self.drift_ns;
        Some(self.run_ns.iter().sum())
    }
    fn count(&mut self, tid: Pid) -> Option<RunCount> {
        self.reads += 1;
        self.run_ns[0] += self.drift_ns;
        Some(RunCount {
            run_ns: self.run_ns[tid as usize],
            queued_ns: 0,
            switches: 1,
        })
    }
    fn is_awake(&mut self, tid: Pid) -> bool {
        tid == BUSY
    }
    fn note_cold(&mut self, _: Pid) {}
}

impl Process {
    fn settled() -> (Self, RunDetector) {
        Self::settled_with(THREADS)
    }

    fn settled_with(threads: Pid) -> (Self, RunDetector) {
        let mut process = Self {
            now: SECOND,
            run_ns: vec![MILLISECOND; threads as usize],
            reads: 0,
            clock_reads: 0,
            drift_ns: 0,
            polling: Polling::default(),
            is_suspicious: false,
        };
        let mut detector = RunDetector::default();
        (0..threads).for_each(|tid| detector.watch(tid));
        assert_eq!(process.tick(&mut detector).len(), threads as usize - 1);
        (0..10).for_each(|_| drop(process.tick(&mut detector)));
        (process, detector)
    }

    /// The sleepers that are found to have changed, which then get their snapshots.
    fn tick(&mut self, detector: &mut RunDetector) -> Vec<Pid> {
        (self.now, self.reads) = (self.now + 10 * MILLISECOND, 0);
        self.run_ns[0] += 10 * MILLISECOND;
        let mut polling = std::mem::take(&mut self.polling);
        let tick = (self.now / (10 * MILLISECOND)) as Tick;
        polling.begin_tick(tick);
        if self.is_suspicious {
            polling.suspect_wake(tick);
        }
        let mut changed = detector.changes(self.now, self, &mut polling).threads;
        self.polling = polling;
        for &tid in &changed {
            let account = detector.account(tid).unwrap();
            account.set_running(tid == BUSY);
            account.set_resting(tid != BUSY);
        }
        changed.retain(|&tid| tid != BUSY);
        changed.sort_unstable();
        changed
    }
}

#[test]
fn sleepers_cost_no_read() {
    let (mut process, mut detector) = Process::settled();
    assert_eq!((process.tick(&mut detector), process.reads), (vec![], 1));
}

#[test]
fn a_sleeper_that_has_run_is_found() {
    for (what, runners, ran_ns, has_died, drift_ns, most_ticks) in [
        ("one", vec![7], 1000, false, 0, 1),
        ("several", vec![3, 50, 99], 1, false, 0, 1),
        (
            "for less than the busy thread gains during the reads",
            vec![7],
            1000,
            false,
            5000,
            8,
        ),
        (
            "for less than is allowed for a thread that has died",
            vec![7],
            1000,
            true,
            0,
            8,
        ),
    ] {
        let (mut process, mut detector) = Process::settled();
        process.drift_ns = drift_ns;
        if has_died {
            detector.remove(20, &mut process);
        }
        (runners.iter()).for_each(|&tid| process.run_ns[tid as usize] += ran_ns);
        let found = Vec::from_iter((0..most_ticks).flat_map(|_| process.tick(&mut detector)));
        assert_eq!(found, runners, "{what}");
    }
}

#[test]
fn time_that_no_living_thread_explains_is_searched_for_once() {
    let (mut process, mut detector) = Process::settled();
    process.run_ns.push(MILLISECOND);
    let reads = [(); 2].map(|()| (process.tick(&mut detector), process.reads));
    assert_eq!(reads, [(vec![], THREADS as usize + 1), (vec![], 1)]);
}

#[test]
fn a_thread_that_has_run_is_read_on_every_tick_for_two_seconds() {
    let (mut process, mut detector) = Process::settled();
    process.run_ns[7] += 1;
    let reads = Vec::from_iter((0..300).map(|_| (process.tick(&mut detector), process.reads).1));
    assert_eq!((reads[1], reads[190], reads[210]), (2, 2, 1));
}

#[test]
fn a_large_process_is_surveyed_in_turn_unless_a_thread_may_have_woken() {
    let (mut process, mut detector) = Process::settled_with(2000);
    let mut surveys = |process: &mut Process, waker_gap| {
        process.clock_reads = 0;
        for tick in 1..=1000 {
            process.run_ns[100 + tick] += u64::from(tick % waker_gap == 0);
            process.tick(&mut detector);
        }
        process.clock_reads
    };
    let [while_waking, _, while_idle] = [50, 2000, 2000].map(|gap| surveys(&mut process, gap));
    assert!((55..85).contains(&while_waking), "{while_waking}");
    assert!((18..30).contains(&while_idle), "{while_idle}");
    (process.run_ns[7], process.is_suspicious) = (process.run_ns[7] + 4 * MILLISECOND, true);
    assert_eq!(process.tick(&mut detector), [7]);
    assert_eq!(
        detector.account(7).unwrap().take_unseen(10 * MILLISECOND),
        0
    );
    // Other programs keep the machine busy.
    process.clock_reads = 0;
    (0..1000).for_each(|_| drop(process.tick(&mut detector)));
    assert!(process.clock_reads < 200, "{}", process.clock_reads);
}
