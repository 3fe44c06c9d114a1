//! What to do at each stop. Pure: it asks the kernel nothing and changes nothing there.
//!
//! A stop, or a signal that an untraced thread would never have seen, makes some calls fail with
//! EINTR. Such a call is made again and followed to its end, so that it can be ended by hand when
//! its first timeout is due. What can't be undone is passed on as a disturbance.

use super::event::Event;
use super::transfers::Shortfall;
use crate::arch::{self, Call};
use crate::engine::calls::{self, Cut, Effect, Timeout};
use crate::model::record::DisturbanceKind;
use crate::sys::ptrace::Release;

/// For so many calls after a real EINTR, the same result at the same place may be that one.
const GENUINE_FOR_CALLS: u8 = 32;
/// A read that takes longer than the time between two ignored signals would never end.
const MOST_REPEATS: u8 = 16;

/// What can be found out about a stopped thread. Each answer costs time, so it is asked for only
/// when it matters.
pub trait Facts {
    fn now(&mut self) -> u64;
    /// At a system call stop: the call, and whether this may be its entry.
    fn call(&mut self) -> Option<(Call, bool)>;
    /// At any other stop: the call that is about to fail as an interrupted one does.
    fn interrupted_call(&mut self) -> Option<Call>;
    /// The transfer that is about to return less than it would have without an interruption.
    fn short_transfer(&mut self) -> Option<(Call, Shortfall)>;
    /// Where the kernel forgets calls: the one that it has set to be made again.
    fn restarting_call(&mut self) -> Option<Call>;
    fn has_handler(&mut self, signal: i32) -> bool;
    /// Whether an untraced thread would not have been woken by the signal.
    fn is_ignored(&mut self, signal: i32) -> bool;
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
    inside: Option<(Call, Entered)>,
    restart: Option<Restart>,
    /// Where the kernel forgets calls: the last EINTR that was not ours to undo.
    genuine: Option<(Call, u8)>,
    /// A read is being made again, and has yet to return.
    is_repeating: bool,
    repeats: u8,
    /// A result that a later stop may show again, and that is then no news.
    judged: Option<Call>,
    /// Its latest call was seen to return before any interrupt was sent.
    has_returned_alone: bool,
}

/// How a call was let into the kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Entered {
    Plainly,
    /// It senses an interrupt that its entry stop has used up.
    Exposed,
    Skipped,
    Spoiled,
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
    /// The call that has been disturbed for good.
    pub disturbance: Option<(DisturbanceKind, Call)>,
}

/// A change to the thread's registers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit {
    Restart(Call),
    Finish(Call, i64),
    /// Back out of an entry, and make the call again.
    Skip(Call),
    /// At an entry: set this argument so that the call fails at once.
    Spoil(Call, usize),
    /// After a call that has had no effect, but wasted so many nanoseconds: make it again.
    Repeat(Call, u64),
    /// Leave an EINTR of our making in place: there is no safe way to undo it.
    Concede(Call),
}

impl State {
    pub fn is_inside_call(&self) -> bool {
        self.inside.is_some()
    }

    /// The call that the thread is known to be in.
    pub fn call(&self) -> Option<Call> {
        self.inside.map(|(call, _)| call)
    }

    /// Whether it will stop at the end of the call that it is in or about to make again.
    pub fn is_followed(&self) -> bool {
        let needs_exit = self.inside.is_some_and(|(call, how)| match how {
            // Leaving a stop, it senses a signal that is pending for the process, even if another
            // thread then takes that.
            Entered::Plainly => matches!(calls::traits(call.number).effect, Effect::Fails(..)),
            Entered::Exposed | Entered::Spoiled => true,
            Entered::Skipped => false,
        });
        let is_restarting = self.restart.is_some() || self.is_repeating;
        self.guards || is_restarting || needs_exit || self.genuine.is_some()
    }

    /// When the call that the thread is in must be interrupted.
    pub fn deadline(&self) -> Option<u64> {
        self.restart.filter(|_| self.inside.is_some())?.deadline()
    }

    pub fn on(&mut self, event: Event, facts: &mut impl Facts) -> Actions {
        let was_interrupted = std::mem::take(&mut self.is_interrupted);
        self.is_parked = matches!(event, Event::GroupStop(_));
        let (edit, disturbance) = match event {
            Event::Call => (self.at_call(was_interrupted, facts), None),
            Event::Clone | Event::Fork => (None, None),
            Event::Exec => {
                (self.restart, self.genuine) = (None, None);
                (None, None)
            }
            Event::Trap | Event::Signal(_) | Event::GroupStop(_) => {
                match self.undo_failure(event, facts) {
                    Some(Edit::Concede(call)) => (
                        Some(Edit::Concede(call)),
                        Some((DisturbanceKind::FailedAgain, call)),
                    ),
                    None => self.judge_result(event, was_interrupted, facts),
                    edit => (edit, None),
                }
            }
        };
        let signal = match event {
            Event::Signal(signal) => signal,
            _ => 0,
        };
        let is_followed = self.is_followed();
        if !is_followed {
            (self.inside, self.has_returned_alone) = (None, false);
        }
        Actions {
            edit,
            interrupt: self.is_interrupted,
            release: match is_followed {
                _ if self.is_parked => Release::Listen,
                true => Release::ToCall(signal),
                false => Release::Continue(signal),
            },
            disturbance,
        }
    }

    /// The thread is about to return to user space.
    fn undo_failure(&mut self, event: Event, facts: &mut impl Facts) -> Option<Edit> {
        self.inside = None;
        let is_new = |call: &Call| self.genuine.is_none_or(|(known, _)| !known.is_same(call));
        let failed = (facts.interrupted_call()).filter(|call| can_restart(call) && is_new(call));
        // A call that is set to restart still counts as interrupted.
        let Some(call) = failed.or(self.restart.map(|restart| restart.call)) else {
            // The kernel turns this into an EINTR once it sees that there is a handler.
            if let Event::Signal(signal) = event
                && let Some(call) = facts.restarting_call().filter(can_restart)
                && facts.has_handler(signal)
            {
                self.genuine = Some((call, GENUINE_FOR_CALLS));
            }
            return None;
        };
        let is_genuine = match event {
            Event::Signal(signal) => facts.has_handler(signal),
            _ => self.is_parked,
        };
        if is_genuine {
            return Some(self.let_through(Edit::Finish(call, call.result), call));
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

    /// Looks for a short transfer, or a failure that can't be undone, that is due to tracing.
    fn judge_result(
        &mut self,
        event: Event,
        was_interrupted: bool,
        facts: &mut impl Facts,
    ) -> (Option<Edit>, Option<(DisturbanceKind, Call)>) {
        // The signal that did it, if any, has yet to be reported.
        if event == Event::Trap && self.has_returned_alone {
            return (None, None);
        }
        let failed = (facts.interrupted_call()).filter(|call| !can_restart(call));
        let failed = failed.map(|call| (call, None));
        let short = || (facts.short_transfer()).map(|(call, how)| (call, Some(how)));
        let found = failed.or_else(short);
        let before = std::mem::replace(&mut self.judged, found.map(|found| found.0));
        let Some((call, shortfall)) = found.filter(|found| Some(found.0) != before) else {
            return (None, None);
        };
        let cut = match event {
            Event::Trap if was_interrupted => DisturbanceKind::CutByStop,
            // A write that is refused partway raises these itself.
            Event::Signal(libc::SIGPIPE | libc::SIGXFSZ) => return (None, None),
            Event::Signal(signal) if facts.is_ignored(signal) => {
                DisturbanceKind::CutByIgnoredSignal
            }
            _ => return (None, None),
        };
        self.repeats *= u8::from(event != Event::Trap);
        match shortfall {
            Some(Shortfall::Repeatable(wasted_ns)) if self.repeats < MOST_REPEATS => {
                (self.is_repeating, self.judged) = (true, None);
                self.repeats += 1;
                (Some(Edit::Repeat(call, wasted_ns)), None)
            }
            Some(_) => (None, Some((cut, call))),
            None => (None, Some((DisturbanceKind::Failed, call))),
        }
    }

    fn at_call(&mut self, was_interrupted: bool, facts: &mut impl Facts) -> Option<Edit> {
        self.has_returned_alone = false;
        let (seen, may_be_entry) = facts.call()?;
        match self.inside.take() {
            Some((entered, how)) => {
                let edit = self.at_exit(entered, how, seen.result);
                self.has_returned_alone =
                    how == Entered::Plainly && !was_interrupted && !self.is_interrupted;
                edit
            }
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
        self.judged = None;
        self.repeats *= u8::from(self.is_repeating);
        self.restart = self.restart.filter(|restart| restart.call.is_same(&call));
        self.genuine = self.genuine.and_then(|(known, left)| {
            (left > 0 && !known.is_same(&call)).then(|| (known, left - 1))
        });
        // This stop has used the interrupt up, but the call would still sense it.
        let traits = calls::traits(call.number);
        let is_immune = (traits.effect, traits.cut) == (Effect::Resumes, Cut::Whole);
        let (how, edit) = match traits.spoilable_argument() {
            _ if is_immune || !was_interrupted => (Entered::Plainly, None),
            _ if facts.may_skip_calls() => (Entered::Skipped, Some(Edit::Skip(call))),
            Some(argument) => (Entered::Spoiled, Some(Edit::Spoil(call, argument))),
            None => (Entered::Exposed, None),
        };
        self.inside = Some((call, how));
        edit
    }

    fn at_exit(&mut self, call: Call, how: Entered, result: i64) -> Option<Edit> {
        match how {
            Entered::Skipped => return None,
            Entered::Spoiled => return Some(Edit::Repeat(call, 0)),
            Entered::Plainly | Entered::Exposed => self.is_repeating = false,
        }
        // Only on the way to a signal can a call be restarted, and the signal mask be restored.
        // Some calls may fail in this way for reasons of their own, for ever.
        let effect = calls::traits(call.number).effect;
        let is_due_to_signal = how == Entered::Exposed
            || self.restart.is_some()
            || matches!(effect, Effect::Fails(..));
        if result == -i64::from(effect.errno().unwrap_or(libc::EINTR)) && is_due_to_signal {
            self.is_interrupted = true;
            return None;
        }
        let was_restarted = self.restart.take().is_some();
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
    calls::traits(call.number).effect.errno().is_some()
}
