//! The threads of each ractor, and the GVL that they share.

use super::frames;
use super::objects::Objects;
use crate::model::Pid;
use crate::runtime::pthread;

/// In the VM.
const RACTORS: u64 = 8;
pub const MAIN_RACTOR: u64 = 32;
pub const MAIN_THREAD: u64 = 40;
/// In a thread, which begins with its links in its ractor's ring.
const PREVIOUS: u64 = 8;
pub const RACTOR: u64 = 24;
pub const VM: u64 = 32;
const NATIVE_THREAD: u64 = 40;
pub const MOST_THREADS: usize = 1 << 16;
const MOST_RACTORS: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub struct Thread {
    pub address: u64,
    pub pthread: u64,
}

impl Thread {
    /// `None` if it has ended, or has no native thread now.
    pub fn at(objects: &mut Objects, address: u64) -> Option<Self> {
        let (at, memory) = (objects.at, &mut objects.memory);
        (memory.word(address, VM)? == objects.vm).then_some(())?;
        let context = memory.pointer(address, at.thread_context)?;
        memory.pointer(context, frames::STACK)?;
        let native = match at.minor {
            1 => address,
            _ => memory.pointer(address, NATIVE_THREAD)?,
        };
        let pthread = memory.pointer(native, at.pthread)?;
        Some(Self { address, pthread })
    }

    pub fn tid(self, objects: &mut Objects) -> Option<Pid> {
        pthread::tid(&mut objects.memory, self.pthread)
    }

    /// That of the fiber that it runs now.
    pub fn context(self, objects: &mut Objects) -> Option<u64> {
        objects
            .memory
            .pointer(self.address, objects.at.thread_context)
    }
}

/// How far into a ractor its list of threads is. The main thread is the first in its own.
fn list_offset(objects: &mut Objects) -> Option<u64> {
    let (vm, memory) = (objects.vm, &mut objects.memory);
    let (ractor, thread) = (
        memory.pointer(vm, MAIN_RACTOR)?,
        memory.pointer(vm, MAIN_THREAD)?,
    );
    memory.word(thread, PREVIOUS)?.checked_sub(ractor)
}

/// Passes each thread to `is_wanted`, the newest of each ractor first, until that says yes.
pub fn search(objects: &mut Objects, mut is_wanted: impl FnMut(Pid, Thread) -> bool) -> Option<()> {
    let (list, vm) = (list_offset(objects)?, objects.vm);
    let mut node = objects.memory.pointer(vm, RACTORS)?;
    // The main ractor is the first.
    let node_offset = node.wrapping_sub(objects.memory.word(vm, MAIN_RACTOR)?);
    let mut threads_left = MOST_THREADS;
    for _ in 0..MOST_RACTORS {
        let head = node.wrapping_sub(node_offset).wrapping_add(list);
        let mut address = objects.memory.pointer(head, PREVIOUS)?;
        while address != head {
            threads_left = threads_left.checked_sub(1)?;
            if let Some(thread) = Thread::at(objects, address)
                && thread
                    .tid(objects)
                    .is_some_and(|tid| is_wanted(tid, thread))
            {
                return Some(());
            }
            address = objects.memory.pointer(address, PREVIOUS)?;
        }
        node = objects
            .memory
            .pointer(node, 0)
            .filter(|&it| it != vm.wrapping_add(RACTORS))?;
    }
    None
}

/// The address of the GVL, if a thread that waits on this futex wants it. The thread has one condition
/// variable for that and for sleeping, so it is told by being in the queue.
pub fn wanted_gvl(objects: &mut Objects, thread: Thread, futex: u64) -> Option<u64> {
    let (list, at, memory) = (list_offset(objects)?, objects.at, &mut objects.memory);
    let gvl = memory.pointer(thread.address, RACTOR)?.wrapping_add(list);
    let node = thread.address.wrapping_add(at.thread_queue_node);
    let next = memory.pointer(node, 0).filter(|&next| next != node);
    let is_queued = next.is_some_and(|next| memory.word(next, PREVIOUS) == Some(node));
    (is_queued || futex.wrapping_sub(gvl) < at.gvl_end).then_some(gvl)
}

pub fn gvl_holder(objects: &mut Objects, gvl: u64) -> Option<Pid> {
    let holder = objects.memory.pointer(gvl, objects.at.gvl_holder)?;
    Thread::at(objects, holder)?.tid(objects)
}
