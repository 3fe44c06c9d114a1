//! Reads the frames of interpreters from outside. Nothing is injected, and nothing is written.
//!
//! A runtime has three lives. Its loader recognises a file. That file's [`Layout`] is shared by every
//! process that maps it. An [`Instance`] holds what is known of one process. A new runtime is one
//! folder, and one line in `RUNTIMES`.

#[cfg(all(test, target_arch = "x86_64"))]
mod image;
mod memory;
mod own_code;
mod python;
mod view;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

pub use self::memory::ProcessMemory;
pub use self::own_code::{is_entry_point, is_own, own_function};
pub use self::view::{FrameFilter, Frames, Part, Shown};
use crate::binary::Binary;
use crate::model::Pid;
use crate::model::observation::StackCopy;
use crate::model::record::LockKind;
use crate::model::runtime::{Language, RuntimeStack, SuspendedTask};

const RUNTIMES: [Runtime; 1] = [python::RUNTIME];

struct Runtime {
    language: Language,
    /// Is given the names that the file exports and imports. `None` if it is not this runtime.
    load: fn(&Binary, &[u8]) -> Option<Recognised>,
    /// Is given the name of one of the runtime's own native functions.
    role: fn(&str) -> NativeRole,
    /// Whether a source file is a library's.
    is_library: fn(&str) -> bool,
    /// What its functions' names begin with in a perf map.
    perf_map_prefix: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq)]
enum NativeRole {
    /// It only runs, or serves, the program's functions.
    Plumbing,
    /// The program may have called it.
    Builtin,
    /// It collects garbage, which takes time that no line of the program explains.
    Collector,
}

/// The error says why the frames can't be read.
pub type Recognised = Result<Arc<dyn Layout>, String>;

pub trait Layout: Send + Sync {
    fn language(&self) -> Language;
    /// The function that evaluates frames, in a process that has the file at this bias.
    fn evaluator(&self, bias: u64) -> Range<u64>;
    fn instance(&self, bias: u64) -> Box<dyn Instance>;
}

/// Threads go by their ids in the process's own pid namespace.
pub trait Instance {
    /// For a thread that stands still, and whose native stack has been copied.
    fn stack(&mut self, tid: Pid, memory: &dyn ProcessMemory, native: &StackCopy) -> RuntimeStack;
    /// The name that the program knows a thread by. The thread may be running.
    fn thread_name(&mut self, tid: Pid, memory: &dyn ProcessMemory) -> Option<String>;
    /// The runtime's own lock that a thread wants, if it waits on this futex word.
    fn lock(&mut self, tid: Pid, word: u64, memory: &dyn ProcessMemory) -> Option<RuntimeLock>;
    fn tasks(&mut self, memory: &dyn ProcessMemory) -> Vec<SuspendedTask>;
    fn forget(&mut self, tid: Pid);
}

pub struct RuntimeLock {
    pub kind: LockKind,
    /// The same for all its waiters.
    pub address: u64,
    pub holder: Option<Pid>,
}

pub fn recognise(binary: &Binary, dynamic_names: &[u8]) -> Option<Recognised> {
    RUNTIMES
        .iter()
        .find_map(|it| (it.load)(binary, dynamic_names))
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
