//! Gives each tick at which a thread is running one of the kernel's samples of it.
//!
//! Time is counted by ticks alone, as in the ptrace engine, so none is counted twice or lost. The
//! samples only say which stacks that running time had.

use std::collections::VecDeque;

use super::shortfall::{Look, Shortfall};
use crate::model::observation::{Stack, StackCopy, Wait};
use crate::model::record::{StackEnd, State};

/// Older samples than these would show what the thread has stopped doing.
const MOST_UNUSED: usize = 2;

/// What a thread was doing during one period of its CPU time.
#[derive(Clone, Debug)]
pub enum CpuSample {
    Sampled(Box<StackCopy>),
    InKernel,
    Missing(StackEnd),
}

/// One thread's samples.
#[derive(Default)]
pub struct SampleQueue {
    unused: VecDeque<CpuSample>,
    last: Option<CpuSample>,
    shortfall: Shortfall,
}

impl CpuSample {
    pub fn into_snapshot(self) -> (Wait, Stack) {
        let (state, stack) = match self {
            Self::Sampled(copy) => (State::Running, Stack::Copied(copy)),
            Self::InKernel => (State::Kernel, Stack::Missing(StackEnd::Root)),
            Self::Missing(end) => (State::Running, Stack::Missing(end)),
        };
        (Wait::plain(state), stack)
    }
}

impl SampleQueue {
    /// For a thread that has had no CPU time before it was followed.
    pub fn from_birth() -> Self {
        Self {
            shortfall: Shortfall::from_birth(),
            ..Self::default()
        }
    }

    pub fn add(&mut self, sample: CpuSample, period_ns: u64) {
        self.shortfall.note_sample(period_ns);
        if self.unused.len() == MOST_UNUSED {
            self.unused.pop_front();
        }
        self.unused.push_back(sample);
    }

    /// A tick's sample: `filler` if the thread has run for longer than its samples account for.
    pub fn for_tick(
        &mut self,
        look: Look,
        period_ns: u64,
        filler: Option<CpuSample>,
    ) -> Option<CpuSample> {
        let is_short = self.shortfall.note_look(look, period_ns);
        let sample = match filler.filter(|_| is_short) {
            Some(filler) => Some(self.last.insert(filler).clone()),
            None => self.fresh(),
        };
        self.shortfall.is_shown |= is_short;
        sample
    }

    /// A sample that no tick has had yet.
    pub fn fresh(&mut self) -> Option<CpuSample> {
        let sample = self.unused.pop_front()?;
        self.shortfall.is_shown = false;
        Some(self.last.insert(sample).clone())
    }

    /// The best there is for a tick that can wait no longer.
    pub fn any(&mut self) -> CpuSample {
        let sample = self.fresh().or_else(|| self.last.clone());
        sample.unwrap_or(CpuSample::Missing(StackEnd::NotSampled))
    }

    /// The samples are out of date, as when their addresses may now mean other code.
    pub fn discard(&mut self) {
        (self.unused, self.last) = Default::default();
    }
}
