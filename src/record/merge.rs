//! Gives each of a runtime's frames its place among the native ones.
//!
//! A runtime's chain falls into groups, each of which one native frame runs. A group ends at the
//! frame that native code called, and that frame's [`Entry`] leads to the native one.

use std::ops::Range;

use crate::model::record::StackEnd;
use crate::model::runtime::{Entry, RuntimeStack};
use crate::unwind::Walk;

/// For each runtime frame, the index of the native frame that it comes just inside of. If that is
/// beyond the walk, it is the walk's length. The indices never fall.
pub fn places(walk: &Walk, evaluator: &Range<u64>, stack: &RuntimeStack) -> Vec<usize> {
    let entries = Vec::from_iter(stack.frames.iter().filter_map(|frame| frame.entry));
    let paired = entries.iter().filter(|it| **it == Entry::Evaluation);
    let is_whole = walk.end == StackEnd::Root && stack.end == StackEnd::Root;
    let calls = evaluations(walk, evaluator, paired.count(), is_whole);
    let (mut places, mut first) = (Vec::with_capacity(stack.frames.len()), 0);
    for group in stack.frames.split_inclusive(|frame| frame.entry.is_some()) {
        let place = match group.last().and_then(|frame| frame.entry) {
            Some(Entry::OnStack(address)) => {
                (first..walk.frames.len()).find(|&at| walk.extents[at].contains(&address))
            }
            _ => calls.get(calls.partition_point(|&at| at < first)).copied(),
        };
        let place = place.unwrap_or(walk.frames.len());
        places.extend(group.iter().map(|_| place));
        first = place + 1;
    }
    places
}

/// The native frames that `count` entries pair off with.
fn evaluations(walk: &Walk, evaluator: &Range<u64>, count: usize, is_whole: bool) -> Vec<usize> {
    let all = || 0..walk.frames.len();
    let mut calls = Vec::from_iter(all().filter(|&at| evaluator.contains(&walk.frames[at])));
    // The compiler moves rare paths out of a function, but their frames keep its size.
    let size = |at: usize| walk.extents[at].end.wrapping_sub(walk.extents[at].start);
    if let Some(&whole) = calls.last().filter(|_| is_whole && calls.len() < count) {
        let alike = all().filter(|&at| calls.contains(&at) || size(at) == size(whole));
        let alike = Vec::from_iter(alike);
        calls = alike[alike.len().saturating_sub(count)..].to_vec();
    }
    // A call that is just beginning or ending has no frame.
    if is_whole && count > 0 && calls.len() == count + 1 && calls[0] <= 1 {
        calls.remove(0);
    }
    calls
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::model::record::Symbol;
    use crate::model::runtime::{Code, RuntimeFrame};

    #[derive(Debug)]
    struct Any;

    impl Code for Any {
        fn id(&self) -> u64 {
            0
        }
        fn symbol(&self, _: i64) -> Symbol {
            Symbol::default()
        }
    }

    /// Innermost first. Native frames are `E` for the evaluator, `c` for its cold part and `n`. Of
    /// the runtime's, `e` pairs off, a digit lies in that native frame, and `-` is no entry.
    fn placed(native: &str, end: StackEnd, runtime: &str) -> Vec<usize> {
        let extent =
            |(kind, at): (u8, u64)| at * 100..at * 100 + if kind == b'n' { 50 } else { 90 };
        let walk = Walk {
            frames: native.bytes().map(u64::from).collect(),
            extents: native.bytes().zip(0..).map(extent).collect(),
            end,
            top: None,
            unmapped: 0,
        };
        let frame = |kind| RuntimeFrame {
            code: Arc::new(Any),
            instruction: 0,
            entry: match kind {
                b'-' => None,
                b'e' => Some(Entry::Evaluation),
                digit => Some(Entry::OnStack(u64::from(digit - b'0') * 100 + 8)),
            },
        };
        let stack = RuntimeStack {
            frames: runtime.bytes().map(frame).collect(),
            ..RuntimeStack::EMPTY
        };
        places(&walk, &(b'E'.into()..b'F'.into()), &stack)
    }

    #[test]
    #[rustfmt::skip]
    fn each_group_goes_inside_the_frame_that_runs_it() {
        use StackEnd::*;
        for (what, native, end, runtime, expected) in [
            ("by address",             "nEnnEn", Root,         "--1-4", &[1, 1, 1, 4, 4][..]),
            ("beyond a broken walk",   "nEn",    NoUnwindInfo, "1-46",  &[1, 3, 3, 3]),
            ("in pairs",               "nEnEn",  Root,         "ee",    &[1, 3]),
            ("a call that begins",     "EnEnEn", Root,         "ee",    &[2, 4]),
            ("a cold part",            "ncnEn",  Root,         "ee",    &[1, 3]),
            ("a chain that is cut",    "nEnEn",  Root,         "1--",   &[1, 3, 3]),
            ("addresses out of order", "nEnEn",  Root,         "31",    &[3, 5]),
        ] {
            assert_eq!(placed(native, end, runtime), expected, "{what}");
        }
    }
}
