//! Which of a stack's native and runtime frames are shown.
//!
//! A process with a runtime has its native stacks recorded whole, since most of their frames are
//! plumbing. They are cut to the recording's depth here, where it is known which of them count.

use super::{RUNTIMES, runtime_of};
use crate::model::record::{ModuleKind, Node, StackEnd};
use crate::model::recording::Recording;
use crate::model::runtime::Language;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frames {
    /// Every native frame, with the runtime's in their places.
    All,
    /// The runtime's frames and the native code that they call, without the interpreter's plumbing.
    Mixed,
    Native,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Kernel,
    Runtime,
    /// Only runs, or serves, a runtime's frames.
    Plumbing,
    /// Plumbing if it comes before the first of those.
    Startup,
    /// A perf map's name for what the runtime's frames show too.
    Duplicate,
    Native,
}

pub struct FrameFilter<'a> {
    recording: &'a Recording,
    frames: Frames,
    /// By node. Empty if no process has a runtime.
    roles: Vec<Role>,
}

impl<'a> FrameFilter<'a> {
    pub fn new(recording: &'a Recording, frames: Frames) -> Self {
        let modules = recording.modules.iter();
        let has_runtime = modules.clone().any(|it| it.language() != Language::Native);
        let is_c_library = Vec::from_iter(modules.map(|it| has_runtime && it.is_c_library()));
        let role = |node: &Node| {
            let module = recording.module(node);
            let function = recording.name(node).filter(|name| !name.nameless);
            match (module.kind(), runtime_of(module.language())) {
                (ModuleKind::Kernel, _) => Role::Kernel,
                (ModuleKind::Runtime, _) => Role::Runtime,
                (ModuleKind::Jit, _)
                    if function.is_some_and(|it| is_duplicate(&it.symbols[0].name)) =>
                {
                    Role::Duplicate
                }
                (_, Some(runtime))
                    if function.is_none_or(|it| (runtime.is_plumbing)(&it.symbols[0].name)) =>
                {
                    Role::Plumbing
                }
                (_, Some(_)) => Role::Startup,
                _ if node.parent == 0 || is_c_library[node.module as usize] => Role::Startup,
                _ => Role::Native,
            }
        };
        let nodes = recording.nodes.iter().take_while(|_| has_runtime);
        Self {
            recording,
            frames,
            roles: nodes.map(role).collect(),
        }
    }

    /// Whether every stack is shown just as it was recorded.
    pub fn changes_nothing(&self) -> bool {
        self.roles.is_empty()
    }

    /// The frames of the stack that ends in `node`, innermost first, and how they end. A stack is
    /// marked only for what is missing from the kinds of frame that are shown.
    pub fn shown(&self, node: u32, end: StackEnd) -> (Vec<&'a Node>, StackEnd) {
        let mut nodes = Vec::from_iter(self.recording.frames(node));
        let role = |node: &Node| self.roles.get(node.id as usize).copied();
        let outermost = nodes.iter().rposition(|it| role(it) == Some(Role::Runtime));
        // A stack with no runtime frames is all the interpreter's own work.
        let mixed_until = outermost.filter(|_| self.frames == Frames::Mixed);
        let most = Some(self.recording.header.max_depth).filter(|&it| it != 0);
        let (mut places, mut natives) = (0.., 0);
        nodes.retain(|node| match (role(node), places.next()) {
            (None | Some(Role::Kernel), _) => true,
            (Some(Role::Runtime), _) => self.frames != Frames::Native,
            (Some(Role::Duplicate), _) if outermost.is_some() && self.frames != Frames::Native => {
                false
            }
            (Some(Role::Plumbing), _) if mixed_until.is_some() => false,
            (Some(Role::Startup), place) if mixed_until.is_some() && place > mixed_until => false,
            _ => {
                natives += 1;
                most.is_none_or(|most| natives <= most)
            }
        });
        let is_cut = most.is_some_and(|most| natives > most);
        let end = match end {
            _ if end.is_of_runtime() && self.frames != Frames::Native => end,
            _ if is_cut => StackEnd::Truncated,
            _ if end.is_of_runtime() => StackEnd::Root,
            _ => end,
        };
        (nodes, end)
    }
}

fn is_duplicate(function: &str) -> bool {
    (RUNTIMES.iter()).any(|it| {
        it.perf_map_prefix
            .is_some_and(|start| function.starts_with(start))
    })
}
