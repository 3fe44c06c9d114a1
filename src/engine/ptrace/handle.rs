//! Handles one report. The thread is released as early as can be; the bookkeeping follows.

use std::sync::atomic::Ordering::Relaxed;

use super::event::Event;
use super::lifecycle::{Edit, Facts};
use super::stop::Stop;
use super::transfers::Transfer;
use super::{Tracer, family, init};
use crate::arch::{CALL_INSTRUCTION, SP};
use crate::engine::copy::LARGEST_PLAIN_COPY;
use crate::engine::job::{Due, Job};
use crate::engine::{Backend, targets};
use crate::model::Pid;
use crate::model::observation::{Stack, StackCopy, Wait};
use crate::model::record::{DisturbanceKind, State};
use crate::model::registers::Registers;
use crate::sys::clock;
use crate::sys::proc::{Entry, Task};
use crate::sys::ptrace::{self, Release};
use crate::sys::wait::{self, Report};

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
            Report::Ended if self.zombies.contains_key(&tid) => {}
            Report::Ended => {
                self.event_at = clock::now();
                self.settle(job, tid);
                self.forget(tid);
                job.end_thread(tid);
                if job.command == Some(tid) {
                    // Its status is for the thread that started it.
                    job.has_command_ended = true;
                } else if job.processes.contains_key(&tid) {
                    self.reap_process(job, tid);
                } else {
                    wait::reap(tid);
                }
                job.end_process(tid);
                self.vigil.expect_more();
            }
        }
    }

    fn forget(&mut self, tid: Pid) {
        self.awaited.remove(&tid);
        self.blocking_sockets.forget(tid);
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
        let mut inherited = None;
        if event == Event::Exec {
            wait::acknowledge_exec(tid);
            // The thread has taken over the leader's id, and the leader is gone without a word.
            let former = ptrace::event_tid(tid).unwrap_or(tid);
            let clearance = self
                .tracees
                .get_mut(&former)
                .map(|it| it.clearance.after_exec());
            self.forget(former);
            self.forget(tid);
            inherited = clearance;
        }
        if event == Event::Fork
            && let Ok(child) = ptrace::event_tid(tid)
        {
            self.forking_threads.insert(child, tid);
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
        let tracee = self.tracees.entry(tid).or_default();
        if let Some(clearance) = inherited {
            tracee.clearance = clearance;
        }
        let (deadline_before, now) = (tracee.state.deadline(), clock::now());
        tracee.clearance.note_stop();
        tracee.inquiry = None;
        if is_new || event == Event::Exec {
            tracee.guard.at_birth(&mut self.allowances, now);
        } else if taken.as_ref().is_some_and(Taken::is_running) {
            tracee.guard.at_sample(now);
        }
        let entering = (event == Event::Call && !tracee.state.is_inside_call())
            .then(|| stop.call())
            .flatten();
        if let Some((call, true)) = entering.filter(|_| tracee.guard.is_on() && !self.guards_all) {
            if Transfer::of(stop.task, call).is_large() {
                tracee.clearance.note_large(now);
            }
            let makes_transfers = tracee.clearance.makes_transfers(now);
            (tracee.guard).at_call(makes_transfers, &mut self.allowances, now);
        } else if tracee.clearance.makes_transfers(now) {
            tracee.guard.for_transfers(&self.allowances, now);
        }
        tracee.state.guards = self.guards_all || tracee.guard.is_on();
        let mut actions = tracee.state.on(event, &mut stop);
        if let Some(Edit::Repeat(_, wasted_ns)) = actions.edit {
            tracee.guard.at_repeat(wasted_ns);
        }
        if let Some((DisturbanceKind::CutByStop | DisturbanceKind::Failed, _)) = actions.disturbance
        {
            tracee.clearance.note_cut();
            tracee.guard.for_transfers(&self.allowances, now);
            if let (true, Release::Continue(signal)) = (tracee.guard.is_on(), actions.release) {
                (tracee.state.guards, actions.release) = (true, Release::ToCall(signal));
            }
        }
        if tracee.state.guards {
            self.awaited.insert(tid);
        }
        let is_entry = event == Event::Call && tracee.state.is_inside_call();
        if is_entry || !tracee.state.is_inside_call() {
            let registers = is_entry.then(|| stop.registers()).flatten();
            tracee.at_entry = registers.map(|registers| Box::new(registers.for_unwinding()));
        }
        let deadline = tracee.state.deadline();
        tracee.lookout.sp = stop.sp().or(tracee.lookout.sp);
        let is_guarded = tracee.state.guards;
        // The thread may take this CPU as soon as it is released.
        let released_at = clock::now();
        stop.carry_out(actions);

        let is_awaited = match event {
            Event::Trap => is_guarded || actions.release == Release::Continue(0),
            Event::Call => is_guarded,
            _ => false,
        };
        if is_new || !is_awaited {
            self.event_at = released_at;
        }

        if let Some(taken) = taken {
            job.pauses.add(released_at.saturating_sub(taken.stopped_at));
            taken.send(job);
        }
        self.deadlines.remove(&(deadline_before.unwrap_or(0), tid));
        self.deadlines
            .extend(deadline.map(|deadline| (deadline, tid)));
        if let Some((kind, call)) = actions.disturbance {
            job.note_disturbance(pid, kind, call.number);
        }
        match event {
            _ if is_new => family::adopt(job, tid, stop.sp()),
            Event::Exec => family::note_exec(job, tid),
            _ => {}
        }
        let is_birth_or_death = matches!(
            event,
            Event::Clone | Event::Fork | Event::Signal(libc::SIGCHLD)
        );
        if is_new || is_birth_or_death || event == Event::Call && is_guarded {
            self.vigil.expect_more();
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
    fn is_running(&self) -> bool {
        self.wait.state == State::Running
    }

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
