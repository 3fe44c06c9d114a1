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
    registers_hash: u64,
    /// Its latest two stops found different registers.
    is_moving: bool,
    has_slept_without_call: bool,
}

impl SteadyRun {
    pub fn note_look(&mut self, stat: &Stat, now: u64) {
        let is_steady = stat.state == b'R' && stat.faults == self.faults;
        let until = if is_steady { now + LONGEST_GAP } else { 0 };
        (self.faults, self.cpu, self.until) = (stat.faults, stat.cpu, until);
    }

    pub fn note_stop(&mut self, registers: &Registers) {
        let hash = FxBuildHasher.hash_one(registers);
        self.is_moving = std::mem::replace(&mut self.registers_hash, hash) != hash;
    }

    pub fn note_sleep_without_call(&mut self) {
        self.has_slept_without_call = true;
    }

    /// Whether a prompt stop can be taken to show that it was running. A thread that is frozen, or
    /// waits for userfaultfd, stops as promptly.
    pub fn shows_in_stops(&self) -> bool {
        self.is_moving && !self.has_slept_without_call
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stops_vouch_only_for_a_thread_that_moves_and_has_never_slept_without_a_call() {
        let mut run = SteadyRun::default();
        let stop_at = |run: &mut SteadyRun, pc| {
            run.note_stop(&Registers::at(pc));
            run.shows_in_stops()
        };
        let shown = [1, 2, 2, 3].map(|pc| stop_at(&mut run, pc));
        assert_eq!(shown, [true, true, false, true]);
        run.note_sleep_without_call();
        assert!(!stop_at(&mut run, 4));
    }
}
