//! Decides for how long a thread is stopped at each of its system calls.
//!
//! A guarded thread is never interrupted inside a call, so it can't be harmed. The guard is free
//! while the thread computes, and costs two stops for each call. So it is paid for in calls: it
//! goes on at any stop, and is lifted at the first call that nothing pays for.

use crate::sys::clock::{MICROSECOND, MILLISECOND, SECOND};

/// About what a thread loses for each guarded call. Where idle CPUs wake slowly, as on a busy
/// virtual machine, it is ten times as much, and a call is charged as several.
const CALL_COST: u64 = 40 * MICROSECOND;
/// A call that takes longer has slept, which says nothing of what its stops cost.
const LONGEST_STOP: u64 = MILLISECOND;
/// A thread that makes no more calls than this in a period stays guarded.
const CALLS_PER_SAMPLE: u32 = 3;
const CALLS_WATCHED: u32 = 16;
const MOST_DEBT: u32 = 30;
const MOST_CREDIT: u32 = 256;
/// A thread whose next call comes this soon after a sample would use up any credit at once.
const BUSY_CALLER: u64 = 150 * MICROSECOND;
/// Enough for an interpreter to start.
const CALLS_AFTER_BIRTH: u32 = 500;
/// A new thread's guard is lifted once calls that come one by one have cost it this much.
const MOST_LOST_AFTER_BIRTH: u64 = 20 * MILLISECOND;
/// What a thread is taken to have lost whenever a tick finds it in a new sleep: each release can put
/// it in a CPU's queue. One that mostly sleeps is seldom stopped, so it has little need of a guard.
const LOST_BY_SLEEP: u64 = 700 * MICROSECOND;
/// Keeps a storm of short threads from being guarded one and all.
const BIRTH_FEE: u64 = 20;

/// Calls that all the threads of a job may draw on.
pub struct Allowances {
    /// For new threads and programs, whose first stop would otherwise be a blind one.
    births: Bucket,
    /// For threads that make large transfers.
    transfers: Bucket,
}

/// A number of calls that grows with time, up to a limit.
struct Bucket {
    ns_per_call: u64,
    size: u64,
    full_at: u64,
}

/// One thread's guard.
#[derive(Debug, Default)]
pub struct Guard {
    is_on: bool,
    credit: u32,
    /// What slow calls have cost beyond the credit.
    debt: u32,
    calls_watched: u32,
    calls_after_birth: u32,
    lost_after_birth_ns: u64,
    /// When its latest call was entered, and whether that came long after the one before.
    entered: (u64, bool),
    /// When a sample put it on, if there has been no call since.
    on_trial_since: Option<u64>,
}

impl Allowances {
    pub fn new(period_ns: u64) -> Self {
        let bucket = |ns_per_call, size| Bucket {
            ns_per_call,
            size,
            full_at: 0,
        };
        Self {
            births: bucket(period_ns / 2, 1200),
            transfers: bucket(SECOND / 3000, 12_000),
        }
    }

    /// Whether a guard for transfers would last a while.
    pub fn can_guard_transfers(&self, now: u64) -> bool {
        self.transfers.holds(self.transfers.size / 2, now)
    }
}

impl Bucket {
    fn holds(&self, calls: u64, now: u64) -> bool {
        self.full_at.saturating_sub(now) <= (self.size - calls) * self.ns_per_call
    }

    fn take(&mut self, calls: u64, now: u64) -> bool {
        let holds = self.holds(calls, now);
        if holds {
            self.full_at = self.full_at.max(now) + calls * self.ns_per_call;
        }
        holds
    }
}

impl Guard {
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn at_birth(&mut self, allowances: &mut Allowances, now: u64) {
        let births = &mut allowances.births;
        self.is_on = births.holds(CALLS_AFTER_BIRTH.into(), now) && births.take(BIRTH_FEE, now);
        self.calls_after_birth = if self.is_on { CALLS_AFTER_BIRTH } else { 0 };
    }

    pub fn at_sample(&mut self, now: u64) {
        self.on_trial_since = (!self.is_on).then_some(now);
        let repaid = self.debt.min(CALLS_PER_SAMPLE);
        self.debt -= repaid;
        self.earn(CALLS_PER_SAMPLE - repaid);
    }

    /// A stop has made the thread do this much work twice, which the guard would have saved.
    pub fn at_repeat(&mut self, wasted_ns: u64) {
        let calls = (wasted_ns / CALL_COST).min(MOST_CREDIT.into()) as u32;
        self.on_trial_since.take_if(|_| calls > CALLS_PER_SAMPLE);
        self.earn(calls);
    }

    /// Its calls may tell whose wait it ends.
    pub fn for_watching(&mut self) {
        (self.calls_watched, self.is_on) = (CALLS_WATCHED, true);
    }

    /// At any stop of a thread that makes large transfers.
    pub fn for_transfers(&mut self, allowances: &Allowances, now: u64) {
        self.is_on |= allowances.can_guard_transfers(now);
    }

    /// Pays for a call, or lifts the guard.
    pub fn at_call(&mut self, makes_transfers: bool, allowances: &mut Allowances, now: u64) {
        let is_busy = (self.on_trial_since.take()).is_some_and(|since| now < since + BUSY_CALLER);
        self.entered = (now, now > self.entered.0 + LONGEST_STOP);
        if self.calls_watched > 0 {
            self.calls_watched -= 1;
        } else if self.credit > 0 {
            self.credit -= 1;
            // The rest is kept for when the thread has calmed down.
            self.is_on = !is_busy || makes_transfers;
        } else if self.calls_after_birth > 0 && allowances.births.take(1, now) {
            self.calls_after_birth -= 1;
        } else {
            self.calls_after_birth = 0;
            self.is_on = makes_transfers && allowances.transfers.take(1, now);
        }
    }

    /// The time from a call's entry stop to its exit stop shows what each of the two has cost.
    pub fn at_exit(&mut self, now: u64) {
        let (entered_at, is_alone) = self.entered;
        let Some(stop_ns @ ..LONGEST_STOP) = now.checked_sub(entered_at) else {
            return;
        };
        let extra_calls = (2 * stop_ns / CALL_COST).saturating_sub(2) as u32;
        if self.calls_after_birth == 0 {
            let paid = self.credit.min(extra_calls);
            self.credit -= paid;
            self.debt = (self.debt + extra_calls - paid).min(MOST_DEBT);
        } else if is_alone {
            self.lose_after_birth(2 * stop_ns);
        }
    }

    pub fn at_sleep(&mut self) {
        self.lose_after_birth(LOST_BY_SLEEP);
    }

    fn lose_after_birth(&mut self, lost_ns: u64) {
        self.lost_after_birth_ns += lost_ns;
        self.calls_after_birth *= u32::from(self.lost_after_birth_ns < MOST_LOST_AFTER_BIRTH);
    }

    fn earn(&mut self, calls: u32) {
        self.credit = (self.credit + calls).min(MOST_CREDIT);
        self.is_on |= calls > 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: u64 = 10 * MILLISECOND;

    /// Of a thread's calls in 1,000 periods, how many are guarded.
    fn guarded(calls_per_period: u64, makes_transfers: bool) -> u64 {
        let (mut guard, mut allowances) = (Guard::default(), Allowances::new(PERIOD));
        guard.at_birth(&mut allowances, 0);
        let mut guarded = 0;
        for now in (0..1000).map(|tick| tick * PERIOD) {
            guard.at_sample(now);
            for call in 0..calls_per_period {
                let now = now + call * PERIOD / calls_per_period;
                if guard.is_on() {
                    guard.at_call(makes_transfers, &mut allowances, now);
                    guarded += 1;
                }
            }
        }
        guarded
    }

    #[test]
    fn the_guard_lasts_for_as_long_as_it_is_cheap() {
        assert_eq!(guarded(2, false), 2000);
        assert!(guarded(10_000, false) < 1600);
        assert_eq!(guarded(30, true), 30_000);
        assert!(guarded(10_000, true) < 50_000);
    }

    #[test]
    fn slow_stops_buy_fewer_calls() {
        let lost_ns = |stop_ns: u64| {
            let (mut guard, mut allowances) = (Guard::default(), Allowances::new(PERIOD));
            guard.at_birth(&mut allowances, 0);
            let calls = (0..3000).map(|call| call * PERIOD / 3).filter(|&now| {
                if now % PERIOD == 0 {
                    guard.at_sample(now);
                }
                let is_guarded = guard.is_on();
                if is_guarded {
                    guard.at_call(false, &mut allowances, now);
                    guard.at_exit(now + stop_ns);
                }
                is_guarded
            });
            calls.count() as u64 * 2 * stop_ns
        };
        assert_eq!(lost_ns(CALL_COST / 2), 3000 * CALL_COST);
        assert!(lost_ns(6 * CALL_COST) < 4500 * CALL_COST);
    }

    #[test]
    fn a_new_thread_that_keeps_sleeping_is_soon_left_alone() {
        let (mut guard, mut allowances) = (Guard::default(), Allowances::new(PERIOD));
        guard.at_birth(&mut allowances, 0);
        let guarded = (0..1000).take_while(|tick| {
            guard.at_call(false, &mut allowances, tick * PERIOD);
            guard.at_sleep();
            guard.is_on()
        });
        assert_eq!(guarded.count(), 29);
    }

    #[test]
    fn only_the_first_of_a_storm_of_births_are_guarded() {
        let mut allowances = Allowances::new(PERIOD);
        let is_guarded = |_: &u32| {
            let mut guard = Guard::default();
            guard.at_birth(&mut allowances, 0);
            guard.is_on()
        };
        assert_eq!((0..3000).filter(is_guarded).count(), 36);
    }
}
