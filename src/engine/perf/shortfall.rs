//! The run time of a thread that the kernel gave no samples for, shared out among ticks.

use crate::model::Tick;
use crate::sys::clock::LONGEST_KERNEL_TICK;

/// A tick that finds the thread running.
#[derive(Clone, Copy)]
pub struct Look {
    pub tick: Tick,
    pub run_ns: u64,
    pub was_running: bool,
}

#[derive(Default)]
pub struct Shortfall {
    /// The thread's latest snapshot stands for it, and not for a sample.
    pub is_shown: bool,
    // At the last look.
    tick: Tick,
    run_ns: Option<u64>,
    /// Negative while the samples are ahead.
    owed_ns: i64,
    /// Less than a period if the thread waits for a CPU.
    run_per_period_ns: u64,
    pending: Pending,
}

/// Since the count of run time last moved, which it does only at a switch or the kernel's own tick.
#[derive(Default)]
struct Pending {
    sampled_ns: u64,
    periods: u64,
    shown_periods: u64,
}

impl Shortfall {
    pub fn from_birth() -> Self {
        Self {
            run_ns: Some(0),
            ..Self::default()
        }
    }

    pub fn note_sample(&mut self, period_ns: u64) {
        self.pending.sampled_ns += period_ns;
    }

    /// Returns whether enough is owed for this tick to show it.
    pub fn note_look(&mut self, look: Look, period_ns: u64) -> bool {
        let passed = (look.tick).saturating_sub(std::mem::replace(&mut self.tick, look.tick));
        let periods = if look.was_running { passed.into() } else { 1 };
        self.pending.periods += periods;
        self.pending.shown_periods += if self.is_shown { periods } else { 0 };
        match self.run_ns.replace(look.run_ns) {
            None => self.pending = Pending::default(),
            Some(before) if look.run_ns > before => self.note_run(look.run_ns - before),
            Some(_) => {}
        }
        let run_per_period_ns = self.run_per_period_ns.min(period_ns);
        // More would carry one phase of the thread far into the next.
        let most = (LONGEST_KERNEL_TICK + 2 * period_ns + periods * run_per_period_ns) as i64;
        self.owed_ns = self.owed_ns.clamp(-most, most);
        let shown_ns = (2 * self.pending.shown_periods + periods) * run_per_period_ns / 2;
        // Up to a period is only the time since its last sample.
        self.owed_ns >= (period_ns + shown_ns) as i64
    }

    fn note_run(&mut self, ran_ns: u64) {
        let pending = std::mem::take(&mut self.pending);
        self.run_per_period_ns = ran_ns / pending.periods.max(1);
        let shown_ns = pending.shown_periods * self.run_per_period_ns;
        self.owed_ns += ran_ns as i64 - (pending.sampled_ns + shown_ns) as i64;
    }
}

#[cfg(test)]
mod tests {
    use std::ops::RangeInclusive;

    use super::*;
    use crate::sys::clock::MICROSECOND;

    const TENTH: u64 = 40 * MICROSECOND;

    /// The periods shown of 4000, with samples for `sampled` periods of run time in four. `share`
    /// of each period is run time. It and `kernel_tick` are in tenths of a period.
    fn shown(sampled: u64, share: u64, kernel_tick: u64, strides: &RangeInclusive<Tick>) -> Tick {
        let (mut shortfall, mut shown, mut tick) = (Shortfall::from_birth(), 0, 0);
        let mut random = fastrand::Rng::with_seed(1);
        loop {
            let stride = random.u32(strides.clone());
            shown += Tick::from(shortfall.is_shown) * stride;
            let [before, run] = [tick, tick + stride].map(|it| u64::from(it) * share);
            let samples = (before / 10..run / 10)
                .filter(|it| it % 4 < sampled)
                .count() as u64;
            shortfall.note_sample(samples * 10 * TENTH);
            tick += stride;
            if tick >= 4000 {
                return shown;
            }
            let look = Look {
                tick,
                run_ns: (run - run % kernel_tick) * TENTH,
                was_running: true,
            };
            let stays = shortfall.is_shown && samples == 0;
            shortfall.is_shown = shortfall.note_look(look, 10 * TENTH) || stays;
        }
    }

    #[test]
    fn run_time_without_samples_gets_periods_in_proportion() {
        for strides in &[1..=1, 3..=3, 10..=10, 1..=9] {
            for (share, kernel_tick) in [(10, 1), (10, 40), (10, 200), (3, 1), (3, 40)] {
                let shown = [4, 3, 0].map(|sampled| shown(sampled, share, kernel_tick, strides));
                assert!(
                    matches!(shown, [0, 900..=1100, 3900..=4010]),
                    "{strides:?} {share} {kernel_tick}: {shown:?}"
                );
            }
        }
    }
}
