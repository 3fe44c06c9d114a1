//! Decides which threads are drawn together, and under which frames.

use rustc_hash::{FxHashMap, FxHashSet};

use super::GroupBy;
use crate::model::Pid;
use crate::model::recording::{Recording, Span};
use crate::waits::{Moment, WaitGraph, or_unnamed};

/// Threads that no format tells apart. That of folded stacks is all empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Group {
    /// The frames that stand before its stacks.
    pub frames: Vec<String>,
    pub process: String,
    pub thread: String,
    /// Known only where the view groups by it, as is `tid`.
    pub pid: Option<Pid>,
    pub tid: Option<Pid>,
    pub idle: bool,
}

pub struct Grouper<'a> {
    by: GroupBy,
    /// The numbered thread names, by process name and stem.
    families: FxHashMap<(&'a str, Stem<'a>), FxHashSet<&'a str>>,
}

impl<'a> Grouper<'a> {
    pub fn new(by: GroupBy, recordings: &[&'a Recording]) -> Self {
        let mut families: FxHashMap<_, FxHashSet<_>> = FxHashMap::default();
        for recording in recordings {
            let mut last_names = vec![None; recording.threads.len()];
            for span in &recording.spans {
                let last_name = last_names[span.thread as usize].replace(span.thread_name);
                if last_name == Some(span.thread_name) {
                    continue;
                }
                let (process, thread) = names(recording, span);
                if let Some(stem) = stem(thread).filter(|_| thread != process) {
                    families.entry((process, stem)).or_default().insert(thread);
                }
            }
        }
        Self { by, families }
    }

    pub fn group_of(&self, graph: &WaitGraph, span: &Span, moment: &mut Moment) -> Group {
        let (recording, family) = (graph.recording, &graph.family);
        let thread = &recording.threads[span.thread as usize];
        let pid = recording.processes[thread.process as usize].pid;
        let (process, own_name) = names(recording, span);
        let name = match self.by {
            GroupBy::Tid => own_name.to_owned(),
            _ => self.merged_name(process, own_name),
        };
        let numbered = |name: &str, id: Pid| format!("{name} ({id})");
        let mut frames = match self.by {
            GroupBy::Thread => vec![process.to_owned(), name.clone()],
            GroupBy::Process => vec![process.to_owned()],
            GroupBy::Pid => vec![numbered(process, pid)],
            GroupBy::Tid => vec![numbered(process, pid), numbered(&name, thread.tid)],
            GroupBy::Command => {
                let innermost_first = Vec::from_iter(family.ancestry(thread.process));
                let label = |&process: &u32| family.label(process, moment).to_owned();
                innermost_first.iter().rev().map(label).collect()
            }
            GroupBy::None => Vec::new(),
        };
        frames.dedup();
        Group {
            frames,
            process: process.to_owned(),
            thread: name,
            pid: matches!(self.by, GroupBy::Pid | GroupBy::Tid).then_some(pid),
            tid: (self.by == GroupBy::Tid).then_some(thread.tid),
            idle: !thread.ran,
        }
    }

    /// `worker-1` and `worker-2` become `worker-*`. A lone `sha256` keeps its name.
    fn merged_name(&self, process: &str, thread: &str) -> String {
        let is_shared = |stem: &Stem| {
            let family = self.families.get(&(process, *stem));
            thread != process && family.is_some_and(|names| names.len() > 1)
        };
        match stem(thread).filter(is_shared) {
            Some((before, after)) => format!("{before}*{after}"),
            None => thread.to_owned(),
        }
    }
}

fn names<'a>(recording: &'a Recording, span: &Span) -> (&'a str, &'a str) {
    let process = recording.threads[span.thread as usize].process;
    (
        or_unnamed(&recording.processes[process as usize].name),
        or_unnamed(&recording.thread_names[span.thread_name as usize]),
    )
}

/// What comes before a name's number, and after it.
type Stem<'a> = (&'a str, &'a str);

/// The number comes last, except in Python's `Thread-7 (target)`.
fn stem(name: &str) -> Option<Stem<'_>> {
    let target = name.find(" (").filter(|_| name.starts_with("Thread-"));
    let (numbered, after) = name.split_at(target.unwrap_or(name.len()));
    let before = numbered.trim_end_matches(|character: char| character.is_ascii_digit());
    (before.len() < numbered.len()).then_some((before, after))
}
