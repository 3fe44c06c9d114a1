//! The data that passes between stages. No I/O.

mod disturbance;
pub mod observation;
pub mod record;
pub mod recording;
pub mod registers;
pub mod text;

/// A process or thread id, as the sampler's pid namespace sees it.
pub type Pid = i32;

/// A count of sampling periods since the recording began.
pub type Tick = u32;
