//! Methods and blocks, each copied once. One that is freed leaves its address to another, so each use
//! checks that it is still the same.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::objects::{Imemo, Objects};
use super::{classes, lines};
use crate::model::record::Symbol;
use crate::model::runtime::{Code, new_code_id};
use crate::model::text::printable_bytes;

const ISEQ_BODY: u64 = 16;
/// In a body.
const SIZE: u64 = 4;
const ENCODED: u64 = 8;
const PATH: u64 = 64;
const BASE_LABEL: u64 = 72;
const LABEL: u64 = 80;
/// From the path on: the labels, the place in the source, and the tables of lines.
const IDENTITY_SIZE: usize = 80;
/// In a method's entry, and then in its definition.
const DEFINITION: u64 = 16;
const OWNER: u64 = 32;
const ORIGINAL_ID: u64 = 32;
const SERIAL: u64 = 40;
const VM_METHOD_TYPE_ISEQ: u8 = 0;
/// A longer sequence has no lines.
const MOST_WORDS: usize = 1 << 18;
/// Beyond this the cache is begun afresh.
const MOST_CACHED_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub struct RubyCode {
    id: u64,
    /// `None` for a method that is written in C.
    identity: Option<[u8; IDENTITY_SIZE]>,
    /// Such as `block in total`, with `total` as its base.
    label: Vec<u8>,
    base_label: Vec<u8>,
    class: Option<Vec<u8>>,
    path: Vec<u8>,
    /// The address of its instructions, and their number of words.
    encoded: (u64, usize),
    line_index: Vec<u8>,
    line_entries: Vec<u8>,
}

#[derive(Default)]
pub struct CodeCache {
    /// By the sequence's address, or 0, and by the method's serial number, which is never used again.
    /// Each has the moment at which it was last checked.
    known: FxHashMap<(u64, Option<u64>), (Arc<RubyCode>, u64)>,
    bytes: usize,
}

impl CodeCache {
    /// `method` is the entry of the method that the sequence is, or is a part of.
    pub fn sequence(
        &mut self,
        objects: &mut Objects,
        iseq: u64,
        method: Option<u64>,
    ) -> Option<Arc<RubyCode>> {
        // A block that `define_method` has made a method of keeps the label of where it was written.
        let definition = method.and_then(|it| objects.memory.pointer(it, DEFINITION));
        let serial = definition
            .filter(|&it| {
                objects.memory.byte(it, 0).map(|it| it & 0xf) == Some(VM_METHOD_TYPE_ISEQ)
            })
            .and_then(|it| objects.memory.word(it, SERIAL));
        let (now, known) = (objects.memory.moment(), self.known.get_mut(&(iseq, serial)));
        if let Some((code, _)) = known.as_ref().filter(|known| known.1 == now) {
            return Some(code.clone());
        }
        objects.is_imemo(iseq, Imemo::Iseq).then_some(())?;
        let (body, mut identity) = (objects.memory.pointer(iseq, ISEQ_BODY)?, [0; IDENTITY_SIZE]);
        (objects.memory).fill(body.wrapping_add(PATH), &mut identity)?;
        let encoded = (
            objects.memory.word(body, ENCODED)?,
            objects.memory.int(body, SIZE)? as u32 as usize,
        );
        let (label, path) = (label(objects, body, LABEL)?, path(objects, body)?);
        if let Some((known, checked_at)) = known
            && (known.identity, known.encoded) == (Some(identity), encoded)
            && (&known.label, &known.path) == (&label, &path)
        {
            *checked_at = now;
            return Some(known.clone());
        }
        let (line_index, line_entries) = line_tables(objects, body, encoded.1).unwrap_or_default();
        let code = RubyCode {
            id: new_code_id(),
            identity: Some(identity),
            base_label: self::label(objects, body, BASE_LABEL)?,
            class: serial.and(method).and_then(|it| owner(objects, it)),
            label,
            path,
            encoded,
            line_index,
            line_entries,
        };
        Some(self.add((iseq, serial), code, now))
    }

    pub fn c_method(&mut self, objects: &mut Objects, method: u64) -> Option<Arc<RubyCode>> {
        let definition = objects.memory.pointer(method, DEFINITION)?;
        let key = (0, Some(objects.memory.word(definition, SERIAL)?));
        if let Some((known, _)) = self.known.get(&key) {
            return Some(known.clone());
        }
        let id = objects.memory.word(definition, ORIGINAL_ID)?;
        let label = objects.name_of(id).unwrap_or(b"<C method>".to_vec());
        let code = RubyCode {
            id: new_code_id(),
            class: owner(objects, method),
            base_label: label.clone(),
            label,
            ..RubyCode::default()
        };
        Some(self.add(key, code, 0))
    }

    fn add(&mut self, key: (u64, Option<u64>), code: RubyCode, now: u64) -> Arc<RubyCode> {
        self.bytes += size_of::<RubyCode>() + 256 + code.line_index.len() + code.line_entries.len();
        if self.bytes > MOST_CACHED_BYTES {
            *self = Self::default();
        }
        let code = Arc::new(code);
        self.known.insert(key, (code.clone(), now));
        code
    }
}

fn label(objects: &mut Objects, body: u64, field: u64) -> Option<Vec<u8>> {
    let string = objects.memory.word(body, field)?;
    objects.string(string)
}

/// Where the path as it was given is not the real one, an array has both.
fn path(objects: &mut Objects, body: u64) -> Option<Vec<u8>> {
    let path = objects.memory.word(body, PATH)?;
    let [given, real] = [0, 1].map(|index| objects.item(path, index));
    ([real, given, Some(path)].into_iter()).find_map(|it| objects.string(it?))
}

/// A method that is defined at a script's top level belongs to `Object`, which says nothing.
fn owner(objects: &mut Objects, method: u64) -> Option<Vec<u8>> {
    let class = objects.memory.word(method, OWNER)?;
    classes::name(objects, class).filter(|name| name != b"Object")
}

fn line_tables(objects: &mut Objects, body: u64, words: usize) -> Option<(Vec<u8>, Vec<u8>)> {
    let (info, memory) = (
        body.wrapping_add(objects.at.body_instructions),
        &mut objects.memory,
    );
    let count = memory.int(info, 16)? as u32 as usize;
    (words.max(count) <= MOST_WORDS).then_some(())?;
    let index = match memory.word(info, 24)? {
        0 => Vec::new(),
        index => memory.bytes_once(index, 0, lines::index_size(words))?,
    };
    let entries = memory.pointer(info, 0)?;
    Some((
        index,
        memory.bytes_once(entries, 0, count * lines::ENTRY_SIZE)?,
    ))
}

impl RubyCode {
    /// A frame's pc is beyond the instruction that is executing. `None` if it is not in this code.
    pub fn position(&self, pc: u64) -> Option<i64> {
        let words = pc.wrapping_sub(self.encoded.0) / 8;
        (words <= self.encoded.1 as u64).then_some(words.saturating_sub(1) as i64)
    }
}

impl Code for RubyCode {
    fn id(&self) -> u64 {
        self.id
    }

    fn symbol(&self, position: i64) -> Symbol {
        let name = match (&self.class, self.label.strip_suffix(&self.base_label[..])) {
            (Some(class), Some(kind)) => [kind, class, b".", &self.base_label].concat(),
            _ => self.label.clone(),
        };
        let position = usize::try_from(position).ok();
        let line = position.and_then(|it| lines::line(&self.line_index, &self.line_entries, it));
        // RubyGems wraps its `require` so, to keep it out of warnings.
        let wrapped = (self.path.strip_prefix(b"<internal:")).filter(|it| it.starts_with(b"/"));
        let path = wrapped
            .and_then(|it| it.strip_suffix(b">"))
            .unwrap_or(&self.path);
        let [name, path] = [&name, path].map(printable_bytes);
        Symbol::in_script(&name, path, line.unwrap_or(0))
    }
}
