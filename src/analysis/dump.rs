//! What a dump says. The fields are the keys of `--json`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Serialize, Serializer};

use crate::model::Pid;
use crate::model::record::{self, StackEnd, State};
use crate::model::recording::{Recording, Span};
use crate::model::runtime::Language;
use crate::runtime::{FrameFilter, Frames, Part, Shown};
use crate::waits::{DeadlockLink, Moment, Party, WaitGraph};

#[derive(Serialize)]
pub struct Dump {
    pub processes: Vec<Process>,
    /// Each link waits for the next, and the last for the first.
    pub deadlocks: Vec<Vec<DeadlockLink>>,
    pub warnings: Vec<String>,
    /// The command that would include the peers which are not targets.
    #[serde(skip)]
    pub advice: Option<String>,
}

#[derive(Serialize)]
pub struct Process {
    pub pid: Pid,
    pub name: String,
    pub command: Vec<String>,
    pub threads: Vec<Thread>,
    pub tasks: Vec<Task>,
}

/// A coroutine that is on no thread, or goroutines that are alike.
#[derive(Serialize)]
pub struct Task {
    pub kind: TaskKind,
    /// That of the first.
    pub name: String,
    pub count: u32,
    /// Another task's name, a type's, or a goroutine's state. `None` if it is ready to go on.
    pub awaits: Option<String>,
    /// The longest wait among them has lasted at least this long.
    pub waited_seconds: Option<u64>,
    pub created_by: Option<Function>,
    /// Innermost first.
    pub frames: Vec<Function>,
    #[serde(serialize_with = "by_end_name")]
    pub end: StackEnd,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskKind {
    Task,
    Goroutine,
}

#[derive(Serialize)]
pub struct Thread {
    pub tid: Pid,
    pub name: String,
    #[serde(serialize_with = "by_state_name")]
    pub state: State,
    pub call: Option<String>,
    /// The state, the call and what it waits on, in words.
    pub wait: String,
    pub lock: Option<Lock>,
    /// Everybody who is known to be able to end the wait.
    pub waits_for: Vec<Party>,
    /// Joins those to the wait, such as `written by`.
    #[serde(skip)]
    pub relation: &'static str,
    /// Innermost first.
    pub frames: Vec<Function>,
    #[serde(serialize_with = "by_end_name")]
    pub end: StackEnd,
}

#[derive(Serialize)]
pub struct Lock {
    pub name: String,
    pub owner_tid: Option<Pid>,
}

#[derive(Serialize, PartialEq, Eq, Hash)]
pub struct Function {
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub inlined: bool,
    pub module: String,
    pub address: String,
}

impl Dump {
    pub fn new(recording: &Recording, shown: Frames, mut warnings: Vec<String>) -> Self {
        let filter = FrameFilter::new(recording, shown);
        let graph = WaitGraph::new(recording, true);
        let commands =
            BTreeMap::from_iter(recording.commands.iter().map(|it| (it.process, &it.words)));
        let latest: BTreeMap<u32, &Span> = recording
            .spans
            .iter()
            .map(|span| (span.thread, span))
            .collect();
        let mut processes = BTreeMap::new();
        for (&id, span) in &latest {
            let owner = &recording.processes[recording.threads[id as usize].process as usize];
            let new = || Process {
                pid: owner.pid,
                name: owner.name.clone(),
                command: commands
                    .get(&owner.id)
                    .map_or(Vec::new(), |&words| words.clone()),
                threads: Vec::new(),
                tasks: Vec::new(),
            };
            processes
                .entry(owner.id)
                .or_insert_with(new)
                .threads
                .push(Thread::new(&graph, &filter, span));
        }
        for task in &recording.tasks {
            if let Some(process) = processes.get_mut(&task.process) {
                let task = Task::new(recording, task);
                let is_shown = task.kind == TaskKind::Goroutine || shown != Frames::Native;
                process.tasks.extend(is_shown.then_some(task));
            }
        }
        let mut processes: Vec<_> = processes.into_values().collect();
        for process in &mut processes {
            process
                .threads
                .sort_by_key(|thread| (thread.tid != process.pid, thread.tid));
        }
        warnings.extend(recording.warnings.iter().cloned());
        warnings.extend(recording.costs.disturbance_warnings());
        let threads = processes.iter().flat_map(|process| &process.threads);
        let outsiders = threads
            .flat_map(|it| &it.waits_for)
            .filter(|it| !it.is_target);
        let outsiders = Vec::from_iter(BTreeSet::from_iter(outsiders.map(|it| it.pid)));
        let spans = Vec::from_iter(latest.into_values());
        let last_tick = spans.iter().map(|span| span.start).max().unwrap_or(0);
        Self {
            advice: (!outsiders.is_empty()).then(|| graph.command_to_include("dump", &outsiders)),
            deadlocks: graph.deadlocks(&spans, &mut Moment::at(last_tick)),
            processes,
            warnings,
        }
    }
}

impl Task {
    fn new(recording: &Recording, task: &record::Task) -> Self {
        let functions = |node| {
            let shown = recording.frames(node).map(|node| Shown {
                node,
                part: Part::All,
            });
            shown.flat_map(|it| frames(recording, it))
        };
        Self {
            kind: match task.language() {
                Language::Go => TaskKind::Goroutine,
                _ => TaskKind::Task,
            },
            name: task.name.clone(),
            count: task.count,
            awaits: Some(task.awaits.clone()).filter(|it| !it.is_empty()),
            waited_seconds: Some(task.waited_ns / 1_000_000_000).filter(|&it| it > 0),
            created_by: functions(task.creator).next(),
            frames: functions(task.node).collect(),
            end: task.end(),
        }
    }
}

impl Thread {
    fn new(graph: &WaitGraph, filter: &FrameFilter, span: &Span) -> Self {
        let (nodes, end) = filter.shown(span.node, span.end);
        let (recording, moment) = (graph.recording, &mut Moment::at(span.start));
        let thread = &recording.threads[span.thread as usize];
        let activity = &recording.activities[span.activity as usize];
        Self {
            tid: thread.tid,
            name: thread.name.clone(),
            state: activity.state(),
            call: Some(activity.call.clone()).filter(|call| !call.is_empty()),
            wait: graph.describe(span),
            lock: graph.futex_name(span).map(|name| Lock {
                name,
                owner_tid: (graph.mutex_owner(span)).map(|id| recording.threads[id as usize].tid),
            }),
            waits_for: graph.parties(span, moment),
            relation: graph.awaited_in_words(span, moment).1,
            frames: nodes
                .into_iter()
                .flat_map(|node| frames(recording, node))
                .collect(),
            end,
        }
    }
}

fn by_state_name<S: Serializer>(state: &State, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(state.name())
}

fn by_end_name<S: Serializer>(end: &StackEnd, out: S) -> Result<S::Ok, S::Error> {
    let whole = if *end == StackEnd::Root {
        "root"
    } else {
        "truncated"
    };
    out.serialize_str(end.error().unwrap_or(whole))
}

/// The functions at one address, innermost first.
fn frames(recording: &Recording, Shown { node, part }: Shown) -> impl Iterator<Item = Function> {
    let symbols = part.of(&recording.symbols(node)).to_vec();
    symbols
        .into_iter()
        .enumerate()
        .rev()
        .map(move |(depth, symbol)| Function {
            function: symbol.name,
            file: Some(symbol.file).filter(|file| !file.is_empty()),
            line: Some(symbol.line).filter(|&line| line != 0),
            inlined: depth > 0 || part == Part::Inlined,
            module: recording.module_name(node),
            address: format!("{:#x}", node.address),
        })
}
