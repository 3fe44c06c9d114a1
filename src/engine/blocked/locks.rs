//! Finds who holds the mutexes that threads wait for.

use rustc_hash::FxHashMap;

use super::InnerIds;
use crate::model::Pid;
use crate::runtime::RuntimeLock;
use crate::sys::futex::FutexCall;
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
    pub ids: InnerIds,
}

/// The threads that a futex word names.
#[derive(Default)]
pub struct FutexThreads {
    /// The runtime's lock that the word serves.
    pub lock: Option<RuntimeLock>,
    pub owner: Option<Pid>,
    pub joined: Option<Pid>,
    /// The joined thread has yet to report or to be searched for, so the waiter needs another look.
    pub is_join_unsettled: bool,
}

impl Locks {
    pub fn new(has_one_tick: bool) -> Self {
        Self {
            waiters: FxHashMap::default(),
            ids: InnerIds::new(has_one_tick),
        }
    }

    pub fn add_thread(&mut self, tid: Pid) {
        self.ids.add_thread(tid);
    }

    pub fn remove_thread(&mut self, tid: Pid) {
        self.waiters.remove(&tid);
        self.ids.remove_thread(tid);
    }

    pub fn note_running(&mut self, tid: Pid) {
        self.waiters.remove(&tid);
    }

    /// Notes where a thread now waits.
    pub fn note_wait(&mut self, task: Task, remote: Remote, entry: &KernelEntry) -> FutexThreads {
        self.waiters.remove(&task.tid);
        let call = FutexCall::of(entry.call);
        let mutex = call.and_then(mutex_address);
        self.waiters
            .extend(mutex.map(|address| (task.tid, address)));
        let inner = call.and_then(|call| joined_id(call, remote));
        let joined = inner.and_then(|inner| self.ids.outer(task, inner));
        FutexThreads {
            lock: None,
            owner: mutex.and_then(|address| self.owner(task, remote, address)),
            joined,
            is_join_unsettled: inner.is_some() && joined.is_none(),
        }
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    /// Whether the search for an owner has been put off.
    pub fn is_incomplete(&self) -> bool {
        self.ids.is_incomplete
    }

    /// Each waiter, its mutex and who holds that now. A mutex can change hands while they sleep on.
    pub fn owners(&mut self, pid: Pid, memory: Remote) -> Vec<(Pid, u64, Option<Pid>)> {
        self.ids.is_incomplete = false;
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
        self.ids.outer(task, inner as Pid)
    }
}

fn mutex_address(call: FutexCall) -> Option<u64> {
    let is_mutex = match (call.command(), call.expected) {
        (libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET, word) => {
            word == CONTENDED || word & WAITERS_BIT != 0 && word & OWNER_BITS <= LARGEST_TID
        }
        (libc::FUTEX_LOCK_PI | libc::FUTEX_LOCK_PI2, _) => true,
        _ => false,
    };
    is_mutex.then_some(call.word)
}

/// glibc's `pthread_join` waits on the word that the kernel clears at a thread's end. That holds the
/// thread's id, and is woken as a shared futex. In a container any small number is some thread's id,
/// so the word must also be followed by the thread's list of robust mutexes.
fn joined_id(call: FutexCall, remote: Remote) -> Option<Pid> {
    /// From a mutex's place in that list to its word.
    const ROBUST_FUTEX_OFFSET: i64 = -32;
    (!call.is_private() && (2..=LARGEST_TID).contains(&call.expected)).then_some(())?;
    let [_tid, _previous, _list, offset] = remote.words(call.word)?;
    (offset as i64 == ROBUST_FUTEX_OFFSET).then_some(call.expected as Pid)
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
    fn a_shared_word_that_holds_a_small_number_is_not_yet_a_thread() {
        let joined = |words: [i64; 4]| {
            let call =
                FutexCall::new([std::hint::black_box(&words).as_ptr() as u64, 0, 7, 0, 0, 0]);
            joined_id(call, Remote::of(Task::own().tid))
        };
        assert_eq!(joined([7, 0, 0, 0]), None);
        assert_eq!(joined([7, 64, 64, -32]), Some(7));
    }

    #[test]
    fn a_join_is_looked_at_again_until_its_thread_is_known() {
        let (words, task, mut locks) = ([7i64, 64, 64, -32], Task::own(), Locks::new(false));
        let arguments = [std::hint::black_box(&words).as_ptr() as u64, 0, 7, 0, 0, 0];
        let (call, remote) = (Some((libc::SYS_futex, arguments)), Remote::of(task.tid));
        let entry = KernelEntry { call, sp: 0, pc: 0 };
        assert!(locks.note_wait(task, remote, &entry).is_join_unsettled);
        locks.add_thread(7);
        assert_eq!(locks.note_wait(task, remote, &entry).joined, Some(7));
    }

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
