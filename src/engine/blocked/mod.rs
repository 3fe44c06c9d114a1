//! What a blocked thread waits on, read through `/proc`.

mod inner_ids;
mod last_call;
mod locks;
mod resource;
mod wakes;

pub use inner_ids::InnerIds;
pub use last_call::LastCall;
pub use locks::{FutexThreads, Locks};
pub use resource::{MOST_DESCRIPTORS_NAMED, Polled, describe, plain_state, polled};
pub use wakes::Wakes;
