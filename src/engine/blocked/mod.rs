//! What a blocked thread waits on, read through `/proc`.

mod last_call;
mod locks;
mod resource;

pub use last_call::LastCall;
pub use locks::Locks;
pub use resource::{describe, plain_state};
