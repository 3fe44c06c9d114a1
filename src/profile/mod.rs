//! Turns recordings and folded stacks into one profile: filtered, grouped and summed.

mod blame;
mod build;
mod filter;
mod functions;
mod groups;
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

use crate::import::Folded;
pub use crate::model::frame::FrameKind;
use crate::model::record::{Mapping, Module, StackEnd, State};
use crate::model::recording::Recording;
pub use crate::model::trie::Interner;
use crate::waits::WaitGraph;

pub use functions::{FunctionTime, functions};
pub use groups::Group;
pub use stacks::{Frame, StackId, Stacks};
pub use timeline::{ProcessTracks, Slice, Timeline, Track};
pub use tree::{Time, Tree};
pub use view::{Audience, GroupBy, Mode, View};

/// Something to make a profile of.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one per file")]
pub enum Input {
    Recording(Recording),
    Folded(Folded),
}

/// What a [`View`] shows of some inputs.
pub struct Profile<'a> {
    pub view: View,
    /// What was profiled, for titles.
    pub command: String,
    /// The name of the program that the first input began with.
    pub program: String,
    /// What one count stands for: the shortest period of any input.
    pub period_ns: u64,
    /// False if the inputs are all folded stacks, whose period is a guess.
    pub timed: bool,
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
    /// The thread never ran, or only its timer wakes it. Known only in a profile for people.
    pub is_background: bool,
}

/// Time that a group spent in a stack. Several rows may have the same ids.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub group: u32,
    pub stack: StackId,
    pub activity: u32,
    /// `None` for folded stacks.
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

    fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}

impl Doing {
    pub fn is_running(&self) -> bool {
        self.state.is_running()
    }

    pub fn state_name(&self) -> &'static str {
        self.state.name()
    }
}
