//! Judges a call by its arguments: whether a stop could cut it short, and whether one has.

use crate::arch::Call;
use crate::engine::calls::{self, Cut, Length};
use crate::model::resource::OpenFile;
use crate::sys::descriptor::{Descriptor, FileKind};
use crate::sys::memory::Remote;
use crate::sys::proc::Task;
use crate::sys::socket::Socket;

/// A pipe takes this much whole or not at all, and devices make it up in one go.
pub const PAGE: u64 = 4096;
/// A write that is no longer than this sleeps only if its reader has fallen behind.
const PIPE_CAPACITY: u64 = 64 << 10;
/// No call moves more than this.
const LARGEST_TRANSFER: u64 = 0x7fff_f000;
const TERMINALS: [&str; 3] = ["/dev/tty", "/dev/pts/", "/dev/console"];

/// What a stop could do to a call that is under way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Risk {
    None,
    /// It could cut a transfer of at most a page, of which programs make very many.
    Small,
    Large,
}

/// What a stop has done to a transfer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shortfall {
    /// It has only filled a part of its buffer, which took about so many nanoseconds.
    Repeatable(u64),
    Final,
}

/// One call of one thread.
pub struct Transfer {
    task: Task,
    call: Call,
    cut: Cut,
}

impl Transfer {
    pub fn of(task: Task, call: Call) -> Self {
        let cut = calls::traits(call.number).cut;
        Self { task, call, cut }
    }

    /// Whether a call that is about to be made would probably be cut by a stop during it.
    pub fn is_large(&self) -> bool {
        match self.cut {
            Cut::Whole | Cut::Read(_) | Cut::Random => false,
            _ if self.length() <= PIPE_CAPACITY => false,
            Cut::Events(_) | Cut::Submit => true,
            Cut::Splice { .. } => self.would_wait(),
            _ => !self.is_on_storage() && self.would_wait(),
        }
    }

    pub fn write_length(&self) -> Option<u64> {
        matches!(self.cut, Cut::Write(..)).then(|| self.length())
    }

    /// For a call in which a thread sleeps. A wait for a disk is not interruptible.
    pub fn risk_asleep(&self, is_interruptible: bool) -> Risk {
        match (self.cut, self.length()) {
            (Cut::Whole | Cut::Random, _) | (_, 0..=1) => Risk::None,
            (Cut::Splice { .. }, length) if length > PAGE => Risk::Large,
            _ if !is_interruptible => Risk::None,
            // FUSE splits a large read into several requests.
            (Cut::Read(_), PIPE_CAPACITY..) if self.is_on_storage() => Risk::Large,
            (Cut::Read(_), _) => Risk::None,
            (_, ..=PAGE) if self.descriptor().kind() == Some(FileKind::Pipe) => Risk::None,
            (_, ..=PAGE) => Risk::Small,
            _ => Risk::Large,
        }
    }

    /// Whether a read that is asleep may hold some bytes while it waits for more. A terminal's may
    /// also have a timer, which a stop would start afresh.
    pub fn is_gathering(&self) -> bool {
        let is_read = matches!(self.cut, Cut::Read(_) | Cut::Receive(..));
        match is_read.then(|| self.descriptor().name()) {
            Some(OpenFile::Path(path)) => TERMINALS.iter().any(|start| path.starts_with(start)),
            Some(OpenFile::Socket(_)) => {
                let socket = Socket::borrow(self.task, self.descriptor().number);
                socket.and_then(|it| it.low_water_mark()) != Ok(1)
            }
            _ => false,
        }
    }

    /// For a call that has returned: whether it did less than it was asked to. This doesn't need
    /// the first argument, and rules out most calls without a look at the process.
    pub fn is_short(&self) -> bool {
        let Ok(moved @ 1..LARGEST_TRANSFER) = u64::try_from(self.call.result) else {
            return false;
        };
        match self.cut {
            Cut::Whole | Cut::Messages | Cut::Events(_) | Cut::Submit => false,
            Cut::Read(_) | Cut::Random => moved.is_multiple_of(64) && moved < self.length(),
            _ => moved < self.length(),
        }
    }

    /// For a short transfer: whether it would have moved more without a stop.
    pub fn shortfall(&self) -> Option<Shortfall> {
        let moved = self.call.result as u64;
        let is_cut = match (self.cut, self.descriptor().kind()) {
            (Cut::Random, _) | (Cut::Read(_), Some(FileKind::Random)) => {
                return Some(Shortfall::Repeatable(moved * 2));
            }
            (Cut::Read(_), Some(FileKind::Zero)) => return Some(Shortfall::Repeatable(moved / 32)),
            (Cut::Read(_), _) => false,
            (Cut::Splice { from, .. }, _) => self.has_input_left(from) && self.would_wait(),
            _ => self.would_wait(),
        };
        is_cut.then_some(Shortfall::Final)
    }

    /// The bytes that the call would wait for. A call that counts in something else has a page
    /// if it is usually made with little to do, and is endless otherwise.
    fn length(&self) -> u64 {
        let arguments = self.call.arguments;
        let length = match self.cut {
            Cut::Write(length, _) | Cut::Read(length) => length,
            Cut::Receive(length, flags) if self.has_flag(flags, libc::MSG_WAITALL) => length,
            Cut::Random => return arguments[1],
            Cut::Splice { length, .. } => return arguments[length],
            Cut::Messages if arguments[2] as u32 > 1 => return PAGE,
            Cut::Events(least) if arguments[least] > 1 => return u64::MAX,
            Cut::Submit if arguments[1] as u32 > 0 && arguments[2] as u32 > 0 => return u64::MAX,
            _ => return 0,
        };
        let remote = Remote::of(self.task.tid);
        match length {
            Length::Count => arguments[2],
            Length::Vector => total(remote, arguments[1], arguments[2]),
            Length::Message => (remote.words(arguments[1]))
                .map_or(0, |[_, _, parts, count]| total(remote, parts, count)),
        }
    }

    pub fn descriptor(&self) -> Descriptor {
        match self.cut {
            Cut::Splice { to, .. } => self.descriptor_in(to),
            _ => self.descriptor_in(0),
        }
    }

    fn descriptor_in(&self, argument: usize) -> Descriptor {
        self.task.descriptor(self.call.arguments[argument] as i32)
    }

    fn is_on_storage(&self) -> bool {
        let kind = self.descriptor().kind();
        matches!(kind, Some(FileKind::Regular { .. } | FileKind::Null))
    }

    fn has_flag(&self, argument: usize, flag: i32) -> bool {
        self.call.arguments[argument] as i32 & flag != 0
    }

    fn would_wait(&self) -> bool {
        let is_told_not_to = matches!(
            self.cut,
            Cut::Write(_, Some(flags)) | Cut::Receive(_, flags)
                if self.has_flag(flags, libc::MSG_DONTWAIT)
        );
        !is_told_not_to && !self.descriptor().is_nonblocking()
    }

    /// Only a file's end can be known, and `splice` stops when its pipe is full in any case.
    fn has_input_left(&self, from: usize) -> bool {
        let input = self.descriptor_in(from);
        let position = match self.call.arguments[from + 1] {
            0 => input.position(),
            address => (Remote::of(self.task.tid).words(address)).map(|[offset]| offset),
        };
        let is_left = |size| position.is_some_and(|position| position < size);
        matches!(input.kind(), Some(FileKind::Regular { size }) if is_left(size))
            && self.descriptor().kind() != Some(FileKind::Pipe)
    }
}

/// The sum of the lengths in an array of `iovec`.
fn total(remote: Remote, address: u64, count: u64) -> u64 {
    let bytes = remote.bytes(address, count.min(1024) as usize * 16);
    let lengths = bytes.as_chunks().0.iter().skip(1).step_by(2);
    lengths.fold(0, |sum, &length| {
        sum.saturating_add(u64::from_le_bytes(length))
    })
}
