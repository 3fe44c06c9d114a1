//! Folded stacks: `outer;inner COUNT`, one stack a line.

use std::io::{self, Write};

use super::Format;
use crate::analysis::diff::Comparison;
use crate::profile::{Profile, Tree};

pub const FORMAT: Format = Format {
    write_diff: Some(write_diff),
    ..Format::new("folded", &[".folded"], write)
};

fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut tree = Tree::plain();
    let times = tree.add(profile);
    for_each_stack(&tree, |stack, node| match times.at(node).own {
        0 => Ok(()),
        count => writeln!(out, "{stack} {count}"),
    })
}

/// Two counts a line, as flamegraph.pl takes them. The first is scaled to the second's total,
/// or by time, to the second's rate and number of runs.
fn write_diff(comparison: &Comparison, out: &mut dyn Write) -> io::Result<()> {
    let (mut tree, [before, after]) = (Tree::plain(), &comparison.sides);
    let (old, new) = (tree.add(before), tree.add(after));
    let scale = match (before.total(), after.total()) {
        _ if comparison.is_by_time() => comparison.scales()[0] / comparison.scales()[1],
        (0, _) | (_, 0) => 1.0,
        (before, after) => after as f64 / before as f64,
    };
    for_each_stack(&tree, |stack, node| {
        match (old.at(node).own, new.at(node).own) {
            (0, 0) => Ok(()),
            (old, new) => writeln!(out, "{stack} {:.0} {new}", old as f64 * scale),
        }
    })
}

fn for_each_stack(
    tree: &Tree,
    mut visit: impl FnMut(&str, u32) -> io::Result<()>,
) -> io::Result<()> {
    let mut stack = String::new();
    // The length of the text before the frame at each depth.
    let mut starts = vec![0];
    for (node, depth) in tree.walk(|_| true, |one, other| tree.by_name(one, other)) {
        starts.truncate(depth + 1);
        stack.truncate(starts[depth]);
        if depth > 0 {
            stack.push(';');
        }
        // The format has no way to escape its separator.
        stack.push_str(&tree.name(node).replace(';', ":"));
        starts.push(stack.len());
        visit(&stack, node)?;
    }
    Ok(())
}
