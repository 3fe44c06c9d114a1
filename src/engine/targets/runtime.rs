//! One process's interpreter or virtual machine, once the recorder has recognised it.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::Job;
use crate::engine::blocked::{FutexThreads, InnerIds};
use crate::engine::memory::RuntimeReader;
use crate::model::Pid;
use crate::model::observation::{Observation, StackCopy};
use crate::runtime::{Instance, Loaded, RuntimeLock};
use crate::sys::clock::{self, MILLISECOND, SECOND};
use crate::sys::futex::FutexCall;
use crate::sys::memory::Remote;
use crate::sys::proc::Task;

/// A thread's name is read again after twice as long each time, from the first to the second.
const NAME_GAPS: (u64, u64) = (4 * MILLISECOND, SECOND);

#[derive(Default)]
pub struct ProcessRuntime {
    found: Option<(Loaded, Box<dyn Instance>)>,
    /// The first and the latest version of the mappings that a stack was copied with.
    versions: Option<(u64, u64)>,
    threads: FxHashMap<Pid, RuntimeThread>,
    /// The threads that wait for one of the runtime's locks, with their waits and its address.
    waiters: FxHashMap<Pid, (FutexCall, u64)>,
}

#[derive(Default)]
struct RuntimeThread {
    inner: Pid,
    name: Option<String>,
    name_due_at: u64,
    name_gap: u64,
}

/// The runtime, with what it takes to ask it about one thread.
struct Inquiry<'a> {
    instance: &'a mut dyn Instance,
    thread: &'a mut RuntimeThread,
    memory: Remote<'a>,
    ids: &'a mut InnerIds,
}

impl ProcessRuntime {
    fn begin(&mut self, loaded: Option<Loaded>) {
        self.found = loaded.and_then(|it| Some((it.clone(), it.layout.instance(it.bias)?)));
    }

    pub(super) fn reader<'a>(
        &'a mut self,
        task: Task,
        ids: &mut InnerIds,
        memory: Remote<'a>,
    ) -> Option<RuntimeReader<'a>> {
        let (instance, tid) = (self.found.as_mut()?.1.as_mut(), ids.inner(task)?);
        self.threads.entry(task.tid).or_default().inner = tid;
        Some(RuntimeReader {
            instance,
            tid,
            is_leader: task.tid == task.pid,
            memory,
        })
    }

    /// That of a child that has just been forked.
    pub(super) fn inherited(&self) -> Self {
        let mut runtime = Self::default();
        runtime.begin(self.found.as_ref().map(|found| found.0.clone()));
        runtime
    }

    pub(super) fn remove_thread(&mut self, tid: Pid) {
        self.waiters.remove(&tid);
        if let Some(((_, instance), thread)) = self.found.as_mut().zip(self.threads.remove(&tid)) {
            instance.forget(thread.inner);
        }
    }

    pub(super) fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub(super) fn thread_name(&self, tid: Pid) -> Option<&str> {
        self.threads.get(&tid)?.name.as_deref()
    }
}

impl Job {
    fn inquire(&mut self, task: Task) -> Option<Inquiry<'_>> {
        let process = self.processes.get_mut(&task.pid)?;
        let (runtime, ids) = (&mut process.runtime, &mut process.locks.ids);
        let (_, instance) = runtime.found.as_mut()?;
        let thread = runtime.threads.entry(task.tid).or_default();
        thread.inner = ids.inner(task)?;
        Some(Inquiry {
            instance: instance.as_mut(),
            thread,
            memory: process.mappings.remote(task),
            ids,
        })
    }

    /// Takes over what the recorder has recognised. Comes first in a look at a thread, so that all of
    /// the look has the runtime or none of it has.
    pub fn look_for_runtime(&mut self, task: Task) -> Option<()> {
        let runtime = &mut self.processes.get_mut(&task.pid)?.runtime;
        if runtime.found.is_none() {
            runtime.begin(self.runtimes.get(task.pid, runtime.versions?.0));
        }
        self.let_runtime_catch_up(task.tid)
    }

    pub(super) fn let_runtime_catch_up(&mut self, tid: Pid) -> Option<()> {
        let task = self.task(tid)?;
        let it = self.inquire(task)?;
        let reason = it.instance.catch_up(&it.memory).err()?;
        self.warn("runtime", task.pid, &format!("{{}} {reason}"));
        Some(())
    }

    /// Whether the recorder should see a copy at once, because it may find the runtime's frames
    /// missing: new mappings can bring a runtime, and the walk to its code can take new tables.
    pub fn may_lack_runtime(&mut self, pid: Pid, copy: &StackCopy) -> bool {
        let Some(process) = self.process(pid) else {
            return false;
        };
        let (version, runtime) = (process.mappings.version(), &mut process.runtime);
        let is_news = runtime.versions.is_none_or(|(_, latest)| latest != version);
        if version != 0 {
            runtime.versions.get_or_insert((version, 0)).1 = version;
        }
        copy.runtime.is_none() && (is_news || runtime.found.is_some())
    }

    pub fn is_computing(&mut self, tid: Pid) -> bool {
        let inquiry = self.task(tid).and_then(|task| self.inquire(task));
        inquiry.is_some_and(|it| it.instance.is_computing(it.thread.inner, &it.memory))
    }

    /// Reads the name that the program knows a thread by, if that is due. A main thread keeps the
    /// kernel's, which is its process's.
    pub fn read_runtime_name(&mut self, task: Task) -> Option<()> {
        let inquiry = (task.tid != task.pid).then(|| self.inquire(task))??;
        let (thread, now) = (inquiry.thread, clock::now());
        (now >= thread.name_due_at).then_some(())?;
        thread.name_gap = (thread.name_gap * 2).clamp(NAME_GAPS.0, NAME_GAPS.1);
        thread.name_due_at = now + thread.name_gap;
        thread.name = Some(
            inquiry
                .instance
                .thread_name(thread.inner, &inquiry.memory)?,
        );
        Some(())
    }

    /// Notes the call that a thread now waits in, if any. Says whose lock it wants, if that is one of
    /// the runtime's.
    pub fn note_runtime_wait(
        &mut self,
        task: Task,
        call: Option<(i64, [u64; 6])>,
    ) -> Option<FutexThreads> {
        self.process(task.pid)?.runtime.waiters.remove(&task.tid);
        let wait = FutexCall::of(call)?;
        let lock = self.runtime_lock(task, wait)?;
        let waiters = &mut self.process(task.pid)?.runtime.waiters;
        waiters.insert(task.tid, (wait, lock.address));
        Some(FutexThreads {
            owner: lock.holder.filter(|&tid| tid != task.tid),
            lock: Some(lock),
            ..FutexThreads::default()
        })
    }

    /// Its holder goes by the sampler's id for it.
    fn runtime_lock(&mut self, task: Task, wait: FutexCall) -> Option<RuntimeLock> {
        let it = self.inquire(task)?;
        let lock = it.instance.lock(it.thread.inner, wait, &it.memory)?;
        let holder = lock.holder.and_then(|inner| it.ids.outer(task, inner));
        Some(RuntimeLock { holder, ..lock })
    }

    /// Each waiter for a runtime's lock, that lock's address and who holds it now.
    pub fn runtime_owners(&mut self, pid: Pid) -> Vec<(Pid, u64, Option<Pid>)> {
        let waiters = self.process(pid).map(|it| it.runtime.waiters.clone());
        let (mut holders, mut owners) = (FxHashMap::default(), Vec::new());
        for (tid, (wait, address)) in waiters.into_iter().flatten() {
            if let Entry::Vacant(unknown) = holders.entry(address)
                && let Some(lock) = self.runtime_lock(Task { pid, tid }, wait)
            {
                unknown.insert(lock.holder);
            }
            owners.extend(holders.get(&address).map(|&it| (tid, address, it)));
        }
        owners
    }

    /// For a dump. The recorder reads them, so that no thread is held meanwhile.
    pub fn ask_for_tasks(&self) {
        for (&pid, process) in &self.processes {
            if let Some(&tid) = process.threads.keys().min() {
                self.channel.send(Observation::TasksWanted { pid, tid });
            }
        }
    }
}
