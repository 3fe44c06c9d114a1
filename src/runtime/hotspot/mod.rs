//! HotSpot 11, 17, 21 and 25, by the tables in which it describes itself to debuggers.

mod code_cache;
mod frames;
mod heap;
mod instance;
mod locks;
mod machine;
mod methods;
mod offsets;
mod stream;
mod tables;
mod threads;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::instance::HotSpot;
use super::{Instance, Layout, NativeRole, Recognised, Runtime, RuntimeWait, defined_symbols};
use crate::binary::{Binary, RawSymbols};
use crate::model::runtime::Language;

pub(super) const RUNTIME: Runtime = Runtime {
    language: Language::Java,
    load,
    role,
    is_library,
    wait_in,
    perf_map_prefix: None,
    jit_is_plumbing: false,
};

/// The link-time addresses of the variables that lead to the tables, by what follows `gHotSpotVM`.
#[derive(Clone)]
struct Exports(Arc<FxHashMap<String, u64>>);

impl Layout for Exports {
    fn language(&self) -> Language {
        Language::Java
    }

    fn instance(&self, bias: u64) -> Option<Box<dyn Instance>> {
        Some(Box::new(HotSpot::new(self.clone(), bias)))
    }
}

fn load(binary: &Arc<Binary>, dynamic_names: &[u8]) -> Option<Recognised> {
    memchr::memmem::find(dynamic_names, b"gHotSpotVMStructs\0")?;
    let table = RawSymbols::dynamic(binary)?;
    let exports = defined_symbols(&table, "gHotSpotVM")
        .filter_map(|(name, at)| Some((name.strip_prefix("gHotSpotVM")?.to_owned(), at.start)));
    let exports = FxHashMap::from_iter(exports);
    (exports.contains_key("Structs")).then(|| Ok(Arc::new(Exports(Arc::new(exports))) as _))
}

fn role(function: &str) -> NativeRole {
    const STARTS: [&str; 6] = [
        "JavaCalls::",
        "jni_",
        "Reflection::",
        "invoke",
        "JVM_InvokeMethod",
        "os::",
    ];
    match STARTS.iter().any(|it| function.starts_with(it)) {
        true => NativeRole::Plumbing,
        false => NativeRole::Builtin,
    }
}

fn wait_in(function: &str) -> Option<RuntimeWait> {
    let is_sleep = function.starts_with("java.lang.Thread.sleep");
    is_sleep.then_some(RuntimeWait::Sleep)
}

/// A class's file is given with the folders of its package.
fn is_library(file: &str) -> bool {
    let starts = ["java/", "javax/", "jdk/", "sun/", "kotlin/", "scala/"];
    file.is_empty() || starts.iter().any(|it| file.starts_with(it))
}
