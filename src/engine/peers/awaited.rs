//! Reads from a blocked call's arguments what can end it.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Peers;
use super::file_locks::FileLock;
use crate::arch;
use crate::engine::blocked::{MOST_DESCRIPTORS_NAMED, Polled, polled};
use crate::engine::calls::{self, Cut, Subject};
use crate::model::Pid;
use crate::model::waits::{Awaited, AwaitedFile, ChildWait, FileId, FileWait, SocketRole};
use crate::sys::budget::Budget;
use crate::sys::clock::{self, MILLISECOND};
use crate::sys::descriptor::{Descriptor, FileKind};
use crate::sys::futex::FutexCall;
use crate::sys::memory::Remote;
use crate::sys::proc::Task;
use crate::sys::socket::Socket;

/// Of a set, so many files are kept, and so many of `poll`'s and `select`'s are looked at.
const MOST_FILES: usize = 32;
const MOST_POLLED: usize = 64;
/// Reading an epoll set holds up its owner, so a large one is believed for this many times as long.
const REUSE_FACTOR: u64 = 500;
const SMALL_SET: usize = 8;

/// What is kept between looks at sets.
pub struct Sets {
    /// By process and descriptor, with the time until which each is believed.
    epolls: FxHashMap<(Pid, i32), (Awaited, u64)>,
    budget: Budget,
}

struct Member {
    polled: Polled,
    identity: Option<(FileKind, FileId)>,
}

impl Sets {
    pub fn new(budget: Budget) -> Self {
        Self {
            epolls: FxHashMap::default(),
            budget,
        }
    }

    pub fn sweep(&mut self, now: u64) {
        self.epolls
            .retain(|_, (_, until)| *until + 1000 * MILLISECOND > now);
    }
}

impl Peers {
    /// Also has the other ends of the call's files looked for.
    pub fn note_wait(
        &mut self,
        task: Task,
        remote: Remote,
        call: (i64, [u64; 6]),
    ) -> Option<Awaited> {
        let (number, arguments) = call;
        let (traits, name) = (calls::traits(number), arch::call_name(number)?);
        let is_given = |at: usize| arguments[at] != 0;
        let is_finite = |at: usize| arguments[at] as i32 >= 0;
        let mut awaited = match (name, traits.subject) {
            ("epoll_wait" | "epoll_pwait" | "epoll_pwait2", _) => {
                self.in_budget(|peers| peers.epoll_set(task, arguments[0] as i32))
            }
            (_, Subject::PollSet | Subject::SelectSet) => self.in_budget(|peers| {
                let (members, count) = polled(traits.subject, remote, &arguments, MOST_POLLED);
                let mut awaited = peers.poll_set(task, members);
                awaited.has_other_sources |= count > MOST_POLLED;
                awaited
            }),
            (_, Subject::Descriptor(_)) => self.one_call(task, remote, call),
            (_, Subject::Child(at)) => Awaited {
                children: ChildWait::Reaps.into(),
                child: match (name, arguments[0] as libc::idtype_t) {
                    ("waitid", libc::P_PIDFD) => task.descriptor(arguments[at] as i32).pid(),
                    ("waitid", libc::P_PID) | ("wait4", _) => Some(arguments[at] as Pid),
                    _ => None,
                }
                .map_or(0, |pid| pid.max(0)),
                ..Awaited::default()
            },
            ("rt_sigsuspend" | "pause" | "rt_sigtimedwait", _) => Awaited {
                children: ChildWait::AwaitsSignal.into(),
                has_other_sources: true,
                ..Awaited::default()
            },
            ("futex", _) => Awaited {
                has_other_sources: !FutexCall::new(arguments).is_private(),
                ..Awaited::default()
            },
            ("nanosleep" | "clock_nanosleep" | "restart_syscall", _) => Awaited::default(),
            _ => return None,
        };
        awaited.has_timeout = match name {
            "nanosleep" | "clock_nanosleep" | "restart_syscall" => true,
            "poll" => is_finite(2),
            "epoll_wait" | "epoll_pwait" => is_finite(3),
            "ppoll" | "rt_sigtimedwait" => is_given(2),
            "futex" | "epoll_pwait2" => is_given(3),
            "select" | "pselect6" => is_given(4),
            _ => false,
        };
        // These take a signal mask so as to wait for signals too.
        let has_mask = match name {
            "ppoll" => is_given(3),
            "pselect6" => remote.words(arguments[5]).is_some_and(|[mask]| mask != 0),
            _ => false,
        };
        if has_mask {
            awaited.set_children(ChildWait::AwaitsSignal);
            awaited.has_other_sources = true;
        }
        self.waiting.insert(task.tid, awaited.files.clone());
        Some(awaited)
    }

    fn in_budget(&mut self, look: impl FnOnce(&mut Self) -> Awaited) -> Awaited {
        let mut budget = self.sets.budget;
        let awaited = budget.spend(|| look(self));
        self.sets.budget = budget;
        Awaited {
            is_set: true,
            children: ChildWait::Polls.into(),
            ..awaited.unwrap_or(Awaited {
                has_other_sources: true,
                ..Awaited::default()
            })
        }
    }

    fn one_call(
        &mut self,
        task: Task,
        remote: Remote,
        (number, arguments): (i64, [u64; 6]),
    ) -> Awaited {
        let polled = |at: usize, reads: bool| Polled {
            fd: arguments[at] as i32,
            reads,
            writes: !reads,
        };
        let (name, cut) = (
            arch::call_name(number).unwrap_or(""),
            calls::traits(number).cut,
        );
        let is_serving = name.starts_with("accept");
        let ends = match cut {
            Cut::Splice { from, to, .. } => vec![polled(from, true), polled(to, false)],
            Cut::Read(_) | Cut::Receive(..) => vec![polled(0, true)],
            _ => vec![polled(0, is_serving || name == "recvmmsg")],
        };
        let lock = FileLock::requested(number, &arguments, remote);
        let mut awaited = Awaited {
            is_serving,
            ..Awaited::default()
        };
        for end in ends {
            let descriptor = task.descriptor(end.fd);
            let Some((kind, id)) = descriptor.identity() else {
                continue;
            };
            self.note_use(task, end.fd, Some(id));
            let mut file = AwaitedFile::new(file_wait(kind, end.reads), id);
            if lock.is_some() {
                (file.kind, file.waiter) = (FileWait::Lock.into(), task.tid);
            }
            if file.kind() == FileWait::Unknown {
                continue;
            }
            // Only a copy of a socket tells its timeout, and that is worth taking only for a dump.
            let is_untimed =
                || Socket::borrow(task, end.fd).and_then(|it| it.timeout(!end.reads)) == Ok(0);
            awaited.has_other_sources |= file.is_socket() && !(self.is_once && is_untimed());
            awaited.files.push(file);
            self.want(file, descriptor, lock.clone(), true);
        }
        awaited.is_set = awaited.files.len() > 1;
        if awaited.files.is_empty() && matches!(cut, Cut::Read(_)) {
            awaited.set_children(ChildWait::Polls);
        }
        awaited
    }

    fn poll_set(&mut self, task: Task, polled: Vec<Polled>) -> Awaited {
        let members = Vec::from_iter(polled.into_iter().map(|polled| Member {
            polled,
            identity: task.descriptor(polled.fd).identity(),
        }));
        for Member { polled, identity } in &members {
            self.note_use(task, polled.fd, identity.map(|it| it.1));
        }
        self.set(task, &members)
    }

    fn epoll_set(&mut self, task: Task, fd: i32) -> Awaited {
        let began = clock::now();
        if let Some((known, _)) = (self.sets.epolls.get(&(task.pid, fd))).filter(|it| it.1 > began)
        {
            self.users.note_set(task, fd, None);
            return known.clone();
        }
        let members = epoll_members(task.descriptor(fd));
        let awaited = self.set(task, &members);
        let ids = FxHashSet::from_iter(members.iter().filter_map(|it| Some(it.identity?.1)));
        self.users.note_set(task, fd, Some(ids));
        if members.len() > SMALL_SET {
            for Member { polled, identity } in &members {
                if let Some((FileKind::Socket, id)) = *identity {
                    self.descriptors.note_socket(task.pid, polled.fd, id, began);
                }
            }
            let until = began + (clock::now() - began) * REUSE_FACTOR;
            (self.sets.epolls).insert((task.pid, fd), (awaited.clone(), until));
        }
        awaited
    }

    /// A server waits for none of its clients, so those of a large set are left out.
    fn set(&mut self, task: Task, members: &[Member]) -> Awaited {
        let mut awaited = Awaited {
            has_other_sources: members.is_empty(),
            ..Awaited::default()
        };
        for Member { polled, identity } in members {
            let (kind, id) = identity.unwrap_or((FileKind::Other, FileId::default()));
            let role = (kind == FileKind::Socket).then(|| self.sockets.role(id.inode));
            let is_serving = matches!(
                role,
                Some(Some(SocketRole::Accepted | SocketRole::Listening))
            );
            let file = AwaitedFile::new(file_wait(kind, polled.reads || !polled.writes), id);
            awaited.is_serving |= is_serving;
            let is_unknown = file.kind() == FileWait::Unknown || awaited.files.len() == MOST_FILES;
            awaited.has_other_sources |= is_serving || is_unknown;
            // Those of a small set are named with their addresses.
            if is_unknown || is_serving && members.len() > MOST_DESCRIPTORS_NAMED {
                continue;
            }
            awaited.files.push(file);
            self.want(file, task.descriptor(polled.fd), None, false);
        }
        awaited
    }
}

fn file_wait(kind: FileKind, reads: bool) -> FileWait {
    match (kind, reads) {
        (FileKind::Pipe, true) => FileWait::PipeRead,
        (FileKind::Pipe, false) => FileWait::PipeWrite,
        (FileKind::Socket, true) => FileWait::SocketRead,
        (FileKind::Socket, false) => FileWait::SocketWrite,
        _ => FileWait::Unknown,
    }
}

fn epoll_members(set: Descriptor) -> Vec<Member> {
    let text = set.info_text().unwrap_or_default();
    let mut socket_device = None;
    let members = text.lines().filter_map(parse_member).map(|(polled, id)| {
        let identity = match socket_device == Some(id.device) {
            true => Some((FileKind::Socket, id)),
            false => set.task.descriptor(polled.fd).identity(),
        };
        if let Some((FileKind::Socket, socket)) = identity {
            socket_device = Some(socket.device);
        }
        Member { polled, identity }
    });
    members.collect()
}

/// Such as `tfd: 5 events: 19 data: 5 pos:0 ino:1a2b sdev:8`. A spent one-shot member has no events.
fn parse_member(line: &str) -> Option<(Polled, FileId)> {
    let mut words = line.strip_prefix("tfd:")?.split_ascii_whitespace();
    let hex = |word: &str| u64::from_str_radix(word, 16).ok();
    let (fd, events) = (words.next()?.parse().ok()?, hex(words.nth(1)?)? as i32);
    let device = hex(words.next_back()?.strip_prefix("sdev:")?)?;
    let inode = hex(words.next_back()?.strip_prefix("ino:")?)?;
    let (reads, writes) = (events & libc::EPOLLIN != 0, events & libc::EPOLLOUT != 0);
    (reads || writes).then_some((Polled { fd, reads, writes }, FileId { device, inode }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_all_damage;

    const LINE: &str = "tfd:        5 events: 80000019 data:       5  pos:0 ino:1a2b sdev:8";

    #[test]
    fn a_member_of_an_epoll_set_is_read() {
        let (polled, id) = parse_member(LINE).unwrap();
        assert_eq!((polled.fd, polled.reads, polled.writes), (5, true, false));
        assert_eq!((id.device, id.inode), (8, 0x1a2b));
        for_all_damage(LINE.as_bytes(), |bytes| {
            let member = parse_member(&String::from_utf8_lossy(bytes));
            assert!(member.is_none_or(|(polled, _)| polled.reads || polled.writes));
        });
    }
}
