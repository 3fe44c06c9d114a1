//! Builds a [`Recording`] from records, and holds it to that type's promises whatever they say.

use std::borrow::Cow;

use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::Tick;
use crate::model::record::{Header, Name, Node, Process, Record, Sample, StackEnd, Thread};
use crate::model::recording::{Recording, Span};
use crate::model::text::printable;

const USUAL_PERIOD_NS: u64 = 10_000_000;
const UNKNOWN: &str = "[unknown]";

pub struct Assembler {
    recording: Recording,
    processes: Ids,
    threads: Ids,
    modules: Ids,
    nodes: Ids,
    activities: Ids,
    /// Nodes whose callers were lost.
    rootless: FxHashSet<u32>,
    thread_names: IndexSet<String>,
    /// For each thread, its present name and the end of its last span.
    thread_states: Vec<(u32, Tick)>,
    /// By thread. Their lengths aren't known yet.
    open: FxHashMap<u32, Span>,
    progress: Tick,
    records: u64,
    pub is_stopped: bool,
    pub is_ended: bool,
}

/// From the file's ids, which may have gaps, to places in a table.
#[derive(Default)]
struct Ids(FxHashMap<u32, u32>);

impl Ids {
    fn get(&self, id: u32) -> Option<u32> {
        self.0.get(&id).copied()
    }

    /// Stores the entry that `make` gives for the id's place.
    fn define<T>(&mut self, id: u32, table: &mut Vec<T>, make: impl FnOnce(u32) -> T) -> u32 {
        let place = *self.0.entry(id).or_insert(table.len() as u32);
        match table.get_mut(place as usize) {
            Some(entry) => *entry = make(place),
            None => table.push(make(place)),
        }
        place
    }
}

fn clean<const N: usize>(texts: [&mut String; N]) {
    for text in texts {
        if let Cow::Owned(safe) = printable(text) {
            *text = safe;
        }
    }
}

impl Assembler {
    pub fn new() -> Self {
        let header = Header {
            period_ns: USUAL_PERIOD_NS,
            ..Header::default()
        };
        Self {
            recording: Recording::new(header),
            processes: Ids::default(),
            threads: Ids::default(),
            modules: Ids::default(),
            nodes: Ids::default(),
            activities: Ids::default(),
            rootless: FxHashSet::default(),
            thread_names: IndexSet::from([String::new()]),
            thread_states: vec![(0, 0)],
            open: FxHashMap::default(),
            progress: 0,
            records: 0,
            is_stopped: false,
            is_ended: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.records == 0
    }

    pub fn add(&mut self, record: Record) {
        self.records += 1;
        self.try_add(record);
    }

    /// Does nothing for a record about something that was lost.
    fn try_add(&mut self, record: Record) -> Option<()> {
        let recording = &mut self.recording;
        match record {
            Record::Header(mut header) => {
                clean([&mut header.command, &mut header.sampler_version]);
                clean([&mut header.arch, &mut header.engine]);
                header.period_ns = header.period_ns.clamp(1, u32::MAX.into());
                recording.header = header;
            }
            Record::Process(process) => drop(self.add_process(process)),
            Record::Thread(thread) => drop(self.add_thread(thread)),
            Record::Module(mut module) => {
                self.modules
                    .define(module.id, &mut recording.modules, |id| {
                        module.id = id;
                        module
                    });
            }
            Record::Mapping(mut mapping) => {
                mapping.process = self.processes.get(mapping.process)?;
                mapping.module = self.modules.get(mapping.module)?;
                recording.mappings.push(mapping);
            }
            Record::Node(node) if self.nodes.get(node.id).is_none() => self.add_node(node),
            Record::Node(_) => {}
            Record::Activity(mut activity) => {
                clean([&mut activity.call, &mut activity.target]);
                if let Some(lock) = &mut activity.lock {
                    lock.module = self.modules.get(lock.module).unwrap_or(0);
                    lock.owner = self.threads.get(lock.owner).unwrap_or(0);
                    lock.joined = self.threads.get(lock.joined).unwrap_or(0);
                }
                self.activities
                    .define(activity.id, &mut recording.activities, |id| {
                        activity.id = id;
                        activity
                    });
            }
            Record::Sample(sample) => self.add_sample(sample),
            Record::Progress(tick) => self.progress = self.progress.max(tick),
            Record::Pause(tick) => self.close_all(tick),
            Record::Counter(mut counter) => {
                counter.process = self.processes.get(counter.process)?;
                recording.counters.push(counter);
            }
            Record::Mark(mut mark) => {
                clean([&mut mark.name]);
                mark.process = self.processes.get(mark.process).unwrap_or(0);
                mark.end_ns = mark.end_ns.max(mark.start_ns);
                recording.marks.push(mark);
            }
            Record::Warning(text) => recording.warnings.push(printable(&text).into_owned()),
            Record::Costs(costs) => recording.costs = *costs,
            Record::Name(mut name) => {
                name.module = self.modules.get(name.module)?;
                name.symbols.first()?;
                (name.symbols.iter_mut()).for_each(|at| clean([&mut at.name, &mut at.file]));
                (name.folded.iter_mut().chain([&mut name.callee])).for_each(|it| clean([it]));
                recording.names.insert((name.module, name.address), name);
            }
            Record::Command(mut command) => {
                command.process = self.processes.get(command.process)?;
                command.words.first()?;
                command.words.iter_mut().for_each(|word| clean([word]));
                recording.commands.push(command);
            }
            Record::OtherEnd(mut end) => {
                clean([&mut end.name, &mut end.addresses]);
                for holder in &mut end.holders {
                    clean([&mut holder.name]);
                    holder.process = self.processes.get(holder.process).unwrap_or(0);
                    holder.user = self.threads.get(holder.user).unwrap_or(0);
                }
                recording.other_ends.push(end);
            }
            Record::Wake(mut wake) => {
                wake.waiter = self.threads.get(wake.waiter)?;
                wake.waker = self.threads.get(wake.waker).unwrap_or(0);
                recording.wakes.push(wake);
            }
            Record::Queued(mut queued) => {
                queued.thread = self.threads.get(queued.thread)?;
                recording.queued.push(queued);
            }
            Record::CpuLimit(mut limit) => {
                clean([&mut limit.cgroup]);
                recording.cpu_limit = limit;
            }
            Record::Task(mut task) => {
                clean([&mut task.name, &mut task.awaits]);
                task.process = self.processes.get(task.process)?;
                task.node = self.nodes.get(task.node).unwrap_or(0);
                task.creator = self.nodes.get(task.creator).unwrap_or(0);
                recording.tasks.push(task);
            }
            Record::Stopped(_) => self.is_stopped = true,
            Record::End(_) => self.is_ended = true,
        }
        Some(())
    }

    fn add_process(&mut self, mut process: Process) -> u32 {
        clean([&mut process.name]);
        let table = &mut self.recording.processes;
        (self.processes).define(process.id, table, |id| Process { id, ..process })
    }

    fn add_thread(&mut self, mut thread: Thread) -> u32 {
        clean([&mut thread.name]);
        thread.creator = self.threads.get(thread.creator).unwrap_or(0);
        thread.process = self.processes.get(thread.process).unwrap_or_else(|| {
            self.add_process(Process {
                id: thread.process,
                name: UNKNOWN.to_owned(),
                ..Process::default()
            })
        });
        let (name, is_new) = self.thread_names.insert_full(thread.name.clone());
        (self.recording.thread_names).extend(is_new.then(|| thread.name.clone()));
        let (table, end) = (&mut self.recording.threads, thread.end);
        let id = (self.threads).define(thread.id, table, |id| Thread { id, ..thread });
        self.thread_states.resize(table.len(), (0, 0));
        self.thread_states[id as usize].0 = name as u32;
        if let Some((span, end)) = end.and_then(|end| Some((self.open.remove(&id)?, end))) {
            self.close(span, end);
        }
        id
    }

    fn add_node(&mut self, node: Node) {
        let parent = self.nodes.get(node.parent);
        let is_rootless = parent.map_or(node.parent != 0, |id| self.rootless.contains(&id));
        let module = self.modules.get(node.module).unwrap_or(0);
        let id = self
            .nodes
            .define(node.id, &mut self.recording.nodes, |id| Node {
                id,
                parent: parent.unwrap_or(0),
                module,
                ..node
            });
        self.rootless.extend(is_rootless.then_some(id));
    }

    fn add_sample(&mut self, sample: Sample) {
        let thread = self.threads.get(sample.thread).unwrap_or_else(|| {
            self.add_thread(Thread {
                id: sample.thread,
                name: UNKNOWN.to_owned(),
                ran: true,
                ..Thread::default()
            })
        });
        if let Some(span) = self.open.remove(&thread) {
            self.close(span, sample.tick);
        }
        let node = self.nodes.get(sample.node);
        let end = match node.map_or(sample.node != 0, |id| self.rootless.contains(&id)) {
            true => StackEnd::Damaged,
            false => StackEnd::try_from(sample.end).unwrap_or(StackEnd::Other),
        };
        let (thread_name, covered) = self.thread_states[thread as usize];
        let span = self.activities.get(sample.activity).map(|activity| Span {
            thread,
            thread_name,
            start: sample.tick.max(covered),
            periods: 0,
            node: node.unwrap_or(0),
            activity,
            end,
        });
        self.open.extend(span.map(|span| (thread, span)));
    }

    fn close(&mut self, mut span: Span, end: Tick) {
        self.thread_states[span.thread as usize].1 = span.start.max(end);
        span.periods = end.saturating_sub(span.start);
        if span.periods > 0 {
            self.recording.ticks = self.recording.ticks.max(end);
            self.recording.spans.push(span);
        }
    }

    fn close_all(&mut self, end: Tick) {
        let mut open: Vec<Span> = std::mem::take(&mut self.open).into_values().collect();
        open.sort_unstable_by_key(|span| span.thread);
        open.into_iter().for_each(|span| self.close(span, end));
        self.recording.ticks = self.recording.ticks.max(self.progress);
    }

    /// Records are missing here, so no sample is known to hold any further.
    pub fn break_off(&mut self) {
        self.close_all(self.progress);
    }

    pub fn with_recording<T>(&mut self, borrow: impl FnOnce(&mut Recording) -> T) -> T {
        let (open, states) = (self.open.clone(), self.thread_states.clone());
        let closed = self.recording.spans.len();
        self.break_off();
        let result = borrow(&mut self.recording);
        self.recording.spans.truncate(closed);
        (self.open, self.thread_states) = (open, states);
        result
    }

    pub fn finish(mut self) -> Recording {
        self.break_off();
        self.recording
    }

    /// The recording's names, under the file's ids.
    pub fn names_to_write(&self) -> impl Iterator<Item = Name> {
        let ids: FxHashMap<u32, u32> = self.modules.0.iter().map(|(&id, &at)| (at, id)).collect();
        self.recording.names.values().filter_map(move |name| {
            let module = *ids.get(&name.module)?;
            Some(Name {
                module,
                ..name.clone()
            })
        })
    }

    pub fn module(&self, id: u32) -> Option<u32> {
        self.modules.get(id)
    }
}
