//! Which of a job's processes a tick attends to, and what is owed to those that it has passed over.

use super::Job;
use crate::engine::activity::Changes;
use crate::model::observation::{Stack, Wait};
use crate::model::record::{StackEnd, State};
use crate::model::{Pid, Tick};
use crate::sys::clock;

impl Job {
    /// The processes that this tick must ask for their changes. `runnable` counts the threads of the
    /// whole machine that are, the caller included.
    pub fn begin_tick(
        &mut self,
        tick: Tick,
        runnable: impl FnOnce() -> Option<usize>,
        has_made_no_call: impl Fn(Pid) -> bool,
    ) -> Vec<Pid> {
        self.polling.begin_tick(tick);
        if self.polling.has_turns_of_surveys() {
            let is_explained = |job: &mut Self| {
                runnable().is_some_and(|it| job.has_still_running(it - 1, has_made_no_call))
            };
            if self.wakes.is_seeking_waker() || !is_explained(self) {
                self.polling.suspect_wake(tick);
            }
        }
        let stride = self.polling.longest_stride().into();
        self.costs.longest_stride = self.costs.longest_stride.max(stride);
        let due = (self.rests.iter())
            .filter(|(_, rest)| !rest.is_some_and(|it| self.polling.passes_over(it)));
        due.map(|(&pid, _)| pid).collect()
    }

    pub fn changes(&mut self, pid: Pid, tick: Tick) -> Option<Changes> {
        let process = self.processes.get_mut(&pid)?;
        let changes = process.changes(clock::now(), &mut self.polling);
        let has_work_left = process.title.is_stale() || process.locks.is_incomplete();
        self.rests
            .insert(pid, changes.rest.filter(|_| !has_work_left));
        if changes.is_partial {
            self.wakes.note_unseen(pid, tick);
        }
        self.wakes
            .set_unsurveyed(pid, changes.is_unsurveyed && changes.rest.is_none());
        Some(changes)
    }

    /// Whether so many of the threads that were running still are.
    fn has_still_running(&mut self, count: usize, has_made_no_call: impl Fn(Pid) -> bool) -> bool {
        let is_awake = |tid: &&Pid| {
            let process = self.pids.get(tid).and_then(|it| self.processes.get_mut(it));
            (process.and_then(|it| it.threads.get_mut(tid))).is_some_and(|it| {
                it.steady_run.goes_on(|| has_made_no_call(**tid)) || it.is_awake()
            })
        };
        let running = &self.running;
        count <= running.len() && running.iter().filter(is_awake).take(count).count() == count
    }

    /// A thread is known to have run, so it needn't wait to be found.
    pub fn note_event(&mut self, tid: Pid) -> Option<()> {
        let pid = *self.pids.get(&tid)?;
        self.processes
            .get_mut(&pid)?
            .recount_out_of_turn(tid, &self.polling);
        self.end_rest(pid);
        Some(())
    }

    /// Has the next tick attend to a process.
    pub fn end_rest(&mut self, pid: Pid) {
        (self.rests.get_mut(&pid).into_iter()).for_each(|rest| *rest = None);
    }

    /// The tick from which to count the time that a thread has run while ticks passed it over.
    pub fn unseen_since(&mut self, tid: Pid, tick: Tick) -> Option<Tick> {
        let is_owed_sample = self.request(tid).is_some_and(|it| it.blocked.is_none());
        let account = self
            .processes
            .get_mut(self.pids.get(&tid)?)?
            .runs
            .account(tid)?;
        let unseen = (self.polling).take_unseen(account, is_owed_sample, self.settings.period_ns);
        (unseen > 0).then_some(())?;
        Some(
            tick.saturating_sub(unseen)
                .max(self.thread(tid)?.snapshots.latest()?.0),
        )
    }

    /// For a thread that no tick will look at again, or not until a pause is over.
    pub fn count_last_unseen_run(&mut self, tid: Pid, tick: Tick) {
        self.note_event(tid);
        if self.paused_at.is_none()
            && let Some(since) = self.unseen_since(tid, tick)
        {
            self.count_unseen_run(tid, since);
        }
    }

    /// For a run that is over, and so has no stack.
    pub fn count_unseen_run(&mut self, tid: Pid, since: Tick) {
        let no_stack = Stack::Missing(StackEnd::BetweenLooks);
        self.note_run(tid);
        self.snapshot(tid, since, Wait::plain(State::Running), no_stack);
    }
}
