//! Every thread's time under one choice of stacks, as runs of periods with one stack and state.

use std::io;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::job::Job;
use super::paths::{Columns, Paths};
use crate::analysis::Wait;
use crate::export::ensure_at_most;
use crate::model::words::duration;
use crate::profile::{Delay, Interner, Profile, Row};

/// Time is never merged into wider pieces than this part of the whole.
const FEWEST_PIECES: u64 = 200;

/// Beyond these, detail is merged to keep the page quick.
#[derive(Clone, Copy)]
pub struct Limits {
    pub nodes: usize,
    pub runs: usize,
}

impl Limits {
    pub const USUAL: Self = Self {
        nodes: 400_000,
        runs: 800_000,
    };
}

#[derive(Serialize)]
pub struct Layer {
    #[serde(flatten)]
    paths: Columns,
    doings: Vec<Doing>,
    runs: RunColumns,
    /// What has been merged.
    notes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Running,
    Queued,
    Waiting,
    Idle,
}

/// The texts are empty unless it waits.
#[derive(PartialEq, Eq, Hash, Serialize)]
struct Doing {
    state: State,
    what: String,
    who: String,
    callers: Vec<String>,
}

/// Without a timeline, a lane is a profile, and its runs are in no order.
#[derive(Clone, Copy)]
struct Run {
    lane: u32,
    start: u64,
    length: u64,
    node: u32,
    doing: u32,
}

#[derive(Default, Serialize)]
struct RunColumns {
    /// By lane. The others are by run.
    counts: Vec<u32>,
    /// Since the end of the lane's run before.
    gaps: Vec<u64>,
    lengths: Vec<u64>,
    nodes: Vec<u32>,
    doings: Vec<u32>,
}

impl Layer {
    pub fn new(profiles: &[&Profile], job: Option<&Job>, limits: Limits) -> io::Result<Self> {
        let (mut paths, mut doings, mut runs) = (Paths::default(), Interner::default(), Vec::new());
        for (lane, profile) in (0..).zip(profiles) {
            let (mut adder, mut known) = (paths.adder(profile), FxHashMap::default());
            let mut run = |lane, start, row: Row| {
                let describe = || {
                    (
                        adder.add(&row),
                        doings.insert_full(Doing::of(profile, &row)).0 as u32,
                    )
                };
                let &mut (node, doing) = known
                    .entry((row.group, row.stack, row.activity))
                    .or_insert_with(describe);
                runs.push(Run {
                    lane,
                    start,
                    length: row.periods,
                    node,
                    doing,
                });
            };
            match job {
                Some(job) => for_each_slice(profile, job, run),
                None => profile.rows.iter().for_each(|&row| run(lane, 0, row)),
            }
        }
        let mut ends = Vec::from_iter(runs.iter().map(|it| (it.node, it.length as f64)));
        let amount = |periods: f64| match profiles[0].timed {
            true => duration(profiles[0].nanoseconds(periods as u64)),
            false => format!("{periods} samples"),
        };
        let (paths, mut notes) = paths.finish(&mut ends, limits.nodes, amount);
        (runs.iter_mut().zip(ends)).for_each(|(run, (node, _))| run.node = node);
        match job {
            Some(job) => {
                let grain = merge_time(
                    &mut runs,
                    limits.runs,
                    (job.end.saturating_sub(job.begin)) / FEWEST_PIECES,
                );
                notes.extend((grain > 1).then(|| {
                    let grain = amount(grain as f64);
                    format!("Each thread's samples are merged within {grain}, so parts of the time and the critical path are only that exact.")
                }));
            }
            None => sum_alike(&mut runs),
        }
        ensure_at_most(
            runs.len() as u64,
            10 * limits.runs as u64,
            "different samples",
        )?;
        Ok(Self {
            paths,
            doings: doings.into_iter().collect(),
            runs: RunColumns::new(&runs),
            notes,
        })
    }
}

/// Gives each slice's lane, its start, and a row that has its length.
fn for_each_slice(profile: &Profile, job: &Job, mut visit: impl FnMut(u32, u64, Row)) {
    for (process, track) in profile.timeline.tracks() {
        let Some(places) = process.recording.and_then(|it| job.places(it)) else {
            continue;
        };
        for slice in &track.slices {
            let [start, end] = [slice.start, slice.ticks().end].map(|it| places.time(it));
            let row = Row {
                group: slice.group,
                stack: slice.stack,
                activity: slice.activity,
                end: None,
                periods: end - start,
            };
            visit(places.threads[track.thread as usize], start, row);
        }
    }
}

impl Doing {
    fn of(profile: &Profile, row: &Row) -> Self {
        let (doing, wait) = (profile.activity(row.activity), Wait::of(profile, row));
        let state = match wait {
            None if doing.delay == Delay::Cpu => State::Queued,
            None => State::Running,
            Some(_) if doing.is_background => State::Idle,
            Some(_) => State::Waiting,
        };
        let Wait { what, who, callers } = wait.unwrap_or_default();
        Self {
            state,
            what: what.to_owned(),
            who: who.to_owned(),
            callers: callers.into_iter().map(str::to_owned).collect(),
        }
    }
}

fn sum_alike(runs: &mut Vec<Run>) {
    runs.sort_unstable_by_key(|it| (it.lane, it.node, it.doing));
    join(runs, |_, _| true);
}

/// Makes one run of neighbours that are alike.
fn join(runs: &mut Vec<Run>, touch: impl Fn(&Run, &Run) -> bool) {
    runs.dedup_by(|next, last| {
        let is_alike = (last.lane, last.node, last.doing) == (next.lane, next.node, next.doing)
            && touch(last, next);
        last.length += if is_alike { next.length } else { 0 };
        is_alike
    });
}

/// Puts alike runs side by side within ever wider pieces of time, until there are few enough. No sum
/// over a whole thread changes. Returns the width.
fn merge_time(runs: &mut Vec<Run>, most: usize, widest: u64) -> u64 {
    let touch =
        |one: &Run, next: &Run| one.lane == next.lane && one.start + one.length == next.start;
    runs.sort_by_key(|it| (it.lane, it.start));
    join(runs, touch);
    let mut grain = 1;
    while runs.len() > most && grain * 4 <= widest {
        grain *= 4;
        let is_short = |it: &Run| it.length < grain;
        let is_one_piece = |a: &Run, b: &Run| {
            touch(a, b) && a.start / grain == b.start / grain && is_short(a) && is_short(b)
        };
        for piece in runs.chunk_by_mut(is_one_piece) {
            let mut start = piece[0].start;
            piece.sort_unstable_by_key(|it| (it.doing, it.node));
            for run in piece {
                (run.start, start) = (start, start + run.length);
            }
        }
        join(runs, touch);
    }
    grain
}

impl RunColumns {
    fn new(runs: &[Run]) -> Self {
        let mut columns = Self::default();
        for lane in runs.chunk_by(|a, b| a.lane == b.lane) {
            columns.counts.resize(lane[0].lane as usize, 0);
            columns.counts.push(lane.len() as u32);
            let mut end = 0;
            for run in lane {
                let gap = run.start.saturating_sub(end);
                end = end.saturating_add(gap).saturating_add(run.length);
                columns.gaps.push(gap);
                columns.lengths.push(run.length);
                columns.nodes.push(run.node);
                columns.doings.push(run.doing);
            }
        }
        columns
    }
}
