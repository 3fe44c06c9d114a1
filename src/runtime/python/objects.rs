//! Strings, dictionaries, sets and attributes. Any of them may be garbage, or change while it is read.

use super::versions::Offsets;
use crate::binary::bytes::u64_at;
use crate::model::text::printable;
use crate::runtime::memory::Reader;

/// In characters. The rest of a name or a path is dropped.
const LONGEST_STRING: u64 = 1024;
const LONGEST_TYPE_NAME: usize = 64;
const MOST_ENTRIES: u64 = 1 << 20;
const INLINE_VALUES: u64 = 1 << 2;
const MANAGED_DICT: u64 = 1 << 4;
const IS_STRING: u64 = 1 << 28;
const IS_DICT: u64 = 1 << 29;

/// One process's objects at one moment.
pub struct Objects<'a> {
    pub at: &'a Offsets,
    pub memory: Reader<'a>,
}

/// A string's characters as they are stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Text {
    width: usize,
    bytes: Vec<u8>,
}

/// A dictionary's keys: a hash table of indices, and then the entries.
struct Keys {
    slots: u64,
    /// The offsets of the two.
    table: u64,
    start: u64,
    count: u64,
    /// A dictionary that holds only strings leaves their hashes out.
    has_hashes: bool,
}

pub struct DictEntry {
    pub key: u64,
    pub value: u64,
}

impl Text {
    pub fn decoded(&self) -> String {
        let code_point = |unit: &[u8]| {
            unit.iter()
                .rfold(0, |code, &byte| code << 8 | u32::from(byte))
        };
        let characters = self
            .bytes
            .chunks(self.width)
            .map(code_point)
            .map(char::from_u32);
        let text =
            String::from_iter(characters.map(|it| it.unwrap_or(char::REPLACEMENT_CHARACTER)));
        printable(&text).into_owned()
    }

    pub fn is(&self, ascii: &str) -> bool {
        self.width == 1 && self.bytes == ascii.as_bytes()
    }
}

impl Objects<'_> {
    pub fn type_of(&mut self, object: u64) -> Option<u64> {
        self.memory.pointer(object, self.at.object_type)
    }

    pub fn type_flags(&mut self, object: u64) -> Option<u64> {
        let kind = self.type_of(object)?;
        self.memory.word(kind, self.at.type_flags)
    }

    pub fn type_name(&mut self, object: u64) -> Option<String> {
        let kind = self.type_of(object)?;
        let name = self.memory.pointer(kind, self.at.type_name)?;
        self.memory.c_string(name, LONGEST_TYPE_NAME)
    }

    /// Where a string's characters are, how wide each is, and how many bytes of them are wanted.
    fn characters(&mut self, string: u64) -> Option<(u64, usize, usize)> {
        // The free-threaded 3.14 gives the flag for interning a byte of its own.
        let shift = if self.at.is_free_threaded && self.at.minor >= 14 {
            8
        } else {
            2
        };
        let state = self.memory.int(string, self.at.string_state)? >> shift;
        let (width, is_compact, is_ascii) = (state as usize & 7, state & 8 != 0, state & 16 != 0);
        let length = self
            .memory
            .word(string, self.at.object_size)?
            .min(LONGEST_STRING);
        let start = match (is_compact, is_ascii) {
            (true, true) => string.wrapping_add(self.at.string_data),
            (true, false) => string.wrapping_add(self.at.wide_string_data),
            (false, _) => self.memory.pointer(string, self.at.wide_string_data)?,
        };
        matches!(width, 1 | 2 | 4).then_some((start, width, length as usize * width))
    }

    pub fn text(&mut self, string: u64) -> Option<Text> {
        (self.type_flags(string)? & IS_STRING != 0).then_some(())?;
        let (start, width, size) = self.characters(string)?;
        let mut bytes = vec![0; size];
        self.memory.fill(start, &mut bytes)?;
        Some(Text { width, bytes })
    }

    /// Cheaper than reading it again.
    pub fn has_text(&mut self, string: u64, text: &Text) -> bool {
        let found = self.characters(string);
        let Some((start, ..)) = found.filter(|it| (it.1, it.2) == (text.width, text.bytes.len()))
        else {
            return false;
        };
        let mut buffer = [0; 64];
        (text
            .bytes
            .chunks(buffer.len())
            .zip((0..).step_by(buffer.len())))
        .all(|(part, at)| {
            let read = &mut buffer[..part.len()];
            self.memory.fill(start.wrapping_add(at), read).is_some() && read == part
        })
    }

    fn keys(&mut self, keys: u64) -> Option<Keys> {
        let memory = &mut self.memory;
        let (slots, table, has_hashes) = match self.at.minor {
            ..=10 => (memory.word(keys, 8)?, 40, true),
            _ => (
                1u64.checked_shl(memory.byte(keys, 8)?.into())?,
                32,
                memory.byte(keys, 10)? == 0,
            ),
        };
        (1..=MOST_ENTRIES).contains(&slots).then_some(())?;
        let index_size = [0xff, 0xffff]
            .iter()
            .fold(1, |size, &most| size << u8::from(slots > most));
        Some(Keys {
            slots,
            table,
            start: table + slots * index_size,
            count: memory.word(keys, table - 8)?,
            has_hashes,
        })
    }

    /// The value for an integer, in a dictionary that may be large.
    pub fn numbered_item(&mut self, dict: u64, number: u64) -> Option<u64> {
        const HASH_MODULUS: u64 = (1 << 61) - 1;
        const MOST_PROBES: usize = 64;
        (self.type_flags(dict)? & IS_DICT != 0).then_some(())?;
        let address = self.memory.pointer(dict, self.at.dict_keys)?;
        let keys = self.keys(address).filter(|keys| keys.has_hashes)?;
        let (hash, size) = (
            number % HASH_MODULUS,
            (keys.start - keys.table) / keys.slots,
        );
        let (mut slot, mut perturb, unused_bits) = (hash, hash, 32 - 8 * size);
        for _ in 0..MOST_PROBES {
            let index = self
                .memory
                .int(address, keys.table + slot % keys.slots * size)?;
            match index << unused_bits >> unused_bits {
                -1 => break,
                index @ 0.. => {
                    let entry = keys.start + 24 * index as u64;
                    if self.memory.word(address, entry)? == hash {
                        return self.memory.pointer(address, entry + 16);
                    }
                }
                _removed => {}
            }
            perturb >>= 5;
            slot = slot.wrapping_mul(5).wrapping_add(perturb + 1);
        }
        None
    }

    /// The entries of a dictionary's keys, whose values may be kept apart.
    fn entries(&mut self, keys: u64, values: Option<u64>) -> Option<Vec<DictEntry>> {
        let Keys {
            count,
            start,
            has_hashes,
            ..
        } = self.keys(keys)?;
        let size = if has_hashes { 24 } else { 16 };
        let bytes = self
            .memory
            .bytes_once(keys, start, count.min(MOST_ENTRIES) as usize * size)?;
        // From 3.13 on the array of values begins with its capacity.
        let (first_value, capacity) = match values {
            Some(values) if self.at.minor >= 13 => (8, self.memory.byte(values, 0)?.into()),
            _ => (0, usize::MAX),
        };
        let entries = bytes
            .chunks(size)
            .take(capacity)
            .zip(0..)
            .filter_map(|(entry, index)| {
                let value = match values {
                    Some(values) => self.memory.word(values, first_value + 8 * index)?,
                    None => u64_at(entry, size - 8)?,
                };
                let key = u64_at(entry, size - 16)?;
                (key != 0 && value != 0).then_some(DictEntry { key, value })
            });
        Some(entries.collect())
    }

    pub fn dict_entries(&mut self, dict: u64) -> Option<Vec<DictEntry>> {
        (self.type_flags(dict)? & IS_DICT != 0).then_some(())?;
        let keys = self.memory.pointer(dict, self.at.dict_keys)?;
        let values = self.memory.pointer(dict, self.at.dict_values);
        self.entries(keys, values)
    }

    fn find(&mut self, entries: Vec<DictEntry>, name: &str) -> Option<u64> {
        let (width, bytes) = (1, name.as_bytes().to_vec());
        let name = Text { width, bytes };
        Some(
            entries
                .iter()
                .find(|it| self.has_text(it.key, &name))?
                .value,
        )
    }

    pub fn item(&mut self, dict: u64, name: &str) -> Option<u64> {
        let entries = self.dict_entries(dict)?;
        self.find(entries, name)
    }

    /// A variable of a module that has been imported.
    pub fn global(&mut self, interpreter: u64, module: &str, name: &str) -> Option<u64> {
        let modules = self
            .memory
            .pointer(interpreter, self.at.interpreter_modules)?;
        let module = self.item(modules, module)?;
        let dict = self.memory.pointer(module, self.at.object_size)?;
        self.item(dict, name)
    }

    /// An attribute that an instance of a class has itself.
    pub fn attribute(&mut self, object: u64, name: &str) -> Option<u64> {
        let (kind, flags) = (self.type_of(object)?, self.type_flags(object)?);
        let before =
            |memory: &mut Reader, words: u64| memory.pointer(object, (8 * words).wrapping_neg());
        let memory = &mut self.memory;
        let (values, dict) = match self.at.minor {
            _ if flags & MANAGED_DICT == 0 || self.at.minor <= 10 => {
                let offset = memory.pointer(kind, self.at.type_dict_offset)?;
                (None, memory.pointer(object, offset))
            }
            11 => (before(memory, 4), before(memory, 3)),
            12 => match before(memory, 3)? {
                tagged if tagged & 1 == 1 => (Some(tagged.wrapping_add(1)), None),
                dict => (None, Some(dict)),
            },
            _ => {
                let inline = object.wrapping_add(self.at.object_size);
                let is_valid = flags & INLINE_VALUES != 0 && memory.byte(inline, 3)? != 0;
                let words = if self.at.is_free_threaded { 1 } else { 3 };
                (is_valid.then_some(inline), before(memory, words))
            }
        };
        let entries = match values {
            Some(_) => {
                let keys = self.memory.pointer(kind, self.at.type_cached_keys)?;
                self.entries(keys, values)?
            }
            None => self.dict_entries(dict?)?,
        };
        self.find(entries, name)
    }

    pub fn set_members(&mut self, set: u64) -> Option<Vec<u64>> {
        let slots = self.memory.word(set, self.at.set_mask)?.min(MOST_ENTRIES) + 1;
        let table = self.memory.pointer(set, self.at.set_table)?;
        let bytes = self.memory.bytes_once(table, 0, slots as usize * 16)?;
        // A member that was removed leaves a hash of -1.
        let members = bytes
            .chunks(16)
            .filter(|slot| u64_at(slot, 8) != Some(u64::MAX));
        Some(
            members
                .filter_map(|slot| u64_at(slot, 0).filter(|&key| key != 0))
                .collect(),
        )
    }
}
