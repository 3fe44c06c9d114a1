//! The frames of an interpreter or a virtual machine, between the stop and the recorder.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use prost::Enumeration;

use super::observation::Memory;
use super::record::{StackEnd, Symbol};
use super::registers::Registers;

/// The most runtime frames that are kept of a stack.
pub const MOST_FRAMES: usize = 1024;

/// What a module's code is the runtime of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Enumeration)]
#[repr(i32)]
pub enum Language {
    Native = 0,
    Python = 1,
    Java = 2,
    JavaScript = 3,
    Go = 4,
    Ruby = 5,
    Php = 6,
}

/// A function as it was copied. Decoding it is left until no thread is held.
pub trait Code: std::fmt::Debug + Send + Sync {
    /// From [`new_code_id`].
    fn id(&self) -> u64;
    fn symbol(&self, instruction: i64) -> Symbol;
    /// Whether the runtime has generated it for its own purposes.
    fn is_stub(&self) -> bool {
        false
    }
}

pub fn new_code_id() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed)
}

/// Where a walk has come to.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub registers: Registers,
    /// The pc is a return address.
    pub is_return: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CodeKind {
    InFile,
    Anonymous,
    /// As far as is known yet.
    Unmapped,
}

/// What a runtime can ask, during a stop, about one process's native code.
pub trait NativeCode {
    /// Walks out to the first frame in generated code. `NotSampled` if a table is not loaded yet.
    fn find_generated(
        &mut self,
        _from: Position,
        _memory: &mut dyn Memory,
    ) -> Result<Position, StackEnd> {
        Err(StackEnd::NotSampled)
    }

    fn kind_at(&self, _address: u64) -> CodeKind {
        CodeKind::Unmapped
    }
}

/// Frames of generated code that follow each other on the native stack, as their runtime has walked them.
#[derive(Clone, Debug)]
pub struct Segment {
    /// For each, an address inside its instruction, and its sp.
    pub frames: Vec<(u64, u64)>,
    /// The native code that called the last.
    pub caller: Result<Registers, StackEnd>,
}

#[derive(Clone, Debug)]
pub struct RuntimeStack {
    /// Innermost first.
    pub frames: Vec<RuntimeFrame>,
    pub segments: Vec<Segment>,
    /// `Root`, or one that [is of the runtime](StackEnd::is_of_runtime).
    pub end: StackEnd,
}

impl RuntimeStack {
    pub const EMPTY: Self = Self {
        frames: Vec::new(),
        segments: Vec::new(),
        end: StackEnd::Root,
    };
    /// For a thread that could not be held still.
    pub const NOT_READ: Self = Self {
        frames: Vec::new(),
        segments: Vec::new(),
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

/// A coroutine that waits to be resumed, or several goroutines that are alike.
#[derive(Debug, Default)]
pub struct SuspendedTask {
    pub name: String,
    /// Empty if it is ready to go on.
    pub awaits: String,
    /// Innermost first. A goroutine has addresses in native code instead.
    pub frames: Vec<RuntimeFrame>,
    pub addresses: Vec<u64>,
    pub end: StackEnd,
    pub count: u32,
    /// The longest wait among them is known to have lasted this long.
    pub waited_ns: u64,
    /// The address of the statement that started them.
    pub creator: Option<u64>,
}

impl Language {
    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Python => "Python",
            Self::Java => "Java",
            Self::JavaScript => "JavaScript",
            Self::Go => "Go",
            Self::Ruby => "Ruby",
            Self::Php => "PHP",
        }
    }
}
