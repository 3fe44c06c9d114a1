//! Go's function table, `.gopclntab`, from Go 1.16 on. The runtime needs it, so it survives
//! stripping.

mod locate;
mod places;

use super::Binary;
use super::bytes::{string_at, u32_at, u64_at};

const TOPFRAME: u8 = 1;
const SPWRITE: u8 = 2;

/// Go 1.16 has no flags; these are the functions that later got them.
const ROOTS: [&str; 3] = ["goexit", "mstart", "rt0_go"];
const STACK_SWITCHES: [&str; 7] = [
    "asmcgocall",
    "gogo",
    "mcall",
    "morestack",
    "nanotime1",
    "systemstack",
    "walltime1",
];

/// The function table of a Go program.
pub struct GoTable {
    bytes: Vec<u8>,
    header: Header,
    /// What functions' addresses count from.
    text_start: u64,
    /// What the addresses of inlining trees count from.
    data_start: Option<u64>,
}

/// What the unwinder needs to know at one address of a Go function.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GoFrame {
    /// The function's first address.
    pub entry: u64,
    /// How far sp is below its value at the function's entry.
    pub sp_delta: u64,
    /// The function is the root of its stack (`TOPFRAME`).
    pub is_root: bool,
    /// The function moves sp to another stack (`SPWRITE`), so `sp_delta` may not hold.
    pub switches_stacks: bool,
}

/// The first release with each layout.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Version {
    Go116,
    Go118,
    Go120,
}

/// The table's header. The parts are offsets from its start.
struct Header {
    version: Version,
    instruction_size: u64,
    function_count: usize,
    names: usize,
    units: usize,
    files: usize,
    programs: usize,
    functions: usize,
}

/// A function's record, from the field after its address on.
#[derive(Clone, Copy)]
struct Function {
    start: u64,
    fields: usize,
}

/// Offsets of a [`Function`]'s fields.
#[derive(Clone, Copy)]
enum Field {
    Name = 0,
    SpProgram = 12,
    FileProgram = 16,
    LineProgram = 20,
    ProgramCount = 24,
    Unit = 28,
}

impl Header {
    const SIZE: u64 = 72;

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (version, instruction_size) = match *bytes.first_chunk()? {
            [magic, 0xff, 0xff, 0xff, 0, 0, size @ (1 | 4), 8] => match magic {
                0xfa => (Version::Go116, size),
                0xf0 => (Version::Go118, size),
                0xf1 => (Version::Go120, size),
                _ => return None,
            },
            _ => return None,
        };
        let word = |at| Some(u32::try_from(u64_at(bytes, at)?).ok()? as usize);
        let first_part = if version == Version::Go116 { 24 } else { 32 };
        let part = |index: usize| word(first_part + 8 * index);
        let parts = [part(0)?, part(1)?, part(2)?, part(3)?, part(4)?];
        let [names, units, files, programs, functions] = parts;
        (names >= 64 && parts.is_sorted()).then_some(Self {
            version,
            instruction_size: instruction_size.into(),
            function_count: word(8)?,
            names,
            units,
            files,
            programs,
            functions,
        })
    }
}

impl GoTable {
    /// `None` if this is no Go program.
    pub fn load(binary: &Binary) -> Option<Self> {
        locate::load(binary)
    }

    /// The frame at a link-time address.
    pub fn frame(&self, address: u64) -> Option<GoFrame> {
        let function = self.function(address)?;
        let program = self.field(function, Field::SpProgram)?;
        let sp_delta = self.value_at(function, program, address)?.into();
        let flags = match *self.bytes.get(self.last_word(function) + 1)? {
            0 if self.header.version == Version::Go116 => self.flags_by_name(function),
            flags => flags,
        };
        Some(GoFrame {
            entry: function.start,
            sp_delta,
            is_root: flags & TOPFRAME != 0,
            switches_stacks: flags & SPWRITE != 0,
        })
    }

    /// The name of the function that holds a link-time address.
    pub fn function_name(&self, address: u64) -> Option<&str> {
        self.name(self.field(self.function(address)?, Field::Name)?)
    }

    /// How many bytes the table occupies.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    fn flags_by_name(&self, function: Function) -> u8 {
        let name = self.function_name(function.start);
        match name.and_then(|name| name.strip_prefix("runtime.")) {
            Some(name) if ROOTS.contains(&name) => TOPFRAME,
            Some(name) if STACK_SWITCHES.contains(&name) => SPWRITE,
            _ => 0,
        }
    }

    /// The size of an address or an offset in the index and in a function's record.
    fn word_size(&self) -> usize {
        match self.header.version {
            Version::Go116 => 8,
            _ => 4,
        }
    }

    fn word(&self, at: usize) -> Option<u64> {
        match self.header.version {
            Version::Go116 => u64_at(&self.bytes, at),
            _ => u32_at(&self.bytes, at).map(u64::from),
        }
    }

    /// Whether all the functions would lie in code, if their addresses counted from `start`.
    fn fits_text_at(&self, binary: &Binary, start: u64) -> bool {
        let ends = [0, self.header.function_count]
            .map(|index| start.checked_add(self.word(self.index_entry(index))?));
        binary.segments.iter().any(|segment| {
            let holds = |end: u64| end.wrapping_sub(segment.address) <= segment.memory_size;
            segment.executable && ends.iter().all(|end| end.is_some_and(holds))
        })
    }

    /// The index has pairs of an address and a record's offset, and then the end address.
    fn index_entry(&self, index: usize) -> usize {
        self.header.functions + index * 2 * self.word_size()
    }

    fn start(&self, index: usize) -> Option<u64> {
        Some(
            self.word(self.index_entry(index))?
                .wrapping_add(self.text_start),
        )
    }

    fn function(&self, address: u64) -> Option<Function> {
        let (mut low, mut high) = (0, self.header.function_count);
        if !(self.start(low)?..self.start(high)?).contains(&address) {
            return None;
        }
        while high - low > 1 {
            let middle = low.midpoint(high);
            match self.start(middle)? <= address {
                true => low = middle,
                false => high = middle,
            }
        }
        let record = u32_at(&self.bytes, self.index_entry(low) + self.word_size())? as usize;
        Some(Function {
            start: self.start(low)?,
            fields: self.header.functions + record + self.word_size(),
        })
    }

    fn field(&self, function: Function, field: Field) -> Option<u32> {
        u32_at(&self.bytes, function.fields + field as usize)
    }

    /// Where the record's fixed part ends with four bytes: kind, flags, padding, count of data.
    fn last_word(&self, function: Function) -> usize {
        let has_start_line = self.header.version >= Version::Go120;
        function.fields + if has_start_line { 36 } else { 32 }
    }

    fn name(&self, offset: u32) -> Option<&str> {
        let name = string_at(&self.bytes, self.header.names + offset as usize);
        str::from_utf8(name).ok().filter(|name| !name.is_empty())
    }

    /// Runs a program of (change of value, length of code) pairs. A negative value means none.
    fn value_at(&self, function: Function, program: u32, address: u64) -> Option<u32> {
        let start = self.header.programs + program as usize;
        let mut bytes = self.bytes.get(start..).filter(|_| program != 0)?.iter();
        let (mut value, mut end) = (-1_i32, function.start);
        while end <= address {
            let change =
                varint(&mut bytes).filter(|&change| change != 0 || end == function.start)?;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            let length = varint(&mut bytes)?;
            if change == 0 && length == 0 {
                return None;
            }
            end = end.checked_add(u64::from(length) * self.header.instruction_size)?;
        }
        value.try_into().ok()
    }
}

fn varint(bytes: &mut std::slice::Iter<u8>) -> Option<u32> {
    let mut value = 0;
    for shift in (0..32).step_by(7) {
        let byte = bytes.next()?;
        value |= u32::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}
