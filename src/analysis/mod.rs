//! What can be said of a recording: how it went, where its time went and why, and what each thread
//! does.

pub mod dump;
mod findings;
mod processes;
mod summary;

pub use findings::findings;
pub use processes::processes;
pub use summary::Summary;
