//! What a capture says about who can end a wait. Part of its schema, as `record` is.

use prost::{Enumeration, Message};

use super::{Pid, Tick};

/// A parent that wakes within so many ticks of a child's end has woken for that.
pub const CHILD_NOTICE: Tick = 3;

/// What can end a blocked call. A futex has only its timeout here.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Awaited {
    /// Any one of these. Of a large set, only pipes and the connections that this side has made.
    #[prost(message, repeated, tag = "1")]
    pub files: Vec<AwaitedFile>,
    /// The call takes a set of descriptors, most of which may be of no interest now.
    #[prost(bool, tag = "2")]
    pub is_set: bool,
    /// Something that is not listed can end it too, or might.
    #[prost(bool, tag = "3")]
    pub has_other_sources: bool,
    #[prost(bool, tag = "4")]
    pub has_timeout: bool,
    /// It waits for new connections, or its set has accepted ones.
    #[prost(bool, tag = "5")]
    pub is_serving: bool,
    #[prost(enumeration = "ChildWait", tag = "6")]
    pub children: i32,
    /// The one child that it waits for, as the waiter's pid namespace numbers it; 0 for any.
    #[prost(int32, tag = "7")]
    pub child: Pid,
}

/// What a child's end does to a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Enumeration)]
#[repr(i32)]
pub enum ChildWait {
    Nothing = 0,
    /// `wait4` and `waitid`.
    Reaps = 1,
    /// The call waits for signals.
    AwaitsSignal = 2,
    /// It may end it, through a pidfd, a signalfd or a handler.
    Polls = 3,
}

/// A file, a pipe or a socket, as `stat` identifies it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
pub struct FileId {
    /// The major number, shifted left by 20, and the minor number.
    #[prost(uint64, tag = "1")]
    pub device: u64,
    #[prost(uint64, tag = "2")]
    pub inode: u64,
}

/// One way of waiting on one file.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
pub struct AwaitedFile {
    #[prost(enumeration = "FileWait", tag = "1")]
    pub kind: i32,
    #[prost(message, required, tag = "2")]
    pub id: FileId,
    /// For a lock, whose holders depend on what is asked for: the waiting thread's tid.
    #[prost(int32, tag = "3")]
    pub waiter: Pid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Enumeration)]
#[repr(i32)]
pub enum FileWait {
    Unknown = 0,
    PipeRead = 1,
    PipeWrite = 2,
    SocketRead = 3,
    SocketWrite = 4,
    Lock = 5,
}

impl AwaitedFile {
    pub fn new(kind: FileWait, id: FileId) -> Self {
        let (kind, waiter) = (kind.into(), 0);
        Self { kind, id, waiter }
    }

    /// Whether the waiter has something to do that it can't get on with, rather than nothing to do.
    pub fn waits_for_holder(&self) -> bool {
        !matches!(self.kind(), FileWait::PipeRead | FileWait::SocketRead)
    }

    pub fn is_socket(&self) -> bool {
        matches!(self.kind(), FileWait::SocketRead | FileWait::SocketWrite)
    }
}

/// From `tick` on, who can end a wait on a file. The first to have holders speaks for the time
/// before it too.
#[derive(Clone, PartialEq, Message)]
pub struct OtherEnd {
    #[prost(message, required, tag = "1")]
    pub file: AwaitedFile,
    #[prost(uint32, tag = "2")]
    pub tick: Tick,
    /// The address of a connection's server, or the path of a FIFO or a locked file.
    #[prost(string, tag = "3")]
    pub name: String,
    /// Of a socket, such as `tcp 127.0.0.1:40000 -> 127.0.0.1:5432`.
    #[prost(string, tag = "4")]
    pub addresses: String,
    /// That of the waiter's own socket.
    #[prost(enumeration = "SocketRole", tag = "5")]
    pub role: i32,
    /// What the holders have open, if it is on this machine.
    #[prost(message, optional, tag = "6")]
    pub peer: Option<FileId>,
    #[prost(message, repeated, tag = "7")]
    pub holders: Vec<Holder>,
    /// There are too many to list.
    #[prost(bool, tag = "8")]
    pub has_more_holders: bool,
    /// The connection has not been accepted, so the peer is the listener.
    #[prost(bool, tag = "9")]
    pub is_pending: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Enumeration)]
#[repr(i32)]
pub enum SocketRole {
    /// One of a pair, or no socket.
    None = 0,
    Client = 1,
    Accepted = 2,
    Listening = 3,
}

/// A process that has the other end open, or holds the lock.
#[derive(Clone, PartialEq, Message)]
pub struct Holder {
    #[prost(int32, tag = "1")]
    pub pid: Pid,
    /// 0 for one that is not a target.
    #[prost(uint32, tag = "2")]
    pub process: u32,
    /// Only for one that is not a target.
    #[prost(string, tag = "3")]
    pub name: String,
    /// Its thread that last made a call on the file; 0 if none was seen to.
    #[prost(uint32, tag = "4")]
    pub user: u32,
}

/// A thread's wait on a futex ended by `tick`, and not by its timeout.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Wake {
    #[prost(uint32, tag = "1")]
    pub waiter: u32,
    /// The wait's first tick.
    #[prost(uint32, tag = "2")]
    pub since: Tick,
    #[prost(uint32, tag = "3")]
    pub tick: Tick,
    /// 0 if unknown.
    #[prost(uint32, tag = "4")]
    pub waker: u32,
    /// The waker's call was seen. Otherwise nobody else could well have made it.
    #[prost(bool, tag = "5")]
    pub is_seen: bool,
}

/// By the kernel's account, a thread has waited for a CPU for so many more periods.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Queued {
    #[prost(uint32, tag = "1")]
    pub thread: u32,
    #[prost(uint32, tag = "2")]
    pub tick: Tick,
    #[prost(uint32, tag = "3")]
    pub periods: u32,
}

/// What the latest thread to wait for a CPU was allowed.
#[derive(Clone, PartialEq, Message)]
pub struct CpuLimit {
    /// In its affinity mask.
    #[prost(uint32, tag = "1")]
    pub cpus: u32,
    /// In thousandths of a CPU, if a cgroup's quota has been seen to throttle it; otherwise 0.
    #[prost(uint64, tag = "2")]
    pub quota: u64,
    /// The folder of that cgroup.
    #[prost(string, tag = "3")]
    pub cgroup: String,
}
