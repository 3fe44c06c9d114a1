//! From a waiting thread to the thread that will end its wait, and on along the chain.

use std::cell::OnceCell;
use std::ops::Range;

use super::files::Files;
use super::futexes::Futexes;
use super::{Family, Moment, queued};
use crate::model::Tick;
use crate::model::record::State;
use crate::model::recording::{Recording, Span};
use crate::model::waits::{Awaited, OtherEnd};

const LONGEST_CHAIN: usize = 16;

pub struct WaitGraph<'a> {
    pub recording: &'a Recording,
    pub family: Family<'a>,
    pub(super) files: Files<'a>,
    pub(super) futexes: Futexes,
    /// Each thread's spans, in time order.
    spans_of: OnceCell<Vec<Vec<u32>>>,
    /// Of each span, the periods that were spent waiting for a CPU.
    queued: OnceCell<Vec<u32>>,
}

/// What a thread waits through, and for whom.
#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub via: Via<'a>,
    pub peer: Peer,
    /// It was observed, and not inferred.
    pub is_certain: bool,
}

#[derive(Clone, Copy)]
pub enum Via<'a> {
    Mutex,
    File(&'a OtherEnd),
    /// A child process or a joined thread.
    Child,
    /// A futex with no owner.
    Wake,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Peer {
    Thread(u32),
    /// Nothing tells which of its threads.
    Process(u32),
    /// The holders of the file, if any: they are several, or are not targets.
    Holders,
}

/// Each waiter with its link, and then the thread that waits for no other, if it is known.
pub struct Chain<'a> {
    pub links: Vec<(&'a Span, Link<'a>)>,
    pub cause: Option<&'a Span>,
}

impl<'a> WaitGraph<'a> {
    /// Without arguments, processes go by their names.
    pub fn new(recording: &'a Recording, with_arguments: bool) -> Self {
        Self {
            recording,
            family: Family::new(recording, with_arguments),
            files: Files::new(recording),
            futexes: Futexes::new(recording),
            spans_of: OnceCell::new(),
            queued: OnceCell::new(),
        }
    }

    /// As places in the recording's spans, in time order.
    pub fn spans_of(&self, thread: u32) -> &[u32] {
        let all = self.spans_of.get_or_init(|| {
            let mut all = vec![Vec::new(); self.recording.threads.len()];
            for (place, span) in (0..).zip(&self.recording.spans) {
                all[span.thread as usize].push(place);
            }
            all
        });
        &all[thread as usize]
    }

    pub fn span(&self, place: u32) -> &'a Span {
        &self.recording.spans[place as usize]
    }

    pub(super) fn place_at(&self, thread: u32, moment: &mut Moment) -> Option<u32> {
        let places = self.spans_of(thread);
        let begun = moment.count_reached(places, |&place| self.span(place).start);
        let place = places[begun.checked_sub(1)?];
        (!moment.has_reached(self.span(place).ticks().end)).then_some(place)
    }

    pub fn span_at(&self, thread: u32, moment: &mut Moment) -> Option<&'a Span> {
        self.place_at(thread, moment).map(|place| self.span(place))
    }

    /// Whether the thread never left this span, unless by being killed.
    pub fn is_last(&self, span: &Span) -> bool {
        (self.spans_of(span.thread).last()).is_some_and(|&last| self.span(last) == span)
    }

    /// The ticks of a span that count as waiting for a CPU.
    pub fn queued_ticks(&self, place: u32) -> Range<Tick> {
        let all = self
            .queued
            .get_or_init(|| queued::periods_by_span(self.recording));
        let start = self.span(place).start;
        start..start.saturating_add(all.get(place as usize).copied().unwrap_or(0))
    }

    pub(super) fn awaited(&self, span: &Span) -> Option<&'a Awaited> {
        self.recording.activity(span).awaited.as_ref()
    }

    pub fn process_id(&self, thread: u32) -> u32 {
        self.recording.threads[thread as usize].process
    }

    pub fn peer_process(&self, peer: Peer) -> Option<u32> {
        match peer {
            Peer::Thread(thread) => Some(self.process_id(thread)),
            Peer::Process(process) => Some(process),
            Peer::Holders => None,
        }
    }

    pub fn link(&self, span: &Span, moment: &mut Moment) -> Option<Link<'a>> {
        self.link_at_depth(span, moment, 0)
    }

    /// `depth` counts the links that are being judged by asking for this one.
    pub(super) fn link_at_depth(
        &self,
        span: &Span,
        moment: &mut Moment,
        depth: u32,
    ) -> Option<Link<'a>> {
        let activity = self.recording.activity(span);
        if activity.lock.is_some() {
            return self.futex_link(span, moment);
        }
        let awaited = activity.awaited.as_ref()?;
        (self.file_link(span, awaited, moment, depth))
            .or_else(|| self.child_link(span, awaited, moment))
    }

    pub fn chain(&self, waiter: &'a Span, moment: &mut Moment) -> Chain<'a> {
        let (mut links, mut cause) = (Vec::<(&Span, Link)>::new(), Some(waiter));
        while let Some(span) = cause
            && let Some(link) = self.link(span, moment)
        {
            links.push((span, link));
            // In a deadlock the chain comes back to a thread that it has shown already.
            let is_new = |thread| links.iter().all(|(span, _)| span.thread != thread);
            cause = match link.peer {
                Peer::Thread(thread) if is_new(thread) && links.len() < LONGEST_CHAIN => {
                    self.span_at(thread, moment)
                }
                _ => None,
            };
        }
        Chain { links, cause }
    }

    /// Whether it waits on a set, with a timeout, and neither for a request nor for a known peer.
    pub fn polls_for_nobody(&self, span: &Span) -> bool {
        let polls = |it: &Awaited| it.is_set && it.has_timeout && !self.files.is_serving(it);
        self.awaited(span).is_some_and(polls)
            && self.link(span, &mut Moment::at(span.start)).is_none()
    }

    /// For a span with no link: whether it waits to be given work. A sleep or a disk wait is work.
    pub fn is_idle(&self, span: &Span) -> bool {
        let activity = self.recording.activity(span);
        let waits_for_input =
            |it: &Awaited| it.is_set || it.is_serving || !it.files.is_empty() || it.children != 0;
        activity.state() == State::Blocked
            && self.runtime_lock(span).is_none()
            && (activity.lock.is_some() || activity.awaited.as_ref().is_some_and(waits_for_input))
    }
}
