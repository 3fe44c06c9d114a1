//! Finds who is at the other end of the pipes, sockets and file locks that threads wait on.
//!
//! A look at a blocked thread only notes its files. The search goes on between ticks, in small
//! steps and within a budget, and again whenever one of those files is opened or closed.

mod awaited;
mod descriptors;
mod file_locks;
mod sockets;
mod users;

use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use self::awaited::Sets;
use self::descriptors::Descriptors;
use self::file_locks::{FileLock, HeldLocks};
use self::sockets::{Connection, Lookup, Sockets};
use self::users::Users;
use crate::model::observation::Observation;
use crate::model::resource::OpenFile;
use crate::model::waits::{AwaitedFile, FileId, FileWait, Holder, OtherEnd, SocketRole};
use crate::model::{Pid, Tick};
use crate::sys::budget::Budget;
use crate::sys::clock::{self, MILLISECOND, SECOND};
use crate::sys::descriptor::Descriptor;
use crate::sys::proc::Task;

/// The search and the looks at sets may each take one part in so many of a CPU.
const PARTS: u64 = 200;
const BURST: u64 = 80 * MILLISECOND;
const MOST_SEARCHES: usize = 1 << 16;
const MOST_HOLDERS: usize = 16;
/// A file is forgotten so long after its last wait.
const MEMORY: u64 = 2 * SECOND;
const FIRST_RETRY: u64 = 10 * MILLISECOND;
const LONGEST_REST: u64 = 30 * SECOND;

pub struct Peers {
    searches: FxHashMap<AwaitedFile, Search>,
    /// The searches whose holders have a file open.
    watchers: FxHashMap<FileId, Vec<AwaitedFile>>,
    /// Each blocked thread's files.
    waiting: FxHashMap<Pid, Vec<AwaitedFile>>,
    queue: IndexSet<AwaitedFile, FxBuildHasher>,
    /// Searches that wait for a listing of sockets.
    deferred: Vec<AwaitedFile>,
    /// Searches whose answers can change with no descriptor changing, and when each is due again.
    retries: FxHashMap<AwaitedFile, u64>,
    descriptors: Descriptors,
    held_locks: HeldLocks,
    sockets: Sockets,
    users: Users,
    sets: Sets,
    unfound: Unfound,
    budget: Budget,
    swept_at: u64,
    /// There is only one tick, and its answer must be complete.
    is_once: bool,
    /// For the recorder.
    pub news: Vec<Observation>,
    /// Processes that hold an awaited file, and of whose threads none has been seen to use it.
    pub unexplained: Vec<Pid>,
    /// Processes with many files, whose calls would tell sooner than their tables if they hold one.
    pub unsearched: Vec<Pid>,
}

/// The search for one file's other end.
struct Search {
    /// That of the latest thread to wait.
    descriptor: Descriptor,
    lock: Option<FileLock>,
    /// Some call has waited on this file alone.
    is_direct: bool,
    wanted_at: u64,
    /// An answer must be from after this time.
    asked_at: u64,
    /// The gap before the next retry.
    gap: u64,
    connection: Connection,
    /// No further lookup can add to `connection`.
    is_settled: bool,
    told: Option<(OtherEnd, Vec<Option<Pid>>)>,
}

/// The files with no holder so far, and how far the search for them has gone.
#[derive(Default)]
struct Unfound {
    files: FxHashSet<AwaitedFile>,
    /// The targets' tables have not been read since one was added.
    is_new: bool,
    /// Reading every process's table is slow, and in vain if the holder is another user's.
    rests_until: u64,
    rest: u64,
}

impl Peers {
    pub fn new(is_once: bool) -> Self {
        let budget = Budget::new(if is_once { 0 } else { PARTS }, BURST);
        Self {
            searches: FxHashMap::default(),
            watchers: FxHashMap::default(),
            waiting: FxHashMap::default(),
            queue: IndexSet::default(),
            deferred: Vec::new(),
            retries: FxHashMap::default(),
            descriptors: Descriptors::default(),
            held_locks: HeldLocks::default(),
            sockets: Sockets::default(),
            users: Users::default(),
            sets: Sets::new(budget),
            unfound: Unfound::default(),
            budget,
            swept_at: 0,
            is_once,
            news: Vec::new(),
            unexplained: Vec::new(),
            unsearched: Vec::new(),
        }
    }

    /// Also for an exec.
    pub fn add_process(&mut self, pid: Pid) {
        self.users.remove(pid);
        self.descriptors.add_target(pid);
    }

    pub fn remove_process(&mut self, pid: Pid) {
        self.users.remove(pid);
        self.descriptors.remove(pid);
    }

    pub fn note_run(&mut self, pid: Pid) {
        self.descriptors.note_run(pid);
    }

    pub fn end_wait(&mut self, tid: Pid) {
        self.waiting.remove(&tid);
    }

    /// A thread is in a call on a descriptor.
    pub fn note_use(&mut self, task: Task, fd: i32, file: Option<FileId>) {
        self.descriptors.note_use(task.pid, fd);
        if self.users.note(task, fd, file, clock::now())
            && let Some(id) = file.or_else(|| self.descriptors.file(task.pid, fd))
        {
            self.queue
                .extend(self.watchers.get(&id).into_iter().flatten());
        }
    }

    fn want(
        &mut self,
        file: AwaitedFile,
        descriptor: Descriptor,
        lock: Option<FileLock>,
        is_direct: bool,
    ) {
        let now = clock::now();
        if self.searches.len() >= MOST_SEARCHES && !self.searches.contains_key(&file) {
            return;
        }
        let search = self.searches.entry(file).or_insert(Search {
            descriptor,
            lock: None,
            is_direct,
            wanted_at: now,
            asked_at: now,
            gap: 0,
            connection: Connection::default(),
            is_settled: false,
            told: None,
        });
        let lacks_user = (search.told.as_ref()).is_none_or(|(_, users)| users[..] == [None]);
        if lacks_user || lock.is_some() || is_direct && !search.is_direct {
            self.queue.insert(file);
        }
        (search.descriptor, search.lock, search.wanted_at) = (descriptor, lock, now);
        search.is_direct |= is_direct;
    }

    pub fn has_searches(&self) -> bool {
        !self.searches.is_empty()
    }

    /// Queues the work that has become due.
    pub fn plan(&mut self, now: u64) {
        if now >= self.swept_at + MEMORY {
            self.sweep(now);
        }
        self.take_touched();
        if self.has_searches() {
            self.descriptors.queue_stale(now, false);
        }
    }

    /// Returns whether any was due.
    fn queue_retries(&mut self, now: u64) -> bool {
        let queued = self.queue.len();
        self.retries.retain(|&file, &mut at| {
            if let Some(search) = self.searches.get_mut(&file).filter(|_| at <= now) {
                search.asked_at = now;
                self.queue.insert(file);
            }
            at > now
        });
        self.queue.len() > queued
    }

    /// Does a little work. Returns whether more may follow now.
    pub fn step(&mut self, tick: Tick) -> bool {
        let mut budget = self.budget;
        let has_worked = self.has_searches() && budget.spend(|| self.work(tick)) == Some(true);
        self.budget = budget;
        has_worked
    }

    fn work(&mut self, tick: Tick) -> bool {
        let now = clock::now();
        // Each table that is read can send every search round again.
        if self.is_once && (self.descriptors.read_due(now) || self.read_background(now)) {
            return true;
        }
        self.take_touched();
        if let Some(file) = self.queue.pop() {
            self.search(file, tick, now);
            return true;
        }
        if self.sockets.list_on() {
            return true;
        }
        if !self.deferred.is_empty() {
            self.queue.extend(self.deferred.drain(..));
            return true;
        }
        if std::mem::take(&mut self.unfound.is_new) {
            self.descriptors.queue_stale(now, true);
        }
        // Retries never end, so they come after the tables that are due.
        if self.descriptors.read_due(now) || !self.is_once && self.queue_retries(now) {
            return true;
        }
        // A search of the whole machine must leave some credit for the targets' next waits.
        if self.budget.is_low(now) {
            return false;
        }
        if self.read_background(now) {
            return true;
        }
        let unfound = &mut self.unfound;
        if unfound.files.is_empty() || now < unfound.rests_until {
            return false;
        }
        let searches = unfound
            .files
            .drain()
            .filter_map(|it| self.searches.get(&it));
        let waiters = FxHashSet::from_iter(searches.map(|it| it.descriptor.task.pid));
        unfound.rest = (unfound.rest * 2).clamp(100 * MILLISECOND, LONGEST_REST);
        unfound.rests_until = now + unfound.rest;
        self.descriptors.queue_all(&waiters);
        let large = self.descriptors.large_targets();
        (self.unsearched).extend(large.filter(|pid| !waiters.contains(pid)));
        true
    }

    fn read_background(&mut self, now: u64) -> bool {
        let is_wanted = |id: &FileId| self.watchers.contains_key(id);
        self.descriptors.read_background(now, is_wanted)
    }

    fn take_touched(&mut self) {
        for id in FxHashSet::from_iter(self.descriptors.touched.drain(..)) {
            self.held_locks.forget(id);
            self.queue
                .extend(self.watchers.get(&id).into_iter().flatten());
        }
    }

    fn search(&mut self, file: AwaitedFile, tick: Tick, now: u64) -> Option<()> {
        let mut end = self.describe(file)?;
        let search = self.searches.get_mut(&file)?;
        let is_first = search.told.as_ref().is_none_or(|it| it.0.peer != end.peer);
        if let Some(peer) = end.peer.filter(|_| is_first) {
            self.watchers.entry(peer).or_default().push(file);
        }
        let may_change = search.lock.is_some() || end.is_pending && !search.is_settled;
        if may_change && !self.retries.contains_key(&file) {
            let longest = if search.lock.is_some() {
                2 * FIRST_RETRY
            } else {
                SECOND
            };
            search.gap = (search.gap * 2).clamp(FIRST_RETRY, longest);
            self.retries.insert(file, now + search.gap);
        }
        let (waiter, had_holders) = (search.descriptor.task, search.has_told_of_holders());
        // Of those who share a listener, the first to be found need not be the one that accepts.
        let users = if end.is_pending && !had_holders && self.descriptors.has_unread_target() {
            self.retries.insert(file, now);
            Vec::new()
        } else {
            self.find_holders(&mut end)?
        };
        // Any holder at all can end a deadlock.
        let needs_all = self.is_once && is_first;
        // Every connection loses its holders in the end, which is no reason to search the machine.
        let is_awaited = (self.waiting.get(&waiter.tid)).is_some_and(|it| it.contains(&file));
        let is_missed = end.holders.is_empty() && (is_first || had_holders && is_awaited);
        if end.peer.is_some() && (needs_all || is_missed) {
            self.unfound.files.insert(file);
            self.unfound.is_new = true;
        } else if !self.is_once && !end.holders.is_empty() {
            self.unfound.files.remove(&file);
        }
        if let ([holder], [None]) = (&end.holders[..], &users[..])
            && (holder.pid != waiter.pid || end.role() == SocketRole::Client)
            && end.role() != SocketRole::Accepted
        {
            self.unexplained.push(holder.pid);
        }
        let told = &mut self.searches.get_mut(&file)?.told;
        let news = (end, users);
        if told.as_ref() != Some(&news) {
            let (end, users) = told.insert(news).clone();
            (self.news).push(Observation::OtherEnd(OtherEnd { tick, ..end }, users));
        }
        Some(())
    }

    /// All but the holders.
    fn describe(&mut self, file: AwaitedFile) -> Option<OtherEnd> {
        let search = self.searches.get_mut(&file)?;
        let mut end = OtherEnd {
            file,
            ..OtherEnd::default()
        };
        if !file.is_socket() {
            end.peer = Some(file.id);
            end.name = match (&search.told, search.descriptor) {
                (Some((told, _)), _) => told.name.clone(),
                (None, descriptor) => match descriptor.name() {
                    OpenFile::Path(path) => path,
                    _ => String::new(),
                },
            };
            return Some(end);
        }
        if !search.is_settled {
            let (task, protocol) = (search.descriptor.task, search.descriptor.protocol());
            let look_up = |it| (self.sockets).look_up(task, it, file.id.inode, search.asked_at);
            match protocol.map_or(Lookup::Unknown, look_up) {
                Lookup::Found(connection) => {
                    search.is_settled = !connection.is_pending;
                    search.connection = connection;
                }
                // One that was pending stays so, since its peer is still only the listener.
                Lookup::Unknown => search.is_settled = true,
                Lookup::Later => {
                    self.deferred.push(file);
                    return None;
                }
            }
        }
        let connection = search.connection.clone();
        let is_sought = search.is_direct || connection.role != SocketRole::Accepted;
        end.set_role(connection.role);
        end.is_pending = connection.is_pending;
        end.peer = (connection.peer.filter(|_| is_sought)).map(|inode| FileId { inode, ..file.id });
        (end.name, end.addresses) = (connection.name, connection.addresses);
        Some(end)
    }

    /// Returns each holder's thread that uses the file.
    fn find_holders(&mut self, end: &mut OtherEnd) -> Option<Vec<Option<Pid>>> {
        let search = self.searches.get(&end.file)?;
        let mut holders = IndexMap::<Pid, Option<Pid>>::new();
        let (id, own) = (end.peer.unwrap_or_default(), search.descriptor);
        let openings = self.descriptors.openings(id);
        let lockers = search.lock.as_ref().map(|lock| {
            let time = search.asked_at.max(search.wanted_at);
            self.held_locks.read_unless_newer(id, openings, time);
            self.held_locks.in_the_way(id, lock, own)
        });
        for opening in lockers.as_deref().unwrap_or(openings) {
            let can_end_wait = match end.file.kind() {
                FileWait::PipeRead => opening.writes,
                FileWait::PipeWrite => opening.reads,
                _ => true,
            };
            if can_end_wait {
                let user = holders.entry(opening.pid).or_default();
                *user = user.or_else(|| self.users.user(id, opening));
            }
            if holders.len() > MOST_HOLDERS {
                end.has_more_holders = true;
                holders.pop();
                break;
            }
        }
        holders.sort_unstable_keys();
        end.holders = Vec::from_iter(holders.keys().map(|&pid| Holder {
            pid,
            name: match self.descriptors.is_target(pid) {
                true => String::new(),
                false => (Task::leader(pid).stat()).map_or(String::new(), |stat| stat.name),
            },
            ..Holder::default()
        }));
        Some(holders.into_values().collect())
    }

    fn sweep(&mut self, now: u64) {
        self.swept_at = now;
        for file in self.waiting.values().flatten() {
            (self.searches.get_mut(file).into_iter()).for_each(|it| it.wanted_at = now);
        }
        let old = (self.searches).extract_if(|_, search| search.wanted_at + MEMORY < now);
        (self.news).extend(old.map(|(file, _)| Observation::Unawaited(file)));
        self.watchers.retain(|_, files| {
            files.retain(|file| self.searches.contains_key(file));
            !files.is_empty()
        });
        self.queue.retain(|file| self.searches.contains_key(file));
        (self.unfound.files).retain(|file| self.searches.contains_key(file));
        (self.descriptors).sweep(|id| self.watchers.contains_key(id));
        self.held_locks.clear();
        self.sockets.sweep();
        self.sets.sweep(now);
    }
}

impl Search {
    fn has_told_of_holders(&self) -> bool {
        (self.told.as_ref()).is_some_and(|(end, _)| !end.holders.is_empty())
    }
}
