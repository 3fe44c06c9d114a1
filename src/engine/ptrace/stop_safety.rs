//! Looks at a running thread that is not guarded, until it may be stopped or its sample is given up.

use super::look::{BlockingSockets, QuickLook, risk_at};
use super::pipe_writes::PipeWrite;
use super::transfer_evidence::{Evidence, Finding, LOOK_GAP, Look, TransferHistory};
use super::transfers::Risk;
use crate::model::record::State;
use crate::sys::clock::{self, MILLISECOND};
use crate::sys::proc::{KernelEntry, TaskFiles};

const MOST_LOOKS: u32 = 64;
/// For a thread that is waiting for a CPU, or in one long call.
const LONGEST_GAP: u64 = 2 * MILLISECOND;

/// What is known of one thread that bears on stopping it.
#[derive(Default)]
pub struct StopSafety {
    pub history: TransferHistory,
    /// Where its stack was last known to be in use.
    pub sp: Option<u64>,
    pub pipe_write: Option<Box<PipeWrite>>,
    recheck: Option<Box<Recheck>>,
    write: Option<SeenWrite>,
}

/// The looks at a thread for one sample.
#[derive(Default)]
struct Recheck {
    evidence: Evidence,
    looks: u32,
    gap: u64,
}

/// A large write in which a thread was seen asleep. It lasts until the count of writes rises.
#[derive(Clone, Copy)]
struct SeenWrite {
    writes_before: u64,
    is_certain: bool,
    /// The thread's latest snapshot is from inside it.
    has_stack: bool,
}

pub enum Verdict {
    Stop,
    /// After so many nanoseconds.
    LookAgain(u64),
    Spare,
    /// It is in the write in which it was last seen asleep.
    SameWrite,
}

impl StopSafety {
    pub fn is_rechecking(&self) -> bool {
        self.recheck.is_some()
    }

    /// The thread has got its sample in another way.
    pub fn end_recheck(&mut self) {
        self.recheck = None;
    }

    /// Takes note of a thread that a tick has found asleep, before its stack is copied.
    pub fn note_asleep(
        &mut self,
        files: &mut TaskFiles,
        entry: &KernelEntry,
        state: State,
        switches: u64,
    ) {
        let risk = risk_at(files.task, entry, state != State::DiskWait);
        self.history.note_asleep(risk, switches, clock::now());
        self.sp = Some(entry.sp);
        let is_counted = entry.call.is_some_and(|(number, _)| {
            [libc::SYS_write, libc::SYS_writev, libc::SYS_sendfile].contains(&number)
        });
        let is_wanted = risk == Risk::Large && is_counted;
        let io = is_wanted.then(|| files.io()).flatten();
        self.write = io.map(|io| SeenWrite {
            writes_before: io.writes,
            // Otherwise the write may have ended just before the count was read.
            is_certain: self.write.is_some_and(|it| it.writes_before == io.writes),
            has_stack: false,
        });
    }

    /// Whether the copy of a sleeping thread's stack is sound, given whether it has run meanwhile.
    pub fn confirm_asleep(&mut self, files: &mut TaskFiles, has_run: bool) -> bool {
        let is_sound = !has_run || self.is_in_same_write(files);
        if let Some(write) = self.write.as_mut().filter(|_| is_sound) {
            (write.is_certain, write.has_stack) = (true, true);
        }
        is_sound
    }

    /// Whether it is still in the large write in which it was last seen asleep.
    pub fn is_in_same_write(&mut self, files: &mut TaskFiles) -> bool {
        let writes = self.write.and_then(|_| files.io()).map(|io| io.writes);
        self.write
            .take_if(|write| Some(write.writes_before) != writes);
        self.write.is_some_and(|write| write.is_certain)
    }

    /// `is_computing` if its runtime has just shown it to be in its own code.
    pub fn judge(
        &mut self,
        files: &mut TaskFiles,
        (can_guard, is_computing): (bool, bool),
        sockets: &mut BlockingSockets,
    ) -> Verdict {
        if self.is_in_same_write(files) {
            self.history.note_large(clock::now());
            return match self.write.is_some_and(|write| write.has_stack) {
                true => Verdict::SameWrite,
                false => Verdict::Spare,
            };
        }
        if self.pipe_write.is_none() && self.recheck.is_none() {
            self.pipe_write = PipeWrite::presumed(files).map(Box::new);
        }
        if (self.pipe_write.as_mut()).is_some_and(|write| write.is_filling_pipe()) {
            self.history.note_large(clock::now());
        }
        let makes_transfers = self.history.makes_transfers(clock::now());
        // A stop is worth its risk only if the guard then keeps the thread from any other.
        if makes_transfers && (!can_guard || self.history.has_been_cut()) {
            return Verdict::Spare;
        }
        let is_first = self.recheck.is_none() && !makes_transfers;
        let mut quick = is_first.then(|| QuickLook::take(files, self.sp)).flatten();
        (quick.iter_mut()).for_each(|it| it.is_in_own_code |= is_computing);
        let is_outside =
            |history: &TransferHistory, quick: &QuickLook, has_socket: Option<bool>| {
                let (sleeps, preemptions) = quick.status.switches();
                match history.has_not_slept(sleeps, preemptions) {
                    _ if !is_first => false,
                    true => quick.is_in_own_code || has_socket == Some(false),
                    false => quick.is_in_own_code && history.is_trusted(clock::now()),
                }
            };
        let mut has_socket = None;
        if !(quick.as_ref()).is_some_and(|it| is_outside(&self.history, it, None)) {
            // This takes long enough to make the quick look stale.
            has_socket = Some(sockets.has_any(files.task));
            quick = QuickLook::take(files, self.sp);
        }
        let Some(quick) = quick else {
            return Verdict::Spare;
        };
        let verdict = if is_outside(&self.history, &quick, has_socket) {
            Verdict::Stop
        } else {
            let look = quick.complete(files);
            self.weigh(look, has_socket == Some(true), makes_transfers)
        };
        if let Verdict::Stop = verdict {
            self.history.note_sleeps(quick.status.switches().0);
        }
        verdict
    }

    fn weigh(&mut self, look: Look, has_socket: bool, makes_transfers: bool) -> Verdict {
        let recheck = self.recheck.get_or_insert_default();
        let is_as_before = |last: Look| (last.sleeps, last.stack) == (look.sleeps, look.stack);
        let is_stuck = look.asleep.is_none() && recheck.evidence.last().is_some_and(is_as_before);
        recheck.gap = match is_stuck {
            true => (recheck.gap * 3 / 2).min(LONGEST_GAP),
            false => LOOK_GAP,
        };
        recheck.looks += 1;
        let finding = recheck.evidence.add(look, has_socket);
        if let Some(risk) = look.asleep {
            (self.history).note_asleep(risk, look.sleeps + look.preemptions, look.at);
        }
        let is_clear = match finding {
            _ if makes_transfers => recheck.evidence.is_between_transfers(),
            _ if look.asleep == Some(Risk::Large) => Some(false),
            Finding::HasMovedOn => Some(false),
            _ => self.history.accepts(finding, look.at).then_some(true),
        };
        match is_clear {
            Some(true) => Verdict::Stop,
            None if recheck.looks < MOST_LOOKS => Verdict::LookAgain(recheck.gap),
            _ => Verdict::Spare,
        }
    }
}
