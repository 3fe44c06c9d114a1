//! Writes one capture, and stores each stack and activity in it once.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::Tick;
use crate::model::record::{Activity, Name, Node, Record, Sink};

/// Beyond this a table is begun afresh, which costs some bytes of file instead of memory.
const MOST_NODES: usize = 200_000;
const MOST_ACTIVITIES: usize = 20_000;

pub struct Journal<S> {
    pub sink: S,
    /// The session's tick and time at which this capture begins.
    first_tick: Tick,
    start_ns: u64,
    /// By parent, module and address.
    nodes: FxHashMap<(u32, u32, u64), u32>,
    activities: FxHashMap<Activity, u32>,
    /// The addresses of the runtime frames whose names have been written.
    named: FxHashSet<u64>,
    last_node: u32,
    last_activity: u32,
}

impl<S: Sink> Journal<S> {
    pub fn new(sink: S, first_tick: Tick, start_ns: u64) -> Self {
        Self {
            sink,
            first_tick,
            start_ns,
            nodes: FxHashMap::default(),
            activities: FxHashMap::default(),
            named: FxHashSet::default(),
            last_node: 0,
            last_activity: 0,
        }
    }

    /// Has stacks and activities written again when they are next used.
    pub fn forget(&mut self) {
        (self.nodes, self.activities, self.named) = Default::default();
    }

    fn tick(&self, of_session: Tick) -> Tick {
        of_session.saturating_sub(self.first_tick)
    }

    /// Writes a record whose times count from the start of the session.
    pub fn write(&mut self, mut record: Record) {
        let time = |ns: u64| ns.saturating_sub(self.start_ns);
        match &mut record {
            Record::Process(process) => {
                (process.start_ns, process.end_ns) =
                    (time(process.start_ns), process.end_ns.map(time));
            }
            Record::Thread(thread) => {
                thread.start = self.tick(thread.start);
                thread.end = thread.end.map(|end| self.tick(end));
            }
            Record::Sample(sample) => sample.tick = self.tick(sample.tick),
            Record::Progress(tick) | Record::Pause(tick) => *tick = self.tick(*tick),
            Record::Command(command) => command.tick = self.tick(command.tick),
            Record::OtherEnd(end) => end.tick = self.tick(end.tick),
            Record::Wake(wake) => {
                (wake.since, wake.tick) = (self.tick(wake.since), self.tick(wake.tick));
            }
            Record::Queued(queued) => queued.tick = self.tick(queued.tick),
            Record::Counter(counter) => counter.time_ns = time(counter.time_ns),
            Record::Mark(mark) => {
                (mark.start_ns, mark.end_ns) = (time(mark.start_ns), time(mark.end_ns))
            }
            _ => {}
        }
        self.sink.write(record);
    }

    /// The node for frames that are given innermost first. `on_new` sees each new node's module.
    pub fn stack(&mut self, frames: &[(u32, u64)], mut on_new: impl FnMut(u32)) -> u32 {
        if self.nodes.len() > MOST_NODES {
            self.nodes.clear();
        }
        frames.iter().rfold(0, |parent, &(module, address)| {
            *self
                .nodes
                .entry((parent, module, address))
                .or_insert_with(|| {
                    self.last_node = self.last_node.wrapping_add(1);
                    on_new(module);
                    self.sink.write(Record::Node(Node {
                        id: self.last_node,
                        parent,
                        module,
                        address,
                    }));
                    self.last_node
                })
        })
    }

    /// Writes the name of a runtime's frame, which no file could give later.
    pub fn name(&mut self, name: &Name) {
        if self.named.len() > MOST_NODES {
            self.named.clear();
        }
        if self.named.insert(name.address) {
            self.sink.write(Record::Name(name.clone()));
        }
    }

    /// The id for an activity whose own is 0.
    pub fn activity(&mut self, activity: &Activity) -> u32 {
        if let Some(&id) = self.activities.get(activity) {
            return id;
        }
        if self.activities.len() > MOST_ACTIVITIES {
            self.activities.clear();
        }
        let id = self.last_activity.wrapping_add(1);
        self.last_activity = id;
        self.activities.insert(activity.clone(), id);
        self.sink.write(Record::Activity(Activity {
            id,
            ..activity.clone()
        }));
        id
    }
}
