//! The job → process → thread tree: who is in it, and why someone is refused.

mod job;
mod process;
pub mod refusal;
mod runtime;
mod selection;
mod sleepers;
mod snapshots;
mod thread_names;
mod titles;

pub(super) use job::Job;
pub use selection::Selection;
pub(super) use snapshots::SampleRequest;
