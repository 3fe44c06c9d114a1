//! Looks at a running thread that is not guarded, until it may be stopped or its sample is given up.

use super::clearance::{Clearance, Evidence, Finding, LOOK_GAP, Look};
use super::look::{BlockingSockets, Glance, risk_at};
use super::transfers::Risk;
use super::{Tracee, Tracer};
use crate::engine::job::Job;
use crate::model::Pid;
use crate::model::observation::{Stack, Wait};
use crate::model::record::{StackEnd, State};
use crate::sys::clock::{self, MILLISECOND};
use crate::sys::proc::{Entry, Task};

const MOST_LOOKS: u32 = 64;
/// For a thread that is waiting for a CPU, or in one long call.
const LONGEST_GAP: u64 = 2 * MILLISECOND;

/// The looks at a thread for one sample.
#[derive(Default)]
pub struct Inquiry {
    evidence: Evidence,
    looks: u32,
    gap: u64,
}

/// A large write in which a thread was seen asleep. It lasts until the count of writes rises.
#[derive(Clone, Copy)]
pub struct SeenWrite {
    writes_before: u64,
    is_certain: bool,
    /// The thread's latest snapshot is from inside it.
    has_stack: bool,
}

enum Verdict {
    Stop,
    LookAgain,
    Spare,
    /// It is in the write in which it was last seen asleep.
    SameWrite,
}

impl Tracee {
    /// Takes note of a thread that a tick has found asleep, before its stack is copied.
    pub fn note_asleep(&mut self, task: Task, entry: &Entry, state: State, switches: u64) {
        let risk = risk_at(task, entry, state != State::DiskWait);
        self.clearance.note_asleep(risk, switches, clock::now());
        self.lookout.sp = Some(entry.sp);
        let is_counted = entry.call.is_some_and(|(number, _)| {
            [libc::SYS_write, libc::SYS_writev, libc::SYS_sendfile].contains(&number)
        });
        let is_wanted = risk == Risk::Large && is_counted && !self.state.is_inside_call();
        let io = is_wanted.then(|| self.lookout.io(task)).flatten();
        self.write = io.map(|io| SeenWrite {
            writes_before: io.writes,
            // Otherwise the write may have ended just before the count was read.
            is_certain: self.write.is_some_and(|it| it.writes_before == io.writes),
            has_stack: false,
        });
    }

    /// Whether the copy of a sleeping thread's stack is sound, given whether it has run meanwhile.
    pub fn confirm_asleep(&mut self, task: Task, has_run: bool) -> bool {
        let is_sound = !has_run || self.state.is_inside_call() || self.is_in_same_write(task);
        if let Some(write) = self.write.as_mut().filter(|_| is_sound) {
            (write.is_certain, write.has_stack) = (true, true);
        }
        is_sound
    }

    /// Whether it is still in the large write in which it was last seen asleep.
    pub fn is_in_same_write(&mut self, task: Task) -> bool {
        let writes = self
            .write
            .and_then(|_| self.lookout.io(task))
            .map(|io| io.writes);
        self.write
            .take_if(|write| Some(write.writes_before) != writes);
        self.write.is_some_and(|write| write.is_certain)
    }

    fn judge(&mut self, task: Task, can_guard: bool, sockets: &mut BlockingSockets) -> Verdict {
        if self.is_in_same_write(task) {
            self.clearance.note_large(clock::now());
            return match self.write.is_some_and(|write| write.has_stack) {
                true => Verdict::SameWrite,
                false => Verdict::Spare,
            };
        }
        let makes_transfers = self.clearance.makes_transfers(clock::now());
        // A stop is worth its risk only if the guard then keeps the thread from any other.
        if makes_transfers && (!can_guard || self.clearance.has_been_cut()) {
            return Verdict::Spare;
        }
        let is_first = self.inquiry.is_none() && !makes_transfers;
        let mut glance = is_first.then(|| self.lookout.glance(task)).flatten();
        let is_outside = |clearance: &Clearance, glance: &Glance, has_socket: Option<bool>| {
            let (sleeps, preemptions) = glance.status.switches();
            match clearance.has_not_slept(sleeps, preemptions) {
                _ if !is_first => false,
                true => glance.is_in_own_code || has_socket == Some(false),
                false => glance.is_in_own_code && clearance.is_trusted(clock::now()),
            }
        };
        let mut has_socket = None;
        if !(glance.as_ref()).is_some_and(|it| is_outside(&self.clearance, it, None)) {
            // This takes long enough to make the glance stale.
            has_socket = Some(sockets.has_any(task));
            glance = self.lookout.glance(task);
        }
        let Some(glance) = glance else {
            return Verdict::Spare;
        };
        let verdict = if is_outside(&self.clearance, &glance, has_socket) {
            Verdict::Stop
        } else {
            let look = self.lookout.look(task, &glance);
            self.weigh(look, has_socket == Some(true), makes_transfers)
        };
        if let Verdict::Stop = verdict {
            self.clearance.note_sleeps(glance.status.switches().0);
        }
        verdict
    }

    fn weigh(&mut self, look: Look, has_socket: bool, makes_transfers: bool) -> Verdict {
        let inquiry = self.inquiry.get_or_insert_default();
        let is_as_before = |last: Look| (last.sleeps, last.stack) == (look.sleeps, look.stack);
        let is_stuck = look.asleep.is_none() && inquiry.evidence.last().is_some_and(is_as_before);
        inquiry.gap = match is_stuck {
            true => (inquiry.gap * 3 / 2).min(LONGEST_GAP),
            false => LOOK_GAP,
        };
        inquiry.looks += 1;
        let finding = inquiry.evidence.add(look, has_socket);
        if let Some(risk) = look.asleep {
            (self.clearance).note_asleep(risk, look.sleeps + look.preemptions, look.at);
        }
        let is_clear = match finding {
            _ if makes_transfers => inquiry.evidence.is_between_transfers(),
            _ if look.asleep == Some(Risk::Large) => Some(false),
            Finding::HasMovedOn => Some(false),
            _ => self.clearance.accepts(finding, look.at).then_some(true),
        };
        match is_clear {
            Some(true) => Verdict::Stop,
            None if inquiry.looks < MOST_LOOKS => Verdict::LookAgain,
            _ => Verdict::Spare,
        }
    }
}

impl Tracer {
    /// Stops a thread that is owed a snapshot if that is safe, or arranges to look again.
    pub(super) fn inquire(&mut self, job: &mut Job, tid: Pid) {
        let (Some(thread), Some(tracee)) = (job.thread(tid), self.tracees.get_mut(&tid)) else {
            return;
        };
        let (Some(due), now) = (&mut thread.due, clock::now()) else {
            tracee.inquiry = None;
            return;
        };
        let can_guard = self.allowances.can_guard_transfers(now);
        tracee.lookout.sp = tracee.lookout.sp.or(thread.top);
        let stack = match tracee.judge(thread.task, can_guard, &mut self.blocking_sockets) {
            Verdict::Stop => {
                tracee.inquiry = None;
                due.asked_at = clock::now();
                let is_prompt = due.is_prompt;
                return self.interrupt_for_sample(job, tid, is_prompt);
            }
            Verdict::LookAgain => {
                // At random, so that the looks don't keep step with the thread.
                let gap = tracee.inquiry.as_ref().map_or(LOOK_GAP, |it| it.gap);
                self.looks
                    .insert((now + gap * 3 / 4 + fastrand::u64(..gap / 2), tid));
                return;
            }
            Verdict::SameWrite => Stack::Unchanged,
            Verdict::Spare => Stack::Missing(StackEnd::MaybeInTransfer),
        };
        self.close_inquiry(job, tid, stack);
    }

    /// Gives a thread its snapshot without a stop.
    pub(super) fn close_inquiry(&mut self, job: &mut Job, tid: Pid, stack: Stack) {
        if let Some(tracee) = self.tracees.get_mut(&tid) {
            tracee.inquiry = None;
        }
        if let Some(due) = job.thread(tid).and_then(|thread| thread.due.take()) {
            job.snapshot(tid, due.since, Wait::plain(State::Running), stack);
        }
    }
}
