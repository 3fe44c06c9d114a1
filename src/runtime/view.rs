//! Which of a stack's native and runtime frames are shown.
//!
//! A process with a runtime has its native stacks recorded whole, since most of their frames are
//! plumbing. They are cut to the recording's depth here, where it is known which of them count.

use super::{NativeRole, RUNTIMES, jit_is_plumbing, runtime_of};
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
    /// A runtime's frame that is none of the program's functions.
    Stub,
    /// Code in no file.
    Generated,
    Interpreter(NativeRole),
    /// Plumbing if it comes before the first of the runtime's frames.
    Startup,
    /// A perf map's name for what the runtime's frames show too.
    Duplicate,
    /// What lies beyond it on the stack is whatever other greenlets have left there.
    GreenletStart,
    Native,
}

/// Some of the functions at one address.
#[derive(Clone, Copy)]
pub struct Shown<'a> {
    pub node: &'a Node,
    pub part: Part,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    All,
    Machine,
    Inlined,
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
                (ModuleKind::Runtime, _) if function.is_some_and(|it| it.is_stub) => Role::Stub,
                (ModuleKind::Runtime, _) => Role::Runtime,
                (ModuleKind::Jit, _)
                    if function.is_some_and(|it| is_duplicate(&it.symbols[0].name)) =>
                {
                    Role::Duplicate
                }
                (kind, _) if kind == ModuleKind::Jit || node.module == 0 => {
                    let caller = recording.frames(node.parent).next();
                    match caller.is_some_and(|it| jit_is_plumbing(recording.module(it).language()))
                    {
                        true => Role::Interpreter(NativeRole::Plumbing),
                        false => Role::Generated,
                    }
                }
                (_, Some(runtime)) => {
                    match function.map(|it| (runtime.role)(&it.symbols[0].name)) {
                        Some(NativeRole::Library) if node.parent == 0 => Role::Startup,
                        Some(NativeRole::Library) => Role::Native,
                        role => Role::Interpreter(role.unwrap_or(NativeRole::Plumbing)),
                    }
                }
                _ if function.is_some_and(|it| it.symbols[0].name.ends_with("g_initialstub")) => {
                    Role::GreenletStart
                }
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
    pub fn shown(&self, node: u32, mut end: StackEnd) -> (Vec<Shown<'a>>, StackEnd) {
        let with_role = |node: &'a Node| (node, self.roles.get(node.id as usize).copied());
        let mut nodes = Vec::from_iter(self.recording.frames(node).map(with_role));
        if let Some(start) = nodes
            .iter()
            .position(|it| it.1 == Some(Role::GreenletStart))
        {
            nodes.truncate(start + 1);
            end = Some(end)
                .filter(|it| it.is_of_runtime())
                .unwrap_or(StackEnd::Root);
        }
        let is_runtime = |it: &(_, _)| matches!(it.1, Some(Role::Runtime | Role::Stub));
        // A stack with no runtime frames is all the interpreter's own work.
        let mixes = self.frames == Frames::Mixed && nodes.iter().any(is_runtime);
        match self.frames {
            Frames::Native => nodes.retain(|it| !is_runtime(it)),
            _ if nodes.iter().any(is_runtime) => drop_duplicates(&mut nodes, mixes),
            _ => {}
        }
        if mixes {
            drop_plumbing(&mut nodes);
        }
        let most = Some(self.recording.header.max_depth).filter(|&it| it != 0);
        let mut natives = 0;
        nodes.retain(|(_, role)| {
            let is_counted =
                !matches!(role, None | Some(Role::Kernel | Role::Runtime | Role::Stub));
            natives += u32::from(is_counted);
            !is_counted || most.is_none_or(|most| natives <= most)
        });
        let end = match end {
            _ if end.is_of_runtime() && self.frames != Frames::Native => end,
            _ if most.is_some_and(|most| natives > most) => StackEnd::Truncated,
            _ if end.is_of_runtime() => StackEnd::Root,
            _ => end,
        };
        let (mut shown, mut group) = (Vec::with_capacity(nodes.len()), None);
        for (node, role) in nodes {
            let is_interpreters = matches!(role, Some(Role::Interpreter(_)));
            let runs_group = group.filter(|_| is_interpreters && !mixes);
            group = (role == Some(Role::Runtime)).then(|| group.unwrap_or(shown.len()));
            // What is inlined into an evaluation function works for the frames that it runs.
            if let Some(innermost) = runs_group {
                shown.insert(
                    innermost,
                    Shown {
                        node,
                        part: Part::Inlined,
                    },
                );
            }
            let is_bare = runs_group.is_some() || mixes && is_interpreters;
            shown.push(Shown {
                node,
                part: if is_bare { Part::Machine } else { Part::All },
            });
        }
        (shown, end)
    }
}

/// A runtime's frames take the place of the generated code that runs them. In a mix they take that
/// of any code, and a stub stays only where the time is spent.
fn drop_duplicates(nodes: &mut Vec<(&Node, Option<Role>)>, mixes: bool) {
    let mut callee = None;
    nodes.retain(|&(_, role)| {
        let callee = std::mem::replace(&mut callee, role);
        let runs_callee = matches!(callee, Some(Role::Runtime | Role::Stub));
        match role {
            Some(Role::Duplicate) => false,
            Some(Role::Generated) => !runs_callee,
            Some(Role::Interpreter(_)) => !(mixes && runs_callee),
            Some(Role::Stub) => !mixes || callee.is_none(),
            _ => true,
        }
    });
}

/// Of each stretch of the interpreter's own frames, keeps the function that the program called.
fn drop_plumbing(nodes: &mut Vec<(&Node, Option<Role>)>) {
    let (mut has_begun, mut is_in_builtin) = (false, false);
    nodes.reverse();
    nodes.retain(|(_, role)| match role {
        Some(Role::Interpreter(NativeRole::Plumbing)) => false,
        Some(Role::Interpreter(NativeRole::Builtin)) => {
            has_begun && !std::mem::replace(&mut is_in_builtin, true)
        }
        Some(Role::Interpreter(NativeRole::Collector)) => {
            is_in_builtin = true;
            true
        }
        Some(Role::Startup | Role::GreenletStart) if !has_begun => false,
        _ => {
            has_begun |= *role == Some(Role::Runtime);
            is_in_builtin = false;
            true
        }
    });
    nodes.reverse();
}

impl Part {
    /// Of the machine function and those inlined into it, in that order.
    pub fn of<T>(self, functions: &[T]) -> &[T] {
        let (machine, inlined) = functions.split_at(functions.len().min(1));
        match self {
            Self::All => functions,
            Self::Machine => machine,
            Self::Inlined => inlined,
        }
    }
}

fn is_duplicate(function: &str) -> bool {
    (RUNTIMES.iter()).any(|it| {
        it.perf_map_prefix
            .is_some_and(|start| function.starts_with(start))
    })
}
