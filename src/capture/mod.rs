//! The capture file. Its format is in docs/capture.md, and its schema in `model::record`.

mod assemble;
mod chunk;
#[cfg(test)]
mod fuzz;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

pub use chunk::{Position, has_magic};
pub use reader::Reader;
pub use writer::Writer;

pub const ENDING: &str = ".sampler";

/// Whether a file's name says that it is a capture.
pub fn has_ending(path: &std::path::Path) -> bool {
    let name = path.as_os_str().as_encoded_bytes().to_ascii_lowercase();
    name.ends_with(ENDING.as_bytes())
}
