//! The kernel's interfaces. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

#[cfg(target_arch = "aarch64")]
pub mod authentication;
pub mod budget;
pub mod cgroup;
pub mod clock;
pub mod descriptor;
pub mod files;
pub mod futex;
pub mod inbox;
pub mod maps;
pub mod memory;
pub mod perf;
mod pidfd;
pub mod pipe_fill;
pub mod proc;
pub mod ptrace;
pub mod signals;
pub mod sock_diag;
pub mod socket;
pub mod spawn;
pub mod wait;
