//! Finds the scheduler's data by what it looks like, since a stripped program names none of it.

use std::ops::Range;

use memchr::memmem;
use rustc_hash::FxHashMap;

use crate::binary::Binary;
use crate::binary::bytes::u64_at;
use crate::runtime::ProcessMemory;
use crate::runtime::memory::Reader;

const LARGEST_SEGMENT: u64 = 1 << 30;
const CHUNK: u64 = 1 << 20;
/// A pointer to its name, one to its type, and its offset.
const FIELD_SIZE: u64 = 24;
const MOST_FIELDS: u64 = 200;
const LARGEST_G: u64 = 2048;
const MOST_REASONS: u64 = 100;
const MOST_GOROUTINES: u64 = 1 << 22;

/// The offsets in a `g`, and where those are.
pub struct Scheduler {
    /// The lowest address of its stack, and then the end.
    pub stack: u64,
    /// Its sp, its pc and itself.
    pub saved: u64,
    pub call_sp: u64,
    pub call_pc: u64,
    pub status: u64,
    pub id: u64,
    pub wait_since: u64,
    pub wait_reason: u64,
    pub creator: u64,
    /// Enough to take in all of those.
    pub size: usize,
    /// The array that `allgs` has, and its length.
    pub all: (u64, u64),
    pub reasons: Vec<String>,
}

/// A program's data in a process.
struct Data<'a> {
    /// Constants, which may share a segment with code, and then variables.
    all: Vec<Range<u64>>,
    variables: Vec<Range<u64>>,
    memory: &'a dyn ProcessMemory,
}

impl Data<'_> {
    /// The first answer for any chunk. Chunks overlap a little.
    fn search<T>(
        &self,
        ranges: &[Range<u64>],
        mut look: impl FnMut(u64, &[u8]) -> Option<T>,
    ) -> Option<T> {
        let mut bytes = vec![0; CHUNK as usize + 64];
        let mut starts = ranges.iter().flat_map(|it| {
            it.clone()
                .step_by(CHUNK as usize)
                .map(|start| (start, it.end))
        });
        starts.find_map(|(start, end)| {
            let length = bytes.len().min((end - start) as usize);
            let length = self.memory.read(start, &mut bytes[..length]);
            look(start, &bytes[..length])
        })
    }

    /// The first answer for any three words of the variables.
    fn search_words<T>(&self, mut look: impl FnMut(u64, [u64; 3]) -> Option<T>) -> Option<T> {
        self.search(&self.variables, |start, bytes| {
            let words = |at: usize| {
                Some([
                    u64_at(bytes, at)?,
                    u64_at(bytes, at + 8)?,
                    u64_at(bytes, at + 16)?,
                ])
            };
            (0..bytes.len())
                .step_by(8)
                .find_map(|at| look(start + at as u64, words(at)?))
        })
    }

    /// From the type that the compiler keeps for reflection.
    fn fields_of_g(&self, reader: &mut Reader) -> Option<FxHashMap<String, u64>> {
        // A name has a byte of flags and one for its length.
        let name = self.search(&self.all, |start, bytes| {
            Some(start + memmem::find(bytes, b"\0\x0catomicstatus")? as u64)
        })?;
        let known = self.search(&self.all, |start, bytes| {
            Some(start + memmem::find(bytes, &name.to_le_bytes())? as u64)
        })?;
        let mut field = |address: u64| {
            let name = reader.pointer(address, 0)?;
            let length = reader.byte(name, 1)?;
            let name = String::from_utf8(reader.bytes(name, 2, length.into())?).ok()?;
            Some((name, reader.word(address, 16).filter(|&it| it < LARGEST_G)?))
        };
        let mut before = (0..MOST_FIELDS).map(|it| known.wrapping_sub(it * FIELD_SIZE));
        let first = before.find(|&it| field(it).is_none_or(|it| it.1 == 0))?;
        let mut fields = FxHashMap::default();
        for (name, offset) in
            (0..MOST_FIELDS).map_while(|it| field(first.wrapping_add(it * FIELD_SIZE)))
        {
            fields.entry(name).or_insert(offset);
        }
        Some(fields)
    }

    /// The only slice whose first element is a goroutine, which has a pointer to itself.
    fn all_goroutines(&self, reader: &mut Reader, saved: u64) -> Option<(u64, u64)> {
        self.search_words(|_, [array, length, capacity]| {
            (array % 8 == 0
                && array > MOST_GOROUTINES
                && (1..=capacity).contains(&length)
                && capacity <= MOST_GOROUTINES)
                .then_some(())?;
            let mut is_goroutine = |index| {
                Some(
                    reader
                        .pointer(array, 8 * index)
                        .is_some_and(|g| reader.word(g, saved + 16) == Some(g)),
                )
            };
            (is_goroutine(0)?
                && is_goroutine(length - 1)?
                && reader.word(array, 8 * (capacity - 1)).is_some())
            .then_some((array, length))
        })
    }

    /// An array of strings, of which the first is empty.
    fn reasons(&self, reader: &mut Reader) -> Option<Vec<String>> {
        const SECOND: &[u8] = b"GC assist marking";
        let table = self.search_words(|at, [first_length, text, length]| {
            let fits = first_length == 0 && length == SECOND.len() as u64;
            (fits && reader.bytes(text, 0, SECOND.len())? == SECOND).then_some(at.wrapping_sub(8))
        })?;
        let reason = |index: u64| {
            let (text, length) = (
                reader.word(table, 16 * index)?,
                reader.word(table, 16 * index + 8)?,
            );
            let bytes = reader.bytes(text, 0, length.min(64) as usize)?;
            Some(crate::model::text::printable_bytes(&bytes))
        };
        Some((0..MOST_REASONS).map_while(reason).collect())
    }
}

pub fn scheduler(binary: &Binary, bias: u64, memory: &dyn ProcessMemory) -> Option<Scheduler> {
    let moved = |address: u64, size: u64| {
        let start = address.wrapping_add(bias);
        start & !7..start.saturating_add(size.min(LARGEST_SEGMENT))
    };
    let mut segments = Vec::from_iter(binary.segments.iter());
    segments.sort_by_key(|it| it.executable);
    let variables = binary
        .sections
        .iter()
        .filter(|it| [".data", ".bss"].contains(&&*it.name));
    let data = Data {
        all: segments
            .iter()
            .map(|it| moved(it.address, it.file_size))
            .collect(),
        variables: variables.map(|it| moved(it.address, it.size)).collect(),
        memory,
    };
    let reader = &mut Reader::new(memory, &[]);
    let fields = data.fields_of_g(reader)?;
    let field = |name: &str| fields.get(name).copied();
    Some(Scheduler {
        stack: field("stack")?,
        saved: field("sched")?,
        call_sp: field("syscallsp")?,
        call_pc: field("syscallpc")?,
        status: field("atomicstatus")?,
        id: field("goid")?,
        wait_since: field("waitsince")?,
        wait_reason: field("waitreason")?,
        creator: field("gopc")?,
        size: field("gopc")? as usize + 8,
        all: data.all_goroutines(reader, field("sched")?)?,
        reasons: data.reasons(reader).unwrap_or_default(),
    })
}
