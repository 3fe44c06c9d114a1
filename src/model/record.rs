//! What the recorder says about a job, one fact at a time.
//!
//! These types are also the schema of the capture file (docs/capture.md): a tag, once
//! released, keeps its meaning, and new facts get new tags. Ids start at 1, and 0 means none.
//! Times count from the start of the recording.

use prost::{Enumeration, Message, Oneof};

use super::runtime::Language;
use super::waits::{Awaited, CpuLimit, OtherEnd, Queued, Wake};
use super::{Pid, Tick};

/// One fact. A process or thread that is defined again has changed.
#[derive(Clone, PartialEq, Oneof)]
pub enum Record {
    #[prost(message, tag = "1")]
    Header(Header),
    #[prost(message, tag = "2")]
    Process(Process),
    #[prost(message, tag = "3")]
    Thread(Thread),
    #[prost(message, tag = "4")]
    Module(Module),
    #[prost(message, tag = "5")]
    Mapping(Mapping),
    #[prost(message, tag = "6")]
    Node(Node),
    #[prost(message, tag = "7")]
    Activity(Activity),
    #[prost(message, tag = "8")]
    Sample(Sample),
    /// Every thread's latest sample holds up to this tick.
    #[prost(uint32, tag = "9")]
    Progress(Tick),
    /// Sampling was switched off: every thread's latest sample ends at this tick.
    #[prost(uint32, tag = "10")]
    Pause(Tick),
    #[prost(message, tag = "11")]
    Counter(Counter),
    #[prost(message, tag = "12")]
    Mark(Mark),
    /// Something that the user should know, with its remedy.
    #[prost(string, tag = "13")]
    Warning(String),
    /// Replaces the costs recorded earlier.
    #[prost(message, boxed, tag = "14")]
    Costs(Box<Costs>),
    #[prost(message, tag = "15")]
    Name(Name),
    /// The recording is complete. Only names and `End` follow.
    #[prost(bool, tag = "16")]
    Stopped(bool),
    /// The file is complete.
    #[prost(bool, tag = "17")]
    End(bool),
    #[prost(message, tag = "18")]
    Command(Command),
    #[prost(message, tag = "19")]
    OtherEnd(OtherEnd),
    #[prost(message, tag = "20")]
    Wake(Wake),
    #[prost(message, tag = "21")]
    Queued(Queued),
    /// Replaces the one recorded earlier.
    #[prost(message, tag = "22")]
    CpuLimit(CpuLimit),
    #[prost(message, tag = "23")]
    Task(Task),
}

/// Where records go.
pub trait Sink {
    fn write(&mut self, record: Record);
}

/// How and when the recording was made.
#[derive(Clone, PartialEq, Message)]
pub struct Header {
    #[prost(string, tag = "1")]
    pub sampler_version: String,
    /// The command that was run, or a description of what was attached to.
    #[prost(string, tag = "2")]
    pub command: String,
    /// `x86_64` or `aarch64`.
    #[prost(string, tag = "3")]
    pub arch: String,
    /// `ptrace` or `perf`.
    #[prost(string, tag = "4")]
    pub engine: String,
    #[prost(uint64, tag = "5")]
    pub period_ns: u64,
    #[prost(uint64, tag = "6")]
    pub start_monotonic_ns: u64,
    #[prost(uint64, tag = "7")]
    pub start_unix_ns: u64,
    #[prost(uint32, tag = "8")]
    pub max_depth: u32,
}

/// Where the stacks of running threads come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Ptrace,
    Perf,
}

impl Engine {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ptrace => "ptrace",
            Self::Perf => "perf",
        }
    }
}

impl Header {
    pub fn known_engine(&self) -> Option<Engine> {
        let mut known = [Engine::Ptrace, Engine::Perf].into_iter();
        known.find(|engine| engine.name() == self.engine)
    }
}

/// One program in one process: an exec ends this and begins another with the same pid.
#[derive(Clone, PartialEq, Message)]
pub struct Process {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(int32, tag = "2")]
    pub pid: Pid,
    #[prost(int32, tag = "3")]
    pub parent_pid: Pid,
    #[prost(string, tag = "4")]
    pub name: String,
    #[prost(uint64, tag = "5")]
    pub start_ns: u64,
    #[prost(uint64, optional, tag = "6")]
    pub end_ns: Option<u64>,
}

/// From `tick` on, a process has this command line or title. Its first holds from its start.
#[derive(Clone, PartialEq, Message)]
pub struct Command {
    #[prost(uint32, tag = "1")]
    pub process: u32,
    #[prost(uint32, tag = "2")]
    pub tick: Tick,
    #[prost(string, repeated, tag = "3")]
    pub words: Vec<String>,
}

/// A thread of a [`Process`].
#[derive(Clone, PartialEq, Message)]
pub struct Thread {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(uint32, tag = "2")]
    pub process: u32,
    #[prost(int32, tag = "3")]
    pub tid: Pid,
    /// Applies to the samples that follow.
    #[prost(string, tag = "4")]
    pub name: String,
    #[prost(uint32, tag = "5")]
    pub start: Tick,
    #[prost(uint32, optional, tag = "6")]
    pub end: Option<Tick>,
    /// Whether it has had a CPU during the recording. A thread that never has is idle.
    #[prost(bool, tag = "7")]
    pub ran: bool,
    /// The thread that cloned or forked it; 0 if that is unknown or a main thread.
    #[prost(uint32, tag = "8")]
    pub creator: u32,
}

/// Something that holds code.
#[derive(Clone, PartialEq, Message)]
pub struct Module {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(enumeration = "ModuleKind", tag = "2")]
    pub kind: i32,
    /// As the target saw it, or a name in brackets such as `[vdso]`.
    #[prost(bytes, tag = "3")]
    pub path: Vec<u8>,
    #[prost(bytes, tag = "4")]
    pub build_id: Vec<u8>,
    /// With `modified_ns`, identifies a file that has no build id.
    #[prost(uint64, tag = "5")]
    pub size: u64,
    #[prost(uint64, tag = "6")]
    pub modified_ns: u64,
    /// That of the runtime whose frames or whose own code it holds.
    #[prost(enumeration = "Language", tag = "7")]
    pub language: i32,
}

/// Decides what an address in a [`Module`] means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Enumeration)]
#[repr(i32)]
pub enum ModuleKind {
    /// An ELF file or the vdso. Addresses are link-time addresses.
    Elf = 0,
    /// All the anonymous code of one process. Addresses are run-time addresses.
    Jit = 1,
    /// The kernel. Addresses are run-time addresses.
    Kernel = 2,
    /// A file that could not be read as ELF. Addresses are file offsets.
    Unreadable = 3,
    /// The frames of a runtime. An address is only a number, whose name is always recorded.
    Runtime = 4,
}

/// Where a process has a module's code.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Mapping {
    #[prost(uint32, tag = "1")]
    pub process: u32,
    #[prost(uint32, tag = "2")]
    pub module: u32,
    #[prost(uint64, tag = "3")]
    pub start: u64,
    #[prost(uint64, tag = "4")]
    pub end: u64,
    #[prost(uint64, tag = "5")]
    pub file_offset: u64,
    /// A run-time address is the module's address plus this, wrapping.
    #[prost(uint64, tag = "6")]
    pub bias: u64,
}

/// A frame, called by the frame `parent`. A stack is its innermost node.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Node {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(uint32, tag = "2")]
    pub parent: u32,
    #[prost(uint32, tag = "3")]
    pub module: u32,
    /// Inside the instruction that was executing: the pc, or a return address less one.
    #[prost(uint64, tag = "4")]
    pub address: u64,
}

/// What a thread was doing at the innermost end of its stack.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Activity {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(enumeration = "State", tag = "2")]
    pub state: i32,
    /// The system call that it waits in; empty outside one.
    #[prost(string, tag = "3")]
    pub call: String,
    /// What it waits on, such as `pipe:[4711]` or `child 1234`, or the class of a Java lock; empty if unknown.
    #[prost(string, tag = "4")]
    pub target: String,
    #[prost(message, optional, tag = "5")]
    pub lock: Option<Lock>,
    #[prost(message, optional, tag = "6")]
    pub awaited: Option<Awaited>,
}

/// A thread's scheduling state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Enumeration)]
#[repr(i32)]
pub enum State {
    /// On a CPU, or waiting for one.
    Running = 0,
    Blocked = 1,
    DiskWait = 2,
    Stopped = 3,
    /// Running in the kernel, with no stack to be had: the perf engine may not sample there, or
    /// the thread is exiting.
    Kernel = 4,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running | Self::Kernel => "running",
            Self::Blocked => "blocked",
            Self::DiskWait => "disk wait",
            Self::Stopped => "stopped",
        }
    }

    pub fn is_running(self) -> bool {
        matches!(self, Self::Running | Self::Kernel)
    }
}

/// The futex word that a thread waits on.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
pub struct Lock {
    /// The run-time address.
    #[prost(uint64, tag = "1")]
    pub address: u64,
    /// The module whose data holds it, if it is a global.
    #[prost(uint32, tag = "2")]
    pub module: u32,
    #[prost(uint64, tag = "3")]
    pub module_address: u64,
    /// The thread that holds it, if the memory there is laid out like a held pthread mutex.
    /// Certain only if the waiter's stack also shows a call that locks a pthread mutex.
    #[prost(uint32, tag = "4")]
    pub owner: u32,
    /// The thread whose end the kernel will announce on this word.
    #[prost(uint32, tag = "5")]
    pub joined: u32,
    /// Of a runtime's own lock, the owner is certain.
    #[prost(enumeration = "LockKind", tag = "6")]
    pub kind: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Enumeration)]
#[repr(i32)]
pub enum LockKind {
    Futex = 0,
    /// Python's global interpreter lock.
    Gil = 1,
    /// That of a Java object.
    Monitor = 2,
    /// A lock of `java.util.concurrent`.
    Synchronizer = 3,
    /// With this and the next, the JVM has stopped all its threads. They have no owner.
    Safepoint = 4,
    Collection = 5,
    /// Ruby's global VM lock.
    Gvl = 6,
}

impl LockKind {
    pub fn name(self) -> Option<&'static str> {
        match self {
            Self::Futex => None,
            Self::Gil => Some("GIL"),
            Self::Gvl => Some("GVL"),
            Self::Monitor => Some("monitor"),
            Self::Synchronizer => Some("lock"),
            Self::Safepoint => Some("safepoint"),
            Self::Collection => Some("garbage collection"),
        }
    }

    /// Whether its waiters only try again when they time out.
    pub fn is_endless(self) -> bool {
        matches!(self, Self::Gil | Self::Gvl | Self::Monitor)
    }
}

/// A coroutine that was suspended when a dump was taken.
#[derive(Clone, PartialEq, Message)]
pub struct Task {
    #[prost(uint32, tag = "1")]
    pub process: u32,
    #[prost(string, tag = "2")]
    pub name: String,
    /// Another task's name, or a type's; empty if it is ready to go on.
    #[prost(string, tag = "3")]
    pub awaits: String,
    #[prost(uint32, tag = "4")]
    pub node: u32,
    #[prost(enumeration = "StackEnd", tag = "5")]
    pub end: i32,
    /// It stands for so many that are alike, and has the name of the first.
    #[prost(uint32, tag = "6")]
    pub count: u32,
    /// The longest wait among them has lasted at least this long.
    #[prost(uint64, tag = "7")]
    pub waited_ns: u64,
    /// The node of the statement that started them.
    #[prost(uint32, tag = "8")]
    pub creator: u32,
    #[prost(enumeration = "Language", tag = "9")]
    pub language: i32,
}

/// From `tick` until its next sample, a pause or its end, the thread has this stack.
/// A later sample with the same tick replaces this one.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Sample {
    #[prost(uint32, tag = "1")]
    pub thread: u32,
    #[prost(uint32, tag = "2")]
    pub tick: Tick,
    #[prost(uint32, tag = "3")]
    pub node: u32,
    /// A [`StackEnd`]. A value from a later release reads as `StackEnd::Other`.
    #[prost(int32, tag = "4")]
    pub end: i32,
    #[prost(uint32, tag = "5")]
    pub activity: u32,
}

/// The outermost frame of a stack that was too deep to keep whole.
pub const TRUNCATED: &str = "[truncated]";

/// Why a stack has no further frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Enumeration)]
#[repr(i32)]
pub enum StackEnd {
    Root = 0,
    Truncated = 1,
    NoUnwindInfo = 2,
    BadUnwindInfo = 3,
    UnknownRegister = 4,
    UnreadableStack = 5,
    StackNotCopied = 6,
    BadReturnAddress = 7,
    UnknownCode = 8,
    Loop = 9,
    DidNotStop = 10,
    Unsupported = 11,
    NotSampled = 12,
    Dropped = 13,
    Damaged = 14,
    Other = 15,
    Spared = 16,
    MaybeInTransfer = 17,
    RuntimeTruncated = 18,
    RuntimeNotRead = 19,
    RuntimeTorn = 20,
    BetweenLooks = 21,
}

impl StackEnd {
    /// The reason that follows "unwind error: ", if this is an error.
    pub fn error(self) -> Option<&'static str> {
        Some(match self {
            Self::Root | Self::Truncated | Self::RuntimeTruncated => return None,
            Self::NoUnwindInfo => "no unwind info",
            Self::BadUnwindInfo => "bad unwind info",
            Self::UnknownRegister => "register unknown without a stop",
            Self::UnreadableStack => "stack not readable",
            Self::StackNotCopied => "stack outran the copy",
            Self::BadReturnAddress => "bad return address",
            Self::UnknownCode => "pc in no mapping",
            Self::Loop => "stack loops",
            Self::DidNotStop => "thread did not stop",
            Self::Unsupported => "32-bit process",
            Self::NotSampled => "not sampled",
            Self::Dropped => "sample dropped",
            Self::Damaged => "capture damaged",
            Self::Other => "unknown reason",
            Self::Spared => "spared a stop",
            Self::MaybeInTransfer => "a stop might cut a transfer",
            Self::RuntimeNotRead => "runtime frames not read",
            Self::RuntimeTorn => "runtime frames torn",
            Self::BetweenLooks => "ran between two looks",
        })
    }

    /// Whether only a runtime's frames are missing.
    pub fn is_of_runtime(self) -> bool {
        matches!(
            self,
            Self::RuntimeTruncated | Self::RuntimeNotRead | Self::RuntimeTorn
        )
    }

    /// The outermost frame that marks this end.
    pub fn marker(self) -> Option<String> {
        match self.error() {
            Some(reason) => Some(format!("[unwind error: {reason}]")),
            None => (self != Self::Root).then(|| TRUNCATED.to_owned()),
        }
    }
}

/// A new value of one of a process's counters.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Counter {
    #[prost(uint32, tag = "1")]
    pub process: u32,
    #[prost(uint64, tag = "2")]
    pub time_ns: u64,
    #[prost(enumeration = "CounterKind", tag = "3")]
    pub kind: i32,
    #[prost(uint64, tag = "4")]
    pub value: u64,
}

/// Resident memory and threads are levels; the others are totals since the process began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Enumeration)]
#[repr(i32)]
pub enum CounterKind {
    CpuNs = 0,
    ResidentBytes = 1,
    PageFaults = 2,
    BytesRead = 3,
    BytesWritten = 4,
    Threads = 5,
}

/// A named instant or interval.
#[derive(Clone, PartialEq, Message)]
pub struct Mark {
    /// 0 for a mark that belongs to the whole job.
    #[prost(uint32, tag = "1")]
    pub process: u32,
    #[prost(uint64, tag = "2")]
    pub start_ns: u64,
    /// Equal to `start_ns` for an instant.
    #[prost(uint64, tag = "3")]
    pub end_ns: u64,
    /// `fork`, `exec`, `exit`, `paused`, or the program's own text.
    #[prost(string, tag = "4")]
    pub name: String,
}

impl Mark {
    pub const FORK: &str = "fork";
    pub const EXEC: &str = "exec";
    pub const EXIT: &str = "exit";

    /// Whether it says only what the tree of processes says too.
    pub fn is_of_process_tree(&self) -> bool {
        self.process != 0 && [Self::FORK, Self::EXEC, Self::EXIT].contains(&self.name.as_str())
    }
}

/// What sampling has cost and lost since the capture began.
#[derive(Clone, PartialEq, Message)]
pub struct Costs {
    #[prost(uint64, tag = "1")]
    pub ticks: u64,
    /// Periods that passed without a tick. The samples before them stand for them.
    #[prost(uint64, tag = "2")]
    pub missed_ticks: u64,
    #[prost(uint64, tag = "3")]
    pub stops: u64,
    #[prost(uint64, tag = "4")]
    pub pause_median_ns: u64,
    #[prost(uint64, tag = "5")]
    pub pause_p99_ns: u64,
    #[prost(uint64, tag = "6")]
    pub pause_longest_ns: u64,
    /// Snapshots whose stack was dropped because the recorder was behind.
    #[prost(uint64, tag = "7")]
    pub dropped_stacks: u64,
    /// System calls that a stop is known to have cut short.
    #[prost(uint64, tag = "8")]
    pub cut_transfers: u64,
    #[prost(uint64, tag = "9")]
    pub unreadable_marks: u64,
    #[prost(uint64, tag = "10")]
    pub sampler_cpu_ns: u64,
    #[prost(message, repeated, tag = "11")]
    pub rings: Vec<RingCosts>,
    #[prost(message, repeated, tag = "12")]
    pub disturbances: Vec<Disturbance>,
    /// The most ticks that passed, on average, between two looks at a thread that mostly sleeps.
    #[prost(uint64, tag = "13")]
    pub longest_stride: u64,
    /// The frames of the deepest among a few cut stacks that were walked to their ends.
    #[prost(uint32, tag = "14")]
    pub deepest_stack: u32,
}

/// Calls of one name whose result tracing was seen to change in one way.
#[derive(Clone, PartialEq, Message)]
pub struct Disturbance {
    #[prost(enumeration = "DisturbanceKind", tag = "1")]
    pub kind: i32,
    #[prost(string, tag = "2")]
    pub call: String,
    #[prost(uint64, tag = "3")]
    pub count: u64,
    /// The first process that it happened to.
    #[prost(int32, tag = "4")]
    pub pid: Pid,
    #[prost(string, tag = "5")]
    pub process_name: String,
}

/// What happened to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum DisturbanceKind {
    /// It failed with EINTR, and can't safely be made again.
    Failed = 0,
    /// It failed with EINTR a second time, and has a timeout that a restart would renew.
    FailedAgain = 1,
    CutByStop = 2,
    CutByIgnoredSignal = 3,
}

/// The losses of one CPU's perf ring.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct RingCosts {
    #[prost(uint32, tag = "1")]
    pub cpu: u32,
    #[prost(uint64, tag = "2")]
    pub lost_records: u64,
    #[prost(uint64, tag = "3")]
    pub throttles: u64,
    #[prost(uint64, tag = "4")]
    pub peak_bytes: u64,
    #[prost(uint64, tag = "5")]
    pub size_bytes: u64,
}

/// What is at one address of a module: code, or the variable that is a [`Lock`].
#[derive(Clone, PartialEq, Message)]
pub struct Name {
    #[prost(uint32, tag = "1")]
    pub module: u32,
    #[prost(uint64, tag = "2")]
    pub address: u64,
    /// The machine function, then each function inlined into the one before. Never empty.
    #[prost(message, repeated, tag = "3")]
    pub symbols: Vec<Symbol>,
    /// No name was found: the one symbol is a stand-in such as `libz.so.1+0x3a40`.
    #[prost(bool, tag = "4")]
    pub nameless: bool,
    /// If the machine function's code serves several, which its name lists: all of those. The
    /// first is the one that the place in the source belongs to.
    #[prost(string, repeated, tag = "5")]
    pub folded: Vec<String>,
    /// If the call at this address led to such code: the function that it names. Empty if unknown.
    #[prost(string, tag = "6")]
    pub callee: String,
    /// A runtime has generated the code for its own purposes.
    #[prost(bool, tag = "7")]
    pub is_stub: bool,
}

/// A function, and the place in it that was executing.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Symbol {
    /// Demangled and short.
    #[prost(string, tag = "1")]
    pub name: String,
    /// Empty if unknown.
    #[prost(string, tag = "2")]
    pub file: String,
    /// 0 if unknown.
    #[prost(uint32, tag = "3")]
    pub line: u32,
}

impl Symbol {
    /// Such as `Cart.total (shop.py)`.
    pub fn in_script(function: &str, file: String, line: u32) -> Self {
        let short = file
            .rsplit('/')
            .next()
            .filter(|_| !file.starts_with("node:"));
        let name = match file.is_empty() {
            true => function.to_owned(),
            false => format!("{function} ({})", short.unwrap_or(&file)),
        };
        Self { name, file, line }
    }

    /// Such as `Cart.total (shop.py:31)`.
    pub fn with_line(&self) -> String {
        let (name, line) = (&self.name, self.line);
        let short = self.file.rsplit('/').next().unwrap_or_default();
        match name
            .strip_suffix(')')
            .filter(|it| it.ends_with(short) && it.contains(" ("))
        {
            Some(start) if !short.is_empty() => format!("{start}:{line})"),
            _ => format!("{name} ({short}:{line})"),
        }
    }
}

impl Lock {
    /// Where, in its module, the pthread condition variable begins if this is one's word: by glibc
    /// 2.41 and later, then by earlier ones. Last comes the pair of words that it takes in turn.
    pub fn condition_addresses(&self) -> [u64; 3] {
        [0x20, 0x28, 0].map(|offset| (self.module_address & !7).wrapping_sub(offset))
    }
}
