//! What the recorder holds open so that a module can be named after its process is gone.

use std::fs::File;
use std::sync::Arc;

use super::{Binary, Root};

/// Where a module's names come from.
#[derive(Clone)]
pub enum Source {
    /// The very file that was mapped, and the root that its path and debug files belong to.
    Elf {
        binary: Arc<Binary>,
        root: Option<Arc<Root>>,
    },
    /// A process with anonymous code. The module's path is that of its perf map, inside `root`.
    Jit {
        /// The map, if it existed while the process did. Its mount may be gone by now.
        map: Option<Arc<File>>,
        /// The maps of the processes that it was forked from, each with its size then.
        inherited: Vec<(u64, Arc<File>)>,
        root: Option<Arc<Root>>,
        /// The process's user. A map that belongs to another user, root aside, is not its own.
        uid: u32,
    },
}
