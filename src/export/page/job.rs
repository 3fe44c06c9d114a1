//! What the timeline is drawn on: the tree of processes, their threads, marks and memory.
//!
//! Times are in the profile's periods. Several recordings lie end to end.

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::analysis::processes;
use crate::model::record::CounterKind;
use crate::model::recording::Recording;
use crate::model::words::shortened;
use crate::model::{Pid, Tick};
use crate::profile::Profile;
use crate::waits::{Moment, WaitGraph};

const MOST_MARKS: usize = 20_000;
/// All command lines together are cut to about this, but each keeps its beginning.
const COMMAND_BYTES: usize = 4 << 20;
const SHORTEST_COMMAND: usize = 100;
/// A smaller change in a process's memory is not drawn.
const MEMORY_STEP: f64 = 0.01;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Job {
    pub begin: u64,
    pub end: u64,
    /// Each is followed by its descendants, so a subtree's threads are together too.
    processes: Vec<Process>,
    threads: Vec<Thread>,
    programs: Vec<Program>,
    marks: Vec<(f64, f64, String)>,
    notes: Vec<String>,
    /// The critical path, as threads with their starts and ends.
    path: Vec<(u32, u64, u64)>,
    #[serde(skip)]
    places: FxHashMap<*const Recording, Places>,
}

/// All the programs of one pid.
#[derive(Serialize)]
struct Process {
    parent: Option<u32>,
    pid: Pid,
    label: String,
    command: String,
    start: f64,
    end: f64,
    /// Times, each with the resident kilobytes from then on.
    memory: Vec<(u64, u64)>,
}

#[derive(Serialize)]
struct Thread {
    process: u32,
    tid: Pid,
    name: String,
}

/// A row of the table of processes. Its amounts are in seconds and bytes.
#[derive(Serialize)]
struct Program {
    process: u32,
    label: String,
    start: u64,
    end: u64,
    wall: f64,
    cpu: f64,
    queued: f64,
    waiting: f64,
    peak: Option<u64>,
}

/// Where the parts of one recording are in the job.
pub struct Places {
    origin_ns: u64,
    own_period_ns: u64,
    period_ns: u64,
    /// By life.
    processes: Vec<u32>,
    /// By thread. A main thread keeps its place through an exec.
    pub threads: Vec<u32>,
}

impl Places {
    pub fn time(&self, tick: Tick) -> u64 {
        self.exact_time(self.own_period_ns.saturating_mul(tick.into()))
            .round() as u64
    }

    fn exact_time(&self, time_ns: u64) -> f64 {
        let periods = self.origin_ns.saturating_add(time_ns) as f64 / self.period_ns as f64;
        (periods * 100.0).round() / 100.0
    }
}

impl Job {
    /// `None` unless every input has times.
    pub fn new(profile: &Profile) -> Option<Self> {
        (profile.graphs.len() == profile.inputs.len()).then_some(())?;
        let (mut job, mut origin_ns) = (Self::default(), 0);
        let lives: usize = profile.graphs.iter().map(|it| it.family.lives.len()).sum();
        let width = (COMMAND_BYTES / lives.max(1)).max(SHORTEST_COMMAND);
        for (place, graph) in profile.graphs.iter().enumerate() {
            let (recording, window) = (graph.recording, profile.view.window(graph.recording));
            let mut places = Places {
                origin_ns,
                own_period_ns: recording.header.period_ns,
                period_ns: profile.period_ns,
                processes: vec![0; graph.family.lives.len()],
                threads: vec![0; recording.threads.len()],
            };
            if place == 0 {
                job.begin = places.time(window.start.min(recording.ticks));
            }
            job.end = places.time(window.end.min(recording.ticks));
            job.add_processes(graph, &mut places);
            job.add_commands_and_memory(graph, &places, width);
            job.add_marks(recording, &places);
            if !recording.is_imported {
                job.add_path(graph, &places);
            }
            origin_ns =
                origin_ns.saturating_add(recording.header.period_ns * u64::from(recording.ticks));
            job.places.insert(recording, places);
        }
        job.add_programs(profile);
        if job.marks.len() > MOST_MARKS {
            job.notes.push(format!(
                "Only the {MOST_MARKS} longest of {} marks are drawn.",
                job.marks.len()
            ));
            job.marks
                .sort_by(|a, b| (b.1 - b.0).total_cmp(&(a.1 - a.0)));
            job.marks.truncate(MOST_MARKS);
        }
        job.marks.sort_by(|a, b| a.0.total_cmp(&b.0));
        Some(job)
    }

    pub fn places(&self, recording: &Recording) -> Option<&Places> {
        self.places.get(&std::ptr::from_ref(recording))
    }

    fn add_processes(&mut self, graph: &WaitGraph, places: &mut Places) {
        let (family, recording) = (&graph.family, graph.recording);
        let parent_of = |life: usize| {
            family.lives[life]
                .parent
                .map_or(0, |it| family.life_id(it) as usize)
        };
        let mut children = vec![Vec::new(); family.lives.len()];
        (1..family.lives.len()).for_each(|life| children[parent_of(life)].push(life));
        // In a damaged file, some may descend from no root.
        let starts = children[0].iter().copied().chain(1..family.lives.len());
        let mut pending = Vec::from_iter(starts.rev().map(|life| (life, None)));
        let mut is_added = vec![false; family.lives.len()];
        while let Some((life, parent)) = pending.pop() {
            if std::mem::replace(&mut is_added[life], true) {
                continue;
            }
            let (place, programs) = (self.processes.len() as u32, &family.lives[life].programs);
            let [first, last] =
                [0, programs.len() - 1].map(|it| &recording.processes[programs[it] as usize]);
            let ticks = &family.lives[life].ticks;
            let middle = ticks.start.midpoint(ticks.end.min(recording.ticks));
            self.processes.push(Process {
                parent,
                pid: last.pid,
                label: family
                    .label(programs[programs.len() - 1], &mut Moment::at(middle))
                    .to_owned(),
                command: String::new(),
                start: places.exact_time(first.start_ns),
                end: last
                    .end_ns
                    .map_or(places.time(recording.ticks) as f64, |it| {
                        places.exact_time(it)
                    }),
                memory: Vec::new(),
            });
            places.processes[life] = place;
            self.add_threads(graph, programs, places);
            pending.extend(
                children[life]
                    .iter()
                    .rev()
                    .map(|&child| (child, Some(place))),
            );
        }
    }

    fn add_threads(&mut self, graph: &WaitGraph, programs: &[u32], places: &mut Places) {
        let (process, mut main) = (self.processes.len() as u32 - 1, None);
        let all = programs.iter().flat_map(|&it| graph.family.threads(it));
        for &id in all.filter(|&&it| !graph.spans_of(it).is_empty()) {
            let (tid, next) = (
                graph.recording.threads[id as usize].tid,
                self.threads.len() as u32,
            );
            let is_main = tid == graph.recording.process_of(id).pid;
            let place = if is_main {
                *main.get_or_insert(next)
            } else {
                next
            };
            let name = graph.thread_name(id).to_owned();
            match self.threads.get_mut(place as usize) {
                Some(known) => known.name = name,
                None => self.threads.push(Thread { process, tid, name }),
            }
            places.threads[id as usize] = place;
        }
    }

    fn process(
        &mut self,
        graph: &WaitGraph,
        places: &Places,
        program: u32,
    ) -> Option<&mut Process> {
        let life = Some(graph.family.life_id(program)).filter(|&it| it != 0)?;
        self.processes
            .get_mut(places.processes[life as usize] as usize)
    }

    fn add_commands_and_memory(&mut self, graph: &WaitGraph, places: &Places, width: usize) {
        for command in &graph.recording.commands {
            if let Some(process) = self.process(graph, places, command.process) {
                process.command = shortened(&command.words.join(" "), width).into_owned();
            }
        }
        let counters = graph.recording.counters.iter();
        for counter in counters.filter(|it| it.kind == CounterKind::ResidentBytes as i32) {
            let (time, kilobytes) = (
                places.exact_time(counter.time_ns) as u64,
                counter.value / 1000,
            );
            let is_near = |&(_, last): &(u64, u64)| {
                last.abs_diff(kilobytes) as f64 <= MEMORY_STEP * last as f64
            };
            if let Some(process) = self.process(graph, places, counter.process)
                && !process.memory.last().is_some_and(is_near)
            {
                process.memory.push((time, kilobytes));
            }
        }
    }

    fn add_marks(&mut self, recording: &Recording, places: &Places) {
        let marks = recording.marks.iter().filter(|it| !it.is_of_process_tree());
        self.marks.extend(marks.map(|it| {
            let [start, end] =
                [it.start_ns, it.end_ns.max(it.start_ns)].map(|it| places.exact_time(it));
            (
                start,
                end,
                shortened(&it.name, SHORTEST_COMMAND).into_owned(),
            )
        }));
    }

    fn add_path(&mut self, graph: &WaitGraph, places: &Places) {
        for step in graph.critical_path() {
            let thread = places.threads[graph.span(step.place).thread as usize];
            let [start, end] = [step.ticks.start, step.ticks.end].map(|it| places.time(it));
            match self.path.last_mut() {
                Some(last) if (last.0, last.2) == (thread, start) => last.2 = end,
                _ => self.path.push((thread, start, end)),
            }
        }
    }

    fn add_programs(&mut self, profile: &Profile) {
        let programs = processes(profile).into_iter().filter_map(|it| {
            let (graph, seconds) = (&profile.graphs[it.id.0], |ns| ns as f64 / 1e9);
            let places = self.places(graph.recording)?;
            let life = Some(graph.family.life_id(it.id.1)).filter(|&it| it != 0)?;
            Some(Program {
                process: places.processes[life as usize],
                label: it.command,
                start: places.time(it.ticks.start),
                end: places.time(it.ticks.end),
                wall: seconds(it.wall_ns),
                cpu: seconds(it.on_cpu_ns),
                queued: seconds(it.queued_ns),
                waiting: seconds(it.waiting_ns),
                peak: it.peak_bytes,
            })
        });
        self.programs = programs.collect();
    }
}
