//! The backend that lets the kernel sample running threads, and stops none.

mod events;
mod follow;
mod merge;
mod records;
mod supply;

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use rustc_hash::{FxHashMap, FxHashSet};

use self::events::Rings;
use self::merge::Merger;
use self::records::Record;
use self::supply::{Supply, Token};
use super::job::{Due, Job};
use super::{Backend, Settings};
use crate::model::Pid;
use crate::model::record::{RingCosts, StackEnd};
use crate::sys::clock::{self, MICROSECOND, MILLISECOND};
use crate::sys::perf::Event;
use crate::sys::proc::{self, Task};
use crate::sys::signals;
use crate::sys::wait::{self, Report};

/// A record is in its ring at most this long after its time.
const WRITE_DELAY: u64 = 50 * MICROSECOND;
/// For this long after a loss, run time without samples is put down to it.
const AFTER_LOSS: u64 = 200 * MILLISECOND;
const MOST_ROUNDS: usize = 10;

const TOO_MANY_THREADS: &str = "{} has more threads than perf events can be opened for, so some \
    have no stacks while they run; raise `ulimit -n`, or use --engine ptrace";

pub struct Perf {
    rings: Rings,
    /// They must stay open, even when their threads are gone: the children's hang on them.
    events: Vec<Event>,
    merger: Merger<(u32, Record)>,
    supplies: FxHashMap<Pid, Supply>,
    ready: Epoll,
    child_signals: SignalFd,
    lost_at: Option<u64>,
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
            events: Vec::new(),
            merger: Merger::new(),
            supplies: FxHashMap::default(),
            ready,
            child_signals,
            lost_at: None,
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
                costs.peak_bytes = costs.peak_bytes.max((first.len() + second.len()) as u64);
                merge::split(first, second, |bytes| {
                    if let Some((time, record)) = records::parse(bytes) {
                        self.merger.push(time, (place as u32, record));
                    }
                });
            });
        }
        while let Some((ring, record)) = self.merger.pop(watermark) {
            self.follow(job, ring as usize, record);
        }
    }

    fn pay(&mut self, job: &mut Job, tid: Pid, token: Token) {
        let Some(process) = job
            .pids
            .get(&tid)
            .and_then(|pid| job.processes.get_mut(pid))
        else {
            return;
        };
        if let Some(thread) = process.threads.get_mut(&tid)
            && let Some(due) = thread.due.take()
        {
            (job.copier).update_maps(&mut process.memory, thread.task, &job.channel);
            let (wait, stack) = token.into_snapshot();
            job.snapshot(tid, due.since, wait, stack);
        }
    }
}

impl Backend for Perf {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.ready.0.as_fd()
    }

    fn wake_at(&self) -> u64 {
        u64::MAX
    }

    fn await_exec(&mut self, pid: Pid) -> Result<()> {
        let events = self.rings.follow(pid, true);
        self.events = events.map_err(|errno| events::explain_for(Task::leader(pid), errno))?;
        Ok(())
    }

    fn attach(&mut self, job: &mut Job, pid: Pid) -> Result<()> {
        let (stat, mut seen) = (Task::leader(pid).stat_once()?, FxHashSet::default());
        for _ in 0..MOST_ROUNDS {
            let mut tids = proc::threads(pid);
            tids.retain(|&tid| !job.pids.contains_key(&tid) && seen.insert(tid));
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
                if !job.processes.contains_key(&pid) {
                    job.found_process(pid, &stat);
                }
                if matches!(events, Err(Errno::EMFILE)) {
                    job.warn("perf events", pid, TOO_MANY_THREADS);
                }
                job.start_thread(task, None);
                if let Ok(events) = events {
                    self.events.extend(events);
                    self.supplies.insert(task.tid, Supply::default());
                }
            }
            self.pump(job);
        }
        Ok(())
    }

    fn pump(&mut self, job: &mut Job) {
        let _ = self.ready.wait(&mut [EpollEvent::empty(); 64], 0u8);
        self.read_rings(job, clock::now() - WRITE_DELAY);
        if let Ok(Some(_)) = self.child_signals.read_signal() {
            job.has_command_ended = job.command.and_then(wait::peek) == Some(Report::Ended);
        }
    }

    fn sample_running(&mut self, job: &mut Job, tid: Pid, due: Due) {
        let Some(thread) = job.thread(tid) else {
            return;
        };
        let has_lost = self
            .lost_at
            .is_some_and(|at| due.asked_at < at + AFTER_LOSS);
        let filler = match (has_lost, self.rings.sees_kernel) {
            (true, _) => Some(Token::Missing(StackEnd::Dropped)),
            (_, false) => Some(Token::InKernel),
            _ => None,
        };
        let token = match self.supplies.get_mut(&tid) {
            Some(supply) => {
                supply.reconcile(thread.count.run_ns, self.rings.period_ns, filler);
                supply.fresh()
            }
            None => Some(Token::Missing(StackEnd::NotSampled)),
        };
        // Without a fresh sample, a thread that was running goes on as it was, and one that has
        // only begun to waits for its next.
        if token.is_some() || !thread.is_running() {
            thread.due.get_or_insert(due);
        }
        if let Some(token) = token {
            self.pay(job, tid, token);
        }
    }

    fn settle(&mut self, job: &mut Job, tid: Pid) {
        if job.thread(tid).is_some_and(|thread| thread.due.is_some()) {
            let token = self.supplies.entry(tid).or_default().any();
            self.pay(job, tid, token);
        }
    }

    fn finish(&mut self, job: &mut Job) {
        self.read_rings(job, u64::MAX);
        for tid in job.pids.keys().copied().collect::<Vec<_>>() {
            self.settle(job, tid);
        }
    }
}
