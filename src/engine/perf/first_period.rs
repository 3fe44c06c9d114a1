//! The kernel takes no sample of a thread until it has run for a whole period, so a job of short
//! processes would have few stacks, and none from their starts. While threads end like that, new
//! ones inherit a shorter period. Time is still counted by ticks.

use crate::sys::clock::{MILLISECOND, SECOND};

const SHORTENING: u64 = 8;
const SHORTEST: u64 = MILLISECOND;
/// The usual period returns when no thread has ended short of a sample for this long.
const MEMORY: u64 = 2 * SECOND;

#[derive(Default)]
pub struct FirstPeriod {
    short_until: u64,
    is_short: bool,
}

impl FirstPeriod {
    /// A thread has ended while a tick waited for its sample.
    pub fn note_unsampled_end(&mut self, now: u64) {
        self.short_until = now + MEMORY;
    }

    /// The period for new threads, if that has changed.
    pub fn change(&mut self, usual_ns: u64, now: u64) -> Option<u64> {
        let is_short = now < self.short_until;
        let short_ns = (usual_ns / SHORTENING).max(SHORTEST).min(usual_ns);
        (std::mem::replace(&mut self.is_short, is_short) != is_short).then_some(if is_short {
            short_ns
        } else {
            usual_ns
        })
    }
}
