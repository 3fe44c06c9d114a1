//! Paths that share their beginnings.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

/// Numbers each distinct value, in the order of first sight.
pub type Interner<T> = IndexSet<T, FxBuildHasher>;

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
