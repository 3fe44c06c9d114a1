//! The key by which waits are summed.

use crate::profile::{FrameKind, Profile, Row};
use crate::runtime::is_own;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Wait<'p> {
    pub what: &'p str,
    /// The group; empty if there is none.
    pub who: &'p str,
    /// Innermost first.
    pub callers: Vec<&'p str>,
}

impl<'p> Wait<'p> {
    /// `None` if the row is running.
    pub fn of(profile: &'p Profile, row: &Row) -> Option<Self> {
        let doing = profile.activity(row.activity);
        (!doing.is_running()).then(|| Self {
            what: &doing.description,
            who: profile.group(row).frames.last().map_or("", String::as_str),
            callers: callers(profile, row),
        })
    }
}

/// Where a wait was asked for: the innermost functions of the program's own.
fn callers<'p>(profile: &'p Profile, row: &Row) -> Vec<&'p str> {
    let stacks = &profile.stacks;
    let mut frames: Vec<_> = stacks.frames_of(row.stack).collect();
    // Under --blame, the frames inside the outermost link are another thread's.
    let outermost_wait = frames.iter().rposition(|it| it.kind == FrameKind::Wait);
    frames.drain(..outermost_wait.unwrap_or(0));
    frames.retain(|frame| frame.kind == FrameKind::User);
    let mut own = frames.clone();
    own.retain(|frame| {
        is_own(
            stacks.text(frame.function),
            stacks.text(frame.file),
            profile.module(frame),
        )
    });
    let shown = if own.is_empty() { frames } else { own };
    shown
        .iter()
        .take(3)
        .map(|it| stacks.text(it.label))
        .collect()
}
