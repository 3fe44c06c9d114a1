//! How often the sleeping threads of a job are asked whether they have run.

use super::account::{Account, Load};
use super::short_runs::ShortRuns;
use super::turns::{Turn, Turns};
use crate::model::Tick;
use crate::sys::budget::Budget;
use crate::sys::clock::{self, MICROSECOND, MILLISECOND};

/// The reads that a tick spends on surveys in turn, and the same once none has found a thread that
/// ran for so many ticks.
const SURVEY_READS: u32 = 18;
const IDLE_SURVEY_READS: u32 = 6;
const IDLE_AFTER: Tick = 200;
// For each survey in turn there may be so many out of turn.
const WHILE_THREADS_WAKE: Tick = 24;
const STRIDES_PER_VAIN_SURVEY: Tick = 2;
/// So many in a row may be in vain: a clock shows a thread that has just woken a little late.
const VAIN_BURST: Tick = 4;
/// Threads count as waking for so many strides after one was found.
const STRIDES_AFTER_FIND: Tick = 4;
/// A tick looks at so many light threads quickly enough to catch their short runs.
const FEW_LIGHT: u32 = 8;

/// Shared by all processes.
pub struct Polling {
    /// Of processes, each as large as the reads that its survey takes.
    pub(super) surveys: Turns,
    pub(super) dozing: Turns,
    pub(super) light: Turns,
    short_runs: ShortRuns,
    /// For when a cold thread is known to have run.
    pub(super) search: Budget,
    /// For when one may have.
    pub(super) sweep: Budget,
    pub(super) outlook: Outlook,
    /// At how many ticks so far that was `Unknown`.
    pub(super) unknown_ticks: Tick,
    /// A survey of this tick has found a sleeper at work.
    has_found: bool,
    /// When a survey last found that, or a cold thread that had run at all.
    found_at: Tick,
    tick: Tick,
    /// When the surveys that were out of turn will have been paid for.
    repaid_at: Tick,
    waking_until: Tick,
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
            surveys: Turns::new(32, SURVEY_READS),
            dozing: Turns::new(32, 1).in_batches(8),
            light: Turns::new(128, 96),
            short_runs: ShortRuns::default(),
            search: Budget::new(7, 60 * MILLISECOND),
            sweep: Budget::new(200, 100 * MICROSECOND),
            outlook: Outlook::Quiet,
            unknown_ticks: 0,
            has_found: false,
            found_at: 0,
            tick: 0,
            repaid_at: 0,
            waking_until: 0,
        }
    }
}

impl Polling {
    pub fn begin_tick(&mut self, tick: Tick) {
        self.tick = tick;
        self.surveys.per_tick = match tick.saturating_sub(self.found_at) < IDLE_AFTER {
            true => SURVEY_READS,
            false => IDLE_SURVEY_READS,
        };
        for turns in [&mut self.surveys, &mut self.dozing, &mut self.light] {
            turns.begin_tick(tick);
        }
        self.outlook = Outlook::Quiet;
        if std::mem::take(&mut self.has_found) {
            if tick >= self.waking_until {
                self.repaid_at = tick;
            }
            self.waking_until = tick.saturating_add(STRIDES_AFTER_FIND * self.surveys.stride());
        }
    }

    /// A survey has found a sleeper that has run, for long enough to be caught or not.
    pub(super) fn note_found(&mut self, has_worked: bool) {
        self.found_at = self.tick;
        self.has_found |= has_worked;
    }

    pub fn has_turns_of_surveys(&self) -> bool {
        self.surveys.stride() > 1
    }

    /// Some sleeping thread may have woken, so this tick surveys every process if it can afford to.
    pub fn suspect_wake(&mut self, tick: Tick) {
        let price = match tick < self.waking_until {
            true => self.surveys.stride().div_ceil(WHILE_THREADS_WAKE),
            false => self.surveys.stride() * STRIDES_PER_VAIN_SURVEY,
        };
        if self.repaid_at.saturating_sub(tick) < VAIN_BURST * price {
            self.repaid_at = self.repaid_at.max(tick).saturating_add(price);
            self.outlook = Outlook::Surveyed;
        } else {
            self.unknown_ticks += 1;
            self.outlook = Outlook::Unknown;
        }
    }

    /// Whether this tick leaves out a process that has only cold threads.
    pub fn passes_over(&mut self, rest: Rest) -> bool {
        self.outlook != Outlook::Surveyed && self.surveys.pass(rest.turn, rest.reads)
    }

    /// The ticks since a thread's last look that are to count as running, though no sample says so.
    pub fn take_unseen(
        &mut self,
        thread: &mut Account,
        is_owed_sample: bool,
        period_ns: u64,
    ) -> Tick {
        let unseen = thread.take_unseen(period_ns);
        let (ran_ns, sampled_ns) = thread.take_run(clock::now(), is_owed_sample);
        if thread.load() != Load::Light || self.light.size() <= FEW_LIGHT {
            return unseen;
        }
        let counted_ns = sampled_ns + u64::from(unseen) * period_ns;
        unseen + self.short_runs.make_up(ran_ns, counted_ns, period_ns)
    }

    pub(super) fn misses_short_runs(&self) -> bool {
        self.light.size() > FEW_LIGHT && self.short_runs.is_owed()
    }

    /// The mean number of ticks between two looks at the threads that are looked at least.
    pub fn longest_stride(&self) -> Tick {
        (self.surveys.stride().max(self.dozing.stride())).max(self.light.stride())
    }
}
