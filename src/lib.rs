//! A wall-clock profiler for Linux.

mod binary;
mod export;
mod http;
mod model;
mod profile;
mod push;
mod symbolize;
#[cfg(test)]
mod testing;
