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
pub enum Token {
    Sampled(Box<StackCopy>),
    InKernel,
    Missing(StackEnd),
}

/// One thread's samples.
#[derive(Default)]
pub struct Supply {
    unused: VecDeque<Token>,
    last: Option<Token>,
    /// The run time that the tokens so far stand for.
    accounted_ns: Option<u64>,
}

impl Token {
    pub fn into_snapshot(self) -> (Wait, Stack) {
        let (state, stack) = match self {
            Self::Sampled(copy) => (State::Running, Stack::Copied(copy)),
            Self::InKernel => (State::Kernel, Stack::Missing(StackEnd::Root)),
            Self::Missing(end) => (State::Running, Stack::Missing(end)),
        };
        (Wait::plain(state), stack)
    }
}

impl Supply {
    /// For a thread that has had no CPU time before it was followed.
    pub fn from_birth() -> Self {
        Self {
            accounted_ns: Some(0),
            ..Self::default()
        }
    }

    pub fn add(&mut self, token: Token, period_ns: u64) {
        self.accounted_ns = self.accounted_ns.map(|ns| ns + period_ns);
        if self.unused.len() == MOST_UNUSED {
            self.unused.pop_front();
        }
        self.unused.push_back(token);
    }

    /// Adds a `filler` if the thread has run for longer than its samples account for.
    pub fn reconcile(&mut self, run_ns: u64, period_ns: u64, filler: Option<Token>) {
        let accounted = self.accounted_ns.get_or_insert(run_ns);
        let shortfall = run_ns.saturating_sub(*accounted);
        // The clock stands still for a moment around each switch, so allow for some drift.
        if shortfall >= period_ns * 3 / 2 {
            *accounted += shortfall.saturating_sub(period_ns * 2);
            match filler {
                Some(filler) => self.add(filler, period_ns),
                None => *accounted += period_ns,
            }
        }
    }

    /// A token that no tick has had yet.
    pub fn fresh(&mut self) -> Option<Token> {
        let token = self.unused.pop_front()?;
        Some(self.last.insert(token).clone())
    }

    /// The best there is for a tick that can wait no longer.
    pub fn any(&mut self) -> Token {
        let token = self.fresh().or_else(|| self.last.clone());
        token.unwrap_or(Token::Missing(StackEnd::NotSampled))
    }

    /// The samples' addresses may now mean other code.
    pub fn discard(&mut self) {
        (self.unused, self.last) = Default::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn run_time_without_samples_goes_to_the_kernel_in_proportion() {
        let (mut supply, mut in_kernel) = (Supply::from_birth(), 0);
        for period in 1..=1000 {
            if period % 4 != 0 {
                supply.add(Token::Missing(StackEnd::Root), 10);
            }
            supply.reconcile(period * 10, 10, Some(Token::InKernel));
            in_kernel += u32::from(matches!(supply.any(), Token::InKernel));
        }
        assert!((240..=260).contains(&in_kernel), "{in_kernel}");
    }
}
