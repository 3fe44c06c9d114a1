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
}

impl Budget {
    pub fn new(parts: u64, burst_ns: u64) -> Self {
        Self {
            parts,
            burst_ns,
            repaid_at: 0,
        }
    }

    /// Does the work, unless the credit is used up.
    pub fn spend<T>(&mut self, work: impl FnOnce() -> T) -> Option<T> {
        let began = clock::now();
        if self.repaid_at > began + self.burst_ns * self.parts {
            return None;
        }
        let result = work();
        self.repaid_at = self.repaid_at.max(began) + (clock::now() - began) * self.parts;
        Some(result)
    }
}
