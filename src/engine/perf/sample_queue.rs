//! Gives each tick at which a thread is running one of the kernel's samples of it.
//!
//! Time is counted by ticks alone, as in the ptrace engine, so none is counted twice or lost. The
//! samples only say which stacks that running time had.

use std::collections::VecDeque;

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
    /// The run time that the samples so far stand for.
    accounted_ns: Option<u64>,
    /// The run time at the last tick.
    run_ns: u64,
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
            accounted_ns: Some(0),
            ..Self::default()
        }
    }

    pub fn add(&mut self, sample: CpuSample, period_ns: u64) {
        self.accounted_ns = self.accounted_ns.map(|ns| ns + period_ns);
        if self.unused.len() == MOST_UNUSED {
            self.unused.pop_front();
        }
        self.unused.push_back(sample);
    }

    /// A tick's sample: `filler` if the thread has run for longer than its samples account for.
    /// While ticks come `stride` periods apart, each stands for as many.
    pub fn for_tick(
        &mut self,
        run_ns: u64,
        period_ns: u64,
        stride: u64,
        filler: Option<CpuSample>,
    ) -> Option<CpuSample> {
        let ran_ns = run_ns.saturating_sub(std::mem::replace(&mut self.run_ns, run_ns));
        let weight_ns = ran_ns.min(stride * period_ns).max(period_ns);
        let accounted = self.accounted_ns.get_or_insert(run_ns);
        *accounted = run_ns.saturating_add(period_ns + weight_ns).min(*accounted);
        // The clock stands still for a moment around each switch, so allow for some drift.
        if run_ns.saturating_sub(*accounted) >= period_ns + weight_ns / 2 {
            *accounted = (*accounted + weight_ns).max(run_ns.saturating_sub(weight_ns));
            if let Some(filler) = filler {
                return Some(self.last.insert(filler).clone());
            }
        }
        self.fresh()
    }

    /// A sample that no tick has had yet.
    pub fn fresh(&mut self) -> Option<CpuSample> {
        let sample = self.unused.pop_front()?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn run_time_without_samples_goes_to_the_kernel_in_proportion() {
        // Samples may have a shorter period than ticks, and ticks may be late.
        for (per_period, stride) in [(1, 1), (8, 1), (1, 3), (1, 10), (8, 10)] {
            let (mut queue, mut in_kernel) = (SampleQueue::from_birth(), 0);
            for step in 1..=1000 * per_period * stride {
                if step % 4 != 0 {
                    queue.add(CpuSample::Missing(StackEnd::Root), 80 / per_period);
                }
                if step % (per_period * stride) == 0 {
                    let run_ns = step * 80 / per_period;
                    let sample = queue.for_tick(run_ns, 80, stride, Some(CpuSample::InKernel));
                    let sample = sample.unwrap_or_else(|| queue.any());
                    in_kernel += u32::from(matches!(sample, CpuSample::InKernel));
                }
            }
            assert!(
                (240..=260).contains(&in_kernel),
                "{per_period} {stride} {in_kernel}"
            );
        }
    }
}
