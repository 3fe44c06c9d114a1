//! CPython 3.9 to 3.14.

mod code;
mod frames;
mod instance;
mod lines;
mod methods;
mod objects;
mod tasks;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod threads;
mod versions;

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::instance::Python;
use self::versions::{Offsets, VERSIONS};
use super::{Instance, Layout, NativeRole, ProcessMemory, Recognised, Runtime, defined_symbols};
use crate::binary::bytes::u64_at;
use crate::binary::{Binary, RawSymbols};
use crate::model::runtime::{Language, SuspendedTask};

pub(super) const RUNTIME: Runtime = Runtime {
    language: Language::Python,
    load,
    role,
    is_library,
    wait_in: |_| None,
    perf_map_prefix: Some("py::"),
    jit_is_plumbing: false,
};

/// The start of `_PyRuntime` from 3.13 on.
const TABLE_COOKIE: &[u8] = b"xdebugpy";
const TABLE_SIZE: u64 = 2048;
/// No structure is larger. It keeps sums of offsets from a damaged table in range.
const LARGEST_OFFSET: u64 = 1 << 24;

struct PythonLayout {
    offsets: Offsets,
    /// The link-time address of `_PyRuntime`.
    runtime: u64,
    evaluator: Range<u64>,
}

impl Layout for PythonLayout {
    fn language(&self) -> Language {
        Language::Python
    }

    fn evaluator(&self, bias: u64) -> Range<u64> {
        self.evaluator.start.wrapping_add(bias)..self.evaluator.end.wrapping_add(bias)
    }

    fn instance(&self, bias: u64) -> Option<Box<dyn Instance>> {
        let runtime = self.runtime.wrapping_add(bias);
        Some(Box::new(Python::new(
            self.offsets,
            runtime,
            self.evaluator(bias),
        )))
    }

    fn tasks(
        &self,
        bias: u64,
        memory: &dyn ProcessMemory,
        warn: &mut dyn FnMut(&str),
    ) -> Vec<SuspendedTask> {
        tasks::suspended(&self.offsets, self.runtime.wrapping_add(bias), memory, warn)
    }
}

fn load(binary: &Arc<Binary>, dynamic_names: &[u8]) -> Option<Recognised> {
    let is_likely = memchr::memmem::find(dynamic_names, b"Py_GetVersion\0").is_some();
    (is_likely || binary.section(".PyRuntime").is_some()).then_some(())?;
    let tables = [RawSymbols::dynamic, RawSymbols::full].into_iter();
    let symbols = (tables.filter_map(|read| read(binary)).map(python_symbols))
        .find(|symbols| symbols.contains_key("Py_GetVersion"))?;
    Some(layout(binary, &symbols).map(|it| Arc::new(it) as Arc<dyn Layout>))
}

/// Those that the file defines.
fn python_symbols(table: RawSymbols) -> FxHashMap<String, Range<u64>> {
    let symbols = defined_symbols(&table, "Py").chain(defined_symbols(&table, "_Py"));
    symbols
        .map(|(name, range)| (name.to_owned(), range))
        .collect()
}

fn layout(
    binary: &Binary,
    symbols: &FxHashMap<String, Range<u64>>,
) -> Result<PythonLayout, String> {
    let read = |name: &str, length| binary.read_address(symbols.get(name)?.start, length);
    // Before 3.11 only the functions that each version added tell them apart.
    let version = match read("Py_Version", 4).as_deref() {
        Some(&[_, _, minor, major]) => Some((major, minor)),
        _ if symbols.contains_key("Py_NewRef") => Some((3, 10)),
        _ => symbols.contains_key("PyFrame_GetCode").then_some((3, 9)),
    };
    let table = read("_PyRuntime", TABLE_SIZE).unwrap_or_default();
    let offsets = version.and_then(|version| offsets_for(version, &table));
    let [runtime, evaluator] = ["_PyRuntime", "_PyEval_EvalFrameDefault"].map(|it| symbols.get(it));
    let Some((offsets, (runtime, evaluator))) = offsets.zip(runtime.zip(evaluator)) else {
        let [first, last] = [0, VERSIONS.len() - 1].map(|it| VERSIONS[it](&|_| 0).minor);
        let which = version.map_or("an older Python".to_owned(), |(a, b)| {
            format!("Python {a}.{b}")
        });
        return Err(format!(
            "runs {which}, so only native frames are shown; 3.{first} to 3.{last} can be read"
        ));
    };
    Ok(PythonLayout {
        offsets,
        runtime: runtime.start,
        evaluator: evaluator.clone(),
    })
}

/// `table` is the start of `_PyRuntime`. Its own layout changes with each minor version.
fn offsets_for((major, minor): (u8, u8), table: &[u8]) -> Option<Offsets> {
    let has_table = table.starts_with(TABLE_COOKIE);
    let entry = |at| u64_at(table, at).unwrap_or(0).min(LARGEST_OFFSET);
    let mut known = VERSIONS.iter().map(|offsets| offsets(&entry));
    let offsets = known.find(|it| (major, minor) == (3, it.minor) && has_table == (minor >= 13))?;
    Some(Offsets {
        is_free_threaded: has_table && entry(16) != 0,
        ..offsets
    })
}

fn role(function: &str) -> NativeRole {
    const STARTS: [&str; 22] = [
        "Py",
        "_Py",
        "_TAIL_CALL",
        "cfunction_",
        "method_",
        "function_",
        "slot_",
        "wrap",
        "call_",
        "do_call",
        "type_call",
        "object_va",
        "gen_",
        "trace_call",
        "task_",
        "run_",
        "pyrun",
        "pymain",
        "builtin_exec",
        "builtin_eval",
        "partial_",
        "context_run",
    ];
    match function {
        _ if function.to_ascii_lowercase().contains("gc_collect") => NativeRole::Collector,
        _ if STARTS.iter().any(|it| function.starts_with(it))
            || function.contains("vectorcall") =>
        {
            NativeRole::Plumbing
        }
        _ => NativeRole::Builtin,
    }
}

fn is_library(file: &str) -> bool {
    ["<frozen ", "/lib/python3", "/lib64/python3", "-packages/"]
        .iter()
        .any(|it| file.contains(it))
        // The scripts that packages install.
        || file.contains("/bin/") && !file.ends_with(".py")
}
