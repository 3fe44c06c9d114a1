//! Tagged words, arrays and strings. The collector may be in the middle of moving any of them.

use rustc_hash::FxHashMap;

use super::offsets::Offsets;
use crate::model::text::printable;
use crate::runtime::memory::Reader;

const MAP_TYPE: u64 = 12;
/// Of an array, after its length.
pub const ELEMENTS: u64 = 16;
const LARGEST_BYTE_ARRAY: i64 = 1 << 20;
const LONGEST_NAME: u64 = 1024;
const MOST_MAPS: usize = 4096;
/// No string that is made of others is followed further.
const DEEPEST_STRING: u32 = 6;

/// The bits of a string's type.
mod string {
    pub const FIRST_OTHER: u16 = 128;
    pub const REPRESENTATION: u16 = 7;
    pub const SEQUENTIAL: u16 = 0;
    pub const CONS: u16 = 1;
    pub const EXTERNAL: u16 = 2;
    pub const SLICED: u16 = 3;
    pub const ONE_BYTE: u16 = 8;
    pub const UNCACHED: u16 = 16;
}

/// By map. Only those of V8's own types are kept, since they are never freed.
#[derive(Default)]
pub struct MapTypes(FxHashMap<u64, u16>);

/// One process's objects at one moment. An object's address is given without its tag.
pub struct Objects<'a> {
    pub at: &'a Offsets,
    pub types: &'a mut MapTypes,
    pub memory: Reader<'a>,
}

/// Characters that lie together.
#[derive(Clone, Copy)]
pub struct Characters {
    pub address: u64,
    pub count: u64,
    pub is_wide: bool,
}

/// A strong or a weak reference.
pub fn untagged(word: u64) -> Option<u64> {
    (word & 1 == 1 && word > 4096).then_some(word & !3)
}

impl Objects<'_> {
    /// Where the object is now, and its type. One that has been moved has its new address for a map.
    pub fn resolve(&mut self, word: u64) -> Option<(u64, u16)> {
        const FIRST_PROGRAM_TYPE: u16 = 1024;
        let mut object = untagged(word)?;
        let mut map = self.memory.word(object, 0)?;
        if map & 1 == 0 {
            (object, map) = (map, self.memory.word(map, 0)?);
        }
        if let Some(&kind) = self.types.0.get(&map) {
            return Some((object, kind));
        }
        let kind = self.memory.short(untagged(map)?, MAP_TYPE)?;
        // A map's own map is its own map.
        let meta = self.memory.word(untagged(map)?, 0)?;
        if kind < FIRST_PROGRAM_TYPE && self.types.0.len() < MOST_MAPS {
            (self.memory.word(untagged(meta)?, 0)? == meta).then_some(())?;
            self.types.0.insert(map, kind);
        }
        Some((object, kind))
    }

    pub fn field(&mut self, object: u64, offset: u64) -> Option<(u64, u16)> {
        let word = self.memory.word(object, offset)?;
        self.resolve(word)
    }

    pub fn typed(&mut self, object: u64, offset: u64, kind: u16) -> Option<u64> {
        self.field(object, offset)
            .filter(|it| it.1 == kind)
            .map(|it| it.0)
    }

    pub fn small_integer(&mut self, object: u64, offset: u64) -> Option<i64> {
        let word = self.memory.word(object, offset)?;
        (word as u32 == 0).then_some(word as i64 >> 32)
    }

    pub fn length(&mut self, array: u64) -> Option<i64> {
        self.small_integer(array, 8)
    }

    /// The contents of the byte array that a field refers to.
    pub fn byte_array(&mut self, object: u64, offset: u64) -> Option<Vec<u8>> {
        let (array, kind) = self.field(object, offset)?;
        let length = self
            .length(array)
            .filter(|it| (0..LARGEST_BYTE_ARRAY).contains(it))?;
        (self.at.types.byte_arrays.contains(&kind))
            .then(|| self.memory.bytes(array, ELEMENTS, length as usize))?
    }

    pub fn string_length(&mut self, (string, kind): (u64, u16)) -> Option<u64> {
        (kind < string::FIRST_OTHER).then(|| self.memory.int(string, 12)?.try_into().ok())?
    }

    /// Adds the parts of a string.
    pub fn characters(
        &mut self,
        object: (u64, u16),
        depth: u32,
        parts: &mut Vec<Characters>,
    ) -> Option<()> {
        let (count, (string, kind)) = (self.string_length(object)?, object);
        let is_wide = kind & string::ONE_BYTE == 0;
        let address = match kind & string::REPRESENTATION {
            _ if count == 0 => return Some(()),
            _ if depth > DEEPEST_STRING => return None,
            string::SEQUENTIAL => string.wrapping_add(16),
            string::EXTERNAL if kind & string::UNCACHED == 0 => self.memory.pointer(string, 24)?,
            // The embedder's object has a pointer and a length, after V8's own fields.
            string::EXTERNAL => {
                let resource = self.memory.pointer(string, 16)?;
                let length = (16..48)
                    .step_by(8)
                    .find(|&at| self.memory.word(resource, at) == Some(count))?;
                self.memory.pointer(resource, length - 8)?
            }
            representation => {
                let first = self.field(string, 16)?;
                self.characters(first, depth + 1, parts)?;
                if representation == string::CONS {
                    let second = self.field(string, 24)?;
                    self.characters(second, depth + 1, parts)?;
                } else if representation == string::SLICED {
                    let (skipped, whole) =
                        (self.small_integer(string, 24)? as u64, parts.last_mut()?);
                    whole.address = whole
                        .address
                        .wrapping_add(skipped << u8::from(whole.is_wide));
                    whole.count = count;
                }
                return Some(());
            }
        };
        parts.push(Characters {
            address,
            count,
            is_wide,
        });
        Some(())
    }

    /// The string that a field refers to, safe to print.
    pub fn text(&mut self, object: u64, offset: u64) -> Option<String> {
        let (string, mut parts, mut units) = (self.field(object, offset)?, Vec::new(), Vec::new());
        self.characters(string, 0, &mut parts)?;
        for part in parts {
            let count = part.count.min(LONGEST_NAME - units.len() as u64) as usize;
            let bytes = self
                .memory
                .bytes(part.address, 0, count << u8::from(part.is_wide))?;
            match part.is_wide {
                true => units.extend(bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes)),
                false => units.extend(bytes.into_iter().map(u16::from)),
            }
        }
        Some(printable(&String::from_utf16_lossy(&units)).into_owned())
    }
}
