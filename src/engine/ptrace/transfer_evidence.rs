//! Decides whether a running thread that is not guarded may be stopped. Pure.
//!
//! `/proc` doesn't say whether a running thread is in a call, so this goes by two signs. A thread
//! whose stack changes is running its own code. And a write to a pipe sleeps every 20 µs or so, so
//! a thread that hasn't slept since it was known to be elsewhere is at most at the very start of
//! one. A transfer on a socket can run for milliseconds without a sleep: where a process has a
//! blocking socket, only the first sign and user time count.

use super::transfers::{PAGE, Risk};
use crate::sys::clock::{MICROSECOND, MILLISECOND, SECOND};
use crate::sys::proc::IoCount;

/// The mean time between two looks.
pub const LOOK_GAP: u64 = 150 * MICROSECOND;
/// No write to a pipe that has filled it runs this long without a sleep.
const QUIET_RUN: u64 = 100 * MICROSECOND;
/// A thread that makes large transfers must be in its own code at so many looks in a row.
const LOOKS_BETWEEN_TRANSFERS: u32 = 4;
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
    pub user_ticks: u64,
    /// A hash of the memory around its last known sp.
    pub stack: u64,
    /// That memory changed during the look.
    pub is_in_own_code: bool,
}

/// What a series of looks adds up to.
#[derive(Debug, Default)]
pub struct Evidence {
    last: Option<Look>,
    /// How long it has been seen to run since it last slept or finished a large write.
    quiet_run_ns: u64,
    /// How long it has been seen to run with no change to its stack.
    frozen_run_ns: u64,
    looks_in_own_code: u32,
}

/// What a look shows, with those before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    Nothing,
    /// It was outside any transfer a moment ago, but has slept since.
    WasOutside,
    /// It is at most at the very start of a transfer.
    IsOutside,
    /// It has left a long stretch in which it couldn't be stopped. A stop now would put that time
    /// down to whatever follows.
    HasMovedOn,
}

/// One thread's history.
#[derive(Debug, Default)]
pub struct TransferHistory {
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
    pub fn add(&mut self, look: Look, has_blocking_socket: bool) -> Finding {
        let is_first = self.last.is_none();
        let last = self.last.replace(look).unwrap_or(look);
        let writes = look.io.writes.saturating_sub(last.io.writes);
        let written = look.io.bytes_written.saturating_sub(last.io.bytes_written);
        let has_written_much = written > writes * PAGE;
        let has_slept = look.sleeps != last.sleeps;
        let ran_ns = match last.is_on_cpu {
            // The kernel adds to the run time of a thread on a CPU only every few milliseconds.
            true if look.preemptions == last.preemptions => look.at - last.at,
            true => 0,
            false => look.run_ns.saturating_sub(last.run_ns),
        };
        let has_returned = writes > 0 || look.io.reads != last.io.reads;
        let has_moved = has_returned || look.stack != last.stack;
        let was_frozen = self.frozen_run_ns >= QUIET_RUN;
        self.frozen_run_ns = (self.frozen_run_ns + ran_ns) * u64::from(!has_moved);
        self.quiet_run_ns += ran_ns;
        self.looks_in_own_code += u32::from(look.is_in_own_code);
        if has_slept || has_written_much {
            (self.quiet_run_ns, self.looks_in_own_code) = (0, 0);
        } else if look.is_on_cpu && !look.is_in_own_code {
            self.looks_in_own_code = 0;
        }
        let was_outside = has_moved || last.asleep == Some(Risk::None);
        let has_computed = match has_blocking_socket {
            true => look.user_ticks > last.user_ticks && was_frozen,
            false => self.quiet_run_ns >= QUIET_RUN,
        };
        match has_slept {
            _ if was_frozen && has_moved => Finding::HasMovedOn,
            _ if look.asleep.is_some() => Finding::Nothing,
            _ if is_first && look.is_in_own_code => Finding::WasOutside,
            false if was_outside || has_computed => Finding::IsOutside,
            true if was_outside && !has_written_much && look.at - last.at <= 3 * LOOK_GAP => {
                Finding::WasOutside
            }
            _ => Finding::Nothing,
        }
    }

    pub fn last(&self) -> Option<Look> {
        self.last
    }

    /// For a thread that makes large transfers: whether there is time between them for a stop.
    /// `None` while more looks could tell.
    pub fn is_between_transfers(&self) -> Option<bool> {
        let last = self.last?;
        match self.looks_in_own_code {
            0 if last.is_on_cpu || last.asleep.is_some() => Some(false),
            LOOKS_BETWEEN_TRANSFERS.. => Some(true),
            _ => None,
        }
    }
}

impl TransferHistory {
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
    pub fn accepts(&mut self, finding: Finding, now: u64) -> bool {
        self.looks_without_transfer = self.looks_without_transfer.saturating_add(1);
        finding == Finding::IsOutside || finding == Finding::WasOutside && self.is_trusted(now)
    }

    /// Whether its sleeps have been watched for long enough to take the next for a harmless one.
    pub fn is_trusted(&self, now: u64) -> bool {
        self.looks_without_transfer > LOOKS_BEFORE_TRUST && now > self.small_until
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

    fn running(step: u64) -> Look {
        Look {
            at: step * LOOK_GAP,
            is_on_cpu: true,
            ..Look::default()
        }
    }

    #[test]
    #[rustfmt::skip]
    fn looks_clear_only_a_thread_that_is_not_in_a_transfer() {
        use Finding::*;
        let [first, second, third] = [0, 1, 2].map(running);
        let queued = |look| Look { is_on_cpu: false, ..look };
        let asleep = |risk| Look { asleep: Some(risk), ..queued(first) };
        let wrote = |bytes_written| IoCount { reads: 0, writes: 1, bytes_written };
        // The findings without a blocking socket, and with one.
        for (what, looks, findings) in [
            ("is in its own code",     vec![Look { is_in_own_code: true, ..first }],                       [WasOutside, WasOutside]),
            ("has been there since",   vec![first, Look { stack: 1, ..second }],                           [IsOutside, IsOutside]),
            ("runs without a sleep",   vec![first, second],                                                [IsOutside, Nothing]),
            ("spins in registers",     vec![first, second, Look { user_ticks: 1, ..third }],               [IsOutside, IsOutside]),
            ("ends a long call",       vec![first, second, Look { stack: 1, ..third }],                    [HasMovedOn, HasMovedOn]),
            ("fills a pipe",           vec![first, Look { sleeps: 5, ..second }],                          [Nothing, Nothing]),
            ("waits for a CPU",        vec![queued(first), queued(second)],                                [Nothing, Nothing]),
            ("shares our CPU",         vec![queued(first), Look { run_ns: QUIET_RUN, ..queued(second) }],  [IsOutside, Nothing]),
            ("was preempted at once",  vec![first, Look { preemptions: 1, run_ns: SECOND, ..second }],     [Nothing, Nothing]),
            ("woke from a poll",       vec![asleep(Risk::None), queued(second)],                           [IsOutside, IsOutside]),
            ("woke inside a write",    vec![asleep(Risk::Small), queued(second)],                          [Nothing, Nothing]),
            ("serves small requests",  vec![first, Look { sleeps: 3, io: wrote(20), ..second }],           [WasOutside, WasOutside]),
            ("makes large writes",     vec![first, Look { sleeps: 3, io: wrote(1 << 17), ..second }],      [Nothing, Nothing]),
            ("was elsewhere long ago", vec![asleep(Risk::None), Look { sleeps: 1, at: SECOND, ..second }], [Nothing, Nothing]),
        ] {
            let found = [false, true].map(|has_socket| {
                let mut evidence = Evidence::default();
                looks.iter().fold(Nothing, |_, &look| evidence.add(look, has_socket))
            });
            assert_eq!(found, findings, "a thread that {what}");
        }
    }

    #[test]
    fn a_gap_between_transfers_must_last_for_several_looks() {
        let mut evidence = Evidence::default();
        let answers = [true, true, false, true, true, true, true].map(|is_in_own_code| {
            let look = Look {
                is_in_own_code,
                ..running(0)
            };
            evidence.add(look, false);
            evidence.is_between_transfers()
        });
        assert_eq!(answers[1..3], [None, Some(false)]);
        assert_eq!(answers[5..], [None, Some(true)]);
    }

    #[test]
    fn our_own_stops_and_a_seen_sleep_are_accounted_for() {
        let mut history = TransferHistory::default();
        history.note_stop();
        assert!(history.has_not_slept(1, 40) && !history.has_not_slept(2, 40));
        history.note_asleep(Risk::None, 50, 0);
        assert!(history.has_not_slept(10, 40) && !history.has_not_slept(11, 40));
        history.note_asleep(Risk::Large, 60, 0);
        assert!(!history.has_not_slept(20, 40));
    }

    #[test]
    fn transfers_are_remembered_for_as_long_as_they_have_been_made() {
        let mut history = TransferHistory::default();
        history.note_large(SECOND);
        assert!(history.makes_transfers(SECOND + MILLISECOND));
        assert!(!history.makes_transfers(2 * SECOND));
        history.note_asleep(Risk::Large, 0, 2 * SECOND);
        assert!(history.makes_transfers(4 * SECOND));
        assert!(history.makes_transfers(6 * SECOND));
        assert!(!history.makes_transfers(8 * SECOND));
        history.note_cut();
        assert!(history.makes_transfers(1000 * SECOND));
    }
}
