//! Tells when a thread that only computes needs no look through `/proc` before its next stop.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::model::registers::Registers;
use crate::sys::clock::MILLISECOND;
use crate::sys::proc::Stat;

/// Another thread may rename it meanwhile, or it may begin to wait for pages.
const LONGEST_GAP: u64 = 250 * MILLISECOND;

#[derive(Default)]
pub struct SteadyRun {
    faults: u64,
    cpu: usize,
    until: u64,
    /// A hash of those at its latest stop.
    registers: u64,
}

impl SteadyRun {
    pub fn note_look(&mut self, stat: &Stat, now: u64) {
        let is_steady = stat.state == b'R' && stat.faults == self.faults;
        let until = if is_steady { now + LONGEST_GAP } else { 0 };
        (self.faults, self.cpu, self.until) = (stat.faults, stat.cpu, until);
    }

    /// A thread that is frozen, or waits for userfaultfd, stops as promptly as one that runs. Only
    /// its registers stand still.
    pub fn note_stop(&mut self, registers: &Registers) {
        let hash = FxBuildHasher.hash_one(registers);
        if std::mem::replace(&mut self.registers, hash) == hash {
            self.end();
        }
    }

    /// Has the next tick look at it.
    pub fn end(&mut self) {
        self.until = 0;
    }

    /// Whether it was running at its latest look, with no fault since the one before and no call since.
    pub fn goes_on(&self, has_made_no_call: impl FnOnce() -> bool) -> bool {
        self.until != 0 && has_made_no_call()
    }

    /// The CPU that it was last seen on, if that look will do for a thread that has made no call.
    pub fn cpu(&self, now: u64) -> Option<usize> {
        (now < self.until).then_some(self.cpu)
    }
}
