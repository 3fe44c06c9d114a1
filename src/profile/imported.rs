//! Adds another tool's sums to a profile.

use super::filter::StackFilter;
use super::{Delay, Doing, Frame, Group, GroupBy, LoadedModule, Profile, Row, Stacks, View};
use crate::import::{Imported, ImportedFrame};
use crate::model::record::Symbol;
use crate::model::text::printable_bytes;

/// Adds rows that count the input's own periods. Returns how many samples they stand for.
pub fn add_imported<'a>(
    profile: &mut Profile<'a>,
    sums: &'a Imported,
    filter: &mut StackFilter,
) -> f64 {
    let first_module = profile.modules.len() as u32;
    profile
        .modules
        .extend(sums.modules.iter().map(|module| LoadedModule {
            module,
            path: printable_bytes(&module.path),
            name: module.file_name(),
            mapping: None,
        }));
    let (view, stacks) = (&profile.view, &mut profile.stacks);
    let frames = Vec::from_iter(
        sums.frames
            .iter()
            .map(|it| add_frame(stacks, it, first_module, view)),
    );
    // For each of the file's paths, its stack and the first of its frames that is a wait.
    let mut paths = vec![(Stacks::EMPTY, None)];
    for (parent, frame) in (1..).map_while(|node| sums.trie.edge(node)) {
        let (callers, wait) = paths[parent as usize];
        let stack = frames[frame as usize].map_or(callers, |it| stacks.push(callers, it));
        paths.push((stack, wait.or_else(|| sums.frames[frame as usize].wait())));
    }
    let groups = Vec::from_iter(sums.owners.iter().map(|(process, thread)| {
        let is_shown = sums.owners.len() == 1 || view.includes(thread, true);
        is_shown.then(|| profile.groups.insert_full(group(view, process, thread)).0 as u32)
    }));
    let (mut carried, mut samples) = (0.0, 0.0);
    for (owner, path, count) in sums.counts() {
        let (stack, wait) = paths[path as usize];
        let (state, description) = wait.unwrap_or((sums.state, sums.state.name()));
        let is_shown = view.mode.shows(state, false) && filter.keeps(stacks, stack);
        let Some(group) = groups[owner as usize].filter(|_| is_shown) else {
            continue;
        };
        let doing = Doing {
            state,
            description: description.to_owned(),
            delay: Delay::Own,
            is_background: false,
        };
        let exact = count * profile.count_factor as f64 + carried;
        (carried, samples) = (exact - exact.round(), samples + count);
        profile.rows.push(Row {
            group,
            stack,
            activity: profile.activities.insert_full(doing).0 as u32,
            end: None,
            periods: exact.round() as u64,
        });
    }
    samples
}

/// `None` if the view leaves it out.
fn add_frame(
    stacks: &mut Stacks,
    from: &ImportedFrame,
    first_module: u32,
    view: &View,
) -> Option<u32> {
    (!(view.no_inline && from.is_inlined)).then_some(())?;
    let mut frame = Frame {
        file: stacks.intern(&from.file),
        line: from.line,
        module: (from.module != 0).then_some(first_module + from.module),
        ..stacks.named(&from.name, from.kind)
    };
    if view.lines && from.line != 0 {
        let symbol = Symbol {
            name: from.name.clone(),
            file: from.file.clone(),
            line: from.line,
        };
        frame.label = stacks.intern(&symbol.with_line());
    }
    Some(stacks.add_frame(frame))
}

/// Either name may be empty, and there are no ids.
fn group(view: &View, process: &str, thread: &str) -> Group {
    let names = match view.group_by {
        GroupBy::None => &[][..],
        GroupBy::Thread | GroupBy::Tid => &[process, thread],
        GroupBy::Process | GroupBy::Pid | GroupBy::Command => &[process],
    };
    let mut frames = Vec::from_iter(
        names
            .iter()
            .filter(|it| !it.is_empty())
            .map(|&it| it.to_owned()),
    );
    frames.dedup();
    Group {
        frames,
        process: process.to_owned(),
        thread: thread.to_owned(),
        ..Group::default()
    }
}
