//! Functions and scripts, each copied once. They are known by their numbers, which neither a move nor
//! a later object at the same address can confuse.

use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::objects::{Characters, Objects};
use super::positions::Positions;
use super::source::SourceIndex;
use crate::model::record::Symbol;
use crate::model::runtime::{Code, new_code_id};
use crate::runtime::ProcessMemory;

// The fields of a `Script`, and of the `DebugInfo` that may stand in for it.
const SCRIPT_SOURCE: u64 = 8;
const SCRIPT_NAME: u64 = 16;
const SCRIPT_FIRST_LINE: u64 = 24;
const SCRIPT_ID: u64 = 64;
const DEBUG_INFO_SCRIPT: u64 = 24;
/// A scope with so many variables has their names in a table.
const FIRST_HASHED_COUNT: i64 = 75;
/// V8 never moves a larger object, so it can be read after the stop.
const LARGEST_MOVED: u64 = 256 << 10;
const LONGEST_SOURCE: u64 = 64 << 20;
const MOST_CACHED: usize = 100_000;
// In characters: of the scripts that one stop meets, and of all that are kept.
const MOST_UNINDEXED: u64 = 2 * LONGEST_SOURCE;
const MOST_INDEXED: u64 = 8 * LONGEST_SOURCE;

#[derive(Debug)]
pub struct Script {
    name: String,
    first_line: i64,
    index: OnceLock<SourceIndex>,
}

#[derive(Debug)]
pub struct Function {
    id: u64,
    name: String,
    /// A builtin has none.
    script: Option<Arc<Script>>,
    start: i64,
    /// Those of its bytecode.
    positions: OnceLock<Positions>,
}

/// Its number, and its length, which tells the scripts of two heaps apart.
type ScriptKey = (i64, u64);

#[derive(Default)]
pub struct Functions {
    scripts: FxHashMap<ScriptKey, Arc<Script>>,
    by_number: FxHashMap<(ScriptKey, i32), Arc<Function>>,
    builtins: FxHashMap<String, Arc<Function>>,
    unindexed: Vec<(Arc<Script>, Vec<Part>)>,
    unindexed_length: u64,
    indexed_length: u64,
}

/// Some of a script's text, with its bytes if they have been copied.
type Part = (Characters, Option<Vec<u8>>);

impl Functions {
    /// For a `JSFunction`.
    pub fn of_closure(&mut self, objects: &mut Objects, word: u64) -> Option<Arc<Function>> {
        // Its own map is not read: there are many, and the field survives a move.
        let closure = super::objects::untagged(word)?;
        let shared = objects.typed(closure, objects.at.function_shared, objects.at.types.shared)?;
        self.of_shared(objects, shared)
    }

    /// For a `SharedFunctionInfo`.
    pub fn of_shared(&mut self, objects: &mut Objects, shared: u64) -> Option<Arc<Function>> {
        let count = self.scripts.len() + self.by_number.len() + self.builtins.len();
        if count > MOST_CACHED || self.indexed_length > MOST_INDEXED {
            (
                self.scripts,
                self.by_number,
                self.builtins,
                self.indexed_length,
            ) = Default::default();
        }
        let (at, types) = (objects.at, &objects.at.types);
        let script = match objects.field(shared, at.shared_script)? {
            (info, kind) if kind == types.debug_info => {
                objects.typed(info, DEBUG_INFO_SCRIPT, types.script)
            }
            (script, kind) => (kind == types.script).then_some(script),
        };
        let Some(script) = script else {
            let builtin = self
                .builtins
                .entry(objects.text(shared, at.shared_name).unwrap_or_default());
            return Some(
                builtin
                    .or_insert_with_key(|name| Function::new(name.clone(), None, -1))
                    .clone(),
            );
        };
        let source = objects.field(script, SCRIPT_SOURCE)?;
        let script_key = (
            objects.small_integer(script, SCRIPT_ID)?,
            objects.string_length(source).unwrap_or(0),
        );
        let key = (script_key, objects.memory.int(shared, at.shared_literal)?);
        if let Some(known) = self.by_number.get(&key) {
            return Some(known.clone());
        }
        let script = self.script(objects, script, script_key)?;
        let Some(scope) = objects.typed(shared, at.shared_name, types.scope) else {
            // It is only now being compiled, and will have more to say.
            let name = objects.text(shared, at.shared_name).unwrap_or_default();
            return Some(Function::new(name, Some(script), -1));
        };
        let (name, start) = if key.1 == 0 {
            Default::default()
        } else {
            name_and_start(objects, scope)?
        };
        Some(
            self.by_number
                .entry(key)
                .or_insert(Function::new(name, Some(script), start))
                .clone(),
        )
    }

    fn script(
        &mut self,
        objects: &mut Objects,
        address: u64,
        key: ScriptKey,
    ) -> Option<Arc<Script>> {
        if let Some(known) = self.scripts.get(&key) {
            return Some(known.clone());
        }
        let name = objects.text(address, SCRIPT_NAME).unwrap_or_default();
        let script = Arc::new(Script {
            name: name.strip_prefix("file://").unwrap_or(&name).to_owned(),
            first_line: objects.small_integer(address, SCRIPT_FIRST_LINE)?,
            index: OnceLock::new(),
        });
        let (source, mut parts) = (objects.field(address, SCRIPT_SOURCE)?, Vec::new());
        if objects.characters(source, 0, &mut parts).is_some()
            && let length @ ..LONGEST_SOURCE = parts.iter().map(|it| it.count).sum::<u64>()
            && self.unindexed_length + length < MOST_UNINDEXED
        {
            self.unindexed_length += length;
            let copy = |part: Characters| {
                let size = part.count << u8::from(part.is_wide);
                (
                    part,
                    (size <= LARGEST_MOVED)
                        .then(|| objects.memory.bytes_once(part.address, 0, size as usize))
                        .flatten(),
                )
            };
            (self.unindexed).push((script.clone(), parts.into_iter().map(copy).collect()));
        }
        Some(self.scripts.entry(key).or_insert(script).clone())
    }

    pub fn has_new_sources(&self) -> bool {
        !self.unindexed.is_empty()
    }

    pub fn index_sources(&mut self, memory: &dyn ProcessMemory) {
        self.indexed_length += std::mem::take(&mut self.unindexed_length);
        for (script, parts) in self.unindexed.drain(..) {
            let parts = parts.into_iter().map(|part| narrowed(part, memory));
            if let Some(parts) = parts.collect::<Option<Vec<_>>>() {
                script
                    .index
                    .get_or_init(|| SourceIndex::new(&parts.concat()));
            }
        }
    }
}

/// One byte for each character.
fn narrowed((part, copied): Part, memory: &dyn ProcessMemory) -> Option<Vec<u8>> {
    let bytes = copied.or_else(|| {
        let mut bytes = vec![0; (part.count as usize) << u8::from(part.is_wide)];
        (memory.read(part.address, &mut bytes) == bytes.len()).then_some(bytes)
    })?;
    let narrow = |&unit: &[u8; 2]| match u16::from_le_bytes(unit) {
        0x2028 | 0x2029 => b'\n',
        unit => unit.min(0xff) as u8,
    };
    Some(if part.is_wide {
        bytes.as_chunks().0.iter().map(narrow).collect()
    } else {
        bytes
    })
}

/// After its variables, a function's scope has its name, a slot, and the name that was inferred for it.
fn name_and_start(objects: &mut Objects, scope: u64) -> Option<(String, i64)> {
    const VARIABLE_COUNT: u64 = 2;
    let slot = |index: u64| 8 + 8 * index;
    let count = objects
        .small_integer(scope, slot(VARIABLE_COUNT))
        .filter(|&it| it >= 0)?;
    let names = if count < FIRST_HASHED_COUNT { count } else { 1 };
    let first = objects.at.scope_variables + (names + count) as u64;
    let start = if objects.at.own.has_early_start {
        VARIABLE_COUNT + 1
    } else {
        first + 3
    };
    let mut names = [first, first + 2]
        .into_iter()
        .filter_map(|it| objects.text(scope, slot(it)));
    let name = names.find(|it| !it.is_empty()).unwrap_or_default();
    Some((
        name,
        objects.small_integer(scope, slot(start)).unwrap_or(-1),
    ))
}

impl Function {
    fn new(name: String, script: Option<Arc<Script>>, start: i64) -> Arc<Self> {
        Arc::new(Self {
            id: new_code_id(),
            name,
            script,
            start,
            positions: OnceLock::new(),
        })
    }

    pub fn is_builtin(&self) -> bool {
        self.script.is_none()
    }

    pub fn is_nameless_builtin(&self) -> bool {
        self.is_builtin() && self.name.is_empty()
    }

    pub fn start(&self) -> i64 {
        self.start
    }

    pub fn known_positions(&self) -> Option<&Positions> {
        self.positions.get()
    }

    /// `None` while V8 has collected none.
    pub fn positions(&self, objects: &mut Objects, bytecode: u64) -> Option<&Positions> {
        self.positions.get().or_else(|| {
            let table = objects.byte_array(bytecode, objects.at.own.bytecode_positions)?;
            Some(self.positions.get_or_init(|| Positions::decode(&table)))
        })
    }
}

impl Code for Function {
    fn id(&self) -> u64 {
        self.id
    }

    fn symbol(&self, character: i64) -> Symbol {
        let Some(script) = &self.script else {
            let name = self.name.clone();
            return Symbol {
                name,
                ..Symbol::default()
            };
        };
        let index = script.index.get();
        let class = index.and_then(|it| it.class(self.start.try_into().ok()?));
        let name = match (&*self.name, class) {
            ("", _) if self.start == 0 => "<module>".to_owned(),
            ("", _) => "<anonymous>".to_owned(),
            (name, Some(class)) if name != class && !name.contains('.') => {
                format!("{class}.{name}")
            }
            (name, _) => name.to_owned(),
        };
        let line = || {
            u32::try_from(i64::from(index?.line(character.try_into().ok()?)) + script.first_line)
                .ok()
        };
        let file = if script.name.is_empty() {
            "<eval>"
        } else {
            &script.name
        };
        Symbol::in_script(&name, file.to_owned(), line().unwrap_or(0))
    }
}
