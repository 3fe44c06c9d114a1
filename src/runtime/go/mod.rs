//! The goroutines of Go 1.19 and later, for a dump. Their frames are native ones.

mod discover;
mod goroutines;

use std::sync::Arc;

use super::{Instance, Layout, NativeRole, ProcessMemory, Recognised, Runtime};
use crate::binary::{Binary, GoTable};
use crate::model::runtime::{Language, SuspendedTask};

pub(super) const RUNTIME: Runtime = Runtime {
    language: Language::Go,
    load,
    role: |_| NativeRole::Library,
    is_library: |_| false,
    wait_in: |_| None,
    perf_map_prefix: None,
    jit_is_plumbing: false,
};

struct Go(Arc<Binary>);

impl Layout for Go {
    fn language(&self) -> Language {
        Language::Go
    }

    fn instance(&self, _: u64) -> Option<Box<dyn Instance>> {
        None
    }

    fn tasks(
        &self,
        bias: u64,
        memory: &dyn ProcessMemory,
        warn: &mut dyn FnMut(&str),
    ) -> Vec<SuspendedTask> {
        let found = GoTable::load(&self.0).zip(discover::scheduler(&self.0, bias, memory));
        let problem = "has goroutines that can't be found, so only its threads are shown; Go 1.19 and later can be read";
        let Some((table, scheduler)) = found else {
            warn(problem);
            return Vec::new();
        };
        goroutines::grouped(&scheduler, (&table, bias), memory)
    }
}

fn load(binary: &Arc<Binary>, _: &[u8]) -> Option<Recognised> {
    binary.section(".go.buildinfo")?;
    Some(Ok(Arc::new(Go(binary.clone()))))
}
