//! What changed in seconds, for scripts. docs/diff.md lists the keys.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::time_diff::headlines;
use crate::analysis::diff::{Change, Comparison, to_nanosecond};

/// In each direction.
const MOST_CHANGES: usize = 500;

pub fn write(comparison: &Comparison, out: &mut dyn Write) -> io::Result<()> {
    let (verdict, changes) = (comparison.verdict(), comparison.changes());
    let [before, after] = [0, 1].map(|side| {
        let runs = &verdict.sides.0[side];
        json!({
            "command": comparison.sides[side].command,
            "seconds": to_nanosecond(runs.mean()),
            "spread": runs.spread().map(to_nanosecond),
            "runs": Vec::from_iter(runs.seconds.iter().copied().map(to_nanosecond)),
        })
    });
    let is_kept =
        |&(place, _): &(usize, _)| place < MOST_CHANGES || changes.len() - place <= MOST_CHANGES;
    let kept = changes.iter().enumerate().filter(is_kept);
    let document = json!({
        "failed": verdict.has_failed(),
        "summary": headlines(comparison, &verdict, &changes).join(" "),
        "before": before,
        "after": after,
        "growth": verdict.sides.growth(),
        "limit": verdict.limit.map(to_nanosecond),
        "noise": to_nanosecond(verdict.sides.noise().margin),
        "test": verdict.sides.noise().test,
        "timed": comparison.is_timed(),
        "changes": Vec::from_iter(kept.map(|(_, it)| change(it))),
    });
    writeln!(out, "{document:#}")
}

fn change(change: &Change) -> Value {
    json!({
        "function": change.function,
        "before": to_nanosecond(change.sides.0[0].mean()),
        "after": to_nanosecond(change.sides.0[1].mean()),
        "wait": change.wait,
        "beyond_noise": change.sides.is_beyond_noise(),
        "consequence": change.is_consequence,
    })
}
