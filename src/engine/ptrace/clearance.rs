//! Decides whether a running thread that is not guarded may be stopped. Pure.
//!
//! `/proc` doesn't say whether a running thread is in a call. But a transfer that a stop can cut
//! sleeps again and again, every 20 µs or so for a pipe. So a thread that hasn't slept since it was
//! last known to be elsewhere is at most at the very start of one. Any other is looked at again,
//! until it shows which it is.

use super::transfers::{PAGE, Risk};
use crate::sys::clock::{MICROSECOND, MILLISECOND, SECOND};
use crate::sys::proc::IoCount;

/// The mean time between two looks.
pub const LOOK_GAP: u64 = 150 * MICROSECOND;
/// No write to a pipe or a Unix socket that has filled it runs this long without a sleep.
const QUIET_RUN: u64 = 100 * MICROSECOND;
/// For a thread that is known to make large transfers.
const LONG_QUIET_RUN: u64 = 600 * MICROSECOND;
/// A thread that sleeps between any two looks is trusted once so many have shown no transfer.
const LOOKS_BEFORE_TRUST: u32 = 8;
const SHORTEST_MEMORY: u64 = 50 * MILLISECOND;
const LONGEST_MEMORY: u64 = 10 * SECOND;

/// What `/proc` shows of a thread at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Look {
    pub at: u64,
    /// `None` if it is running or waiting for a CPU.
    pub asleep: Option<Risk>,
    pub sleeps: u64,
    pub preemptions: u64,
    pub is_on_cpu: bool,
    pub run_ns: u64,
    pub io: IoCount,
}

/// What a series of looks adds up to.
#[derive(Debug, Default)]
pub struct Evidence {
    last: Option<Look>,
    /// How long it has been seen to run since it last slept or finished a large write.
    quiet_run_ns: u64,
}

/// How well a look shows that a thread is not partway through a transfer.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Strength {
    None,
    /// It was elsewhere a moment ago, but has slept since.
    Recent,
    /// It has not slept since it was elsewhere.
    Sound,
}

/// One thread's history.
#[derive(Debug, Default)]
pub struct Clearance {
    /// What its count of sleeps is if none has passed unexamined. A stop of ours counts as one.
    expected_sleeps: u64,
    /// How often it had left a CPU when it was last seen asleep at no risk.
    switches_asleep: Option<u64>,
    /// When it was first and last seen in a large transfer.
    large: Option<(u64, u64)>,
    /// It was asleep in one when last seen, however long ago.
    was_last_in_large: bool,
    small_until: u64,
    looks_without_transfer: u32,
    has_been_cut: bool,
}

impl Evidence {
    pub fn add(&mut self, look: Look) -> Strength {
        let Some(last) = self.last.replace(look) else {
            return Strength::None;
        };
        let writes = look.io.writes.saturating_sub(last.io.writes);
        let written = look.io.bytes_written.saturating_sub(last.io.bytes_written);
        let has_written_much = written > writes * PAGE;
        let has_slept = look.sleeps != last.sleeps;
        self.quiet_run_ns += match last.is_on_cpu {
            // The kernel adds to the run time of a thread on a CPU only every few milliseconds.
            true if look.preemptions == last.preemptions => look.at - last.at,
            true => 0,
            false => look.run_ns.saturating_sub(last.run_ns),
        };
        if has_slept || has_written_much {
            self.quiet_run_ns = 0;
        }
        let has_returned = writes > 0 || look.io.reads != last.io.reads;
        let was_elsewhere = has_returned || last.asleep == Some(Risk::None);
        match has_slept {
            _ if look.asleep.is_some() => Strength::None,
            false if was_elsewhere || self.quiet_run_ns >= QUIET_RUN => Strength::Sound,
            true if was_elsewhere && !has_written_much && look.at - last.at <= 3 * LOOK_GAP => {
                Strength::Recent
            }
            _ => Strength::None,
        }
    }

    pub fn last(&self) -> Option<Look> {
        self.last
    }

    /// Whether the thread has run for longer than any transfer does between two sleeps.
    pub fn is_long_quiet(&self) -> bool {
        self.quiet_run_ns >= LONG_QUIET_RUN
    }
}

impl Clearance {
    /// A new program has none of the old one's habits, but the kernel goes on counting.
    pub fn after_exec(&self) -> Self {
        Self {
            expected_sleeps: self.expected_sleeps,
            ..Self::default()
        }
    }

    pub fn note_stop(&mut self) {
        self.expected_sleeps += 1;
    }

    /// Every sleep so far is accounted for: the thread is outside any call, or about to stop.
    pub fn note_sleeps(&mut self, sleeps: u64) {
        self.expected_sleeps = sleeps;
    }

    /// `switches` is how often it had left a CPU at some time before it was seen.
    pub fn note_asleep(&mut self, risk: Risk, switches: u64, now: u64) {
        self.renew(now);
        self.switches_asleep = (risk == Risk::None).then_some(switches);
        match risk {
            Risk::None => {}
            Risk::Small => self.small_until = now + SECOND,
            Risk::Large => self.note_large(now),
        }
        self.was_last_in_large = risk == Risk::Large;
    }

    pub fn note_large(&mut self, now: u64) {
        self.large = Some((self.large.map_or(now, |(first, _)| first), now));
        self.looks_without_transfer = 0;
    }

    pub fn note_cut(&mut self) {
        self.has_been_cut = true;
    }

    pub fn has_been_cut(&self) -> bool {
        self.has_been_cut
    }

    /// A thread is expected to go on making large transfers for as long again as it has made them.
    pub fn makes_transfers(&mut self, now: u64) -> bool {
        self.renew(now);
        let is_remembered = |(first, last): (u64, u64)| {
            now.saturating_sub(last) < (last - first).clamp(SHORTEST_MEMORY, LONGEST_MEMORY)
        };
        self.has_been_cut || self.large.is_some_and(is_remembered)
    }

    /// Whether it has not slept since it was known to be in no transfer.
    pub fn has_not_slept(&self, sleeps: u64, preemptions: u64) -> bool {
        sleeps == self.expected_sleeps || Some(sleeps + preemptions) == self.switches_asleep
    }

    /// For a thread that is not known to make large transfers.
    pub fn accepts(&mut self, strength: Strength, now: u64) -> bool {
        self.looks_without_transfer = self.looks_without_transfer.saturating_add(1);
        let is_trusted = self.looks_without_transfer > LOOKS_BEFORE_TRUST && now > self.small_until;
        strength == Strength::Sound || strength == Strength::Recent && is_trusted
    }

    fn renew(&mut self, now: u64) {
        if std::mem::take(&mut self.was_last_in_large) {
            self.note_large(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUNNING: Look = Look {
        at: 0,
        asleep: None,
        sleeps: 0,
        preemptions: 0,
        is_on_cpu: true,
        run_ns: 0,
        io: IoCount {
            reads: 0,
            writes: 0,
            bytes_written: 0,
        },
    };

    #[test]
    #[rustfmt::skip]
    fn two_looks_clear_only_a_thread_that_is_not_in_a_transfer() {
        let later = Look { at: LOOK_GAP, ..RUNNING };
        let queued = |look| Look { is_on_cpu: false, ..look };
        let asleep = |risk| Look { asleep: Some(risk), ..queued(RUNNING) };
        let wrote = |bytes_written| IoCount { reads: 0, writes: 1, bytes_written };
        for (what, first, second, strength) in [
            ("computes",                RUNNING,             later,                                            Strength::Sound),
            ("fills a pipe",            RUNNING,             Look { sleeps: 5, ..later },                      Strength::None),
            ("waits for a CPU",         queued(RUNNING),     queued(later),                                    Strength::None),
            ("shares our CPU",          queued(RUNNING),     Look { run_ns: QUIET_RUN, ..queued(later) },      Strength::Sound),
            ("was preempted at once",   RUNNING,             Look { preemptions: 1, run_ns: SECOND, ..later }, Strength::None),
            ("woke from a poll",        asleep(Risk::None),  queued(later),                                    Strength::Sound),
            ("woke inside a write",     asleep(Risk::Small), queued(later),                                    Strength::None),
            ("serves small requests",   RUNNING,             Look { sleeps: 3, io: wrote(20), ..later },       Strength::Recent),
            ("makes large writes",      RUNNING,             Look { sleeps: 3, io: wrote(1 << 17), ..later },  Strength::None),
            ("was elsewhere long ago",  asleep(Risk::None),  Look { sleeps: 1, at: SECOND, ..later },          Strength::None),
        ] {
            let mut evidence = Evidence::default();
            assert_eq!(evidence.add(first), Strength::None);
            assert_eq!(evidence.add(second), strength, "a thread that {what}");
        }
    }

    #[test]
    fn our_own_stops_and_a_seen_sleep_are_accounted_for() {
        let mut clearance = Clearance::default();
        clearance.note_stop();
        assert!(clearance.has_not_slept(1, 40) && !clearance.has_not_slept(2, 40));
        clearance.note_asleep(Risk::None, 50, 0);
        assert!(clearance.has_not_slept(10, 40) && !clearance.has_not_slept(11, 40));
        clearance.note_asleep(Risk::Large, 60, 0);
        assert!(!clearance.has_not_slept(20, 40));
    }

    #[test]
    fn transfers_are_remembered_for_as_long_as_they_have_been_made() {
        let mut clearance = Clearance::default();
        clearance.note_large(SECOND);
        assert!(clearance.makes_transfers(SECOND + MILLISECOND));
        assert!(!clearance.makes_transfers(2 * SECOND));
        clearance.note_asleep(Risk::Large, 0, 2 * SECOND);
        assert!(clearance.makes_transfers(4 * SECOND));
        assert!(clearance.makes_transfers(6 * SECOND));
        assert!(!clearance.makes_transfers(8 * SECOND));
        clearance.note_cut();
        assert!(clearance.makes_transfers(1000 * SECOND));
    }
}
