//! Bounds the CPU time that optional work may take.

use super::clock;

/// Credit that grows with time and is spent by work.
///
/// Work is not charged for its waits for a CPU, since one of them could use up the credit of minutes.
#[derive(Clone, Copy)]
pub struct Budget {
    /// One part in so many of the time that passes may be spent.
    parts: u64,
    burst_ns: u64,
    /// When all that was spent will have been earned.
    repaid_at: u64,
}

impl Budget {
    pub fn new(parts: u64, burst_ns: u64) -> Self {
        Self {
            parts,
            burst_ns,
            repaid_at: 0,
        }
    }

    /// Whether less than a quarter of the credit is left.
    pub fn is_low(&self, now: u64) -> bool {
        self.repaid_at > now + self.burst_ns * self.parts / 4 * 3
    }

    /// Does the work, unless the credit is used up.
    pub fn spend<T>(&mut self, work: impl FnOnce() -> T) -> Option<T> {
        let began = clock::now();
        if self.repaid_at > began + self.burst_ns * self.parts {
            return None;
        }
        let (before, result) = (clock::own_thread_cpu(), work());
        let cost = clock::own_thread_cpu().saturating_sub(before);
        self.repaid_at = self.repaid_at.max(began) + cost * self.parts;
        Some(result)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::sys::clock::MILLISECOND;

    #[test]
    fn work_is_charged_for_running_and_not_for_waiting() {
        let mut budget = Budget::new(10_000, 20 * MILLISECOND);
        budget.spend(|| std::thread::sleep(Duration::from_millis(50)));
        assert!(!budget.is_low(clock::now()));
        let until = clock::own_thread_cpu() + 50 * MILLISECOND;
        let compute = || while clock::own_thread_cpu() < until {};
        assert_eq!([(); 2].map(|()| budget.spend(compute)), [Some(()), None]);
        assert!(budget.is_low(clock::now()));
    }
}
