//! A layer's call tree, by function and line, and how it is made smaller when it must be.

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::model::trie::{DepthFirst, Trie, intern};
use crate::profile::{FrameKind, Interner, Profile, Row, StackId, Tree};

const MERGED: &str = "[merged frames]";
/// At each attempt to merge: the part of the limit that is kept whole, and how many functions keep
/// their places in the rest.
const ATTEMPTS: [(usize, usize); 3] = [(2, 200), (3, 40), (6, 0)];

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(into = "u8")]
enum Kind {
    Code,
    Group,
    Wait,
    End,
    Marker,
}

impl From<Kind> for u8 {
    fn from(kind: Kind) -> Self {
        kind as Self
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Frame {
    kind: Kind,
    name: u32,
    file: u32,
    line: u32,
}

pub struct Paths {
    texts: Interner<String>,
    frames: Interner<Frame>,
    trie: Trie,
}

/// Adds one profile's stacks.
pub struct Adder<'a> {
    paths: &'a mut Paths,
    profile: &'a Profile<'a>,
    /// By the profile's frame.
    frames: Vec<u32>,
    /// By the node of a group, and a stack.
    nodes: FxHashMap<(u32, StackId), u32>,
}

/// A node at which stacks end, with their periods.
type End = (u32, f64);

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Columns {
    texts: Vec<String>,
    /// Each as its kind, name, file and line.
    frames: Vec<(Kind, u32, u32, u32)>,
    /// By node, depth first, as is the next: how far back its parent is.
    node_parents: Vec<u32>,
    node_frames: Vec<u32>,
}

impl Default for Paths {
    fn default() -> Self {
        Self {
            texts: Interner::from_iter([String::new()]),
            frames: Interner::default(),
            trie: Trie::default(),
        }
    }
}

impl Adder<'_> {
    pub fn add(&mut self, row: &Row) -> u32 {
        let (paths, stacks) = (&mut *self.paths, &self.profile.stacks);
        let idle = self.profile.is_idle(row).then_some(Tree::IDLE);
        let names = self
            .profile
            .group(row)
            .frames
            .iter()
            .map(String::as_str)
            .chain(idle);
        let base = names.fold(Trie::ROOT, |node, name| {
            let frame = paths.frame(Kind::Group, name, "", 0);
            paths.trie.child(node, frame)
        });
        let (stack, unknown) = stacks.beyond(row.stack, |it| self.nodes.contains_key(&(base, it)));
        let mut node = self.nodes.get(&(base, stack)).copied().unwrap_or(base);
        for (stack, frame) in unknown {
            node = paths.trie.child(node, self.frames[frame as usize]);
            self.nodes.insert((base, stack), node);
        }
        node
    }
}

impl Paths {
    pub fn adder<'a>(&'a mut self, profile: &'a Profile) -> Adder<'a> {
        let stacks = &profile.stacks;
        let frames = stacks.frames.iter().map(|frame| {
            let kind = match frame.kind {
                FrameKind::User | FrameKind::Kernel => Kind::Code,
                FrameKind::Wait => Kind::Wait,
                FrameKind::End => Kind::End,
                FrameKind::Marker => Kind::Marker,
            };
            self.frame(
                kind,
                stacks.text(frame.label),
                stacks.text(frame.file),
                frame.line,
            )
        });
        Adder {
            frames: frames.collect(),
            paths: self,
            profile,
            nodes: FxHashMap::default(),
        }
    }

    fn frame(&mut self, kind: Kind, name: &str, file: &str, line: u32) -> u32 {
        let [name, file] = [name, file].map(|text| intern(&mut self.texts, text));
        self.frames
            .insert_full(Frame {
                kind,
                name,
                file,
                line,
            })
            .0 as u32
    }

    /// Renumbers `ends`. Also says what was merged to come near `most` nodes.
    pub fn finish(
        mut self,
        ends: &mut [End],
        most: usize,
        amount: impl Fn(f64) -> String,
    ) -> (Columns, Vec<String>) {
        let (mut tree, mut notes) = (ordered(&std::mem::take(&mut self.trie), ends), Vec::new());
        if tree.parents.len() > most {
            let ids = 0..self.frames.len();
            let without_line = |id| {
                self.frames
                    .insert_full(Frame {
                        file: 0,
                        line: 0,
                        ..self.frames[id]
                    })
                    .0 as u32
            };
            let plain = Vec::from_iter(ids.map(without_line));
            tree = self.rebuilt(&tree, ends, |node| Some(plain[tree.keys[node] as usize]));
            notes.push("Only the innermost function of each stack keeps its line.".to_owned());
        }
        let mut error = None;
        for (part, functions) in ATTEMPTS {
            if tree.parents.len() > most {
                let (smaller, lost) = self.without_rare_paths(&tree, ends, most / part, functions);
                (tree, error) = (smaller, Some(lost + error.unwrap_or(0.0)));
            }
        }
        notes.extend(error.map(|error| {
            format!(
                "In rare stacks, {MERGED} stands for some of the callers. Self times are exact, and a \
                function's total time is low by {} at most.",
                amount(error)
            )
        }));
        (self.columns(&tree), notes)
    }

    /// Also gives the most that any function's total has lost.
    fn without_rare_paths(
        &mut self,
        tree: &DepthFirst,
        ends: &mut [End],
        most: usize,
        functions: usize,
    ) -> (DepthFirst, f64) {
        let mut own = vec![0.0; tree.parents.len()];
        ends.iter()
            .for_each(|&(node, periods)| own[node as usize] += periods);
        let totals = tree.totals(own);
        let rare = *totals
            .clone()
            .select_nth_unstable_by(most, |a, b| b.total_cmp(a))
            .1;
        let frame = |key: u32| self.frames[key as usize];
        // What each function would lose, and the nodes that would save it that.
        let (mut losses, mut savers) = (vec![0.0; self.texts.len()], Vec::new());
        for node in tree.outermost(self.texts.len(), |key| frame(key).name) {
            let Frame { kind, name, .. } = frame(tree.keys[node]);
            if totals[node] <= rare && matches!(kind, Kind::Code | Kind::End) {
                losses[name as usize] += if kind == Kind::End {
                    f64::INFINITY
                } else {
                    totals[node]
                };
                savers.push((node, name));
            }
        }
        let mut ranked = Vec::from_iter(losses.iter().copied().filter(|it| it.is_finite()));
        ranked.sort_unstable_by(|a, b| b.total_cmp(a));
        let lost = ranked.get(functions).copied().unwrap_or(0.0);
        let mut is_kept = Vec::from_iter(totals.iter().map(|&it| it > rare));
        (savers.into_iter()).for_each(|(node, name)| is_kept[node] = losses[name as usize] > lost);
        (
            self.rebuilt(tree, ends, |node| is_kept[node].then_some(tree.keys[node])),
            lost,
        )
    }

    /// `as_caller` gives a node's new frame, or none to merge it. Each stack keeps its innermost
    /// function and the markers after that.
    fn rebuilt(
        &mut self,
        tree: &DepthFirst,
        ends: &mut [End],
        as_caller: impl Fn(usize) -> Option<u32>,
    ) -> DepthFirst {
        let (mut trie, mut callers) = (Trie::default(), vec![Trie::ROOT]);
        let merged = self.frame(Kind::Marker, MERGED, "", 0);
        for node in tree.nodes() {
            let (parent, frame) = (
                callers[tree.parents[node] as usize],
                as_caller(node).unwrap_or(merged),
            );
            let is_repeat = frame == merged && trie.edge(parent).is_some_and(|it| it.1 == merged);
            callers.push(if is_repeat {
                parent
            } else {
                trie.child(parent, frame)
            });
        }
        let mut tail = Vec::new();
        for (end, _) in ends.iter_mut() {
            let mut node = *end as usize;
            while node != 0
                && tail
                    .last()
                    .is_none_or(|&it: &u32| self.frames[it as usize].kind != Kind::Code)
            {
                tail.push(tree.keys[node]);
                node = tree.parents[node] as usize;
            }
            *end = tail
                .drain(..)
                .rfold(callers[node], |node, frame| trie.child(node, frame));
        }
        ordered(&trie, ends)
    }

    /// With only the frames and texts that are in use.
    fn columns(&self, tree: &DepthFirst) -> Columns {
        let (mut frames, mut texts) = (Interner::default(), Interner::from_iter([0]));
        let node_frames = tree
            .nodes()
            .map(|node| frames.insert_full(tree.keys[node]).0 as u32)
            .collect();
        let frames = frames.into_iter().map(|id: u32| {
            let frame = self.frames[id as usize];
            let [name, file] = [frame.name, frame.file].map(|it| texts.insert_full(it).0 as u32);
            (frame.kind, name, file, frame.line)
        });
        Columns {
            frames: frames.collect(),
            texts: texts
                .into_iter()
                .map(|id| self.texts[id as usize].clone())
                .collect(),
            node_parents: tree
                .nodes()
                .map(|node| node as u32 - tree.parents[node])
                .collect(),
            node_frames,
        }
    }
}

/// Renumbers `ends`.
fn ordered(trie: &Trie, ends: &mut [End]) -> DepthFirst {
    let tree = DepthFirst::new(trie, ends.iter().map(|it| it.0));
    ends.iter_mut()
        .for_each(|end| end.0 = tree.numbers[end.0 as usize]);
    tree
}
