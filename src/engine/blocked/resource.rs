//! Says what a blocked thread waits on, from its call's arguments.

use super::FutexThreads;
use crate::arch;
use crate::engine::calls::{self, Subject};
use crate::model::observation::Wait;
use crate::model::record::{LockKind, State};
use crate::model::resource::{OpenFile, Resource};
use crate::model::text::printable_bytes;
use crate::sys::memory::Remote;
use crate::sys::proc::{KernelEntry, Task};

pub const MOST_DESCRIPTORS_NAMED: usize = 3;
const LONGEST_PATH: usize = 256;

/// A member of a set of descriptors.
#[derive(Clone, Copy)]
pub struct Polled {
    pub fd: i32,
    pub reads: bool,
    pub writes: bool,
}

pub fn describe(
    task: Task,
    remote: Remote,
    state: State,
    entry: &KernelEntry,
    FutexThreads {
        lock,
        owner,
        joined,
        ..
    }: FutexThreads,
) -> Wait {
    let mut wait = Wait::plain(state);
    let Some((number, arguments)) = entry.call.filter(|_| wait.state != State::Stopped) else {
        return wait;
    };
    wait.call = arch::describe_call(number);
    if is_vfork(number, &arguments, remote) {
        // The kernel shows this as a disk wait.
        (wait.state, wait.call) = (State::Blocked, "vfork".to_owned());
    }
    wait.resource = match calls::traits(number).subject {
        Subject::Nothing => Resource::Unknown,
        Subject::Descriptor(at) => files(task, (vec![arguments[at] as i32], 1)),
        set @ (Subject::PollSet | Subject::SelectSet) => {
            let (members, count) = polled(set, remote, &arguments, MOST_DESCRIPTORS_NAMED);
            files(task, (members.iter().map(|it| it.fd).collect(), count))
        }
        Subject::Child(at) => child(task, number, &arguments, at),
        Subject::Futex => Resource::Futex {
            address: lock.as_ref().map_or(arguments[0], |lock| lock.address),
            kind: lock.as_ref().map_or(LockKind::Futex, |lock| lock.kind),
            name: lock.map(|lock| lock.name).unwrap_or_default(),
            owner,
            joined,
        },
        Subject::Path(at) => {
            let bytes = remote.bytes(arguments[at], LONGEST_PATH);
            let path = printable_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or(&[]));
            Resource::Files(vec![OpenFile::Path(path)])
        }
    };
    wait
}

/// From the letter that `/proc` gives.
pub fn plain_state(letter: u8) -> State {
    match letter {
        b'R' => State::Running,
        b'D' => State::DiskWait,
        b'T' | b't' => State::Stopped,
        _ => State::Blocked,
    }
}

fn is_vfork(number: i64, arguments: &[u64; 6], remote: Remote) -> bool {
    let flags = match number {
        libc::SYS_clone => arguments[0],
        libc::SYS_clone3 => remote.words(arguments[0]).map_or(0, |[flags]| flags),
        _ => return arch::call_name(number) == Some("vfork"),
    };
    flags & libc::CLONE_VFORK as u64 != 0
}

fn files(task: Task, (fds, count): (Vec<i32>, usize)) -> Resource {
    match count {
        ..=MOST_DESCRIPTORS_NAMED => Resource::Files(
            fds.into_iter()
                .map(|fd| task.descriptor(fd).name())
                .collect(),
        ),
        _ => Resource::ManyFiles(count),
    }
}

/// At most so many members of the set of a `poll` or a `select`, and how many it has.
pub fn polled(
    set: Subject,
    remote: Remote,
    arguments: &[u64; 6],
    most: usize,
) -> (Vec<Polled>, usize) {
    if set == Subject::PollSet {
        let count = arguments[1] as u32 as usize;
        let bytes = remote.bytes(arguments[0], count.min(most) * 8);
        let entries = bytes.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it));
        let members = entries.map(|entry| Polled {
            fd: entry as i32,
            reads: (entry >> 32) as i16 & libc::POLLIN != 0,
            writes: (entry >> 32) as i16 & libc::POLLOUT != 0,
        });
        return (members.filter(|it| it.fd >= 0).collect(), count);
    }
    let limit = (arguments[0] as u32 as usize).min(1024);
    let sets = [arguments[1], arguments[2]].map(|set| remote.bytes(set, limit.div_ceil(8)));
    let holds = |set: &Vec<u8>, fd: usize| set.get(fd / 8).is_some_and(|b| b >> (fd % 8) & 1 == 1);
    let members = (0..limit).map(|fd| Polled {
        fd: fd as i32,
        reads: holds(&sets[0], fd),
        writes: holds(&sets[1], fd),
    });
    let members = members.filter(|it| it.reads || it.writes);
    (members.clone().take(most).collect(), members.count())
}

fn child(task: Task, number: i64, arguments: &[u64; 6], at: usize) -> Resource {
    let id = arguments[at] as i32;
    match (number, arguments[0] as libc::idtype_t) {
        (libc::SYS_waitid, libc::P_PIDFD) => files(task, (vec![id], 1)),
        (libc::SYS_waitid, libc::P_PID) | (libc::SYS_wait4, _) if id > 0 => {
            Resource::Child(Some(id))
        }
        _ => Resource::Child(None),
    }
}
