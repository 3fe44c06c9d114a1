//! A profile's frames and stacks, each stored once.

use crate::model::frame::FrameKind;
use crate::model::trie::{Interner, Trie, intern};

/// A stack, without the frames of its group.
pub type StackId = u32;
/// A string, by its place in [`Stacks::texts`]. 0 is the empty string.
pub type TextId = u32;

/// One function at one address, or a marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub kind: FrameKind,
    pub function: TextId,
    /// What a box says: the function, with its line if the view asks for lines.
    pub label: TextId,
    pub file: TextId,
    pub line: u32,
    /// Inlined into the frame before it, whose address it shares.
    pub inlined: bool,
    /// An index into the profile's modules.
    pub module: Option<u32>,
    /// In the module's own addresses.
    pub address: u64,
}

pub struct Stacks {
    pub texts: Interner<String>,
    pub frames: Interner<Frame>,
    /// By text, once some have been renamed: the one that stands for it.
    aliases: Vec<TextId>,
    trie: Trie,
}

impl Stacks {
    pub const EMPTY: StackId = Trie::ROOT;

    pub(super) fn new() -> Self {
        Self {
            texts: Interner::from_iter([String::new()]),
            frames: Interner::default(),
            aliases: Vec::new(),
            trie: Trie::default(),
        }
    }

    /// A stack's frames, innermost first, and whether they were cut to fit in `most` with a marker.
    pub fn innermost(&self, stack: StackId, most: usize) -> (Vec<u32>, bool) {
        let mut frames: Vec<u32> = self.frame_ids(stack).take(most.saturating_add(1)).collect();
        let is_cut = frames.len() > most;
        frames.truncate(most - usize::from(is_cut));
        (frames, is_cut)
    }

    pub fn text(&self, id: TextId) -> &str {
        &self.texts[*self.aliases.get(id as usize).unwrap_or(&id) as usize]
    }

    pub(super) fn rename(&mut self, new_name: impl Fn(&str) -> Option<String>) {
        let ids = 0..self.texts.len() as TextId;
        let alias = |id| new_name(&self.texts[id as usize]).map_or(id, |it| self.intern(&it));
        self.aliases = ids.map(alias).collect();
    }

    pub fn frame(&self, id: u32) -> &Frame {
        &self.frames[id as usize]
    }

    /// Ids run from 0 up to this, and a stack's callers have lower ids than it has.
    pub fn count(&self) -> u32 {
        self.trie.node_count() as u32
    }

    /// The stack of the callers, and the id of the innermost frame.
    pub fn split(&self, stack: StackId) -> Option<(StackId, u32)> {
        self.trie.edge(stack)
    }

    /// Goes out through the callers until one's stack `is_known`. Gives that, and the stacks on the
    /// way with their innermost frames, outermost first.
    pub fn beyond(
        &self,
        mut stack: StackId,
        is_known: impl Fn(StackId) -> bool,
    ) -> (StackId, Vec<(StackId, u32)>) {
        let mut unknown = Vec::new();
        while !is_known(stack)
            && let Some((callers, frame)) = self.split(stack)
        {
            unknown.push((stack, frame));
            stack = callers;
        }
        unknown.reverse();
        (stack, unknown)
    }

    /// Innermost first.
    pub fn frame_ids(&self, stack: StackId) -> impl Iterator<Item = u32> {
        self.trie.keys(stack)
    }

    /// Innermost first.
    pub fn frames_of(&self, stack: StackId) -> impl Iterator<Item = &Frame> {
        self.frame_ids(stack).map(|id| self.frame(id))
    }

    pub(super) fn is_full(&self) -> bool {
        self.trie.is_full()
    }

    pub(super) fn intern(&mut self, text: &str) -> TextId {
        intern(&mut self.texts, text)
    }

    /// A frame of which only the name is known.
    pub(super) fn named(&mut self, name: &str, kind: FrameKind) -> Frame {
        let name = self.intern(name);
        Frame {
            kind,
            function: name,
            label: name,
            file: 0,
            line: 0,
            inlined: false,
            module: None,
            address: 0,
        }
    }

    pub(super) fn add_frame(&mut self, frame: Frame) -> u32 {
        self.frames.insert_full(frame).0 as u32
    }

    pub(super) fn push(&mut self, callers: StackId, frame: u32) -> StackId {
        self.trie.child(callers, frame)
    }

    pub(super) fn push_marker(&mut self, callers: StackId, name: &str, kind: FrameKind) -> StackId {
        let frame = self.named(name, kind);
        let frame = self.add_frame(frame);
        self.push(callers, frame)
    }

    /// `outer`, continued by the frames of `inner`.
    pub(super) fn join(&mut self, outer: StackId, inner: StackId) -> StackId {
        let frames: Vec<u32> = self.frame_ids(inner).collect();
        let outermost_first = frames.into_iter().rev();
        outermost_first.fold(outer, |stack, frame| self.push(stack, frame))
    }
}
