//! Runs the `sampler` binary on real processes.

mod explain;
mod harm;
mod lab;
mod perf;
mod recording;
mod refusals;
mod stacks;
mod terminal;
