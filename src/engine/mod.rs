//! Watches a job and turns what it sees into observations.
//!
//! The schedule, the process tree and the sampling of blocked threads are common. A [`Backend`]
//! follows the job's lifecycle and gets the stacks of running threads.

mod balance;
mod calls;
mod census;
mod channel;
mod copy;
mod counters;
mod driver;
mod examine;
mod job;
mod locks;
mod pauses;
pub mod perf;
mod ptrace;
pub mod refusal;
mod schedule;
pub mod targets;
mod waits;

use std::os::fd::BorrowedFd;

use anyhow::Result;
pub use channel::{Channel, Order};
pub use driver::run;
use regex::Regex;

use self::job::{Due, Job};
use crate::model::record::State;
use crate::model::registers::Registers;
use crate::model::{Pid, Tick};
use crate::sys::proc::{Entry, Task};
use crate::sys::spawn::Gate;

/// How to sample.
#[derive(Clone, Debug)]
pub struct Settings {
    pub kind: Kind,
    pub period_ns: u64,
    pub duration_ns: Option<u64>,
    /// The length of each capture, for continuous profiling.
    pub interval: Option<Tick>,
    /// Take one sample of each thread, then end.
    pub once: bool,
    pub paused: bool,
    pub with_children: bool,
    pub suspend_always: bool,
    pub guard_calls: bool,
    /// Running threads aren't wanted, so they aren't stopped.
    pub only_blocked: bool,
    /// Threads with other names aren't stopped.
    pub only_threads: Option<Regex>,
}

impl Settings {
    /// The defaults, with this many samples a second.
    pub fn at_rate(rate: u32) -> Self {
        Self {
            kind: Kind::Ptrace,
            period_ns: crate::sys::clock::SECOND / u64::from(rate.max(1)),
            duration_ns: None,
            interval: None,
            once: false,
            paused: false,
            with_children: true,
            suspend_always: false,
            guard_calls: false,
            only_blocked: false,
            only_threads: None,
        }
    }
}

/// Where the stacks of running threads come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Ptrace,
    Perf { ring_pages: Option<usize> },
}

/// What to sample.
pub enum Subject {
    /// A child that waits to exec.
    Command(Pid, Gate),
    Running(targets::Selection),
}

trait Backend {
    /// Readable when `pump` has work.
    fn descriptor(&self) -> BorrowedFd<'_>;
    /// When `pump` must next be called, readable or not.
    fn wake_at(&self) -> u64;
    /// Follows a child from its coming exec on.
    fn await_exec(&mut self, pid: Pid) -> Result<()>;
    /// Adds a process to the job, with all its threads.
    fn attach(&mut self, job: &mut Job, pid: Pid) -> Result<()>;
    /// Handles what has happened, without waiting.
    fn pump(&mut self, job: &mut Job);
    /// Arranges for a snapshot of a running thread, now or soon.
    fn sample_running(&mut self, job: &mut Job, tid: Pid, due: Due);
    /// Does what can't wait until the backend is dropped.
    fn finish(&mut self, job: &mut Job);

    /// Arranges for a better snapshot of a blocked thread, if that does it no harm.
    fn stop_blocked(&mut self, _job: &mut Job, _tid: Pid, _due: Due) {}
    /// A thread that is owed a snapshot has blocked or ended.
    fn settle(&mut self, _job: &mut Job, _tid: Pid) {}
    /// Whether it is still working on a snapshot that it will finish by itself.
    fn is_busy(&self) -> bool {
        false
    }
    /// A thread has been found asleep, and its stack is about to be copied. `switches` is from its
    /// `schedstat`.
    fn note_asleep(&mut self, _task: Task, _entry: &Entry, _state: State, _switches: u64) {}
    /// Whether that copy is sound, given whether the thread has run meanwhile.
    fn confirm_asleep(&mut self, _task: Task, has_run: bool) -> bool {
        !has_run
    }
    /// Whether a thread that `/proc` shows in a tracing stop is waiting for this backend.
    fn holds(&self, _tid: Pid) -> bool {
        false
    }
    /// All the registers of a thread in a system call, if they are known without a stop.
    fn registers_in_call(&self, _tid: Pid) -> Option<Registers> {
        None
    }
}
