//! ELF files, each opened once and shared by every process that maps it.

pub mod bytes;
mod call_frames;
mod code;
mod compression;
mod elf;
mod go;
mod root;
mod source;
mod symbols;
#[cfg(test)]
mod tests;

pub use call_frames::{CallFrames, Description};
pub use code::function_length;
pub use elf::Binary;
pub use go::{GoFrame, GoTable};
pub use root::Root;
pub use source::Source;
pub use symbols::{RawSymbols, relocations};
