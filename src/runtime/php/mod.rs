//! PHP 8.2 to 8.5, in builds that are not thread-safe.

mod frames;
mod functions;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use self::frames::Php;
use super::{Instance, Layout, NativeRole, Recognised, Runtime, find_symbols};
use crate::binary::{Binary, RawSymbols};
use crate::model::runtime::Language;

pub(super) const RUNTIME: Runtime = Runtime {
    language: Language::Php,
    load,
    role,
    is_library,
    wait_in: |_| None,
    perf_map_prefix: Some("TRACE-"),
    jit_is_plumbing: true,
};

/// The only place where every build has its version.
const VERSION_HEADER: &[u8] = b"X-Powered-By: PHP/";

/// Those that differ between versions.
#[derive(Clone, Copy)]
struct Offsets {
    /// In `executor_globals`.
    current_execute_data: u64,
    /// These three are in a `zend_op_array`.
    last: u64,
    opcodes: u64,
    filename: u64,
}

impl Offsets {
    fn of(version: &str) -> Option<Self> {
        let (current_execute_data, last, opcodes, filename) = match version {
            "8.2" => (488, 80, 88, 152),
            "8.3" => (488, 76, 80, 144),
            "8.4" => (488, 96, 104, 168),
            "8.5" => (512, 96, 104, 168),
            _ => return None,
        };
        Some(Self {
            current_execute_data,
            last,
            opcodes,
            filename,
        })
    }
}

struct PhpLayout {
    offsets: Offsets,
    /// The link-time address of `executor_globals`.
    globals: u64,
    evaluator: Range<u64>,
}

impl Layout for PhpLayout {
    fn language(&self) -> Language {
        Language::Php
    }

    fn evaluator(&self, bias: u64) -> Range<u64> {
        self.evaluator.start.wrapping_add(bias)..self.evaluator.end.wrapping_add(bias)
    }

    fn instance(&self, bias: u64) -> Option<Box<dyn Instance>> {
        let globals = self.globals.wrapping_add(bias);
        Some(Box::new(Php::new(self.offsets, globals)))
    }
}

fn load(binary: &Arc<Binary>, dynamic_names: &[u8]) -> Option<Recognised> {
    memchr::memmem::find(dynamic_names, b"execute_ex\0")?;
    Some(layout(binary)?.map(|it| Arc::new(it) as _))
}

fn layout(binary: &Binary) -> Option<Result<PhpLayout, String>> {
    let names = ["execute_ex", "zend_execute", "executor_globals"];
    let [Some(evaluator), Some(_), globals] = find_symbols(&RawSymbols::dynamic(binary)?, names)
    else {
        return None;
    };
    let version = version(binary).unwrap_or("of an unknown version".to_owned());
    Some(match (Offsets::of(&version), globals) {
        (Some(offsets), Some(globals)) => Ok(PhpLayout {
            offsets,
            globals: globals.start,
            evaluator,
        }),
        (None, _) => Err(format!(
            "runs PHP {version}, so only native frames are shown; 8.2 to 8.5 can be read"
        )),
        (_, None) => Err(
            "runs a thread-safe build of PHP, so only native frames are shown; \
            a build without ZTS can be read"
                .to_owned(),
        ),
    })
}

/// Such as `8.2`.
fn version(binary: &Binary) -> Option<String> {
    let constants = binary.section_data(".rodata")?;
    let start = memchr::memmem::find(&constants, VERSION_HEADER)? + VERSION_HEADER.len();
    let mut numbers = constants.get(start..start + 6)?.split(|&it| it == b'.');
    let mut number = || str::from_utf8(numbers.next()?).ok()?.parse::<u8>().ok();
    Some(format!("{}.{}", number()?, number()?))
}

/// An internal function has a frame of its own, unless it is one of the frameless ones of 8.4.
fn role(function: &str) -> NativeRole {
    match function {
        "zend_gc_collect_cycles" => NativeRole::Collector,
        "compile_file" => NativeRole::Builtin,
        _ if function.starts_with("zflf_") => NativeRole::Builtin,
        _ => NativeRole::Plumbing,
    }
}

fn is_library(file: &str) -> bool {
    file.is_empty() || file.contains("/vendor/") || file.starts_with("/usr/share/php/")
}
