//! Runs the `sampler` binary on real processes.

mod capture;
mod continuous;
mod debuginfod;
mod explain;
mod goroutines;
mod harm;
mod install;
mod java;
mod javascript;
mod lab;
mod layers;
mod library;
mod losses;
mod names;
mod outputs;
mod perf;
mod php;
mod push;
mod python;
mod recording;
mod refusals;
mod report;
mod ruby;
mod stacks;
mod terminal;
mod waits;
