//! PHP's functions. A worker frees them after each request, so none is known by its address: every
//! use reads the names again, and equal names are one function.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::model::record::Symbol;
use crate::model::runtime::{Code, new_code_id};
use crate::model::text::printable_bytes;
use crate::runtime::memory::Reader;

/// In a `zend_function`, and for the first also in a `zend_class_entry`.
const NAME: u64 = 8;
const SCOPE: u64 = 16;
/// In a `zend_string`.
const STRING_TYPE: u64 = 4;
const STRING_LENGTH: u64 = 16;
const STRING_BYTES: u64 = 24;
const IS_STRING: u8 = 6;
const LONGEST_NAME: u64 = 1024;
/// Beyond this the cache is begun afresh.
const MOST_CACHED_BYTES: usize = 8 << 20;

#[derive(Debug)]
pub struct Function {
    id: u64,
    /// Its class, name and file, each with a null byte after it. Any may be empty.
    names: Arc<[u8]>,
}

#[derive(Default)]
pub struct Functions {
    by_names: FxHashMap<Arc<[u8]>, Arc<Function>>,
    bytes: usize,
    names: Vec<u8>,
}

impl Functions {
    /// `file` is a string, or 0 for an internal function.
    pub fn get(&mut self, memory: &mut Reader, function: u64, file: u64) -> Option<Arc<Function>> {
        let name = memory.word(function, NAME)?;
        // A file that a method includes has that method's scope.
        let class = match memory.word(function, SCOPE)? {
            scope if scope != 0 && name != 0 => memory.word(scope, NAME)?,
            _ => 0,
        };
        self.names.clear();
        for string in [class, name, file] {
            if string != 0 {
                append_string(memory, string, &mut self.names)?;
            }
            self.names.push(0);
        }
        if let Some(known) = self.by_names.get(&self.names[..]) {
            return Some(known.clone());
        }
        self.bytes += self.names.len() + 128;
        if self.bytes > MOST_CACHED_BYTES {
            (self.by_names, self.bytes) = Default::default();
        }
        let (id, names) = (new_code_id(), Arc::<[u8]>::from(&self.names[..]));
        let function = Arc::new(Function { id, names });
        (self.by_names).insert(function.names.clone(), function.clone());
        Some(function)
    }
}

/// Up to its first null byte, after which an anonymous class has its place of definition.
fn append_string(memory: &mut Reader, string: u64, names: &mut Vec<u8>) -> Option<()> {
    (memory.byte(string, STRING_TYPE)? & 0xf == IS_STRING).then_some(())?;
    let (start, length) = (names.len(), memory.word(string, STRING_LENGTH)?);
    names.resize(start + length.min(LONGEST_NAME) as usize, 0);
    memory.fill(string.wrapping_add(STRING_BYTES), &mut names[start..])?;
    names.truncate(memchr::memchr(0, &names[start..]).map_or(names.len(), |end| start + end));
    Some(())
}

impl Code for Function {
    fn id(&self) -> u64 {
        self.id
    }

    /// The instruction is the line itself.
    fn symbol(&self, line: i64) -> Symbol {
        let mut names = self.names.split(|&it| it == 0).map(printable_bytes);
        let [class, name, file] = [(); 3].map(|()| names.next().unwrap_or_default());
        let name = match &name {
            _ if name.is_empty() => "{main}",
            // From 8.4 on its name holds its whole path.
            _ if name.contains("{closure") => "{closure}",
            name => name,
        };
        let dot = if class.is_empty() { "" } else { "." };
        Symbol::in_script(&format!("{class}{dot}{name}"), file, line as u32)
    }
}
