//! Handles one report. The thread is released as early as can be; the bookkeeping follows.

use std::sync::atomic::Ordering::Relaxed;

use super::event::Event;
use super::lifecycle::{Edit, Facts};
use super::stop::Stop;
use super::{Tracer, cuts, family, init};
use crate::arch::{CALL_INSTRUCTION, SP};
use crate::engine::copy::LARGEST_PLAIN_COPY;
use crate::engine::job::{Due, Job};
use crate::engine::targets;
use crate::model::Pid;
use crate::model::observation::{Stack, StackCopy, Wait};
use crate::model::record::State;
use crate::model::registers::Registers;
use crate::sys::clock;
use crate::sys::proc::{Entry, Task};
use crate::sys::ptrace::{self, Release};
use crate::sys::wait::{self, Report};

const CONCEDED: &str = "a socket call in {} failed with EINTR: its timeout can't be read here, \
    so it can't safely be restarted; allow pidfd_getfd, or use --engine perf";

/// A stack that has been copied but not sent.
pub struct Taken {
    task: Task,
    due: Due,
    wait: Wait,
    copy: StackCopy,
    /// When the thread stopped, as far as is known.
    stopped_at: u64,
}

impl Tracer {
    pub(super) fn handle(&mut self, job: &mut Job, tid: Pid, report: Report) {
        match report {
            Report::Stopped(status) => self.on_stop(job, tid, Event::decode(status)),
            Report::Ended => {
                self.event_at = clock::now();
                self.forget(tid);
                job.end_thread(tid);
                // The command's status is for the thread that started it.
                match job.command == Some(tid) {
                    true => job.has_command_ended = true,
                    false => wait::reap(tid),
                }
                job.end_process(tid);
                self.vigil.expect_more();
            }
        }
    }

    fn forget(&mut self, tid: Pid) {
        self.asked.remove(&tid);
        let deadline = (self.tracees.remove(&tid)).and_then(|tracee| tracee.state.deadline());
        self.deadlines.remove(&(deadline.unwrap_or(0), tid));
    }

    fn on_stop(&mut self, job: &mut Job, tid: Pid, mut event: Event) {
        let pid = job.pids.get(&tid).copied().unwrap_or(tid);
        let mut stop = Stop::new(Task { pid, tid });
        if init::is_crashing(&mut stop, event) {
            let _ = ptrace::release(tid, Release::Detach);
            self.forget(tid);
            job.end_thread(tid);
            return job.end_process(tid);
        }
        if init::is_shielded_from(&stop, event) {
            event = Event::Trap;
        }
        let is_new = !self.tracees.contains_key(&tid) && event != Event::Exec;
        if event == Event::Exec {
            wait::acknowledge_exec(tid);
            // The thread has taken over the leader's id, and the leader is gone without a word.
            self.forget(ptrace::former_tid(tid).unwrap_or(tid));
            self.forget(tid);
        }
        let is_unwanted = is_new && !self.with_children && ptrace::is_leader(tid);
        if is_unwanted || event == Event::Exec && stop.is_foreign() {
            let _ = ptrace::release(tid, Release::Detach);
            if !is_unwanted {
                family::note_exec(job, tid);
                targets::mark_foreign(job, tid);
            }
            return;
        }

        let is_due = event != Event::Exec && job.thread(tid).is_some_and(|t| t.due.is_some());
        let registers = is_due.then(|| stop.registers()).flatten();
        let taken = registers.and_then(|at| copy_stack(job, tid, at.for_unwinding()));
        let tracee = self.add(tid);
        let (deadline_before, was_interrupted) =
            (tracee.state.deadline(), tracee.state.is_interrupted);
        let actions = tracee.state.on(event, &mut stop);
        let is_entry = event == Event::Call && tracee.state.is_inside_call();
        if is_entry || !tracee.state.is_inside_call() {
            let registers = is_entry.then(|| stop.registers()).flatten();
            tracee.at_entry = registers.map(|registers| Box::new(registers.for_unwinding()));
        }
        let deadline = tracee.state.deadline();
        let may_cut = match event {
            Event::Call => was_interrupted && !is_entry,
            _ => matches!(event, Event::Trap | Event::Signal(_)) && !is_new,
        };
        // Once released, a thread that is upset by a cut may close the file or exit.
        let is_cut = may_cut
            && (stop.finished_transfer()).is_some_and(|call| cuts::was_cut(stop.task, &call))
            && !matches!(event, Event::Signal(signal) if stop.has_handler(signal));
        // The thread may take this CPU as soon as it is released.
        let released_at = clock::now();
        stop.carry_out(actions);

        if event != Event::Trap || is_new || actions.release != Release::Continue(0) {
            self.event_at = released_at;
        }

        if let Some(taken) = taken {
            job.pauses.add(released_at.saturating_sub(taken.stopped_at));
            taken.send(job);
        }
        self.deadlines.remove(&(deadline_before.unwrap_or(0), tid));
        self.deadlines
            .extend(deadline.map(|deadline| (deadline, tid)));
        if matches!(actions.edit, Some(Edit::Concede(_))) {
            job.warn("conceded", pid, CONCEDED);
        }
        match event {
            _ if is_new => family::adopt(job, tid, stop.sp()),
            Event::Exec => family::note_exec(job, tid),
            _ => {}
        }
        if is_new || matches!(event, Event::Spawn | Event::Signal(libc::SIGCHLD)) {
            self.vigil.expect_more();
        }
        if is_cut {
            cuts::note(job, pid, event);
        }
        if job.command == Some(pid) {
            tell_of_command(job, event);
        }
    }
}

/// Pays what is due, from a thread that can't change its stack for now.
pub fn copy_stack(job: &mut Job, tid: Pid, registers: Registers) -> Option<Taken> {
    let process = job.processes.get_mut(job.pids.get(&tid)?)?;
    let thread = process.threads.get_mut(&tid)?;
    let mut due = thread.due.take()?;
    let mut stopped_at = due.asked_at;
    if !thread.is_busy {
        // It may have waited long for a CPU to stop on, and may wait as long to go on.
        let (before, noticed_at) = (thread.count, clock::now());
        process.census.recount(thread);
        let spent = (thread.count.runnable_ns()).saturating_sub(before.runnable_ns());
        stopped_at = noticed_at.min(stopped_at + spent);
        thread.rests_at =
            (due.blocked.is_none() && !job.settings.suspend_always).then_some(thread.count);
    }
    if process.memory.is_unloading_code() {
        process.memory.is_stale = true;
        (job.copier).update_maps(&mut process.memory, thread.task, &job.channel);
    }
    let (memory, copier) = (&process.memory, &mut job.copier);
    let (copy, wait) = match due.blocked.take() {
        Some((entry, wait)) if is_still_at(&entry, &registers) => {
            thread.was_woken = true;
            (
                copier.copy_and_learn(memory, thread, registers, entry),
                wait,
            )
        }
        _ => {
            let copy = copier.copy_quickly(memory, thread, registers);
            (copy, Wait::plain(State::Running))
        }
    };
    Some(Taken {
        task: thread.task,
        due,
        wait,
        copy,
        stopped_at,
    })
}

/// A call that will be restarted may have its pc set back already.
fn is_still_at(entry: &Entry, registers: &Registers) -> bool {
    let behind = entry.pc.wrapping_sub(registers.pc);
    registers.get(SP) == Some(entry.sp) && behind <= CALL_INSTRUCTION.len() as u64
}

impl Taken {
    pub fn send(self, job: &mut Job) {
        if let Some(process) = job.processes.get_mut(&self.task.pid)
            && !process.memory.has_code_at(self.copy.registers.pc)
        {
            process.memory.is_stale = true;
            (job.copier).update_maps(&mut process.memory, self.task, &job.channel);
        }
        // A blind copy waits for a table, which the recorder loads when it sees the copy.
        let is_blind = self.copy.is_unchecked && self.copy.size() as u64 > LARGEST_PLAIN_COPY;
        let stack = Stack::Copied(Box::new(self.copy));
        job.snapshot(self.task.tid, self.due.since, self.wait, stack);
        if is_blind {
            job.channel.hurry();
        }
    }
}

/// The main thread passes signals on to the command, and stops when it does.
fn tell_of_command(job: &Job, event: Event) {
    match event {
        Event::Signal(signal) => job.channel.note_delivery(signal, clock::now()),
        Event::GroupStop(signal) => job.channel.stop_signal.store(signal, Relaxed),
        _ => job.channel.stop_signal.store(0, Relaxed),
    }
}
