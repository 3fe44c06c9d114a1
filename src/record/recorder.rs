//! The job as the recorder knows it, and the records that each observation gives.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::host::Host;
use super::journal::Journal;
use super::modules::Modules;
use super::preload::Preloaded;
use super::prewalk::Spaces;
use super::runtimes::RuntimeNames;
use super::space::{self, Space};
use super::waits::Relations;
use crate::binary::Source;
use crate::model::observation::{Observation, Origin, Region, Retake};
use crate::model::record::{
    Activity, Command, Costs, Counter, Mapping, Mark, Name, Process, Record, Sample, Sink,
    StackEnd, Thread,
};
use crate::model::waits::Queued;
use crate::model::{Pid, Tick, command};
use crate::sys::proc::Task;
use crate::unwind::Walker;

const LEAK_SANITIZER: &str = "has LeakSanitizer, which fails at exit when it is traced; set \
    ASAN_OPTIONS=detect_leaks=0, or use --engine perf";

pub struct Recorder<S> {
    pub(super) journal: Journal<S>,
    pub(super) host: Box<dyn Host>,
    pub(super) walker: Walker,
    pub(super) processes: FxHashMap<Pid, LiveProcess>,
    pub(super) threads: FxHashMap<Pid, LiveThread>,
    pub(super) modules: Modules,
    pub(super) relations: Relations,
    pub(super) names: RuntimeNames,
    pub(super) spaces: Spaces,
    tally: Tally,
    /// Whether a sanitizer would be disturbed, and hasn't been spoken of yet.
    watches_for_sanitizer: bool,
}

/// How far the recording has come.
#[derive(Default)]
struct Tally {
    progress: Tick,
    is_paused: bool,
    samples: u64,
    last_process: u32,
    last_thread: u32,
    costs: Costs,
}

pub struct LiveProcess {
    pub record: Process,
    pub space: Arc<Space>,
    version: u64,
    command: Option<Command>,
    /// The tick by which a child of its last ended.
    pub child_ended_at: Option<Tick>,
}

pub struct LiveThread {
    pub record: Thread,
    pub pid: Pid,
    /// That of the latest snapshot.
    pub stack: Unwound,
    pub activity: Option<Activity>,
    /// The sample that holds now, with a tick of 0.
    pub written: Option<Sample>,
}

pub struct Unwound {
    /// Each one's module and address, innermost first.
    pub frames: Vec<(u32, u64)>,
    /// Of those that are a runtime's.
    pub names: Vec<Arc<Name>>,
    pub end: StackEnd,
}

impl Unwound {
    pub fn empty(end: StackEnd) -> Self {
        let (frames, names) = Default::default();
        Self { frames, names, end }
    }
}

impl<S: Sink> Recorder<S> {
    pub fn new(
        journal: Journal<S>,
        host: Box<dyn Host>,
        walker: Walker,
        spaces: Spaces,
        watches_for_sanitizer: bool,
    ) -> Self {
        Self {
            journal,
            host,
            walker,
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            modules: Modules::default(),
            relations: Relations::default(),
            names: RuntimeNames::default(),
            spaces,
            tally: Tally::default(),
            watches_for_sanitizer,
        }
    }

    pub fn with(self, Preloaded(modules): Preloaded) -> Self {
        Self { modules, ..self }
    }

    pub fn sink(&mut self) -> &mut S {
        &mut self.journal.sink
    }

    /// Returns what the engine could do for a better stack.
    pub fn observe(&mut self, observation: Observation) -> Option<Retake> {
        match observation {
            Observation::ProcessStarted {
                pid,
                parent,
                name,
                origin,
                time_ns,
            } => {
                self.end_process(pid, time_ns);
                self.tally.last_process += 1;
                let record = Process {
                    id: self.tally.last_process,
                    pid,
                    parent_pid: parent,
                    name,
                    start_ns: time_ns,
                    end_ns: None,
                };
                self.start_process(record, origin);
            }
            Observation::ProcessEnded { pid, time_ns } => {
                let parent = self.processes.get(&pid).map(|it| it.record.parent_pid);
                if let Some(parent) = parent.and_then(|pid| self.processes.get_mut(&pid)) {
                    parent.child_ended_at = Some(self.tally.progress);
                }
                if let Some(id) = self.end_process(pid, time_ns) {
                    self.mark(id, time_ns, Mark::EXIT);
                }
            }
            Observation::ThreadStarted {
                pid,
                tid,
                name,
                tick,
            } => self.start_thread(pid, tid, name, tick),
            Observation::ThreadCreated { tid, creator } => self.note_creator(tid, creator),
            Observation::Command { pid, tick, line } => {
                let words = command::masked(line.split(|&byte| byte == 0));
                let live = self.processes.get_mut(&pid)?;
                let process = live.record.id;
                let command = live.command.insert(Command {
                    process,
                    tick,
                    words,
                });
                self.journal.write(Record::Command(command.clone()));
            }
            Observation::ThreadRenamed { tid, name } => {
                if let Some(process) = self.processes.get_mut(&tid) {
                    process.record.name.clone_from(&name);
                    self.journal.write(Record::Process(process.record.clone()));
                }
                self.change_thread(tid, |thread| {
                    (thread.record.name, thread.written) = (name, None)
                });
            }
            Observation::ThreadRan { tid } => {
                self.change_thread(tid, |thread| thread.record.ran = true)
            }
            Observation::ThreadEnded { tid, tick } => {
                self.change_thread(tid, |thread| thread.record.end = Some(tick));
                let thread = self.threads.remove(&tid)?;
                self.relations.note_end(tid, thread.record.id);
            }
            Observation::Maps {
                pid,
                tid,
                version,
                regions,
            } => {
                if let Some(space) = self.space_with(Task { pid, tid }, regions) {
                    self.set_space(pid, space, Some(version));
                }
            }
            Observation::Snapshot(snapshot) => return self.snapshot(snapshot),
            Observation::OtherEnd(end, users) => self.write_other_end(end, users),
            Observation::Unawaited(file) => self.relations.forget(&file),
            Observation::Woken(woken) => self.write_wake(woken),
            Observation::TasksWanted { pid, tid } => self.write_tasks(pid, tid)?,
            Observation::Queued { tid, tick, periods } => {
                self.journal.write(Record::Queued(Queued {
                    thread: self.thread_id(Some(tid)),
                    tick,
                    periods,
                }));
            }
            Observation::CpuLimit(limit) => self.write_cpu_limit(limit),
            Observation::Progress(tick) => {
                let periods = u64::from(tick.saturating_sub(self.tally.progress));
                self.tally.samples +=
                    self.threads.len() as u64 * if self.tally.is_paused { 0 } else { periods };
                (self.tally.progress, self.tally.is_paused) =
                    (self.tally.progress.max(tick), false);
            }
            Observation::Paused(tick) => {
                self.tally.is_paused = true;
                self.journal.write(Record::Pause(tick));
                (self.threads.values_mut()).for_each(|t| (t.written, t.activity) = (None, None));
            }
            Observation::Counter {
                pid,
                time_ns,
                kind,
                value,
            } => {
                let process = self
                    .processes
                    .get(&pid)
                    .map_or(0, |process| process.record.id);
                let kind = kind.into();
                self.journal.write(Record::Counter(Counter {
                    process,
                    time_ns,
                    kind,
                    value,
                }));
            }
            Observation::Mark(mark) => self.journal.write(Record::Mark(mark)),
            Observation::Warning(text) => self.journal.write(Record::Warning(text)),
            Observation::Costs(costs) => {
                let unreadable_marks = self.tally.costs.unreadable_marks;
                self.tally.costs = Costs {
                    unreadable_marks,
                    ..*costs
                };
            }
            Observation::UnreadableMark => self.tally.costs.unreadable_marks += 1,
            Observation::Interval(tick) => self.tally.progress = self.tally.progress.max(tick),
        }
        None
    }

    fn start_process(&mut self, record: Process, origin: Origin) {
        self.journal.write(Record::Process(record.clone()));
        match origin {
            Origin::Fork => self.mark(record.id, record.start_ns, Mark::FORK),
            Origin::Exec => self.mark(record.id, record.start_ns, Mark::EXEC),
            Origin::Found => {}
        }
        let (space, version) = (Arc::new(Space::empty()), 0);
        self.processes.insert(
            record.pid,
            LiveProcess {
                record,
                space,
                version,
                command: None,
                child_ended_at: None,
            },
        );
    }

    fn end_process(&mut self, pid: Pid, time_ns: u64) -> Option<u32> {
        let mut record = self.processes.remove(&pid)?.record;
        self.spaces.publish(pid, None);
        record.end_ns = Some(time_ns);
        let id = record.id;
        self.journal.write(Record::Process(record));
        Some(id)
    }

    fn mark(&mut self, process: u32, time_ns: u64, name: &str) {
        self.journal.write(Record::Mark(Mark {
            process,
            start_ns: time_ns,
            end_ns: time_ns,
            name: name.to_owned(),
        }));
    }

    fn start_thread(&mut self, pid: Pid, tid: Pid, name: String, start: Tick) {
        self.tally.last_thread += 1;
        let record = Thread {
            id: self.tally.last_thread,
            process: self
                .processes
                .get(&pid)
                .map_or(0, |process| process.record.id),
            tid,
            name,
            start,
            creator: self.relations.take_creator(tid),
            ..Thread::default()
        };
        self.journal.write(Record::Thread(record.clone()));
        let thread = LiveThread {
            record,
            pid,
            stack: Unwound::empty(StackEnd::NotSampled),
            activity: None,
            written: None,
        };
        self.threads.insert(tid, thread);
    }

    pub(super) fn change_thread(&mut self, tid: Pid, change: impl FnOnce(&mut LiveThread)) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            change(thread);
            self.journal.write(Record::Thread(thread.record.clone()));
        }
    }

    pub(super) fn space_with(&mut self, task: Task, regions: Vec<Region>) -> Option<Space> {
        let LiveProcess { record, space, .. } = self.processes.get(&task.pid)?;
        Some(space.with(regions, &mut self.modules, |region, modules| {
            let (module, file_offset) = modules.mapped(self.host.as_mut(), task, record.id, region);
            let region = Region {
                file_offset,
                ..region.clone()
            };
            space::place(&region, record.id, module, modules)
        }))
    }

    pub(super) fn set_space(&mut self, pid: Pid, space: Space, version: Option<u64>) {
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        process.version = version.unwrap_or(process.version);
        self.spaces.publish(pid, Some((process.version, &space)));
        let mut new = space.mappings.clone();
        new.retain(|mapping| !process.space.has(mapping));
        process.space = Arc::new(space);
        let name = format!("{} ({pid})", process.record.name);
        for mapping in new {
            self.warn_of_module(mapping.module, &name);
            self.write_mapping(mapping);
        }
    }

    /// Speaks of a module once, when it is new.
    fn warn_of_module(&mut self, id: u32, process: &str) {
        let Some(module) = self.modules.get(id).filter(|it| !it.is_defined) else {
            return;
        };
        let mut warn = |text: &str| {
            self.journal
                .write(Record::Warning(format!("{process} {text}")))
        };
        if module.has_leak_sanitizer && std::mem::take(&mut self.watches_for_sanitizer) {
            warn(LEAK_SANITIZER);
        }
        if let Some(Err(reason)) = &module.runtime {
            warn(reason);
        }
    }

    fn write_mapping(&mut self, mapping: Mapping) {
        self.define_module(mapping.module);
        self.journal.write(Record::Mapping(mapping));
    }

    pub(super) fn define_module(&mut self, id: u32) {
        if let Some(entry) = self.modules.get(id)
            && !std::mem::replace(&mut entry.is_defined, true)
        {
            self.journal.write(Record::Module(entry.record.clone()));
        }
    }

    /// Begins another capture, with all that holds now.
    pub fn continue_in(&mut self, journal: Journal<S>, tick: Tick) {
        (self.journal, self.tally.costs) = (journal, Costs::default());
        self.spaces.depth_probe.reset();
        self.modules.all().for_each(|it| it.is_sampled = false);
        (self.threads.values_mut()).for_each(|thread| thread.record.ran = false);
        self.restate_at(tick);
    }

    /// Writes all that holds now again, so that a reader can begin here.
    pub fn restate(&mut self) {
        self.journal.forget();
        self.restate_at(self.tally.progress);
    }

    fn restate_at(&mut self, tick: Tick) {
        self.modules.all().for_each(|it| it.is_defined = false);
        let mut mappings = Vec::new();
        let mut processes: Vec<_> = self.processes.values().collect();
        processes.sort_unstable_by_key(|process| process.record.id);
        for process in processes {
            self.journal.write(Record::Process(process.record.clone()));
            (process.command.iter()).for_each(|it| self.journal.write(Record::Command(it.clone())));
            mappings.extend(process.space.mappings.iter().cloned());
        }
        mappings
            .into_iter()
            .for_each(|mapping| self.write_mapping(mapping));
        let tids: Vec<Pid> = self.threads.keys().copied().collect();
        for &tid in &tids {
            self.change_thread(tid, |thread| thread.written = None);
        }
        self.restate_relations();
        for tid in tids {
            let modules: Vec<u32> = self.threads[&tid]
                .stack
                .frames
                .iter()
                .map(|frame| frame.0)
                .collect();
            modules.into_iter().for_each(|id| self.define_module(id));
            self.write_sample(tid, tick);
        }
    }

    /// Writes what a reader needs to show everything so far.
    pub fn write_progress(&mut self) {
        self.journal.write(Record::Progress(self.tally.progress));
        self.tally.costs.deepest_stack = self.spaces.depth_probe.deepest();
        (self.journal).write(Record::Costs(Box::new(self.tally.costs.clone())));
        self.modules.look_for_perf_maps();
    }

    pub fn sweep(&mut self) {
        let mappings = self
            .processes
            .values()
            .flat_map(|process| &process.space.mappings);
        let mapped: FxHashSet<u32> = mappings.map(|mapping| mapping.module).collect();
        self.modules.sweep(&mapped);
        self.relations.sweep();
    }

    pub fn sources(&mut self) -> FxHashMap<u32, Source> {
        let sampled = self.modules.all().filter(|entry| entry.is_sampled);
        sampled
            .filter_map(|entry| Some((entry.record.id, entry.source.clone()?)))
            .collect()
    }

    /// The threads that there are, and the samples so far.
    pub fn extent(&self) -> (u64, u64) {
        (self.threads.len() as u64, self.tally.samples)
    }
}
