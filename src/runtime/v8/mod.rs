//! V8 as Node 20, 22 and 24 have it, by the constants that it exports for debuggers.

mod code;
mod frames;
mod functions;
mod objects;
mod offsets;
mod positions;
mod source;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::frames::Isolate;
use self::objects::{MapTypes, Objects};
use self::offsets::Offsets;
use super::memory::Reader;
use super::{Instance, Layout, NativeRole, ProcessMemory, Recognised, Runtime, Standstill};
use crate::binary::Binary;
use crate::model::Pid;
use crate::model::runtime::{Language, RuntimeStack};

pub(super) const RUNTIME: Runtime = Runtime {
    language: Language::JavaScript,
    load,
    role,
    is_library,
    wait_in: |_| None,
    perf_map_prefix: None,
    jit_is_plumbing: false,
};

struct V8 {
    offsets: Arc<Offsets>,
    types: MapTypes,
    /// Each worker thread has a heap of its own.
    isolates: FxHashMap<Pid, Isolate>,
    /// Those that have met a new script.
    unindexed: Vec<Pid>,
}

impl Layout for Arc<Offsets> {
    fn language(&self) -> Language {
        Language::JavaScript
    }

    fn instance(&self, _: u64) -> Option<Box<dyn Instance>> {
        Some(Box::new(V8 {
            offsets: self.clone(),
            types: MapTypes::default(),
            isolates: FxHashMap::default(),
            unindexed: Vec::new(),
        }))
    }
}

impl Instance for V8 {
    fn catch_up(&mut self, memory: &dyn ProcessMemory) -> Result<(), String> {
        for tid in std::mem::take(&mut self.unindexed) {
            let isolate = self.isolates.get_mut(&tid).into_iter();
            isolate.for_each(|it| it.functions.index_sources(memory));
        }
        Ok(())
    }

    fn stack(&mut self, still: Standstill) -> Option<RuntimeStack> {
        let (start, isolate) = (
            still.position(),
            self.isolates.entry(still.tid).or_default(),
        );
        let objects = &mut Objects {
            at: &self.offsets,
            types: &mut self.types,
            memory: Reader::new(still.memory, still.copied),
        };
        let stack = isolate.stack(objects, still.native, start);
        (self.unindexed).extend(isolate.functions.has_new_sources().then_some(still.tid));
        stack
    }

    fn forget(&mut self, tid: Pid) {
        self.isolates.remove(&tid);
    }
}

fn load(binary: &Arc<Binary>, dynamic_names: &[u8]) -> Option<Recognised> {
    memchr::memmem::find(dynamic_names, b"v8dbg_SmiTag\0")?;
    Some(Offsets::load(binary)?.map(|it| Arc::new(Arc::new(it)) as _))
}

/// Node's file also holds libuv, OpenSSL and Node's own C++.
fn role(function: &str) -> NativeRole {
    const BUILTINS: [&str; 7] = [
        "Interpreter",
        "CEntry",
        "JSEntry",
        "Call",
        "Construct",
        "JSConstruct",
        "Baseline",
    ];
    const OWN: [&str; 4] = ["v8::", "heap::", "cppgc::", "PushAllRegisters"];
    const CALLS: [&str; 6] = [
        "Invoke",
        "Execution::",
        "Function::Call",
        "HandleApiCall",
        "Microtask",
        "Script::Run",
    ];
    match function.strip_prefix("Builtins_") {
        Some(name)
            if name.ends_with("Handler") || BUILTINS.iter().any(|it| name.starts_with(it)) =>
        {
            NativeRole::Plumbing
        }
        Some(_) => NativeRole::Builtin,
        None if !OWN.iter().any(|it| function.starts_with(it)) => NativeRole::Library,
        None if function.ends_with("Heap::CollectGarbage") => NativeRole::Collector,
        None if CALLS.iter().any(|it| function.contains(it)) => NativeRole::Plumbing,
        None => NativeRole::Builtin,
    }
}

fn is_library(file: &str) -> bool {
    file.is_empty() || file.starts_with("node:") || file.contains("/node_modules/")
}
