//! Walks a few of the stacks that were cut to their ends, to say what depth would do.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::model::observation::Memory;
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::sys::budget::Budget;
use crate::sys::clock::MILLISECOND;
use crate::unwind::{AddressSpace, Walk, Walker};

/// The engine and the recorder each have a clone: a large stack is copied only as far as the engine
/// walks it, and a small one is not walked there at all.
#[derive(Clone)]
pub struct DepthProbe {
    deepest: Arc<AtomicU32>,
    budget: Budget,
}

impl Default for DepthProbe {
    fn default() -> Self {
        Self {
            deepest: Arc::default(),
            budget: Budget::new(1000, 2 * MILLISECOND),
        }
    }
}

impl DepthProbe {
    /// `walk` began at `registers`.
    pub fn follow(
        &mut self,
        walk: &Walk,
        walker: &mut Walker,
        (space, registers): (&AddressSpace, &Registers),
        memory: &mut dyn Memory,
    ) {
        if walk.end == StackEnd::Truncated
            && let Some(depth) = self.budget.spend(|| walker.depth(space, registers, memory))
        {
            self.deepest.fetch_max(depth, Relaxed);
        }
    }

    pub fn reset(&self) {
        self.deepest.store(0, Relaxed);
    }

    /// The most frames seen so far; 0 if no stack was cut.
    pub fn deepest(&self) -> u32 {
        self.deepest.load(Relaxed)
    }
}
