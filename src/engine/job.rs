//! The job → process → thread tree. Every change to it is announced as an observation.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::balance::Balance;
use super::census::Census;
use super::copy::{Copier, Memory, Taught};
use super::counters::Counters;
use super::locks::Locks;
use super::pauses::Pauses;
use super::schedule::Schedule;
use super::{Channel, Settings};
use crate::arch;
use crate::model::observation::{Observation, Origin, Snapshot, Stack, Wait};
use crate::model::record::{Costs, Disturbance, DisturbanceKind, StackEnd, State};
use crate::model::{Pid, Tick};
use crate::sys::clock::{self, MILLISECOND};
use crate::sys::proc::{Entry, RunCount, Stat, Task, TaskFile};

/// A new thread's name is read again after these times: its creator may name it while it sleeps.
pub const NAME_CHECKS: [u64; 2] = [20 * MILLISECOND, 500 * MILLISECOND];

/// Everything that the backends share.
pub struct Job {
    pub settings: Settings,
    pub schedule: Schedule,
    pub channel: Arc<Channel>,
    pub processes: FxHashMap<Pid, Process>,
    /// Each thread's process.
    pub pids: FxHashMap<Pid, Pid>,
    /// The command, if the sampler started one.
    pub command: Option<Pid>,
    pub has_command_ended: bool,
    pub copier: Copier,
    pub costs: Costs,
    pub pauses: Pauses,
    /// For each of `NAME_CHECKS`: threads and their times of birth.
    pub newborn: [VecDeque<(Pid, u64)>; 2],
    warned: FxHashSet<&'static str>,
}

pub struct Process {
    pub name: String,
    pub origin: Origin,
    pub threads: FxHashMap<Pid, Thread>,
    pub census: Census,
    pub memory: Memory,
    pub counters: Counters,
    pub locks: Locks,
    /// A 32-bit process, which no backend follows.
    pub is_foreign: bool,
}

pub struct Thread {
    pub task: Task,
    pub name: String,
    pub start: Tick,
    pub schedstat: TaskFile,
    pub stat: TaskFile,
    pub syscall: TaskFile,
    /// As last read.
    pub count: RunCount,
    /// The latest snapshot holds for as long as `count` equals this.
    pub rests_at: Option<RunCount>,
    /// When `count` was last seen to change; 0 if never.
    pub ran_at: u64,
    pub balance: Balance,
    /// Polled on every tick.
    pub is_hot: bool,
    /// It had a CPU for most of the last period.
    pub is_busy: bool,
    pub has_run: bool,
    /// It was woken by a stop of ours, which doesn't count as running.
    pub was_woken: bool,
    pub latest: Option<(Tick, Wait)>,
    pub retakes: u8,
    pub due: Option<Due>,
    /// Where it was last seen blocked.
    pub entry: Option<Entry>,
    /// Nothing above this address belongs to its usual stack.
    pub top: Option<u64>,
    pub taught: Vec<Taught>,
    /// Its page faults and the size of its address space. Loading code changes them.
    pub footprint: (u64, u64),
}

/// A snapshot that a backend owes.
#[derive(Clone)]
pub struct Due {
    pub since: Tick,
    pub asked_at: u64,
    /// What `/proc` showed, if the thread was blocked.
    pub blocked: Option<(Entry, Wait)>,
    /// It is probably on another CPU, and would stop within microseconds.
    pub is_prompt: bool,
}

impl Job {
    pub fn new(settings: Settings, channel: Arc<Channel>, copier: Copier) -> Self {
        Self {
            schedule: Schedule::new(settings.period_ns),
            settings,
            channel,
            processes: FxHashMap::default(),
            pids: FxHashMap::default(),
            command: None,
            has_command_ended: false,
            copier,
            costs: Costs::default(),
            pauses: Pauses::default(),
            newborn: Default::default(),
            warned: FxHashSet::default(),
        }
    }

    pub fn elapsed(&self) -> u64 {
        clock::now().saturating_sub(self.schedule.start)
    }

    pub fn process_of(&mut self, tid: Pid) -> Option<&mut Process> {
        self.processes.get_mut(self.pids.get(&tid)?)
    }

    pub fn thread(&mut self, tid: Pid) -> Option<&mut Thread> {
        self.process_of(tid)?.threads.get_mut(&tid)
    }

    /// Adds a process with no threads yet. If its pid is known, this is an exec.
    pub fn start_process(&mut self, pid: Pid, parent: Pid, name: String, origin: Origin) {
        self.end_threads(pid);
        let process = Process {
            name: name.clone(),
            origin,
            threads: FxHashMap::default(),
            census: Census::default(),
            memory: Memory::default(),
            counters: Counters::default(),
            locks: Locks::default(),
            is_foreign: false,
        };
        self.processes.insert(pid, process);
        self.channel.send(Observation::ProcessStarted {
            pid,
            parent,
            name,
            origin,
            time_ns: self.elapsed(),
        });
    }

    pub fn end_process(&mut self, pid: Pid) {
        self.end_threads(pid);
        if self.processes.remove(&pid).is_some() {
            let time_ns = self.elapsed();
            self.channel
                .send(Observation::ProcessEnded { pid, time_ns });
        }
    }

    fn end_threads(&mut self, pid: Pid) {
        let threads = self
            .processes
            .get(&pid)
            .map(|process| process.threads.keys());
        let tids: Vec<Pid> = threads.into_iter().flatten().copied().collect();
        tids.into_iter().for_each(|tid| self.end_thread(tid));
    }

    /// Adds a process that is running already, with no threads yet.
    pub fn found_process(&mut self, pid: Pid, stat: &Stat) {
        self.start_process(pid, stat.parent, stat.name.clone(), Origin::Found);
    }

    /// Without a `name`, the thread is one that was running already.
    pub fn start_thread(&mut self, task: Task, name: Option<String>) {
        self.end_thread(task.tid);
        let Some(process) = self.processes.get_mut(&task.pid) else {
            return;
        };
        let (Task { pid, tid }, now, is_new) = (task, clock::now(), name.is_some());
        let name = name.unwrap_or_else(|| process.name.clone());
        let tick = self.schedule.tick_at(now);
        let mut thread = Thread::new(task, name.clone(), tick);
        process.census.watch(&mut thread);
        process.threads.insert(tid, thread);
        self.pids.insert(tid, pid);
        self.channel.send(Observation::ThreadStarted {
            pid,
            tid,
            name,
            tick,
        });
        if is_new {
            self.note_run(tid);
        }
        if is_new && pid != tid {
            self.newborn[0].push_back((tid, now));
        }
    }

    pub fn end_thread(&mut self, tid: Pid) {
        // It was asked for its stack, and never came back from the kernel.
        if let Some(due) = self.thread(tid).and_then(|thread| thread.due.take()) {
            let no_stack = Stack::Missing(StackEnd::Root);
            self.snapshot(tid, due.since, Wait::plain(State::Kernel), no_stack);
        }
        let pid = self.pids.remove(&tid);
        let Some(process) = pid.and_then(|pid| self.processes.get_mut(&pid)) else {
            return;
        };
        if let Some(mut thread) = process.threads.remove(&tid) {
            process.census.bury(&mut thread, process.threads.len());
            process.locks.forget(tid);
            let tick = self.schedule.tick_at(clock::now());
            self.channel.send(Observation::ThreadEnded { tid, tick });
        }
    }

    /// Returns whether the name is new.
    pub fn rename(&mut self, tid: Pid, name: &str) -> bool {
        let Some(thread) = self.thread(tid).filter(|thread| thread.name != name) else {
            return false;
        };
        let name = name.to_owned();
        thread.name.clone_from(&name);
        self.channel.send(Observation::ThreadRenamed { tid, name });
        true
    }

    /// A sleeping thread that another names has no new snapshot, so its last one gets the name.
    pub fn rename_in_retrospect(&mut self, tid: Pid, name: &str) {
        let sleeper = self.thread(tid).filter(|thread| !thread.is_running());
        let latest = sleeper.and_then(|thread| thread.latest.clone());
        if self.rename(tid, name)
            && let Some((since, wait)) = latest
        {
            self.snapshot(tid, since, wait, Stack::Unchanged);
        }
    }

    pub fn note_run(&mut self, tid: Pid) {
        if (self.thread(tid)).is_some_and(|thread| !std::mem::replace(&mut thread.has_run, true)) {
            self.channel.send(Observation::ThreadRan { tid });
        }
    }

    /// Returns whether the stack was kept.
    pub fn snapshot(&mut self, tid: Pid, since: Tick, wait: Wait, mut stack: Stack) -> bool {
        let is_dropped = matches!(stack, Stack::Copied(_)) && !self.channel.has_room_for_stack();
        if is_dropped {
            stack = Stack::Missing(StackEnd::Dropped);
            self.costs.dropped_stacks += 1;
        }
        let Some(thread) = self.thread(tid) else {
            return false;
        };
        if thread
            .latest
            .as_ref()
            .is_none_or(|latest| latest.0 != since)
        {
            thread.retakes = 0;
        }
        thread.latest = Some((since, wait.clone()));
        self.channel.send(Observation::Snapshot(Snapshot {
            tid,
            since,
            wait,
            stack,
        }));
        !is_dropped
    }

    /// Counts a call whose result tracing has changed.
    pub fn note_disturbance(&mut self, pid: Pid, kind: DisturbanceKind, number: i64) {
        self.costs.cut_transfers += u64::from(kind.is_cut());
        let (call, known) = (arch::describe_call(number), &mut self.costs.disturbances);
        match (known.iter_mut()).find(|it| it.kind() == kind && it.call == call) {
            Some(disturbance) => disturbance.count += 1,
            None => known.push(Disturbance {
                kind: kind.into(),
                call,
                count: 1,
                pid,
                process_name: (self.processes.get(&pid))
                    .map_or_else(String::new, |it| it.name.clone()),
            }),
        }
    }

    /// Says something once for each `topic`. `{}` in the text stands for the process.
    pub fn warn(&mut self, topic: &'static str, pid: Pid, text: &str) {
        if self.warned.insert(topic) {
            let name = self.processes.get(&pid).map_or("process", |p| &p.name);
            let text = text.replacen("{}", &format!("{name} ({pid})"), 1);
            self.channel.send(Observation::Warning(text));
        }
    }
}

impl Thread {
    fn new(task: Task, name: String, start: Tick) -> Self {
        Self {
            task,
            name,
            start,
            schedstat: TaskFile::default(),
            stat: TaskFile::default(),
            syscall: TaskFile::default(),
            count: RunCount::default(),
            rests_at: None,
            ran_at: 0,
            balance: Balance::default(),
            is_hot: false,
            is_busy: false,
            has_run: false,
            was_woken: false,
            latest: None,
            retakes: 0,
            due: None,
            entry: None,
            top: None,
            taught: Vec::new(),
            footprint: (0, 0),
        }
    }

    pub fn is_running(&self) -> bool {
        let state = self.latest.as_ref().map(|(_, wait)| wait.state);
        matches!(state, Some(State::Running | State::Kernel))
    }
}
