//! What a blocked Java thread waits for: a monitor, a `ReentrantLock`, or the end of a safepoint.

use super::heap::Field;
use super::instance::{BLOCKED, Jvm};
use super::methods::{class_in_words, class_name};
use crate::model::Pid;
use crate::model::record::LockKind;
use crate::runtime::RuntimeLock;
use crate::runtime::memory::Reader;
use crate::sys::futex::FutexCall;

const PARK_BLOCKER: Field = ("java/lang/Thread", "parkBlocker");
const JAVA_THREAD: Field = ("java/lang/Thread", "eetop");
const OWNER: Field = (
    "java/util/concurrent/locks/AbstractOwnableSynchronizer",
    "exclusiveOwnerThread",
);
/// The owner has the object among its own locks, and has yet to notice the monitor.
const ANONYMOUS_OWNER: u64 = 1;
const MOST_MONITORS: usize = 4096;
const MOST_ON_LOCK_STACK: usize = 16;

impl Jvm {
    pub fn lock(&mut self, memory: &mut Reader, tid: Pid, wait: FutexCall) -> Option<RuntimeLock> {
        let thread = self.threads.find(&self.at, memory, tid)?;
        (memory.int(thread, self.at.thread_state)? == BLOCKED).then_some(())?;
        if let Some(monitor) = memory.pointer(thread, self.at.thread_monitor) {
            let object = self
                .heap
                .handle(&self.at, memory, monitor, self.at.monitor_object);
            return Some(RuntimeLock {
                kind: LockKind::Monitor,
                address: monitor,
                name: self.class_in_words(memory, object),
                holder: self.monitor_owner(memory, monitor, object),
            });
        }
        self.safepoint(memory, tid, wait)
            .or_else(|| self.synchronizer(memory, thread))
    }

    fn class_in_words(&self, memory: &mut Reader, object: Option<u64>) -> String {
        let class = object.and_then(|it| self.heap.class_of(&self.at, memory, it));
        let name = class.and_then(|it| class_name(&self.at, memory, it));
        name.map_or(String::new(), |it| class_in_words(&it))
    }

    /// From 13 on, stopped threads wait on a word that holds the safepoint's odd number. The one that
    /// asked for a collection waits elsewhere, but is in no native method that could have parked it.
    fn safepoint(&mut self, memory: &mut Reader, tid: Pid, wait: FutexCall) -> Option<RuntimeLock> {
        let heap = memory.pointer(self.at.collected_heap, 0)?;
        let is_collecting = memory.byte(heap, self.at.is_collecting)? != 0;
        let is_at_barrier = wait.command() == libc::FUTEX_WAIT && wait.expected % 2 == 1;
        let kind = match (is_collecting, is_at_barrier) {
            (true, true) => LockKind::Collection,
            (true, false) if self.walks.get(&tid)?.has_called_vm => LockKind::Collection,
            (false, true) => LockKind::Safepoint,
            _ => return None,
        };
        Some(RuntimeLock {
            kind,
            address: heap,
            name: String::new(),
            holder: None,
        })
    }

    /// The owner is a thread, an address in its stack, its number, or anonymous.
    fn monitor_owner(
        &mut self,
        memory: &mut Reader,
        monitor: u64,
        object: Option<u64>,
    ) -> Option<Pid> {
        let (at, owner) = (&self.at, memory.pointer(monitor, self.at.monitor_owner)?);
        self.threads.update(at, memory);
        if let Some(&tid) = self.threads.tids.get(&owner) {
            return Some(tid);
        }
        let mut is_owner = |thread: u64| match owner {
            ANONYMOUS_OWNER => {
                let (first, top) = (at.lock_stack_base, at.lock_stack_top);
                let stack = thread.wrapping_add(at.thread_lock_stack);
                // The top is an offset from the thread.
                let end = thread.wrapping_add(memory.int(stack, top)? as u64);
                let mut slots = (stack.wrapping_add(first)..end)
                    .step_by(8)
                    .take(MOST_ON_LOCK_STACK);
                Some(slots.any(|it| object.is_some() && memory.word(it, 0) == object))
            }
            _ if at.version >= 25 => Some(memory.word(thread, at.thread_owner_id)? == owner),
            _ => {
                let depth = memory
                    .word(thread, at.thread_stack_base)?
                    .wrapping_sub(owner);
                Some(depth < memory.word(thread, at.thread_stack_size)?)
            }
        };
        if self.last_owners.len() > MOST_MONITORS {
            self.last_owners.clear();
        }
        let last = self.last_owners.get(&monitor).into_iter();
        let thread =
            *(last.chain(self.threads.tids.keys())).find(|&&it| is_owner(it) == Some(true))?;
        self.last_owners.insert(monitor, thread);
        self.threads.tids.get(&thread).copied()
    }

    fn synchronizer(&mut self, memory: &mut Reader, thread: u64) -> Option<RuntimeLock> {
        let (at, heap) = (&self.at, &mut self.heap);
        let object = heap.handle(at, memory, thread, at.thread_object)?;
        let blocker = heap.follow(at, memory, object, PARK_BLOCKER)?;
        let owner = heap.follow(at, memory, blocker, OWNER)?;
        let owner = heap.field(at, memory, owner, JAVA_THREAD)?;
        self.threads.update(at, memory);
        let name = self.class_in_words(memory, Some(blocker));
        let outer_class = name.split('$').next()?;
        Some(RuntimeLock {
            kind: LockKind::Synchronizer,
            address: blocker,
            name: outer_class.rsplit('.').next()?.to_owned(),
            holder: self.threads.tids.get(&memory.word(owner, 0)?).copied(),
        })
    }
}
