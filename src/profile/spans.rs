//! Sums the spans of one recording into a profile.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::blame::Blamer;
use super::filter::StackFilter;
use super::groups::Grouper;
use super::resolve::Resolver;
use super::{Audience, Delay, Doing, FrameKind, LoadedModule, Profile, Row, Slice, StackId};
use crate::model::Tick;
use crate::model::record::{Module, ModuleKind, StackEnd};
use crate::model::recording::{JIT, Recording, Span};
use crate::model::text::printable_bytes;
use crate::waits::{FutexUse, Moment, WaitGraph};

/// Stands for the row of a stack that the view filters out.
const HIDDEN: u32 = u32::MAX;
/// Every waiter repeats its peer's spans, so following waits is a product that needs a limit.
const MOST_PIECES: usize = 20_000_000;
const QUEUED: &str = "waiting for CPU";

/// Adds rows that count the recording's own periods. Returns how many unbroken stretches of one
/// thread's time they have, since a sample can be wrong only about where one of those ends.
pub fn add_recording<'a>(
    profile: &mut Profile<'a>,
    recording: &'a Recording,
    grouper: &Grouper,
    filter: &mut StackFilter,
) -> u64 {
    let first_module = profile.modules.len() as u32;
    profile.modules.extend(loaded_modules(recording));
    let window = profile.view.window(recording);
    let graph = WaitGraph::new(recording, profile.view.audience != Audience::Server);
    let is_for_people = profile.view.audience == Audience::People;
    let path =
        (profile.view.critical_path && !recording.is_imported).then(|| graph.critical_path());
    let mut summer = Summer {
        graph: &graph,
        grouper,
        filter,
        resolver: Resolver::new(recording, first_module, &profile.view),
        blamer: profile.view.blame.then(Blamer::default),
        background: match is_for_people && path.is_none() {
            true => graph.background_threads(),
            false => vec![false; recording.threads.len()],
        },
        is_for_people,
        pieces: 0,
        stretches: 0,
        threads: vec![ThreadState::default(); recording.threads.len()],
        rows: FxHashMap::default(),
        activities: FxHashMap::default(),
        profile,
    };
    let mut add = |place, ticks: Range<Tick>| {
        summer.add(
            place,
            ticks.start.max(window.start)..ticks.end.min(window.end),
        );
    };
    match path {
        Some(steps) => steps.into_iter().for_each(|it| add(it.place, it.ticks)),
        None => ((0..).zip(&recording.spans)).for_each(|(place, span)| add(place, span.ticks())),
    }
    let stretches = summer.stretches;
    summer.finish(window);
    profile.graphs.push(graph);
    stretches
}

fn loaded_modules<'a>(recording: &'a Recording) -> Vec<LoadedModule<'a>> {
    let names = recording.names.values().filter(|name| !name.nameless);
    let named: FxHashSet<u32> = names.map(|name| name.module).collect();
    let unmapped = |module: &'a Module| {
        // Generated code with no name is in no map.
        let path = match module.kind() == ModuleKind::Jit && !named.contains(&module.id) {
            true => JIT.to_owned(),
            false => printable_bytes(&module.path),
        };
        LoadedModule {
            module,
            name: path.rsplit('/').next().unwrap_or_default().to_owned(),
            path,
            mapping: None,
        }
    };
    let mut modules: Vec<_> = recording.modules.iter().map(unmapped).collect();
    for mapping in &recording.mappings {
        let first = &mut modules[mapping.module as usize].mapping;
        first.get_or_insert(mapping);
    }
    modules
}

struct Summer<'s, 'a> {
    profile: &'s mut Profile<'a>,
    graph: &'s WaitGraph<'a>,
    grouper: &'s Grouper<'s>,
    filter: &'s mut StackFilter,
    resolver: Resolver<'a>,
    blamer: Option<Blamer>,
    /// By thread.
    background: Vec<bool>,
    is_for_people: bool,
    /// The parts into which links have cut spans so far.
    pieces: usize,
    stretches: u64,
    threads: Vec<ThreadState>,
    /// By group, stack, activity and end.
    rows: FxHashMap<(u32, StackId, u32, StackEnd), u32>,
    /// The profile's activities, by the recording's and by all else that their words depend on.
    activities: FxHashMap<(u32, FutexUse, bool, bool), u32>,
}

#[derive(Clone, Default)]
struct ThreadState {
    /// Its latest name, a time, and its group for those unless the view leaves it out.
    grouped: Option<(u32, Range<Tick>, Option<u32>)>,
    /// The end of the latest time that was counted.
    shown_until: Option<Tick>,
    slices: Vec<Slice>,
}

impl<'a> Summer<'_, 'a> {
    fn add(&mut self, place: u32, ticks: Range<Tick>) {
        let (span, mode) = (self.graph.span(place), self.profile.view.mode);
        let state = self.graph.recording.activity(span).state();
        let tells_queued =
            self.is_for_people || mode.shows(state, true) != mode.shows(state, false);
        let queued_until = match state.is_running() && tells_queued {
            true => self.graph.queued_ticks(place).end,
            false => 0,
        };
        let mut start = ticks.start;
        while start < ticks.end {
            let mut moment = Moment::at(start);
            let is_queued = !moment.has_reached(queued_until);
            let row = match mode.shows(state, is_queued) {
                true => self.row(span, is_queued && self.is_for_people, &mut moment),
                false => None,
            };
            let end = moment.holds.end.min(ticks.end);
            self.count(row.unwrap_or(HIDDEN), span, start..end);
            self.pieces += usize::from(start != ticks.start);
            start = end;
        }
    }

    fn row(&mut self, span: &'a Span, is_queued: bool, moment: &mut Moment) -> Option<u32> {
        let group = self.group(span, moment)?;
        let (graph, follows) = (self.graph, self.pieces < MOST_PIECES);
        let (resolver, stacks) = (&mut self.resolver, &mut self.profile.stacks);
        let blamer = self.blamer.as_mut().filter(|_| follows);
        let blamed = blamer.and_then(|it| it.stack(graph, (resolver, stacks), span, moment));
        let mut stack = blamed.unwrap_or_else(|| resolver.stack(stacks, span));
        let end = resolver.end(stacks, span);
        if is_queued {
            stack = stacks.push_marker(stack, &format!("[{QUEUED}]"), FrameKind::Marker);
        }
        let link = (self.is_for_people && follows).then(|| graph.link(span, moment));
        let activity = match link.flatten() {
            Some(link) => {
                let delay = graph
                    .peer_process(link.peer)
                    .map_or(Delay::Own, |_| Delay::Peer);
                self.intern(span, graph.describe_link(span, link, moment), delay)
            }
            None => self.plain_activity(span, is_queued),
        };
        let new_row = || {
            let rows = &mut self.profile.rows;
            if !self.filter.keeps(&self.profile.stacks, stack) {
                return HIDDEN;
            }
            let (end, periods) = (Some(end), 0);
            rows.push(Row {
                group,
                stack,
                activity,
                end,
                periods,
            });
            rows.len() as u32 - 1
        };
        Some(*(self.rows.entry((group, stack, activity, end))).or_insert_with(new_row))
    }

    fn group(&mut self, span: &Span, moment: &mut Moment) -> Option<u32> {
        let grouped = &mut self.threads[span.thread as usize].grouped;
        if let Some((name, ticks, group)) = grouped.clone()
            && name == span.thread_name
            && ticks.contains(&moment.tick)
        {
            moment.has_reached(ticks.end);
            return group;
        }
        let (view, recording) = (&self.profile.view, self.graph.recording);
        let name = &recording.thread_names[span.thread_name as usize];
        let ran = recording.threads[span.thread as usize].ran;
        let mut own_moment = Moment::at(moment.tick);
        let group = view.includes(name, ran).then(|| {
            let group = self.grouper.group_of(self.graph, span, &mut own_moment);
            self.profile.groups.insert_full(group).0 as u32
        });
        moment.has_reached(own_moment.holds.end);
        *grouped = Some((span.thread_name, own_moment.holds, group));
        group
    }

    fn plain_activity(&mut self, span: &Span, is_queued: bool) -> u32 {
        let is_background = self.background[span.thread as usize];
        let key = (
            span.activity,
            self.graph.futex_use(span),
            is_queued,
            is_background,
        );
        self.activities.get(&key).copied().unwrap_or_else(|| {
            let words = match (is_queued, self.is_for_people) {
                (true, _) => QUEUED.to_owned(),
                (_, true) => self.graph.describe_alike(span),
                _ => self.graph.describe(span),
            };
            let activity =
                self.intern(span, words, if is_queued { Delay::Cpu } else { Delay::Own });
            *self.activities.entry(key).or_insert(activity)
        })
    }

    fn intern(&mut self, span: &Span, description: String, delay: Delay) -> u32 {
        let doing = Doing {
            state: self.graph.recording.activity(span).state(),
            description,
            delay,
            is_background: self.background[span.thread as usize],
        };
        self.profile.activities.insert_full(doing).0 as u32
    }

    fn count(&mut self, row: u32, span: &Span, ticks: Range<Tick>) {
        if row == HIDDEN {
            return;
        }
        let row = &mut self.profile.rows[row as usize];
        let periods = ticks.end - ticks.start;
        row.periods = row.periods.saturating_add(periods.into());
        let thread = &mut self.threads[span.thread as usize];
        self.stretches += u64::from(thread.shown_until.replace(ticks.end) != Some(ticks.start));
        if self.profile.view.timeline {
            thread.slices.push(Slice {
                start: ticks.start,
                periods,
                group: row.group,
                stack: row.stack,
                activity: row.activity,
                node: span.node,
                end: span.end,
            });
        }
    }

    fn finish(self, window: Range<Tick>) {
        let (profile, recording) = (self.profile, self.graph.recording);
        let (mut all, mut idle) = (FxHashSet::default(), FxHashSet::default());
        for ((id, state), thread) in (0..).zip(&self.threads).zip(&recording.threads).skip(1) {
            // A main thread goes on through an exec, and a long job uses each tid many times.
            let is_main = thread.tid == recording.process_of(id).pid;
            let life = self.graph.family.life_id(thread.process);
            let identity = (life, (!is_main).then_some(id));
            let is_in_window =
                thread.start < window.end && thread.end.is_none_or(|it| it >= window.start);
            if state.shown_until.is_some()
                || is_in_window && profile.view.includes(&thread.name, thread.ran)
            {
                all.insert(identity);
            }
            idle.extend((state.shown_until.is_some() && !thread.ran).then_some(identity));
        }
        profile.thread_count += all.len();
        profile.idle_thread_count += idle.len();
        if self.pieces >= MOST_PIECES {
            let warning = "there are too many waits to follow them all; use --from and --to";
            profile.warn(warning.to_owned());
        }
        if profile.view.timeline {
            let slices = self.threads.into_iter().map(|thread| thread.slices);
            profile.timeline.append(recording, slices, window);
        }
    }
}
