//! Finds the threads of a process that have run, without asking each one.
//!
//! A process's CPU clock is the sum of the run times of its threads, living and dead. Threads that
//! ran lately are *hot*, and are read one by one. The *residual* is the clock less all the run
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
//!
//! That is a *survey*. In a small job each tick makes one, and reads every hot thread. In a large
//! one both go [in turn](super::turns). A light thread's snapshot then stands until its next turn,
//! whatever it shows, which is sampling at a lower rate.
//! A dozing or cold thread is taken to sleep, and what its count later shows of that time is
//! [made up](Account::take_unseen).

use rustc_hash::FxHashMap;

use super::account::{Account, Load};
use super::polling::{Outlook, Polling, Rest};
use super::turns::Turn;
use crate::model::{Pid, Tick};
use crate::sys::clock::{MICROSECOND, MILLISECOND, SECOND};
use crate::sys::proc::{self, RunCount};

/// A thread still runs a little after its last run time can be read.
const TIME_TO_DIE: u64 = 200 * MICROSECOND;
const FEW: usize = 2;
const THREADS_PER_STEP: usize = 16;
/// The kernel adds up so many threads for a process's clock in the time of one read.
const THREADS_PER_READ: usize = 8;
/// A process that is at work is surveyed on every tick if that takes no more reads than this.
const CHEAP_SURVEY: u32 = 8;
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
    turn: Turn,
    /// When the cold threads were last known not to have run.
    surveyed_at: u64,
    is_unsurveyed: bool,
    /// The ticks since then at which one may have been running.
    unseen_ticks: Tick,
    /// The job's count of such ticks, as far as they have been added.
    unknown_ticks: Tick,
    /// Cold threads still to be read, the likeliest last, and the clock when that was decided.
    unread: Vec<Pid>,
    clock_at_search: i64,
    /// Hot threads moved too fast to rule out that a cold one had run.
    is_in_doubt: bool,
    /// When a thread was last seen to have waited long for a CPU, and how long.
    contention: (u64, u64),
}

/// What a tick finds in one process.
#[derive(Default)]
pub struct Changes {
    /// Those whose latest snapshots may no longer hold.
    pub threads: Vec<Pid>,
    /// Some may have run lately without a look, or are found only now to have done so.
    pub is_partial: bool,
    /// Its cold threads wait for their turn.
    pub is_unsurveyed: bool,
    /// It has no hot thread.
    pub rest: Option<Rest>,
}

impl RunDetector {
    pub fn account(&mut self, tid: Pid) -> Option<&mut Account> {
        self.threads.get_mut(&tid)
    }

    /// Has a thread, which may be new, looked at on the next tick.
    pub fn watch(&mut self, tid: Pid) {
        let thread = self.threads.entry(tid).or_default();
        thread.turn = Turn::Now;
        if !std::mem::replace(&mut thread.is_hot, true) {
            self.hot.push(tid);
        }
    }

    /// Reads a thread's count again, and says whether it has changed.
    pub fn recount(&mut self, tid: Pid, clocks: &mut impl RunClocks) -> bool {
        let Some(thread) = self.threads.get_mut(&tid) else {
            return true;
        };
        let Some(count) = clocks.count(tid) else {
            thread.set_resting(false);
            self.watch(tid);
            return true;
        };
        let before = std::mem::replace(&mut thread.count, count);
        self.known_ns += count.run_ns as i64 - before.run_ns as i64;
        if count != before && before != RunCount::default() {
            thread.note_run(before, clocks.now());
            let queued = count.queued_ns.saturating_sub(before.queued_ns);
            if queued > MILLISECOND {
                self.contention = (thread.ran_at, queued);
            }
            if !std::mem::replace(&mut thread.is_hot, true) {
                thread.unchanged_at = thread.unchanged_at.max(self.surveyed_at);
                (thread.turn, thread.unseen_ticks) = (Turn::Undecided, self.unseen_ticks);
                // Nothing is known of how it has passed its time since it went cold.
                thread.end_dozing();
                self.hot.push(tid);
            }
        }
        count != before
    }

    /// Reads the count of a thread that is known to have run, and that ticks may have passed over.
    pub fn recount_out_of_turn(
        &mut self,
        tid: Pid,
        clocks: &mut impl RunClocks,
        polling: &Polling,
    ) {
        self.unseen_ticks += self.take_unknown_ticks(polling);
        let is_passed_over = |it: &Account| !it.is_hot || it.unseen_ticks > 0;
        if polling.longest_stride() > 1 && self.threads.get(&tid).is_some_and(is_passed_over) {
            self.recount(tid, clocks);
        }
    }

    fn take_unknown_ticks(&mut self, polling: &Polling) -> Tick {
        polling.unknown_ticks - std::mem::replace(&mut self.unknown_ticks, polling.unknown_ticks)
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

    /// Called on every tick that doesn't pass over the process.
    pub fn changes(
        &mut self,
        now: u64,
        clocks: &mut impl RunClocks,
        polling: &mut Polling,
    ) -> Changes {
        let (mut due, mut passed) = (Vec::new(), Vec::new());
        self.hot.retain(|&tid| {
            self.threads.get_mut(&tid).is_some_and(|thread| {
                thread.is_hot = thread.stays_hot(now);
                if !thread.is_hot {
                    clocks.note_cold(tid);
                } else if is_due(thread, polling) {
                    due.push(tid);
                } else {
                    passed.push(tid);
                }
                thread.is_hot
            })
        });
        let reads = match self.hot.len() < self.threads.len() {
            true => 1 + self.threads.len() / THREADS_PER_READ + 2 * passed.len(),
            false => passed.len(),
        } as u32;
        let (were_hot, was_unsurveyed) = (self.hot.len(), self.is_unsurveyed);
        if self.is_survey_due(reads, !due.is_empty(), polling) {
            self.survey(now, (&mut due, &passed), clocks, polling);
        } else {
            self.read(&due, now, clocks);
        }
        self.is_unsurveyed = self.surveyed_at != now && self.hot.len() < self.threads.len();
        let is_partial = due.len() < self.hot.len() || was_unsurveyed && self.hot.len() > were_hot;
        // A count doesn't change until its thread gets a CPU, which may be long after it woke.
        let (contended_at, queued) = self.contention;
        let is_contended = now.saturating_sub(contended_at) < SECOND;
        let would_matter = |thread: &Account| {
            is_contended && now.saturating_sub(thread.ran_at) / NEGLIGIBLE_PART < queued
        };
        due.retain(|tid| {
            self.threads.get(tid).is_some_and(|thread| {
                !thread.is_resting()
                    || would_matter(thread) && !thread.is_running && clocks.is_awake(*tid)
            })
        });
        // A short run would be over by the time that the others had had their looks. To ask
        // twice makes running look commoner, so it is done only while too little of it is seen.
        if due.len() > FEW && polling.misses_short_runs() {
            due.sort_by_cached_key(|&tid| {
                let may_be_awake = |it: &Account| !it.is_running && it.load() != Load::Dozing;
                !(self.threads.get(&tid).is_some_and(may_be_awake) && clocks.is_awake(tid))
            });
        }
        Changes {
            threads: due,
            is_partial,
            is_unsurveyed: self.is_unsurveyed,
            rest: (self.hot.is_empty() && reads > 0 && !self.is_searching()).then_some(Rest {
                turn: self.turn,
                reads,
            }),
        }
    }

    fn read(&mut self, tids: &[Pid], now: u64, clocks: &mut impl RunClocks) -> Option<()> {
        for &tid in tids {
            self.recount(tid, clocks);
            self.account(tid)?.note_read(now);
        }
        Some(())
    }

    fn is_survey_due(&mut self, reads: u32, is_at_work: bool, polling: &mut Polling) -> bool {
        let is_due = reads == 0
            || reads <= CHEAP_SURVEY && is_at_work
            || polling.surveys.take(&mut self.turn, reads)
            || polling.outlook == Outlook::Surveyed
            || self.is_searching();
        let unknown = self.take_unknown_ticks(polling);
        let is_known_now = is_due && polling.outlook == Outlook::Unknown;
        self.unseen_ticks += unknown.saturating_sub(is_known_now.into());
        is_due
    }

    /// Reads every hot thread and the clock, and adds those that can't wait for their turn to `due`.
    fn survey(
        &mut self,
        now: u64,
        (due, passed): (&mut Vec<Pid>, &[Pid]),
        clocks: &mut impl RunClocks,
        polling: &mut Polling,
    ) {
        // Those that are likeliest to run on are read last.
        self.read(passed, now, clocks);
        self.read(due, now, clocks);
        let were_hot = self.hot.len();
        if were_hot == self.threads.len() || self.explain_clock(now, clocks, polling) {
            (self.surveyed_at, self.unseen_ticks) = (now, 0);
        } else {
            self.unseen_ticks += 1;
        }
        if self.hot.len() > were_hot {
            polling.note_found(false);
        }
        for &tid in passed.iter().chain(&self.hot[were_hot..]) {
            let Some(thread) = self.threads.get_mut(&tid) else {
                continue;
            };
            let is_new = thread.turn == Turn::Undecided;
            let is_due = match thread.load() {
                _ if is_new => is_due(thread, polling),
                Load::Dozing => false,
                Load::Light => polling.light.stride() == 1,
                Load::Heavy => true,
            };
            if (is_new || is_due) && thread.has_worked() {
                polling.note_found(true);
            }
            due.extend(is_due.then_some(tid));
        }
    }

    fn is_searching(&self) -> bool {
        !self.unread.is_empty() && !self.is_in_doubt
    }

    /// Returns false if the search has to go on at the next tick.
    fn explain_clock(
        &mut self,
        now: u64,
        clocks: &mut impl RunClocks,
        polling: &mut Polling,
    ) -> bool {
        let clock = clocks.process_cpu().unwrap_or(u64::MAX >> 2) as i64;
        let greatest_residual = clock - self.known_ns;
        if greatest_residual == self.unseen_ns && !self.is_in_doubt {
            self.unread.clear();
            return true;
        }
        let is_unexplained = |detector: &Self| clock - detector.known_ns > detector.unseen_ns;
        if is_unexplained(self) {
            let mut hot = self.hot.clone();
            hot.sort_by_key(|tid| self.threads.get(tid).is_some_and(|it| it.is_running));
            while let Some(tid) = hot.pop().filter(|_| is_unexplained(self)) {
                self.read(&[tid], now, clocks);
            }
        }
        if is_unexplained(self) {
            if self.is_in_doubt || self.unread.is_empty() {
                self.list_cold(clock);
            }
            self.is_in_doubt = false;
            while is_unexplained(self) && !self.unread.is_empty() {
                if (polling.search.spend(|| self.read_some(clocks))).is_none() {
                    return false;
                }
            }
            if !is_unexplained(self) {
                self.unread.clear();
            }
            return true;
        }
        // The allowance for the dead was generous, and any slack in it could hide a cold thread.
        self.unseen_ns = self.unseen_ns.min(greatest_residual);
        if self.unread.is_empty() {
            self.list_cold(clock);
        }
        polling.sweep.spend(|| self.read_some(clocks));
        self.is_in_doubt = !self.unread.is_empty();
        true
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

fn is_due(thread: &mut Account, polling: &mut Polling) -> bool {
    match thread.load() {
        Load::Heavy => true,
        Load::Light => polling.light.take(&mut thread.turn, 1),
        Load::Dozing => {
            let is_due = polling.dozing.take(&mut thread.turn, 1);
            thread.unseen_ticks = thread.unseen_ticks.saturating_add((!is_due).into());
            is_due
        }
    }
}
