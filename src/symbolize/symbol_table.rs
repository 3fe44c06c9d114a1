//! A file's symbols, searchable by address.

use object::LittleEndian as LE;
use object::elf;

use crate::binary::RawSymbols;

/// How far back to look for a symbol that encloses smaller ones, such as labels in assembly.
const NESTED_SYMBOLS: usize = 32;
const MOST_ALIASES: usize = 256;

/// libc's aliases that are no longer than the name in use, but forgotten.
const OBSOLETE: [&[u8]; 4] = [b"bcmp", b"index", b"rindex", b"strtoq"];

/// The symbols of any number of tables that describe one file.
pub struct SymbolTable {
    tables: Vec<RawSymbols>,
    /// Sorted by address.
    entries: Vec<Extent>,
    /// Functions that are not exported have symbols too, so none lies unnamed between two.
    pub has_local_functions: bool,
}

#[derive(Clone, Copy)]
struct Extent {
    address: u64,
    size: u64,
    table: u32,
    index: u32,
}

/// A symbol under the best of its names.
#[derive(Clone, Copy)]
pub struct Match<'a> {
    /// As in the file, but without a version.
    pub name: &'a [u8],
    pub address: u64,
}

impl SymbolTable {
    pub fn new(tables: Vec<RawSymbols>) -> Self {
        let mut entries = Vec::new();
        for (table, symbols) in (0..).zip(&tables) {
            for (index, symbol) in (0..).zip(&symbols.entries) {
                let kind = symbol.st_type();
                let has_address = [elf::STT_FUNC, elf::STT_GNU_IFUNC, elf::STT_OBJECT]
                    .contains(&kind)
                    || kind == elf::STT_NOTYPE && is_label(symbols, symbol);
                let is_defined = ![elf::SHN_UNDEF, elf::SHN_ABS].contains(&symbol.st_shndx.get(LE));
                if has_address && is_defined && symbol.st_name.get(LE) != 0 {
                    entries.push(Extent {
                        address: symbol.st_value.get(LE),
                        size: symbol.st_size.get(LE),
                        table,
                        index,
                    });
                }
            }
        }
        entries.sort_unstable_by_key(|entry| entry.address);
        let is_local_function =
            |it: &elf::Sym64<LE>| it.st_type() == elf::STT_FUNC && it.st_bind() == elf::STB_LOCAL;
        let has_local_functions = tables
            .iter()
            .flat_map(|it| &it.entries)
            .any(is_local_function);
        Self {
            tables,
            entries,
            has_local_functions,
        }
    }

    /// The innermost symbol whose size covers `address`.
    pub fn covering(&self, address: u64) -> Option<Match<'_>> {
        let covers = |entry: &Extent| address - entry.address < entry.size;
        let mut nearest = self.up_to(address).iter().rev().take(NESTED_SYMBOLS);
        self.best_alias(nearest.find(|entry| covers(entry))?.address, covers)
    }

    /// The names of all the functions that the linker or the compiler may have folded into the one
    /// at `start`. Weak and reserved C names are left out: those are how libraries make aliases.
    pub fn folded_at(&self, start: u64) -> impl Iterator<Item = &[u8]> {
        self.at(start)
            .iter()
            .take(MOST_ALIASES)
            .filter_map(|entry| {
                let (symbol, name) = self.read(entry)?;
                let is_mangled = [b"_Z", b"_R", b"_D"].iter().any(|it| name.starts_with(*it));
                let is_alias = name.starts_with(b"_")
                    || symbol.st_bind() == elf::STB_WEAK
                    || OBSOLETE.contains(&name);
                (symbol.st_type() == elf::STT_FUNC && (is_mangled || !is_alias)).then_some(name)
            })
    }

    /// The last symbol before `address`, if it states no size.
    pub fn sizeless_before(&self, address: u64) -> Option<Match<'_>> {
        let start = self.up_to(address).last()?.address;
        let all_sizeless = self.at(start).iter().all(|entry| entry.size == 0);
        self.best_alias(start, |_| all_sizeless)
    }

    /// For an address that no symbol covers: where the last one before it ends.
    pub fn end_before(&self, address: u64) -> u64 {
        let nearest = self.up_to(address).iter().rev().take(NESTED_SYMBOLS);
        let ends = nearest.map(|entry| entry.address.saturating_add(entry.size));
        ends.max().unwrap_or(0)
    }

    /// The address of every symbol, aliases included.
    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.entries.iter().map(|entry| entry.address)
    }

    /// Roughly how many bytes the table occupies.
    pub fn weight(&self) -> usize {
        let size = |table: &RawSymbols| table.strings.len() + size_of_val(&table.entries[..]);
        self.tables.iter().map(size).sum::<usize>() + size_of_val(&self.entries[..])
    }

    fn up_to(&self, address: u64) -> &[Extent] {
        &self.entries[..self.entries.partition_point(|e| e.address <= address)]
    }

    fn at(&self, address: u64) -> &[Extent] {
        let entries = self.up_to(address);
        &entries[entries.partition_point(|entry| entry.address < address)..]
    }

    /// The symbol, and its name without a version.
    fn read(&self, entry: &Extent) -> Option<(&elf::Sym64<LE>, &[u8])> {
        let table = &self.tables[entry.table as usize];
        let symbol = &table.entries[entry.index as usize];
        Some((
            symbol,
            table.name(symbol).split(|&byte| byte == b'@').next()?,
        ))
    }

    /// Of `__GI___libc_read`, `__read` and `read`, people know the exported and plain one.
    fn best_alias(&self, start: u64, fits: impl Fn(&Extent) -> bool) -> Option<Match<'_>> {
        let aliases = self.at(start).iter().filter(|entry| fits(entry));
        let ranked = aliases.take(MOST_ALIASES).filter_map(|entry| {
            let (symbol, name) = self.read(entry)?;
            let is_local = symbol.st_bind() == elf::STB_LOCAL;
            let is_label = symbol.st_type() == elf::STT_NOTYPE;
            let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
            let rank = (
                is_label,
                is_local,
                underscores,
                OBSOLETE.contains(&name),
                name.len(),
            );
            (!name.is_empty()).then_some((rank, name))
        });
        ranked.min().map(|(_, name)| Match {
            name,
            address: start,
        })
    }
}

/// Whether a symbol with no type was written by a person, not by an assembler or annobin.
fn is_label(table: &RawSymbols, symbol: &elf::Sym64<LE>) -> bool {
    let first = table.strings.get(symbol.st_name.get(LE) as usize);
    !matches!(first, None | Some(b'$' | b'.'))
}
