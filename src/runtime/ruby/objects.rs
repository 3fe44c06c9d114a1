//! Ruby's strings, arrays and symbols. The type of each is checked, since the collector can move it.

use super::versions::Offsets;
use crate::runtime::memory::Reader;

/// The low five bits of an object's flags.
pub const T_CLASS: u64 = 0x02;
pub const T_MODULE: u64 = 0x03;
const T_STRING: u64 = 0x05;
pub const T_ARRAY: u64 = 0x07;
pub const T_HASH: u64 = 0x08;
const T_IMEMO: u64 = 0x1a;
/// Set in an array that holds its items itself, and in a string that doesn't.
const FL_USER1: u64 = 1 << 13;
const LONGEST_STRING: u64 = 1024;
/// The table of symbols is an array of arrays, in which each has its string and then itself.
const SYMBOLS_PER_ARRAY: u64 = 512;
/// An operator's id is its serial number. The others have theirs above four bits of scope.
const LAST_OPERATOR: u64 = 1023;

/// The kinds of internal object.
#[derive(Clone, Copy)]
pub enum Imemo {
    Svar = 2,
    MethodEntry = 6,
    Iseq = 7,
}

pub struct Objects<'a> {
    pub at: &'a Offsets,
    pub memory: Reader<'a>,
    pub vm: u64,
    /// Where `ruby_global_symbols` points to its table, if that has been found.
    pub symbols: Option<u64>,
}

impl Objects<'_> {
    /// `None` unless it is an object of this type.
    pub fn flags(&mut self, value: u64, kind: u64) -> Option<u64> {
        let flags = value
            .is_multiple_of(8)
            .then(|| self.memory.word(value, 0))?;
        flags.filter(|flags| flags & 0x1f == kind)
    }

    pub fn is_imemo(&mut self, value: u64, kind: Imemo) -> bool {
        (self.flags(value, T_IMEMO)).is_some_and(|flags| flags >> 12 & 0xf == kind as u64)
    }

    /// The address and the length of its bytes.
    fn place_of_string(&mut self, value: u64) -> Option<(u64, usize)> {
        let flags = self.flags(value, T_STRING)?;
        let (bytes, length) = match (flags & FL_USER1 != 0, self.at.minor) {
            (true, _) => (self.memory.word(value, 24)?, self.memory.word(value, 16)?),
            (false, 1) => (value.wrapping_add(16), flags >> 14 & 0x1f),
            (false, _) => (value.wrapping_add(24), self.memory.word(value, 16)?),
        };
        Some((bytes, length.min(LONGEST_STRING) as usize))
    }

    pub fn string(&mut self, value: u64) -> Option<Vec<u8>> {
        let (bytes, length) = self.place_of_string(value)?;
        self.memory.bytes(bytes, 0, length)
    }

    pub fn item(&mut self, array: u64, index: u64) -> Option<u64> {
        let flags = self.flags(array, T_ARRAY)?;
        let (items, length) = match (flags & FL_USER1 != 0, self.at.minor) {
            (true, 1) => (array.wrapping_add(16), flags >> 15 & 3),
            (true, _) => (array.wrapping_add(16), flags >> 15 & 0x7f),
            (false, _) => (self.memory.word(array, 32)?, self.memory.word(array, 16)?),
        };
        (index < length).then(|| self.memory.word(items, index.wrapping_mul(8)))?
    }

    pub fn name_of(&mut self, id: u64) -> Option<Vec<u8>> {
        let serial = if id > LAST_OPERATOR { id >> 4 } else { id };
        let table = self.memory.word(self.symbols?, 0)?;
        let part = self.item(table, serial / SYMBOLS_PER_ARRAY)?;
        let string = self.item(part, serial % SYMBOLS_PER_ARRAY * 2)?;
        self.string(string)
    }
}
