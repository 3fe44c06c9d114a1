//! Says what a blocked thread waits on, from its call's arguments.

use super::calls::{self, Subject};
use crate::arch;
use crate::model::observation::Wait;
use crate::model::record::State;
use crate::model::text::printable_bytes;
use crate::sys::memory::Remote;
use crate::sys::proc::{Entry, Task};

const MOST_DESCRIPTORS_NAMED: usize = 3;
const LONGEST_PATH: usize = 256;

/// `state` is the letter that `/proc` gives.
pub fn describe(task: Task, remote: Remote, state: u8, entry: &Entry) -> Wait {
    let mut wait = Wait::plain(plain_state(state));
    let Some((number, arguments)) = entry.call.filter(|_| wait.state != State::Stopped) else {
        return wait;
    };
    wait.call = arch::describe_call(number);
    if is_vfork(&wait.call, &arguments, remote) {
        // The kernel shows this as a disk wait.
        (wait.state, wait.call) = (State::Blocked, "vfork".to_owned());
    }
    match calls::traits(number).subject {
        Subject::Nothing => {}
        Subject::Descriptor(at) => wait.target = descriptor(task, arguments[at] as i32),
        Subject::PollSet => wait.target = several(task, polled(remote, &arguments)),
        Subject::SelectSet => wait.target = several(task, selected(remote, &arguments)),
        Subject::Child(at) => wait.target = child(task, &wait.call, &arguments, at),
        Subject::Futex => wait.futex = Some(arguments[0]),
        Subject::Path(at) => {
            let bytes = remote.bytes(arguments[at], LONGEST_PATH);
            wait.target = printable_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or(&[]));
        }
    }
    wait
}

pub fn plain_state(letter: u8) -> State {
    match letter {
        b'R' => State::Running,
        b'D' => State::DiskWait,
        b'T' | b't' => State::Stopped,
        _ => State::Blocked,
    }
}

fn is_vfork(call: &str, arguments: &[u64; 6], remote: Remote) -> bool {
    let flags = match call {
        "clone" => arguments[0],
        "clone3" => remote.words(arguments[0]).map_or(0, |[flags]| flags),
        _ => return call == "vfork",
    };
    flags & libc::CLONE_VFORK as u64 != 0
}

fn descriptor(task: Task, fd: i32) -> String {
    match task.descriptor(fd) {
        Some(name) => match name.strip_prefix("anon_inode:") {
            Some(kind) => format!("{} (fd {fd})", kind.trim_matches(['[', ']'])),
            None => name,
        },
        None => format!("fd {fd}"),
    }
}

fn several(task: Task, (fds, count): (Vec<i32>, usize)) -> String {
    if count > MOST_DESCRIPTORS_NAMED {
        return format!("{count} descriptors");
    }
    let names: Vec<_> = fds.into_iter().map(|fd| descriptor(task, fd)).collect();
    names.join(", ")
}

fn polled(remote: Remote, arguments: &[u64; 6]) -> (Vec<i32>, usize) {
    let count = arguments[1] as u32 as usize;
    let bytes = remote.bytes(arguments[0], count.min(MOST_DESCRIPTORS_NAMED) * 8);
    let entries = bytes.as_chunks().0.iter();
    let fds = entries.map(|&entry| u64::from_le_bytes(entry) as i32);
    (fds.filter(|&fd| fd >= 0).collect(), count)
}

fn selected(remote: Remote, arguments: &[u64; 6]) -> (Vec<i32>, usize) {
    let limit = (arguments[0] as u32 as usize).min(1024);
    let sets = [arguments[1], arguments[2]].map(|set| remote.bytes(set, limit.div_ceil(8)));
    let holds = |set: &Vec<u8>, fd: usize| set.get(fd / 8).is_some_and(|b| b >> (fd % 8) & 1 == 1);
    let fds = (0..limit).filter(|&fd| sets.iter().any(|set| holds(set, fd)));
    let fds: Vec<i32> = fds.map(|fd| fd as i32).collect();
    let count = fds.len();
    (fds, count)
}

fn child(task: Task, call: &str, arguments: &[u64; 6], at: usize) -> String {
    let id = arguments[at] as i32;
    match (call, arguments[0] as libc::idtype_t) {
        ("waitid", libc::P_PIDFD) => descriptor(task, id),
        ("waitid", libc::P_PID) | ("wait4", _) if id > 0 => format!("child {id}"),
        _ => "any child".to_owned(),
    }
}
