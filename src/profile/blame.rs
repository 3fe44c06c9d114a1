//! Continues a waiting stack with what the threads that it waits for were doing at the time.

use rustc_hash::FxHashMap;

use super::resolve::Resolver;
use super::{FrameKind, StackId, Stacks};
use crate::model::recording::Span;
use crate::waits::{Moment, Naming, WaitGraph};

#[derive(Default)]
pub struct Blamer {
    joined: FxHashMap<(StackId, StackId), StackId>,
}

impl Blamer {
    /// `None` if the span has no link at this moment.
    pub fn stack<'a>(
        &mut self,
        graph: &WaitGraph<'a>,
        (resolver, stacks): (&mut Resolver, &mut Stacks),
        span: &'a Span,
        moment: &mut Moment,
    ) -> Option<StackId> {
        let chain = graph.chain(span, moment);
        chain.links.first()?;
        let mut stack = Stacks::EMPTY;
        for (waiter, link) in chain.links {
            let calls = resolver.calls(stacks, waiter);
            stack = self.join(stacks, stack, calls);
            let words = graph.link_in_words(waiter, link, Naming::Command, moment);
            stack = stacks.push_marker(stack, &format!("[{words}]"), FrameKind::Wait);
        }
        let cause = chain
            .cause
            .map_or(Stacks::EMPTY, |it| resolver.stack(stacks, it));
        Some(self.join(stacks, stack, cause))
    }

    fn join(&mut self, stacks: &mut Stacks, outer: StackId, inner: StackId) -> StackId {
        let known = self.joined.entry((outer, inner));
        *known.or_insert_with(|| stacks.join(outer, inner))
    }
}
