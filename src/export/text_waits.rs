//! The text report's tables of waits and of processes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use super::titles::{NAME_WIDTH, TABLE_ROWS, amount};
use crate::analysis::{Wait, processes};
use crate::model::words::{duration, shortened, size};
use crate::profile::Profile;

/// The waits of threads with nothing to do are ranked apart, or they would push out the others.
pub fn write_waits(profile: &Profile, background: bool, out: &mut dyn Write) -> io::Result<()> {
    let mut waits: BTreeMap<_, u64> = BTreeMap::new();
    for row in &profile.rows {
        if profile.activity(row.activity).is_background == background
            && let Some(wait) = Wait::of(profile, row)
        {
            *waits.entry(wait).or_default() += row.periods;
        }
    }
    let mut waits: Vec<_> = waits.into_iter().collect();
    waits.sort_by_key(|&(_, periods)| Reverse(periods));
    if !waits.is_empty() {
        let heading = if background {
            "Idle threads and timers"
        } else {
            "Top waits"
        };
        writeln!(out, "\n{heading}")?;
    }
    for (Wait { what, who, callers }, periods) in waits.into_iter().take(TABLE_ROWS) {
        let what = shortened(what, NAME_WIDTH);
        match who {
            "" => writeln!(out, "{}  {what}", amount(profile, periods))?,
            _ => writeln!(out, "{}  {who}: {what}", amount(profile, periods))?,
        }
        if !callers.is_empty() {
            let callers: Vec<_> = callers.iter().map(|name| shortened(name, 40)).collect();
            writeln!(out, "{:19}in {}", "", callers.join(" < "))?;
        }
    }
    Ok(())
}

pub fn write_processes(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let processes = processes(profile);
    if processes.is_empty() {
        return Ok(());
    }
    writeln!(out, "\nProcesses by CPU time")?;
    writeln!(
        out,
        "    wall   on CPU   queued  waiting   memory      pid  command"
    )?;
    for it in processes.iter().take(TABLE_ROWS) {
        for time in [it.wall_ns, it.on_cpu_ns, it.queued_ns, it.waiting_ns] {
            write!(out, "{:>8} ", duration(time))?;
        }
        let memory = it.peak_bytes.map_or("-".to_owned(), size);
        writeln!(out, "{memory:>8} {:>8}  {}", it.pid, it.command)?;
    }
    match processes.len().saturating_sub(TABLE_ROWS) {
        0 => Ok(()),
        rest => writeln!(out, "and {rest} more"),
    }
}
