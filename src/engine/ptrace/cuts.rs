//! Notices a transfer that a stop has cut short.

use super::event::Event;
use crate::arch::Call;
use crate::engine::calls::{self, Cut};
use crate::engine::job::Job;
use crate::model::Pid;
use crate::sys::memory::Remote;
use crate::sys::proc::Task;
use crate::sys::socket::Socket;

/// Pipes and sockets take this much whole or not at all, and devices make it up in one go.
const PAGE: u64 = 4096;
/// No call moves more than this.
const LARGEST_TRANSFER: u64 = 0x7fff_f000;
const ENDLESS_DEVICES: [&str; 3] = ["/dev/zero", "/dev/urandom", "/dev/random"];
const TERMINALS: [&str; 3] = ["/dev/tty", "/dev/pts/", "/dev/console"];

const CUT: &str = "a stop cut a large read or write in {} short; use --guard-calls to prevent that";
const CUT_BY_SIGNAL: &str = "an ignored signal cut a read or write in {} short, as it does when \
    traced even with --guard-calls; use --engine perf to prevent that";
const CUT_THOUGH_GUARDED: &str = "the first stop cut a large read or write in {} short, before \
    --guard-calls took effect; use --engine perf to prevent that";

/// Counts a cut, and warns of the first of each kind.
pub fn note(job: &mut Job, pid: Pid, event: Event) {
    job.costs.cut_transfers += 1;
    let text = match event {
        Event::Signal(_) => CUT_BY_SIGNAL,
        _ if job.settings.guard_calls => CUT_THOUGH_GUARDED,
        _ => CUT,
    };
    job.warn(text, pid, text);
}

/// Whether a read that is asleep may hold some bytes while it waits for more. A terminal's may also
/// have a timer, which a stop would start afresh.
pub fn is_gathering(task: Task, call: &Call) -> bool {
    let fd = call.arguments[0] as i32;
    let is_read = matches!(calls::traits(call.number).cut, Cut::Read | Cut::Receive(_));
    let name = is_read
        .then(|| task.descriptor(fd))
        .flatten()
        .unwrap_or_default();
    TERMINALS.iter().any(|start| name.starts_with(start))
        || name.starts_with("socket:")
            && Socket::borrow(task.pid, fd).and_then(|it| it.low_water_mark()) != Ok(1)
}

/// A first test, which needs neither the call's first argument nor a look at the process.
pub fn may_be_cut(call: &Call) -> bool {
    let Ok(moved @ 1..) = u64::try_from(call.result) else {
        return false;
    };
    match calls::traits(call.number).cut {
        Cut::Write(_) => moved < call.arguments[2],
        Cut::Read => moved < call.arguments[2] && moved.is_multiple_of(64),
        Cut::Receive(flags) => call.arguments[flags] as i32 & libc::MSG_WAITALL != 0,
        Cut::WriteVector | Cut::WriteMessage | Cut::Random => true,
        Cut::Whole | Cut::Above(..) | Cut::Unseen => false,
    }
}

/// Whether a call that has just returned would have moved more without the stop.
pub fn was_cut(task: Task, call: &Call) -> bool {
    let (arguments, remote) = (call.arguments, Remote::of(task.tid));
    let (fd, Ok(moved @ 1..LARGEST_TRANSFER)) = (arguments[0] as i32, u64::try_from(call.result))
    else {
        return false;
    };
    let is_short = |asked: u64| moved < asked && asked > PAGE;
    let has_flag = |at: usize, flag| arguments[at] as i32 & flag != 0;
    let would_wait = |flags: Option<usize>| {
        !flags.is_some_and(|at| has_flag(at, libc::MSG_DONTWAIT))
            && (task.descriptor_flags(fd)).is_some_and(|flags| flags & libc::O_NONBLOCK == 0)
    };
    match calls::traits(call.number).cut {
        Cut::Write(flags) => is_short(arguments[2]) && would_wait(flags),
        Cut::WriteVector => is_short(total(remote, arguments[1], arguments[2])) && would_wait(None),
        Cut::WriteMessage => {
            let message = remote.words(arguments[1]);
            message.is_some_and(|[_, _, parts, count]| is_short(total(remote, parts, count)))
                && would_wait(Some(2))
        }
        Cut::Read => {
            is_short(arguments[2])
                && moved.is_multiple_of(64)
                && (task.descriptor(fd)).is_some_and(|name| ENDLESS_DEVICES.contains(&&*name))
        }
        Cut::Random => is_short(arguments[1]),
        Cut::Receive(flags) => {
            call.number == libc::SYS_recvfrom
                && has_flag(flags, libc::MSG_WAITALL)
                && moved < arguments[2]
                && would_wait(Some(flags))
        }
        Cut::Whole | Cut::Above(..) | Cut::Unseen => false,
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
