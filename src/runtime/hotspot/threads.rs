//! Which `JavaThread` each thread has.

use rustc_hash::FxHashMap;

use super::offsets::Offsets;
use crate::binary::bytes::u64_at;
use crate::model::Pid;
use crate::runtime::memory::Reader;

const MOST_THREADS: usize = 1 << 16;

#[derive(Default)]
pub struct Threads {
    by_tid: FxHashMap<Pid, u64>,
    pub tids: FxHashMap<u64, Pid>,
    /// The list's address and length when it was last read.
    listed: Option<(u64, i32)>,
}

fn tid_of(at: &Offsets, memory: &mut Reader, thread: u64) -> Option<Pid> {
    let os_thread = memory.pointer(thread, at.thread_os)?;
    memory.int(os_thread, at.os_thread_id)
}

impl Threads {
    /// `None` for a thread that runs no Java code, such as the collector's.
    pub fn find(&mut self, at: &Offsets, memory: &mut Reader, tid: Pid) -> Option<u64> {
        match self.by_tid.get(&tid) {
            Some(&thread) if tid_of(at, memory, thread) == Some(tid) => return Some(thread),
            // It has detached itself.
            Some(_) => self.forget(tid),
            None => {}
        }
        self.update(at, memory);
        self.by_tid.get(&tid).copied()
    }

    pub fn forget(&mut self, tid: Pid) {
        if let Some(thread) = self.by_tid.remove(&tid) {
            self.tids.remove(&thread);
            self.listed = None;
        }
    }

    /// Adds those that are new.
    pub fn update(&mut self, at: &Offsets, memory: &mut Reader) -> Option<()> {
        let now = (
            memory.pointer(at.thread_list, 0)?,
            memory.int(at.thread_count, 0)?,
        );
        (self.listed.replace(now) != Some(now)).then_some(())?;
        let threads = match at.version {
            11 => {
                let chain =
                    std::iter::successors(Some(now.0), |&it| memory.pointer(it, at.thread_next));
                Vec::from_iter(chain.take(MOST_THREADS))
            }
            _ => {
                let count = (memory.int(now.0, at.list_length)? as usize).min(MOST_THREADS);
                let array = memory.pointer(now.0, at.list_threads)?;
                let bytes = memory.bytes_once(array, 0, 8 * count)?;
                Vec::from_iter((0..count).filter_map(|it| u64_at(&bytes, 8 * it)))
            }
        };
        for thread in threads {
            if !self.tids.contains_key(&thread)
                && self.tids.len() < MOST_THREADS
                && let Some(tid) = tid_of(at, memory, thread).filter(|&tid| tid > 0)
            {
                self.tids.insert(thread, tid);
                if let Some(former) = self.by_tid.insert(tid, thread) {
                    self.tids.remove(&former);
                }
            }
        }
        Some(())
    }
}
