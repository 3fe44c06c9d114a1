//! Raw symbol tables, found by section header or through the dynamic section.

use object::LittleEndian as LE;
use object::elf::{Rela64, Sym64};
use object::pod::{self, Pod};

use super::Binary;
use super::bytes::{string_at, u32_at, u64_at};

const DT_PLTRELSZ: u64 = 2;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_STRSZ: u64 = 10;
const DT_JMPREL: u64 = 23;
const DT_GNU_HASH: u64 = 0x6fff_fef5;

const LARGEST_DYNAMIC_TABLE: u64 = 256 << 20;

/// A symbol table and its strings.
#[derive(Default)]
pub struct RawSymbols {
    pub entries: Vec<Sym64<LE>>,
    pub strings: Vec<u8>,
}

impl RawSymbols {
    /// `.symtab`.
    pub fn full(binary: &Binary) -> Option<Self> {
        Self::in_section(binary, ".symtab")
    }

    /// `.dynsym`, even without section headers.
    pub fn dynamic(binary: &Binary) -> Option<Self> {
        Self::in_section(binary, ".dynsym").or_else(|| Dynamic::read(binary)?.symbols())
    }

    fn in_section(binary: &Binary, name: &str) -> Option<Self> {
        let section = binary.section(name)?;
        Some(Self {
            entries: entries(&binary.data(section)?),
            strings: binary.data(binary.sections.get(section.link)?)?,
        })
    }

    /// The name of one of the entries.
    pub fn name(&self, entry: &Sym64<LE>) -> &[u8] {
        string_at(&self.strings, entry.st_name.get(LE) as usize)
    }
}

/// The relocations that the dynamic loader, or a static program itself, applies.
pub fn relocations(binary: &Binary) -> Vec<Rela64<LE>> {
    let tables = match Dynamic::read(binary) {
        Some(dynamic) => [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)]
            .map(|(start, size)| dynamic.table(start, dynamic.value(size)?)),
        None => [".rela.plt", ".rela.dyn"].map(|name| binary.section_data(name)),
    };
    let tables = tables.iter().flatten();
    tables.flat_map(|bytes| entries(bytes)).collect()
}

fn entries<T: Pod>(bytes: &[u8]) -> Vec<T> {
    let entries = pod::slice_from_bytes::<T>(bytes, bytes.len() / size_of::<T>());
    entries.map_or(Vec::new(), |(entries, _)| entries.to_vec())
}

struct Dynamic<'a> {
    binary: &'a Binary,
    tags: Vec<(u64, u64)>,
}

impl<'a> Dynamic<'a> {
    fn read(binary: &'a Binary) -> Option<Self> {
        let range = binary.dynamic.as_ref()?;
        let bytes = binary.read_address(range.start, (range.end - range.start).min(64 << 10))?;
        let tags = bytes.chunks_exact(16);
        let tags = tags.filter_map(|entry| Some((u64_at(entry, 0)?, u64_at(entry, 8)?)));
        let tags = tags.take_while(|&(tag, _)| tag != 0).collect();
        Some(Self { binary, tags })
    }

    fn value(&self, wanted: u64) -> Option<u64> {
        let found = self.tags.iter().find(|(tag, _)| *tag == wanted);
        found.map(|&(_, value)| value)
    }

    /// A link-time address. In an image copied from memory, glibc has added the load bias.
    fn address(&self, tag: u64) -> Option<u64> {
        let value = self.value(tag)?;
        match self.binary.contains(value) {
            true => Some(value),
            false => value.checked_sub(self.load_bias()?),
        }
    }

    /// The bias is a whole number of pages, and `.dynsym` begins with an empty entry and then
    /// one with a name; `.dynstr` begins and ends with a NUL. Few biases fit all of that.
    fn load_bias(&self) -> Option<u64> {
        const PAGE: u64 = 4096;
        let (symbols, strings) = (self.value(DT_SYMTAB)?, self.value(DT_STRTAB)?);
        let strings_size = self.value(DT_STRSZ)?;
        let pointers = [DT_SYMTAB, DT_STRTAB, DT_HASH, DT_GNU_HASH].map(|tag| self.value(tag));
        let lowest = pointers.into_iter().flatten().min()?;
        let first = self.binary.segments.first()?.address;
        let highest_bias = lowest.checked_sub(first)? / PAGE * PAGE;
        let fits = |bias: &u64| {
            let head = self.binary.read_address(symbols - bias, 48);
            let text = self.binary.read_address(strings - bias, 2);
            head.zip(text).is_some_and(|(head, text)| {
                head.starts_with(&[0; 24])
                    && head.iter().any(|&byte| byte != 0)
                    && u32_at(&head, 24).is_some_and(|name| u64::from(name) < strings_size)
                    && matches!(text[..], [0, b'!'..=b'~'])
            })
        };
        let biases = (0..4096).map_while(|pages| highest_bias.checked_sub(pages * PAGE));
        biases.into_iter().find(fits)
    }

    fn table(&self, tag: u64, size: u64) -> Option<Vec<u8>> {
        let size = size.min(LARGEST_DYNAMIC_TABLE);
        self.binary.read_address(self.address(tag)?, size)
    }

    fn symbols(&self) -> Option<RawSymbols> {
        let in_hash = || u32_at(&self.table(DT_HASH, 8)?, 4).map(u64::from);
        let count = in_hash().or_else(|| self.count_in_gnu_hash())?;
        Some(RawSymbols {
            entries: entries(&self.table(DT_SYMTAB, count * size_of::<Sym64<LE>>() as u64)?),
            strings: self.table(DT_STRTAB, self.value(DT_STRSZ)?)?,
        })
    }

    /// The last symbol ends the chain that starts last.
    fn count_in_gnu_hash(&self) -> Option<u64> {
        let table = self.table(DT_GNU_HASH, 16 << 20)?;
        let word = |index: usize| u32_at(&table, index * 4).map(|word| word as usize);
        let (bucket_count, first_hashed) = (word(0)?, word(1)?);
        let buckets = 4 + word(2)? * 2;
        let chains = buckets + bucket_count;
        let mut last = (buckets..chains).map_while(word).max()?;
        if last < first_hashed {
            return Some(first_hashed as u64);
        }
        while word(chains + last - first_hashed)? & 1 == 0 {
            last += 1;
        }
        Some(last as u64 + 1)
    }
}
