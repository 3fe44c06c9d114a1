//! The job → process → thread tree: who is in it, and why someone is refused.

mod job;
mod name_checks;
mod process;
pub mod refusal;
mod runtime;
mod selection;
mod sleepers;
mod snapshots;
mod titles;

pub(super) use job::Job;
pub use selection::Selection;
pub(super) use snapshots::SampleRequest;
