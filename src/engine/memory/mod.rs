//! Copies what an unwinder will need: a process's mappings, and a thread's stack.

mod mappings;
mod stack_copy;
#[cfg(test)]
mod stack_copy_tests;

pub use mappings::{Mappings, MapsReader};
pub use stack_copy::{RuntimeReader, StackHints, StackReader, is_blind};
