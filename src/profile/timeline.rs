//! A profile in time order. Several inputs lie end to end.

use std::ops::Range;

use super::StackId;
use crate::model::record::{Counter, Mapping, Mark, StackEnd};
use crate::model::recording::Recording;
use crate::model::{Pid, Tick};
use crate::waits::or_unnamed;

/// Times count from its start.
#[derive(Default)]
pub struct Timeline<'a> {
    /// Only those that have a thread in the profile.
    pub processes: Vec<ProcessTracks<'a>>,
    /// The marks that belong to the whole job.
    pub marks: Vec<Mark>,
    pub end_ns: u64,
}

/// One program in one process: after an exec, the same pid appears again.
pub struct ProcessTracks<'a> {
    /// Imported sums have none.
    pub recording: Option<&'a Recording>,
    pub mappings: Vec<&'a Mapping>,
    pub pid: Pid,
    pub name: &'a str,
    pub start_ns: u64,
    pub end_ns: Option<u64>,
    pub tracks: Vec<Track<'a>>,
    pub counters: Vec<Counter>,
    pub marks: Vec<Mark>,
}

/// One thread.
pub struct Track<'a> {
    /// In its process's recording.
    pub thread: u32,
    pub tid: Pid,
    pub name: &'a str,
    pub idle: bool,
    pub period_ns: u64,
    /// The time of tick 0.
    pub origin_ns: u64,
    /// In time order, and at least one.
    pub slices: Vec<Slice>,
}

/// A stretch of time for which a thread had one stack.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    pub start: Tick,
    /// Never 0, and `start` plus this does not overflow.
    pub periods: u32,
    pub group: u32,
    pub stack: StackId,
    pub activity: u32,
    /// The stack as it was recorded.
    pub node: u32,
    pub end: StackEnd,
}

impl Slice {
    pub fn ticks(&self) -> Range<Tick> {
        self.start..self.start + self.periods
    }
}

impl Track<'_> {
    pub fn time_ns(&self, tick: Tick) -> u64 {
        let elapsed = self.period_ns.saturating_mul(tick.into());
        self.origin_ns.saturating_add(elapsed)
    }

    pub fn interval_ns(&self, slice: &Slice) -> Range<u64> {
        self.time_ns(slice.start)..self.time_ns(slice.ticks().end)
    }

    /// From the start of its first slice to the end of its last.
    pub fn extent_ns(&self) -> Range<u64> {
        let first = self.slices.first().map_or(0, |slice| slice.start);
        let end = self.slices.last().map_or(0, |slice| slice.ticks().end);
        self.time_ns(first)..self.time_ns(end)
    }

    pub fn periods(&self) -> u64 {
        let periods = self.slices.iter().map(|slice| u64::from(slice.periods));
        periods.sum()
    }
}

impl<'a> Timeline<'a> {
    pub fn tracks(&self) -> impl Iterator<Item = (&ProcessTracks<'a>, &Track<'a>)> {
        let processes = self.processes.iter();
        processes.flat_map(|process| process.tracks.iter().map(move |track| (process, track)))
    }

    /// The periods of every track, whatever its rate.
    pub fn sample_count(&self) -> u64 {
        let counts = self.tracks().map(|(_, track)| track.periods());
        counts.fold(0, u64::saturating_add)
    }

    /// Adds a recording, given the slices of each of its threads.
    pub(super) fn append(
        &mut self,
        recording: &'a Recording,
        slices: impl Iterator<Item = Vec<Slice>>,
        window: Range<Tick>,
    ) {
        let (origin_ns, period_ns) = (self.end_ns, recording.header.period_ns);
        let shift = |time_ns: u64| time_ns.saturating_add(origin_ns);
        let time_of = |tick: Tick| period_ns.saturating_mul(tick.into());
        let window = time_of(window.start)..time_of(window.end);
        let mut processes: Vec<_> = (recording.processes.iter())
            .map(|process| ProcessTracks {
                recording: Some(recording),
                start_ns: shift(process.start_ns),
                end_ns: process.end_ns.map(shift),
                ..ProcessTracks::new(process.pid, or_unnamed(&process.name))
            })
            .collect();
        for ((id, thread), slices) in (0..).zip(&recording.threads).zip(slices) {
            let track = Track {
                thread: id,
                tid: thread.tid,
                name: or_unnamed(&thread.name),
                idle: !thread.ran,
                period_ns,
                origin_ns,
                slices,
            };
            if !track.slices.is_empty() {
                processes[thread.process as usize].tracks.push(track);
            }
        }
        for mapping in &recording.mappings {
            processes[mapping.process as usize].mappings.push(mapping);
        }
        for counter in &recording.counters {
            if window.contains(&counter.time_ns) {
                processes[counter.process as usize].counters.push(Counter {
                    time_ns: shift(counter.time_ns),
                    ..*counter
                });
            }
        }
        for mark in &recording.marks {
            let marks = match mark.process {
                0 => &mut self.marks,
                id => &mut processes[id as usize].marks,
            };
            if mark.end_ns >= window.start && mark.start_ns < window.end {
                marks.push(Mark {
                    start_ns: shift(mark.start_ns),
                    end_ns: shift(mark.end_ns.max(mark.start_ns)),
                    ..mark.clone()
                });
            }
        }
        processes.retain(|process| !process.tracks.is_empty());
        self.processes.append(&mut processes);
        self.end_ns = shift(time_of(recording.ticks));
    }

    /// Imported sums have no times, so they become one thread that runs them in turn.
    pub(super) fn append_rows(&mut self, name: &'a str, rows: &[super::Row], period_ns: u64) {
        let mut end: Tick = 0;
        let slices = rows.iter().filter_map(|row| {
            let (start, periods) = (end, row.periods.min((Tick::MAX - end).into()) as u32);
            end += periods;
            (periods > 0).then_some(Slice {
                start,
                periods,
                group: row.group,
                stack: row.stack,
                activity: row.activity,
                node: 0,
                end: StackEnd::Root,
            })
        });
        let track = Track {
            thread: 0,
            tid: 1,
            name,
            idle: false,
            period_ns,
            origin_ns: self.end_ns,
            slices: slices.collect(),
        };
        self.end_ns = track.time_ns(end);
        if end > 0 {
            self.processes.push(ProcessTracks {
                start_ns: track.origin_ns,
                tracks: vec![track],
                ..ProcessTracks::new(1, name)
            });
        }
    }
}

impl<'a> ProcessTracks<'a> {
    fn new(pid: Pid, name: &'a str) -> Self {
        Self {
            recording: None,
            mappings: Vec::new(),
            pid,
            name,
            start_ns: 0,
            end_ns: None,
            tracks: Vec::new(),
            counters: Vec::new(),
            marks: Vec::new(),
        }
    }
}
