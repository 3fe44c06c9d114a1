//! One traced thread: its lifecycle, and whether it is guarded.

use super::event::Event;
use super::guard::{Allowances, Guard};
use super::lifecycle::{Actions, Edit, Facts, State};
use super::pipe_writes::PipeWrite;
use super::stop::Stop;
use super::stop_safety::StopSafety;
use super::transfers::Transfer;
use crate::model::record::DisturbanceKind;
use crate::model::registers::Registers;
use crate::sys::clock;
use crate::sys::proc::{Status, TaskFiles};
use crate::sys::ptrace::Release;

#[derive(Default)]
pub struct Tracee {
    pub state: State,
    pub safety: StopSafety,
    /// The registers at its entry into the call that it is in.
    at_entry: Option<Box<Registers>>,
    guard: Guard,
    /// Its latest stop was one that we asked for, to sample it while it ran.
    was_last_sampled: bool,
    /// When it was last released, and how long it had been runnable by then.
    pub released: Option<(u64, u64)>,
}

/// What a stop is, besides its event.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// The first of a thread or a program.
    Birth,
    /// A running thread has been sampled at it.
    Sample,
    Other,
}

impl Tracee {
    pub fn registers_in_call(&self) -> Option<Registers> {
        self.at_entry.as_deref().copied()
    }

    pub fn has_made_no_call(&self) -> bool {
        self.was_last_sampled && self.state.guards && !self.state.is_interrupted
    }

    pub fn awake_since(&self) -> Option<(u64, u64)> {
        (self.released).filter(|_| self.was_last_sampled && self.state.guards)
    }

    pub fn has_stayed_awake(&self, files: &mut TaskFiles) -> bool {
        let has_not_slept = |status: Status| {
            let (sleeps, preemptions) = status.switches();
            self.safety.history.has_not_slept(sleeps, preemptions)
        };
        match self.has_made_no_call() {
            // A page fault can put it to sleep with no call.
            true => matches!(files.entry(), Ok(None)),
            false => self.was_last_sampled && files.status().is_ok_and(has_not_slept),
        }
    }

    pub fn note_sleep(&mut self) {
        self.guard.at_sleep();
    }

    /// Returns whether it is not guarded yet.
    pub fn watch_calls(&mut self) -> bool {
        self.guard.for_watching();
        !self.state.guards
    }

    /// Decides how the thread goes on. Without `allowances` every call is guarded.
    pub fn on_stop(
        &mut self,
        stop: &mut Stop,
        event: Event,
        occasion: Occasion,
        mut allowances: Option<&mut Allowances>,
    ) -> Actions {
        let now = clock::now();
        self.was_last_sampled = occasion == Occasion::Sample && event == Event::Trap;
        self.safety.history.note_stop();
        self.safety.end_recheck();
        if let Some(allowances) = &mut allowances {
            self.update_guard(stop, event, occasion, allowances, now);
        }
        self.state.guards = allowances.is_none() || self.guard.is_on();
        let mut actions = self.state.on(event, stop);
        if let Some(Edit::Repeat(_, wasted_ns)) = actions.edit {
            self.guard.at_repeat(wasted_ns);
        }
        if let Some((DisturbanceKind::CutByStop | DisturbanceKind::Failed, _)) = actions.disturbance
        {
            self.safety.history.note_cut();
            allowances
                .into_iter()
                .for_each(|it| self.guard.for_transfers(it, now));
            if let (true, Release::Continue(signal)) = (self.guard.is_on(), actions.release) {
                (self.state.guards, actions.release) = (true, Release::ToCall(signal));
            }
        }
        let is_entry = event == Event::Call && self.state.is_inside_call();
        if is_entry || !self.state.is_inside_call() {
            let registers = is_entry.then(|| stop.registers()).flatten();
            self.at_entry = registers.map(|registers| Box::new(registers.for_unwinding()));
        }
        self.safety.sp = stop.sp().or(self.safety.sp);
        actions
    }

    fn update_guard(
        &mut self,
        stop: &mut Stop,
        event: Event,
        occasion: Occasion,
        allowances: &mut Allowances,
        now: u64,
    ) {
        match occasion {
            Occasion::Birth => self.guard.at_birth(allowances, now),
            Occasion::Sample => self.guard.at_sample(now),
            Occasion::Other => {}
        }
        let history = &mut self.safety.history;
        let may_be_entry = event == Event::Call && !self.state.is_inside_call();
        if event == Event::Call && !may_be_entry {
            self.guard.at_exit(now);
        }
        if may_be_entry
            && self.guard.is_on()
            && let Some((call, true)) = stop.call()
        {
            let transfer = Transfer::of(stop.task, call);
            if transfer.is_large() {
                history.note_large(now);
            } else if let Some(write) = PipeWrite::of(&transfer) {
                self.safety.pipe_write = Some(Box::new(write));
            }
            (self.guard).at_call(history.makes_transfers(now), allowances, now);
        } else if history.makes_transfers(now) {
            self.guard.for_transfers(allowances, now);
        }
    }
}
