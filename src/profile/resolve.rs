//! Turns a recording's addresses into named stacks, each node and each address once.

use rustc_hash::FxHashMap;

use super::{Frame, FrameKind, StackId, Stacks, View};
use crate::model::record::{Activity, ModuleKind, Node, StackEnd, State, Symbol};
use crate::model::recording::{Recording, Span};
use crate::runtime::{FrameFilter, Part, Shown};
use crate::waits::or_unnamed;

/// A module, an address, which of the functions there was called, and which are shown.
type Place = (u32, u64, Option<usize>, Part);

pub struct Resolver<'a> {
    recording: &'a Recording,
    /// Where the recording's modules begin among the profile's.
    first_module: u32,
    lines: bool,
    no_inline: bool,
    filter: FrameFilter<'a>,
    /// By node and end, where the filter has a say.
    filtered: FxHashMap<(u32, StackEnd), (StackId, StackEnd)>,
    /// For each way in which stacks end, the stack of each node; `Stacks::EMPTY` until needed.
    by_node: FxHashMap<StackEnd, Vec<StackId>>,
    by_address: FxHashMap<Place, Box<[u32]>>,
}

impl<'a> Resolver<'a> {
    pub fn new(recording: &'a Recording, first_module: u32, view: &View) -> Self {
        Self {
            recording,
            first_module,
            lines: view.lines,
            no_inline: view.no_inline,
            filter: FrameFilter::new(recording, view.frames()),
            filtered: FxHashMap::default(),
            by_node: FxHashMap::default(),
            by_address: FxHashMap::default(),
        }
    }

    /// The span's whole stack, with the marker of its state.
    pub fn stack(&mut self, stacks: &mut Stacks, span: &Span) -> StackId {
        let activity = self.recording.activity(span);
        let calls = match activity.state() {
            State::Kernel => Stacks::EMPTY,
            _ => self.calls(stacks, span),
        };
        match marker(activity) {
            Some((marker, kind)) => stacks.push_marker(calls, &marker, kind),
            None if calls == Stacks::EMPTY => {
                stacks.push_marker(calls, "[no stack]", FrameKind::Marker)
            }
            None => calls,
        }
    }

    /// The span's stack without the marker of its state.
    pub fn calls(&mut self, stacks: &mut Stacks, span: &Span) -> StackId {
        match self.filter.changes_nothing() {
            true => self.as_recorded(stacks, span),
            false => self.filtered(stacks, span).0,
        }
    }

    /// How the frames that are shown of a span end.
    pub fn end(&mut self, stacks: &mut Stacks, span: &Span) -> StackEnd {
        match self.filter.changes_nothing() {
            true => span.end,
            false => self.filtered(stacks, span).1,
        }
    }

    fn filtered(&mut self, stacks: &mut Stacks, span: &Span) -> (StackId, StackEnd) {
        if let Some(&known) = self.filtered.get(&(span.node, span.end)) {
            return known;
        }
        let (nodes, end) = self.filter.shown(span.node, span.end);
        let start = marked(stacks, end);
        let stack = (nodes.iter()).rfold(start, |stack, &it| self.push(stacks, stack, it));
        self.filtered.insert((span.node, span.end), (stack, end));
        (stack, end)
    }

    /// Stacks share the work for their callers.
    fn as_recorded(&mut self, stacks: &mut Stacks, span: &Span) -> StackId {
        let nodes = &self.recording.nodes;
        let mut known = self.by_node.remove(&span.end).unwrap_or_else(|| {
            let mut known = vec![Stacks::EMPTY; nodes.len()];
            known[0] = marked(stacks, span.end);
            known
        });
        let mut unknown = Vec::new();
        let mut id = span.node as usize;
        while id != 0 && known[id] == Stacks::EMPTY {
            unknown.push(id);
            id = nodes[id].parent as usize;
        }
        let mut stack = known[id];
        for id in unknown.into_iter().rev() {
            stack = self.push(
                stacks,
                stack,
                Shown {
                    node: &nodes[id],
                    part: Part::All,
                },
            );
            known[id] = stack;
        }
        self.by_node.insert(span.end, known);
        stack
    }

    fn push(
        &mut self,
        stacks: &mut Stacks,
        callers: StackId,
        Shown { node, part }: Shown,
    ) -> StackId {
        let key = (
            node.module,
            node.address,
            self.recording.called_among_folded(node),
            part,
        );
        if !self.by_address.contains_key(&key) {
            let frames = self.make_frames(stacks, node, part);
            self.by_address.insert(key, frames);
        }
        (self.by_address[&key].iter()).fold(callers, |stack, &frame| stacks.push(stack, frame))
    }

    fn make_frames(&self, stacks: &mut Stacks, node: &Node, part: Part) -> Box<[u32]> {
        let module = &self.recording.modules[node.module as usize];
        let kind = match module.kind() {
            ModuleKind::Kernel => FrameKind::Kernel,
            _ => FrameKind::User,
        };
        let named = self.recording.symbols(node);
        let symbols = match &*named {
            symbols @ [_, ..] => symbols,
            _ => &[Symbol {
                name: match node.module {
                    0 => format!("{:#x}", node.address),
                    _ => format!("{}+{:#x}", module.file_name(), node.address),
                },
                ..Symbol::default()
            }],
        };
        let shown = if self.no_inline { 1 } else { symbols.len() };
        let frames = part
            .of(&symbols[..shown])
            .iter()
            .enumerate()
            .map(|(depth, symbol)| {
                let mut frame = Frame {
                    file: stacks.intern(&symbol.file),
                    line: symbol.line,
                    inlined: depth > 0,
                    module: (node.module != 0).then_some(self.first_module + node.module),
                    address: node.address,
                    ..stacks.named(or_unnamed(&symbol.name), kind)
                };
                if self.lines && symbol.line != 0 {
                    frame.label = stacks.intern(&symbol.with_line());
                }
                stacks.add_frame(frame)
            });
        frames.collect()
    }
}

/// What a stack that ends in this way begins with.
fn marked(stacks: &mut Stacks, end: StackEnd) -> StackId {
    let push = |marker: String| stacks.push_marker(Stacks::EMPTY, &marker, FrameKind::End);
    end.marker().map_or(Stacks::EMPTY, push)
}

/// The innermost frame of a thread that is doing this.
fn marker(activity: &Activity) -> Option<(String, FrameKind)> {
    let name = activity.state().name();
    match activity.state() {
        State::Running => None,
        State::Kernel => Some(("[kernel]".to_owned(), FrameKind::Marker)),
        State::Blocked | State::DiskWait if !activity.call.is_empty() => {
            let lock = activity.lock.and_then(|lock| lock.kind().name());
            Some((
                format!("[{name}: {}]", lock.unwrap_or(&activity.call)),
                FrameKind::Wait,
            ))
        }
        _ => Some((format!("[{name}]"), FrameKind::Wait)),
    }
}
