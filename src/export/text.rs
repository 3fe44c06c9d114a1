//! A report for a terminal or a log: functions, waits and the call tree.

use std::cmp::Reverse;
use std::io::{self, Write};

use rustc_hash::FxHashSet;

use super::Format;
use super::text_waits::{write_processes, write_waits};
use super::titles::{NAME_WIDTH, TABLE_ROWS, amount, extent, title};
use crate::analysis::findings;
use crate::model::words::{counted, percent, shortened};
use crate::profile::{Audience, FunctionTime, Profile, Tree, functions};
use crate::runtime::is_entry_point;

pub const FORMAT: Format = Format {
    write_diff: Some(super::text_diff::write),
    audience: Audience::People,
    ..Format::new("text", &[".txt"], write)
};

const TREE_ROWS: usize = 200;
const DEEPEST_INDENT: usize = 40;
/// Calls with a smaller percentage are left out of the tree.
const SMALLEST_CALL: f64 = 0.5;

fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{}\n{}", title(profile, NAME_WIDTH), extent(profile))?;
    if profile.total() == 0 {
        return Ok(());
    }
    let running = (profile.rows.iter()).filter(|row| profile.activity(row.activity).is_running());
    let running = percent(running.map(|row| row.periods).sum(), profile.total());
    writeln!(
        out,
        "{running:.1}% running, {:.1}% waiting",
        100.0 - running
    )?;
    if profile.rows.iter().any(|row| profile.is_idle(row)) {
        let threads = counted(profile.idle_thread_count as u64, "thread");
        let share = percent(profile.idle_total(), profile.total());
        writeln!(
            out,
            "{share:.1}% is from {threads} that never ran; --hide-idle leaves that out"
        )?;
    }
    let findings = findings(profile);
    write!(out, "{}", if findings.is_empty() { "" } else { "\n" })?;
    (findings.iter()).try_for_each(|finding| writeln!(out, "{}", finding.text))?;
    let mut functions = functions(profile);
    let with_self_time = functions.partition_point(|function| function.self_periods > 0);
    write_functions(profile, "self", &functions[..with_self_time], out)?;
    functions.sort_by_key(|function| Reverse(function.total_periods));
    let entry_points = entry_points(profile);
    functions
        .retain(|it| it.self_periods * 2 > it.total_periods || !entry_points.contains(&*it.name));
    write_functions(profile, "total", &functions, out)?;
    write_waits(profile, false, out)?;
    write_waits(profile, true, out)?;
    write_processes(profile, out)?;
    write_tree(profile, out)
}

/// The names of the functions that start threads and programs.
fn entry_points<'p>(profile: &'p Profile) -> FxHashSet<&'p str> {
    let (stacks, frames) = (&profile.stacks, profile.stacks.frames.iter());
    let found = frames.filter(|it| is_entry_point(stacks.text(it.function), profile.module(it)));
    found.map(|frame| stacks.text(frame.label)).collect()
}

fn write_functions(
    profile: &Profile,
    order: &str,
    functions: &[FunctionTime],
    out: &mut dyn Write,
) -> io::Result<()> {
    writeln!(out, "\nTop functions by {order} time")?;
    writeln!(out, "{:>15}  {:>15}  function", "self", "total")?;
    for function in functions.iter().take(TABLE_ROWS) {
        let own = amount(profile, function.self_periods);
        let total = amount(profile, function.total_periods);
        writeln!(
            out,
            "{own}  {total}  {}",
            shortened(&function.name, NAME_WIDTH)
        )?;
    }
    Ok(())
}

fn write_tree(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut tree = Tree::marking_idle();
    let times = tree.add(profile);
    let share = |node| percent(times.at(node).total, profile.total());
    let widest_first = |a, b| (times.at(b).total.cmp(&times.at(a).total)).then(tree.by_name(a, b));
    let mut smallest = SMALLEST_CALL;
    let count_above = |smallest| tree.nodes().filter(|&node| share(node) >= smallest).count();
    while smallest < 4.0 && count_above(smallest) > TREE_ROWS {
        smallest *= 2.0;
    }
    let direction = if profile.view.reverse {
        "Caller"
    } else {
        "Call"
    };
    writeln!(out, "\n{direction} tree, down to {smallest}%")?;
    writeln!(out, "{:>15}  {:>6}  {:>7}", "total", "self", "running")?;
    let mut indents = vec![0];
    let mut rows = tree.walk(|node| share(node) >= smallest, widest_first);
    for (node, depth) in rows.by_ref().take(5 * TREE_ROWS) {
        let time = times.at(node);
        // A callee that has all of its caller's time is not indented, so deep stacks stay narrow.
        let is_sole = depth > 0 && time.total == times.at(tree.parent(node)).total;
        indents.truncate(depth + 1);
        indents.push(indents[depth] + usize::from(depth > 0 && !is_sole));
        let indent = 2 * indents[depth + 1].min(DEEPEST_INDENT);
        writeln!(
            out,
            "{}  {:5.1}%  {:6.0}%  {:indent$}{}{}",
            amount(profile, time.total),
            percent(time.own, profile.total()),
            percent(time.running, time.total),
            "",
            if is_sole { "  " } else { "- " },
            shortened(tree.name(node), NAME_WIDTH),
        )?;
    }
    match rows.count() {
        0 => Ok(()),
        rest => writeln!(out, "and {rest} more; narrow the tree with --focus"),
    }
}
