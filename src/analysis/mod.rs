//! What can be said of a recording: how it went, where its time went and why, and what each thread
//! does.

pub mod diff;
pub mod dump;
mod findings;
mod processes;
mod summary;
mod waits;

pub use findings::{Finding, Kind as FindingKind, findings};
pub use processes::processes;
pub use summary::Summary;
pub use waits::Wait;
