//! What to do at each stop. Pure: it asks the kernel nothing and changes nothing there.
//!
//! A stop, or a signal that an untraced thread would never have seen, makes some calls fail with
//! EINTR. Such a call is made again and followed to its end, so that it can be ended by hand when
//! its first timeout is due.

use super::event::Event;
use crate::arch::{self, Call};
use crate::engine::calls::{self, Cut, Effect, Timeout};
use crate::sys::ptrace::Release;

const INTERRUPTED: i64 = -libc::EINTR as i64;
/// For so many calls after a real EINTR, the same result at the same place may be that one.
const GENUINE_FOR_CALLS: u8 = 32;

/// What can be found out about a stopped thread. Each answer costs time, so it is asked for only
/// when it matters.
pub trait Facts {
    fn now(&mut self) -> u64;
    /// At a system call stop: the call, and whether this may be its entry.
    fn call(&mut self) -> Option<(Call, bool)>;
    /// At any other stop: the call that is about to return EINTR.
    fn interrupted_call(&mut self) -> Option<Call>;
    fn has_handler(&mut self, signal: i32) -> bool;
    fn limit(&mut self, call: &Call) -> Limit;
    /// A seccomp filter may punish the call number that skipping uses.
    fn may_skip_calls(&mut self) -> bool;
}

/// How long a call waits at most.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Forever,
    /// After so many nanoseconds it returns the result.
    After(u64, i64),
    Unknown,
}

/// One thread's state.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// Stop at every system call.
    pub guards: bool,
    /// An interrupt is on its way.
    pub is_interrupted: bool,
    /// Stopped for job control.
    pub is_parked: bool,
    /// Between an entry stop and its exit stop.
    inside: Option<Call>,
    restart: Option<Restart>,
    /// Where the kernel forgets calls: the last EINTR that was not ours to undo.
    genuine: Option<(Call, u8)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Restart {
    call: Call,
    began: u64,
    limit: Limit,
}

/// What to do, in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Actions {
    pub edit: Option<Edit>,
    pub interrupt: bool,
    pub release: Release,
}

/// A change to the thread's registers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit {
    Restart(Call),
    Finish(Call, i64),
    /// Back out of an entry, and make the call again.
    Skip(Call),
    /// Leave an EINTR of our making in place: there is no safe way to undo it.
    Concede(Call),
}

impl State {
    pub fn new(guards: bool) -> Self {
        Self {
            guards,
            ..Self::default()
        }
    }

    pub fn is_inside_call(&self) -> bool {
        self.inside.is_some()
    }

    /// When the call that the thread is in must be interrupted.
    pub fn deadline(&self) -> Option<u64> {
        self.restart.filter(|_| self.inside.is_some())?.deadline()
    }

    pub fn on(&mut self, event: Event, facts: &mut impl Facts) -> Actions {
        let was_interrupted = std::mem::take(&mut self.is_interrupted);
        self.is_parked = matches!(event, Event::GroupStop(_));
        let edit = match event {
            Event::Call => self.at_call(was_interrupted, facts),
            Event::Spawn => None,
            Event::Exec => {
                (self.restart, self.genuine) = (None, None);
                None
            }
            Event::Trap | Event::Signal(_) | Event::GroupStop(_) => self.on_way_out(event, facts),
        };
        let signal = match event {
            Event::Signal(signal) => signal,
            _ => 0,
        };
        let is_followed = self.guards || self.restart.is_some() || self.genuine.is_some();
        if !is_followed {
            self.inside = None;
        }
        Actions {
            edit,
            interrupt: self.is_interrupted,
            release: match is_followed {
                _ if self.is_parked => Release::Listen,
                true => Release::ToCall(signal),
                false => Release::Continue(signal),
            },
        }
    }

    /// The thread is about to return to user space.
    fn on_way_out(&mut self, event: Event, facts: &mut impl Facts) -> Option<Edit> {
        self.inside = None;
        let is_new = |call: &Call| self.genuine.is_none_or(|(known, _)| !known.is_same(call));
        let failed = (facts.interrupted_call()).filter(|call| can_restart(call) && is_new(call));
        // A call that is set to restart still counts as interrupted.
        let call = failed.or(self.restart.map(|restart| restart.call))?;
        let is_genuine = match event {
            Event::Signal(signal) => facts.has_handler(signal),
            _ => self.is_parked,
        };
        if is_genuine {
            return Some(self.let_through(Edit::Finish(call, INTERRUPTED), call));
        }
        failed?;
        let (earlier, now) = (self.restart.filter(|r| r.call.is_same(&call)), facts.now());
        let restart = earlier.unwrap_or_else(|| Restart {
            call,
            began: now,
            limit: facts.limit(&call),
        });
        self.restart = None;
        Some(match restart.limit {
            Limit::After(_, result) if restart.deadline() <= Some(now) => {
                Edit::Finish(call, result)
            }
            // Restarting every time could keep its timeout from ever firing.
            Limit::Unknown if earlier.is_some() => self.let_through(Edit::Concede(call), call),
            _ => {
                self.restart = Some(restart);
                Edit::Restart(call)
            }
        })
    }

    fn let_through(&mut self, edit: Edit, call: Call) -> Edit {
        self.restart = None;
        self.genuine = (!arch::REMEMBERS_CALL).then_some((call, GENUINE_FOR_CALLS));
        edit
    }

    fn at_call(&mut self, was_interrupted: bool, facts: &mut impl Facts) -> Option<Edit> {
        let (seen, may_be_entry) = facts.call()?;
        match self.inside.take() {
            Some(entered) => self.at_exit(entered, seen.result),
            None if may_be_entry => self.at_entry(seen, was_interrupted, facts),
            None => None,
        }
    }

    fn at_entry(
        &mut self,
        call: Call,
        was_interrupted: bool,
        facts: &mut impl Facts,
    ) -> Option<Edit> {
        self.restart = self.restart.filter(|restart| restart.call.is_same(&call));
        self.genuine = self.genuine.and_then(|(known, left)| {
            (left > 0 && !known.is_same(&call)).then(|| (known, left - 1))
        });
        // This stop has used the interrupt up, but the call would still sense it.
        let traits = calls::traits(call.number);
        if was_interrupted && traits.cut != Cut::Whole && facts.may_skip_calls() {
            self.inside = Some(Call { number: -1, ..call });
            return Some(Edit::Skip(call));
        }
        self.inside = Some(call);
        if was_interrupted && self.restart.is_none() && !self.guards && can_restart(&call) {
            self.is_interrupted = true;
        }
        None
    }

    fn at_exit(&mut self, call: Call, result: i64) -> Option<Edit> {
        if call.number < 0 {
            return None;
        }
        // Only on the way to a signal can a call be restarted, and the signal mask be restored.
        if result == INTERRUPTED && can_restart(&call) {
            self.is_interrupted = true;
            return None;
        }
        let was_restarted = self.restart.take().is_some();
        let effect = calls::traits(call.number).effect;
        let is_connect = matches!(effect, Effect::Fails(Timeout::Connecting, _));
        (was_restarted && is_connect && result == -i64::from(libc::EALREADY))
            .then_some(Edit::Finish(call, -i64::from(libc::EINPROGRESS)))
    }
}

impl Restart {
    fn deadline(&self) -> Option<u64> {
        match self.limit {
            Limit::After(ns, _) => Some(self.began.saturating_add(ns)),
            _ => None,
        }
    }
}

fn can_restart(call: &Call) -> bool {
    matches!(calls::traits(call.number).effect, Effect::Fails(..))
}
