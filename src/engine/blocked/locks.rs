//! Finds who holds the mutexes that threads wait for.

use rustc_hash::FxHashMap;

use crate::model::Pid;
use crate::sys::budget::Budget;
use crate::sys::clock::MILLISECOND;
use crate::sys::memory::Remote;
use crate::sys::proc::{KernelEntry, Task};

const OWNER_BITS: u32 = 0x3fff_ffff;
const WAITERS_BIT: u32 = 1 << 31;
const CONTENDED: u32 = 2;
const LARGEST_TID: u32 = 1 << 22;

/// One process's lock waits.
pub struct Locks {
    /// Threads whose wait looks like one for a pthread mutex, and its address.
    waiters: FxHashMap<Pid, u64>,
    /// Each thread's id as the process's own pid namespace numbers it, once that has been read.
    inner_ids: FxHashMap<Pid, Option<Pid>>,
    is_namespaced: Option<bool>,
    /// For reading those ids, of which there may be thousands.
    budget: Budget,
    is_incomplete: bool,
}

/// The threads that a futex word names.
#[derive(Clone, Copy, Default)]
pub struct FutexThreads {
    pub owner: Option<Pid>,
    pub joined: Option<Pid>,
}

impl Locks {
    /// With only one tick, there is no later one to leave work to.
    pub fn new(has_one_tick: bool) -> Self {
        Self {
            waiters: FxHashMap::default(),
            inner_ids: FxHashMap::default(),
            is_namespaced: None,
            budget: Budget::new(if has_one_tick { 0 } else { 20 }, MILLISECOND),
            is_incomplete: false,
        }
    }

    pub fn add_thread(&mut self, tid: Pid) {
        self.inner_ids.insert(tid, None);
    }

    pub fn remove_thread(&mut self, tid: Pid) {
        self.waiters.remove(&tid);
        self.inner_ids.remove(&tid);
    }

    pub fn note_running(&mut self, tid: Pid) {
        self.waiters.remove(&tid);
    }

    /// Notes where a thread now waits.
    pub fn note_wait(&mut self, task: Task, remote: Remote, entry: &KernelEntry) -> FutexThreads {
        self.waiters.remove(&task.tid);
        let mutex = mutex_address(entry);
        self.waiters
            .extend(mutex.map(|address| (task.tid, address)));
        FutexThreads {
            owner: mutex.and_then(|address| self.owner(task, remote, address)),
            joined: joined_id(entry).and_then(|inner| self.thread_with_id(task, inner)),
        }
    }

    /// Whether the search for an owner has been put off.
    pub fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    /// Each waiter, its mutex and who holds that now. A mutex can change hands while they sleep on.
    pub fn owners(&mut self, pid: Pid, memory: Remote) -> Vec<(Pid, u64, Option<Pid>)> {
        self.is_incomplete = false;
        let (waiters, mut owners) = (self.waiters.clone(), FxHashMap::default());
        let with_owner = |(tid, address)| {
            let read = || self.owner(Task { pid, tid }, Remote { tid, ..memory }, address);
            (tid, address, *owners.entry(address).or_insert_with(read))
        };
        waiters.into_iter().map(with_owner).collect()
    }

    fn owner(&mut self, task: Task, remote: Remote, address: u64) -> Option<Pid> {
        let [first, second] = remote.words(address)?;
        let before = || {
            remote
                .words(address.wrapping_sub(4))
                .map(|[word]| word as u32)
        };
        let inner = recorded_owner(
            [first, first >> 32, second, second >> 32].map(|it| it as u32),
            before,
        )?;
        self.thread_with_id(task, inner as Pid)
    }

    /// The thread that the process itself knows by this id.
    fn thread_with_id(&mut self, task: Task, inner: Pid) -> Option<Pid> {
        let read = |tid| Task { tid, ..task }.status().ok()?.inner_id();
        let is_namespaced = || read(task.tid).is_some_and(|id| id != task.tid);
        if !*self.is_namespaced.get_or_insert_with(is_namespaced) {
            return self.inner_ids.contains_key(&inner).then_some(inner);
        }
        let mut is_incomplete = false;
        let found = self.inner_ids.iter_mut().find_map(|(&tid, id)| {
            if id.is_none() && !is_incomplete {
                *id = self.budget.spend(|| read(tid).unwrap_or(0));
                is_incomplete = id.is_none();
            }
            (inner > 0 && *id == Some(inner)).then_some(tid)
        });
        self.is_incomplete |= is_incomplete && found.is_none();
        found
    }
}

fn mutex_address(entry: &KernelEntry) -> Option<u64> {
    let (libc::SYS_futex, [address, operation, expected, ..]) = entry.call? else {
        return None;
    };
    let is_mutex = match operation as i32 & 0x7f {
        libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET => {
            let word = expected as u32;
            word == CONTENDED || word & WAITERS_BIT != 0 && word & OWNER_BITS <= LARGEST_TID
        }
        libc::FUTEX_LOCK_PI | libc::FUTEX_LOCK_PI2 => true,
        _ => false,
    };
    is_mutex.then_some(address)
}

/// glibc's `pthread_join` waits on the word that the kernel clears at a thread's end. That holds the
/// thread's id, and is woken as a shared futex. The waiter's stack must confirm this.
fn joined_id(entry: &KernelEntry) -> Option<Pid> {
    let (libc::SYS_futex, [_, operation, expected, ..]) = entry.call? else {
        return None;
    };
    let is_shared = operation as i32 & libc::FUTEX_PRIVATE_FLAG == 0;
    (is_shared && (2..=LARGEST_TID).contains(&(expected as u32))).then_some(expected as Pid)
}

/// The owner that a mutex names, given its futex word, the three after it and the one before.
fn recorded_owner(
    [word, _, owner, users]: [u32; 4],
    before: impl Fn() -> Option<u32>,
) -> Option<u32> {
    /// In musl's type: recursive, error-checking, robust or priority-inheriting.
    const KEEPS_OWNER: u32 = 0xf;
    /// With the flag for a mutex that processes share.
    const MUSL_TYPES: u32 = 0x8f;
    let is_musl_with_owner = |kind: u32| kind & KEEPS_OWNER != 0 && kind & !MUSL_TYPES == 0;
    let in_word = word & OWNER_BITS;
    match word {
        // glibc follows the word with a count, the owner and the number of users.
        1 | CONTENDED if users > 0 => Some(owner),
        _ if word & WAITERS_BIT == 0 => None,
        // Its robust and priority-inheriting mutexes have the owner in both places.
        _ if owner == in_word => Some(owner),
        // musl puts its type before the word, and EBUSY in the word of a plain mutex.
        _ => before().is_some_and(is_musl_with_owner).then_some(in_word),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mutex_that_records_its_owner_has_one() {
        let contended = |tid| WAITERS_BIT | tid;
        for (what, before, words, owner) in [
            ("glibc's plain", 9, [2, 0, 77, 1], Some(77)),
            ("glibc's robust", 0, [contended(77), 1, 77, 1], Some(77)),
            ("musl's plain", 0, [contended(16), 1, 0, 0], None),
            (
                "musl's plain and shared",
                128,
                [contended(16), 1, 0, 0],
                None,
            ),
            (
                "musl's error-checking",
                2,
                [contended(16), 1, 0, 0],
                Some(16),
            ),
            (
                "some other futex",
                0x5555_5551,
                [contended(3), 0, 0, 0],
                None,
            ),
        ] {
            assert_eq!(recorded_owner(words, || Some(before)), owner, "{what}");
        }
    }
}
