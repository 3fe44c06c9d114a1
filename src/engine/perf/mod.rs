//! The backend that lets the kernel sample running threads, and stops none.

mod events;
mod first_period;
mod follow;
mod merge;
mod records;
mod sample_queue;
mod shortfall;

use std::os::fd::AsFd;

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use rustc_hash::{FxHashMap, FxHashSet};

use self::events::Rings;
use self::first_period::FirstPeriod;
use self::merge::Merger;
use self::records::Record;
use self::sample_queue::{CpuSample, SampleQueue};
use self::shortfall::Look;
use super::backend::{Abilities, Backend};
use super::settings::Settings;
use super::targets::{Job, SampleRequest};
use crate::model::Pid;
use crate::model::record::{Engine, RingCosts, StackEnd};
use crate::sys::clock::{self, MICROSECOND, MILLISECOND};
use crate::sys::perf::Event;
use crate::sys::proc::{self, Task};
use crate::sys::signals;
use crate::sys::wait::{self, Report};

/// A record is in its ring at most this long after its time.
const WRITE_DELAY: u64 = 50 * MICROSECOND;
/// For this long after a loss, run time without samples is put down to it.
const AFTER_LOSS: u64 = 200 * MILLISECOND;
/// Losses come in bursts, and a search reads all of `/proc`.
const SEARCH_DELAY: u64 = 100 * MILLISECOND;
const CLOSING_INTERVAL: u64 = 200 * MILLISECOND;
const MOST_ROUNDS: usize = 10;

const TOO_MANY_THREADS: &str = "{} has more threads than perf events can be opened for, so some \
    have no stacks while they run; raise `ulimit -n`, or use --engine ptrace";

pub struct Perf {
    rings: Rings,
    /// By the thread that they were opened on.
    events: FxHashMap<Pid, Vec<Event>>,
    /// Those of threads that have ended. The events of all that a thread started hang on its own.
    orphans: Vec<Event>,
    next_closing_at: u64,
    first_period: FirstPeriod,
    merger: Merger<(u32, Record)>,
    queues: FxHashMap<Pid, SampleQueue>,
    ready: Epoll,
    child_signals: SignalFd,
    /// Records have the kernel's own time, whatever namespace we are in.
    clock_offset: i64,
    lost_at: Option<u64>,
    /// When to look for threads and processes whose births or exits may have been lost.
    search_at: Option<u64>,
}

/// Tries whether the engine works, for a process or a child of ours. Says if it sees the kernel.
pub fn try_perf(pid: Option<Pid>) -> Result<bool> {
    let rings = Rings::open(MILLISECOND, Some(1), false)?;
    let task = Task::leader(pid.unwrap_or(std::process::id() as Pid));
    (rings.follow(task.tid, true)).map_err(|errno| events::explain_for(task, errno))?;
    Ok(rings.sees_kernel)
}

impl Perf {
    pub(super) fn new(settings: &Settings, ring_pages: Option<usize>) -> Result<Self> {
        let rings = Rings::open(settings.period_ns, ring_pages, settings.with_children)?;
        let child_signals = signals::divert(&Signal::SIGCHLD.into())?;
        let ready = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let half_full = rings.by_cpu.iter().map(|(_, ring)| ring.descriptor());
        for descriptor in half_full.chain([child_signals.as_fd()]) {
            ready.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        Ok(Self {
            rings,
            events: FxHashMap::default(),
            orphans: Vec::new(),
            next_closing_at: 0,
            first_period: FirstPeriod::default(),
            merger: Merger::new(),
            queues: FxHashMap::default(),
            ready,
            child_signals,
            clock_offset: clock::namespace_offset(),
            lost_at: None,
            search_at: None,
        })
    }

    /// Moves every ring's records to the merger, and handles those up to `watermark`.
    fn read_rings(&mut self, job: &mut Job, watermark: u64) {
        job.costs
            .rings
            .resize(self.rings.by_cpu.len(), RingCosts::default());
        for (place, (cpu, ring)) in self.rings.by_cpu.iter_mut().enumerate() {
            let costs = &mut job.costs.rings[place];
            (costs.cpu, costs.size_bytes) = (*cpu, ring.size() as u64);
            ring.drain(|first, second| {
                let filled = (first.len() + second.len()) as u64;
                costs.peak_bytes = costs.peak_bytes.max(filled);
                // The kernel tells of a loss only with its next record, which may never come.
                if filled > costs.size_bytes / 4 * 3 {
                    self.search_at.get_or_insert(clock::now() + SEARCH_DELAY);
                }
                merge::split(first, second, |bytes| {
                    if let Some((time, record)) = records::parse(bytes) {
                        self.merger.push(
                            time.saturating_add_signed(self.clock_offset),
                            (place as u32, record),
                        );
                    }
                });
            });
        }
        while let Some((ring, record)) = self.merger.pop(watermark) {
            self.follow(job, ring as usize, record);
        }
    }

    fn answer(&mut self, job: &mut Job, tid: Pid, sample: CpuSample) {
        if let Some((task, request)) = job.task(tid).zip(job.take_request(tid)) {
            job.update_maps(task);
            let (wait, stack) = sample.into_snapshot();
            job.snapshot(tid, request.since, wait, stack);
        }
    }

    /// Closes the events that have nobody left to follow.
    fn close_orphans(&mut self, now: u64) {
        if !self.orphans.is_empty() && now >= self.next_closing_at {
            self.next_closing_at = now + CLOSING_INTERVAL;
            self.orphans.retain(|event| !event.is_finished());
        }
    }
}

impl Backend for Perf {
    fn abilities(&self) -> Abilities {
        Abilities {
            engine: Engine::Perf,
            reports_mappings: true,
            reports_every_exit: false,
            samples_on_demand: false,
            distorts_run_times: false,
            occupies_ptrace: false,
        }
    }

    fn wait(&mut self, job: &mut Job, until: u64) {
        // A ring ends the sleep only once it is half full, and the coming tick needs all of it.
        clock::sleep_until(until, [self.ready.0.as_fd()]);
        self.pump(job);
    }

    fn await_exec(&mut self, pid: Pid) -> Result<()> {
        let events = self.rings.follow(pid, true);
        let mut events = events.map_err(|errno| events::explain_for(Task::leader(pid), errno))?;
        events.extend(self.rings.keep_with(pid));
        self.events.insert(pid, events);
        Ok(())
    }

    fn attach(&mut self, job: &mut Job, pid: Pid) -> Result<()> {
        let (stat, mut seen) = (Task::leader(pid).stat()?, FxHashSet::default());
        for _ in 0..MOST_ROUNDS {
            let mut tids = proc::threads(pid);
            tids.retain(|&tid| job.task(tid).is_none() && seen.insert(tid));
            if tids.is_empty() {
                break;
            }
            for task in tids.into_iter().map(|tid| Task { pid, tid }) {
                let events = self.rings.follow(task.tid, false);
                if let Err(errno) = events.as_ref().map(drop)
                    && !matches!(errno, Errno::ESRCH | Errno::EMFILE)
                {
                    return Err(events::explain_for(task, *errno));
                }
                if !job.has_process(pid) {
                    job.found_process(pid, &stat);
                }
                if matches!(events, Err(Errno::EMFILE)) {
                    job.warn("perf events", pid, TOO_MANY_THREADS);
                }
                job.start_thread(task, None);
                if let Ok(events) = events {
                    self.orphans
                        .extend(self.events.insert(task.tid, events).into_iter().flatten());
                    self.queues.insert(task.tid, SampleQueue::default());
                }
            }
            self.pump(job);
        }
        Ok(())
    }

    fn pump(&mut self, job: &mut Job) {
        let _ = self.ready.wait(&mut [EpollEvent::empty(); 64], 0u8);
        let now = clock::now();
        self.close_orphans(now);
        self.read_rings(job, now.saturating_sub(WRITE_DELAY));
        if let Some(period_ns) = self.first_period.change(self.rings.period_ns, now) {
            let events = self.events.values().flatten().chain(&self.orphans);
            events.for_each(|event| event.set_period(period_ns));
        }
        if self.search_at.take_if(|at| now >= *at).is_some() {
            self.find_unannounced(job);
            self.forget_ended(job);
        }
        if let Ok(Some(_)) = self.child_signals.read_signal() {
            job.has_command_ended = job.command.and_then(wait::peek) == Some(Report::Ended);
        }
    }

    fn sample_running(&mut self, job: &mut Job, tid: Pid, request: SampleRequest) {
        let run_ns = job.account(tid).map_or(0, |it| it.count().run_ns);
        let Some(thread) = job.thread(tid) else {
            return;
        };
        let has_lost = self
            .lost_at
            .is_some_and(|at| request.asked_at < at + AFTER_LOSS);
        let filler = match (has_lost, self.rings.sees_kernel) {
            (true, _) => Some(CpuSample::Missing(StackEnd::Dropped)),
            (_, false) => Some(CpuSample::InKernel),
            _ => None,
        };
        let look = Look {
            tick: request.since,
            run_ns,
            was_running: thread.snapshots.is_running(),
        };
        let sample = match self.queues.get_mut(&tid) {
            Some(queue) => queue.for_tick(look, self.rings.period_ns, filler),
            None => Some(CpuSample::Missing(StackEnd::NotSampled)),
        };
        // Without a fresh sample, a thread that was running goes on as it was, and one that has
        // only begun to waits for its next.
        if sample.is_some() || !look.was_running {
            thread.snapshots.request.get_or_insert(request);
        }
        if let Some(sample) = sample {
            self.answer(job, tid, sample);
        }
    }

    fn settle(&mut self, job: &mut Job, tid: Pid) {
        if job.request(tid).is_some() {
            let sample = self.queues.entry(tid).or_default().any();
            self.answer(job, tid, sample);
        }
    }

    fn finish(&mut self, job: &mut Job) {
        self.read_rings(job, u64::MAX);
        for tid in job.tids() {
            self.settle(job, tid);
        }
    }
}
