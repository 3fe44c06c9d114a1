//! The tree of processes and threads. Every change to it is announced as an observation.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::process::{Process, Thread};
use super::snapshots::{SampleRequest, Snapshots};
use super::thread_names::NameChecks;
use crate::arch::{self, Call};
use crate::engine::activity::{Account, Pauses, Polling, Rest, Schedule};
use crate::engine::blocked::Wakes;
use crate::engine::calls::{self, Cut, Subject};
use crate::engine::channel::Channel;
use crate::engine::memory::{MapsReader, StackReader};
use crate::engine::peers::Peers;
use crate::engine::settings::Settings;
use crate::model::observation::{Observation, Origin, Prewalker, Snapshot, Stack, Wait};
use crate::model::record::{Costs, Disturbance, DisturbanceKind, StackEnd, State};
use crate::model::{Pid, Tick};
use crate::runtime::Runtimes;
use crate::sys::clock;
use crate::sys::futex::FutexCall;
use crate::sys::memory::Remote;
use crate::sys::proc::{Stat, Task};

const FOREIGN: &str = "{} is a 32-bit process: it runs undisturbed, but has no stacks and its \
    children are not followed; profile a 64-bit build";

/// Everything that the backends share.
pub struct Job {
    pub settings: Settings,
    pub schedule: Schedule,
    pub channel: Arc<Channel>,
    /// The command, if the sampler started one.
    pub command: Option<Pid>,
    pub has_command_ended: bool,
    /// In time since the start.
    pub paused_at: Option<u64>,
    pub costs: Costs,
    pub pauses: Pauses,
    pub peers: Peers,
    pub wakes: Wakes,
    /// The processes whose counters may have changed, in the order in which they ran.
    pub stale_counters: VecDeque<Pid>,
    pub(super) polling: Polling,
    pub(super) runtimes: Runtimes,
    pub(super) processes: FxHashMap<Pid, Process>,
    /// For each process, how long ticks may pass it over. Kept apart, so that they needn't touch it.
    pub(super) rests: FxHashMap<Pid, Option<Rest>>,
    /// Each thread's process.
    pub(super) pids: FxHashMap<Pid, Pid>,
    /// The threads whose latest snapshots show them running.
    pub(super) running: FxHashSet<Pid>,
    maps_reader: MapsReader,
    prewalker: Box<dyn Prewalker>,
    pub(super) name_checks: NameChecks,
    warned: FxHashSet<&'static str>,
}

impl Job {
    pub fn new(
        settings: Settings,
        channel: Arc<Channel>,
        prewalker: Box<dyn Prewalker>,
        runtimes: Runtimes,
    ) -> Self {
        Self {
            schedule: Schedule::new(settings.period_ns),
            peers: Peers::new(settings.once),
            wakes: Wakes::new(settings.period_ns),
            paused_at: settings.paused.then_some(0),
            settings,
            channel,
            command: None,
            has_command_ended: false,
            costs: Costs::default(),
            pauses: Pauses::default(),
            stale_counters: VecDeque::new(),
            runtimes,
            processes: FxHashMap::default(),
            polling: Polling::default(),
            rests: FxHashMap::default(),
            pids: FxHashMap::default(),
            running: FxHashSet::default(),
            maps_reader: MapsReader::default(),
            prewalker,
            name_checks: NameChecks::default(),
            warned: FxHashSet::default(),
        }
    }

    pub fn elapsed(&self) -> u64 {
        (clock::now().min(self.schedule.ends_at())).saturating_sub(self.schedule.start)
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.processes.keys().copied().collect()
    }

    pub fn tids(&self) -> Vec<Pid> {
        self.pids.keys().copied().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
    }

    pub fn process_count(&self) -> usize {
        self.processes.len()
    }

    pub fn has_process(&self, pid: Pid) -> bool {
        self.processes.contains_key(&pid)
    }

    pub fn task(&self, tid: Pid) -> Option<Task> {
        self.pids.get(&tid).map(|&pid| Task { pid, tid })
    }

    pub fn processes(&mut self) -> impl Iterator<Item = &mut Process> {
        self.processes.values_mut()
    }

    pub fn process(&mut self, pid: Pid) -> Option<&mut Process> {
        self.processes.get_mut(&pid)
    }

    pub fn process_of(&mut self, tid: Pid) -> Option<&mut Process> {
        self.processes.get_mut(self.pids.get(&tid)?)
    }

    pub fn thread(&mut self, tid: Pid) -> Option<&mut Thread> {
        self.process_of(tid)?.threads.get_mut(&tid)
    }

    /// Whether its name rules out a stop.
    pub fn is_excluded(&self, tid: Pid) -> bool {
        let thread = || self.processes.get(self.pids.get(&tid)?)?.threads.get(&tid);
        thread().is_some_and(|thread| self.settings.excludes(&thread.name))
    }

    pub fn account(&mut self, tid: Pid) -> Option<&mut Account> {
        self.process_of(tid)?.runs.account(tid)
    }

    /// For a thread that was last seen on `cpu`.
    pub fn request_for_running(
        &mut self,
        tid: Pid,
        tick: Tick,
        cpu: usize,
    ) -> Option<SampleRequest> {
        Some(SampleRequest {
            since: self.thread(tid)?.snapshots.next_since(tick),
            asked_at: clock::now(),
            runnable_ns: self.account(tid)?.count().runnable_ns(),
            blocked: None,
            is_prompt: self.account(tid)?.is_busy() && nix::sched::sched_getcpu() != Ok(cpu),
        })
    }

    /// The snapshot that a thread is owed.
    pub fn request(&mut self, tid: Pid) -> Option<SampleRequest> {
        self.thread(tid)?.snapshots.request
    }

    /// The same, for a caller that is about to give it, with the tick that it must count from.
    pub fn take_request(&mut self, tid: Pid) -> Option<SampleRequest> {
        let snapshots = &mut self.thread(tid)?.snapshots;
        let since = snapshots.next_since(0);
        (snapshots.request.take()).map(|request| SampleRequest { since, ..request })
    }

    pub fn stack_reader(&mut self, tid: Pid) -> Option<StackReader<'_, Remote<'_>>> {
        let process = self.processes.get_mut(self.pids.get(&tid)?)?;
        let thread = process.threads.get_mut(&tid)?;
        let (task, ids) = (thread.files.task, &mut process.locks.ids);
        let memory = process.mappings.remote(task);
        Some(StackReader {
            memory,
            runtime: process.runtime.reader(task, ids, memory),
            hints: &mut thread.stack,
            prewalker: self.prewalker.as_mut(),
            maps: (process.pid, process.mappings.version()),
        })
    }

    /// Brings the recorder's idea of the mappings up to date. Returns whether that took any time.
    pub fn update_maps(&mut self, task: Task) -> bool {
        let Some(process) = (self.processes.get_mut(&task.pid)).filter(|it| !it.is_foreign) else {
            return false;
        };
        let has_worked = self.maps_reader.refresh(&mut process.mappings, task);
        if let Some(news) = self.maps_reader.announce(&mut process.mappings, task) {
            self.channel.send(news);
        }
        has_worked
    }

    /// Sees to it that the recorder knows of the code that a thread is seen in.
    pub fn find_code(&mut self, task: Task, pc: u64) {
        let Some(process) = (self.processes.get_mut(&task.pid)).filter(|it| !it.is_foreign) else {
            return;
        };
        let mappings = &mut process.mappings;
        mappings.look_up(task, pc);
        if mappings.version() == 0 || !mappings.has_code_at(pc) {
            mappings.mark_stale();
            self.update_maps(task);
        } else if let Some(news) = self.maps_reader.announce(mappings, task) {
            self.channel.send(news);
        }
    }

    /// Adds a process with no threads yet. If its pid is known, this is an exec.
    pub fn start_process(&mut self, pid: Pid, parent: Pid, name: String, origin: Origin) {
        self.end_threads(pid);
        let mut process = Process::new(pid, name.clone(), origin, self.settings.once);
        if let Some(parent) = self.process(parent).filter(|_| origin == Origin::Fork) {
            process.runtime = parent.runtime.inherited();
        }
        self.processes.insert(pid, process);
        self.rests.insert(pid, None);
        self.peers.add_process(pid);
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
            self.rests.remove(&pid);
            self.wakes.set_unsurveyed(pid, false);
            self.peers.remove_process(pid);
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
        process.add_thread(task, name.clone(), tick);
        self.pids.insert(tid, pid);
        self.end_rest(pid);
        self.channel.send(Observation::ThreadStarted {
            pid,
            tid,
            name,
            tick,
        });
        if is_new {
            self.note_run(tid);
        }
        if is_new && pid != tid && self.paused_at.is_none() {
            self.name_checks.note_birth(tid, now);
        }
    }

    pub fn end_thread(&mut self, tid: Pid) {
        self.count_last_unseen_run(tid, self.schedule.tick_at(clock::now()));
        // It was asked for its stack, and never came back from the kernel.
        if let Some(request) = self.take_request(tid) {
            let no_stack = Stack::Missing(StackEnd::Root);
            self.snapshot(tid, request.since, Wait::plain(State::Kernel), no_stack);
        }
        if let Some(process) = self.pids.remove(&tid).and_then(|pid| self.process(pid)) {
            let pid = process.pid;
            process.remove_thread(tid);
            let tick = self.schedule.tick_at(clock::now());
            self.running.remove(&tid);
            self.peers.end_wait(tid);
            self.wakes.note_exit(Task { pid, tid }, tick);
            self.channel.send(Observation::ThreadEnded { tid, tick });
        }
    }

    /// A guarded thread has entered a call, which may end another's wait.
    pub fn note_call(&mut self, task: Task, call: Call) {
        let traits = calls::traits(call.number);
        let fd = |at: usize| call.arguments[at] as i32;
        match (traits.subject, traits.cut) {
            (Subject::Futex, _) => {
                let tick = self.schedule.tick_at(clock::now());
                self.wakes
                    .note_call(task, FutexCall::new(call.arguments), tick);
            }
            (_, Cut::Splice { from, to, .. }) => {
                (self.peers).note_use(task, fd(from), None);
                (self.peers).note_use(task, fd(to), None);
            }
            (Subject::Descriptor(at), _) => self.peers.note_use(task, fd(at), None),
            _ => {}
        }
    }

    /// A main thread is taken to be the creator where none is named.
    pub fn note_creation(&mut self, creator: Task, tid: Pid) {
        if creator.tid != creator.pid {
            let creator = creator.tid;
            self.channel
                .send(Observation::ThreadCreated { tid, creator });
        }
    }

    pub fn mark_foreign(&mut self, pid: Pid) {
        if let Some(process) = self.process(pid) {
            process.is_foreign = true;
        }
        self.warn("32-bit", pid, FOREIGN);
    }

    /// Has every thread sampled afresh from this tick on.
    pub fn restart_snapshots(&mut self, tick: Tick) {
        self.rests.values_mut().for_each(|rest| *rest = None);
        for process in self.processes.values_mut() {
            for (&tid, thread) in &mut process.threads {
                thread.snapshots = Snapshots::new(tick);
                process.runs.watch(tid);
                (process.runs.account(tid).into_iter()).for_each(|it| it.set_resting(false));
            }
        }
    }

    /// Forgets what the recorder has been told of costs, counters and runs: a new capture begins.
    pub fn begin_interval(&mut self) {
        (self.costs, self.pauses) = Default::default();
        self.stale_counters = self.pids().into();
        for process in self.processes.values_mut() {
            process.counters.reset();
            (process.threads.values_mut()).for_each(|thread| thread.has_run = false);
        }
    }

    pub fn note_run(&mut self, tid: Pid) {
        if (self.thread(tid)).is_some_and(|thread| !std::mem::replace(&mut thread.has_run, true)) {
            self.channel.send(Observation::ThreadRan { tid });
        }
    }

    /// One of a process's threads has run.
    pub fn note_stale_counters(&mut self, pid: Pid, has_only_computed: bool) {
        if let Some(Process { counters, .. }) = self.processes.get_mut(&pid) {
            (self.stale_counters).extend((!counters.is_stale()).then_some(pid));
            counters.note_run(has_only_computed);
        }
    }

    /// Returns whether the stack was kept.
    pub fn snapshot(&mut self, tid: Pid, since: Tick, wait: Wait, mut stack: Stack) -> bool {
        if matches!(&stack, Stack::Copied(copy) if copy.runtime.is_some()) {
            self.let_runtime_catch_up(tid);
        }
        let is_dropped = matches!(stack, Stack::Copied(_)) && !self.channel.has_room_for_stack();
        if is_dropped {
            stack = Stack::Missing(StackEnd::Dropped);
            self.costs.dropped_stacks += 1;
        }
        let Some(thread) = self.thread(tid) else {
            return false;
        };
        let has_own_stack = !matches!(stack, Stack::Unchanged);
        thread.snapshots.note(since, wait.clone(), has_own_stack);
        let is_running = wait.state.is_running();
        (self.account(tid).into_iter()).for_each(|account| account.set_running(is_running));
        match is_running {
            true => self.running.insert(tid),
            false => self.running.remove(&tid),
        };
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
