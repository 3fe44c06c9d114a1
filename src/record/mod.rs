//! Turns observations into records: unwinds each snapshot in the address space of its time.

mod files;
mod journal;
mod modules;
mod recorder;
mod scout;
mod snapshots;
mod sockets;
mod space;
mod tree;

pub use recorder::{Live, Recorder, Segment};
pub use scout::{Spaces, TableScout};
