//! One JVM.

use rustc_hash::FxHashMap;

use super::Exports;
use super::frames::{self, Generated, Walker};
use super::heap::Heap;
use super::offsets::Offsets;
use super::tables::Tables;
use super::threads::Threads;
use crate::model::Pid;
use crate::model::record::StackEnd;
use crate::model::runtime::RuntimeStack;
use crate::runtime::memory::Reader;
use crate::runtime::segments::Frame;
use crate::runtime::{Instance, ProcessMemory, RuntimeLock, Standstill};
use crate::sys::budget::Budget;
use crate::sys::clock::{self, MILLISECOND};
use crate::sys::futex::FutexCall;

const VERSIONS: [u32; 4] = [11, 17, 21, 25];
// A `JavaThreadState`.
const IN_NATIVE: i32 = 4;
const IN_JAVA: i32 = 8;
pub const BLOCKED: i32 = 10;
/// Before 20 a sweeper frees code without a collection, but needs several rounds for that.
const SWEEP_TIME: u64 = 50 * MILLISECOND;

pub struct HotSpot {
    exports: Exports,
    bias: u64,
    state: State,
    /// For finding out whether it has started.
    budget: Budget,
}

enum State {
    Starting,
    Described(Tables, Box<Offsets>),
    Running(Box<Jvm>),
    Unknown,
}

pub struct Jvm {
    pub at: Offsets,
    pub threads: Threads,
    pub heap: Heap,
    pub walks: FxHashMap<Pid, LastWalk>,
    /// The thread that last turned out to own each monitor.
    pub last_owners: FxHashMap<u64, u64>,
    code: Generated,
    /// The address of the count of unloaded classes.
    unloads: Option<u64>,
    /// The count of collections and the time, when the code cache's epoch began.
    epoch_began: (i32, u64),
}

#[derive(Default)]
pub struct LastWalk {
    /// Its innermost frame was a Java method's, or a stub's.
    pub has_called_vm: bool,
    /// What it read before its first frame.
    blocks: Vec<u64>,
    identities: Vec<u64>,
    epoch: u64,
}

impl HotSpot {
    pub(super) fn new(exports: Exports, bias: u64) -> Self {
        Self {
            exports,
            bias,
            state: State::Starting,
            budget: Budget::new(5, 20 * MILLISECOND),
        }
    }

    fn with_jvm<T>(
        &mut self,
        memory: &dyn ProcessMemory,
        look: impl FnOnce(&mut Jvm, &mut Reader) -> Option<T>,
    ) -> Option<T> {
        match &mut self.state {
            State::Running(jvm) => look(jvm, &mut Reader::new(memory, &[])),
            _ => None,
        }
    }
}

/// `None` if it is too early to tell.
fn describe(memory: &mut Reader, exports: &Exports, bias: u64) -> Option<Result<State, String>> {
    let tables = Tables::read(memory, exports, bias)?;
    let version = memory.int(tables.get("Abstract_VM_Version::_vm_major_version")?, 0)? as u32;
    memory.pointer(tables.get("StubRoutines::_call_stub_return_address")?, 0)?;
    let problem =
        |cause: String| format!("runs HotSpot {version}, so only native frames are shown; {cause}");
    if !VERSIONS.contains(&version) {
        let known = VERSIONS.map(|it| it.to_string()).join(", ");
        return Some(Err(problem(format!("Java {known} can be read"))));
    }
    let offsets =
        Offsets::new(version, &tables).map_err(|it| problem(format!("this build lacks {it}")));
    Some(offsets.map(|at| State::Described(tables, Box::new(at))))
}

impl Jvm {
    fn catch_up_with_collector(&mut self, memory: &mut Reader) -> Option<()> {
        let heap = memory.pointer(self.at.collected_heap, 0)?;
        let (collections, now) = (memory.int(heap, self.at.collections)?, clock::now());
        let unloads = self
            .unloads
            .map_or(Some(collections as u64), |it| memory.word(it, 0))?;
        self.code.methods.note_unloads(unloads);
        if collections != self.epoch_began.0
            || self.at.version < 20 && now > self.epoch_began.1 + SWEEP_TIME
        {
            self.epoch_began = (collections, now);
            self.code.cache.epoch += 1;
        }
        Some(())
    }

    fn stack(&mut self, still: &mut Standstill, last: &mut LastWalk) -> Option<RuntimeStack> {
        let memory = &mut Reader::new(still.memory, still.copied);
        memory.prefetch(&last.blocks);
        let thread = self.threads.find(&self.at, memory, still.tid);
        let (Some(thread), Some(())) = (thread, self.catch_up_with_collector(memory)) else {
            return Some(RuntimeStack::EMPTY);
        };
        let anchored =
            frames::anchored(&self.at, memory, thread.wrapping_add(self.at.thread_anchor));
        let state = memory.int(thread, self.at.thread_state);
        memory.used(&mut last.blocks);
        let (innermost, registers) = match anchored {
            Some(frame) => (frame, *still.registers),
            None if matches!(state, Some(IN_NATIVE | BLOCKED)) => return Some(RuntimeStack::EMPTY),
            None => match still.native.find_generated(still.position(), memory) {
                Ok(found) => (Frame::at(&found), found.registers),
                Err(StackEnd::NotSampled) => return None,
                Err(_) => return Some(RuntimeStack::EMPTY),
            },
        };
        if !self.code.cache.contains(innermost.pc) {
            return Some(RuntimeStack::EMPTY);
        }
        if std::mem::replace(&mut last.epoch, self.code.cache.epoch) != self.code.cache.epoch {
            memory.prefetch_at(last.identities.iter().copied());
        }
        last.identities.clear();
        let mut walker = Walker {
            at: &self.at,
            memory,
            code: &mut self.code,
            identities: &mut last.identities,
            is_in_native_method: false,
        };
        let stack = walker.walk(innermost, &registers);
        last.has_called_vm = !walker.is_in_native_method;
        Some(stack)
    }
}

impl Instance for HotSpot {
    fn catch_up(&mut self, memory: &dyn ProcessMemory) -> Result<(), String> {
        let memory = &mut Reader::new(memory, &[]);
        if let State::Running(jvm) = &mut self.state {
            jvm.code.settle(&jvm.at, memory);
        }
        if matches!(self.state, State::Starting)
            && let Some(Some(described)) = self
                .budget
                .spend(|| describe(memory, &self.exports, self.bias))
        {
            self.state = State::Unknown;
            self.state = described?;
        }
        if let State::Described(tables, at) = &self.state
            && let Some(code) = Generated::new(at, memory)
            && let Some(heap) = Heap::new(at, memory, tables)
        {
            let unloads = tables.counter(memory, "java.cls.unloadedClasses");
            self.state = State::Running(Box::new(Jvm {
                at: **at,
                threads: Threads::default(),
                heap,
                walks: FxHashMap::default(),
                last_owners: FxHashMap::default(),
                code,
                unloads,
                epoch_began: (0, 0),
            }));
        }
        Ok(())
    }

    fn stack(&mut self, mut still: Standstill) -> Option<RuntimeStack> {
        let State::Running(jvm) = &mut self.state else {
            return Some(RuntimeStack::EMPTY);
        };
        let mut last = jvm.walks.remove(&still.tid).unwrap_or_default();
        last.has_called_vm = false;
        let stack = jvm.stack(&mut still, &mut last);
        jvm.walks.insert(still.tid, last);
        stack
    }

    fn thread_name(&mut self, tid: Pid, memory: &dyn ProcessMemory) -> Option<String> {
        self.with_jvm(
            memory,
            |Jvm {
                 at, threads, heap, ..
             },
             memory| {
                let thread = threads.find(at, memory, tid)?;
                let object = heap.handle(at, memory, thread, at.thread_object)?;
                let name = heap.follow(at, memory, object, ("java/lang/Thread", "name"))?;
                heap.string(at, memory, name).filter(|it| !it.is_empty())
            },
        )
    }

    fn is_computing(&mut self, tid: Pid, memory: &dyn ProcessMemory) -> bool {
        let state = self.with_jvm(memory, |jvm, memory| {
            let thread = jvm.threads.find(&jvm.at, memory, tid)?;
            memory.int(thread, jvm.at.thread_state)
        });
        state == Some(IN_JAVA)
    }

    fn lock(
        &mut self,
        tid: Pid,
        wait: FutexCall,
        memory: &dyn ProcessMemory,
    ) -> Option<RuntimeLock> {
        self.with_jvm(memory, |jvm, memory| jvm.lock(memory, tid, wait))
    }

    fn forget(&mut self, tid: Pid) {
        if let State::Running(jvm) = &mut self.state {
            jvm.threads.forget(tid);
            jvm.walks.remove(&tid);
        }
    }
}
