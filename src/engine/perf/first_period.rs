//! The kernel takes no sample of a thread until it has run for a whole period, so a job of short
//! processes would have few stacks, and none from their starts. While threads end like that, new
//! ones inherit a shorter period, which they keep for life. Time is still counted by ticks.

use crate::sys::clock::{MILLISECOND, SECOND};

const SHORTENING: u64 = 8;
const SHORTEST: u64 = MILLISECOND;
/// New threads get the usual period again when no thread has ended short of a sample for this long.
const MEMORY: u64 = 2 * SECOND;

#[derive(Default)]
pub struct FirstPeriod {
    short_until: u64,
    /// The short period, while it is in force.
    short_ns: Option<u64>,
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
        let wanted = is_short.then_some(short_ns);
        (std::mem::replace(&mut self.short_ns, wanted) != wanted)
            .then_some(wanted.unwrap_or(usual_ns))
    }

    pub fn short_ns(&self) -> Option<u64> {
        self.short_ns
    }
}
