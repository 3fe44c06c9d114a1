//! Gives each recorded address its function, line and inlined frames.

mod advice;
mod cache;
mod cpp;
mod d;
mod debuginfod;
mod demangle;
mod dwarf;
mod elf;
mod kernel;
mod perf_map;
mod plt;
mod search;
mod shorten;
mod symbol_table;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use rustc_hash::FxHashMap;

use self::cache::Cache;
use self::cpp::CppDemangler;
use self::elf::ElfNames;
use self::search::{Places, Search};
use crate::binary::Source;
use crate::model::record::{Module, ModuleKind, Name, Symbol};
use crate::model::recording::{JIT, Recording};
use crate::model::text::printable_bytes;
use crate::model::trie::Interner;

pub use advice::advice;

/// Where to look for debug files, beyond the usual places.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub debug_dirs: Vec<PathBuf>,
    /// Whether to ask the servers in `DEBUGINFOD_URLS`.
    pub debuginfod: bool,
}

/// Names recordings, and keeps what it has parsed for the next one.
pub struct Symbolizer {
    options: Options,
    places: Places,
    cache: Cache<ElfNames>,
    demangler: CppDemangler,
}

/// The addresses of one module that need names.
#[derive(Default)]
struct Wanted {
    code: BTreeSet<u64>,
    variables: BTreeSet<u64>,
    /// Calls that led to code which serves several functions.
    calls: BTreeSet<u64>,
}

type Answers = FxHashMap<u64, Answer>;

/// What was found at an address.
#[derive(Debug, PartialEq)]
enum Answer {
    /// The machine function, then each function inlined into the one before.
    Named(Vec<Symbol>),
    /// The same, with all the names that the machine function's code has.
    Folded(Vec<Symbol>, Vec<String>),
    /// No name, but the function starts here.
    Nameless { start: u64 },
}

impl Symbolizer {
    pub fn new(options: Options) -> Self {
        Self {
            places: Places::new(&options),
            cache: Cache::default(),
            demangler: CppDemangler::default(),
            options,
        }
    }

    /// Fills in `recording.names`, and returns warnings. `sources` is keyed by module id.
    pub fn name(
        &mut self,
        recording: &mut Recording,
        sources: &FxHashMap<u32, Source>,
        progress: &mut dyn FnMut(&str),
    ) -> Vec<String> {
        let mut warnings = Vec::new();
        for (id, wanted) in self.wanted(recording, sources) {
            let (module, source) = (&recording.modules[id as usize], sources.get(&id));
            let mut answers = match module.kind() {
                _ if id == 0 => Answers::default(),
                ModuleKind::Elf => self.in_elf(module, source, &wanted, progress, &mut warnings),
                ModuleKind::Jit => perf_map::answers(module, source, &wanted.code, &mut warnings),
                ModuleKind::Kernel => kernel::answers(&recording.header, &wanted.code),
                ModuleKind::Unreadable | ModuleKind::Runtime => Answers::default(),
            };
            let mut is_lost = false;
            for &address in wanted.code.union(&wanted.variables) {
                let answer = answers.remove(&address);
                let known = recording.names.get(&(id, address));
                is_lost |= known.is_none() && answer.is_none();
                let name = to_name(id, module, address, answer);
                if known.is_none_or(|known| detail(&name) > detail(known)) {
                    recording.names.insert((id, address), name);
                }
            }
            if is_lost && module.kind() == ModuleKind::Elf && module.path.starts_with(b"/") {
                warnings.push(format!(
                    "{} is gone or has changed since the recording; give a folder that holds \
                     a copy with --debug-dir",
                    printable_bytes(&module.path)
                ));
            }
        }
        for (id, wanted) in calls_of_folded(recording) {
            let (module, source) = (&recording.modules[id as usize], sources.get(&id));
            for (address, answer) in self.in_elf(module, source, &wanted, progress, &mut Vec::new())
            {
                if let (Answer::Named(mut callee), Some(name)) =
                    (answer, recording.names.get_mut(&(id, address)))
                {
                    name.callee = callee.swap_remove(0).name;
                }
            }
        }
        warnings
    }

    fn in_elf(
        &mut self,
        module: &Module,
        source: Option<&Source>,
        wanted: &Wanted,
        progress: &mut dyn FnMut(&str),
        warnings: &mut Vec<String>,
    ) -> Answers {
        progress(&format!("naming functions in {}", module.file_name()));
        let (binary, root) = match source {
            Some(Source::Elf { binary, root }) => (Some(binary.clone()), root.as_deref()),
            _ => (None, None),
        };
        let mut search = Search {
            module,
            root,
            places: &mut self.places,
            progress,
            warnings,
        };
        let cached = self.cache.take(module);
        let Some(names) = cached.or_else(|| ElfNames::load(binary, &mut search)) else {
            return Answers::default();
        };
        let mut answers = Answers::default();
        answers.extend(wanted.variables.iter().map(|&at| (at, names.variable(at))));
        answers.extend(
            wanted
                .code
                .iter()
                .map(|&at| (at, names.code(at, &mut search))),
        );
        let callee = |&at| {
            Some((
                at,
                Answer::Named(vec![bare(names.callee(at, &mut search)?)]),
            ))
        };
        answers.extend(wanted.calls.iter().filter_map(callee));
        self.cache.put(module, names.weight(), names);
        let names = answers.values_mut().flat_map(|answer| {
            let (symbols, candidates) = match answer {
                Answer::Named(symbols) => (&mut symbols[..], &mut [][..]),
                Answer::Folded(symbols, candidates) => (&mut symbols[..], &mut candidates[..]),
                Answer::Nameless { .. } => Default::default(),
            };
            symbols
                .iter_mut()
                .map(|symbol| &mut symbol.name)
                .chain(candidates)
        });
        self.demangler.demangle(names);
        answers
    }

    /// What has no name yet, or might get a better one.
    fn wanted(
        &self,
        recording: &Recording,
        sources: &FxHashMap<u32, Source>,
    ) -> BTreeMap<u32, Wanted> {
        let looks_further = self.options.debuginfod || !self.options.debug_dirs.is_empty();
        let is_wanted = |module: u32, address: u64| {
            let is_elf = recording.modules[module as usize].kind() == ModuleKind::Elf;
            match recording.names.get(&(module, address)).map(detail) {
                None => true,
                Some(Detail::Nothing) if sources.contains_key(&module) => true,
                Some(Detail::Nothing | Detail::Function) => looks_further && is_elf,
                Some(Detail::Line) => false,
            }
        };
        let mut wanted = BTreeMap::<u32, Wanted>::new();
        for node in recording.nodes.iter().skip(1) {
            if is_wanted(node.module, node.address) {
                let code = &mut wanted.entry(node.module).or_default().code;
                code.insert(node.address);
            }
        }
        for lock in recording.activities.iter().filter_map(|a| a.lock) {
            if lock.module != 0 && is_wanted(lock.module, lock.module_address) {
                let variables = &mut wanted.entry(lock.module).or_default().variables;
                variables.extend(lock.condition_addresses());
                variables.insert(lock.module_address);
            }
        }
        wanted
    }
}

/// How much a name says. A name is only ever replaced by one that says more.
#[derive(PartialEq, PartialOrd)]
enum Detail {
    Nothing,
    Function,
    Line,
}

fn detail(name: &Name) -> Detail {
    match name.symbols.iter().any(|symbol| symbol.line != 0) {
        _ if name.nameless => Detail::Nothing,
        false => Detail::Function,
        true => Detail::Line,
    }
}

fn to_name(id: u32, module: &Module, address: u64, answer: Option<Answer>) -> Name {
    let stand_in = |start: u64| match module.kind() {
        _ if id == 0 => "[unknown]".to_owned(),
        ModuleKind::Jit => JIT.to_owned(),
        ModuleKind::Kernel => "[kernel]".to_owned(),
        ModuleKind::Elf | ModuleKind::Unreadable | ModuleKind::Runtime => {
            format!("{}+{start:#x}", module.file_name())
        }
    };
    let mut name = Name {
        module: id,
        address,
        ..Name::default()
    };
    match answer.unwrap_or(Answer::Nameless { start: address }) {
        Answer::Named(symbols) => name.symbols = symbols,
        Answer::Nameless { start } => {
            (name.symbols, name.nameless) = (vec![bare(stand_in(start))], true)
        }
        Answer::Folded(symbols, candidates) => {
            name.symbols = symbols;
            // A constructor's variants and a generic's instances read alike.
            let distinct = Vec::from_iter(Interner::from_iter(candidates));
            if distinct.len() > 1 {
                (name.symbols[0].name, name.folded) = (listed(&distinct), distinct);
            }
        }
    }
    name
}

/// Such as `count_apples | count_pears`.
fn listed(functions: &[String]) -> String {
    const MOST_LISTED: usize = 4;
    let sorted = BTreeSet::from_iter(functions.iter().map(String::as_str));
    let more = (sorted.len() > MOST_LISTED).then_some("...");
    Vec::from_iter(sorted.into_iter().take(MOST_LISTED).chain(more)).join(" | ")
}

/// A caller that is itself folded has the call of only one of its functions, and can't tell.
fn calls_of_folded(recording: &Recording) -> BTreeMap<u32, Wanted> {
    let mut wanted = BTreeMap::<u32, Wanted>::new();
    for node in &recording.nodes[1..] {
        let caller = &recording.nodes[node.parent as usize];
        let may_tell =
            |it: &Name| it.folded.is_empty() && it.callee.is_empty() && detail(it) == Detail::Line;
        if recording.name(node).is_some_and(|it| !it.folded.is_empty())
            && recording.name(caller).is_some_and(may_tell)
        {
            wanted
                .entry(caller.module)
                .or_default()
                .calls
                .insert(caller.address);
        }
    }
    wanted
}

/// A symbol with no place in the source.
fn bare(name: String) -> Symbol {
    Symbol {
        name,
        ..Symbol::default()
    }
}
