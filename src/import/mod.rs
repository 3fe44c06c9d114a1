//! Reads other tools' files.

mod folded;

pub use folded::{Folded, read_folded};
