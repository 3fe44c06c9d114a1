//! Looks at a running thread that is not guarded, until it may be stopped or its sample is given up.

use super::clearance::{Evidence, LOOK_GAP, Look};
use super::transfers::{Risk, Transfer};
use super::{Tracee, Tracer};
use crate::engine::job::Job;
use crate::model::Pid;
use crate::model::observation::{Stack, Wait};
use crate::model::record::{StackEnd, State};
use crate::sys::clock::{self, MILLISECOND};
use crate::sys::proc::{Entry, IoCount, Status, Task, TaskFile};

const MOST_LOOKS: u32 = 64;
/// For a thread that is waiting for a CPU.
const LONGEST_GAP: u64 = 2 * MILLISECOND;

/// The looks at a thread for one sample.
#[derive(Default)]
pub struct Inquiry {
    evidence: Evidence,
    looks: u32,
    gap: u64,
}

/// A thread's files that only looks read.
#[derive(Default)]
pub struct LookFiles {
    status: TaskFile,
    schedstat: TaskFile,
    syscall: TaskFile,
    io: TaskFile,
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

impl LookFiles {
    pub fn status(&mut self, task: Task) -> Option<Status> {
        task.status_through(&mut self.status).ok()
    }

    pub fn io(&mut self, task: Task) -> Option<IoCount> {
        task.io(&mut self.io).ok()
    }

    pub fn entry(&mut self, task: Task) -> Option<Entry> {
        task.entry(&mut self.syscall).ok()?
    }

    /// Completes what `status` has just shown.
    pub fn look(&mut self, task: Task, status: &Status) -> Look {
        let (sleeps, preemptions) = status.switches();
        let count = task.schedstat(&mut self.schedstat).unwrap_or_default();
        let entry = self.entry(task);
        let is_interruptible = status.state() != Some(b'D');
        Look {
            at: clock::now(),
            asleep: entry.map(|entry| risk_at(task, &entry, is_interruptible)),
            sleeps,
            preemptions,
            // `schedstat` counts arrivals on a CPU, and `status` departures.
            is_on_cpu: count.switches > sleeps + preemptions || count.switches == 0,
            run_ns: count.run_ns,
            io: self.io(task).unwrap_or_default(),
        }
    }
}

pub fn risk_at(task: Task, entry: &Entry, is_interruptible: bool) -> Risk {
    let risk = |call| Transfer::of(task, call).risk_asleep(is_interruptible);
    entry.as_call().map_or(Risk::None, risk)
}

impl Tracee {
    /// Takes note of a thread that a tick has found asleep, before its stack is copied.
    pub fn note_asleep(&mut self, task: Task, entry: &Entry, state: State, switches: u64) {
        let risk = risk_at(task, entry, state != State::DiskWait);
        self.clearance.note_asleep(risk, switches, clock::now());
        let is_counted = entry.call.is_some_and(|(number, _)| {
            [libc::SYS_write, libc::SYS_writev, libc::SYS_sendfile].contains(&number)
        });
        let is_wanted = risk == Risk::Large && is_counted && !self.state.is_inside_call();
        let io = is_wanted.then(|| self.files.io(task)).flatten();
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
            .and_then(|_| self.files.io(task))
            .map(|io| io.writes);
        self.write
            .take_if(|write| Some(write.writes_before) != writes);
        self.write.is_some_and(|write| write.is_certain)
    }

    fn judge(&mut self, task: Task, can_guard: bool) -> Verdict {
        if self.is_in_same_write(task) {
            self.clearance.note_large(clock::now());
            let has_stack = self.write.is_some_and(|write| write.has_stack);
            return if has_stack {
                Verdict::SameWrite
            } else {
                Verdict::Spare
            };
        }
        let Some(status) = self.files.status(task) else {
            return Verdict::Spare;
        };
        let ((sleeps, preemptions), now) = (status.switches(), clock::now());
        let makes_transfers = self.clearance.makes_transfers(now);
        let is_first = self.inquiry.is_none();
        if is_first && !makes_transfers && self.clearance.has_not_slept(sleeps, preemptions) {
            self.clearance.note_sleeps(sleeps);
            return Verdict::Stop;
        }
        if makes_transfers && !(can_guard && self.has_computed(task)) {
            return Verdict::Spare;
        }
        let look = self.files.look(task, &status);
        let inquiry = self.inquiry.get_or_insert_default();
        let is_as_before = |last: Look| {
            (last.sleeps, last.run_ns, last.is_on_cpu) == (look.sleeps, look.run_ns, false)
        };
        let is_queued = look.asleep.is_none() && inquiry.evidence.last().is_some_and(is_as_before);
        inquiry.gap = match is_queued {
            true => (inquiry.gap * 2).min(LONGEST_GAP),
            false => LOOK_GAP,
        };
        inquiry.looks += 1;
        let strength = inquiry.evidence.add(look);
        if let Some(risk) = look.asleep {
            self.clearance.note_asleep(risk, sleeps + preemptions, now);
        }
        let is_clear = match makes_transfers {
            true => look.asleep.is_none() && inquiry.evidence.is_long_quiet(),
            false => self.clearance.accepts(strength, now),
        };
        if is_clear {
            self.clearance.note_sleeps(sleeps);
            Verdict::Stop
        } else if look.asleep == Some(Risk::Large) || inquiry.looks >= MOST_LOOKS {
            Verdict::Spare
        } else {
            Verdict::LookAgain
        }
    }

    /// Whether a thread that makes large transfers does anything between them, so that a stop
    /// has somewhere to land. One that has been cut gets no second try.
    fn has_computed(&mut self, task: Task) -> bool {
        if self.clearance.has_been_cut() || self.inquiry.is_some() {
            return !self.clearance.has_been_cut();
        }
        let user_ticks = task.stat_once().map_or(0, |stat| stat.user_ticks);
        let before = self.user_ticks.replace(user_ticks);
        before.is_some_and(|before| user_ticks > before)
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
        let stack = match tracee.judge(thread.task, self.allowances.can_guard_transfers(now)) {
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
