//! Decides for how long a thread is stopped at each of its system calls.
//!
//! A guarded thread is never interrupted inside a call, so it can't be harmed. The guard is free
//! while the thread computes, and costs two stops for each call. So it is paid for in calls: it
//! goes on at any stop, and is lifted at the first call that nothing pays for.

use crate::sys::clock::{MICROSECOND, SECOND};

/// About what a thread loses for each guarded call.
const CALL_COST: u64 = 40 * MICROSECOND;
/// A thread that makes no more calls than this in a period stays guarded.
const CALLS_PER_SAMPLE: u32 = 3;
const CALLS_WATCHED: u32 = 16;
const MOST_CREDIT: u32 = 256;
/// A thread whose next call comes this soon after a sample would use up any credit at once.
const BUSY_CALLER: u64 = 150 * MICROSECOND;
/// Enough for an interpreter to start.
const CALLS_AFTER_BIRTH: u32 = 500;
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
    calls_after_birth: u32,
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
        self.earn(CALLS_PER_SAMPLE);
    }

    /// A stop has made the thread do this much work twice, which the guard would have saved.
    pub fn at_repeat(&mut self, wasted_ns: u64) {
        let calls = (wasted_ns / CALL_COST).min(MOST_CREDIT.into()) as u32;
        self.on_trial_since.take_if(|_| calls > CALLS_PER_SAMPLE);
        self.earn(calls);
    }

    /// Its calls may tell whose wait it ends.
    pub fn for_watching(&mut self) {
        self.earn(CALLS_WATCHED.saturating_sub(self.credit));
    }

    /// At any stop of a thread that makes large transfers.
    pub fn for_transfers(&mut self, allowances: &Allowances, now: u64) {
        self.is_on |= allowances.can_guard_transfers(now);
    }

    /// Pays for a call, or lifts the guard.
    pub fn at_call(&mut self, makes_transfers: bool, allowances: &mut Allowances, now: u64) {
        let is_busy = (self.on_trial_since.take()).is_some_and(|since| now < since + BUSY_CALLER);
        if self.credit > 0 {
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

    fn earn(&mut self, calls: u32) {
        self.credit = (self.credit + calls).min(MOST_CREDIT);
        self.is_on |= calls > 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::clock::MILLISECOND;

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
