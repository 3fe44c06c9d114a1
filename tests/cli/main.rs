//! Runs the `sampler` binary on real processes.

mod lab;
mod recording;
