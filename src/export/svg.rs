//! The flame graph, coloured by state, and the differential one, coloured by change.

use std::io::{self, Write};

use super::Format;
use super::flame::{Flame, Shade};
use super::titles::{extent, title};
use crate::model::words::{counted, percent};
use crate::profile::{Profile, Time, Tree};

pub const FORMAT: Format = Format {
    write_diff: Some(write_diff),
    ..Format::new("svg", &[".svg"], write)
};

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
    let times = tree.add(profile);
    let mut subtitle = extent(profile);
    if profile.idle_thread_count > 0 {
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
    };
    flame.write(out)
}

fn state_shade(time: Time) -> u8 {
    match percent(time.running, time.total) {
        _ if time.idle == time.total => 3,
        90.0.. => 0,
        10.0.. => 1,
        _ => 2,
    }
}

/// A box is as wide as its two shares together, so that what vanished keeps its place.
fn write_diff(before: &Profile, after: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut tree = Tree::plain();
    let (old, new) = (tree.add(before), tree.add(after));
    let shares = |node| {
        (
            percent(old.at(node).total, before.total()),
            percent(new.at(node).total, after.total()),
        )
    };
    // Rounding each stack, not each box, keeps a box exactly as wide as its parts.
    let mut widths = vec![0; tree.nodes().end as usize];
    for node in tree.nodes().rev() {
        let share =
            percent(old.at(node).own, before.total()) + percent(new.at(node).own, after.total());
        widths[node as usize] += (share * 1e8) as u64;
        widths[tree.parent(node) as usize] += widths[node as usize];
    }
    let figures = |node| {
        let (old, new) = shares(node);
        format!("{old:.2}% to {new:.2}%, {:+.2}", new - old)
    };
    let flame = Flame {
        tree: &tree,
        title: format!("{} \u{2192} {}", title(before, 36), title(after, 36)),
        subtitle: "Colour is the change in a frame's share; width is its mean share".to_owned(),
        shades: &CHANGES,
        width: &|node| widths[node as usize],
        shade: &|node| change_shade(shares(node)),
        figures: Some(&figures),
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
