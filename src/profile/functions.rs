//! The time of each function, whoever called it.

use super::{Profile, StackId, Tree};

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

#[derive(Clone, Debug, PartialEq)]
pub struct FunctionTime {
    pub name: String,
    /// As the innermost function, whether running or waiting.
    pub self_periods: u64,
    /// Anywhere on the stack. A recursive function counts once.
    pub total_periods: u64,
}

#[derive(Default)]
struct Tally {
    own: u64,
    total: u64,
    /// How often it is on the path that is being visited.
    open_calls: usize,
}

/// The greatest self time first. A stack that has no function counts under its last marker.
pub fn functions(profile: &Profile) -> Vec<FunctionTime> {
    let mut tallies: IndexMap<&str, Tally, FxBuildHasher> = IndexMap::default();
    let mut tree = Tree::plain();
    let times = tree.add_rows(profile, false, |_, _| ());
    let mut path: Vec<Option<usize>> = Vec::new();
    for (node, depth) in tree.walk(|_| true, |one, other| one.cmp(&other)) {
        for returned in path.drain(depth..).flatten() {
            tallies[returned].open_calls -= 1;
        }
        path.push(tree.is_code(node).then(|| {
            let entry = tallies.entry(tree.name(node));
            let index = entry.index();
            let tally = entry.or_default();
            if tally.open_calls == 0 {
                tally.total += times.at(node).total;
            }
            tally.open_calls += 1;
            index
        }));
    }
    for row in &profile.rows {
        let tally = tallies.entry(profile.innermost(row.stack)).or_default();
        tally.own += row.periods;
    }
    let mut functions: Vec<_> = (tallies.into_iter())
        .map(|(name, tally)| FunctionTime {
            name: name.to_owned(),
            self_periods: tally.own,
            total_periods: tally.total.max(tally.own),
        })
        .collect();
    functions.sort_by(|a, b| {
        let times = |it: &FunctionTime| (it.self_periods, it.total_periods);
        times(b).cmp(&times(a)).then_with(|| a.name.cmp(&b.name))
    });
    functions
}

impl Profile<'_> {
    /// The name of a stack's innermost function, or if it has none, of its last marker.
    pub fn innermost(&self, stack: StackId) -> &str {
        let frames = || self.stacks.frames_of(stack);
        let code = frames().find(|frame| frame.kind.is_code());
        self.stacks
            .text(code.or_else(|| frames().next()).map_or(0, |it| it.label))
    }
}
