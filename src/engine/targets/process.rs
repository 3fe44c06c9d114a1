//! A process and its threads. Each subject's part of their state is private to that subject.

use rustc_hash::FxHashMap;

use super::runtime::ProcessRuntime;
use super::snapshots::Snapshots;
use super::titles::Title;
use crate::engine::activity::{Changes, Counters, Polling, RunClocks, RunDetector, SteadyRun};
use crate::engine::blocked::{LastCall, Locks};
use crate::engine::memory::{Mappings, StackHints};
use crate::model::observation::Origin;
use crate::model::{Pid, Tick};
use crate::sys::clock;
use crate::sys::proc::{self, RunCount, Task, TaskFiles};

pub struct Process {
    pub pid: Pid,
    pub name: String,
    pub origin: Origin,
    pub threads: FxHashMap<Pid, Thread>,
    pub runs: RunDetector,
    pub mappings: Mappings,
    pub counters: Counters,
    pub locks: Locks,
    pub title: Title,
    pub(super) runtime: ProcessRuntime,
    /// Its stacks can lead outside the stretch from sp to the top.
    pub needs_walks: bool,
    /// A 32-bit process, which no backend follows.
    pub is_foreign: bool,
}

pub struct Thread {
    pub files: TaskFiles,
    pub snapshots: Snapshots,
    pub last_call: LastCall,
    pub stack: StackHints,
    pub steady_run: SteadyRun,
    pub(super) name: String,
    /// The recorder has been told that it has had a CPU.
    pub(super) has_run: bool,
}

struct KernelClocks<'a>(Pid, &'a mut FxHashMap<Pid, Thread>);

impl Process {
    pub(super) fn new(pid: Pid, name: String, origin: Origin, has_one_tick: bool) -> Self {
        Self {
            pid,
            name,
            origin,
            threads: FxHashMap::default(),
            runs: RunDetector::default(),
            mappings: Mappings::default(),
            counters: Counters::default(),
            locks: Locks::new(has_one_tick),
            title: Title::default(),
            runtime: ProcessRuntime::default(),
            needs_walks: false,
            is_foreign: false,
        }
    }

    pub(super) fn add_thread(&mut self, task: Task, name: String, start: Tick) {
        let thread = Thread {
            files: TaskFiles::new(task),
            snapshots: Snapshots::new(start),
            last_call: LastCall::default(),
            stack: StackHints::default(),
            steady_run: SteadyRun::default(),
            name,
            has_run: false,
        };
        self.threads.insert(task.tid, thread);
        self.runs.watch(task.tid);
        self.locks.add_thread(task.tid);
    }

    pub(super) fn remove_thread(&mut self, tid: Pid) {
        (self.runs).remove(tid, &mut KernelClocks(self.pid, &mut self.threads));
        self.locks.remove_thread(tid);
        self.runtime.remove_thread(tid);
        self.threads.remove(&tid);
    }

    pub fn has_lock_waiters(&self) -> bool {
        self.locks.has_waiters() || self.locks.is_incomplete() || self.runtime.has_waiters()
    }

    pub(super) fn recount_out_of_turn(&mut self, tid: Pid, polling: &Polling) {
        (self.runs).recount_out_of_turn(
            tid,
            &mut KernelClocks(self.pid, &mut self.threads),
            polling,
        );
    }

    /// Reads a thread's count again, and says whether it has changed.
    pub fn recount(&mut self, tid: Pid) -> bool {
        (self.runs).recount(tid, &mut KernelClocks(self.pid, &mut self.threads))
    }

    pub(super) fn changes(&mut self, now: u64, polling: &mut Polling) -> Changes {
        (self.runs).changes(now, &mut KernelClocks(self.pid, &mut self.threads), polling)
    }
}

impl Thread {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is running or waiting for a CPU at this moment.
    pub fn is_awake(&mut self) -> bool {
        matches!(self.files.entry(), Ok(None))
    }

    pub fn has_run(&self) -> bool {
        self.has_run
    }
}

impl RunClocks for KernelClocks<'_> {
    fn now(&self) -> u64 {
        clock::now()
    }

    fn process_cpu(&mut self) -> Option<u64> {
        clock::process_cpu(self.0)
    }

    fn count(&mut self, tid: Pid) -> Option<RunCount> {
        let files = &mut self.1.get_mut(&tid)?.files;
        match proc::has_schedstat() {
            true => files.schedstat().ok(),
            false => Some(files.task.status().ok()?.run_count()),
        }
    }

    fn is_awake(&mut self, tid: Pid) -> bool {
        (self.1.get_mut(&tid)).is_some_and(Thread::is_awake)
    }

    fn note_cold(&mut self, tid: Pid) {
        (self.1.get_mut(&tid).into_iter()).for_each(|thread| thread.files.keep_only_schedstat());
    }
}
