//! At most three sentences that say where the time went, and why. docs/findings.md has the rules.

mod backends;
mod event_loop;
mod functions;
mod hangs;
mod peers;
mod work;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::model::Tick;
use crate::model::recording::Span;
use crate::model::words::{duration, shortened};
use crate::profile::Profile;
use crate::runtime::{RuntimeWait, own_function, runtime_wait};
use crate::waits::{Moment, WaitGraph};

const MOST_FINDINGS: usize = 3;
/// A finding explains at least one part in so many of the elapsed time, and has so many periods.
const PARTS: u64 = 5;
const FEWEST_PERIODS: u64 = 10;

/// Its fields are keys of `--stats`.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub text: String,
    /// Of the job's elapsed time.
    pub seconds: f64,
    pub function: Option<String>,
}

/// Of two findings about one function, the kind that comes first here is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Deadlock,
    Hang,
    Stage,
    Gil,
    Lock,
    Peer,
    BlockedLoop,
    Handoff,
    TooFewCpus,
    Serial,
    Step,
    Hot,
    Sleep,
}

/// One recording, and the part of it that is looked at.
#[derive(Clone)]
struct Evidence<'g, 'a> {
    graph: &'g WaitGraph<'a>,
    window: Range<Tick>,
    /// By node.
    functions: RefCell<FxHashMap<u32, Option<Rc<str>>>>,
    runtime_waits: RefCell<FxHashMap<u32, Option<RuntimeWait>>>,
}

/// Only `--from` and `--to` narrow them: a cause may lie in what another filter hides.
pub fn findings(profile: &Profile) -> Vec<Finding> {
    let mut all = Vec::new();
    for graph in &profile.graphs {
        let evidence = Evidence::new(profile, graph);
        // Without waits, only what is hot can be told.
        if graph.recording.is_imported {
            all.extend(
                evidence
                    .work()
                    .into_iter()
                    .filter(|it| it.kind == Kind::Hot),
            );
            continue;
        }
        match evidence.hang() {
            Some(hang) if hang.kind == Kind::Hang => all.push(hang),
            deadlock => all.extend(deadlock.into_iter().chain(evidence.peers())),
        }
        all.extend(evidence.blocked_loops().into_iter().chain(evidence.work()));
    }
    all.sort_by(|a, b| (a.kind.cmp(&b.kind)).then(b.seconds.total_cmp(&a.seconds)));
    let mut kept = Vec::<Finding>::new();
    for finding in all {
        let is_same = |it: &Finding| it.function.is_some() && it.function == finding.function;
        if !kept.iter().any(is_same) {
            kept.push(finding);
        }
    }
    // Work that others wait for comes before work that is as long and merely hot.
    let weight = |it: &Finding| it.seconds * if it.kind < Kind::Step { 1.0 } else { 0.8 };
    kept.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
    kept.truncate(MOST_FINDINGS);
    kept
}

/// What the findings can't tell without more targets.
pub fn advice(profile: &Profile) -> Vec<String> {
    let graphs = profile.graphs.iter();
    Vec::from_iter(graphs.filter_map(|graph| Evidence::new(profile, graph).unseen_backends()))
}

/// The ticks that are in any of the ranges.
pub fn covered(mut ranges: Vec<Range<Tick>>) -> u64 {
    ranges.sort_unstable_by_key(|range| range.start);
    let (mut count, mut end) = (0, 0);
    for range in ranges {
        count += (range.start.max(end)..range.end).len() as u64;
        end = end.max(range.end);
    }
    count
}

impl<'g, 'a> Evidence<'g, 'a> {
    fn new(profile: &Profile, graph: &'g WaitGraph<'a>) -> Self {
        let window = profile.view.window(graph.recording);
        Self {
            graph,
            window: window.start..window.end.min(graph.recording.ticks),
            functions: RefCell::default(),
            runtime_waits: RefCell::default(),
        }
    }

    fn elapsed(&self) -> u64 {
        self.window.len() as u64
    }

    fn clip(&self, ticks: Range<Tick>) -> Range<Tick> {
        ticks.start.max(self.window.start)..ticks.end.min(self.window.end)
    }

    fn is_notable(&self, periods: u64) -> bool {
        periods >= FEWEST_PERIODS && periods * PARTS >= self.elapsed()
    }

    fn time(&self, periods: u64) -> String {
        duration(periods.saturating_mul(self.graph.recording.header.period_ns))
    }

    /// Such as `1.90 s of 2.00 s`.
    fn share(&self, periods: u64) -> String {
        format!("{} of {}", self.time(periods), self.time(self.elapsed()))
    }

    fn function(&self, span: &Span) -> Option<Rc<str>> {
        let find =
            || own_function(self.graph.recording, span.node).map(|it| shortened(&it, 100).into());
        self.functions
            .borrow_mut()
            .entry(span.node)
            .or_insert_with(find)
            .clone()
    }

    fn waits_in(&self, span: &Span, wait: RuntimeWait) -> bool {
        let find = || runtime_wait(self.graph.recording, span.node);
        let mut known = self.runtime_waits.borrow_mut();
        *known.entry(span.node).or_insert_with(find) == Some(wait)
    }

    fn who(&self, thread: u32, tick: Tick) -> String {
        let process = self.graph.process_id(thread);
        let label = self.graph.family.label(process, &mut Moment::at(tick));
        self.thread_of(thread, tick, &format!("`{label}`"))
    }

    /// A main thread goes by the words for its process, and one with a name of its own by that too.
    fn thread_of(&self, thread: u32, tick: Tick, words: &str) -> String {
        let (family, process) = (&self.graph.family, self.graph.process_id(thread));
        match self.graph.thread_name_at(thread, tick) {
            _ if family.main_thread(process) == Some(thread) => words.to_owned(),
            name if name == family.name(process) => format!("a thread of {words}"),
            name => format!("thread {name} of {words}"),
        }
    }

    fn finding(
        &self,
        kind: Kind,
        periods: u64,
        function: Option<&str>,
        text: String,
    ) -> Option<Finding> {
        let mut letters = text.chars();
        let capital = letters.next()?.to_ascii_uppercase();
        self.is_notable(periods).then(|| Finding {
            kind,
            text: format!("{capital}{}.", letters.as_str()),
            seconds: periods as f64 * self.graph.recording.header.period_ns as f64 / 1e9,
            function: function.map(str::to_owned),
        })
    }
}

fn in_function(function: Option<&str>) -> String {
    function.map_or(String::new(), |function| format!(" in {function}"))
}
