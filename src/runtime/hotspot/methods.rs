//! Methods, each copied once. Unloading a class leaves its addresses to others, so that empties the cache.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::offsets::Offsets;
use super::stream::Stream;
use crate::model::record::Symbol;
use crate::model::runtime::{Code, new_code_id};
use crate::model::text::printable_bytes;
use crate::runtime::memory::Reader;

const HAS_LINE_TABLE: u16 = 1;
const LONGEST_SYMBOL: u16 = 1024;
const LARGEST_LINE_TABLE: u64 = 1 << 14;
const MOST_CACHED: usize = 50_000;

#[derive(Debug)]
pub struct Method {
    id: u64,
    version: u32,
    /// Its addresses. Empty for a native method.
    pub bytecode: Range<u64>,
    class: Vec<u8>,
    name: Vec<u8>,
    source: Vec<u8>,
    line_table: Vec<u8>,
}

/// Code that the JVM has generated for its own purposes.
#[derive(Debug)]
pub struct Stub(u64, String);

#[derive(Default)]
pub struct Methods {
    by_address: FxHashMap<u64, Arc<Method>>,
    unloads: u64,
}

impl Methods {
    /// Takes a count that changes whenever a class has been unloaded.
    pub fn note_unloads(&mut self, count: u64) {
        if std::mem::replace(&mut self.unloads, count) != count
            || self.by_address.len() > MOST_CACHED
        {
            self.by_address.clear();
        }
    }

    /// For one that has been redefined.
    pub fn forget(&mut self, address: u64) {
        self.by_address.remove(&address);
    }

    pub fn get(&mut self, at: &Offsets, memory: &mut Reader, address: u64) -> Option<Arc<Method>> {
        if let Some(known) = self.by_address.get(&address) {
            return Some(known.clone());
        }
        let method = Arc::new(Method::copy(at, memory, address)?);
        self.by_address.insert(address, method.clone());
        Some(method)
    }
}

impl Method {
    fn copy(at: &Offsets, memory: &mut Reader, address: u64) -> Option<Self> {
        let constant = memory.pointer(address, at.method_constant)?;
        let pool = memory.pointer(constant, at.constant_pool)?;
        let class = memory.pointer(pool, at.pool_holder)?;
        // Garbage doesn't lead round in a circle. A redefined method's pool is no longer its class's.
        let current_pool = memory.pointer(class, at.class_pool)?;
        (memory.word(current_pool, at.pool_holder)? == class).then_some(())?;
        let name = memory.short(constant, at.constant_name)?;
        let source = memory.short(if at.version == 11 { class } else { pool }, at.source_file)?;
        let table =
            (at.constant_size).wrapping_add(memory.short(constant, at.constant_code_size)?.into());
        let size = 8 * u64::from(memory.int(constant, at.constant_words)? as u32);
        let table_size = match memory.short(constant, at.constant_flags)? & HAS_LINE_TABLE {
            0 => 0,
            _ => size.checked_sub(table)?.min(LARGEST_LINE_TABLE),
        };
        Some(Self {
            id: new_code_id(),
            version: at.version,
            bytecode: constant.checked_add(at.constant_size)?..constant.checked_add(table)?,
            class: class_name(at, memory, class)?,
            name: pooled_symbol(at, memory, pool, name.into())?,
            source: pooled_symbol(at, memory, pool, source.into()).unwrap_or_default(),
            line_table: memory.bytes(constant, table, table_size as usize)?,
        })
    }
}

pub fn class_name(at: &Offsets, memory: &mut Reader, class: u64) -> Option<Vec<u8>> {
    let name = memory.pointer(class, at.class_name)?;
    symbol(at, memory, name)
}

pub fn pooled_symbol(at: &Offsets, memory: &mut Reader, pool: u64, index: u64) -> Option<Vec<u8>> {
    let address = memory
        .pointer(pool, at.pool_size.wrapping_add(8 * index))
        .filter(|_| index != 0)?;
    symbol(at, memory, address & !1)
}

fn symbol(at: &Offsets, memory: &mut Reader, address: u64) -> Option<Vec<u8>> {
    let length = memory.short(address, at.symbol_length)?.min(LONGEST_SYMBOL);
    memory.bytes(address, at.symbol_body, length.into())
}

/// As the language spells it. A generated class loses the number and the address that make it unique.
pub fn class_in_words(name: &[u8]) -> String {
    let name = printable_bytes(name);
    let end = [
        name.find("+0x"),
        name.find("/0x"),
        name.find("$$Lambda").map(|it| it + "$$Lambda".len()),
    ];
    name[..end.into_iter().flatten().min().unwrap_or(name.len())].replace('/', ".")
}

impl Code for Method {
    fn id(&self) -> u64 {
        self.id
    }

    fn symbol(&self, index: i64) -> Symbol {
        let class = class_in_words(&self.class);
        let package = class.rfind('.').map_or("", |dot| &class[..=dot]);
        Symbol {
            name: format!("{class}.{}", printable_bytes(&self.name)),
            file: match &self.source[..] {
                [] => String::new(),
                source => package.replace('.', "/") + &printable_bytes(source),
            },
            line: Stream::new(self.version, self.line_table.iter().copied())
                .line(index)
                .unwrap_or(0),
        }
    }
}

impl Stub {
    pub fn new(name: &str) -> Self {
        Self(new_code_id(), name.to_owned())
    }
}

impl Code for Stub {
    fn id(&self) -> u64 {
        self.0
    }

    fn symbol(&self, _: i64) -> Symbol {
        let name = self.1.clone();
        Symbol {
            name,
            ..Symbol::default()
        }
    }

    fn is_stub(&self) -> bool {
        true
    }
}
