//! One process's code at one time: what the unwinder sees, and the modules behind it.

use std::sync::Arc;

use super::modules::Modules;
use crate::model::observation::Region;
use crate::model::record::{Mapping, ModuleKind};
use crate::model::runtime::Language;
use crate::runtime::Loaded;
use crate::unwind::{AddressSpace, CodeRange};

/// The three lists run in step.
pub struct Space {
    pub code: Arc<AddressSpace>,
    pub mappings: Vec<Mapping>,
    regions: Vec<Region>,
    /// The first whose frames can be read.
    pub runtime: Option<Loaded>,
    pub runtimes: Vec<Loaded>,
}

impl Space {
    pub fn empty() -> Self {
        Self {
            code: Arc::new(AddressSpace::new(Vec::new())),
            mappings: Vec::new(),
            regions: Vec::new(),
            runtime: None,
            runtimes: Vec::new(),
        }
    }

    /// The space with these regions instead. Only new ones are looked into.
    pub fn with(
        &self,
        regions: Vec<Region>,
        modules: &mut Modules,
        mut resolve: impl FnMut(&Region, &mut Modules) -> (CodeRange, Mapping),
    ) -> Self {
        let parts = regions
            .iter()
            .map(|region| match self.code.position(region.range.start) {
                Some(at) if self.regions[at] == *region => {
                    (self.code.ranges()[at].clone(), self.mappings[at].clone())
                }
                _ => resolve(region, modules),
            });
        let (ranges, mappings): (_, Vec<_>) = parts.unzip();
        let runtimes = mappings.iter().filter_map(|mapping| {
            let module = modules.get(mapping.module)?;
            let layout = module.runtime.as_ref()?.as_ref().ok()?.clone();
            Some((
                Loaded {
                    layout,
                    bias: mapping.bias,
                },
                module.record.language() != Language::Native,
            ))
        });
        let mut runtimes = Vec::from_iter(runtimes);
        // A file may have several mappings.
        runtimes.dedup_by_key(|it| it.0.layout.language());
        let runtime = runtimes.iter().find(|it| it.1).map(|it| it.0.clone());
        let mut code = AddressSpace::new(ranges);
        code.has_runtime = runtime.is_some();
        code.has_bare_frames =
            (runtime.as_ref()).is_some_and(|it| it.layout.generates_bare_frames());
        Self {
            code: Arc::new(code),
            mappings,
            regions,
            runtime,
            runtimes: runtimes.into_iter().map(|it| it.0).collect(),
        }
    }

    /// The known regions and those of `later` that lie between them, if there are any.
    pub fn regions_extended_by(&self, mut later: Vec<Region>) -> Option<Vec<Region>> {
        later.retain(|new| {
            let next = (self.regions).partition_point(|old| old.range.end <= new.range.start);
            (self.regions.get(next)).is_none_or(|old| old.range.start >= new.range.end)
        });
        later.first()?;
        later.extend(self.regions.iter().cloned());
        later.sort_unstable_by_key(|region| region.range.start);
        Some(later)
    }

    pub fn has(&self, mapping: &Mapping) -> bool {
        (self.code.position(mapping.start)).is_some_and(|at| self.mappings[at] == *mapping)
    }

    /// The module and its own address for a run-time address of code.
    pub fn locate(&self, address: u64) -> (u32, u64) {
        let mapping = self.code.position(address).map(|at| &self.mappings[at]);
        mapping.map_or((0, address), |m| (m.module, address.wrapping_sub(m.bias)))
    }

    /// The same for the address of a global variable.
    pub fn locate_variable(&self, address: u64) -> Option<(u32, u64)> {
        (self.code.ranges().iter().zip(&self.mappings)).find_map(|(code, mapping)| {
            let linked = address.wrapping_sub(code.bias);
            (code.image.as_ref()?.binary.contains(linked)).then_some((mapping.module, linked))
        })
    }
}

/// Where the process with this id has a module.
pub fn place(
    region: &Region,
    process: u32,
    module: u32,
    modules: &mut Modules,
) -> (CodeRange, Mapping) {
    let entry = modules.get(module);
    let is_generated = entry
        .as_ref()
        .is_none_or(|e| e.record.kind() == ModuleKind::Jit);
    let is_runtime = entry
        .as_ref()
        .is_some_and(|it| it.record.language() != Language::Native);
    let image = entry.and_then(|entry| entry.image());
    let by_headers =
        (image.as_ref()).and_then(|i| i.binary.bias(&region.range, region.file_offset));
    let bias = match is_generated {
        true => 0,
        false => by_headers.unwrap_or(region.range.start.wrapping_sub(region.file_offset)),
    };
    let mapping = Mapping {
        process,
        module,
        start: region.range.start,
        end: region.range.end,
        file_offset: region.file_offset,
        bias,
    };
    let range = region.range.clone();
    (
        CodeRange {
            range,
            bias,
            image,
            is_runtime,
        },
        mapping,
    )
}
