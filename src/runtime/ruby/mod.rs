//! CRuby 3.1 to 3.4.

mod classes;
mod code;
mod discover;
mod frames;
mod instance;
mod lines;
mod objects;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod threads;
mod versions;

use std::ops::Range;
use std::sync::Arc;

use self::discover::Globals;
use self::instance::Ruby;
use self::versions::Offsets;
use super::{Instance, Layout, NativeRole, Recognised, Runtime, RuntimeWait, find_symbols};
use crate::binary::{Binary, RawSymbols};
use crate::model::runtime::Language;
use crate::model::text::printable_bytes;

pub(super) const RUNTIME: Runtime = Runtime {
    language: Language::Ruby,
    load,
    role,
    is_library,
    wait_in,
    perf_map_prefix: Some("[JIT] "),
    jit_is_plumbing: true,
};

struct RubyLayout {
    offsets: Offsets,
    globals: Arc<Globals>,
    evaluator: Range<u64>,
}

impl Layout for RubyLayout {
    fn language(&self) -> Language {
        Language::Ruby
    }

    fn evaluator(&self, bias: u64) -> Range<u64> {
        self.evaluator.start.wrapping_add(bias)..self.evaluator.end.wrapping_add(bias)
    }

    /// On arm64 YJIT keeps a frame pointer.
    fn generates_bare_frames(&self) -> bool {
        cfg!(target_arch = "x86_64")
    }

    fn instance(&self, bias: u64) -> Option<Box<dyn Instance>> {
        Some(Box::new(Ruby::new(
            self.offsets,
            self.globals.clone(),
            bias,
        )))
    }
}

fn load(binary: &Arc<Binary>, dynamic_names: &[u8]) -> Option<Recognised> {
    memchr::memmem::find(dynamic_names, b"ruby_version\0")?;
    Some(layout(binary)?.map(|it| Arc::new(it) as _))
}

fn layout(binary: &Binary) -> Option<Result<RubyLayout, String>> {
    let names = ["ruby_version", "rb_iseq_eval"];
    let [version, iseq_eval] = find_symbols(&RawSymbols::dynamic(binary)?, names);
    let (version, iseq_eval) = (binary.read_address(version?.start, 8)?, iseq_eval?);
    let version = printable_bytes(version.split(|&it| it == 0).next()?);
    let minor = version
        .strip_prefix("3.")
        .and_then(|it| it.split('.').next());
    let Some(offsets) = minor.and_then(|it| Offsets::of(it.parse().ok()?)) else {
        return Some(Err(format!(
            "runs Ruby {version}, so only native frames are shown; 3.1 to 3.4 can be read"
        )));
    };
    let found = Globals::of(binary).zip(discover::evaluator(binary, iseq_eval));
    let layout = found.map(|(globals, evaluator)| RubyLayout {
        offsets,
        globals: Arc::new(globals),
        evaluator,
    });
    Some(layout.ok_or(format!(
        "runs a build of Ruby {version} in which the interpreter was not found, so only native \
        frames are shown; use one that keeps its symbols"
    )))
}

/// A method that is written in C has a frame of its own.
fn role(function: &str) -> NativeRole {
    match function.split('.').next() {
        Some("gc_start" | "gc_continue" | "gc_marks_continue" | "gc_sweep_continue") => {
            NativeRole::Collector
        }
        _ => NativeRole::Plumbing,
    }
}

fn wait_in(function: &str) -> Option<RuntimeWait> {
    match function {
        "Kernel.sleep" => Some(RuntimeWait::Sleep),
        "Thread::Mutex.synchronize"
        | "Thread::Mutex.lock"
        | "Monitor.synchronize"
        | "Monitor.enter" => Some(RuntimeWait::Lock),
        _ => None,
    }
}

fn is_library(file: &str) -> bool {
    let places = [
        "<internal:",
        "/lib/ruby/",
        "/lib64/ruby/",
        "/share/ruby/",
        "/gems/",
    ];
    file.is_empty()
        || places.iter().any(|it| file.contains(it))
        // The scripts that gems install.
        || file.contains("/bin/") && !file.ends_with(".rb")
}
