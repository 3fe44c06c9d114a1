//! The wait graph: at any tick, who each blocked thread is waiting for. Blame, deadlocks, the
//! critical path, findings, `dump` and `top` all read it.

mod background;
mod children;
mod critical_path;
mod deadlocks;
mod family;
mod files;
mod futexes;
mod graph;
mod moment;
mod queued;
mod words;

pub use critical_path::Step;
pub use deadlocks::DeadlockLink;
pub use family::{Family, or_unnamed};
pub use futexes::FutexUse;
pub use graph::{Link, Peer, Via, WaitGraph};
pub use moment::Moment;
pub use words::{Naming, Party};
