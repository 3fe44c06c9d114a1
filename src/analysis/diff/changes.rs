//! Shares the change in the total among the functions that explain it.
//!
//! A suspect is a function of the program's own whose time, callees included, changed by a fifth of
//! the largest such change. Each stack counts for its innermost suspect. A suspect that is left with
//! less than that fifth only passes on its callees' change, and is dropped. A stack with no suspect
//! counts for its innermost own function.

use std::cmp::Ordering;

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use super::{Comparison, Runs, Sides};
use crate::model::record::ModuleKind;
use crate::model::trie::{DepthFirst, Trie};
use crate::profile::{Delay, Frame, FrameKind, Interner, Profile};
use crate::runtime::{is_entry_point, is_of_c_library, is_own, is_top_level};

const NOTABLE_PART: f64 = 0.2;
const MOST_SUSPECTS: usize = 300;
const MOST_HELPERS: usize = 8;
/// A caller answers for a helper if it has this part of the helper's change, and that is so much
/// more than the part that it had of the helper's time.
const CALLERS_PART: f64 = 0.8;
const CALLERS_EXCESS: f64 = 0.25;

pub struct Change<'p> {
    pub function: &'p str,
    pub sides: Sides,
    /// The wait that has most of the change, if one has.
    pub wait: Option<&'p str>,
    /// Most of the change is in waiting for the job's own threads, or in idling, so its cause is elsewhere.
    pub is_consequence: bool,
}

/// Stacks as paths of functions, with the seconds that end at each node before and after.
struct Paths {
    tree: DepthFirst,
    seconds: [Vec<f64>; 2],
    functions: usize,
}

#[derive(Default)]
struct Tally<'p> {
    runs: [Vec<f64>; 2],
    /// The next two are changes in the mean.
    waits: FxHashMap<&'p str, f64>,
    consequence: f64,
}

pub fn changes<'p>(comparison: &'p Comparison) -> Vec<Change<'p>> {
    let (mut names, mut trie) = (Interner::default(), Trie::default());
    let scales = comparison.scales();
    let nodes = (comparison.sides.each_ref()).map(|it| add_own_stacks(it, &mut names, &mut trie));
    let amounts = [0, 1].map(|side| {
        let rows = comparison.sides[side].rows.iter();
        Vec::from_iter(rows.map(|it| {
            (
                nodes[side][it.stack as usize],
                it.periods as f64 * scales[side],
            )
        }))
    });
    let paths = Paths::new(&trie, names.len(), &amounts);
    let suspects = paths.suspects(|function| {
        let name: &str = names[function];
        !is_top_level(name) && !is_entry_point(name, None)
    });
    let innermost = paths.innermost(&suspects);
    let mut tallies = IndexMap::<&str, Tally>::default();
    for (side, profile) in comparison.sides.iter().enumerate() {
        for (run, part) in profile.parts.iter().enumerate() {
            for (row, &(node, seconds)) in profile.rows[part.rows.clone()]
                .iter()
                .zip(&amounts[side][part.rows.clone()])
            {
                let node = paths.tree.numbers[node as usize] as usize;
                let function = innermost[node].or((node != 0).then(|| paths.tree.keys[node]));
                let name =
                    function.map_or_else(|| profile.innermost(row.stack), |it| names[it as usize]);
                let tally = tallies.entry(name).or_insert_with(|| Tally {
                    runs: comparison
                        .sides
                        .each_ref()
                        .map(|it| vec![0.0; it.parts.len()]),
                    ..Tally::default()
                });
                tally.runs[side][run] += seconds * profile.parts.len() as f64;
                let (doing, change) = (profile.activity(row.activity), [-seconds, seconds][side]);
                if !doing.is_running() || doing.delay == Delay::Cpu {
                    *tally.waits.entry(&doing.description).or_default() += change;
                }
                if doing.is_background || doing.delay == Delay::Peer {
                    tally.consequence += change;
                }
            }
        }
    }
    let periods = comparison
        .sides
        .each_ref()
        .map(|it| it.period_ns as f64 / 1e9);
    let mut changes = Vec::from_iter(
        tallies
            .into_iter()
            .map(|(name, tally)| tally.into_change(name, periods)),
    );
    changes.sort_by_cached_key(|it| {
        (
            (-it.sides.growth() * 1e9) as i64,
            it.is_consequence,
            it.function,
        )
    });
    changes
}

impl<'p> Tally<'p> {
    fn into_change(self, function: &'p str, periods: [f64; 2]) -> Change<'p> {
        let mut sides = self.runs.map(|seconds| Runs {
            seconds,
            sampling_variance: 0.0,
        });
        // A function's samples may lie anywhere, so in a single run their count is taken to be Poisson.
        for (runs, period) in sides.iter_mut().zip(periods) {
            runs.sampling_variance = period * runs.spread().map_or(runs.mean(), |_| period);
        }
        let growth = sides[1].mean() - sides[0].mean();
        let is_most = |part: f64| growth != 0.0 && part / growth > 0.5;
        let waits = self.waits.into_iter().filter(|it| is_most(it.1));
        Change {
            function,
            sides: Sides(sides),
            wait: waits
                .max_by(|a, b| by_size(a.1, b.1).then(b.0.cmp(a.0)))
                .map(|it| it.0),
            is_consequence: is_most(self.consequence),
        }
    }
}

fn by_size(one: f64, other: f64) -> Ordering {
    one.abs().total_cmp(&other.abs())
}

/// Gives a node for each of the profile's stacks. Within a runtime's frames, native code is a library's.
fn add_own_stacks<'p>(
    profile: &'p Profile,
    names: &mut Interner<&'p str>,
    trie: &mut Trie,
) -> Vec<u32> {
    let stacks = &profile.stacks;
    let classify = |frame: &Frame| {
        let (function, module) = (stacks.text(frame.function), profile.module(frame));
        let is_runtime = module.is_some_and(|it| it.kind() == ModuleKind::Runtime);
        let is_own = frame.kind == FrameKind::User
            && is_own(function, stacks.text(frame.file), module)
            && (is_runtime || !is_of_c_library(function));
        (
            is_own.then(|| names.insert_full(stacks.text(frame.label)).0 as u32),
            is_runtime,
            frame.kind,
        )
    };
    let frames = Vec::from_iter(stacks.frames.iter().map(classify));
    let mut paths = vec![(Trie::ROOT, false)];
    for (callers, frame) in (1..).map_while(|stack| stacks.split(stack)) {
        let ((node, was_in_runtime), (name, is_runtime, kind)) =
            (paths[callers as usize], frames[frame as usize]);
        let name = name.filter(|_| is_runtime || !was_in_runtime);
        // After a link comes another thread's stack.
        let is_in_runtime =
            kind != FrameKind::Wait && (was_in_runtime || is_runtime && name.is_some());
        paths.push((name.map_or(node, |it| trie.child(node, it)), is_in_runtime));
    }
    paths.into_iter().map(|it| it.0).collect()
}

impl Paths {
    fn new(trie: &Trie, functions: usize, amounts: &[Vec<(u32, f64)>; 2]) -> Self {
        let tree = DepthFirst::new(trie, amounts.iter().flatten().map(|it| it.0));
        let seconds = amounts.each_ref().map(|amounts| {
            let mut seconds = vec![0.0; tree.parents.len()];
            (amounts.iter()).for_each(|&(node, amount)| {
                seconds[tree.numbers[node as usize] as usize] += amount
            });
            seconds
        });
        Self {
            tree,
            seconds,
            functions,
        }
    }

    fn growth(&self, node: usize) -> f64 {
        self.seconds[1][node] - self.seconds[0][node]
    }

    /// By function.
    fn suspects(&self, may_be: impl Fn(usize) -> bool) -> Vec<bool> {
        let totals = self.totals(self.seconds.clone());
        let growth = |function: usize| totals[function][1] - totals[function][0];
        let largest = (0..self.functions)
            .map(growth)
            .max_by(|&a, &b| by_size(a, b));
        let notable = (NOTABLE_PART * largest.unwrap_or(0.0).abs()).max(1e-9);
        let mut chosen = Vec::from_iter(
            (0..self.functions).filter(|&it| growth(it).abs() >= notable && may_be(it)),
        );
        chosen.sort_by(|&a, &b| by_size(totals[a][0] + totals[a][1], totals[b][0] + totals[b][1]));
        chosen.truncate(MOST_SUSPECTS);
        let (few, mut possible) = (self.with_only(&chosen), vec![true; chosen.len()]);
        let mut left = few.without_callers(possible.clone(), notable);
        for _ in 0..MOST_HELPERS {
            let Some(helper) =
                (0..chosen.len()).find(|&it| left[it] && few.is_helper(it as u32, &possible))
            else {
                break;
            };
            possible[helper] = false;
            left = few.without_callers(possible.clone(), notable);
        }
        let mut suspects = vec![false; self.functions];
        (chosen.into_iter().zip(left)).for_each(|(function, is_left)| suspects[function] = is_left);
        suspects
    }

    /// By function: the seconds of the stacks that it is in.
    fn totals(&self, seconds: [Vec<f64>; 2]) -> Vec<[f64; 2]> {
        let (by_node, mut totals) = (
            seconds.map(|it| self.tree.totals(it)),
            vec![[0.0; 2]; self.functions],
        );
        for node in self.tree.outermost(self.functions, |key| key) {
            let total = &mut totals[self.tree.keys[node] as usize];
            *total = [0, 1].map(|side| total[side] + by_node[side][node]);
        }
        totals
    }

    /// Its functions are numbered by their places in `kept`.
    fn with_only(&self, kept: &[usize]) -> Self {
        let places = FxHashMap::from_iter(kept.iter().map(|&it| it as u32).zip(0..));
        let (mut trie, mut nodes) = (Trie::default(), vec![Trie::ROOT]);
        for node in self.tree.nodes() {
            let (parent, place) = (
                nodes[self.tree.parents[node] as usize],
                places.get(&self.tree.keys[node]),
            );
            nodes.push(place.map_or(parent, |&it| trie.child(parent, it)));
        }
        let amounts = (self.seconds.each_ref())
            .map(|it| nodes.iter().copied().zip(it.iter().copied()).collect());
        Self::new(&trie, kept.len(), &amounts)
    }

    /// By node: the innermost of these functions that is on its path.
    fn innermost(&self, functions: &[bool]) -> Vec<Option<u32>> {
        let mut found = vec![None];
        for node in self.tree.nodes() {
            let own = Some(self.tree.keys[node]).filter(|&it| functions[it as usize]);
            found.push(own.or(found[self.tree.parents[node] as usize]));
        }
        found
    }

    /// One at a time, since what a dropped suspect had goes to its callers.
    fn without_callers(&self, mut suspects: Vec<bool>, notable: f64) -> Vec<bool> {
        loop {
            let mut growths = vec![0.0; self.functions];
            for (node, function) in self.innermost(&suspects).into_iter().enumerate() {
                function
                    .into_iter()
                    .for_each(|it| growths[it as usize] += self.growth(node));
            }
            let weak =
                (0..self.functions).filter(|&it| suspects[it] && growths[it].abs() < notable);
            match weak.min_by(|&a, &b| by_size(growths[a], growths[b])) {
                Some(weakest) => suspects[weakest] = false,
                None => return suspects,
            }
        }
    }

    /// Whether it changed only where one of several callers uses it.
    fn is_helper(&self, function: u32, callers: &[bool]) -> bool {
        let mut only = vec![false; self.functions];
        only[function as usize] = true;
        let mut seconds = self.seconds.clone();
        for (node, found) in self.innermost(&only).into_iter().enumerate() {
            let share = f64::from(u8::from(found.is_some()));
            seconds.iter_mut().for_each(|side| side[node] *= share);
        }
        let totals = self.totals(seconds);
        let [before, after] = totals[function as usize];
        let is_outside = |caller: &usize| {
            let mut calls = self
                .tree
                .nodes()
                .filter(|&it| self.tree.keys[it] == *caller as u32);
            calls.any(|it| self.tree.keys[it + 1..self.tree.ends[it] as usize].contains(&function))
        };
        let answers = |&caller: &usize| {
            let [old, new] = totals[caller];
            let part = (new - old) / (after - before);
            callers[caller]
                && part >= CALLERS_PART
                && part.min(1.0) - old.min(new) / before.min(after) >= CALLERS_EXCESS
        };
        (0..self.functions)
            .filter(answers)
            .any(|it| is_outside(&it))
    }
}
