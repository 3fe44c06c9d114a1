//! What can be said of a recording: how it went, what each thread does, and who is deadlocked.

mod deadlocks;
pub mod dump;
mod summary;

pub use deadlocks::Link;
pub use summary::Summary;
