//! Reads other tools' files.

mod decode;
mod folded;
mod perf_recording;
mod perf_script;
mod pprof;
mod recognise;
mod sums;
#[cfg(test)]
mod tests;

use std::io::Read;

use anyhow::{Context, Result};

pub use self::decode::ensure_size;
use self::recognise::Format;
pub use self::sums::{Imported, ImportedFrame};
use crate::model::recording::Recording;
use crate::model::text::printable;

/// Something to make a profile of.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one per file")]
pub enum Input {
    Recording(Recording),
    /// Sums by stack, with no times of day.
    Imported(Imported),
}

/// Reads whichever format the content has. `name` stands for the source in messages and titles.
pub fn read(name: &str, source: impl Read) -> Result<Input> {
    let name = printable(name).into_owned();
    let cannot_read = || format!("can't read {name}");
    let (start, content) = decode::open(source).with_context(cannot_read)?;
    match recognise::format(&start).with_context(cannot_read)? {
        Format::Folded => folded::read(&name, content).map(Input::Imported),
        Format::PerfScript => perf_script::read(&name, content),
        Format::Pprof => (pprof::read(&name, content).map(Input::Imported))
            .with_context(|| format!("can't read {name} as pprof")),
    }
}
