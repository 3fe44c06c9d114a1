//! When to look, and which threads have run since the last look.

mod counters;
mod cpu_limit;
mod pauses;
mod run_detector;
#[cfg(test)]
mod run_detector_tests;
mod schedule;
mod share_correction;

pub use counters::Counters;
pub use cpu_limit::CpuLimits;
pub use pauses::Pauses;
pub use run_detector::{Account, RunClocks, RunDetector, SearchBudgets};
pub use schedule::Schedule;
