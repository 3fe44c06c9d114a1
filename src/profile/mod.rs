//! Turns recordings and imported sums into one profile: filtered, grouped and summed.

mod blame;
mod build;
mod filter;
mod functions;
mod groups;
mod imported;
mod resolve;
mod spans;
mod stacks;
mod timeline;
mod tree;
mod view;

#[cfg(test)]
pub mod test_recording;
#[cfg(test)]
mod tests;

use std::hash::Hash;
use std::ops::Range;

pub use crate::import::Input;
pub use crate::model::frame::FrameKind;
use crate::model::record::{Mapping, Module, StackEnd, State};
pub use crate::model::trie::Interner;
use crate::waits::WaitGraph;

pub use build::ASSUMED_PERIOD_NS;
pub use functions::{FunctionTime, functions};
pub use groups::Group;
pub use stacks::{Frame, StackId, Stacks};
pub use timeline::{ProcessTracks, Slice, Timeline, Track};
pub use tree::{Time, Tree};
pub use view::{Audience, GroupBy, Mode, View};

/// What a [`View`] shows of some inputs.
pub struct Profile<'a> {
    pub inputs: &'a [Input],
    pub view: View,
    /// What was profiled, for titles.
    pub command: String,
    /// The name of the program that the first input began with.
    pub program: String,
    /// What one count stands for: the shortest period of any input.
    pub period_ns: u64,
    /// False if no input says what its counts stand for. The period is then a guess.
    pub timed: bool,
    /// What counts with decimals were multiplied by.
    pub count_factor: u64,
    /// 0 if unknown.
    pub start_unix_ns: u64,
    /// The part of each input that the view shows, summed.
    pub duration_ns: u64,
    /// One for each input that is a recording.
    pub graphs: Vec<WaitGraph<'a>>,
    pub modules: Vec<LoadedModule<'a>>,
    pub stacks: Stacks,
    pub groups: Interner<Group>,
    pub activities: Interner<Doing>,
    pub rows: Vec<Row>,
    /// One for each input.
    pub parts: Vec<Part>,
    /// Empty unless the view asks for it.
    pub timeline: Timeline<'a>,
    /// The threads that the view includes, even those too brief to have a sample.
    pub thread_count: usize,
    pub idle_thread_count: usize,
    /// A warning for each input that has no samples.
    pub emptiness: Vec<String>,
    total: u64,
    warnings: Vec<String>,
}

/// What one input has added.
pub struct Part {
    pub rows: Range<usize>,
    /// Of the sum of those rows, in periods squared, if the same run were sampled again.
    pub sampling_variance: f64,
}

/// A module, and one of the places where a process had it.
pub struct LoadedModule<'a> {
    pub module: &'a Module,
    /// Safe to print.
    pub path: String,
    /// The last part of that.
    pub name: String,
    pub mapping: Option<&'a Mapping>,
}

/// A thread's state, with its wait in words.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Doing {
    pub state: State,
    pub description: String,
    pub delay: Delay,
    /// The thread never ran, or only its timer wakes it. Known only in a profile for people.
    pub is_background: bool,
}

/// What holds a thread up. Known only in a profile for people.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Delay {
    /// It is on a CPU, or in a wait that leads to nobody.
    Own,
    Cpu,
    /// Another thread of the job.
    Peer,
}

/// Time that a group spent in a stack. Several rows may have the same ids.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub group: u32,
    pub stack: StackId,
    pub activity: u32,
    /// `None` for imported sums.
    pub end: Option<StackEnd>,
    pub periods: u64,
}

impl Profile<'_> {
    /// The sum of all counts, in periods. No sum of rows can overflow.
    pub fn total(&self) -> u64 {
        self.total
    }

    /// The periods of the threads that never ran.
    pub fn idle_total(&self) -> u64 {
        let idle = self.rows.iter().filter(|row| self.group(row).idle);
        idle.map(|row| row.periods).sum()
    }

    /// What the user should know about this view. The recordings' own warnings are not repeated.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Whether a row is drawn as idle. A thread that is stuck is not, though it never ran.
    pub fn is_idle(&self, row: &Row) -> bool {
        self.group(row).idle && self.activity(row.activity).is_background
    }

    pub fn group(&self, row: &Row) -> &Group {
        &self.groups[row.group as usize]
    }

    pub fn activity(&self, id: u32) -> &Doing {
        &self.activities[id as usize]
    }

    pub fn module(&self, frame: &Frame) -> Option<&Module> {
        Some(self.modules[frame.module? as usize].module)
    }

    pub fn nanoseconds(&self, periods: u64) -> u64 {
        periods.saturating_mul(self.period_ns)
    }

    /// Gives frames, groups and waits other names, which may then be equal.
    pub fn rename(&mut self, new_name: impl Fn(&str) -> Option<String>) {
        let rename = |name: &mut String| {
            if let Some(new) = new_name(name) {
                *name = new;
            }
        };
        self.stacks.rename(&new_name);
        let groups = reintern(&mut self.groups, |it| it.frames.iter_mut().for_each(rename));
        let activities = reintern(&mut self.activities, |it| rename(&mut it.description));
        for row in &mut self.rows {
            (row.group, row.activity) = (
                groups[row.group as usize],
                activities[row.activity as usize],
            );
        }
        self.timeline = Timeline::default();
    }

    fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}

/// Gives each value's new number.
fn reintern<T: Hash + Eq>(values: &mut Interner<T>, change: impl Fn(&mut T)) -> Vec<u32> {
    let changed = std::mem::take(values).into_iter().map(|mut value| {
        change(&mut value);
        values.insert_full(value).0 as u32
    });
    changed.collect()
}

impl Doing {
    pub fn is_running(&self) -> bool {
        self.state.is_running()
    }

    pub fn state_name(&self) -> &'static str {
        self.state.name()
    }
}
