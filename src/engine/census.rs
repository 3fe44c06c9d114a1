//! Finds the threads that have run, without asking each one.
//!
//! A process's CPU clock is the sum of its threads' run times. Threads that ran lately are hot, and
//! are polled. While the clock less all known run times stands still, no cold thread has run.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::job::Thread;
use crate::model::Pid;
use crate::sys::budget::Budget;
use crate::sys::clock::{self, MICROSECOND, MILLISECOND, SECOND};
use crate::sys::proc::{self, RunCount, TaskFile};

const HOT_FOR: u64 = 2 * SECOND;
/// A clock that sums thousands of threads is slow to read, and is read this rarely at most.
const LONGEST_CLOCK_GAP: u64 = 15 * MILLISECOND;
/// A thread still runs a little after its last run time can be read.
const TIME_TO_DIE: u64 = 200 * MICROSECOND;
const THREADS_PER_STEP: usize = 16;
/// A wait for a CPU may be added to a sleep that is so many times as long.
const NEGLIGIBLE_PART: u64 = 50;

static HAS_SCHEDSTAT: LazyLock<bool> = LazyLock::new(proc::has_schedstat);

type Threads = FxHashMap<Pid, Thread>;

/// One process's account of run time.
#[derive(Default)]
pub struct Census {
    hot: Vec<Pid>,
    /// The run times last read, of living and dead threads.
    known_ns: i64,
    /// At most the time of threads that died unseen.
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

/// Shared by all processes.
pub struct Budgets {
    /// For when a cold thread is known to have run.
    search: Budget,
    /// For when one may have.
    sweep: Budget,
}

impl Default for Budgets {
    fn default() -> Self {
        Self {
            search: Budget::new(7, 60 * MILLISECOND),
            sweep: Budget::new(200, 100 * MICROSECOND),
        }
    }
}

impl Census {
    /// Has a thread looked at on the next tick.
    pub fn watch(&mut self, thread: &mut Thread) {
        if !std::mem::replace(&mut thread.is_hot, true) {
            self.hot.push(thread.task.tid);
        }
    }

    /// Reads a thread's count again, and says whether it has changed.
    pub fn recount(&mut self, thread: &mut Thread) -> bool {
        let count = match *HAS_SCHEDSTAT {
            true => thread.task.schedstat(&mut thread.schedstat),
            false => thread.task.status().map(|status| status.run_count()),
        };
        let Ok(count) = count else {
            thread.rests_at = None;
            self.watch(thread);
            return true;
        };
        let before = std::mem::replace(&mut thread.count, count);
        self.known_ns += count.run_ns as i64 - before.run_ns as i64;
        if count != before && before != RunCount::default() {
            thread.ran_at = clock::now();
            let queued = count.queued_ns.saturating_sub(before.queued_ns);
            if queued > MILLISECOND {
                self.contention = (thread.ran_at, queued);
            }
            self.watch(thread);
        }
        count != before
    }

    /// Closes a thread's account.
    pub fn bury(&mut self, thread: &mut Thread, survivors: usize) {
        if survivors > self.hot.len() {
            self.recount(thread);
            self.unseen_ns += TIME_TO_DIE as i64;
        }
        self.hot.retain(|&tid| tid != thread.task.tid);
    }

    /// The threads whose latest snapshots may no longer hold.
    pub fn take(&mut self, pid: Pid, threads: &mut Threads, budgets: &mut Budgets) -> Vec<Pid> {
        let now = clock::now();
        self.hot
            .retain(|tid| threads.get_mut(tid).is_some_and(|t| stays_hot(t, now)));
        self.recount_hot(threads);
        if self.hot.len() < threads.len() && now >= self.next_clock_at {
            self.look_for_cold(pid, threads, budgets);
        }
        // A count doesn't change until its thread gets a CPU, which may be long after it woke.
        let (contended_at, queued) = self.contention;
        let is_contended = now.saturating_sub(contended_at) < SECOND;
        let would_matter = |thread: &Thread| {
            is_contended && now.saturating_sub(thread.ran_at) / NEGLIGIBLE_PART < queued
        };
        let mut changed = self.hot.clone();
        changed.retain(|tid| {
            threads.get_mut(tid).is_some_and(|thread| {
                thread.rests_at != Some(thread.count) || would_matter(thread) && has_woken(thread)
            })
        });
        changed
    }

    fn recount_hot(&mut self, threads: &mut Threads) {
        for place in 0..self.hot.len() {
            if let Some(thread) = threads.get_mut(&self.hot[place]) {
                let before = thread.count;
                self.recount(thread);
                let queued = thread.count.queued_ns.saturating_sub(before.queued_ns);
                thread.is_busy = thread.is_running() && queued < 200 * MICROSECOND;
            }
        }
    }

    fn look_for_cold(&mut self, pid: Pid, threads: &mut Threads, budgets: &mut Budgets) {
        let began = clock::now();
        let clock = clock::process_cpu(pid).unwrap_or(u64::MAX >> 2) as i64;
        self.next_clock_at = began + ((clock::now() - began) * 200).min(LONGEST_CLOCK_GAP);
        let at_most = clock - self.known_ns;
        if at_most > self.unseen_ns {
            self.recount_hot(threads);
        }
        let is_unexplained = |census: &Self| clock - census.known_ns > census.unseen_ns;
        if at_most == self.unseen_ns && !self.is_in_doubt {
            return self.unread.clear();
        }
        if is_unexplained(self) {
            if self.is_in_doubt || self.unread.is_empty() {
                self.list_cold(threads, clock);
            }
            self.is_in_doubt = false;
            while is_unexplained(self) && !self.unread.is_empty() {
                if (budgets.search.spend(|| self.read_some(threads))).is_none() {
                    return;
                }
            }
            if !is_unexplained(self) {
                self.unread.clear();
            }
            return;
        }
        self.unseen_ns = self.unseen_ns.min(at_most);
        if self.unread.is_empty() {
            self.list_cold(threads, clock);
        }
        budgets.sweep.spend(|| self.read_some(threads));
        self.is_in_doubt = !self.unread.is_empty();
    }

    fn list_cold(&mut self, threads: &Threads, clock: i64) {
        let cold = threads.values().filter(|thread| !thread.is_hot);
        let mut cold: Vec<_> = cold
            .map(|thread| (thread.ran_at, thread.task.tid))
            .collect();
        cold.sort_unstable_by_key(|&(ran_at, _)| ran_at);
        self.unread = cold.into_iter().map(|(_, tid)| tid).collect();
        self.clock_at_search = clock;
    }

    fn read_some(&mut self, threads: &mut Threads) {
        for _ in 0..THREADS_PER_STEP {
            if let Some(thread) = self.unread.pop().and_then(|tid| threads.get_mut(&tid)) {
                self.recount(thread);
            }
        }
        if self.unread.is_empty() && *HAS_SCHEDSTAT {
            self.unseen_ns = self.unseen_ns.max(self.clock_at_search - self.known_ns);
        }
    }
}

fn stays_hot(thread: &mut Thread, now: u64) -> bool {
    let is_at_rest = thread.rests_at == Some(thread.count) && !thread.is_running();
    if is_at_rest && (thread.ran_at == 0 || now.saturating_sub(thread.ran_at) > HOT_FOR) {
        thread.is_hot = false;
        (thread.stat, thread.syscall) = (TaskFile::default(), TaskFile::default());
    }
    thread.is_hot
}

fn has_woken(thread: &mut Thread) -> bool {
    !thread.is_running() && matches!(thread.task.entry(&mut thread.syscall), Ok(None))
}
