//! The numbers that `top` shows.

use std::cmp::Reverse;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::model::Pid;
use crate::model::recording::{Recording, Span};
use crate::model::words::percent;
use crate::profile::{FunctionTime, Input, Mode, Profile, View, functions};
use crate::runtime::{Frames, own_function};
use crate::waits::{Moment, WaitGraph};

/// Shares are of this much of the latest time.
pub const WINDOW: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Board {
    pub samples: u64,
    pub functions: Vec<FunctionTime>,
    /// The busiest first.
    pub threads: Vec<ThreadRow>,
    pub warning: Option<String>,
}

pub struct ThreadRow {
    pub tid: Pid,
    pub name: String,
    pub state: &'static str,
    pub running_percent: f64,
    pub wait: String,
}

impl Board {
    pub fn new(recording: &mut Recording, mode: Mode, frames: Frames) -> Self {
        let period_ns = recording.header.period_ns;
        let first = recording
            .ticks
            .saturating_sub((WINDOW.as_nanos() as u64 / period_ns) as u32);
        let threads = thread_rows(recording, first);
        let view = View {
            mode,
            frames: Some(frames),
            from: Some(Duration::from_nanos(u64::from(first) * period_ns)),
            ..View::default()
        };
        let placeholder = Recording::new(recording.header.clone());
        let inputs = [Input::Recording(std::mem::replace(recording, placeholder))];
        let profile = Profile::build(&inputs, &view);
        let (samples, functions) = (profile.total(), functions(&profile));
        drop(profile);
        if let [Input::Recording(lent)] = inputs {
            *recording = lent;
        }
        Self {
            samples,
            functions,
            threads,
            warning: (recording.costs.disturbance_warnings().pop())
                .or(recording.warnings.last().cloned()),
        }
    }
}

fn thread_rows(recording: &Recording, first: u32) -> Vec<ThreadRow> {
    // Each living thread's latest span, its running periods and all its periods.
    let mut tallies: FxHashMap<u32, (&Span, u64, u64)> = FxHashMap::default();
    for span in &recording.spans {
        let periods = (span.start + span.periods).saturating_sub(span.start.max(first));
        if periods > 0 && recording.threads[span.thread as usize].end.is_none() {
            let is_running = recording.activity(span).state().is_running();
            let (latest, running, all) = tallies.entry(span.thread).or_insert((span, 0, 0));
            *latest = span;
            *running += u64::from(if is_running { periods } else { 0 });
            *all += u64::from(periods);
        }
    }
    let mut tallies: Vec<_> = tallies.into_values().collect();
    tallies.sort_by_key(|&(span, running, _)| (Reverse(running), span.thread));
    let graph = WaitGraph::new(recording, true);
    let row = |(span, running, all): (&Span, u64, u64)| {
        let thread = &recording.threads[span.thread as usize];
        let state = recording.activities[span.activity as usize].state().name();
        ThreadRow {
            tid: thread.tid,
            name: thread.name.clone(),
            state,
            running_percent: percent(running, all),
            wait: Some(wait(&graph, span))
                .filter(|it| it != state)
                .unwrap_or_default(),
        }
    };
    tallies.into_iter().map(row).collect()
}

/// Such as `read pipe written by gzip, in deflate`. Who ends a wait is known only afterwards, so
/// this tells of a little earlier if it must.
fn wait<'a>(graph: &WaitGraph<'a>, span: &'a Span) -> String {
    const LOOK_BACK: usize = 100;
    let with_peer = span
        .ticks()
        .rev()
        .take(LOOK_BACK)
        .step_by(LOOK_BACK / 10)
        .find_map(|tick| {
            let moment = &mut Moment::at(tick);
            let chain = graph.chain(span, moment);
            let words = graph.describe_link(span, chain.links.first()?.1, moment);
            let function = chain
                .cause
                .and_then(|it| own_function(graph.recording, it.node));
            Some(function.map_or(words.clone(), |function| format!("{words}, in {function}")))
        });
    with_peer.unwrap_or_else(|| graph.describe(span))
}
