//! Lends the recorder's tables to the engine, which must never wait for them.

use std::hash::BuildHasher;
use std::sync::{Arc, Mutex};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::depth_probe::DepthProbe;
use super::space::Space;
use crate::model::Pid;
use crate::model::observation::{Memory, Prewalk, Prewalker};
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::model::runtime::{CodeKind, NativeCode, Position, Segment};
use crate::runtime::Runtimes;
use crate::unwind::{AddressSpace, Walker};

/// Each process's latest address space, and the version of the mappings that it was made from.
#[derive(Clone, Default)]
pub struct Spaces {
    code: Arc<Mutex<FxHashMap<Pid, Versioned>>>,
    pub runtimes: Runtimes,
    pub(super) depth_probe: DepthProbe,
}

type Versioned = (u64, Arc<AddressSpace>);

impl Spaces {
    pub(super) fn publish(&self, pid: Pid, latest: Option<(u64, &Space)>) {
        let runtime = latest.and_then(|(version, space)| Some((version, space.runtime.clone()?)));
        self.runtimes.publish(pid, runtime);
        // The old one is dropped after the lock.
        let _old = self.code.lock().map(|mut spaces| match latest {
            Some((version, space)) => spaces.insert(pid, (version, space.code.clone())),
            None => spaces.remove(&pid),
        });
    }
}

pub struct TablePrewalker {
    spaces: Spaces,
    walker: Walker,
    /// The latest space of the chosen process. Its files are right even if it lacks new mappings.
    chosen: Option<Arc<AddressSpace>>,
}

impl TablePrewalker {
    pub fn new(spaces: Spaces, walker: Walker) -> Self {
        let walker = walker.hurried();
        Self {
            spaces,
            walker,
            chosen: None,
        }
    }
}

impl NativeCode for TablePrewalker {
    fn find_generated(
        &mut self,
        from: Position,
        memory: &mut dyn Memory,
    ) -> Result<Position, StackEnd> {
        let space = self.chosen.as_ref().ok_or(StackEnd::NotSampled)?;
        self.walker.find_generated(space, from, memory)
    }

    fn kind_at(&self, address: u64) -> CodeKind {
        (self.chosen.as_ref()).map_or(CodeKind::Unmapped, |it| it.kind_at(address))
    }
}

impl Prewalker for TablePrewalker {
    fn choose(&mut self, pid: Pid) {
        let spaces = self.spaces.code.lock().ok();
        self.chosen = spaces.and_then(|it| Some(it.get(&pid)?.1.clone()));
    }

    fn walk(
        &mut self,
        (pid, version): (Pid, u64),
        registers: &Registers,
        segments: &[Segment],
        memory: &mut dyn Memory,
    ) -> Option<Prewalk> {
        let latest = self.spaces.code.try_lock().ok()?.get(&pid).cloned();
        let (_, space) = latest.filter(|latest| latest.0 == version)?;
        let walk = self.walker.walk(&space, registers, segments, memory);
        (self.spaces.depth_probe).follow(&walk, &mut self.walker, (&space, registers), memory);
        (walk.end != StackEnd::NotSampled).then(|| Prewalk {
            end: walk.end,
            top: walk.top,
            fingerprint: (self.walker.stack_vouches_for(&space, &walk, memory))
                .then(|| FxBuildHasher.hash_one((&walk.frames, walk.end))),
        })
    }
}
