//! Stacks merged by name, as a flame graph or a call tree shows them.

use std::cmp::Ordering;

use super::{Interner, Profile, Row, StackId, Stacks};
use crate::model::trie::Trie;

/// The shape that one or more profiles share. Node 0 is the root.
pub struct Tree<'p> {
    labels: Interner<&'p str>,
    trie: Trie,
    /// By node: whether it is a function, and not a group or a marker.
    is_code: Vec<bool>,
    marks_idle: bool,
}

/// One profile's periods at each node of a [`Tree`].
pub struct Times(Vec<Time>);

#[derive(Clone, Copy, Default)]
pub struct Time {
    /// Of the stacks that end here.
    pub own: u64,
    /// Of the stacks that pass through or end here, as are the rest.
    pub total: u64,
    pub running: u64,
    pub idle: u64,
}

impl Times {
    pub fn at(&self, node: u32) -> Time {
        self.0.get(node as usize).copied().unwrap_or_default()
    }
}

impl<'p> Tree<'p> {
    pub const ROOT: u32 = Trie::ROOT;
    pub const IDLE: &'static str = "[idle]";

    pub fn plain() -> Self {
        Self {
            labels: Interner::default(),
            trie: Trie::default(),
            is_code: vec![false],
            marks_idle: false,
        }
    }

    /// A tree in which the stacks of threads that never ran begin with [`Self::IDLE`].
    pub fn marking_idle() -> Self {
        Self {
            marks_idle: true,
            ..Self::plain()
        }
    }

    /// Adds a profile's stacks, in the direction that its view asks for.
    pub fn add(&mut self, profile: &'p Profile) -> Times {
        self.add_rows(profile, profile.view.reverse, |_, _| ())
    }

    /// `visit` gets each row with the node at which it ends.
    pub fn add_rows(
        &mut self,
        profile: &'p Profile,
        reverse: bool,
        mut visit: impl FnMut(u32, &'p Row),
    ) -> Times {
        let stacks = &profile.stacks;
        let labels: Vec<_> = (stacks.frames.iter())
            .map(|frame| self.label_of(stacks.text(frame.label), frame.kind.is_code()))
            .collect();
        let mut rows: Vec<&Row> = profile.rows.iter().collect();
        rows.sort_unstable_by_key(|row| base_of(profile, row));
        // For each stack, the last base that had it and the node that it had there.
        let mut known = vec![(u32::MAX, Self::ROOT); stacks.count() as usize];
        let mut times = Vec::new();
        for rows in rows.chunk_by(|one, other| base_of(profile, one) == base_of(profile, other)) {
            let base = self.add_group(profile, rows[0]);
            known[Stacks::EMPTY as usize] = (base, base);
            for row in rows {
                let node = match reverse {
                    true => (stacks.frame_ids(row.stack))
                        .fold(base, |node, frame| self.child(node, labels[frame as usize])),
                    false => self.add_stack(stacks, (base, row.stack), &labels, &mut known),
                };
                visit(node, row);
                times.resize(self.trie.node_count(), Time::default());
                let (time, periods) = (&mut times[node as usize], row.periods);
                time.own += periods;
                time.total += periods;
                time.running += periods * u64::from(profile.activity(row.activity).is_running());
                time.idle += periods * u64::from(profile.is_idle(row));
            }
        }
        for node in (1..times.len()).rev() {
            let child = times[node];
            let parent = &mut times[self.parent(node as u32) as usize];
            parent.total += child.total;
            parent.running += child.running;
            parent.idle += child.idle;
        }
        Times(times)
    }

    fn add_group(&mut self, profile: &'p Profile, row: &Row) -> u32 {
        let group = profile.group(row);
        let idle = (self.marks_idle && profile.is_idle(row)).then_some(Self::IDLE);
        let names = group.frames.iter().map(String::as_str).chain(idle);
        names.fold(Self::ROOT, |node, name| {
            let label = self.label_of(name, false);
            self.child(node, label)
        })
    }

    fn add_stack(
        &mut self,
        stacks: &Stacks,
        (base, stack): (u32, StackId),
        labels: &[(u32, bool)],
        known: &mut [(u32, u32)],
    ) -> u32 {
        let (stack, unknown) = stacks.beyond(stack, |it| known[it as usize].0 == base);
        let mut node = known[stack as usize].1;
        for (stack, frame) in unknown {
            node = self.child(node, labels[frame as usize]);
            known[stack as usize] = (base, node);
        }
        node
    }

    fn label_of(&mut self, name: &'p str, is_code: bool) -> (u32, bool) {
        (self.labels.insert_full(name).0 as u32, is_code)
    }

    fn child(&mut self, parent: u32, (label, is_code): (u32, bool)) -> u32 {
        let node = self.trie.child(parent, label);
        self.is_code.resize(self.trie.node_count(), is_code);
        node
    }

    /// Every node but the root, parents first.
    pub fn nodes(&self) -> std::ops::Range<u32> {
        1..self.trie.node_count() as u32
    }

    pub fn parent(&self, node: u32) -> u32 {
        self.trie
            .edge(node)
            .map_or(Self::ROOT, |(parent, _)| parent)
    }

    pub fn name(&self, node: u32) -> &'p str {
        let edge = self.trie.edge(node);
        edge.map_or("", |(_, label)| self.labels[label as usize])
    }

    pub fn is_code(&self, node: u32) -> bool {
        self.is_code[node as usize]
    }

    /// Nodes with their depths, depth first. The root is left out, so its children have depth 0.
    /// So is a node that `keep` refuses, with all that it calls.
    pub fn walk(
        &self,
        keep: impl Fn(u32) -> bool,
        order: impl Fn(u32, u32) -> Ordering,
    ) -> impl Iterator<Item = (u32, usize)> {
        let kept = self.nodes().filter(|&node| keep(node));
        let mut edges: Vec<_> = kept.map(|node| (self.parent(node), node)).collect();
        edges.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| order(a.1, b.1)));
        let mut pending = vec![(Self::ROOT, 0)];
        let with_root = std::iter::from_fn(move || {
            let (node, depth) = pending.pop()?;
            let first = edges.partition_point(|&(parent, _)| parent < node);
            let count = edges[first..].iter().take_while(|it| it.0 == node).count();
            let children = edges[first..first + count].iter().rev();
            pending.extend(children.map(|&(_, child)| (child, depth + 1)));
            Some((node, depth))
        });
        with_root.skip(1).map(|(node, depth)| (node, depth - 1))
    }

    /// The alphabetical order, for [`Self::walk`].
    pub fn by_name(&self, one: u32, other: u32) -> Ordering {
        self.name(one).cmp(self.name(other))
    }
}

/// Rows for which this is equal have the same frames before their stacks.
fn base_of(profile: &Profile, row: &Row) -> (u32, bool) {
    (row.group, profile.is_idle(row))
}
