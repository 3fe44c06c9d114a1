//! Everything that can name the addresses of one ELF file.

use std::cell::OnceCell;
use std::sync::Arc;

use super::demangle::readable;
use super::dwarf::Dwarf;
use super::plt::{Callee, Plt};
use super::search::{Found, Search};
use super::shorten::shorten_go;
use super::symbol_table::SymbolTable;
use super::{Answer, bare};
use crate::binary::bytes::u32_at;
use crate::binary::{Binary, CallFrames, GoTable, RawSymbols, function_length};
use crate::model::record::Symbol;
use crate::model::text::{printable, printable_bytes};

const LARGEST_SIZELESS: u64 = 16 << 10;

/// A file and its debug file. Each table beyond the symbols is parsed when first needed.
pub struct ElfNames {
    binary: Arc<Binary>,
    is_vdso: bool,
    /// Its functions have aliases with unrelated names, such as `htonl` and `ntohl`.
    is_system_library: bool,
    debug_file: Option<Found>,
    symbols: SymbolTable,
    go: Option<GoTable>,
    dwarf: OnceCell<Option<Dwarf>>,
    plt: OnceCell<Plt>,
    call_frames: OnceCell<CallFrames>,
}

impl ElfNames {
    /// Without the mapped file itself, looks for it. `None` if nothing about the module is found.
    pub fn load(held: Option<Arc<Binary>>, search: &mut Search) -> Option<Self> {
        let binary = held.or_else(|| search.original());
        let debug_file = search.debug_file(binary.as_ref());
        let debug = debug_file.as_ref().map(|found| &found.binary);
        let binary = binary.or(debug.cloned())?;
        let full = debug.and_then(|debug| RawSymbols::full(debug));
        let full = (full.or_else(|| RawSymbols::full(&binary)))
            .or_else(|| RawSymbols::full(&binary.mini_debug_info()?));
        let tables = [full, RawSymbols::dynamic(&binary)];
        Some(Self {
            is_vdso: search.module.path == b"[vdso]",
            is_system_library: search.module.is_c_library() || search.module.path == b"[vdso]",
            symbols: SymbolTable::new(tables.into_iter().flatten().collect()),
            go: GoTable::load(&binary),
            dwarf: OnceCell::new(),
            plt: OnceCell::new(),
            call_frames: OnceCell::new(),
            debug_file,
            binary,
        })
    }

    /// The function at a link-time address, with its line and what is inlined there.
    pub fn code(&self, address: u64, search: &mut Search) -> Answer {
        if let Some(symbols) = self.go_symbols(address).or_else(|| self.stub(address)) {
            return Answer::Named(symbols);
        }
        let mut symbols = self
            .dwarf(search)
            .map_or(Vec::new(), |dwarf| dwarf.symbols(address, search));
        if symbols.is_empty() {
            symbols.push(Symbol::default());
        }
        let described = symbols[0].name.clone();
        // The symbol table knows the aliases, and the scopes that DWARF's plain names leave out.
        if let Some(name) = self.symbol(address) {
            symbols[0].name = readable(name);
        }
        if symbols[0].name.is_empty() {
            let start = self.function_start(address);
            return Answer::Nameless { start };
        }
        symbols.retain(|symbol| !symbol.name.is_empty());
        match self.folded(address, &described) {
            candidates if candidates.len() > 1 => Answer::Folded(symbols, candidates),
            _ => Answer::Named(symbols),
        }
    }

    /// The function that DWARF says is called by the instruction at an address.
    pub fn callee(&self, address: u64, search: &mut Search) -> Option<String> {
        self.dwarf(search)?.callee(address, search)
    }

    fn dwarf(&self, search: &mut Search) -> Option<&Dwarf> {
        let load = || Dwarf::load(self.debug_file.as_ref()?, search);
        self.dwarf.get_or_init(load).as_ref()
    }

    /// The functions whose code is at an address, the one that DWARF describes first.
    fn folded(&self, address: u64, described: &str) -> Vec<String> {
        let found = self
            .symbols
            .covering(address)
            .filter(|_| !self.is_system_library);
        let names = found
            .into_iter()
            .flat_map(|it| self.symbols.folded_at(it.address));
        let mut names = Vec::from_iter(names.map(readable));
        names.sort_by_key(|name| name != described);
        names
    }

    /// The variable at a link-time address.
    pub fn variable(&self, address: u64) -> Answer {
        let Some(found) = self.symbols.covering(address) else {
            return Answer::Nameless { start: address };
        };
        let name = readable(found.name);
        Answer::Named(vec![bare(match address - found.address {
            0 => name,
            offset => format!("{name}+{offset:#x}"),
        })])
    }

    /// Roughly how many bytes are held.
    pub fn weight(&self) -> usize {
        let dwarf = self.dwarf.get().and_then(Option::as_ref);
        let go = self.go.as_ref().map_or(0, GoTable::size);
        let call_frames = self.call_frames.get().map_or(0, CallFrames::size);
        self.symbols.weight() + dwarf.map_or(0, Dwarf::weight) + go + call_frames
    }

    fn go_symbols(&self, address: u64) -> Option<Vec<Symbol>> {
        let places = self.go.as_ref()?.places(&self.binary, address)?;
        let symbols = places.into_iter().map(|place| Symbol {
            name: shorten_go(&printable(place.function)),
            file: printable_bytes(place.file),
            line: place.line,
        });
        Some(symbols.collect())
    }

    fn stub(&self, address: u64) -> Option<Vec<Symbol>> {
        let binary = &self.binary;
        let is_function = || binary.sections.is_empty() && self.symbols.covering(address).is_some();
        if !Plt::may_hold(binary, address) || is_function() {
            return None;
        }
        let plt = self.plt.get_or_init(|| Plt::load(binary));
        let name = match plt.callee(binary, address)? {
            Callee::Imported(name) => name,
            Callee::ChosenBy(resolver) => self.symbols.covering(resolver)?.name,
        };
        (!name.is_empty()).then(|| vec![bare(format!("{}@plt", readable(name)))])
    }

    fn symbol(&self, address: u64) -> Option<&[u8]> {
        if let Some(found) = self.symbols.covering(address) {
            return Some(found.name);
        }
        // A signal trampoline's range begins a byte early, for the sake of return addresses.
        let entry = self.call_frames().find(address);
        let is_trampoline = entry.is_some_and(|entry| entry.is_signal_trampoline());
        let probe = address.saturating_add(is_trampoline.into());
        let start = self.table_start(address);
        // A symbol with no size names only the function that it is in.
        let sizeless = self.symbols.sizeless_before(probe);
        let found =
            sizeless.filter(|found| found.address >= start && self.reaches(found.address, probe));
        found
            .map(|found| found.name)
            .or_else(|| self.vdso_entry(start))
    }

    /// The vdso exports functions that only jump to the nameless one that does the work.
    fn vdso_entry(&self, start: u64) -> Option<&[u8]> {
        let target = |entry: u64| {
            let code = self.binary.read_address(entry, 9)?;
            let skipped = if code.first() == Some(&0xf3) { 4 } else { 0 };
            let distance = u32_at(code.get(skipped..)?.strip_prefix(&[0xe9])?, 0)? as i32;
            entry.checked_add_signed(i64::from(distance) + skipped as i64 + 5)
        };
        if !self.is_vdso || self.binary.is_aarch64 {
            return None;
        }
        let mut entries = self.symbols.addresses().take(100);
        let entry = entries.find(|&entry| target(entry) == Some(start))?;
        Some(self.symbols.covering(entry)?.name)
    }

    /// Whether the function at `start`, whose size is not stated, holds an address.
    fn reaches(&self, start: u64, address: u64) -> bool {
        let is_bounded =
            self.symbols.has_local_functions || self.call_frames().find(address).is_some();
        is_bounded || address < self.end_by_code(start)
    }

    fn end_by_code(&self, start: u64) -> u64 {
        let code = self
            .binary
            .read_address(start, LARGEST_SIZELESS)
            .unwrap_or_default();
        start.saturating_add(function_length(&code, self.binary.is_aarch64).max(1) as u64)
    }

    /// Where the function with no name at an address begins.
    fn function_start(&self, address: u64) -> u64 {
        let start = self.table_start(address);
        match self.symbols.sizeless_before(address) {
            Some(found) if found.address == start => self.end_by_code(start).min(address),
            _ => start,
        }
    }

    /// Where the unwind table doesn't say, all the code between known functions counts as one.
    fn table_start(&self, address: u64) -> u64 {
        if let Some(entry) = self.call_frames().find(address) {
            return entry.range().start;
        }
        let sections = self.binary.sections.iter().filter(|s| s.address != 0);
        let section_starts = sections.map(|section| section.address);
        let segment_starts = self.binary.segments.iter().map(|segment| segment.address);
        let ends = [
            self.call_frames().gap(address).start,
            self.symbols.end_before(address),
        ];
        let starts = section_starts.chain(segment_starts).chain(ends);
        let start = starts.filter(|&start| start <= address).max();
        start.unwrap_or(address)
    }

    fn call_frames(&self) -> &CallFrames {
        self.call_frames
            .get_or_init(|| CallFrames::load(&self.binary))
    }
}
