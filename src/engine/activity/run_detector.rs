//! Finds the threads of a process that have run, without asking each one.
//!
//! A process's CPU clock is the sum of the run times of its threads, living and dead. Threads that
//! ran lately are *hot*, and are read on every tick. The *residual* is the clock less all the run
//! times as last read. While it stands still, no cold thread has run:
//!
//! | tick | clock | hot A | cold B, as last read | residual | so |
//! |---|---|---|---|---|---|
//! | 1 | 50 | 30 | 15 | 5 | 5 belongs to threads that died unseen |
//! | 2 | 60 | 40 | 15 | 5 | B has not run |
//! | 3 | 73 | 50 | 15 | 8 | 3 are unexplained: read cold threads until they are found |
//!
//! A hot thread runs on while the clock is read. So its time is read before the clock, which gives
//! the most that the residual can be, and again after it, which gives the least. If only the first
//! has grown, a cold thread may have run, and they are all read slowly.

use rustc_hash::FxHashMap;

use super::share_correction::ShareCorrection;
use crate::model::Pid;
use crate::sys::budget::Budget;
use crate::sys::clock::{MICROSECOND, MILLISECOND, SECOND};
use crate::sys::proc::{self, RunCount};

const HOT_FOR: u64 = 2 * SECOND;
/// A clock that sums thousands of threads is slow to read, and is read this rarely at most.
const LONGEST_CLOCK_GAP: u64 = 15 * MILLISECOND;
/// A thread still runs a little after its last run time can be read.
const TIME_TO_DIE: u64 = 200 * MICROSECOND;
/// With a margin.
const LONGEST_KERNEL_TICK: u64 = 20 * MILLISECOND;
const THREADS_PER_STEP: usize = 16;
/// A wait for a CPU may be added to a sleep that is so many times as long.
const NEGLIGIBLE_PART: u64 = 50;

/// What the kernel can be asked about one process.
pub trait RunClocks {
    fn now(&self) -> u64;
    fn process_cpu(&mut self) -> Option<u64>;
    fn count(&mut self, tid: Pid) -> Option<RunCount>;
    /// Whether a thread is running or waiting for a CPU.
    fn is_awake(&mut self, tid: Pid) -> bool;
    /// The thread won't be asked about for a while.
    fn note_cold(&mut self, tid: Pid);
}

/// One process's account of run time.
#[derive(Default)]
pub struct RunDetector {
    threads: FxHashMap<Pid, Account>,
    hot: Vec<Pid>,
    /// The run times last read, of living and dead threads.
    known_ns: i64,
    /// The residual that is explained: at most the time of threads that died unseen.
    unseen_ns: i64,
    next_clock_at: u64,
    /// Cold threads still to be read, the likeliest last, and the clock when that was decided.
    unread: Vec<Pid>,
    clock_at_search: i64,
    /// Hot threads moved too fast to rule out that a cold one had run.
    is_in_doubt: bool,
    /// When a thread was last seen to have waited long for a CPU, and how long.
    contention: (u64, u64),
}

/// One thread's part of it.
#[derive(Default)]
pub struct Account {
    /// As last read.
    count: RunCount,
    /// The latest snapshot holds for as long as `count` equals this.
    rests_at: Option<RunCount>,
    /// When `count` was last seen to change; 0 if never.
    ran_at: u64,
    is_hot: bool,
    /// As its latest snapshot has it.
    is_running: bool,
    is_busy: bool,
    correction: ShareCorrection,
    /// How much of its time of waiting for a CPU has been reported, or came before the recording.
    reported_queued_ns: Option<u64>,
}

/// Shared by all processes.
pub struct SearchBudgets {
    /// For when a cold thread is known to have run.
    search: Budget,
    /// For when one may have.
    sweep: Budget,
}

impl Default for SearchBudgets {
    fn default() -> Self {
        Self {
            search: Budget::new(7, 60 * MILLISECOND),
            sweep: Budget::new(200, 100 * MICROSECOND),
        }
    }
}

impl Account {
    pub fn count(&self) -> RunCount {
        self.count
    }

    /// Whether it had a CPU for most of the last period.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn has_run(&self) -> bool {
        self.ran_at != 0
    }

    /// It has run only because a stop of ours woke it.
    pub fn forget_run(&mut self) {
        self.ran_at = 0;
    }

    pub fn is_resting(&self) -> bool {
        self.rests_at == Some(self.count)
    }

    /// Says whether the latest snapshot holds until the thread runs again.
    pub fn set_resting(&mut self, is_resting: bool) {
        self.rests_at = is_resting.then_some(self.count);
    }

    pub fn set_running(&mut self, is_running: bool) {
        self.is_running = is_running;
    }

    /// Whether the latest snapshot should stand for this tick too, to keep the running share true.
    pub fn is_state_short(&mut self, now: u64, period_ns: u64) -> bool {
        (self.correction).holds(now, self.count, self.is_running, period_ns)
    }

    /// The whole periods for which it has waited for a CPU since this was last asked.
    pub fn take_queued(&mut self, now: u64, period_ns: u64) -> u32 {
        // The kernel counts a wait only at its end. A running thread's count changes more often.
        let unchanged_for = now.saturating_sub(self.ran_at + LONGEST_KERNEL_TICK);
        let is_waiting = self.is_running && self.has_run() && self.count.run_ns > 0;
        let queued_ns = self.count.queued_ns + if is_waiting { unchanged_for } else { 0 };
        let reported = self.reported_queued_ns.get_or_insert(queued_ns);
        let periods = queued_ns.saturating_sub(*reported) / period_ns;
        *reported += periods * period_ns;
        periods.min(u32::MAX.into()) as u32
    }

    fn stays_hot(&self, now: u64) -> bool {
        let is_recent = self.has_run() && now.saturating_sub(self.ran_at) <= HOT_FOR;
        is_recent || self.is_running || !self.is_resting()
    }
}

impl RunDetector {
    pub fn account(&mut self, tid: Pid) -> Option<&mut Account> {
        self.threads.get_mut(&tid)
    }

    /// Has a thread, which may be new, looked at on the next tick.
    pub fn watch(&mut self, tid: Pid) {
        if !std::mem::replace(&mut self.threads.entry(tid).or_default().is_hot, true) {
            self.hot.push(tid);
        }
    }

    /// Reads a thread's count again, and says whether it has changed.
    pub fn recount(&mut self, tid: Pid, clocks: &mut impl RunClocks) -> bool {
        let Some(thread) = self.threads.get_mut(&tid) else {
            return true;
        };
        let Some(count) = clocks.count(tid) else {
            thread.rests_at = None;
            self.watch(tid);
            return true;
        };
        let before = std::mem::replace(&mut thread.count, count);
        self.known_ns += count.run_ns as i64 - before.run_ns as i64;
        if count != before && before != RunCount::default() {
            thread.ran_at = clocks.now();
            let queued = count.queued_ns.saturating_sub(before.queued_ns);
            if queued > MILLISECOND {
                self.contention = (thread.ran_at, queued);
            }
            self.watch(tid);
        }
        count != before
    }

    /// Closes the account of a thread that has ended.
    pub fn remove(&mut self, tid: Pid, clocks: &mut impl RunClocks) {
        // With no cold thread left, the residual is of no use.
        if self.threads.len() > self.hot.len() + 1 {
            self.recount(tid, clocks);
            self.unseen_ns += TIME_TO_DIE as i64;
        }
        self.threads.remove(&tid);
        self.hot.retain(|&hot| hot != tid);
    }

    /// The threads whose latest snapshots may no longer hold.
    pub fn changed(
        &mut self,
        clocks: &mut impl RunClocks,
        budgets: &mut SearchBudgets,
    ) -> Vec<Pid> {
        let now = clocks.now();
        self.hot.retain(|&tid| {
            self.threads.get_mut(&tid).is_some_and(|thread| {
                thread.is_hot = thread.stays_hot(now);
                if !thread.is_hot {
                    clocks.note_cold(tid);
                }
                thread.is_hot
            })
        });
        self.recount_hot(clocks);
        if self.hot.len() < self.threads.len() && now >= self.next_clock_at {
            self.look_for_cold(clocks, budgets);
        }
        // A count doesn't change until its thread gets a CPU, which may be long after it woke.
        let (contended_at, queued) = self.contention;
        let is_contended = now.saturating_sub(contended_at) < SECOND;
        let would_matter = |thread: &Account| {
            is_contended && now.saturating_sub(thread.ran_at) / NEGLIGIBLE_PART < queued
        };
        let has_changed = |tid: &Pid| {
            self.threads.get(tid).is_some_and(|thread| {
                !thread.is_resting()
                    || would_matter(thread) && !thread.is_running && clocks.is_awake(*tid)
            })
        };
        self.hot.iter().copied().filter(has_changed).collect()
    }

    fn recount_hot(&mut self, clocks: &mut impl RunClocks) {
        for place in 0..self.hot.len() {
            let tid = self.hot[place];
            let before = self.account(tid).map_or(0, |it| it.count.queued_ns);
            self.recount(tid, clocks);
            if let Some(thread) = self.account(tid) {
                let queued = thread.count.queued_ns.saturating_sub(before);
                thread.is_busy = thread.is_running && queued < 200 * MICROSECOND;
            }
        }
    }

    fn look_for_cold(&mut self, clocks: &mut impl RunClocks, budgets: &mut SearchBudgets) {
        let began = clocks.now();
        let clock = clocks.process_cpu().unwrap_or(u64::MAX >> 2) as i64;
        self.next_clock_at = began + ((clocks.now() - began) * 200).min(LONGEST_CLOCK_GAP);
        let greatest_residual = clock - self.known_ns;
        if greatest_residual == self.unseen_ns && !self.is_in_doubt {
            return self.unread.clear();
        }
        if greatest_residual > self.unseen_ns {
            self.recount_hot(clocks);
        }
        let is_unexplained = |detector: &Self| clock - detector.known_ns > detector.unseen_ns;
        if is_unexplained(self) {
            if self.is_in_doubt || self.unread.is_empty() {
                self.list_cold(clock);
            }
            self.is_in_doubt = false;
            while is_unexplained(self) && !self.unread.is_empty() {
                if (budgets.search.spend(|| self.read_some(clocks))).is_none() {
                    return;
                }
            }
            if !is_unexplained(self) {
                self.unread.clear();
            }
            return;
        }
        // The allowance for the dead was generous, and any slack in it could hide a cold thread.
        self.unseen_ns = self.unseen_ns.min(greatest_residual);
        if self.unread.is_empty() {
            self.list_cold(clock);
        }
        budgets.sweep.spend(|| self.read_some(clocks));
        self.is_in_doubt = !self.unread.is_empty();
    }

    fn list_cold(&mut self, clock: i64) {
        let cold = self.threads.iter().filter(|(_, thread)| !thread.is_hot);
        let mut cold = Vec::from_iter(cold.map(|(&tid, thread)| (thread.ran_at, tid)));
        cold.sort_unstable_by_key(|&(ran_at, _)| ran_at);
        self.unread = cold.into_iter().map(|(_, tid)| tid).collect();
        self.clock_at_search = clock;
    }

    fn read_some(&mut self, clocks: &mut impl RunClocks) {
        for _ in 0..THREADS_PER_STEP {
            if let Some(tid) = self.unread.pop() {
                self.recount(tid, clocks);
            }
        }
        // What no living thread explains belongs to the dead.
        if self.unread.is_empty() && proc::has_schedstat() {
            self.unseen_ns = self.unseen_ns.max(self.clock_at_search - self.known_ns);
        }
    }
}
