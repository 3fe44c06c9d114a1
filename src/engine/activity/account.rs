//! What the kernel's count of run time says about one thread.

use super::share_correction::ShareCorrection;
use super::turns::Turn;
use crate::model::Tick;
use crate::sys::clock::{LONGEST_KERNEL_TICK, MICROSECOND, MILLISECOND, SECOND};
use crate::sys::proc::RunCount;

const HOT_FOR: u64 = 2 * SECOND;
// Of run time in about the last second.
const MOST_DOZING_LOAD: u64 = 3 * MILLISECOND;
const MOST_LIGHT_LOAD: u64 = 50 * MILLISECOND;
const LONGEST_BRIEF_WAIT: u64 = 500 * MICROSECOND;
/// Waits that add up to less than one part in so many of a long run are brief too.
const BRIEF_PART: u64 = 20;
const CONTENDED_FOR: u64 = 50 * MILLISECOND;
/// A thread dozes once it has gone back to the same wait so often, each time within this long.
const LONGEST_DOZING_RUN: u64 = 150 * MICROSECOND;
const RETURNS_OF_DOZING: u8 = 2;
const MOST_RETURNS: u8 = 8;

/// How much a hot thread does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Load {
    /// It wakes only to go back to the same wait, so its latest snapshot is likely to hold.
    Dozing,
    /// It sleeps most of the time.
    Light,
    Heavy,
}

#[derive(Default)]
pub struct Account {
    /// As last read.
    pub(super) count: RunCount,
    /// The latest snapshot holds for as long as `count` equals this.
    rests_at: Option<RunCount>,
    /// When `count` was last seen to change; 0 if never.
    pub(super) ran_at: u64,
    /// When it was last known to be as its latest snapshot has it.
    pub(super) unchanged_at: u64,
    pub(super) is_hot: bool,
    /// As its latest snapshot has it.
    pub(super) is_running: bool,
    is_busy: bool,
    /// When it was last seen to have waited for a CPU.
    queued_at: u64,
    /// Its run time up to `ran_at`, of which each second counts for less than the next.
    load_ns: u64,
    /// How often lately it was found in the same wait again. `None` until it is seen to sleep.
    returns: Option<u8>,
    pub(super) turn: Turn,
    /// The ticks since its last look at which it may have been running unseen.
    pub(super) unseen_ticks: Tick,
    /// `count` at its last look.
    looked_at: RunCount,
    /// Ticks since then have taken it to be running, without reading `count`.
    is_assumed: bool,
    /// When `take_run` was last asked, and how long it had been runnable by then.
    run_taken: Option<(u64, u64)>,
    correction: ShareCorrection,
    /// How much of its time of waiting for a CPU has been reported, or came before the recording.
    reported_queued_ns: Option<u64>,
}

impl Account {
    pub fn count(&self) -> RunCount {
        self.count
    }

    /// Whether it has had a CPU to itself lately.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn has_run(&self) -> bool {
        self.ran_at != 0
    }

    /// When it was last known not to have run since its latest snapshot.
    pub fn unchanged_at(&self) -> u64 {
        self.unchanged_at
    }

    /// It has run only because a stop of ours woke it.
    pub fn forget_run(&mut self) {
        self.ran_at = 0;
    }

    pub fn is_resting(&self) -> bool {
        self.rests_at == Some(self.count)
    }

    /// Says whether the latest snapshot holds until the thread runs again.
    pub fn set_resting(&mut self, is_resting: bool) {
        self.rests_at = is_resting.then_some(self.count);
    }

    pub fn set_running(&mut self, is_running: bool) {
        self.is_running = is_running;
        if is_running {
            self.end_dozing();
        }
    }

    pub fn note_look(&mut self, now: u64) {
        (self.looked_at, self.unchanged_at, self.is_assumed) = (self.count, now, false);
    }

    /// In place of a read of `count`. Returns about how long it has been runnable.
    pub fn assume_running(&mut self, now: u64) -> u64 {
        (self.unchanged_at, self.is_assumed, self.run_taken) = (now, true, None);
        (self.count.runnable_ns()).saturating_add(now.saturating_sub(self.ran_at))
    }

    /// It has been found in a wait, which may be the one that it was last found in.
    pub fn note_wait(&mut self, is_same: bool) {
        // One other wait doesn't end its dozing, so that this snapshot lasts as long as any.
        let counted = |it: u8| {
            if is_same {
                MOST_RETURNS.min(it + 1)
            } else {
                it / 2
            }
        };
        self.returns = Some(self.returns.map_or(0, counted));
    }

    pub(super) fn end_dozing(&mut self) {
        self.returns = self.returns.map(|_| 0);
    }

    /// Whether the latest snapshot should stand for this tick too, to keep the running share true.
    pub fn is_state_short(&mut self, now: u64, period_ns: u64) -> bool {
        if self.is_assumed {
            // Its switches meanwhile were our own stops.
            self.correction.pass_over(now, self.count);
        }
        (self.correction).holds(now, self.count, self.is_running, period_ns)
    }

    /// Whether it has mostly waited for a CPU since it was last seen running, and has yet to run
    /// for a period.
    pub fn has_hardly_moved(&self, period_ns: u64) -> bool {
        let ran = self.count.run_ns.saturating_sub(self.looked_at.run_ns);
        let queued = (self.count.queued_ns).saturating_sub(self.looked_at.queued_ns);
        self.is_running && ran < period_ns && queued > period_ns / 4
    }

    /// Whether its count shows it runnable for most of the time since its last look.
    pub fn has_kept_running(&self, now: u64) -> bool {
        let ran = (self.count.runnable_ns()).saturating_sub(self.looked_at.runnable_ns());
        !self.is_assumed && ran > now.saturating_sub(self.unchanged_at) / 2
    }

    /// The ticks at which it was running while it waited for its turn. Fractions go by chance.
    pub(super) fn take_unseen(&mut self, period_ns: u64) -> Tick {
        let ticks = u64::from(std::mem::take(&mut self.unseen_ticks));
        let Some(before) = self.rests_at.filter(|_| ticks > 0 && !self.is_running) else {
            return 0;
        };
        let ran = (self.count.runnable_ns()).saturating_sub(before.runnable_ns());
        // The last tick's part is for that tick to see.
        let unseen = (ran / (ticks + 1)).min(period_ns) * ticks;
        ((unseen + fastrand::u64(..period_ns)) / period_ns) as Tick
    }

    /// Since this was last asked: how long it has been runnable, and how long samples say so.
    pub(super) fn take_run(&mut self, now: u64, is_owed_sample: bool) -> (u64, u64) {
        let runnable_ns = self.count.runnable_ns();
        let (then, before) = self
            .run_taken
            .replace((now, runnable_ns))
            .unwrap_or((now, runnable_ns));
        let sampled_ns = if self.is_running || is_owed_sample {
            now.saturating_sub(then)
        } else {
            0
        };
        (runnable_ns.saturating_sub(before), sampled_ns)
    }

    /// The whole periods for which it has waited for a CPU since this was last asked.
    pub fn take_queued(&mut self, now: u64, period_ns: u64) -> u32 {
        // The kernel counts a wait only at its end. A running thread's count changes more often.
        let unchanged_for = now.saturating_sub(self.ran_at + LONGEST_KERNEL_TICK);
        let is_waiting = self.is_running && self.has_run() && self.count.run_ns > 0;
        let queued_ns = self.count.queued_ns + if is_waiting { unchanged_for } else { 0 };
        let reported = self.reported_queued_ns.get_or_insert(queued_ns);
        let periods = queued_ns.saturating_sub(*reported) / period_ns;
        *reported += periods * period_ns;
        periods.min(u32::MAX.into()) as u32
    }

    /// `count` has changed from `before`.
    pub(super) fn note_run(&mut self, before: RunCount, now: u64) {
        let ran = self.count.run_ns.saturating_sub(before.run_ns);
        let (load_ns, age) = (self.load_ns.min(SECOND), now.saturating_sub(self.ran_at));
        self.load_ns = load_ns * SECOND / (SECOND + age) + ran.min(SECOND);
        if ran > LONGEST_DOZING_RUN * self.count.switches.saturating_sub(before.switches) {
            self.end_dozing();
        }
        let queued = self.count.queued_ns.saturating_sub(before.queued_ns);
        if queued > LONGEST_BRIEF_WAIT.max(ran / BRIEF_PART) {
            self.queued_at = now;
        }
        self.ran_at = now;
    }

    /// A tick has read `count`.
    pub(super) fn note_read(&mut self, now: u64) {
        // One that waits for a CPU at this moment shows it only by having waited before.
        self.is_busy = self.is_running && now.saturating_sub(self.queued_at) > CONTENDED_FOR;
        if self.is_resting() {
            (self.unchanged_at, self.unseen_ticks) = (now, 0);
        }
    }

    /// Whether it has lately run for long enough that a tick could have caught it.
    pub(super) fn has_worked(&self) -> bool {
        self.load_ns >= MILLISECOND
    }

    pub(super) fn load(&self) -> Load {
        match (self.returns, self.load_ns) {
            (Some(RETURNS_OF_DOZING..), ..MOST_DOZING_LOAD) => Load::Dozing,
            (Some(_), ..MOST_LIGHT_LOAD) => Load::Light,
            _ => Load::Heavy,
        }
    }

    pub(super) fn stays_hot(&self, now: u64) -> bool {
        let is_recent = self.has_run() && now.saturating_sub(self.ran_at) <= HOT_FOR;
        is_recent || self.is_running || !self.is_resting()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: u64 = 10 * MILLISECOND;

    /// It has woken so often, 100 ms apart, and each time gone back to its wait after `run_ns`.
    fn after_wakes(wakes: u64, run_ns: u64) -> Account {
        let mut account = Account::default();
        for wake in 1..=wakes {
            let before = account.count;
            (account.count.run_ns, account.count.switches) = (wake * run_ns, wake);
            account.note_run(before, wake * 100 * MILLISECOND);
            account.note_wait(true);
            account.set_resting(true);
        }
        account
    }

    #[test]
    fn only_a_thread_that_does_next_to_nothing_dozes() {
        for (wakes, run_ns, load) in [
            (0, 0, Load::Heavy),
            (1, 20 * MICROSECOND, Load::Light),
            (30, 20 * MICROSECOND, Load::Dozing),
            (30, 200 * MICROSECOND, Load::Light),
            (30, 20 * MILLISECOND, Load::Heavy),
        ] {
            assert_eq!(
                after_wakes(wakes, run_ns).load(),
                load,
                "{wakes} of {run_ns} ns"
            );
        }
    }

    #[test]
    fn ticks_that_assume_running_leave_no_debt_and_vouch_for_nothing() {
        let (mut account, mut now) = (Account::default(), 0);
        account.set_running(true);
        for _ in 0..10 {
            let runnable_ns = account.assume_running(now + PERIOD);
            assert_eq!(runnable_ns, account.count.run_ns + PERIOD);
            let before = account.count;
            now += 250 * MILLISECOND;
            account.count.run_ns += 240 * MILLISECOND;
            account.count.switches += 250;
            account.note_run(before, now);
            assert!(!account.is_state_short(now, MILLISECOND) && !account.has_kept_running(now));
            account.note_look(now);
        }
        account.set_running(false);
        account.count.run_ns += MILLISECOND / 2;
        account.count.switches += 10;
        assert!(!account.is_state_short(now + MILLISECOND, MILLISECOND));
    }

    #[test]
    fn unseen_time_is_made_up_without_bias() {
        let made_up = |ticks, run_ns| {
            let mut account = after_wakes(1, MICROSECOND);
            (account.unseen_ticks, account.count.run_ns) = (ticks, MICROSECOND + run_ns);
            account.take_unseen(PERIOD)
        };
        fastrand::seed(1);
        assert_eq!(
            [
                made_up(0, PERIOD),
                made_up(9, 10 * PERIOD),
                made_up(9, 99 * PERIOD)
            ],
            [0, 9, 9]
        );
        let total: Tick = (0..10_000).map(|_| made_up(9, PERIOD / 10)).sum();
        assert!((800..1000).contains(&total), "{total}");
    }
}
