//! A capture in memory.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::Tick;
use super::record::{
    Activity, Command, Costs, Counter, Header, Mapping, Mark, Module, ModuleKind, Name, Node,
    Process, StackEnd, Symbol, Task, Thread,
};
use super::waits::{CpuLimit, OtherEnd, Queued, Wake};

pub const JIT: &str = "[jit]";

/// Everything that a capture says.
///
/// Every id is an index into its table and is in range. Entry 0 of each table is a placeholder
/// that stands for "none". A node's parent comes before it. `header.period_ns` is not 0, and
/// `ticks` times it does not overflow. Text is safe to print, except for a module's path.
#[derive(Clone, Debug)]
pub struct Recording {
    pub header: Header,
    /// The length of the recording, pauses included.
    pub ticks: Tick,
    /// Each as it was last defined.
    pub processes: Vec<Process>,
    /// Each as it was last defined.
    pub threads: Vec<Thread>,
    pub thread_names: Vec<String>,
    pub modules: Vec<Module>,
    pub mappings: Vec<Mapping>,
    pub nodes: Vec<Node>,
    pub activities: Vec<Activity>,
    /// In the order in which they ended. One thread's spans are in time order and don't overlap.
    pub spans: Vec<Span>,
    pub counters: Vec<Counter>,
    pub marks: Vec<Mark>,
    pub commands: Vec<Command>,
    pub other_ends: Vec<OtherEnd>,
    pub wakes: Vec<Wake>,
    pub queued: Vec<Queued>,
    pub cpu_limit: CpuLimit,
    pub tasks: Vec<Task>,
    pub warnings: Vec<String>,
    /// That the file is not all there. A capture keeps neither this nor the next.
    pub damage: Option<String>,
    pub naming_warnings: Vec<String>,
    /// It comes from another profiler, which saw only running threads, and its addresses are only numbers.
    pub is_imported: bool,
    pub costs: Costs,
    /// By module and address. An address that is absent has not been symbolized.
    pub names: FxHashMap<(u32, u64), Name>,
}

/// A stretch of time for which one thread had one stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub thread: u32,
    /// The thread's name at the time, in `thread_names`.
    pub thread_name: u32,
    pub start: Tick,
    /// Never 0.
    pub periods: u32,
    /// The innermost frame; 0 if no frame was recovered.
    pub node: u32,
    /// Never 0.
    pub activity: u32,
    pub end: StackEnd,
}

impl Span {
    pub fn ticks(&self) -> std::ops::Range<Tick> {
        self.start..self.start.saturating_add(self.periods)
    }
}

impl Recording {
    /// A recording in which nothing has happened yet.
    pub fn new(header: Header) -> Self {
        Self {
            header,
            ticks: 0,
            processes: vec![Process::default()],
            threads: vec![Thread::default()],
            thread_names: vec![String::new()],
            modules: vec![Module::default()],
            mappings: Vec::new(),
            nodes: vec![Node::default()],
            activities: vec![Activity::default()],
            spans: Vec::new(),
            counters: Vec::new(),
            marks: Vec::new(),
            commands: Vec::new(),
            other_ends: Vec::new(),
            wakes: Vec::new(),
            queued: Vec::new(),
            cpu_limit: CpuLimit::default(),
            tasks: Vec::new(),
            warnings: Vec::new(),
            damage: None,
            naming_warnings: Vec::new(),
            is_imported: false,
            costs: Costs::default(),
            names: FxHashMap::default(),
        }
    }

    /// The frames of the stack that ends in `node`, innermost first.
    pub fn frames(&self, node: u32) -> impl Iterator<Item = &Node> {
        let find = |id: u32| self.nodes.get(id as usize).filter(|_| id != 0);
        std::iter::successors(find(node), move |node| find(node.parent))
    }

    pub fn activity(&self, span: &Span) -> &Activity {
        &self.activities[span.activity as usize]
    }

    pub fn process_of(&self, thread: u32) -> &Process {
        &self.processes[self.threads[thread as usize].process as usize]
    }

    pub fn name(&self, node: &Node) -> Option<&Name> {
        self.names.get(&(node.module, node.address))
    }

    /// Where a frame's code is shared by several functions: which of them its caller called.
    pub fn called_among_folded(&self, node: &Node) -> Option<usize> {
        let candidates = Some(&self.name(node)?.folded).filter(|it| !it.is_empty())?;
        let caller = self.name(self.frames(node.parent).next()?)?;
        candidates.iter().position(|it| *it == caller.callee)
    }

    /// The machine function of a frame, then each function inlined into the one before.
    pub fn symbols(&self, node: &Node) -> Cow<'_, [Symbol]> {
        let Some(name) = self.name(node) else {
            return Cow::default();
        };
        let mut symbols = Cow::from(&name.symbols);
        if let Some(called) = self.called_among_folded(node) {
            let function = &mut symbols.to_mut()[0];
            function.name.clone_from(&name.folded[called]);
            // The place is in the one function whose code was kept.
            if called > 0 {
                (function.file, function.line) = Default::default();
            }
        }
        symbols
    }

    pub fn module(&self, node: &Node) -> &Module {
        &self.modules[node.module as usize]
    }

    /// What to call the place of a frame's code. Generated code with no name is in no map.
    pub fn module_name(&self, node: &Node) -> String {
        let module = &self.modules[node.module as usize];
        match module.kind() == ModuleKind::Jit && self.name(node).is_none_or(|it| it.nameless) {
            true => JIT.to_owned(),
            false => module.file_name(),
        }
    }
}

impl Module {
    pub fn is_c_library(&self) -> bool {
        let starts = [
            "libc.so",
            "libc-",
            "libm.so",
            "libm-",
            "libpthread",
            "ld-musl",
            "ld-linux",
        ];
        let name = self.file_name();
        starts.iter().any(|start| name.starts_with(start))
    }

    /// The last part of the path, safe to print.
    pub fn file_name(&self) -> String {
        let name = self.path.rsplit(|&byte| byte == b'/').next();
        super::text::printable_bytes(name.unwrap_or_default())
    }
}
