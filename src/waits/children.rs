//! A wait for a child leads to the child whose end ended it.

use super::{Link, Moment, Peer, Via, WaitGraph};
use crate::model::Tick;
use crate::model::recording::Span;
use crate::model::waits::{Awaited, CHILD_NOTICE, ChildWait};

/// Of the children that end later, so many are looked at.
const MOST_CHILDREN: usize = 256;
/// A parent that its child's end has woken looks blocked until it gets a CPU, for up to so many ticks.
const LONGEST_WAKING: Tick = 5;
/// The same in a crowded or throttled container. It is believed only of a parent with no child left.
const LONGEST_SLOW_WAKING: Tick = 50;

impl<'a> WaitGraph<'a> {
    pub(super) fn child_link(
        &self,
        span: &Span,
        awaited: &Awaited,
        moment: &mut Moment,
    ) -> Option<Link<'a>> {
        let (kind, end) = (awaited.children(), span.ticks().end);
        // A server that is woken by the end of a child was not waiting for that.
        (!self.files.is_serving(awaited) && !self.is_woken_by_child(span, moment)).then_some(())?;
        // Nor was a client, which may end its child as soon as it has its answer.
        let is_only_sockets =
            !awaited.has_other_sources && awaited.files.iter().all(|it| it.is_socket());
        (kind != ChildWait::Polls || awaited.files.is_empty() || !is_only_sockets).then_some(())?;
        let living = self.awaited_children(span, awaited, moment);
        let end_of = |&life: &u32| self.family.life_ticks(life).end;
        let earliest = match kind {
            ChildWait::Reaps => 0,
            _ => end.saturating_sub(CHILD_NOTICE),
        };
        let first_end = (living.iter().map(end_of)).find(|it| (earliest..=end).contains(it));
        let (life, is_certain) = match (first_end, kind, &living[..]) {
            (Some(first), ..) => {
                let life = living.iter().rfind(|life| end_of(life) == first)?;
                (life, kind != ChildWait::Polls)
            }
            (None, ChildWait::Reaps, [only]) => (only, true),
            (None, ChildWait::Reaps, [first, ..]) if end_of(first) < Tick::MAX => (first, false),
            // A shell starts the last command of a pipeline last.
            (None, ChildWait::Reaps, [.., youngest]) => (youngest, false),
            (None, ChildWait::AwaitsSignal, [only]) if self.is_last(span) => (only, false),
            (None, _, [.., last]) if is_slow_signal(awaited, end_of(last), end) => (last, false),
            _ => return None,
        };
        Some(Link {
            via: Via::Child,
            peer: self.leader(self.family.program(*life, moment)?, moment),
            is_certain,
        })
    }

    /// Whether the child whose end ends this wait has ended already.
    pub(super) fn is_woken_by_child(&self, span: &Span, moment: &mut Moment) -> bool {
        let Some(awaited) = self
            .awaited(span)
            .filter(|it| it.children() != ChildWait::Nothing)
        else {
            return false;
        };
        let (children, end) = (
            &self.family.life(self.process_id(span.thread)).children,
            span.ticks().end,
        );
        let end_of = |&life: &u32| self.family.life_ticks(life).end;
        let ended = &children[..children.partition_point(|life| end_of(life) <= end)];
        let last = ended.last().map(end_of).filter(|&tick| tick > span.start);
        // With no child left to reap, the call is over however long its thread takes to show that.
        let has_none_left = |tick: Tick, moment: &mut Moment| {
            (awaited.children() == ChildWait::Reaps || is_slow_signal(awaited, tick, end))
                && self.awaited_children(span, awaited, moment).is_empty()
        };
        last.is_some_and(|tick| {
            moment.has_reached(tick)
                && (end - tick <= LONGEST_WAKING || has_none_left(tick, moment))
        })
    }

    /// The lives whose end could end the wait, in the order of their ends.
    pub(super) fn awaited_children(
        &self,
        span: &Span,
        awaited: &Awaited,
        moment: &mut Moment,
    ) -> Vec<u32> {
        if awaited.children() == ChildWait::Nothing {
            return Vec::new();
        }
        let (family, process) = (&self.family, self.process_id(span.thread));
        let ticks = |&life: &u32| family.life_ticks(life);
        let is_own =
            |life: &u32| family.is_child(family.lives[*life as usize].programs[0], process);
        // Where the waiter has another pid namespace, its number names nobody here.
        let mut named = family.lives_with_pid(awaited.child).iter().copied();
        if let Some(life) =
            named.rfind(|life| is_own(life) && moment.has_reached(ticks(life).start))
        {
            return Vec::from_iter((!moment.has_reached(ticks(&life).end)).then_some(life));
        }
        let children = &family.life(process).children;
        let ended = moment.count_reached(children, |life| ticks(life).end);
        let later = children[ended..].iter().copied().take(MOST_CHILDREN);
        later
            .filter(|life| moment.has_reached(ticks(life).start))
            .collect()
    }

    /// The thread whose end will be the process's.
    pub(super) fn leader(&self, process: u32, moment: &mut Moment) -> Peer {
        let main = self.family.main_thread(process);
        let main = main.filter(|&main| moment.is_within(self.family.thread_ticks(main)));
        let mut only = || {
            self.family
                .living_threads(process, moment)
                .filter(|it| it.len() == 1)
        };
        (main.or_else(|| only()?.pop())).map_or(Peer::Process(process), Peer::Thread)
    }
}

/// Whether a wait for nothing but a signal, as in a shell's `wait`, may have been ended by a child's.
fn is_slow_signal(awaited: &Awaited, child_end: Tick, end: Tick) -> bool {
    awaited.children() == ChildWait::AwaitsSignal
        && awaited.files.is_empty()
        && (end.checked_sub(child_end)).is_some_and(|delay| delay <= LONGEST_SLOW_WAKING)
}
