//! Who has which file open. No event tells, so the tables in `/proc` are read again after their
//! processes have run: soon for a young process, and less often as it grows older.

use std::collections::VecDeque;

use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::Pid;
use crate::model::waits::FileId;
use crate::sys::clock::{MILLISECOND, SECOND};
use crate::sys::descriptor::{Descriptor, FileKind};
use crate::sys::proc::{self, Task};

const DESCRIPTORS_PER_STEP: usize = 32;
/// A table with more is read whole only when a file is found nowhere else.
const LARGE: usize = 256;
/// Otherwise so many of its latest changes are checked, and of its lowest free numbers.
const LIKELY: usize = 16;
const SHORTEST_GAP: u64 = 10 * MILLISECOND;
const LONGEST_GAP: u64 = 2 * SECOND;

#[derive(Default)]
pub struct Descriptors {
    tables: FxHashMap<Pid, Table>,
    openings: FxHashMap<FileId, Vec<Opening>>,
    /// Tables that may be out of date.
    stale: FxHashSet<Pid>,
    due: VecDeque<Pid>,
    /// Descriptors of large tables that are in use, and have yet to be read.
    used: IndexSet<(Pid, i32)>,
    /// Large tables, and processes that are not targets.
    background: VecDeque<Pid>,
    /// Files that have been opened or closed since this was last emptied.
    pub touched: Vec<FileId>,
}

/// One descriptor of one process.
#[derive(Clone, Copy)]
pub struct Opening {
    pub pid: Pid,
    pub fd: i32,
    pub reads: bool,
    pub writes: bool,
    pub found_at: u64,
}

#[derive(Default)]
struct Table {
    is_target: bool,
    is_queued: bool,
    /// Each descriptor's file, and the last pass that saw it.
    open: FxHashMap<i32, (FileId, u32)>,
    /// What is left of the pass that is under way.
    unread: Option<Box<dyn Iterator<Item = Descriptor>>>,
    passes: u32,
    changed: VecDeque<i32>,
    read_at: u64,
    gap: u64,
}

impl Descriptors {
    pub fn add_target(&mut self, pid: Pid) {
        self.remove(pid);
        self.tables.entry(pid).or_default().is_target = true;
        self.stale.insert(pid);
    }

    pub fn remove(&mut self, pid: Pid) {
        self.stale.remove(&pid);
        for (fd, (id, _)) in self.tables.remove(&pid).unwrap_or_default().open {
            self.close(pid, fd, id);
        }
    }

    pub fn note_run(&mut self, pid: Pid) {
        self.stale.insert(pid);
    }

    /// A large table takes seconds to read within the budget, and few of its descriptors are at work.
    pub fn note_use(&mut self, pid: Pid, fd: i32) {
        let is_unread = |table: &Table| table.open.len() > LARGE && !table.open.contains_key(&fd);
        if self.used.len() < LIKELY && self.tables.get(&pid).is_some_and(is_unread) {
            self.used.insert((pid, fd));
        }
    }

    pub fn large_targets(&self) -> impl Iterator<Item = Pid> {
        let tables = self.tables.iter();
        tables.filter_map(|(&pid, it)| (it.is_target && it.open.len() > LARGE).then_some(pid))
    }

    pub fn is_target(&self, pid: Pid) -> bool {
        self.tables.get(&pid).is_some_and(|table| table.is_target)
    }

    /// Whether a table that has never been read is waiting for its turn.
    pub fn has_unread_target(&self) -> bool {
        let mut tables = self.due.iter().filter_map(|pid| self.tables.get(pid));
        tables.any(|table| table.read_at == 0)
    }

    pub fn openings(&self, id: FileId) -> &[Opening] {
        self.openings.get(&id).map_or(&[], Vec::as_slice)
    }

    pub fn file(&self, pid: Pid, fd: i32) -> Option<FileId> {
        Some(self.tables.get(&pid)?.open.get(&fd)?.0)
    }

    /// Queues the stale tables whose time has come, or all of them.
    pub fn queue_stale(&mut self, now: u64, all: bool) {
        self.stale.retain(|&pid| {
            let Some(table) = self.tables.get_mut(&pid) else {
                return false;
            };
            let is_due = all || now >= table.read_at + table.gap;
            if is_due && !std::mem::replace(&mut table.is_queued, true) {
                self.due.push_back(pid);
            }
            // Nothing tells when other processes run.
            !is_due || !table.is_target
        });
    }

    /// Queues the large tables and every process that is not a target, the likeliest to hold what
    /// these waiters want first.
    pub fn queue_all(&mut self, waiters: &FxHashSet<Pid>) {
        let mut pids = proc::processes();
        let is_large = |table: &Table| table.open.len() > LARGE;
        pids.retain(|pid| *pid != Task::own().pid && self.tables.get(pid).is_none_or(is_large));
        pids.sort_by_key(|pid| (waiters.contains(pid), !self.tables.contains_key(pid), -pid));
        self.background.extend(pids);
    }

    /// Takes in what an epoll set has told of a target's socket.
    pub fn note_socket(&mut self, pid: Pid, fd: i32, id: FileId, now: u64) {
        self.update(pid, fd, Some((FileKind::Socket, id)), now);
    }

    /// Reads a little of a table that is due. Returns whether there was one.
    pub fn read_due(&mut self, now: u64) -> bool {
        if let Some((pid, fd)) = self.used.pop() {
            self.read(pid, fd, now);
            return true;
        }
        let Some(pid) = self.due.pop_front() else {
            return false;
        };
        let is_large = |it: &Self| (it.tables.get(&pid)).map(|it| it.open.len() > LARGE);
        match is_large(self) {
            None => return true,
            Some(true) => self.read_likely(pid, now),
            Some(false) if self.read_on(pid, now) || is_large(self) == Some(true) => {}
            Some(false) => {
                self.due.push_front(pid);
                return true;
            }
        }
        if let Some(table) = self.tables.get_mut(&pid) {
            (table.read_at, table.is_queued) = (now, false);
            table.gap = (table.gap * 2).clamp(SHORTEST_GAP, LONGEST_GAP);
        }
        true
    }

    /// The same for the background. Of other processes, only those with a wanted file are kept.
    pub fn read_background(&mut self, now: u64, is_wanted: impl Fn(&FileId) -> bool) -> bool {
        let Some(&pid) = self.background.front() else {
            return false;
        };
        self.tables.entry(pid).or_default();
        if self.read_on(pid, now) {
            self.background.pop_front();
            self.stale.insert(pid);
            self.drop_unless_wanted(pid, &is_wanted);
        }
        true
    }

    pub fn sweep(&mut self, is_wanted: impl Fn(&FileId) -> bool) {
        let others = self.tables.iter().filter(|(_, it)| !it.is_target);
        for pid in Vec::from_iter(others.filter(|it| it.1.unread.is_none()).map(|it| *it.0)) {
            self.drop_unless_wanted(pid, &is_wanted);
        }
    }

    fn drop_unless_wanted(&mut self, pid: Pid, is_wanted: impl Fn(&FileId) -> bool) {
        let is_kept = |it: &Table| it.is_target || it.open.values().any(|(id, _)| is_wanted(id));
        if !self.tables.get(&pid).is_some_and(is_kept) {
            self.remove(pid);
        }
    }

    /// Returns whether the pass is complete.
    fn read_on(&mut self, pid: Pid, now: u64) -> bool {
        let Some(table) = self.tables.get_mut(&pid) else {
            return true;
        };
        let unread = table.unread.get_or_insert_with(|| {
            table.passes += 1;
            Box::new(Descriptor::listed(Task::leader(pid)))
        });
        let mut numbers = Vec::from_iter(unread.take(DESCRIPTORS_PER_STEP).map(|it| it.number));
        let is_complete = numbers.len() < DESCRIPTORS_PER_STEP;
        if is_complete {
            table.unread = None;
            let unseen = |(fd, open): (&i32, &(_, u32))| (open.1 != table.passes).then_some(*fd);
            let mut gone = Vec::from_iter(table.open.iter().filter_map(unseen));
            gone.retain(|fd| !numbers.contains(fd));
            numbers.append(&mut gone);
        }
        numbers.into_iter().for_each(|fd| self.read(pid, fd, now));
        is_complete
    }

    /// A new descriptor gets the lowest number that is free.
    fn read_likely(&mut self, pid: Pid, now: u64) {
        let Some(table) = self.tables.get(&pid) else {
            return;
        };
        let free = (0..).filter(|fd| !table.open.contains_key(fd)).take(LIKELY);
        for fd in Vec::from_iter(table.changed.iter().copied().chain(free)) {
            self.read(pid, fd, now);
        }
    }

    fn read(&mut self, pid: Pid, fd: i32, now: u64) {
        self.update(pid, fd, Task::leader(pid).descriptor(fd).identity(), now);
    }

    fn update(&mut self, pid: Pid, fd: i32, found: Option<(FileKind, FileId)>, now: u64) {
        let Some(table) = self.tables.get_mut(&pid) else {
            return;
        };
        let before = match found {
            Some((_, id)) => table.open.insert(fd, (id, table.passes)),
            None => table.open.remove(&fd),
        };
        if before.map(|it| it.0) == found.map(|it| it.1) {
            return;
        }
        table.changed.retain(|&other| other != fd);
        table.changed.push_front(fd);
        table.changed.truncate(LIKELY);
        (before.into_iter()).for_each(|(id, _)| self.close(pid, fd, id));
        let Some((kind, id)) = found else {
            return;
        };
        let (reads, writes) = match kind {
            FileKind::Pipe => Task::leader(pid).descriptor(fd).access(),
            _ => (true, true),
        };
        self.touched.push(id);
        self.openings.entry(id).or_default().push(Opening {
            pid,
            fd,
            reads,
            writes,
            found_at: now,
        });
    }

    fn close(&mut self, pid: Pid, fd: i32, id: FileId) {
        let Some(openings) = self.openings.get_mut(&id) else {
            return;
        };
        if let Some(at) = openings.iter().position(|it| (it.pid, it.fd) == (pid, fd)) {
            openings.swap_remove(at);
        }
        if openings.is_empty() {
            self.openings.remove(&id);
        }
        self.touched.push(id);
    }
}
