//! Turns observations into records: unwinds each snapshot in the address space of its time.

mod depth_probe;
mod files;
mod host;
mod journal;
mod merge;
mod modules;
mod preload;
mod prewalk;
mod recorder;
mod runtimes;
mod snapshots;
mod space;
#[cfg(test)]
mod tests;
mod waits;

pub use host::ProcHost;
pub use journal::Journal;
pub use preload::Preloaded;
pub use prewalk::{Spaces, TablePrewalker};
pub use recorder::Recorder;
