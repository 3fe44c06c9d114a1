//! A report for a terminal or a log: functions, waits and the call tree.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use super::Format;
use super::titles::{NAME_WIDTH, extent, title};
use crate::model::words::{counted, duration, percent, shortened};
use crate::profile::{FrameKind, FunctionTime, Profile, Row, Tree, functions};

pub const FORMAT: Format = Format {
    write_diff: Some(super::text_diff::write),
    ..Format::new("text", &[".txt"], write)
};

const TABLE_ROWS: usize = 15;
const TREE_ROWS: usize = 200;
const DEEPEST_INDENT: usize = 40;
/// Calls with a smaller percentage are left out of the tree.
const SMALLEST_CALL: f64 = 0.5;

fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{}\n{}", title(profile, NAME_WIDTH), extent(profile))?;
    if profile.total() == 0 {
        return Ok(());
    }
    let running = profile.rows.iter().filter(|row| is_running(profile, row));
    let running = percent(running.map(|row| row.periods).sum(), profile.total());
    writeln!(
        out,
        "{running:.1}% running, {:.1}% waiting",
        100.0 - running
    )?;
    if profile.idle_thread_count > 0 {
        let threads = counted(profile.idle_thread_count as u64, "thread");
        let share = percent(profile.idle_total(), profile.total());
        writeln!(
            out,
            "{share:.1}% is from {threads} that never ran; --hide-idle leaves that out"
        )?;
    }
    let mut functions = functions(profile);
    let with_self_time = functions.partition_point(|function| function.self_periods > 0);
    write_functions(profile, "self", &functions[..with_self_time], out)?;
    functions.sort_by_key(|function| Reverse(function.total_periods));
    write_functions(profile, "total", &functions, out)?;
    write_waits(profile, false, out)?;
    write_waits(profile, true, out)?;
    write_tree(profile, out)
}

fn is_running(profile: &Profile, row: &Row) -> bool {
    profile.activity(row.activity).is_running()
}

/// Two columns: the share, and the time or, where the period is unknown, the count.
fn amount(profile: &Profile, periods: u64) -> String {
    let amount = match profile.timed {
        true => duration(profile.nanoseconds(periods)),
        false => periods.to_string(),
    };
    format!("{:5.1}% {amount:>8}", percent(periods, profile.total()))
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

/// The waits of idle threads are ranked apart, or they would push out the ones that matter.
fn write_waits(profile: &Profile, idle: bool, out: &mut dyn Write) -> io::Result<()> {
    let mut waits: BTreeMap<_, u64> = BTreeMap::new();
    for row in &profile.rows {
        let group = profile.group(row);
        if group.idle == idle && !is_running(profile, row) {
            let what = profile.activity(row.activity).description.as_str();
            let key = (what, group.thread.as_str(), callers(profile, row));
            *waits.entry(key).or_default() += row.periods;
        }
    }
    let mut waits: Vec<_> = waits.into_iter().collect();
    waits.sort_by_key(|&(_, periods)| Reverse(periods));
    if !waits.is_empty() {
        writeln!(out, "\n{}", if idle { "Idle threads" } else { "Top waits" })?;
    }
    for ((what, thread, callers), periods) in waits.into_iter().take(TABLE_ROWS) {
        let what = shortened(what, NAME_WIDTH);
        match thread {
            "" => writeln!(out, "{}  {what}", amount(profile, periods))?,
            _ => writeln!(out, "{}  {thread}: {what}", amount(profile, periods))?,
        }
        if !callers.is_empty() {
            let callers: Vec<_> = callers.iter().map(|name| shortened(name, 40)).collect();
            writeln!(out, "{:19}in {}", "", callers.join(" < "))?;
        }
    }
    Ok(())
}

/// Where a wait was asked for: the innermost functions outside the C library.
fn callers<'p>(profile: &'p Profile, row: &Row) -> Vec<&'p str> {
    let stacks = &profile.stacks;
    let mut frames: Vec<_> = stacks.frames_of(row.stack).collect();
    // Under --blame, the frames inside the outermost lock are its holder's.
    let outermost_wait = frames
        .iter()
        .rposition(|frame| frame.kind == FrameKind::Wait);
    frames.drain(..outermost_wait.unwrap_or(0));
    frames.retain(|frame| frame.kind == FrameKind::User);
    let in_libc = |module: u32| {
        let name = &profile.modules[module as usize].name;
        let prefixes = ["libc.so", "libc-", "libpthread", "ld-musl"];
        prefixes.iter().any(|prefix| name.starts_with(prefix))
    };
    let first = frames.iter().position(|it| !it.module.is_some_and(in_libc));
    let outside = frames[first.unwrap_or(0)..].iter().take(3);
    outside.map(|frame| stacks.text(frame.label)).collect()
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
