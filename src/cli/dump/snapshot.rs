//! What a dump says. The fields are the keys of `--json`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::model::Pid;
use crate::model::record::Node;
use crate::model::recording::{Recording, Span};
use crate::profile::{describe_wait, lock_of, state_name};

#[derive(Serialize)]
pub struct Snapshot {
    pub processes: Vec<Process>,
    /// Each link waits for the next, and the last for the first.
    pub deadlocks: Vec<Vec<Link>>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Process {
    pub pid: Pid,
    pub name: String,
    pub threads: Vec<Thread>,
}

#[derive(Serialize)]
pub struct Thread {
    pub tid: Pid,
    pub name: String,
    pub state: &'static str,
    pub call: Option<String>,
    /// The state, the call and what it waits on, in words.
    pub wait: String,
    pub lock: Option<Lock>,
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// `root`, `truncated` or an unwind error.
    pub end: &'static str,
}

#[derive(Serialize)]
pub struct Lock {
    pub name: String,
    pub owner_tid: Option<Pid>,
}

#[derive(Serialize, PartialEq, Eq, Hash)]
pub struct Frame {
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub inlined: bool,
    pub module: String,
    pub address: String,
}

#[derive(Serialize, PartialEq)]
pub struct Link {
    pub tid: Pid,
    pub name: String,
    pub lock: String,
    pub owner_tid: Pid,
}

impl Snapshot {
    pub fn new(recording: &Recording, mut warnings: Vec<String>) -> Self {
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
                threads: Vec::new(),
            };
            processes
                .entry(owner.id)
                .or_insert_with(new)
                .threads
                .push(Thread::new(recording, span));
        }
        let mut processes: Vec<_> = processes.into_values().collect();
        for process in &mut processes {
            process
                .threads
                .sort_by_key(|thread| (thread.tid != process.pid, thread.tid));
        }
        warnings.extend(recording.warnings.iter().cloned());
        warnings.extend(recording.costs.disturbance_warnings());
        Self {
            deadlocks: cycles(&processes),
            processes,
            warnings,
        }
    }
}

impl Thread {
    fn new(recording: &Recording, span: &Span) -> Self {
        let thread = &recording.threads[span.thread as usize];
        let activity = &recording.activities[span.activity as usize];
        Self {
            tid: thread.tid,
            name: thread.name.clone(),
            state: state_name(activity.state()),
            call: Some(activity.call.clone()).filter(|call| !call.is_empty()),
            wait: describe_wait(recording, span),
            lock: lock_of(recording, span).map(|lock| Lock {
                name: lock.name,
                owner_tid: lock.owner.map(|id| recording.threads[id as usize].tid),
            }),
            frames: recording
                .frames(span.node)
                .flat_map(|node| frames(recording, node))
                .collect(),
            end: span.end.error().unwrap_or(if span.end.marker().is_some() {
                "truncated"
            } else {
                "root"
            }),
        }
    }
}

/// The functions at one address, innermost first.
fn frames<'a>(recording: &'a Recording, node: &'a Node) -> impl Iterator<Item = Frame> + 'a {
    let name = recording.names.get(&(node.module, node.address));
    let symbols = name
        .into_iter()
        .flat_map(|name| name.symbols.iter().enumerate().rev());
    symbols.map(|(depth, symbol)| Frame {
        function: symbol.name.clone(),
        file: Some(symbol.file.clone()).filter(|file| !file.is_empty()),
        line: Some(symbol.line).filter(|&line| line != 0),
        inlined: depth > 0,
        module: recording.modules[node.module as usize].file_name(),
        address: format!("{:#x}", node.address),
    })
}

fn cycles(processes: &[Process]) -> Vec<Vec<Link>> {
    let link = |thread: &Thread| {
        let lock = thread.lock.as_ref()?;
        let (tid, name) = (thread.tid, thread.name.clone());
        Some((
            tid,
            Link {
                tid,
                name,
                lock: lock.name.clone(),
                owner_tid: lock.owner_tid?,
            },
        ))
    };
    let threads = processes.iter().flat_map(|process| &process.threads);
    let mut links: BTreeMap<Pid, Link> = threads.filter_map(link).collect();
    let mut cycles = Vec::new();
    while let Some(&first) = links.keys().next() {
        let (mut chain, mut seen, mut tid) = (Vec::new(), BTreeSet::new(), first);
        while let Some(link) = links.remove(&tid) {
            seen.insert(tid);
            tid = link.owner_tid;
            chain.push(link);
        }
        if seen.contains(&tid) {
            let mut cycle: Vec<Link> = chain
                .into_iter()
                .skip_while(|link| link.tid != tid)
                .collect();
            let lowest = (0..cycle.len()).min_by_key(|&at| cycle[at].tid);
            cycle.rotate_left(lowest.unwrap_or(0));
            cycles.push(cycle);
        }
    }
    cycles
}
