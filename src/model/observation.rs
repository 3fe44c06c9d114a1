//! What an engine tells the recorder, and the little that the recorder asks in return.

use std::ops::Range;

use super::record::{Costs, CounterKind, Mark, StackEnd, State};
use super::registers::Registers;
use super::resource::Resource;
use super::runtime::{NativeCode, RuntimeStack, Segment};
use super::waits::{Awaited, AwaitedFile, CpuLimit, OtherEnd};
use super::{Pid, Tick};

/// One thing seen. Times count from the start of the session.
#[derive(Debug)]
pub enum Observation {
    /// With a pid that is already known, this is an exec, and the earlier threads have ended.
    ProcessStarted {
        pid: Pid,
        parent: Pid,
        name: String,
        origin: Origin,
        time_ns: u64,
    },
    ProcessEnded {
        pid: Pid,
        time_ns: u64,
    },
    ThreadStarted {
        pid: Pid,
        tid: Pid,
        name: String,
        tick: Tick,
    },
    /// May come before the thread has started.
    ThreadCreated {
        tid: Pid,
        creator: Pid,
    },
    /// A command line or a title, with a zero between its words.
    Command {
        pid: Pid,
        tick: Tick,
        line: Vec<u8>,
    },
    ThreadRenamed {
        tid: Pid,
        name: String,
    },
    /// The thread has had a CPU, for the first time since the session or the interval began.
    ThreadRan {
        tid: Pid,
    },
    ThreadEnded {
        tid: Pid,
        tick: Tick,
    },
    /// All the executable mappings of a process, in address order, as one of its threads sees them.
    Maps {
        pid: Pid,
        tid: Pid,
        /// Never used for other mappings, of this or another process.
        version: u64,
        regions: Vec<Region>,
    },
    Snapshot(Snapshot),
    /// The holders' ids are not filled in. For each, the list has the thread that uses the file.
    OtherEnd(OtherEnd, Vec<Option<Pid>>),
    /// Nobody waits on the file any more.
    Unawaited(AwaitedFile),
    Woken(Woken),
    /// A dump has seen all of a process's threads, and wants its tasks too.
    TasksWanted {
        pid: Pid,
        tid: Pid,
    },
    Queued {
        tid: Pid,
        tick: Tick,
        periods: u32,
    },
    CpuLimit(CpuLimit),
    /// Every period before this tick has been sampled.
    Progress(Tick),
    Paused(Tick),
    /// One capture ends and the next begins at this tick.
    Interval(Tick),
    Counter {
        pid: Pid,
        time_ns: u64,
        kind: CounterKind,
        value: u64,
    },
    Mark(Mark),
    UnreadableMark,
    Warning(String),
    Costs(Box<Costs>),
}

/// A wait on a futex that has ended, and not by its timeout.
#[derive(Clone, Debug, PartialEq)]
pub struct Woken {
    pub waiter: Pid,
    pub ticks: Range<Tick>,
    pub waker: Option<Pid>,
    /// The waker's call was seen.
    pub is_seen: bool,
}

/// How a process came to be seen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Found,
    Fork,
    Exec,
}

/// A mapping.
#[derive(Clone, Debug, PartialEq)]
pub struct Region {
    pub range: Range<u64>,
    pub file_offset: u64,
    pub device: (u32, u32),
    /// 0 for anonymous memory.
    pub inode: u64,
    pub path: Vec<u8>,
}

/// A thread at one moment. It stands for every period from `since` until the next snapshot, and
/// replaces an earlier one with the same `since`.
#[derive(Debug)]
pub struct Snapshot {
    pub tid: Pid,
    pub since: Tick,
    pub wait: Wait,
    pub stack: Stack,
}

/// A thread's state, and what it waits for.
#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub state: State,
    /// The system call's name; empty outside one.
    pub call: String,
    pub resource: Resource,
    pub awaited: Option<Awaited>,
}

impl Wait {
    /// A state with no call.
    pub fn plain(state: State) -> Self {
        Self {
            state,
            call: String::new(),
            resource: Resource::Unknown,
            awaited: None,
        }
    }
}

/// The stack of a [`Snapshot`].
#[derive(Debug)]
pub enum Stack {
    Copied(Box<StackCopy>),
    /// As in the thread's previous snapshot.
    Unchanged,
    Missing(StackEnd),
}

/// What an unwinder needs.
#[derive(Clone, Debug)]
pub struct StackCopy {
    pub registers: Registers,
    /// Stretches of memory, each with its address.
    pub pieces: Vec<(u64, Vec<u8>)>,
    /// Return addresses inside the kernel, innermost first.
    pub kernel_frames: Vec<u64>,
    /// `None` if the process is not known to have a runtime.
    pub runtime: Option<RuntimeStack>,
    /// Nothing has checked that this is enough, so a [`Retake`] could do better.
    pub is_unchecked: bool,
    /// The kernel made it while the thread ran, so a runtime could not be asked.
    pub is_from_kernel: bool,
}

impl StackCopy {
    pub fn new(registers: Registers, pieces: Vec<(u64, Vec<u8>)>) -> Self {
        Self {
            registers,
            pieces,
            kernel_frames: Vec::new(),
            runtime: None,
            is_unchecked: false,
            is_from_kernel: false,
        }
    }

    pub fn segments(&self) -> &[Segment] {
        self.runtime.as_ref().map_or(&[], |it| &it.segments)
    }

    /// Of the pieces.
    pub fn size(&self) -> usize {
        self.pieces.iter().map(|(_, bytes)| bytes.len()).sum()
    }

    /// The bytes that it holds in all.
    pub fn weight(&self) -> usize {
        self.size() + (self.runtime.as_ref()).map_or(0, |it| size_of_val(&it.frames[..]))
    }
}

/// The word at `address` of a piece of memory that begins at `start`.
pub fn word_in((start, bytes): &(u64, Vec<u8>), address: u64) -> Option<u64> {
    let rest = bytes.get(address.checked_sub(*start)? as usize..)?;
    rest.first_chunk().copied().map(u64::from_le_bytes)
}

/// Asks the engine to take a snapshot again, because its stack was not whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retake {
    pub tid: Pid,
    pub since: Tick,
    /// It lacked memory that only a walk finds, such as another stack.
    pub needs_walk: bool,
}

/// Lets an engine find out what a stack needs without knowing how to unwind.
pub trait Prewalker: NativeCode + Send {
    /// Chooses the process that it answers for as [`NativeCode`].
    fn choose(&mut self, _pid: Pid) {}

    /// Walks with the tables that are already loaded, so that `memory` sees every word needed.
    /// `None` if a table or this version of the process's mappings wasn't ready.
    fn walk(
        &mut self,
        maps: (Pid, u64),
        registers: &Registers,
        segments: &[Segment],
        memory: &mut dyn Memory,
    ) -> Option<Prewalk>;
}

/// The outcome of [`Prewalker::walk`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prewalk {
    pub end: StackEnd,
    /// The root's sp, if the walk went straight up to it.
    pub top: Option<u64>,
    /// A hash of the frames, unless other registers could give other frames over the same stack.
    pub fingerprint: Option<u64>,
}

/// A target's memory, as an unwinder reads it.
pub trait Memory {
    /// A word of the stack, or the reason why it can't be had.
    fn word(&mut self, address: u64) -> Result<u64, StackEnd>;
    /// Up to `length` bytes of code from the live process.
    fn code(&mut self, address: u64, length: usize) -> Vec<u8>;
}
