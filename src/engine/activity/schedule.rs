//! When to sample: once in each period of a fixed grid, at a random moment within it.

use crate::model::Tick;

/// All times are `CLOCK_MONOTONIC`.
pub struct Schedule {
    pub start: u64,
    pub period: u64,
    ends_at: u64,
    /// The first period that has been neither sampled nor missed.
    next: Tick,
    fires_at: u64,
    rests_until: u64,
    random: fastrand::Rng,
}

impl Schedule {
    /// Until it begins, all time is before the first period.
    pub fn new(period: u64) -> Self {
        Self {
            start: u64::MAX >> 1,
            period,
            ends_at: u64::MAX,
            next: 0,
            fires_at: 0,
            rests_until: 0,
            random: fastrand::Rng::new(),
        }
    }

    /// The first tick is due at once.
    pub fn begin(&mut self, start: u64, duration_ns: Option<u64>) {
        (self.start, self.fires_at) = (start, start);
        let chosen = start.saturating_add(duration_ns.unwrap_or(u64::MAX));
        self.ends_at = chosen.min(self.time_of(Tick::MAX - 2));
    }

    pub fn ends_at(&self) -> u64 {
        self.ends_at
    }

    pub fn fires_at(&self) -> u64 {
        self.fires_at.max(self.rests_until)
    }

    /// The first period that something which happens at `time` can still affect.
    pub fn tick_at(&self, time: u64) -> Tick {
        let period = time.min(self.ends_at).saturating_sub(self.start) / self.period;
        self.next.max(period.min((Tick::MAX - 1).into()) as Tick)
    }

    pub fn time_of(&self, tick: Tick) -> u64 {
        self.start.saturating_add(u64::from(tick) * self.period)
    }

    /// Takes the tick that is due at `now`, and says how many before it were missed.
    pub fn fire(&mut self, now: u64) -> (Tick, u32) {
        // A tick whose moment was near its period's end may slip over it without being missed.
        let lateness = now.saturating_sub(self.fires_at);
        let tick = match lateness < self.period {
            true => self.next,
            false => self.tick_at(now),
        };
        let missed = tick - self.next;
        self.skip_to(tick.saturating_add(1));
        (tick, missed)
    }

    /// The periods before `tick` that have had no tick, and now never will.
    pub fn miss_until(&mut self, tick: Tick) -> u32 {
        tick.saturating_sub(std::mem::replace(&mut self.next, tick))
    }

    pub fn skip_to(&mut self, tick: Tick) {
        self.next = tick;
        self.fires_at = self.time_of(tick) + self.random.u64(..self.period);
    }

    /// Puts the next tick off, so that an overloaded sampler leaves the target some time.
    pub fn rest_until(&mut self, time: u64) {
        self.rests_until = time;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::for_all;

    #[test]
    fn ticks_and_misses_add_up_to_the_time_that_passed() {
        for_all(prop::collection::vec(0..5000u64, 1..200), |delays| {
            let mut schedule = Schedule::new(1000);
            schedule.begin(7, None);
            let (mut now, mut periods) = (0, 0);
            for delay in delays {
                now = schedule.fires_at().max(now) + delay;
                periods += 1 + u64::from(schedule.fire(now).1);
                assert!(periods.abs_diff((now - 7) / 1000) <= 1);
            }
        });
    }

    #[test]
    fn moments_are_spread_over_the_period() {
        let mut schedule = Schedule::new(1000);
        schedule.begin(0, None);
        let mut tenths = [0; 10];
        for _ in 0..10_000 {
            let now = schedule.fires_at();
            assert_eq!(schedule.fire(now).1, 0);
            tenths[(now % 1000 / 100) as usize] += 1;
        }
        assert!(tenths.iter().all(|&count| count > 700), "{tenths:?}");
    }
}
