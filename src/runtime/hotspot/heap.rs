//! Java objects. The collector may be moving them, so each must turn out to have the expected class.

use rustc_hash::FxHashMap;

use super::methods::{class_name, pooled_symbol};
use super::offsets::Offsets;
use super::stream::Stream;
use super::tables::Tables;
use crate::model::text::printable;
use crate::runtime::memory::Reader;

const MOST_SUPERCLASSES: usize = 32;
const MOST_FIELDS: u32 = 256;
const LONGEST_STRING: i32 = 512;
/// In a compact header.
const CLASS_SHIFT: u32 = 42;

/// A class, and a field that it declares.
pub type Field = (&'static str, &'static str);

pub struct Heap {
    has_narrow_oops: bool,
    has_narrow_classes: bool,
    has_compact_headers: bool,
    /// The generational ZGC keeps an address in the upper bits of a reference.
    has_shifted_oops: bool,
    /// With the class that declares the field. Those are never unloaded.
    fields: FxHashMap<Field, (u64, u64)>,
}

impl Heap {
    pub fn new(at: &Offsets, memory: &mut Reader, tables: &Tables) -> Option<Self> {
        let names = [
            "UseCompressedOops",
            "UseCompressedClassPointers",
            "UseCompactObjectHeaders",
            "UseZGC",
            "ZGenerational",
        ];
        let [
            has_narrow_oops,
            has_narrow_classes,
            has_compact_headers,
            has_zgc,
            is_generational,
        ] = tables.flags(memory, names)?;
        Some(Self {
            has_narrow_oops,
            has_narrow_classes,
            has_compact_headers,
            has_shifted_oops: has_zgc && (is_generational || at.version >= 25),
            fields: FxHashMap::default(),
        })
    }

    /// The object of a reference outside the heap, which in 11 is the field itself.
    pub fn handle(&self, at: &Offsets, memory: &mut Reader, base: u64, offset: u64) -> Option<u64> {
        let word = memory.pointer(base, offset)?;
        match at.version {
            11 => Some(word),
            _ => memory.pointer(word, 0).map(|it| self.uncoloured(it)),
        }
    }

    fn uncoloured(&self, reference: u64) -> u64 {
        match (self.has_shifted_oops, cfg!(target_arch = "x86_64")) {
            (false, _) => reference,
            // One of four bits is set, and the address begins just above it.
            (true, true) => reference >> (13 + (reference >> 12).trailing_zeros().min(3)),
            (true, false) => reference >> 16,
        }
    }

    pub fn class_of(&self, at: &Offsets, memory: &mut Reader, object: u64) -> Option<u64> {
        let narrow = match (self.has_compact_headers, self.has_narrow_classes) {
            (true, _) => memory.word(object, 0)? >> CLASS_SHIFT,
            (false, true) => u64::from(memory.int(object, 8)? as u32),
            (false, false) => return memory.pointer(object, 8),
        };
        widened(memory, narrow, at.class_base, at.class_shift)
    }

    /// The address of an object's field. `None` if it is not of that class.
    pub fn field(
        &mut self,
        at: &Offsets,
        memory: &mut Reader,
        object: u64,
        field: Field,
    ) -> Option<u64> {
        let (mut class, known) = (
            self.class_of(at, memory, object)?,
            self.fields.get(&field).copied(),
        );
        for _ in 0..MOST_SUPERCLASSES {
            match known {
                Some((declarer, offset)) if declarer == class => {
                    return Some(object.wrapping_add(offset));
                }
                None if class_name(at, memory, class)? == field.0.as_bytes() => {
                    let offset = declared_offset(at, memory, class, field.1)?;
                    self.fields.insert(field, (class, offset));
                    return Some(object.wrapping_add(offset));
                }
                _ => class = memory.pointer(class, at.class_super)?,
            }
        }
        None
    }

    /// The object that a field refers to.
    pub fn follow(
        &mut self,
        at: &Offsets,
        memory: &mut Reader,
        object: u64,
        field: Field,
    ) -> Option<u64> {
        let address = self.field(at, memory, object, field)?;
        if !self.has_narrow_oops {
            return Some(self.uncoloured(memory.word(address, 0)?)).filter(|&it| it != 0);
        }
        let narrow = u64::from(memory.int(address, 0)? as u32);
        widened(memory, narrow, at.oop_base, at.oop_shift)
    }

    pub fn string(&mut self, at: &Offsets, memory: &mut Reader, string: u64) -> Option<String> {
        const STRING: &str = "java/lang/String";
        let coder = self.field(at, memory, string, (STRING, "coder"))?;
        let array = self.follow(at, memory, string, (STRING, "value"))?;
        let class = self.class_of(at, memory, array)?;
        (class_name(at, memory, class)? == b"[B").then_some(())?;
        let (length, data) = match (self.has_compact_headers, self.has_narrow_classes) {
            (true, _) => (8, 12),
            (false, true) => (12, 16),
            (false, false) => (16, if at.version >= 25 { 20 } else { 24 }),
        };
        let length = memory.int(array, length)?.clamp(0, LONGEST_STRING);
        let bytes = memory.bytes(array, data, length as usize)?;
        let text = match memory.byte(coder, 0)? {
            0 => String::from_iter(bytes.into_iter().map(char::from)),
            _ => String::from_utf16_lossy(&Vec::from_iter(
                bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes),
            )),
        };
        Some(printable(&text).into_owned())
    }
}

fn widened(memory: &mut Reader, narrow: u64, base: u64, shift: u64) -> Option<u64> {
    let distance = narrow
        .checked_shl(memory.int(shift, 0)? as u32)
        .filter(|_| narrow != 0)?;
    Some(memory.word(base, 0)?.wrapping_add(distance))
}

fn declared_offset(at: &Offsets, memory: &mut Reader, class: u64, name: &str) -> Option<u64> {
    /// Of the flags that each add a number to a field's entry.
    const OPTIONAL_PARTS: u32 = 0b1_0101;
    // An array's length comes before its elements.
    let table = memory.pointer(class, at.class_fields)?.wrapping_add(4);
    let mut fields = Vec::new();
    if at.version >= 21 {
        let mut stream = Stream::new(at.version, (0..).map_while(|it| memory.byte(table, it)));
        let (count, _injected) = (stream.number()?, stream.number()?);
        for _ in 0..count.min(MOST_FIELDS) {
            let [name, _signature, offset, _access, flags] = [(); 5].map(|()| stream.number());
            fields.push((name?, offset?));
            (0..(flags? & OPTIONAL_PARTS).count_ones())
                .try_for_each(|_| stream.number().map(drop))?;
        }
    } else {
        let count = u32::from(memory.short(class, at.class_field_count)?).min(MOST_FIELDS);
        for entry in (0..u64::from(count)).map(|it| table.wrapping_add(12 * it)) {
            fields.push((
                memory.short(entry, 2)?.into(),
                memory.int(entry, 8)? as u32 >> 2,
            ));
        }
    }
    let pool = memory.pointer(class, at.class_pool)?;
    let is_wanted = |it: &(u32, u32)| {
        pooled_symbol(at, memory, pool, it.0.into()).is_some_and(|it| it == name.as_bytes())
    };
    fields
        .into_iter()
        .find(is_wanted)
        .map(|(_, offset)| offset.into())
}
