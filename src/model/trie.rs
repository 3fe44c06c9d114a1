//! Paths that share their beginnings.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

/// Numbers each distinct value, in the order of first sight.
pub type Interner<T> = IndexSet<T, FxBuildHasher>;

/// A text's number. Only a new one is copied.
pub fn intern(texts: &mut Interner<String>, text: &str) -> u32 {
    let known = texts.get_index_of(text);
    known.unwrap_or_else(|| texts.insert_full(text.to_owned()).0) as u32
}

/// Node 0 is the empty path, and a node's parent comes before it.
#[derive(Clone, Debug, Default)]
pub struct Trie {
    /// The parent and the key of each node after the root.
    edges: Interner<(u32, u32)>,
}

impl Trie {
    pub const ROOT: u32 = 0;
    /// Blame and reversal multiply paths, so a small input can ask for any number of nodes.
    pub const CAPACITY: usize = 1 << 24;

    /// The node for `key` under `parent`. A full trie cuts new paths short, and gives `parent`.
    pub fn child(&mut self, parent: u32, key: u32) -> u32 {
        let index = match self.is_full() {
            true => self.edges.get_index_of(&(parent, key)),
            false => Some(self.edges.insert_full((parent, key)).0),
        };
        index.map_or(parent, |index| index as u32 + 1)
    }

    /// The parent and the key of any node but the root.
    pub fn edge(&self, node: u32) -> Option<(u32, u32)> {
        self.edges.get_index(node.checked_sub(1)? as usize).copied()
    }

    /// The keys from `node` up to the root.
    pub fn keys(&self, node: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(self.edge(node), |&(parent, _)| self.edge(parent)).map(|(_, key)| key)
    }

    /// The root counts.
    pub fn node_count(&self) -> usize {
        self.edges.len() + 1
    }

    pub fn is_full(&self) -> bool {
        self.edges.len() >= Self::CAPACITY
    }
}

/// Some of a trie's nodes, numbered so that each is followed by all its descendants.
pub struct DepthFirst {
    /// By new number, as are the next two. The root is 0, and is its own parent.
    pub parents: Vec<u32>,
    pub keys: Vec<u32>,
    /// The number after its last descendant's.
    pub ends: Vec<u32>,
    /// By the trie's number: the new one, or 0 if it was left out.
    pub numbers: Vec<u32>,
}

impl DepthFirst {
    /// Has the nodes that `wanted` gives, with their ancestors.
    pub fn new(trie: &Trie, wanted: impl Iterator<Item = u32>) -> Self {
        let edges = || (1..trie.node_count()).zip(trie.edges.iter().copied());
        let mut sizes = vec![0; trie.node_count()];
        wanted.for_each(|node| sizes[node as usize] = 1);
        sizes[0] = 1;
        for (node, (parent, _)) in edges().rev() {
            if sizes[node] > 0 {
                sizes[parent as usize] = sizes[parent as usize].max(1) + sizes[node];
            }
        }
        let mut tree = Self {
            parents: vec![0; sizes[0] as usize],
            keys: vec![0; sizes[0] as usize],
            ends: vec![sizes[0]; sizes[0] as usize],
            numbers: vec![0; sizes.len()],
        };
        let mut next_child = vec![1; sizes.len()];
        for (node, (parent, key)) in edges().filter(|&(node, _)| sizes[node] > 0) {
            let number = next_child[parent as usize];
            next_child[parent as usize] += sizes[node];
            (next_child[node], tree.numbers[node]) = (number + 1, number);
            tree.parents[number as usize] = tree.numbers[parent as usize];
            tree.keys[number as usize] = key;
            tree.ends[number as usize] = number + sizes[node];
        }
        tree
    }

    /// All but the root.
    pub fn nodes(&self) -> std::ops::Range<usize> {
        1..self.parents.len()
    }

    /// Each node's own amount plus those of its descendants.
    pub fn totals(&self, mut amounts: Vec<f64>) -> Vec<f64> {
        for node in self.nodes().rev() {
            amounts[self.parents[node] as usize] += amounts[node];
        }
        amounts
    }

    /// The nodes that have no ancestor of their class, so that recursion counts once. `class_of` is
    /// given a key, and gives a number below `classes`.
    pub fn outermost(
        &self,
        classes: usize,
        class_of: impl Fn(u32) -> u32,
    ) -> impl Iterator<Item = usize> {
        let mut covered_until = vec![0; classes];
        self.nodes().filter(move |&node| {
            let until = &mut covered_until[class_of(self.keys[node]) as usize];
            let is_outermost = node as u32 >= *until;
            *until = self.ends[node].max(*until);
            is_outermost
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn descendants_follow_their_node_and_recursion_counts_once() {
        let mut trie = Trie::default();
        let mut add = |keys: &[u32]| keys.iter().fold(0, |node, &key| trie.child(node, key));
        let ends = [add(&[1]), add(&[2, 1]), add(&[3]), add(&[1, 2, 1])];
        let tree = DepthFirst::new(&trie, [ends[1], ends[3]].into_iter());
        assert_eq!(tree.keys, [0, 1, 2, 1, 2, 1]);
        assert_eq!(tree.parents, [0, 0, 1, 2, 0, 4]);
        assert_eq!(tree.ends, [6, 4, 4, 4, 6, 6]);
        assert_eq!(ends.map(|it| tree.numbers[it as usize]), [1, 5, 0, 3]);
        assert_eq!(tree.totals(vec![1.0; 6]), [6.0, 3.0, 2.0, 1.0, 2.0, 1.0]);
        assert_eq!(Vec::from_iter(tree.outermost(3, |key| key)), [1, 2, 4, 5]);
    }
}
