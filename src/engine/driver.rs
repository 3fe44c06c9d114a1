//! The engine's loop: events as they come, a tick in each period.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::census::Budgets;
use super::copy::Copier;
use super::counters::Meter;
use super::examine::examine;
use super::job::{Job, NAME_CHECKS};
use super::perf::Perf;
use super::ptrace::Tracer;
use super::targets::Finder;
use super::{Backend, Channel, Kind, Order, Settings, Subject, locks};
use crate::model::observation::{Observation, Retake, Scout};
use crate::model::record::{Costs, Mark};
use crate::model::{Pid, Tick};
use crate::sys::clock::{self, MILLISECOND, SECOND};

const MOST_RETAKES: u8 = 2;

struct Driver {
    job: Job,
    backend: Box<dyn Backend>,
    finder: Option<Finder>,
    budgets: Budgets,
    meter: Meter,
    paused_at: Option<u64>,
    is_stopping: bool,
    next_interval: Tick,
    costs_sent_at: u64,
    own_cpu_before: u64,
    /// Threads whose names are still to be read in this round.
    unnamed: Vec<Pid>,
}

/// Samples until told to stop, the time is up or the subject has ended.
///
/// Must have a thread to itself: its tracees are let go when that thread exits, which disturbs
/// them less than any request could. `on_start` gets the time at which the first period begins.
pub fn run(
    settings: Settings,
    subject: Subject,
    channel: Arc<Channel>,
    scout: Box<dyn Scout>,
    on_start: impl FnOnce(u64) -> Result<()>,
) -> Result<()> {
    clock::be_punctual();
    let backend: Box<dyn Backend> = match settings.kind {
        Kind::Ptrace => Box::new(Tracer::new(&settings)?),
        Kind::Perf { ring_pages } => Box::new(Perf::new(&settings, ring_pages)?),
    };
    let mut driver = Driver {
        backend,
        finder: None,
        budgets: Budgets::default(),
        meter: Meter::default(),
        paused_at: settings.paused.then_some(0),
        is_stopping: false,
        next_interval: settings.interval.unwrap_or(Tick::MAX),
        costs_sent_at: 0,
        own_cpu_before: 0,
        unnamed: Vec::new(),
        job: Job::new(settings, channel, Copier::new(scout)),
    };
    let result = driver
        .begin(subject, on_start)
        .and_then(|()| driver.sample());
    let end = driver.end_tick();
    driver.backend.finish(&mut driver.job);
    driver.end_pause();
    driver.job.channel.send(Observation::Progress(end));
    driver.send_costs();
    result
}

impl Driver {
    fn begin(&mut self, subject: Subject, on_start: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        let mut gate = None;
        match subject {
            Subject::Command(pid, held) => {
                self.backend.await_exec(pid)?;
                (self.job.command, gate) = (Some(pid), Some(held));
            }
            Subject::Running(selection) => {
                let finder = self.finder.insert(Finder::new(selection));
                finder.attach_all(&mut self.job, self.backend.as_mut())?;
            }
        }
        let start = clock::now();
        self.job.schedule.begin(start);
        on_start(start)?;
        gate.into_iter().for_each(|gate| gate.open());
        Ok(())
    }

    fn sample(&mut self) -> Result<()> {
        loop {
            let wake_at = self.wake_at().min(self.backend.wake_at());
            let descriptors = [self.backend.descriptor(), self.job.channel.descriptor()];
            let [has_events, has_orders] = clock::sleep_until(wake_at, descriptors);
            if has_events || clock::now() >= self.backend.wake_at() {
                self.backend.pump(&mut self.job);
            }
            if has_orders {
                self.obey();
            }
            let now = clock::now();
            if self.is_over(now) {
                return Ok(());
            }
            if self.job.channel.is_overflowing() {
                bail!("the capture can't be written fast enough; put it on a faster disk");
            }
            if let Some(finder) = &mut self.finder {
                finder.attach_newcomers(&mut self.job, self.backend.as_mut(), now);
            }
            if self.paused_at.is_some() {
                self.close_intervals(self.job.schedule.tick_at(now));
            } else if now >= self.job.schedule.fires_at() && !self.has_had_its_one_tick() {
                self.tick(now);
            }
        }
    }

    fn has_had_its_one_tick(&self) -> bool {
        self.job.settings.once && self.job.costs.ticks > 0
    }

    fn ends_at(&self) -> u64 {
        let (schedule, duration) = (&self.job.schedule, self.job.settings.duration_ns);
        let chosen = schedule.start.saturating_add(duration.unwrap_or(u64::MAX));
        chosen.min(schedule.time_of(Tick::MAX - 2))
    }

    fn end_tick(&self) -> Tick {
        (self.job.schedule).tick_at(clock::now().min(self.ends_at()))
    }

    fn wake_at(&self) -> u64 {
        let now = clock::now();
        let next = match self.paused_at {
            _ if self.has_had_its_one_tick() => now + MILLISECOND,
            Some(_) => now + 100 * MILLISECOND,
            None => self.job.schedule.fires_at(),
        };
        next.min(self.ends_at())
    }

    fn is_over(&mut self, now: u64) -> bool {
        if self.has_had_its_one_tick() {
            self.job.channel.hurry();
            // The recorder orders its retakes before it counts as drained.
            let is_done = !self.backend.is_busy() && self.job.channel.is_drained();
            return is_done && !self.obey() || self.is_stopping;
        }
        let has_ended = match &mut self.finder {
            Some(finder) => !finder.has_targets(&self.job),
            None => self.job.has_command_ended,
        };
        has_ended || self.is_stopping || now >= self.ends_at()
    }

    /// Returns whether there was any order.
    fn obey(&mut self) -> bool {
        let orders = self.job.channel.take_orders();
        for order in &orders {
            match order {
                Order::Stop => self.is_stopping = true,
                Order::TogglePause if self.paused_at.is_some() => self.resume(),
                Order::TogglePause => self.pause(),
                Order::Retake(retake) => self.retake(*retake),
            }
        }
        !orders.is_empty()
    }

    fn pause(&mut self) {
        self.paused_at = Some(self.job.elapsed());
        let tick = self.job.schedule.tick_at(clock::now());
        self.job.channel.send(Observation::Paused(tick));
        for process in self.job.processes.values_mut() {
            process
                .threads
                .values_mut()
                .for_each(|thread| thread.due = None);
        }
    }

    fn end_pause(&mut self) {
        if let Some(start_ns) = self.paused_at.take() {
            self.job.channel.send(Observation::Mark(Mark {
                process: 0,
                start_ns,
                end_ns: self.job.elapsed(),
                name: "paused".to_owned(),
            }));
        }
    }

    fn resume(&mut self) {
        self.end_pause();
        let tick = self.job.schedule.tick_at(clock::now());
        self.job.schedule.skip_to(tick);
        for process in self.job.processes.values_mut() {
            for thread in process.threads.values_mut() {
                (thread.rests_at, thread.latest, thread.start) = (None, None, tick);
                process.census.watch(thread);
            }
        }
    }

    fn tick(&mut self, now: u64) {
        // Births and deaths so far count for this tick.
        self.backend.pump(&mut self.job);
        let (tick, missed) = self.job.schedule.fire(now);
        self.close_intervals(tick);
        self.job.costs.ticks += 1;
        self.job.costs.missed_ticks += u64::from(missed);
        let pids: Vec<Pid> = self.job.processes.keys().copied().collect();
        for pid in pids {
            self.sample_process(pid, tick);
        }
        self.job.channel.send(Observation::Progress(tick + 1));
        // However much there is to do, the target keeps half the time.
        let done = clock::now();
        self.job
            .schedule
            .rest_until(done + (done - now).min(100 * MILLISECOND));
        self.check_names(done);
        self.meter.read(&mut self.job, done);
        if done - self.costs_sent_at >= SECOND {
            self.send_costs();
        }
    }

    fn sample_process(&mut self, pid: Pid, tick: Tick) {
        let Some(process) = self.job.processes.get_mut(&pid) else {
            return;
        };
        let changed = (process.census).take(pid, &mut process.threads, &mut self.budgets);
        process.counters.is_stale |= !changed.is_empty();
        for (place, &tid) in changed.iter().enumerate() {
            if place > 0 {
                self.backend.pump(&mut self.job);
            }
            if self.needs_a_look(tid, tick) {
                examine(&mut self.job, self.backend.as_mut(), tid, tick);
            }
        }
        if !changed.is_empty() {
            locks::update_owners(&mut self.job, pid, tick);
        }
        let is_unwatched = self.job.settings.kind != Kind::Ptrace;
        let process = self.job.processes.get(&pid);
        if process.is_some_and(|p| p.threads.is_empty() && (p.is_foreign || is_unwatched)) {
            self.job.end_process(pid);
        }
    }

    fn needs_a_look(&mut self, tid: Pid, tick: Tick) -> bool {
        let Settings {
            period_ns,
            guard_calls,
            suspend_always,
            ..
        } = self.job.settings;
        let Some(thread) = self.job.thread(tid).filter(|thread| thread.start <= tick) else {
            return false;
        };
        // The kernel doesn't count the time that a guarded thread spends in our stops.
        let may_hold =
            !guard_calls && !suspend_always && thread.due.is_none() && thread.latest.is_some();
        let (count, is_running) = (thread.count, thread.is_running());
        !(thread
            .balance
            .holds(clock::now(), count, is_running, period_ns)
            && may_hold)
    }

    fn retake(
        &mut self,
        Retake {
            tid,
            since,
            needs_walk,
        }: Retake,
    ) {
        let job = &mut self.job;
        let Settings { once, kind, .. } = job.settings;
        let Some(process) = job.process_of(tid) else {
            return;
        };
        let Some(thread) = process.threads.get_mut(&tid) else {
            return;
        };
        process.memory.needs_walks |= needs_walk;
        let is_latest = thread
            .latest
            .as_ref()
            .is_some_and(|latest| latest.0 == since);
        if !is_latest || thread.due.is_some() || self.paused_at.is_some() {
            return;
        }
        process.census.recount(thread);
        let is_as_it_was = thread.rests_at == Some(thread.count) || once;
        // For a running thread, any moment of the period is as good as another.
        let can_stop = thread.is_running() && kind == Kind::Ptrace;
        if (is_as_it_was || can_stop) && thread.retakes < MOST_RETAKES {
            thread.retakes += 1;
            process.census.watch(thread);
            examine(job, self.backend.as_mut(), tid, since);
        }
    }

    /// A thread that is named by another doesn't run, so nothing else would notice.
    fn check_names(&mut self, now: u64) {
        if self.unnamed.is_empty() {
            self.unnamed.extend(self.job.pids.keys());
        }
        let is_turn = self.job.costs.ticks.is_multiple_of(8);
        let mut tids = Vec::from_iter(self.unnamed.pop_if(|_| is_turn));
        for (round, age) in NAME_CHECKS.into_iter().enumerate() {
            while let Some(born) = self.job.newborn[round].pop_front_if(|born| born.1 + age <= now)
            {
                let is_alive = self.job.pids.contains_key(&born.0);
                tids.extend(is_alive.then_some(born.0));
                if let Some(next) = self.job.newborn.get_mut(round + 1).filter(|_| is_alive) {
                    next.push_back(born);
                }
            }
        }
        for tid in tids {
            if let Some(thread) = self.job.thread(tid).filter(|thread| !thread.is_running())
                && let Ok(stat) = thread.task.stat_once()
            {
                self.job.rename_in_retrospect(tid, &stat.name);
            }
        }
    }

    fn close_intervals(&mut self, tick: Tick) {
        let Some(length) = self
            .job
            .settings
            .interval
            .filter(|_| tick >= self.next_interval)
        else {
            return;
        };
        let boundary = tick - tick % length;
        self.next_interval = boundary.saturating_add(length);
        self.send_costs();
        self.job.channel.send(Observation::Interval(boundary));
        self.job.channel.hurry();
        (self.job.costs, self.job.pauses) = Default::default();
        self.own_cpu_before = clock::own_cpu();
        for process in self.job.processes.values_mut() {
            process.counters = Default::default();
            process.counters.is_stale = true;
            process
                .threads
                .values_mut()
                .for_each(|thread| thread.has_run = false);
        }
    }

    fn send_costs(&mut self) {
        let pauses = &self.job.pauses;
        self.costs_sent_at = clock::now();
        self.job.channel.send(Observation::Costs(Box::new(Costs {
            stops: pauses.total,
            pause_median_ns: pauses.percentile(50),
            pause_p99_ns: pauses.percentile(99),
            pause_longest_ns: pauses.longest,
            sampler_cpu_ns: clock::own_cpu() - self.own_cpu_before,
            ..self.job.costs.clone()
        })));
    }
}
