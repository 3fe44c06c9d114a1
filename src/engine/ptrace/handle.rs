//! Handles one report. The thread is released as early as can be; the bookkeeping follows.

use std::sync::atomic::Ordering::Relaxed;

use super::event::Event;
use super::lifecycle::Facts;
use super::requests::Taken;
use super::stop::Stop;
use super::tracee::{Occasion, Tracee};
use super::{Tracer, family, init};
use crate::engine::targets::Job;
use crate::model::Pid;
use crate::sys::clock;
use crate::sys::proc::Task;
use crate::sys::ptrace::{self, Release};
use crate::sys::wait::{self, Report};

impl Tracer {
    pub(super) fn handle(&mut self, job: &mut Job, tid: Pid, report: Report) {
        match report {
            Report::Stopped(status) => self.on_stop(job, tid, Event::decode(status)),
            Report::Ended if self.zombies.contains_key(&tid) => {}
            Report::Ended => {
                self.event_at = clock::now();
                self.abandon_recheck(job, tid);
                self.forget(tid);
                job.end_thread(tid);
                if job.command == Some(tid) {
                    // Its status is for the thread that started it.
                    job.has_command_ended = true;
                } else if job.has_process(tid) {
                    self.reap_process(job, tid);
                } else {
                    wait::reap(tid);
                }
                job.end_process(tid);
                self.busy_poll.expect_more();
            }
        }
    }

    fn forget(&mut self, tid: Pid) -> Option<Tracee> {
        self.awaited.remove(&tid);
        self.blocking_sockets.forget(tid);
        let tracee = self.tracees.remove(&tid)?;
        (self.deadlines).remove(&(tracee.state.deadline().unwrap_or(0), tid));
        Some(tracee)
    }

    /// The thread has taken over the leader's id, and the leader is gone without a word.
    fn note_exec(&mut self, tid: Pid) {
        wait::acknowledge_exec(tid);
        let former = self.forget(ptrace::event_tid(tid).unwrap_or(tid));
        self.forget(tid);
        let history = former.map(|former| former.safety.history.after_exec());
        self.tracees.entry(tid).or_default().safety.history = history.unwrap_or_default();
    }

    fn on_stop(&mut self, job: &mut Job, tid: Pid, mut event: Event) {
        let mut stop = Stop::new(job.task(tid).unwrap_or(Task::leader(tid)));
        let pid = stop.task.pid;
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
            self.note_exec(tid);
        }
        if (event == Event::Fork || event == Event::Clone && tid != pid)
            && let Ok(child) = ptrace::event_tid(tid)
        {
            (self.forking_threads).extend((event == Event::Fork).then_some((child, tid)));
            job.note_creation(stop.task, child);
        }
        let is_unwanted = is_new && !self.with_children && ptrace::is_thread_of(tid, tid);
        if is_unwanted || event == Event::Exec && stop.is_foreign() {
            let _ = ptrace::release(tid, Release::Detach);
            self.forget(tid);
            if !is_unwanted {
                family::note_exec(job, tid);
                job.mark_foreign(tid);
            }
            return;
        }

        let is_owed = event != Event::Exec && job.request(tid).is_some();
        let registers = is_owed.then(|| stop.registers()).flatten();
        let awake_since = self.tracees.get(&tid).and_then(Tracee::awake_since);
        let taken = registers.and_then(|at| Taken::copy(job, tid, at.for_unwinding(), awake_since));
        let occasion = match &taken {
            _ if is_new || event == Event::Exec => Occasion::Birth,
            Some(taken) if taken.wait.state.is_running() => Occasion::Sample,
            _ => Occasion::Other,
        };
        let tracee = self.tracees.entry(tid).or_default();
        let deadline_before = tracee.state.deadline();
        let allowances = (!self.guards_all).then_some(&mut self.allowances);
        let was_inside_call = tracee.state.is_inside_call();
        let actions = tracee.on_stop(&mut stop, event, occasion, allowances);
        let entered = match event == Event::Call && !was_inside_call {
            true => stop.call().filter(|call| call.1).map(|call| call.0),
            false => None,
        };
        let (deadline, is_guarded) = (tracee.state.deadline(), tracee.state.guards);
        // The thread may take this CPU as soon as it is released.
        let released_at = clock::now();
        stop.carry_out(actions);
        tracee.released = (taken.as_ref()).and_then(|it| Some((released_at, it.runnable_ns?)));

        let is_awaited = match event {
            Event::Trap => is_guarded || actions.release == Release::Continue(0),
            Event::Call => is_guarded,
            _ => false,
        };
        self.awaited.extend(is_guarded.then_some(tid));
        if is_new || !is_awaited {
            self.event_at = released_at;
        }

        if let Some(taken) = taken {
            job.pauses.add(released_at.saturating_sub(taken.stopped_at));
            taken.send(job);
        }
        (entered.into_iter()).for_each(|call| job.note_call(stop.task, call));
        self.deadlines.remove(&(deadline_before.unwrap_or(0), tid));
        self.deadlines
            .extend(deadline.map(|deadline| (deadline, tid)));
        if let Some((kind, call)) = actions.disturbance {
            job.note_disturbance(pid, kind, call.number);
        }
        if matches!(event, Event::Trap | Event::Signal(_) | Event::GroupStop(_))
            && let Some(call) = stop.known_registers().map(|it| it.call())
            && call.number >= 0
            && let Some(thread) = job.thread(tid)
        {
            thread.last_call.note_stop(call);
        }
        match event {
            _ if is_new => _ = family::adopt(job, tid, stop.sp(), &mut self.last_grown),
            Event::Exec => family::note_exec(job, tid),
            Event::Signal(_) | Event::Fork | Event::Clone => _ = job.note_event(tid),
            _ => {}
        }
        let is_birth_or_death = matches!(
            event,
            Event::Clone | Event::Fork | Event::Signal(libc::SIGCHLD)
        );
        if is_new || is_birth_or_death || event == Event::Call && is_guarded {
            self.busy_poll.expect_more();
        }
        if job.command == Some(pid) {
            tell_of_command(job, event);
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
