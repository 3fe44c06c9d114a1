//! The engine's loop: events as they come, a tick in each period.

use std::sync::Arc;

use anyhow::{Result, bail};
use nix::sys::signal::{SigSet, Signal};

use super::attach::Attacher;
use super::backend::{Abilities, Backend};
use super::channel::{Channel, Order};
use super::peer_search::{self, PeerSearch};
use super::perf::Perf;
use super::ptrace::Tracer;
use super::settings::{BackendChoice, Settings};
use super::targets::{Job, Selection};
use super::tick::{self, Ticker};
use crate::model::observation::{Observation, Prewalker};
use crate::model::record::{Costs, Mark};
use crate::model::{Pid, Tick};
use crate::runtime::Runtimes;
use crate::sys::clock::{self, MILLISECOND, SECOND};
use crate::sys::files;
use crate::sys::spawn::Gate;

const THREADS_PER_PUMP: usize = 64;
/// The recorder may take this long to recognise a runtime and ask for the first stacks again. A
/// shorter recording waits for that, or its sleeping threads would lack the runtime's frames.
const FIRST_RETAKES_WITHIN: u64 = 3 * SECOND;

const OUT_OF_DESCRIPTORS: &str = "the sampler ran out of file descriptors, so processes, stacks or \
    names may be missing; raise `ulimit -Hn`";

/// What to sample.
pub enum Subject {
    /// A child that waits to exec.
    Command(Pid, Gate),
    Running(Selection),
}

struct Driver {
    job: Job,
    backend: Box<dyn Backend>,
    attacher: Option<Attacher>,
    ticker: Ticker,
    peer_search: PeerSearch,
    is_stopping: bool,
    next_interval: Tick,
    costs_sent_at: u64,
    own_cpu_before: u64,
}

/// Samples until told to stop, the time is up or the subject has ended.
///
/// Must have a thread to itself: its tracees are let go when that thread exits, which disturbs
/// them less than any request could. `on_start` gets the time at which the first period begins.
pub fn run(
    settings: Settings,
    subject: Subject,
    channel: Arc<Channel>,
    (prewalker, runtimes): (Box<dyn Prewalker>, Runtimes),
    on_start: impl FnOnce(u64, Abilities) -> Result<()>,
) -> Result<()> {
    clock::be_punctual();
    SigSet::from(Signal::SIGCHLD).thread_block()?;
    let _listening = channel.clone().listen();
    let backend: Box<dyn Backend> = match settings.backend {
        BackendChoice::Ptrace => Box::new(Tracer::new(&settings)),
        BackendChoice::Perf { ring_pages } => Box::new(Perf::new(&settings, ring_pages)?),
    };
    let mut driver = Driver {
        backend,
        attacher: None,
        ticker: Ticker::new(),
        peer_search: PeerSearch::default(),
        is_stopping: false,
        next_interval: settings.interval.unwrap_or(Tick::MAX),
        costs_sent_at: 0,
        own_cpu_before: 0,
        job: Job::new(settings, channel, prewalker, runtimes),
    };
    let result = driver
        .begin(subject, on_start)
        .and_then(|()| driver.sample());
    let end = driver.job.schedule.tick_at(clock::now());
    if driver.job.settings.once {
        driver.job.ask_for_tasks();
    } else {
        driver.end_ticks(end);
    }
    driver.backend.finish(&mut driver.job);
    peer_search::send_wakes(&mut driver.job, Tick::MAX);
    driver.end_pause();
    driver.job.channel.send(Observation::Progress(end));
    driver.send_costs();
    result
}

impl Driver {
    fn begin(
        &mut self,
        subject: Subject,
        on_start: impl FnOnce(u64, Abilities) -> Result<()>,
    ) -> Result<()> {
        let mut gate = None;
        match subject {
            Subject::Command(pid, held) => {
                self.backend.await_exec(pid)?;
                (self.job.command, gate) = (Some(pid), Some(held));
            }
            Subject::Running(selection) => {
                let attacher = self.attacher.insert(Attacher::new(selection));
                attacher.attach_all(&mut self.job, self.backend.as_mut())?;
            }
        }
        let start = clock::now();
        (self.job.schedule).begin(start, self.job.settings.duration_ns);
        on_start(start, self.backend.abilities())?;
        gate.into_iter().for_each(|gate| gate.open());
        Ok(())
    }

    fn sample(&mut self) -> Result<()> {
        loop {
            // A tick may have taken the signal that came with an order.
            let wake_at = if self.job.channel.has_orders() {
                0
            } else {
                self.wake_at()
            };
            self.backend.wait(&mut self.job, wake_at);
            self.obey();
            let now = clock::now();
            if self.is_over(now) {
                return Ok(());
            }
            if self.job.channel.is_overflowing() {
                bail!("the capture can't be written fast enough; put it on a faster disk");
            }
            if self.has_had_last_tick(now) {
                continue;
            }
            if let Some(attacher) = &mut self.attacher {
                attacher.attach_newcomers(&mut self.job, self.backend.as_mut(), now);
            }
            if self.job.paused_at.is_some() {
                let tick = self.job.schedule.tick_at(now);
                self.close_intervals(tick);
                peer_search::send_wakes(&mut self.job, tick);
            } else if now >= self.job.schedule.fires_at() {
                self.tick(now);
            }
        }
    }

    fn has_had_last_tick(&self, now: u64) -> bool {
        self.job.settings.once && self.job.costs.ticks > 0 || now >= self.job.schedule.ends_at()
    }

    fn wake_at(&self) -> u64 {
        let now = clock::now();
        let next = match self.job.paused_at {
            _ if self.has_had_last_tick(now) => return now + MILLISECOND,
            Some(_) => now + 100 * MILLISECOND,
            None => self.job.schedule.fires_at(),
        };
        next.min(self.job.schedule.ends_at())
    }

    fn is_over(&mut self, now: u64) -> bool {
        if self.has_had_last_tick(now) {
            let is_early = now < self.job.schedule.start + FIRST_RETAKES_WITHIN;
            if !self.job.settings.once && (!is_early || self.job.paused_at.is_some()) {
                return true;
            }
            self.job.channel.hurry();
            // The recorder orders its retakes before it counts as drained.
            let is_done = !self.backend.is_busy() && self.job.channel.is_drained();
            return is_done && !self.obey() || self.is_stopping;
        }
        let has_ended = match &mut self.attacher {
            Some(attacher) => !attacher.has_targets(&self.job),
            None => self.job.has_command_ended,
        };
        has_ended || self.is_stopping
    }

    /// Returns whether there was any order.
    fn obey(&mut self) -> bool {
        let orders = self.job.channel.take_orders();
        for order in &orders {
            match order {
                Order::Stop => self.is_stopping = true,
                Order::TogglePause if self.job.paused_at.is_some() => self.resume(),
                Order::TogglePause => self.pause(),
                Order::Retake(_) if self.job.paused_at.is_some() => {}
                Order::Retake(retake) => {
                    tick::retake(&mut self.job, self.backend.as_mut(), *retake);
                }
            }
        }
        !orders.is_empty()
    }

    /// Counts the periods and the threads that ticks have passed over, since no further one will.
    fn end_ticks(&mut self, tick: Tick) {
        if self.job.paused_at.is_none() {
            self.job.costs.missed_ticks += u64::from(self.job.schedule.miss_until(tick));
        }
        for (place, tid) in self.job.tids().into_iter().enumerate() {
            self.job.count_last_unseen_run(tid, tick);
            if place % THREADS_PER_PUMP == THREADS_PER_PUMP - 1 {
                self.backend.pump(&mut self.job);
            }
        }
    }

    fn pause(&mut self) {
        let tick = self.job.schedule.tick_at(clock::now());
        self.end_ticks(tick);
        self.job.paused_at = Some(self.job.elapsed());
        self.job.channel.send(Observation::Paused(tick));
        for tid in self.job.tids() {
            self.job.take_request(tid);
        }
    }

    fn end_pause(&mut self) {
        if let Some(start_ns) = self.job.paused_at.take() {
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
        self.job.restart_snapshots(tick);
    }

    fn tick(&mut self, now: u64) {
        let (tick, missed) = self.job.schedule.fire(now);
        self.close_intervals(tick);
        self.job.costs.ticks += 1;
        self.job.costs.missed_ticks += u64::from(missed);
        let has_only_computed = (self.ticker).sample(&mut self.job, self.backend.as_mut(), tick);
        self.job.channel.send(Observation::Progress(tick + 1));
        // The signals of this tick's stops would otherwise end the coming sleep at once.
        self.backend.pump(&mut self.job);
        // However much there is to do, the target keeps half the time.
        let done = clock::now();
        self.job
            .schedule
            .rest_until(done + (done - now).min(100 * MILLISECOND));
        if !has_only_computed || self.job.peers.has_searches() {
            (self.peer_search).follow_tick(&mut self.job, self.backend.as_mut(), tick);
            self.job.check_names(done);
        }
        self.ticker.read_counters(&mut self.job, done);
        if done - self.costs_sent_at >= SECOND {
            self.send_costs();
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
        self.job.begin_interval();
        self.own_cpu_before = clock::own_cpu();
    }

    fn send_costs(&mut self) {
        if files::has_run_out() {
            self.job.warn("descriptors", 0, OUT_OF_DESCRIPTORS);
        }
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
