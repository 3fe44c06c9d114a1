//! Which of a process's threads works with a descriptor.

use rustc_hash::{FxHashMap, FxHashSet};

use super::descriptors::Opening;
use crate::model::Pid;
use crate::model::waits::FileId;
use crate::sys::clock::MILLISECOND;
use crate::sys::proc::Task;

/// A call may be seen this long before its descriptor is. An earlier one was on another file.
const LEAD: u64 = 30 * MILLISECOND;
const MOST_PER_PROCESS: usize = 1 << 16;

#[derive(Default)]
pub struct Users(FxHashMap<Pid, ProcessUsers>);

#[derive(Default)]
struct ProcessUsers {
    by_descriptor: FxHashMap<i32, Use>,
    /// By the descriptor of an epoll set: the last thread to wait on it, and its members.
    by_set: FxHashMap<i32, (Pid, FxHashSet<FileId>)>,
}

#[derive(Clone, Copy)]
struct Use {
    tid: Pid,
    at: u64,
    file: Option<FileId>,
}

impl Users {
    /// Returns whether that is news: another thread uses the descriptor, or none has for a while.
    pub fn note(&mut self, task: Task, fd: i32, file: Option<FileId>, at: u64) -> bool {
        let (uses, tid) = (
            &mut self.0.entry(task.pid).or_default().by_descriptor,
            task.tid,
        );
        if uses.len() > MOST_PER_PROCESS {
            uses.clear();
        }
        let before = uses.insert(fd, Use { tid, at, file });
        before.is_none_or(|before| before.tid != tid || before.at + LEAD < at)
    }

    /// Without `members`, they are as before.
    pub fn note_set(&mut self, task: Task, fd: i32, members: Option<FxHashSet<FileId>>) {
        let set = self
            .0
            .entry(task.pid)
            .or_default()
            .by_set
            .entry(fd)
            .or_default();
        set.0 = task.tid;
        members.into_iter().for_each(|members| set.1 = members);
    }

    pub fn remove(&mut self, pid: Pid) {
        self.0.remove(&pid);
    }

    pub fn user(&self, id: FileId, opening: &Opening) -> Option<Pid> {
        let process = self.0.get(&opening.pid)?;
        let is_of_file = |it: &&Use| {
            it.file
                .map_or(it.at + LEAD >= opening.found_at, |it| it == id)
        };
        let caller = process.by_descriptor.get(&opening.fd).filter(is_of_file);
        let poller = || (process.by_set.values()).find(|(_, members)| members.contains(&id));
        caller.map(|it| it.tid).or_else(|| poller().map(|it| it.0))
    }
}
