//! Says where many samples lack names, and how to get them.

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use crate::model::record::{Module, ModuleKind, State};
use crate::model::recording::{Recording, Span};
use crate::model::runtime::Language;
use crate::runtime::jit_is_plumbing;

/// Less of the time than this is not worth a warning.
const NOTABLE_PERCENT: u64 = 10;
const FEWEST_PERIODS: u64 = 5;
const MOST_MODULES: usize = 3;

const NODE: &str = "run node with --perf-basic-prof --interpreted-frames-native-stack";
const JAVA: &str = "run java with -XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions \
                    -XX:+DumpPerfMapAtExit, or `jcmd PID Compiler.perfmap` before the end";
const PYTHON: &str = "run python with -X perf";
const DOTNET: &str = "set DOTNET_PerfMapEnabled=1";
const OTHER_RUNTIME: &str = "have the runtime write /tmp/perf-PID.map";

/// Names the modules that lack names for a large share of the samples, in one line for each remedy.
pub fn advice(recording: &Recording) -> Vec<String> {
    // Threads that only wait would otherwise hide that the work has no names.
    let is_running =
        |span: &&Span| recording.activities[span.activity as usize].state() == State::Running;
    let running = notable_shares(recording, recording.spans.iter().filter(is_running));
    let all = notable_shares(recording, recording.spans.iter());
    let mut shares: FxHashMap<_, _> = running
        .map(|(cause, it)| (cause, (it, "running ")))
        .collect();
    shares.extend(all.map(|(cause, it)| (cause, (it, ""))));
    let mut shares: Vec<_> = shares
        .into_iter()
        .map(|(cause, share)| (share, cause))
        .collect();
    shares.sort_unstable_by(|a, b| b.cmp(a));
    let mut lines = IndexMap::<&str, String>::new();
    for ((percent, kind), (place, remedy)) in shares.into_iter().take(MOST_MODULES) {
        let line = lines.entry(remedy).or_default();
        *line += &match line.is_empty() {
            true => format!("{percent}% of {kind}samples have functions with no name in {place}"),
            false => format!(", {percent}% of {kind}samples in {place}"),
        };
    }
    Vec::from_iter(
        lines
            .iter()
            .map(|(remedy, line)| format!("{line}; {remedy}")),
    )
}

/// Each cause, with its percentage of these spans.
fn notable_shares<'a>(
    recording: &Recording,
    spans: impl Iterator<Item = &'a Span>,
) -> impl Iterator<Item = ((String, &'static str), u64)> {
    let mut by_stack = FxHashMap::<u32, u64>::default();
    for span in spans {
        *by_stack.entry(span.node).or_default() += u64::from(span.periods);
    }
    let total: u64 = by_stack.values().sum();
    let mut by_cause = FxHashMap::<_, u64>::default();
    for (module, periods) in nameless_periods(recording, by_stack) {
        *by_cause.entry(cause(recording, module)).or_default() += periods;
    }
    (by_cause.into_iter())
        .filter(|&(_, periods)| periods >= FEWEST_PERIODS)
        .map(move |(cause, periods)| (cause, (periods * 100 / total).min(100)))
        .filter(|&(_, percent)| percent >= NOTABLE_PERCENT)
}

/// For each module, the time of the stacks in which it lacks a name that matters.
fn nameless_periods(
    recording: &Recording,
    by_stack: FxHashMap<u32, u64>,
) -> impl Iterator<Item = (&Module, u64)> {
    let mut periods = vec![0; recording.modules.len()];
    let mut counted_for = vec![0; recording.modules.len()];
    for (stack, weight) in by_stack {
        let frames: Vec<_> = recording.frames(stack).collect();
        let outermost_read =
            (frames.iter()).rposition(|it| recording.module(it).kind() == ModuleKind::Runtime);
        let language = outermost_read.map(|it| recording.module(frames[it]).language());
        for (depth, node) in frames.iter().enumerate() {
            let name = recording.names.get(&(node.module, node.address));
            let module = node.module as usize;
            // Every stack starts with a stripped libc's private functions, which nobody misses.
            let is_start_up = depth > 0 && frames.len() - depth <= 3;
            let runs_callee =
                depth > 0 && recording.module(frames[depth - 1]).kind() == ModuleKind::Runtime;
            let is_runtimes = |language| match recording.modules[module].kind() {
                ModuleKind::Jit => jit_is_plumbing(language),
                _ => recording.modules[module].language() != Language::Native,
            };
            let is_launcher = outermost_read.is_some_and(|it| depth > it);
            let is_plumbing = runs_callee || is_launcher || language.is_some_and(is_runtimes);
            let matters = !(is_plumbing || is_start_up && recording.modules[module].is_c_library());
            if matters && name.is_some_and(|name| name.nameless) && counted_for[module] != stack {
                counted_for[module] = stack;
                periods[module] += weight;
            }
        }
    }
    // Nobody can install names for the vdso, or for code in no module.
    let modules = recording.modules.iter().zip(periods).skip(1);
    modules.filter(|(module, periods)| *periods > 0 && module.path != b"[vdso]")
}

/// Where the names are missing, and the remedy.
fn cause(recording: &Recording, module: &Module) -> (String, &'static str) {
    match module.kind() {
        ModuleKind::Jit => ("JIT code".into(), runtime_remedy(recording, module)),
        ModuleKind::Kernel => (
            "the kernel".into(),
            "record as a user who can read the addresses in /proc/kallsyms",
        ),
        ModuleKind::Runtime => (module.file_name(), "the capture is damaged"),
        ModuleKind::Unreadable => (
            module.file_name(),
            "it must be a 64-bit ELF file that you may read",
        ),
        ModuleKind::Elf if module.build_id.is_empty() => (
            module.file_name(),
            "build it without stripping, or with a build id and a debug file",
        ),
        ModuleKind::Elf => (
            module.file_name(),
            "install its debug symbols, or use --debug-dir or --debuginfod",
        ),
    }
}

/// Knows a runtime by its process's name, or by a file that the process maps.
fn runtime_remedy(recording: &Recording, jit: &Module) -> &'static str {
    let mappings = || recording.mappings.iter();
    let Some(owner) = mappings().find(|mapping| mapping.module == jit.id) else {
        return OTHER_RUNTIME;
    };
    let process = recording.processes[owner.process as usize].name.clone();
    let files = mappings()
        .filter(|mapping| mapping.process == owner.process)
        .map(|mapping| recording.modules[mapping.module as usize].file_name());
    let remedy = |name: String| match name.split(|c: char| !c.is_ascii_alphabetic()).next()? {
        "node" | "nodejs" | "libnode" => Some(NODE),
        "java" | "libjvm" => Some(JAVA),
        "python" | "libpython" => Some(PYTHON),
        "dotnet" | "libcoreclr" => Some(DOTNET),
        _ => None,
    };
    let mut names = std::iter::once(process).chain(files);
    names.find_map(remedy).unwrap_or(OTHER_RUNTIME)
}
