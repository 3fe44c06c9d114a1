//! Keeps the running share true for a thread that blocks and wakes many times in a period.
//!
//! Where CPUs are scarce, the engine takes one from such a thread or from its partner before it
//! can look, which changes what it sees. The kernel's own account says how much running was missed
//! or overcounted, and a sample of the state that is short is left to stand a little longer.

use crate::sys::clock::MILLISECOND;
use crate::sys::proc::RunCount;

/// A thread that switches less often than this is sampled plainly.
const LONGEST_TURN: u64 = 2 * MILLISECOND;
const FEWEST_SWITCHES: u64 = 3;
// In periods.
const TOLERATED: i64 = 2;
const REMEMBERED: i64 = 40;

#[derive(Default)]
pub struct ShareCorrection {
    at: u64,
    count: RunCount,
    /// Time running or waiting for a CPU, less the time that samples say so.
    owed_ns: i64,
}

impl ShareCorrection {
    /// Books nothing for the time up to now.
    pub fn pass_over(&mut self, now: u64, count: RunCount) {
        (self.at, self.count) = (now, count);
    }

    /// Whether the latest sample should stand for this tick too.
    pub fn holds(&mut self, now: u64, count: RunCount, is_running: bool, period: u64) -> bool {
        let before = std::mem::replace(&mut self.count, count);
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.at, now));
        let switches = count.switches.saturating_sub(before.switches);
        let ran = count.runnable_ns().saturating_sub(before.runnable_ns()) as i64;
        if ran == 0 || switches < FEWEST_SWITCHES.max(elapsed / LONGEST_TURN) {
            return false;
        }
        let (period, claimed) = (period as i64, if is_running { elapsed as i64 } else { 0 });
        let most = REMEMBERED * period;
        self.owed_ns = (self.owed_ns + ran - claimed).clamp(-most, most);
        self.owed_ns.abs() > TOLERATED * period && (self.owed_ns > 0) == is_running
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: u64 = 10 * MILLISECOND;

    /// The percentage of ticks counted as running, for a thread that runs 60% of the time.
    fn counted(seen_percent: u64, switches_per_period: u64) -> u64 {
        let (mut balance, mut random) = (ShareCorrection::default(), fastrand::Rng::with_seed(1));
        let (mut is_running, mut running) = (false, 0);
        for tick in 1..=10_000 {
            let count = RunCount {
                run_ns: tick * PERIOD / 2,
                queued_ns: tick * PERIOD / 10,
                switches: tick * switches_per_period,
            };
            if !balance.holds(tick * PERIOD, count, is_running, PERIOD) {
                is_running = random.u64(..100) < seen_percent;
            }
            running += u64::from(is_running);
        }
        (running + 50) / 100
    }

    #[test]
    fn a_biased_view_is_corrected_only_for_a_thread_that_switches_often() {
        for seen in [30, 60, 85] {
            assert!(counted(seen, 100).abs_diff(60) <= 2, "{seen}");
            assert!(counted(seen, 2).abs_diff(seen) <= 1, "{seen}");
        }
    }
}
