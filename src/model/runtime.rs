//! The frames of an interpreter or a virtual machine, between the stop and the recorder.

use std::sync::Arc;

use prost::Enumeration;

use super::record::{StackEnd, Symbol};

/// The most runtime frames that are kept of a stack.
pub const MOST_FRAMES: usize = 1024;

/// What a module's code is the runtime of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Enumeration)]
#[repr(i32)]
pub enum Language {
    Native = 0,
    Python = 1,
}

/// A function as it was copied. Decoding it is left until no thread is held.
pub trait Code: std::fmt::Debug + Send + Sync {
    /// Never that of any other code.
    fn id(&self) -> u64;
    fn symbol(&self, instruction: i64) -> Symbol;
}

#[derive(Clone, Debug)]
pub struct RuntimeStack {
    /// Innermost first.
    pub frames: Vec<RuntimeFrame>,
    /// `Root`, or one that [is of the runtime](StackEnd::is_of_runtime).
    pub end: StackEnd,
}

impl RuntimeStack {
    pub const EMPTY: Self = Self {
        frames: Vec::new(),
        end: StackEnd::Root,
    };
    /// For a thread that could not be held still.
    pub const NOT_READ: Self = Self {
        frames: Vec::new(),
        end: StackEnd::RuntimeNotRead,
    };

    pub fn called_by(mut self, outer: Self) -> Self {
        if self.end == StackEnd::Root {
            self.frames.extend(outer.frames);
            self.end = outer.end;
        }
        if self.frames.len() > MOST_FRAMES {
            self.frames.truncate(MOST_FRAMES);
            self.end = StackEnd::RuntimeTruncated;
        }
        self
    }
}

#[derive(Clone, Debug)]
pub struct RuntimeFrame {
    pub code: Arc<dyn Code>,
    pub instruction: i64,
    /// If native code called this frame: how to find the native frame that runs it and those inside.
    pub entry: Option<Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entry {
    /// That frame holds this address.
    OnStack(u64),
    /// It is one of the calls of the evaluation function, which pair off with such entries.
    Evaluation,
}

/// A coroutine that waits to be resumed.
#[derive(Debug)]
pub struct SuspendedTask {
    pub name: String,
    /// Empty if it is ready to go on.
    pub awaits: String,
    /// Innermost first.
    pub frames: Vec<RuntimeFrame>,
}

impl Language {
    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Python => "Python",
        }
    }
}
