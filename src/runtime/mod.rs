//! Reads the frames of interpreters and virtual machines from outside. Nothing is injected, and nothing is written.
//!
//! A runtime has three lives. Its loader recognises a file. That file's [`Layout`] is shared by every
//! process that maps it. An [`Instance`] holds what is known of one process. A new runtime is one
//! folder, and one line in `RUNTIMES`.

#[cfg(all(test, target_arch = "x86_64"))]
mod damage_tests;
mod go;
mod hotspot;
#[cfg(all(test, target_arch = "x86_64"))]
mod image;
mod memory;
mod own_code;
mod php;
mod pthread;
mod python;
mod ruby;
mod segments;
mod v8;
mod view;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use object::LittleEndian as LE;
use rustc_hash::FxHashMap;

pub use self::memory::ProcessMemory;
pub use self::own_code::{
    is_entry_point, is_of_c_library, is_own, is_top_level, own_function, runtime_wait,
    synchronous_call,
};
pub use self::view::{FrameFilter, Frames, Part, Shown};
use crate::binary::{Binary, RawSymbols};
use crate::model::Pid;
use crate::model::record::LockKind;
use crate::model::registers::Registers;
use crate::model::runtime::{Language, NativeCode, Position, RuntimeStack, SuspendedTask};
use crate::sys::futex::FutexCall;

const RUNTIMES: [Runtime; 6] = [
    python::RUNTIME,
    hotspot::RUNTIME,
    v8::RUNTIME,
    ruby::RUNTIME,
    php::RUNTIME,
    go::RUNTIME,
];

struct Runtime {
    language: Language,
    /// Is given the names that the file exports and imports. `None` if it is not this runtime.
    load: fn(&Arc<Binary>, &[u8]) -> Option<Recognised>,
    /// Is given the name of one of the runtime's own native functions.
    role: fn(&str) -> NativeRole,
    /// Whether a source file is a library's.
    is_library: fn(&str) -> bool,
    /// What a thread waits for when this is its innermost function, where its system call doesn't say.
    wait_in: fn(&str) -> Option<RuntimeWait>,
    /// What its functions' names begin with in a perf map.
    perf_map_prefix: Option<&'static str>,
    /// Its compiled code keeps the interpreter's frames, so it needs no names of its own.
    jit_is_plumbing: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum RuntimeWait {
    Sleep,
    Lock,
}

#[derive(Clone, Copy, PartialEq)]
enum NativeRole {
    /// It only runs, or serves, the program's functions.
    Plumbing,
    /// The program may have called it.
    Builtin,
    /// It collects garbage, which takes time that no line of the program explains.
    Collector,
    /// It only shares the runtime's file.
    Library,
}

/// The error says why the frames can't be read.
pub type Recognised = Result<Arc<dyn Layout>, String>;

pub trait Layout: Send + Sync {
    fn language(&self) -> Language;
    /// For a process that has the file at this bias. `None` if its threads have only native frames.
    fn instance(&self, bias: u64) -> Option<Box<dyn Instance>>;
    /// The function that evaluates frames, if those are not in generated code.
    fn evaluator(&self, _bias: u64) -> Range<u64> {
        0..0
    }
    /// Whether the code that it generates keeps only a few registers on the stack, and no frame pointer.
    fn generates_bare_frames(&self) -> bool {
        false
    }
    /// For a dump. The process is running. `warn` is told why some are missing.
    fn tasks(
        &self,
        _bias: u64,
        _memory: &dyn ProcessMemory,
        _warn: &mut dyn FnMut(&str),
    ) -> Vec<SuspendedTask> {
        Vec::new()
    }
}

/// Threads go by their ids in the process's own pid namespace.
pub trait Instance {
    /// `None` if the recorder has yet to load a table that it takes.
    fn stack(&mut self, thread: Standstill) -> Option<RuntimeStack>;
    fn forget(&mut self, tid: Pid);
    /// Does slow work while no thread is held: before each look, and after each stop. The error,
    /// which comes once, says why no frames will be read.
    fn catch_up(&mut self, _memory: &dyn ProcessMemory) -> Result<(), String> {
        Ok(())
    }
    /// The name that the program knows a thread by. The thread may be running.
    fn thread_name(&mut self, _tid: Pid, _memory: &dyn ProcessMemory) -> Option<String> {
        None
    }
    /// Whether a running thread is known to be in no call that the program has made.
    fn is_computing(&mut self, _tid: Pid, _memory: &dyn ProcessMemory) -> bool {
        false
    }
    /// The runtime's own lock that a thread wants.
    fn lock(
        &mut self,
        _tid: Pid,
        _wait: FutexCall,
        _memory: &dyn ProcessMemory,
    ) -> Option<RuntimeLock> {
        None
    }
}

/// A thread that is stopped or blocked.
pub struct Standstill<'a> {
    pub tid: Pid,
    /// It is the first of its process.
    pub is_leader: bool,
    pub registers: &'a Registers,
    /// Pieces of its stack.
    pub copied: &'a [(u64, Vec<u8>)],
    pub memory: &'a dyn ProcessMemory,
    pub native: &'a mut dyn NativeCode,
}

pub struct RuntimeLock {
    pub kind: LockKind,
    /// The same for all its waiters.
    pub address: u64,
    /// Empty if its kind says all.
    pub name: String,
    pub holder: Option<Pid>,
}

impl Standstill<'_> {
    fn position(&self) -> Position {
        Position {
            registers: *self.registers,
            is_return: false,
        }
    }
}

/// Each name with this beginning that a table defines, with its link-time addresses. Only the
/// beginnings of the others are read, since Node has very many.
fn defined_symbols<'t>(
    table: &'t RawSymbols,
    prefix: &str,
) -> impl Iterator<Item = (&'t str, Range<u64>)> {
    let defined = table.entries.iter().filter(move |it| {
        let name = table.strings.get(it.st_name.get(LE) as usize..);
        it.st_shndx.get(LE).0 != 0 && name.is_some_and(|it| it.starts_with(prefix.as_bytes()))
    });
    defined.filter_map(|entry| {
        let start = entry.st_value.get(LE);
        let range = start..start.saturating_add(entry.st_size.get(LE));
        Some((str::from_utf8(table.name(entry)).ok()?, range))
    })
}

fn find_symbols<const N: usize>(table: &RawSymbols, names: [&str; N]) -> [Option<Range<u64>>; N] {
    names.map(|name| Some(defined_symbols(table, name).find(|it| it.0 == name)?.1))
}

pub fn recognise(binary: &Arc<Binary>, dynamic_names: &[u8]) -> Option<Recognised> {
    RUNTIMES
        .iter()
        .find_map(|it| (it.load)(binary, dynamic_names))
}

pub fn jit_is_plumbing(language: Language) -> bool {
    runtime_of(language).is_some_and(|it| it.jit_is_plumbing)
}

fn runtime_of(language: Language) -> Option<&'static Runtime> {
    RUNTIMES.iter().find(|it| it.language == language)
}

/// A runtime in one process.
#[derive(Clone)]
pub struct Loaded {
    pub layout: Arc<dyn Layout>,
    pub bias: u64,
}

/// What the recorder has recognised, for the engine, which opens no file. Each is given with the
/// version of the mappings that it was found in.
#[derive(Clone, Default)]
pub struct Runtimes(Arc<Mutex<FxHashMap<Pid, (u64, Loaded)>>>);

impl Runtimes {
    pub fn publish(&self, pid: Pid, latest: Option<(u64, Loaded)>) {
        let _old = self.0.lock().map(|mut all| match latest {
            Some(latest) => all.insert(pid, latest),
            None => all.remove(&pid),
        });
    }

    /// What is older than `first_version` is from before an exec.
    pub fn get(&self, pid: Pid, first_version: u64) -> Option<Loaded> {
        let all = self.0.lock().ok()?;
        let (_, loaded) = all.get(&pid).filter(|it| it.0 >= first_version)?;
        Some(loaded.clone())
    }
}
