//! Bounds the CPU time that optional work may take.

use super::clock;

/// Credit that grows with time and is spent by work.
#[derive(Clone, Copy)]
pub struct Budget {
    /// One part in so many of the time that passes may be spent.
    parts: u64,
    burst_ns: u64,
    /// When all that was spent will have been earned.
    repaid_at: u64,
    /// Measures the work.
    clock: fn() -> u64,
}

impl Budget {
    pub fn new(parts: u64, burst_ns: u64) -> Self {
        Self {
            parts,
            burst_ns,
            repaid_at: 0,
            clock: clock::now,
        }
    }

    /// At two more system calls each time, work is not charged for its waits for a CPU. That matters
    /// where one such wait would use up the credit of seconds.
    pub fn of_cpu_time(parts: u64, burst_ns: u64) -> Self {
        Self {
            clock: clock::own_thread_cpu,
            ..Self::new(parts, burst_ns)
        }
    }

    /// Does the work, unless the credit is used up.
    pub fn spend<T>(&mut self, work: impl FnOnce() -> T) -> Option<T> {
        let began = clock::now();
        if self.repaid_at > began + self.burst_ns * self.parts {
            return None;
        }
        let (before, result) = ((self.clock)(), work());
        let cost = (self.clock)().saturating_sub(before);
        self.repaid_at = self.repaid_at.max(began) + cost * self.parts;
        Some(result)
    }
}
