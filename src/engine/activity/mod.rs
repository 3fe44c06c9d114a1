//! When to look, and which threads have run since the last look.

mod account;
mod counters;
mod cpu_limit;
mod pauses;
mod polling;
mod run_detector;
#[cfg(test)]
mod run_detector_tests;
mod schedule;
mod share_correction;
mod short_runs;
mod steady_run;
mod turns;

pub use account::Account;
pub use counters::Counters;
pub use cpu_limit::CpuLimits;
pub use pauses::Pauses;
pub use polling::{Polling, Rest};
pub use run_detector::{Changes, RunClocks, RunDetector};
pub use schedule::Schedule;
pub use steady_run::SteadyRun;
