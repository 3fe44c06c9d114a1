//! The C library's record of a thread. A runtime's own copy of a thread's id can be missing, or stale
//! after a fork, but this one is always right.

use super::memory::Reader;
use crate::arch;
use crate::model::Pid;

pub fn tid(memory: &mut Reader, pthread: u64) -> Option<Pid> {
    let (in_glibc, in_musl) = arch::PTHREAD_TID;
    let offset = match is_musl(memory, pthread) {
        true => in_musl,
        false => in_glibc,
    };
    memory.int(pthread, offset)
}

/// musl's structure begins with a pointer to itself, and then has a ring of all threads. glibc's
/// has such pointers in its first and third words on x86-64, and none on arm64.
pub fn is_musl(memory: &mut Reader, pthread: u64) -> bool {
    let is_self = [0, 8, 16, 24].map(|at| memory.word(pthread, at) == Some(pthread));
    is_self[0] && is_self != [true, false, true, false]
}
