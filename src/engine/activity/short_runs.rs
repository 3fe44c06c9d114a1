//! Keeps the running time true for a job with many light threads.
//!
//! A tick that looks at dozens of them is slow, so a run of a millisecond is often over before its
//! look. Each thread has too few samples to show that, but together they do. While their samples
//! fall short of the kernel's account, the runs that no sample caught are counted too.

use crate::model::Tick;

// In periods.
const TOLERATED: i64 = 10;
const REMEMBERED: i64 = 200;
/// One part in so many may be missing, so that chance alone seldom has anything made up.
const FORGIVEN: u64 = 32;

#[derive(Default)]
pub struct ShortRuns {
    /// Time running or waiting for a CPU, less the time that is counted so.
    owed_ns: i64,
}

impl ShortRuns {
    pub fn is_owed(&self) -> bool {
        self.owed_ns > 0
    }

    /// The ticks to count for what one thread has done since its last look. Fractions go by chance.
    pub fn make_up(&mut self, ran_ns: u64, counted_ns: u64, period_ns: u64) -> Tick {
        let (period, most) = (period_ns as i64, REMEMBERED * period_ns as i64);
        let owed_ns = (self
            .owed_ns
            .saturating_add_unsigned(ran_ns - ran_ns / FORGIVEN))
        .saturating_sub_unsigned(counted_ns);
        let ticks = match counted_ns == 0 && owed_ns >= TOLERATED * period {
            true => ran_ns.saturating_add(fastrand::u64(..period_ns)) / period_ns,
            false => 0,
        };
        self.owed_ns = (owed_ns.saturating_sub_unsigned(ticks * period_ns)).clamp(-most, most);
        ticks as Tick
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: u64 = 10_000_000;

    #[test]
    fn a_long_wait_for_a_cpu_is_made_up_whole() {
        assert_eq!(ShortRuns::default().make_up(500 * PERIOD, 0, PERIOD), 500);
    }

    #[test]
    fn runs_are_made_up_only_as_far_as_samples_miss_them() {
        fastrand::seed(1);
        // Each run is a tenth of a period, and a sample that catches one stands for five.
        for caught_per_thousand in [0, 12, 20] {
            let (mut short_runs, mut sampled, mut made_up) = (ShortRuns::default(), 0, 0);
            for _ in 0..100_000 {
                let counted = 5 * u64::from(fastrand::u32(..1000) < caught_per_thousand);
                sampled += counted;
                made_up += u64::from(short_runs.make_up(PERIOD / 10, counted * PERIOD, PERIOD));
            }
            assert!(
                (sampled + made_up).abs_diff(10_000) < 500,
                "{sampled} {made_up}"
            );
        }
    }
}
