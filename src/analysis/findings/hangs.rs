//! A deadlock, or a job in which nothing happens at all.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::{Evidence, Finding, Kind, in_function};
use crate::model::Tick;
use crate::model::record::{Counter, CounterKind};
use crate::model::recording::Span;
use crate::waits::{DeadlockLink, Moment, Naming, Peer, Via};

/// Of a longer chain or cycle, the rest is left out of the sentence.
const MOST_LINKS: usize = 3;

impl Evidence<'_, '_> {
    /// Looks shortly before the end, since a job that hangs is often ended by a signal.
    pub(super) fn hang(&self) -> Option<Finding> {
        let graph = self.graph;
        let tick = self
            .window
            .end
            .checked_sub(1 + (self.window.len() / 10).min(20) as u32)?;
        let (threads, mut moment) = (1..graph.recording.threads.len() as u32, Moment::at(tick));
        let spans =
            Vec::from_iter(threads.filter_map(|it| graph.span_at(it, &mut Moment::at(tick))));
        let cycles = graph.deadlocks(&spans, &mut Moment::at(tick));
        if let Some(finding) = cycles.iter().find_map(|cycle| self.deadlock(cycle, tick)) {
            return Some(finding);
        }
        let is_still = |span: &&Span| {
            let (activity, has_run) = (
                graph.recording.activity(span),
                graph.recording.threads[span.thread as usize].ran,
            );
            moment.is_within(span.ticks());
            let is_untimed = activity.awaited.as_ref().is_some_and(|it| !it.has_timeout);
            !activity.state().is_running() && (is_untimed && graph.is_last(span) || !has_run)
        };
        spans.iter().all(is_still).then_some(())?;
        let periods = self.clip(moment.holds.clone()).len() as u64;
        (!self.uses_cpu(&moment.holds)).then_some(())?;
        // Of several chains, the longest says the most.
        let main_spans = spans.iter().take(1000).rev();
        let chains = main_spans.map(|span| graph.chain(span, &mut Moment::at(tick)));
        let chain = chains.max_by_key(|chain| chain.links.len())?;
        let mut clauses = Vec::new();
        for (span, link) in &chain.links {
            let what = match link.via {
                Via::Child if chain.links.len() > 1 || chain.cause.is_some() => continue,
                Via::Wake => format!(
                    "a wake by {}",
                    graph.peer_name(span, *link, Naming::Command, &mut moment)
                ),
                _ => format!(
                    "the {}",
                    graph.link_in_words(span, *link, Naming::Command, &mut moment)
                ),
            };
            let advice = if link.peer == Peer::Holders {
                self.advice(*link)
            } else {
                String::new()
            };
            clauses.push(format!("{} for {what}{advice}", self.waits(span, tick)));
        }
        clauses.drain(..clauses.len().saturating_sub(MOST_LINKS));
        clauses.extend(
            chain
                .cause
                .map(|it| format!("{}, on {}", self.waits(it, tick), graph.describe(it))),
        );
        let last = chain.cause.or(chain.links.last().map(|link| link.0))?;
        let text = format!(
            "nothing ran for {}: {}",
            self.share(periods),
            clauses.join("; ")
        );
        (periods * 2 >= self.elapsed()).then_some(())?;
        self.finding(Kind::Hang, periods, self.function(last).as_deref(), text)
    }

    /// A thread that wakes only briefly, and then waits as before, has one long sample.
    fn uses_cpu(&self, ticks: &Range<Tick>) -> bool {
        let (recording, mut seen) = (self.graph.recording, FxHashSet::default());
        let tick_of = |it: &Counter| (it.time_ns / recording.header.period_ns) as Tick;
        let readings = recording
            .counters
            .iter()
            .filter(|it| it.kind() == CounterKind::CpuNs);
        // The first may tell of what came before.
        (readings.filter(|it| ticks.contains(&tick_of(it)))).any(|it| !seen.insert(it.process))
    }

    fn waits(&self, span: &Span, tick: Tick) -> String {
        let function = in_function(self.function(span).as_deref());
        format!("{} waits{function}", self.who(span.thread, tick))
    }

    fn deadlock(&self, cycle: &[DeadlockLink], tick: Tick) -> Option<Finding> {
        let mut moment = Moment::at(tick);
        let spans = cycle
            .iter()
            .map(|link| self.graph.span_at(link.thread, &mut moment));
        let spans = spans.collect::<Option<Vec<_>>>()?;
        let periods = self.clip(moment.holds).len() as u64;
        let clauses = cycle.iter().zip(&spans).zip(cycle.iter().cycle().skip(1));
        let clauses = clauses.take(MOST_LINKS).map(|((link, span), owner)| {
            let (waits, owner) = (self.waits(span, tick), self.who(owner.thread, tick));
            format!("{waits} for {}, {} {owner}", link.lock, link.relation)
        });
        let text = format!(
            "deadlock for {}: {}",
            self.share(periods),
            Vec::from_iter(clauses).join("; ")
        );
        self.finding(
            Kind::Deadlock,
            periods,
            self.function(spans[0]).as_deref(),
            text,
        )
    }
}
