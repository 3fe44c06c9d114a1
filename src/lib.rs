//! A wall-clock profiler for Linux that needs no root, no perf and no rebuild.
//!
//! Most people want the `sampler` command. This library lets a program, such as a watchdog or a
//! test harness, profile another process:
//!
//! ```no_run
#![doc = include_str!("../examples/profile_pid.rs")]
//! ```

mod analysis;
mod api;
mod arch;
mod binary;
mod capture;
mod cli;
mod engine;
mod export;
mod http;
mod import;
mod model;
mod profile;
mod push;
mod record;
mod runtime;
mod session;
mod symbolize;
mod sys;
#[cfg(test)]
mod testing;
mod unwind;
mod waits;

pub use api::{Capture, Error, Sampler};
/// The entry point of the binary. It is not part of the library's interface.
#[doc(hidden)]
pub use cli::main as command_line;
