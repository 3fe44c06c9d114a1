//! Sums the spans of one recording into a profile.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::blame::Blamer;
use super::filter::StackFilter;
use super::groups::Grouper;
use super::resolve::Resolver;
use super::wait::{activity, describe_wait, owner_of};
use super::{Doing, LoadedModule, Profile, Row, Slice, StackId};
use crate::model::Tick;
use crate::model::record::{Module, ModuleKind, StackEnd};
use crate::model::recording::{JIT, Recording, Span};
use crate::model::text::printable_bytes;

/// Stands for the row of a stack that the view filters out.
const HIDDEN: u32 = u32::MAX;

/// Adds rows that count the recording's own periods.
pub fn add_recording<'a>(
    profile: &mut Profile<'a>,
    recording: &'a Recording,
    grouper: &Grouper,
    filter: &mut StackFilter,
) {
    let first_module = profile.modules.len() as u32;
    profile.modules.extend(loaded_modules(recording));
    let window = profile.view.window(recording);
    let mut summer = Summer {
        recording,
        grouper,
        filter,
        resolver: Resolver::new(recording, first_module, &profile.view),
        blamer: profile.view.blame.then(|| Blamer::new(recording)),
        threads: vec![ThreadState::default(); recording.threads.len()],
        rows: FxHashMap::default(),
        blamed_rows: FxHashMap::default(),
        activities: FxHashMap::default(),
        profile,
    };
    for span in &recording.spans {
        let end = span.start.saturating_add(span.periods);
        summer.add(span, span.start.max(window.start)..end.min(window.end));
    }
    summer.finish(window);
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
    recording: &'a Recording,
    grouper: &'s Grouper<'s>,
    filter: &'s mut StackFilter,
    resolver: Resolver<'a>,
    blamer: Option<Blamer<'a>>,
    threads: Vec<ThreadState>,
    /// By group, node, activity and end.
    rows: FxHashMap<(u32, u32, u32, StackEnd), u32>,
    /// By group, stack, activity and end.
    blamed_rows: FxHashMap<(u32, StackId, u32, StackEnd), u32>,
    /// The profile's activities, by the recording's and by whether a lock's owner is certain.
    activities: FxHashMap<(u32, bool), u32>,
}

#[derive(Clone, Default)]
struct ThreadState {
    /// Its latest name, and its group under that name unless the view leaves it out.
    named: Option<(u32, Option<u32>)>,
    shown: bool,
    slices: Vec<Slice>,
}

impl Summer<'_, '_> {
    fn add(&mut self, span: &Span, ticks: Range<Tick>) {
        let state = activity(self.recording, span).state();
        if ticks.is_empty() || !self.profile.view.mode.shows(state) {
            return;
        }
        let Some(group) = self.group(span) else {
            return;
        };
        let (resolver, stacks) = (&mut self.resolver, &mut self.profile.stacks);
        let blamer = self.blamer.as_mut();
        match blamer.and_then(|it| it.split(resolver, stacks, span, ticks.clone())) {
            None => {
                let row = self.plain_row(group, span);
                self.count(row, span, ticks);
            }
            Some(pieces) => {
                for (ticks, stack) in pieces {
                    let row = self.blamed_row(group, stack, span);
                    self.count(row, span, ticks);
                }
            }
        }
    }

    fn group(&mut self, span: &Span) -> Option<u32> {
        let named = &mut self.threads[span.thread as usize].named;
        if let Some((_, group)) = named.filter(|(name, _)| *name == span.thread_name) {
            return group;
        }
        let view = &self.profile.view;
        let name = &self.recording.thread_names[span.thread_name as usize];
        let ran = self.recording.threads[span.thread as usize].ran;
        let chosen = view.thread.as_ref().is_none_or(|it| it.is_match(name));
        let group = (chosen && (ran || !view.hide_idle)).then(|| {
            let group = self.grouper.group_of(self.recording, span);
            self.profile.groups.insert_full(group).0 as u32
        });
        *named = Some((span.thread_name, group));
        group
    }

    fn plain_row(&mut self, group: u32, span: &Span) -> u32 {
        let key = (group, span.node, span.activity, span.end);
        if let Some(&row) = self.rows.get(&key) {
            return row;
        }
        let stack = self.resolver.stack(&mut self.profile.stacks, span);
        let row = self.new_row(group, stack, span);
        self.rows.insert(key, row);
        row
    }

    fn blamed_row(&mut self, group: u32, stack: StackId, span: &Span) -> u32 {
        let key = (group, stack, span.activity, span.end);
        if let Some(&row) = self.blamed_rows.get(&key) {
            return row;
        }
        let row = self.new_row(group, stack, span);
        self.blamed_rows.insert(key, row);
        row
    }

    fn new_row(&mut self, group: u32, stack: StackId, span: &Span) -> u32 {
        if !self.filter.keeps(&self.profile.stacks, stack) {
            return HIDDEN;
        }
        let key = (span.activity, owner_of(self.recording, span).is_some());
        let activity = *self.activities.entry(key).or_insert_with(|| {
            let doing = Doing {
                state: activity(self.recording, span).state(),
                description: describe_wait(self.recording, span),
            };
            self.profile.activities.insert_full(doing).0 as u32
        });
        self.profile.rows.push(Row {
            group,
            stack,
            activity,
            end: Some(span.end),
            periods: 0,
        });
        self.profile.rows.len() as u32 - 1
    }

    fn count(&mut self, row: u32, span: &Span, ticks: Range<Tick>) {
        if row == HIDDEN {
            return;
        }
        let row = &mut self.profile.rows[row as usize];
        let periods = ticks.end - ticks.start;
        row.periods = row.periods.saturating_add(periods.into());
        let thread = &mut self.threads[span.thread as usize];
        thread.shown = true;
        if self.profile.view.timeline {
            thread.slices.push(Slice {
                start: ticks.start,
                periods,
                stack: row.stack,
                activity: row.activity,
                node: span.node,
                end: span.end,
            });
        }
    }

    fn finish(self, window: Range<Tick>) {
        let (profile, recording) = (self.profile, self.recording);
        for (state, thread) in self.threads.iter().zip(&recording.threads) {
            profile.thread_count += usize::from(state.shown);
            profile.idle_thread_count += usize::from(state.shown && !thread.ran);
        }
        if self.blamer.is_some_and(|blamer| blamer.is_exhausted()) {
            let warning = "there are too many lock waits to blame them all; use --from and --to";
            profile.warn(warning.to_owned());
        }
        if profile.view.timeline {
            let slices = self.threads.into_iter().map(|thread| thread.slices);
            profile.timeline.append(recording, slices, window);
        }
    }
}
