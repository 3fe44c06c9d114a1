//! Tables of the largest changes in share between two profiles.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::titles::{NAME_WIDTH, extent, title};
use crate::analysis::diff::Comparison;
use crate::model::words::{percent, shortened};
use crate::profile::{FunctionTime, Tree, functions};

const TABLE_ROWS: usize = 15;
/// A smaller change, in points, would be printed as zero.
const SMALLEST_CHANGE: f64 = 0.05;
const FRAMES_SHOWN: usize = 5;

/// Percentages of the total, before and after.
type Shares = [f64; 2];

pub fn write(comparison: &Comparison, out: &mut dyn Write) -> io::Result<()> {
    if comparison.is_by_time() {
        return super::time_diff::write(comparison, out);
    }
    let [before, after] = &comparison.sides;
    for (side, profile) in [("Before:", before), ("After:", after)] {
        writeln!(out, "{side:7} {}. {}", title(profile, 60), extent(profile))?;
    }
    let sides = [before, after].map(|profile| (functions(profile), profile.total()));
    let shares_by = |time: fn(&FunctionTime) -> u64| {
        let mut shares: BTreeMap<&str, Shares> = BTreeMap::new();
        for (side, (functions, total)) in sides.iter().enumerate() {
            for function in functions {
                shares.entry(&function.name).or_default()[side] = percent(time(function), *total);
            }
        }
        shares.into_iter().collect()
    };
    let name = |name| shortened(name, NAME_WIDTH).into_owned();
    write_table("self time", shares_by(|it| it.self_periods), name, out)?;
    write_table("total time", shares_by(|it| it.total_periods), name, out)?;

    let mut tree = Tree::plain();
    let sides = [before, after].map(|profile| (tree.add(profile), profile.total()));
    let shares = |node| {
        sides
            .each_ref()
            .map(|(times, total)| percent(times.at(node).own, *total))
    };
    // Stacks that would look the same in the table are one row.
    let mut stacks: BTreeMap<Vec<&str>, Shares> = BTreeMap::new();
    for (node, [old, new]) in tree.nodes().map(|node| (node, shares(node))) {
        if old + new > 0.0 {
            let sums = stacks.entry(innermost(&tree, node)).or_default();
            *sums = [sums[0] + old, sums[1] + new];
        }
    }
    let name =
        |frames: Vec<&str>| Vec::from_iter(frames.iter().map(|it| shortened(it, 40))).join(" < ");
    let subject = format!("stacks, by their innermost {FRAMES_SHOWN} frames");
    write_table(&subject, stacks.into_iter().collect(), name, out)
}

fn write_table<K>(
    subject: &str,
    mut rows: Vec<(K, Shares)>,
    name: impl Fn(K) -> String,
    out: &mut dyn Write,
) -> io::Result<()> {
    let size = |[old, new]: Shares| (new - old).abs();
    rows.retain(|&(_, shares)| size(shares) >= SMALLEST_CHANGE);
    rows.sort_by(|a, b| size(b.1).total_cmp(&size(a.1)));
    writeln!(out, "\nLargest changes in {subject}")?;
    match rows.is_empty() {
        true => writeln!(out, "   none")?,
        false => writeln!(out, " change  before   after")?,
    }
    for (key, [old, new]) in rows.into_iter().take(TABLE_ROWS) {
        let note = match (old, new) {
            (0.0, _) => " (new)",
            (_, 0.0) => " (vanished)",
            _ => "",
        };
        writeln!(
            out,
            "{:+7.1} {old:6.1}% {new:6.1}%  {}{note}",
            new - old,
            name(key)
        )?;
    }
    Ok(())
}

fn innermost<'t>(tree: &'t Tree, node: u32) -> Vec<&'t str> {
    let path = std::iter::successors(Some(node), |&node| Some(tree.parent(node)));
    let frames = path.take_while(|&node| node != Tree::ROOT);
    frames.take(FRAMES_SHOWN).map(|it| tree.name(it)).collect()
}
