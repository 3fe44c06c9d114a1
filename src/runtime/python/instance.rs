//! One Python process.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::code::CodeCache;
use super::frames;
use super::objects::Objects;
use super::threads::{self, ThreadState};
use super::versions::Offsets;
use crate::model::Pid;
use crate::model::record::{LockKind, StackEnd};
use crate::model::runtime::{Entry, RuntimeStack};
use crate::runtime::memory::Reader;
use crate::runtime::{Instance, ProcessMemory, RuntimeLock, Standstill, pthread};
use crate::sys::budget::Budget;
use crate::sys::clock::MILLISECOND;
use crate::sys::futex::FutexCall;

/// A thread that has only now begun to run Python code is among so many at the head of the list.
const NEWEST: usize = 4;
const MOST_IN_OTHER_INTERPRETER: usize = 32;

pub struct Python {
    offsets: Offsets,
    evaluator: Range<u64>,
    known: Known,
}

struct Known {
    /// The address of `_PyRuntime`.
    runtime: u64,
    threads: FxHashMap<Pid, Thread>,
    gils: Vec<u64>,
    is_musl: bool,
    /// By interpreter: `threading._active`, which is never replaced.
    active_threads: FxHashMap<u64, u64>,
    codes: CodeCache,
    /// For the first search for a thread, and for those that may well be in vain.
    budgets: [Budget; 2],
}

#[derive(Default)]
struct Thread {
    state: Option<ThreadState>,
    /// The whole list has been searched for it.
    was_sought: bool,
    /// The blocks of memory that its last walk used.
    blocks: Vec<u64>,
}

impl Python {
    pub fn new(offsets: Offsets, runtime: u64, evaluator: Range<u64>) -> Self {
        let known = Known {
            runtime,
            threads: FxHashMap::default(),
            gils: Vec::new(),
            is_musl: false,
            active_threads: FxHashMap::default(),
            codes: CodeCache::default(),
            budgets: [
                Budget::new(10, 100 * MILLISECOND),
                Budget::new(200, 10 * MILLISECOND),
            ],
        };
        Self {
            offsets,
            evaluator,
            known,
        }
    }

    fn with_objects<T>(
        &mut self,
        memory: &dyn ProcessMemory,
        copied: &[(u64, Vec<u8>)],
        look: impl FnOnce(&mut Known, &mut Objects) -> T,
    ) -> T {
        let (at, memory) = (&self.offsets, Reader::new(memory, copied));
        look(&mut self.known, &mut Objects { at, memory })
    }
}

impl Known {
    /// The state in which a thread is running Python code. One with no frames says nothing: its
    /// thread may have another by now, and until a new thread starts, its state has its creator's id.
    fn state(&mut self, objects: &mut Objects, tid: Pid) -> Option<ThreadState> {
        let thread = self.threads.entry(tid).or_default();
        if let Some(state) = thread.state.take()
            && objects.memory.word(state.address, objects.at.thread_id) == Some(state.pthread)
            && frames::innermost(objects, state.address) != Some(0)
        {
            return Some(*thread.state.insert(state));
        }
        let turn = usize::from(thread.was_sought);
        let found = |known: &Self| known.threads.get(&tid)?.state;
        self.search(objects, NEWEST);
        if found(self).is_none() {
            let mut budget = self.budgets[turn];
            let was_sought = budget.spend(|| self.search(objects, usize::MAX)).is_some();
            self.threads.entry(tid).or_default().was_sought |= was_sought;
            self.budgets[turn] = budget;
        }
        found(self)
    }

    /// A thread that calls into another interpreter has a state, and a chain, in each.
    fn stack(
        &mut self,
        objects: &mut Objects,
        own: ThreadState,
        is_in_evaluator: bool,
    ) -> Option<RuntimeStack> {
        let mut chains = Vec::new();
        for interpreter in threads::interpreters(objects, self.runtime) {
            let states = match interpreter == own.interpreter {
                true => vec![own],
                false => threads::states(objects, interpreter, MOST_IN_OTHER_INTERPRETER),
            };
            for state in states.iter().filter(|it| it.pthread == own.pthread) {
                let mut frames = Vec::with_capacity(64);
                let start = (state.address, is_in_evaluator);
                let end = frames::walk(objects, &mut self.codes, start, &mut frames);
                let end = end.unwrap_or(StackEnd::RuntimeTorn);
                chains.push(RuntimeStack {
                    frames,
                    end,
                    segments: Vec::new(),
                });
            }
        }
        chains.sort_by_key(|chain| match chain.frames.last()?.entry? {
            Entry::OnStack(address) => Some(address),
            Entry::Evaluation => None,
        });
        chains.into_iter().reduce(RuntimeStack::called_by)
    }

    fn search(&mut self, objects: &mut Objects, most: usize) {
        self.gils.clear();
        for interpreter in threads::interpreters(objects, self.runtime) {
            self.gils
                .extend(threads::gil(objects, self.runtime, interpreter));
            for state in threads::states(objects, interpreter, most) {
                if frames::innermost(objects, state.address).is_some_and(|frame| frame != 0)
                    && let Some(tid) = pthread::tid(&mut objects.memory, state.pthread)
                {
                    self.is_musl = pthread::is_musl(&mut objects.memory, state.pthread);
                    self.threads
                        .entry(tid)
                        .or_default()
                        .state
                        .get_or_insert(state);
                }
            }
        }
    }

    fn thread_name(&mut self, objects: &mut Objects, tid: Pid) -> Option<String> {
        let ThreadState {
            interpreter,
            pthread,
            ..
        } = self.state(objects, tid)?;
        let known = self.active_threads.get(&interpreter).copied();
        let find = || objects.global(interpreter, "threading", "_active");
        let active = known.or_else(|| self.budgets[0].spend(find)?)?;
        self.active_threads.insert(interpreter, active);
        let thread = objects.numbered_item(active, pthread)?;
        // `threading` makes up one of these for a thread that native code has started.
        (objects.type_name(thread)? != "_DummyThread").then_some(())?;
        let name = objects.attribute(thread, "_name")?;
        Some(objects.text(name)?.decoded())
    }
}

impl Instance for Python {
    fn stack(&mut self, still: Standstill) -> Option<RuntimeStack> {
        let (tid, is_in_evaluator) = (still.tid, self.evaluator.contains(&still.registers.pc));
        let stack = self.with_objects(still.memory, still.copied, |known, objects| {
            let thread = known.threads.entry(tid).or_default();
            let is_known = thread.state.is_some();
            objects.memory.prefetch(&thread.blocks);
            let state = known.state(objects, tid)?;
            let stack = known.stack(objects, state, is_in_evaluator);
            // A search reads much that a walk never will.
            let thread = known.threads.get_mut(&tid).filter(|_| is_known);
            (thread.into_iter()).for_each(|thread| objects.memory.used(&mut thread.blocks));
            stack
        });
        stack.or(Some(RuntimeStack::EMPTY))
    }

    fn thread_name(&mut self, tid: Pid, memory: &dyn ProcessMemory) -> Option<String> {
        self.with_objects(memory, &[], |known, objects| {
            known.thread_name(objects, tid)
        })
    }

    fn lock(
        &mut self,
        _: Pid,
        FutexCall { word, .. }: FutexCall,
        memory: &dyn ProcessMemory,
    ) -> Option<RuntimeLock> {
        self.with_objects(memory, &[], |known, objects| {
            let gil = known.gils.iter().find(|&&gil| {
                threads::is_wait_for(objects, gil, word)
                    || known.is_musl && threads::is_musl_wait_for(objects, gil, word)
            })?;
            Some(RuntimeLock {
                kind: LockKind::Gil,
                address: *gil,
                name: String::new(),
                holder: threads::gil_holder(objects, *gil),
            })
        })
    }

    fn forget(&mut self, tid: Pid) {
        self.known.threads.remove(&tid);
    }
}
