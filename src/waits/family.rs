//! The tree of processes, and what to call each.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::Moment;
use crate::model::command;
use crate::model::recording::Recording;
use crate::model::{Pid, Tick};

/// Of a process that has had more threads, the living ones are not looked for.
const MOST_THREADS: usize = 256;
const MOST_GENERATIONS: usize = 64;

/// A recording's `Process` is one program. A life is all the programs of one pid.
pub struct Family<'a> {
    recording: &'a Recording,
    pub lives: Vec<Life>,
    /// By process, as are the next two.
    life_of: Vec<u32>,
    threads_of: Vec<Vec<u32>>,
    labels: Vec<Vec<(Tick, String)>>,
    lives_by_pid: FxHashMap<Pid, Vec<u32>>,
}

#[derive(Default)]
pub struct Life {
    /// In order. There is at least one.
    pub programs: Vec<u32>,
    /// The program that forked it.
    pub parent: Option<u32>,
    /// It ends at `Tick::MAX` if it outlives the recording.
    pub ticks: Range<Tick>,
    /// The lives of those that a tick has seen, in the order of their ends.
    pub children: Vec<u32>,
}

impl<'a> Family<'a> {
    pub fn new(recording: &'a Recording, with_arguments: bool) -> Self {
        let count = recording.processes.len();
        let mut family = Self {
            recording,
            lives: Vec::new(),
            life_of: Vec::new(),
            threads_of: vec![Vec::new(); count],
            labels: vec![Vec::new(); count],
            lives_by_pid: FxHashMap::default(),
        };
        for (id, thread) in (0..).zip(&recording.threads).skip(1) {
            family.threads_of[thread.process as usize].push(id);
        }
        for command in recording.commands.iter().filter(|_| with_arguments) {
            let labels = &mut family.labels[command.process as usize];
            let tick = labels.last().map_or(0, |last| command.tick.max(last.0));
            labels.push((tick, command::label(&command.words)));
        }
        (0..count as u32).for_each(|process| family.add(process));
        (1..family.lives.len() as u32).for_each(|life| family.find_parent(life));
        let end_of = |life: &Life| {
            let last = life.programs[life.programs.len() - 1];
            (life.ticks.end, recording.processes[last as usize].end_ns)
        };
        let ends = Vec::from_iter(family.lives.iter().map(end_of));
        for life in &mut family.lives {
            life.children.sort_by_key(|&child| ends[child as usize]);
        }
        family
    }

    fn add(&mut self, id: u32) {
        let process = &self.recording.processes[id as usize];
        let same_pid = self.lives_by_pid.entry(process.pid).or_default();
        let is_before_exec = |life: &&u32| {
            let programs = &self.lives[**life as usize].programs;
            let last = &self.recording.processes[programs[programs.len() - 1] as usize];
            last.end_ns == Some(process.start_ns)
        };
        let life = same_pid.last().filter(is_before_exec).copied();
        let life = life.unwrap_or_else(|| {
            same_pid.push(self.lives.len() as u32);
            self.lives.push(Life::default());
            self.lives.len() as u32 - 1
        });
        self.life_of.push(life);
        let threads = self.threads_of[id as usize].iter();
        let ends = threads.map(|&thread| self.thread_ticks(thread).end);
        let (start, end) = (self.start_of(id), ends.max().unwrap_or(0));
        let life = &mut self.lives[life as usize];
        life.ticks = (life.programs.first().map_or(start, |_| life.ticks.start))..end;
        life.programs.push(id);
    }

    fn find_parent(&mut self, life: u32) {
        let child = &self.recording.processes[self.lives[life as usize].programs[0] as usize];
        let same_pid = self.lives_by_pid.get(&child.parent_pid);
        let same_pid = same_pid.map_or(&[][..], Vec::as_slice);
        // After `attach`, a parent can come later than its child.
        let before = same_pid.partition_point(|&other| other < life);
        let Some(&parent) = same_pid
            .get(before.saturating_sub(1))
            .filter(|&&it| it != life)
        else {
            return;
        };
        let programs = &self.lives[parent as usize].programs;
        let program = programs[programs
            .partition_point(|&it| it < child.id)
            .saturating_sub(1)];
        self.lives[life as usize].parent = Some(program);
        if !self.lives[life as usize].ticks.is_empty() {
            self.lives[parent as usize].children.push(life);
        }
    }

    pub fn life_id(&self, process: u32) -> u32 {
        self.life_of[process as usize]
    }

    pub fn life(&self, process: u32) -> &Life {
        &self.lives[self.life_id(process) as usize]
    }

    pub fn life_ticks(&self, life: u32) -> Range<Tick> {
        self.lives[life as usize].ticks.clone()
    }

    pub fn lives_with_pid(&self, pid: Pid) -> &[u32] {
        self.lives_by_pid.get(&pid).map_or(&[], Vec::as_slice)
    }

    pub fn is_child(&self, process: u32, of: u32) -> bool {
        (self.life(process).parent).is_some_and(|it| self.life_id(it) == self.life_id(of))
    }

    /// The process, then its parent, and so on.
    pub fn ancestry(&self, process: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(process), |&it| self.life(it).parent).take(MOST_GENERATIONS)
    }

    /// The program that a life is running, if it is alive.
    pub fn program(&self, life: u32, moment: &mut Moment) -> Option<u32> {
        let life = &self.lives[life as usize];
        moment.is_within(life.ticks.clone()).then_some(())?;
        moment
            .current(&life.programs, |&it| self.start_of(it))
            .copied()
    }

    fn start_of(&self, process: u32) -> Tick {
        let first = self.threads(process).first();
        first.map_or(0, |&thread| self.thread_ticks(thread).start)
    }

    pub fn thread_ticks(&self, thread: u32) -> Range<Tick> {
        let thread = &self.recording.threads[thread as usize];
        thread.start..thread.end.unwrap_or(Tick::MAX)
    }

    /// All that it has ever had.
    pub fn threads(&self, process: u32) -> &[u32] {
        &self.threads_of[process as usize]
    }

    pub fn living_threads(&self, process: u32, moment: &mut Moment) -> Option<Vec<u32>> {
        let all = Some(self.threads(process)).filter(|all| all.len() <= MOST_THREADS)?;
        let is_alive = |&thread: &u32| moment.is_within(self.thread_ticks(thread));
        Some(all.iter().copied().filter(is_alive).collect())
    }

    pub fn main_thread(&self, process: u32) -> Option<u32> {
        let (pid, threads) = (
            self.recording.processes[process as usize].pid,
            self.threads(process),
        );
        let is_main = |&&thread: &&u32| self.recording.threads[thread as usize].tid == pid;
        (threads
            .iter()
            .take(MOST_THREADS)
            .find(is_main)
            .or(threads.first()))
        .copied()
    }

    /// The thread that a thread's first instruction followed from.
    pub fn creator(&self, id: u32) -> Option<u32> {
        let thread = &self.recording.threads[id as usize];
        let (life, main) = (self.life(thread.process), self.main_thread(thread.process));
        let before_exec = life.programs.iter().rfind(|&&it| it < thread.process);
        match thread.creator {
            0 if main != Some(id) => main,
            0 => self.main_thread(before_exec.copied().or(life.parent)?),
            creator => Some(creator),
        }
    }

    pub fn name(&self, process: u32) -> &'a str {
        or_unnamed(&self.recording.processes[process as usize].name)
    }

    /// Its shortened command line or title.
    pub fn label(&self, process: u32, moment: &mut Moment) -> &str {
        let current = moment.current(&self.labels[process as usize], |it| it.0);
        current.map_or(self.name(process), |(_, label)| or_unnamed(label))
    }
}

/// A process or a thread may call itself nothing, but a frame needs a name.
pub fn or_unnamed(name: &str) -> &str {
    match name.trim() {
        "" => "[unnamed]",
        _ => name,
    }
}
