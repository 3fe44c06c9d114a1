//! How often the sleeping threads of a job are asked whether they have run.

use super::turns::{Turn, Turns};
use crate::model::Tick;
use crate::sys::budget::Budget;
use crate::sys::clock::{MICROSECOND, MILLISECOND};

/// So many surveys in a row may be in vain before the next has to wait.
const VAIN_BURST: Tick = 4;
/// A survey that finds a thread is worth so many that don't.
const WORTH_OF_A_FIND: Tick = 16;

/// Shared by all processes.
pub struct Polling {
    /// Of processes, each as large as the reads that its survey takes.
    pub(super) surveys: Turns,
    pub(super) dozing: Turns,
    pub(super) light: Turns,
    /// For when a cold thread is known to have run.
    pub(super) search: Budget,
    /// For when one may have.
    pub(super) sweep: Budget,
    pub(super) outlook: Outlook,
    /// At how many ticks so far that was `Unknown`.
    pub(super) unknown_ticks: Tick,
    /// A survey of this tick has found a thread that needs a look.
    pub(super) has_found: bool,
    /// When the surveys that were out of turn will have been paid for.
    repaid_at: Tick,
}

/// The next survey of a process that has only cold threads.
#[derive(Clone, Copy)]
pub struct Rest {
    pub(super) turn: Turn,
    pub(super) reads: u32,
}

/// What this tick knows of the processes whose turn it is not.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outlook {
    /// None of their sleeping threads has woken.
    Quiet,
    /// One may have, so all are surveyed.
    Surveyed,
    /// One may have, and it is too soon for another survey.
    Unknown,
}

impl Default for Polling {
    fn default() -> Self {
        Self {
            surveys: Turns::new(32, 24),
            dozing: Turns::new(32, 4),
            light: Turns::new(128, 96),
            search: Budget::new(7, 60 * MILLISECOND),
            sweep: Budget::new(200, 100 * MICROSECOND),
            outlook: Outlook::Quiet,
            unknown_ticks: 0,
            has_found: false,
            repaid_at: 0,
        }
    }
}

impl Polling {
    /// `may_have_woken` is asked only if some process has to wait for its turn.
    pub fn begin_tick(&mut self, tick: Tick, may_have_woken: impl FnOnce() -> bool) {
        let stride = self.surveys.stride();
        if self.outlook == Outlook::Surveyed {
            let price = stride / if self.has_found { WORTH_OF_A_FIND } else { 1 };
            self.repaid_at = self.repaid_at.max(tick).saturating_add(price);
        }
        for turns in [&mut self.surveys, &mut self.dozing, &mut self.light] {
            turns.begin_tick(tick);
        }
        self.has_found = false;
        self.outlook = match self.surveys.stride() > 1 && may_have_woken() {
            false => Outlook::Quiet,
            true if self.repaid_at.saturating_sub(tick) < VAIN_BURST * stride => Outlook::Surveyed,
            true => Outlook::Unknown,
        };
        self.unknown_ticks += Tick::from(self.outlook == Outlook::Unknown);
    }

    /// Whether this tick leaves out a process that has only cold threads.
    pub fn passes_over(&mut self, rest: Rest) -> bool {
        self.outlook != Outlook::Surveyed && self.surveys.pass(rest.turn, rest.reads)
    }

    /// The mean number of ticks between two looks at the threads that are looked at least.
    pub fn longest_stride(&self) -> Tick {
        (self.surveys.stride().max(self.dozing.stride())).max(self.light.stride())
    }
}
