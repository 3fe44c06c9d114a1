//! Charges a lock wait to what the lock's holder was doing at the time.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::resolve::Resolver;
use super::wait::{lock_of, owner_of, thread_name};
use super::{FrameKind, StackId, Stacks};
use crate::model::Tick;
use crate::model::recording::{Recording, Span};

const LONGEST_CHAIN: usize = 16;
/// Every waiter repeats its holder's spans, so the work is a product that needs a limit.
const MOST_PIECES: usize = 20_000_000;

pub struct Blamer<'a> {
    recording: &'a Recording,
    /// Each thread's spans, in time order.
    spans_of: Vec<Vec<&'a Span>>,
    joined: FxHashMap<(StackId, StackId), StackId>,
    pieces_made: usize,
}

impl<'a> Blamer<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let mut spans_of = vec![Vec::new(); recording.threads.len()];
        for span in &recording.spans {
            spans_of[span.thread as usize].push(span);
        }
        Self {
            recording,
            spans_of,
            joined: FxHashMap::default(),
            pieces_made: 0,
        }
    }

    pub fn is_exhausted(&self) -> bool {
        self.pieces_made >= MOST_PIECES
    }

    /// Cuts `ticks` of a wait wherever a holder's stack changes. `None` if no holder is known.
    pub fn split(
        &mut self,
        resolver: &mut Resolver,
        stacks: &mut Stacks,
        span: &Span,
        ticks: Range<Tick>,
    ) -> Option<Vec<(Range<Tick>, StackId)>> {
        owner_of(self.recording, span).filter(|_| !self.is_exhausted())?;
        let mut pieces = Vec::new();
        let mut start = ticks.start;
        while start < ticks.end {
            let mut piece = start..ticks.end;
            let stack = self.follow(resolver, stacks, span, &mut piece);
            start = piece.end;
            pieces.push((piece, stack));
        }
        self.pieces_made += pieces.len();
        Some(pieces)
    }

    /// The chain of holders at the start of `piece`, which shrinks to the time that it lasts.
    fn follow(
        &mut self,
        resolver: &mut Resolver,
        stacks: &mut Stacks,
        waiter: &Span,
        piece: &mut Range<Tick>,
    ) -> StackId {
        let mut chain = Vec::new();
        let mut stack = Stacks::EMPTY;
        let mut span = *waiter;
        loop {
            chain.push(span.thread);
            let lock = lock_of(self.recording, &span);
            let Some((name, owner)) = lock.and_then(|lock| Some((lock.name, lock.owner?))) else {
                let own = resolver.stack(stacks, &span);
                return self.join(stacks, stack, own);
            };
            let calls = resolver.calls(stacks, &span);
            stack = self.join(stacks, stack, calls);
            let holder = thread_name(self.recording, owner);
            stack = stacks.push_marker(
                stack,
                &format!("[lock {name} held by {holder}]"),
                FrameKind::Wait,
            );
            // In a deadlock the chain comes back to a thread that it has shown already.
            if chain.contains(&owner) || chain.len() == LONGEST_CHAIN {
                return stack;
            }
            match self.span_during(owner, piece) {
                Some(next) => span = *next,
                None => return stack,
            }
        }
    }

    /// The thread's span at the start of `piece`, which shrinks to that span or to the gap.
    fn span_during(&self, thread: u32, piece: &mut Range<Tick>) -> Option<&'a Span> {
        let end_of = |span: &Span| span.start.saturating_add(span.periods);
        let spans = &self.spans_of[thread as usize];
        let next = spans.partition_point(|span| end_of(span) <= piece.start);
        let span = *spans.get(next)?;
        let covers = span.start <= piece.start;
        let change = if covers { end_of(span) } else { span.start };
        piece.end = change.clamp(piece.start + 1, piece.end);
        covers.then_some(span)
    }

    fn join(&mut self, stacks: &mut Stacks, outer: StackId, inner: StackId) -> StackId {
        let known = self.joined.entry((outer, inner));
        *known.or_insert_with(|| stacks.join(outer, inner))
    }
}
