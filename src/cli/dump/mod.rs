//! `sampler dump`: every thread's stack and wait, once.

mod text;

use anyhow::Result;

use super::{args, terminal};
use crate::analysis::dump::Dump;
use crate::engine::Settings;
use crate::engine::targets::Selection;
use crate::runtime::Frames;
use crate::session::{self, MOST_RATE, Named};

/// The one tick comes within a period, so the period is short.
const RATE: u32 = MOST_RATE / 10;

pub fn dump(arguments: args::Dump) -> Result<()> {
    let mut symbolizer = arguments.debug.symbolizer()?;
    session::prepare()?;
    let targets = arguments.target.select(true)?;
    let usual = if arguments.json {
        Frames::All
    } else {
        Frames::Mixed
    };
    let frames = arguments.frames.chosen().unwrap_or(usual);
    let mut look = |targets: Selection| -> Result<Dump> {
        let settings = Settings {
            once: true,
            with_children: !arguments.no_children,
            ..Settings::at_rate(RATE)
        };
        let segment = session::record(settings, arguments.max_depth, targets)?;
        let named = Named::segment(&segment, &mut symbolizer, &mut |_| ())?;
        Ok(Dump::new(
            &named.reader.into_recording(),
            frames,
            named.warnings,
        ))
    };
    let mut dump = look(targets.clone())?;
    // Threads are read one after another, so a cycle that is seen once may never have existed.
    if !dump.deadlocks.is_empty() {
        let again = look(targets)
            .map(|again| again.deadlocks)
            .unwrap_or_default();
        dump.deadlocks.retain(|cycle| again.contains(cycle));
    }
    if arguments.json {
        return terminal::to_stdout(|out| {
            writeln!(out, "{}", serde_json::to_string_pretty(&dump)?)
        });
    }
    terminal::to_stdout(|out| text::write(&dump, &mut std::io::BufWriter::new(out)))?;
    dump.warnings
        .iter()
        .for_each(|warning| terminal::warn(warning));
    Ok(())
}
