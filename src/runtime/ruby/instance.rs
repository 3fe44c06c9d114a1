//! One Ruby process.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::code::CodeCache;
use super::discover::Globals;
use super::frames;
use super::objects::Objects;
use super::threads::{self, Thread};
use super::versions::Offsets;
use crate::model::Pid;
use crate::model::record::{LockKind, StackEnd};
use crate::model::runtime::RuntimeStack;
use crate::runtime::memory::Reader;
use crate::runtime::{Instance, ProcessMemory, RuntimeLock, Standstill};
use crate::sys::budget::Budget;
use crate::sys::clock::MILLISECOND;
use crate::sys::futex::FutexCall;

pub struct Ruby {
    offsets: Offsets,
    globals: Arc<Globals>,
    bias: u64,
    vm: Option<u64>,
    symbols: Option<u64>,
    discovery: Budget,
    threads: Threads,
    codes: CodeCache,
    /// By thread: the blocks of memory that its last walk used.
    blocks: FxHashMap<Pid, Vec<u64>>,
}

struct Threads {
    /// `None` for one that was sought in vain.
    by_tid: FxHashMap<Pid, Option<Thread>>,
    /// For the first search for a thread, and for those that may well be in vain.
    budgets: [Budget; 2],
}

impl Ruby {
    pub fn new(offsets: Offsets, globals: Arc<Globals>, bias: u64) -> Self {
        let budgets = [(10, 100), (200, 10)].map(|it| Budget::new(it.0, it.1 * MILLISECOND));
        Self {
            offsets,
            globals,
            bias,
            vm: None,
            symbols: None,
            discovery: Budget::new(50, 20 * MILLISECOND),
            threads: Threads {
                by_tid: FxHashMap::default(),
                budgets,
            },
            codes: CodeCache::default(),
            blocks: FxHashMap::default(),
        }
    }
}

impl Threads {
    /// Ruby gives the native thread of one that has ended to the next.
    fn get(&mut self, objects: &mut Objects, tid: Pid) -> Option<Thread> {
        let known = self.by_tid.insert(tid, None);
        let is_current = |it: &Thread| Thread::at(objects, it.address) == Some(*it);
        if let Some(thread) = known.flatten().filter(is_current) {
            self.by_tid.insert(tid, Some(thread));
            return Some(thread);
        }
        let note = |found, thread| {
            if self.by_tid.len() < threads::MOST_THREADS || found == tid {
                self.by_tid.insert(found, Some(thread));
            }
            found == tid
        };
        let budget = &mut self.budgets[usize::from(known == Some(None))];
        budget.spend(|| threads::search(objects, note));
        *self.by_tid.get(&tid)?
    }
}

impl Instance for Ruby {
    fn catch_up(&mut self, memory: &dyn ProcessMemory) -> Result<(), String> {
        if self.symbols.is_none() {
            self.discovery.spend(|| {
                self.vm = self.vm.or_else(|| self.globals.vm(self.bias, memory));
                let objects = &mut Objects {
                    at: &self.offsets,
                    memory: Reader::new(memory, &[]),
                    vm: self.vm?,
                    symbols: None,
                };
                self.symbols = Some(self.globals.symbols(self.bias, memory, objects)?);
                // What was read before has no names for its classes.
                self.codes = CodeCache::default();
                Some(())
            });
        }
        Ok(())
    }

    fn stack(&mut self, still: Standstill) -> Option<RuntimeStack> {
        let mut stack = RuntimeStack::EMPTY;
        let Some(vm) = self.vm else {
            return Some(stack);
        };
        let objects = &mut Objects {
            at: &self.offsets,
            memory: Reader::new(still.memory, still.copied),
            vm,
            symbols: self.symbols,
        };
        let blocks = self.blocks.entry(still.tid).or_default();
        objects.memory.prefetch(blocks);
        let thread = self.threads.get(objects, still.tid);
        if let Some(context) = thread.and_then(|it| it.context(objects)) {
            let end = frames::walk(objects, &mut self.codes, context, &mut stack.frames);
            stack.end = end.unwrap_or(StackEnd::RuntimeTorn);
            objects.memory.used(blocks);
        }
        Some(stack)
    }

    fn lock(
        &mut self,
        tid: Pid,
        wait: FutexCall,
        memory: &dyn ProcessMemory,
    ) -> Option<RuntimeLock> {
        let objects = &mut Objects {
            at: &self.offsets,
            memory: Reader::new(memory, &[]),
            vm: self.vm?,
            symbols: None,
        };
        let thread = self.threads.get(objects, tid)?;
        let address = threads::wanted_gvl(objects, thread, wait.word)?;
        Some(RuntimeLock {
            kind: LockKind::Gvl,
            address,
            name: String::new(),
            holder: threads::gvl_holder(objects, address),
        })
    }

    fn forget(&mut self, tid: Pid) {
        self.threads.by_tid.remove(&tid);
        self.blocks.remove(&tid);
    }
}
