//! The flame graph, coloured by state, and the differential one, coloured by change.

use std::io::{self, Write};

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use super::Format;
use super::flame::{Flame, Shade};
use super::titles::{extent, title};
use crate::analysis::diff::Comparison;
use crate::model::words::{counted, percent, seconds, shortened, signed_seconds};
use crate::profile::{Audience, FrameKind, Profile, Row, Time, Tree};

pub const FORMAT: Format = Format {
    write_diff: Some(write_diff),
    audience: Audience::People,
    ..Format::new("svg", &[".svg"], write)
};

const WAITS_IN_TOOLTIP: usize = 3;

const STATES: [Shade; 4] = [
    Shade([250, 160, 80], "running"),
    Shade([215, 180, 225], "some of each"),
    Shade([135, 190, 245], "waiting"),
    Shade([215, 218, 222], "idle: the thread never ran"),
];

const CHANGES: [Shade; 9] = [
    Shade([200, 130, 235], "new"),
    Shade([250, 110, 100], "grew"),
    Shade([252, 165, 155], ""),
    Shade([253, 212, 205], ""),
    Shade([236, 236, 236], "about the same"),
    Shade([208, 226, 252], ""),
    Shade([160, 195, 250], ""),
    Shade([105, 160, 245], "shrank"),
    Shade([110, 210, 170], "vanished"),
];

fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut tree = Tree::marking_idle();
    let mut ends = Vec::new();
    let times = tree.add_rows(profile, profile.view.reverse, |node, row| {
        ends.push((node, row))
    });
    let notes = wait_notes(profile, &tree, ends);
    let note = |node| notes.get(&node).cloned();
    let mut subtitle = extent(profile);
    if times.at(Tree::ROOT).idle > 0 {
        let threads = counted(profile.idle_thread_count as u64, "idle thread");
        let share = percent(profile.idle_total(), profile.total());
        subtitle += &format!(", {share:.0}% of them from {threads}");
    }
    let flame = Flame {
        tree: &tree,
        title: title(profile, 80),
        subtitle,
        shades: &STATES,
        width: &|node| times.at(node).total,
        shade: &|node| state_shade(times.at(node)),
        figures: None,
        note: &note,
    };
    flame.write(out)
}

/// For the box of each wait's marker, what is waited on. Takes each row with its last node.
fn wait_notes(profile: &Profile, tree: &Tree, ends: Vec<(u32, &Row)>) -> FxHashMap<u32, String> {
    let mut waits = FxHashMap::<u32, IndexMap<&str, u64>>::default();
    for (end, row) in ends {
        let (doing, callers) = (profile.activity(row.activity), || {
            profile.stacks.frames_of(row.stack).skip(1)
        });
        // In a blamed stack the marker is another thread's, and the links have said it all.
        let says_more = !doing.is_running() && doing.description.contains(' ');
        if says_more && !callers().any(|frame| frame.kind == FrameKind::Wait) {
            let marker = match profile.view.reverse {
                true => callers().fold(end, |node, _| tree.parent(node)),
                false => end,
            };
            *waits
                .entry(marker)
                .or_default()
                .entry(&doing.description)
                .or_default() += row.periods;
        }
    }
    let note = |(node, mut waits): (u32, IndexMap<&str, u64>)| {
        waits.sort_by(|_, one, _, other| other.cmp(one));
        let named = waits
            .keys()
            .take(WAITS_IN_TOOLTIP)
            .map(|it| shortened(it, 100));
        let more = if waits.len() > WAITS_IN_TOOLTIP {
            "; ..."
        } else {
            ""
        };
        (node, Vec::from_iter(named).join("; ") + more)
    };
    waits.into_iter().map(note).collect()
}

fn state_shade(time: Time) -> u8 {
    match percent(time.running, time.total) {
        _ if time.idle == time.total => 3,
        90.0.. => 0,
        10.0.. => 1,
        _ => 2,
    }
}

/// A box is as wide as its two amounts together, so that what vanished keeps its place.
fn write_diff(comparison: &Comparison, out: &mut dyn Write) -> io::Result<()> {
    let (mut tree, [before, after]) = (Tree::plain(), &comparison.sides);
    let (old, new) = (tree.add(before), tree.add(after));
    let (scales, subtitle) = match comparison.is_by_time() {
        true => (
            comparison.scales(),
            "Colour is the change in a frame's time; width is its mean time",
        ),
        false => (
            [before, after].map(|it| percent(1, it.total())),
            "Colour is the change in a frame's share; width is its mean share",
        ),
    };
    let scaled = |old: u64, new: u64| (old as f64 * scales[0], new as f64 * scales[1]);
    let shares = |node| scaled(old.at(node).total, new.at(node).total);
    let whole = shares(Tree::ROOT).0 + shares(Tree::ROOT).1;
    // Rounding each stack, not each box, keeps a box exactly as wide as its parts.
    let mut widths = vec![0; tree.nodes().end as usize];
    for node in tree.nodes().rev() {
        let own = scaled(old.at(node).own, new.at(node).own);
        widths[node as usize] += ((own.0 + own.1) / whole * 2e10) as u64;
        widths[tree.parent(node) as usize] += widths[node as usize];
    }
    let figures = |node| match (shares(node), comparison.is_by_time()) {
        ((old, new), true) => format!(
            "{} to {}, {}",
            seconds(old),
            seconds(new),
            signed_seconds(new - old)
        ),
        ((old, new), false) => format!("{old:.2}% to {new:.2}%, {:+.2}", new - old),
    };
    let flame = Flame {
        tree: &tree,
        title: format!("{} \u{2192} {}", title(before, 36), title(after, 36)),
        subtitle: subtitle.to_owned(),
        shades: &CHANGES,
        width: &|node| widths[node as usize],
        shade: &|node| change_shade(shares(node)),
        figures: Some(&figures),
        note: &|_| None,
    };
    flame.write(out)
}

fn change_shade((old, new): (f64, f64)) -> u8 {
    let steps = [1.05, 1.25, 2.0].into_iter();
    let size = steps
        .filter(|step| old.max(new) >= old.min(new) * step)
        .count() as u8;
    match (old, new) {
        (0.0, _) => 0,
        (_, 0.0) => 8,
        _ if new > old => 4 - size,
        _ => 4 + size,
    }
}
