//! Finds who holds the mutexes that threads wait for.

use rustc_hash::FxHashMap;

use super::job::{Job, Process};
use crate::model::observation::Stack;
use crate::model::{Pid, Tick};
use crate::sys::proc::{Entry, Task};

const OWNER_BITS: u32 = 0x3fff_ffff;
const WAITERS_BIT: u32 = 1 << 31;
const CONTENDED: u32 = 2;
const LARGEST_TID: u32 = 1 << 22;

/// One process's lock waits.
#[derive(Default)]
pub struct Locks {
    /// Threads whose wait looks like one for a pthread mutex, and its address.
    waiters: FxHashMap<Pid, u64>,
    /// Each thread's id as the process's own pid namespace numbers it.
    inner_ids: FxHashMap<Pid, Pid>,
    is_namespaced: Option<bool>,
}

impl Locks {
    pub fn forget(&mut self, tid: Pid) {
        self.waiters.remove(&tid);
        self.inner_ids.remove(&tid);
    }
}

/// Notes what a thread now waits for, and returns the holder if that is a mutex.
pub fn note_wait(process: &mut Process, task: Task, entry: Option<&Entry>) -> Option<Pid> {
    let Some(address) = entry.and_then(mutex_address) else {
        process.locks.waiters.remove(&task.tid);
        return None;
    };
    process.locks.waiters.insert(task.tid, address);
    owner(process, task, address)
}

/// A mutex can change hands while its waiters sleep on.
pub fn update_owners(job: &mut Job, pid: Pid, tick: Tick) {
    let Some(process) = job.processes.get_mut(&pid) else {
        return;
    };
    let (mut owners, mut changes) = (FxHashMap::default(), Vec::new());
    for (tid, address) in process.locks.waiters.clone() {
        let read = || owner(process, Task { pid, tid }, address);
        let owner = *owners.entry(address).or_insert_with(read);
        if let Some((_, wait)) = process.threads.get(&tid).and_then(|t| t.latest.as_ref())
            && wait.futex == Some(address)
            && wait.owner != owner
            && owner != Some(tid)
        {
            changes.push((tid, wait.clone(), owner));
        }
    }
    for (tid, mut wait, owner) in changes {
        wait.owner = owner;
        job.snapshot(tid, tick, wait, Stack::Unchanged);
    }
}

fn mutex_address(entry: &Entry) -> Option<u64> {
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

/// glibc's mutex begins with the futex word, a count, the owner and the number of users.
fn owner(process: &mut Process, task: Task, address: u64) -> Option<Pid> {
    let [first, second] = process.memory.remote(task).words(address)?;
    let (word, owner, users) = (first as u32, second as u32, (second >> 32) as u32);
    let inner = match word {
        1 | CONTENDED if users > 0 => owner,
        _ if word & WAITERS_BIT != 0 => word & OWNER_BITS,
        _ => return None,
    } as Pid;
    let inner_id = |tid| Task { tid, ..task }.status().ok()?.inner_id();
    let locks = &mut process.locks;
    let is_namespaced = || inner_id(task.tid).is_some_and(|id| id != task.tid);
    if !*locks.is_namespaced.get_or_insert_with(is_namespaced) {
        return process.threads.contains_key(&inner).then_some(inner);
    }
    process.threads.keys().copied().find(|&tid| {
        let known = locks.inner_ids.entry(tid);
        inner > 0 && *known.or_insert_with(|| inner_id(tid).unwrap_or(0)) == inner
    })
}
