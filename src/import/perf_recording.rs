//! Lays perf's samples on a grid of ticks, so that they get every view that a capture has.

use rustc_hash::FxHashMap;

use super::perf_script::{Event, Sample};
use super::sums::Imported;
use crate::model::record::{Activity, Header, Name, Node, Process, StackEnd, Symbol, Thread};
use crate::model::recording::{Recording, Span};
use crate::model::trie::Interner;
use crate::model::{Pid, Tick};

struct Builder<'a> {
    sums: &'a Imported,
    recording: Recording,
    /// By tid and name, which an exec changes.
    threads: FxHashMap<(Pid, u32), u32>,
    /// The latest of each pid, and the name of its main thread if that has been seen.
    by_pid: FxHashMap<Pid, (u32, Option<u32>)>,
    /// perf prints no pids unless asked, and then threads of one name count as one process.
    by_name: FxHashMap<u32, u32>,
}

/// `None` if the samples don't say when they were taken, or how often.
pub fn build(sums: &Imported, samples: &mut [Sample], event: &Event) -> Option<Recording> {
    samples.sort_by_key(|it| it.time_ns);
    let (first_ns, last_ns) = (samples.first()?.time_ns?, samples.last()?.time_ns?);
    let usual_period = median(samples.iter().filter_map(|it| it.period));
    let stated_ns = usual_period.filter(|_| *event == Event::Clock);
    let period_ns = stated_ns
        .or_else(|| usual_gap(samples))
        .filter(|&it| it < 1 << 31)?;
    Tick::try_from((last_ns - first_ns) / period_ns).ok()?;
    let mut builder = Builder {
        sums,
        recording: Recording::new(Header {
            command: sums.name.clone(),
            period_ns,
            ..Header::default()
        }),
        threads: FxHashMap::default(),
        by_pid: FxHashMap::default(),
        by_name: FxHashMap::default(),
    };
    let (nodes, mut carried) = (builder.add_nodes(), 0.0);
    for sample in samples.iter() {
        // perf adjusts the period to keep its rate, so a sample weighs as much as its period.
        let weight =
            (sample.period.zip(usual_period)).map_or(1.0, |(own, usual)| own as f64 / usual as f64);
        let periods = (weight + carried).round();
        carried += weight - periods;
        let tick = ((sample.time_ns? - first_ns) / period_ns) as Tick;
        if periods >= 1.0 {
            builder.add_span(sample, tick, periods as u32, nodes[sample.node as usize])?;
        }
    }
    let mut recording = builder.recording;
    recording.activities.push(Activity {
        id: 1,
        ..Activity::default()
    });
    recording.thread_names = Vec::from_iter(sums.owners.iter().map(|it| it.1.clone()));
    recording.modules.clone_from(&sums.modules);
    recording.warnings.clone_from(&sums.warnings);
    let estimate = if stated_ns.is_some() {
        ""
    } else {
        ", at a rate that is estimated from its samples"
    };
    recording.warnings.push(format!(
        "{} holds only time on a CPU{estimate}; `sampler run` records waits too",
        sums.name
    ));
    recording.is_imported = true;
    Some(recording)
}

/// Of those that are not 0.
fn median(numbers: impl Iterator<Item = u64>) -> Option<u64> {
    let mut numbers = Vec::from_iter(numbers.filter(|&it| it > 0));
    let middle = numbers.len().checked_sub(1)? / 2;
    Some(*numbers.select_nth_unstable(middle).1)
}

/// Between two samples of one thread.
fn usual_gap(samples: &[Sample]) -> Option<u64> {
    let mut latest = FxHashMap::default();
    median(
        samples
            .iter()
            .filter_map(|it| Some(it.time_ns? - latest.insert(it.tid, it.time_ns?)?)),
    )
}

impl Builder<'_> {
    /// Gives the recording's node for each of the trie's. An inlined frame joins its caller's.
    fn add_nodes(&mut self) -> Vec<u32> {
        const MOST_INLINED: usize = 64;
        let (recording, mut nodes) = (&mut self.recording, vec![0]);
        // An address is the number of a frame together with the address that it is inlined at.
        let mut addresses = Interner::<(u32, u64)>::default();
        for (parent, frame_id) in (1..).map_while(|node| self.sums.trie.edge(node)) {
            let frame = &self.sums.frames[frame_id as usize];
            let caller = recording.nodes[nodes[parent as usize] as usize];
            let outer = recording
                .name(&caller)
                .filter(|it| frame.is_inlined && it.symbols.len() < MOST_INLINED);
            let at = outer.map_or(0, |it| it.address);
            let node = Node {
                id: recording.nodes.len() as u32,
                parent: outer.map_or(caller.id, |_| caller.parent),
                module: outer.map_or(frame.module, |it| it.module),
                address: 1 + addresses.insert_full((frame_id, at)).0 as u64,
            };
            if recording.name(&node).is_none() {
                let mut symbols = outer.map(|it| it.symbols.clone()).unwrap_or_default();
                symbols.push(Symbol {
                    name: frame.name.clone(),
                    file: frame.file.clone(),
                    line: frame.line,
                });
                let name = Name {
                    module: node.module,
                    address: node.address,
                    symbols,
                    ..Name::default()
                };
                recording.names.insert((node.module, node.address), name);
            }
            nodes.push(node.id);
            recording.nodes.push(node);
        }
        nodes
    }

    /// A sample that comes early follows the one before it.
    fn add_span(&mut self, sample: &Sample, tick: Tick, periods: u32, node: u32) -> Option<()> {
        let id = self.thread(sample, tick);
        let recording = &mut self.recording;
        let thread = &mut recording.threads[id as usize];
        let start = thread.end.map_or(tick, |end| end.max(tick));
        let end = start.checked_add(periods)?;
        thread.end = Some(end);
        let end_ns = &mut recording.processes[thread.process as usize].end_ns;
        *end_ns = Some(u64::from(end) * recording.header.period_ns).max(*end_ns);
        recording.ticks = recording.ticks.max(end);
        recording.spans.push(Span {
            thread: id,
            thread_name: sample.owner,
            start,
            periods,
            node,
            activity: 1,
            end: StackEnd::Root,
        });
        Some(())
    }

    fn thread(&mut self, sample: &Sample, start: Tick) -> u32 {
        if let Some(&known) = self.threads.get(&(sample.tid, sample.owner)) {
            return known;
        }
        let thread = Thread {
            id: self.recording.threads.len() as u32,
            process: self.process(sample, start),
            tid: sample.tid,
            name: self.sums.owners[sample.owner as usize].1.clone(),
            start,
            ran: true,
            ..Thread::default()
        };
        self.threads.insert((sample.tid, sample.owner), thread.id);
        self.recording.threads.push(thread);
        self.recording.threads.len() as u32 - 1
    }

    fn process(&mut self, sample: &Sample, start: Tick) -> u32 {
        let (processes, name) = (
            &mut self.recording.processes,
            &self.sums.owners[sample.owner as usize].1,
        );
        let next = processes.len() as u32;
        let id = match sample.pid {
            None => *self.by_name.entry(sample.owner).or_insert(next),
            Some(pid) => {
                let (id, main_name) = self.by_pid.entry(pid).or_insert((next, None));
                if sample.tid == pid && main_name.replace(sample.owner).is_some() {
                    *id = next;
                }
                *id
            }
        };
        match processes.get_mut(id as usize) {
            Some(process) if sample.pid == Some(sample.tid) => process.name.clone_from(name),
            Some(_) => {}
            None => processes.push(Process {
                id,
                pid: sample.pid.unwrap_or(sample.tid),
                parent_pid: -1,
                name: name.clone(),
                start_ns: u64::from(start) * self.recording.header.period_ns,
                end_ns: None,
            }),
        }
        id
    }
}
