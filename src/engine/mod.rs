//! Watches a job and turns what it sees into observations.
//!
//! `activity`, `blocked`, `memory` and `peers` each keep their own part of a thread's state, and
//! know nothing of the tree in `targets` that holds those parts. A backend gets the stacks of running
//! threads, and `driver` runs it all.

mod activity;
mod attach;
mod backend;
mod blocked;
mod calls;
mod channel;
mod driver;
mod examine;
#[cfg(test)]
mod examine_tests;
mod memory;
mod peer_search;
mod peers;
pub mod perf;
mod ptrace;
mod settings;
pub mod targets;
mod tick;

pub use backend::Abilities;
pub use channel::{Channel, Order};
pub use driver::{Subject, run};
pub use settings::{BackendChoice, Settings};
