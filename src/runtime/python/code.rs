//! Code objects, each copied once. One that is freed leaves its address to another, so each use checks
//! that it is still the same.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::objects::{Objects, Text};
use super::{lines, methods};
use crate::model::record::Symbol;
use crate::model::runtime::{Code, new_code_id};

const LARGEST_LINE_TABLE: u64 = 1 << 20;
/// Beyond this the cache is begun afresh.
const MOST_CACHED_BYTES: usize = 16 << 20;
const LARGEST_IDENTITY: usize = 128;

#[derive(Debug)]
pub struct PythonCode {
    id: u64,
    minor: u8,
    /// Its fields from the first line to the line table, which never change. From 3.12 on they
    /// include a serial number.
    identity: [u8; LARGEST_IDENTITY],
    /// Each with its address.
    name: (u64, Text),
    file: (u64, Text),
    /// Where `name` is not qualified.
    method_name: Option<Text>,
    first_line: i32,
    line_table: Vec<u8>,
}

#[derive(Default)]
pub struct CodeCache {
    /// Each with the moment at which it was last checked.
    by_address: FxHashMap<u64, (Arc<PythonCode>, u64)>,
    bytes: usize,
    /// `PyCode_Type`, once it has been seen.
    code_type: Option<u64>,
}

impl CodeCache {
    /// `None` if there is no code object at the address, which is that of this frame's.
    pub fn get(
        &mut self,
        objects: &mut Objects,
        frame: u64,
        address: u64,
    ) -> Option<Arc<PythonCode>> {
        let now = objects.memory.moment();
        let known = self.by_address.get_mut(&address);
        if let Some((code, _)) = known.as_ref().filter(|known| known.1 == now) {
            return Some(code.clone());
        }
        let (at, mut identity) = (objects.at, [0; LARGEST_IDENTITY]);
        let size = (at.code_lines + 8).checked_sub(at.code_first_line)? as usize;
        (objects.memory).fill(
            address.wrapping_add(at.code_first_line),
            identity.get_mut(..size)?,
        )?;
        let has_same_names = |code: &PythonCode, objects: &mut Objects| {
            [&code.name, &code.file]
                .iter()
                .all(|(string, text)| objects.has_text(*string, text))
        };
        if let Some((known, checked_at)) = known
            && known.identity == identity
            && (at.minor >= 12 || has_same_names(known, objects))
        {
            *checked_at = now;
            return Some(known.clone());
        }
        let kind = objects.type_of(address)?;
        (self.code_type == Some(kind) || objects.type_name(address)? == "code").then_some(())?;
        self.code_type = Some(kind);
        let code = Arc::new(PythonCode::copy(objects, frame, address, identity)?);
        self.bytes += size_of::<PythonCode>() + 256 + code.line_table.len();
        if self.bytes > MOST_CACHED_BYTES {
            (self.by_address, self.bytes) = Default::default();
        }
        self.by_address.insert(address, (code.clone(), now));
        Some(code)
    }
}

impl PythonCode {
    fn copy(
        objects: &mut Objects,
        frame: u64,
        address: u64,
        identity: [u8; LARGEST_IDENTITY],
    ) -> Option<Self> {
        let at = objects.at;
        let [name, file] = [at.code_name, at.code_file].map(|field| {
            let string = objects.memory.pointer(address, field)?;
            Some((string, objects.text(string)?))
        });
        let name = name?;
        let method_name =
            (at.minor <= 10).then(|| methods::qualified_name(objects, frame, address, name.0));
        let memory = &mut objects.memory;
        let table = memory.pointer(address, at.code_lines)?;
        let size = memory.word(table, at.object_size)?.min(LARGEST_LINE_TABLE);
        Some(Self {
            id: new_code_id(),
            minor: at.minor,
            identity,
            name,
            method_name: method_name.flatten(),
            file: file?,
            first_line: memory.int(address, at.code_first_line)?,
            line_table: memory.bytes_once(table, at.bytes_data, size as usize)?,
        })
    }

    /// The interpreter's own frame for finishing a call of a class, which no traceback shows.
    pub fn is_trampoline(&self) -> bool {
        self.file.1.is("__init__") && self.name.1.is("__init__")
    }
}

impl Code for PythonCode {
    fn id(&self) -> u64 {
        self.id
    }

    fn symbol(&self, instruction: i64) -> Symbol {
        let name = self.method_name.as_ref().unwrap_or(&self.name.1).decoded();
        let line = lines::line(self.minor, &self.line_table, self.first_line, instruction);
        Symbol::in_script(&name, self.file.1.decoded(), line.unwrap_or(0))
    }
}
