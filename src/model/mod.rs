//! The data that passes between stages. No I/O.

pub mod command;
mod disturbance;
pub mod frame;
pub mod observation;
pub mod pprof_schema;
pub mod record;
pub mod recording;
pub mod registers;
pub mod resource;
pub mod runtime;
pub mod text;
pub mod trie;
pub mod waits;
pub mod words;

/// A process or thread id, as the sampler's pid namespace sees it.
pub type Pid = i32;

/// A count of sampling periods since the recording began.
pub type Tick = u32;

/// The most frames that can be kept of a stack.
pub const MOST_DEPTH: u32 = 10_000;
/// While a thread is held, a stack that is cut is measured to so many frames.
pub const MEASURED_DEPTH: u32 = 1000;
