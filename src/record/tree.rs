//! The job as the recorder knows it, and the records that each observation gives.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::{FxHashMap, FxHashSet};

use super::journal::Journal;
use super::modules::Modules;
use super::recorder::Live;
use super::scout::Spaces;
use super::sockets::Sockets;
use super::space::Space;
use crate::binary::Source;
use crate::engine::Channel;
use crate::model::observation::{Observation, Origin, Region};
use crate::model::record::{
    Activity, Costs, Counter, Mapping, Mark, Process, Record, Sample, StackEnd, Thread,
};
use crate::model::{Pid, Tick};
use crate::sys::budget::Budget;
use crate::sys::clock::MILLISECOND;
use crate::sys::proc::Task;
use crate::unwind::Walker;

const LEAK_SANITIZER: &str = "has LeakSanitizer, which fails at exit when it is traced; set \
    ASAN_OPTIONS=detect_leaks=0, or use --engine perf";

pub struct Tree {
    pub journal: Journal,
    pub progress: Tick,
    pub costs: Costs,
    pub(super) channel: Arc<Channel>,
    pub(super) processes: FxHashMap<Pid, LiveProcess>,
    pub(super) threads: FxHashMap<Pid, LiveThread>,
    pub(super) modules: Modules,
    pub(super) sockets: Sockets,
    pub(super) maps_budget: Budget,
    spaces: Spaces,
    last_process: u32,
    last_thread: u32,
    is_paused: bool,
    samples: u64,
    /// Whether a sanitizer would be disturbed, and hasn't been spoken of yet.
    pub watches_for_sanitizer: bool,
}

pub struct LiveProcess {
    pub record: Process,
    pub space: Space,
    version: u64,
}

pub struct LiveThread {
    pub record: Thread,
    pub pid: Pid,
    /// Of the latest snapshot: each frame's module and address, innermost first.
    pub frames: Vec<(u32, u64)>,
    pub end: StackEnd,
    pub activity: Option<Activity>,
    /// The sample that holds now, with a tick of 0.
    pub written: Option<Sample>,
}

impl Tree {
    pub fn new(journal: Journal, channel: Arc<Channel>, spaces: Spaces) -> Self {
        Self {
            journal,
            progress: 0,
            costs: Costs::default(),
            channel,
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            modules: Modules::default(),
            sockets: Sockets::default(),
            maps_budget: Budget::new(100, 10 * MILLISECOND),
            spaces,
            last_process: 0,
            last_thread: 0,
            is_paused: false,
            samples: 0,
            watches_for_sanitizer: false,
        }
    }

    pub fn observe(&mut self, observation: Observation, walker: &mut Walker) {
        match observation {
            Observation::ProcessStarted {
                pid,
                parent,
                name,
                origin,
                time_ns,
            } => {
                self.end_process(pid, time_ns);
                self.last_process += 1;
                let record = Process {
                    id: self.last_process,
                    pid,
                    parent_pid: parent,
                    name,
                    start_ns: time_ns,
                    end_ns: None,
                };
                self.start_process(record, origin);
            }
            Observation::ProcessEnded { pid, time_ns } => {
                if let Some(id) = self.end_process(pid, time_ns) {
                    self.mark(id, time_ns, "exit");
                }
            }
            Observation::ThreadStarted {
                pid,
                tid,
                name,
                tick,
            } => self.start_thread(pid, tid, name, tick),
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
                self.threads.remove(&tid);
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
            Observation::Snapshot(snapshot) => self.snapshot(snapshot, walker),
            Observation::Progress(tick) => {
                let periods = u64::from(tick.saturating_sub(self.progress));
                self.samples +=
                    self.threads.len() as u64 * if self.is_paused { 0 } else { periods };
                (self.progress, self.is_paused) = (self.progress.max(tick), false);
            }
            Observation::Paused(tick) => {
                self.is_paused = true;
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
                let unreadable_marks = self.costs.unreadable_marks;
                self.costs = Costs {
                    unreadable_marks,
                    ..*costs
                };
            }
            Observation::UnreadableMark => self.costs.unreadable_marks += 1,
            Observation::Interval(tick) => self.progress = self.progress.max(tick),
        }
    }

    fn start_process(&mut self, record: Process, origin: Origin) {
        self.journal.write(Record::Process(record.clone()));
        match origin {
            Origin::Fork => self.mark(record.id, record.start_ns, "fork"),
            Origin::Exec => self.mark(record.id, record.start_ns, "exec"),
            Origin::Found => {}
        }
        let (space, version) = (Space::empty(), 0);
        self.processes.insert(
            record.pid,
            LiveProcess {
                record,
                space,
                version,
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
        self.last_thread += 1;
        let record = Thread {
            id: self.last_thread,
            process: self
                .processes
                .get(&pid)
                .map_or(0, |process| process.record.id),
            tid,
            name,
            start,
            ..Thread::default()
        };
        self.journal.write(Record::Thread(record.clone()));
        let thread = LiveThread {
            record,
            pid,
            frames: Vec::new(),
            end: StackEnd::NotSampled,
            activity: None,
            written: None,
        };
        self.threads.insert(tid, thread);
    }

    fn change_thread(&mut self, tid: Pid, change: impl FnOnce(&mut LiveThread)) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            change(thread);
            self.journal.write(Record::Thread(thread.record.clone()));
        }
    }

    pub(super) fn space_with(&mut self, task: Task, regions: Vec<Region>) -> Option<Space> {
        let process = self.processes.get(&task.pid)?;
        Some(
            process
                .space
                .with(regions, task, process.record.id, &mut self.modules),
        )
    }

    pub(super) fn set_space(&mut self, pid: Pid, space: Space, version: Option<u64>) {
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        process.version = version.unwrap_or(process.version);
        self.spaces
            .publish(pid, Some((process.version, space.code.clone())));
        let mut new = space.mappings.clone();
        new.retain(|mapping| !process.space.has(mapping));
        process.space = space;
        let name = format!("{} ({pid})", process.record.name);
        for mapping in new {
            if self.watches_for_sanitizer && self.modules.has_leak_sanitizer(mapping.module) {
                self.watches_for_sanitizer = false;
                self.journal
                    .write(Record::Warning(format!("{name} {LEAK_SANITIZER}")));
            }
            self.write_mapping(mapping);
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

    /// Begins another capture at `tick`, with all that holds then.
    pub fn continue_in(&mut self, journal: Journal, tick: Tick) {
        (self.journal, self.costs) = (journal, Costs::default());
        (self.modules.all())
            .for_each(|entry| (entry.is_defined, entry.is_sampled) = (false, false));
        let mut mappings = Vec::new();
        let mut processes: Vec<_> = self.processes.values().collect();
        processes.sort_unstable_by_key(|process| process.record.id);
        for process in processes {
            self.journal.write(Record::Process(process.record.clone()));
            mappings.extend(process.space.mappings.iter().cloned());
        }
        mappings
            .into_iter()
            .for_each(|mapping| self.write_mapping(mapping));
        let tids: Vec<Pid> = self.threads.keys().copied().collect();
        for &tid in &tids {
            self.change_thread(tid, |thread| {
                (thread.record.ran, thread.written) = (false, None)
            });
        }
        for tid in tids {
            let modules: Vec<u32> = self.threads[&tid]
                .frames
                .iter()
                .map(|frame| frame.0)
                .collect();
            modules.into_iter().for_each(|id| self.define_module(id));
            self.write_sample(tid, tick);
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.journal.write(Record::Progress(self.progress));
        self.journal
            .write(Record::Costs(Box::new(self.costs.clone())));
        // A map can be opened only while its mount is there.
        for mapping in self
            .processes
            .values()
            .flat_map(|process| &process.space.mappings)
        {
            if let Some(entry) = self
                .modules
                .get(mapping.module)
                .filter(|entry| entry.is_sampled)
            {
                entry.look_for_perf_map();
            }
        }
        self.journal.writer.flush()
    }

    pub fn sweep(&mut self) {
        let mappings = self
            .processes
            .values()
            .flat_map(|process| &process.space.mappings);
        let mapped: FxHashSet<u32> = mappings.map(|mapping| mapping.module).collect();
        self.modules.sweep(&mapped);
    }

    pub fn sources(&mut self) -> FxHashMap<u32, Source> {
        let sampled = self.modules.all().filter(|entry| entry.is_sampled);
        sampled
            .filter_map(|entry| Some((entry.record.id, entry.source.clone()?)))
            .collect()
    }

    pub fn show(&self, live: &Live) {
        live.processes.store(self.processes.len() as u64, Relaxed);
        live.threads.store(self.threads.len() as u64, Relaxed);
        live.samples.store(self.samples, Relaxed);
    }
}
