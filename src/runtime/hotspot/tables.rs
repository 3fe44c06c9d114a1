//! Reads the tables of fields, types, constants and flags. The JVM fills them in as it starts.

use rustc_hash::FxHashMap;

use super::Exports;
use crate::runtime::memory::Reader;

const MOST_ENTRIES: u64 = 4096;
const LONGEST_NAME: usize = 128;

/// By `Type::field` its offset, or a static one's address; by a type its size; by a constant its value.
pub struct Tables(FxHashMap<String, u64>);

impl Tables {
    pub fn read(memory: &mut Reader, exports: &Exports, bias: u64) -> Option<Self> {
        let export = |memory: &mut Reader, name: &str| memory.word(bias, *exports.0.get(name)?);
        let mut all = FxHashMap::default();
        for (table, columns) in [
            (
                "Struct",
                &["TypeName", "FieldName", "IsStatic", "Offset", "Address"][..],
            ),
            ("Type", &["TypeName", "Size"]),
            ("IntConstant", &["Name", "Value"]),
        ] {
            let first = export(memory, &format!("{table}s"))?;
            let stride = export(memory, &format!("{table}EntryArrayStride"))?;
            let column = |name| export(memory, &format!("{table}Entry{name}Offset"));
            let columns = columns.iter().map(column).collect::<Option<Vec<u64>>>()?;
            for entry in (0..MOST_ENTRIES).map(|it| first.wrapping_add(it.wrapping_mul(stride))) {
                let Some(name) = name_at(memory, entry, columns[0]) else {
                    break;
                };
                let (name, value) = match columns[1..] {
                    [field, is_static, offset, address] => {
                        let column = if memory.int(entry, is_static)? == 0 {
                            offset
                        } else {
                            address
                        };
                        let field = name_at(memory, entry, field)?;
                        (format!("{name}::{field}"), memory.word(entry, column)?)
                    }
                    _ if table == "Type" => (name, memory.word(entry, columns[1])?),
                    _ => (name, i64::from(memory.int(entry, columns[1])?) as u64),
                };
                all.insert(name, value);
            }
        }
        Some(Self(all))
    }

    /// Fields move between versions, so several names may be given, with `|` between them.
    pub fn get(&self, names: &str) -> Option<u64> {
        names.split('|').find_map(|name| self.0.get(name).copied())
    }

    /// Whether each of these boolean flags is set.
    pub fn flags<const N: usize>(
        &self,
        memory: &mut Reader,
        names: [&str; N],
    ) -> Option<[bool; N]> {
        let first = memory.pointer(self.get("JVMFlag::flags")?, 0)?;
        let count = memory
            .word(self.get("JVMFlag::numFlags")?, 0)?
            .min(MOST_ENTRIES);
        let [size, name, value] =
            ["JVMFlag", "JVMFlag::_name", "JVMFlag::_addr"].map(|it| self.get(it));
        let mut values = [false; N];
        for index in 0..count {
            let flag = first.wrapping_add(index.wrapping_mul(size?));
            let name = name_at(memory, flag, name?).unwrap_or_default();
            if let Some(place) = names.iter().position(|it| *it == name) {
                let value = memory.pointer(flag, value?)?;
                values[place] = memory.byte(value, 0)? != 0;
            }
        }
        Some(values)
    }

    /// The address of one of the counters that `jstat` shows, unless they are switched off.
    pub fn counter(&self, memory: &mut Reader, name: &str) -> Option<u64> {
        const LARGEST: u64 = 1 << 20;
        // The name follows a header whose last field leads to the value.
        const HEADER: usize = 20;
        let [start, top] =
            ["PerfMemory::_start", "PerfMemory::_top"].map(|it| memory.pointer(self.get(it)?, 0));
        let bytes =
            memory.bytes_once(start?, 0, top?.checked_sub(start?)?.min(LARGEST) as usize)?;
        let entry =
            memchr::memmem::find(&bytes, format!("{name}\0").as_bytes())?.checked_sub(HEADER)?;
        let value = crate::binary::bytes::u32_at(&bytes, entry + HEADER - 4)?;
        Some(start?.wrapping_add(entry as u64 + u64::from(value)))
    }
}

pub fn name_at(memory: &mut Reader, base: u64, offset: u64) -> Option<String> {
    let name = memory.pointer(base, offset)?;
    memory.c_string(name, LONGEST_NAME)
}
