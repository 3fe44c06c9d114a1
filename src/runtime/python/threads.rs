//! The interpreter's threads, and the GIL that they share.

use super::objects::Objects;
use crate::arch;
use crate::model::Pid;
use crate::runtime::pthread;

const MOST_INTERPRETERS: usize = 64;
const MOST_THREADS: usize = 1 << 16;
/// Two mutexes and two condition variables follow the GIL's own fields.
const GIL_WAITS: std::ops::Range<u64> = 32..32 + 2 * (48 + arch::PTHREAD_MUTEX_SIZE);

/// A `PyThreadState`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThreadState {
    pub address: u64,
    pub interpreter: u64,
    pub pthread: u64,
}

pub fn interpreters(objects: &mut Objects, runtime: u64) -> Vec<u64> {
    let (at, memory) = (objects.at, &mut objects.memory);
    let first = memory.pointer(runtime, at.interpreters);
    let all = std::iter::successors(first, |&it| memory.pointer(it, at.interpreter_next));
    all.take(MOST_INTERPRETERS).collect()
}

/// The newest first.
pub fn states(objects: &mut Objects, interpreter: u64, most: usize) -> Vec<ThreadState> {
    let (at, memory) = (objects.at, &mut objects.memory);
    let first = memory.pointer(interpreter, at.interpreter_threads);
    let mut seen = rustc_hash::FxHashSet::default();
    let all = std::iter::successors(first, |&it| memory.pointer(it, at.thread_next));
    let addresses = Vec::from_iter(
        all.take_while(|&it| seen.insert(it))
            .take(most.min(MOST_THREADS)),
    );
    let state = |address| {
        Some(ThreadState {
            address,
            interpreter,
            pthread: memory.pointer(address, at.thread_id)?,
        })
    };
    addresses.into_iter().filter_map(state).collect()
}

pub fn gil(objects: &mut Objects, runtime: u64, interpreter: u64) -> Option<u64> {
    match objects.at.minor {
        ..=11 => Some(runtime.wrapping_add(objects.at.runtime_gil)),
        _ => objects
            .memory
            .pointer(interpreter, objects.at.interpreter_gil),
    }
}

/// The free-threaded build has a field before the others, which says whether the GIL is in use.
fn gil_fields(objects: &Objects, gil: u64) -> u64 {
    gil.wrapping_add(if objects.at.is_free_threaded { 8 } else { 0 })
}

pub fn is_wait_for(objects: &Objects, gil: u64, futex: u64) -> bool {
    GIL_WAITS.contains(&futex.wrapping_sub(gil_fields(objects, gil)))
}

/// With musl, each waiter on a condition variable has a word of its own, in a list.
pub fn is_musl_wait_for(objects: &mut Objects, gil: u64, futex: u64) -> bool {
    const MOST_WAITERS: usize = 64;
    const NEXT: u64 = 8;
    const WORD: u64 = 20;
    let condition = gil_fields(objects, gil).wrapping_add(GIL_WAITS.start);
    let waiters = std::iter::successors(Some(condition), |&it| objects.memory.pointer(it, NEXT));
    (waiters.skip(1).take(MOST_WAITERS)).any(|waiter| waiter.wrapping_add(WORD) == futex)
}

/// After the interval between switches come the last holder, and whether it is held.
pub fn gil_holder(objects: &mut Objects, gil: u64) -> Option<Pid> {
    let fields = gil_fields(objects, gil);
    (objects.memory.int(fields, 16)? == 1).then_some(())?;
    let state = objects.memory.pointer(fields, 8)?;
    let pthread = objects.memory.pointer(state, objects.at.thread_id)?;
    pthread::tid(&mut objects.memory, pthread)
}
