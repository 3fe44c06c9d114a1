//! The capture file. Its format is in docs/capture-format.md, and its schema in `model::record`.

mod assemble;
mod chunk;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

pub use chunk::has_magic;
pub use reader::Reader;
pub use writer::Writer;

pub const ENDING: &str = ".sampler";
