//! One process's interpreter or virtual machine, once the recorder has recognised it.

use rustc_hash::FxHashMap;

use super::Job;
use crate::engine::blocked::{FutexThreads, InnerIds};
use crate::model::Pid;
use crate::model::observation::{Observation, StackCopy};
use crate::runtime::{Instance, Loaded};
use crate::sys::clock::{self, MILLISECOND, SECOND};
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
    /// The threads that wait for one of the runtime's locks, and their futex words.
    waiters: FxHashMap<Pid, u64>,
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
        self.found = loaded.map(|it| (it.clone(), it.layout.instance(it.bias)));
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
    pub fn look_for_runtime(&mut self, pid: Pid) -> Option<()> {
        let runtime = &mut self.processes.get_mut(&pid)?.runtime;
        if runtime.found.is_none() {
            runtime.begin(self.runtimes.get(pid, runtime.versions?.0));
        }
        Some(())
    }

    /// Adds the runtime's frames to the copy of a thread that stands still. Returns whether the
    /// recorder should see it at once, because new mappings may have brought a runtime.
    pub fn copy_runtime_frames(&mut self, task: Task, copy: &mut StackCopy) -> bool {
        let Some(process) = self.process(task.pid) else {
            return false;
        };
        let (version, versions) = (process.mappings.version(), &mut process.runtime.versions);
        let is_news = versions.is_none_or(|(_, latest)| latest != version);
        if version != 0 {
            versions.get_or_insert((version, 0)).1 = version;
        }
        let inquiry = self.inquire(task);
        copy.runtime = inquiry.map(|it| it.instance.stack(it.thread.inner, &it.memory, copy));
        copy.runtime.is_none() && is_news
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

    /// Notes the futex word that a thread now waits on, if any. Says whose lock it is, if that is
    /// one of the runtime's.
    pub fn note_runtime_wait(&mut self, task: Task, word: Option<u64>) -> Option<FutexThreads> {
        self.process(task.pid)?.runtime.waiters.remove(&task.tid);
        let (word, it) = (word?, self.inquire(task)?);
        let lock = it.instance.lock(it.thread.inner, word, &it.memory)?;
        let holder = lock.holder.and_then(|inner| it.ids.outer(task, inner));
        self.process(task.pid)?
            .runtime
            .waiters
            .insert(task.tid, word);
        Some(FutexThreads {
            lock: Some((lock.kind, lock.address)),
            owner: holder.filter(|&tid| tid != task.tid),
            joined: None,
        })
    }

    /// Each waiter for a runtime's lock, that lock's address and who holds it now.
    pub fn runtime_owners(&mut self, pid: Pid) -> Vec<(Pid, u64, Option<Pid>)> {
        let waiters = self.process(pid).map(|it| it.runtime.waiters.clone());
        let mut by_word = FxHashMap::default();
        let with_owner = |(tid, word)| {
            let read = || {
                let (task, it) = (Task { pid, tid }, self.inquire(Task { pid, tid })?);
                let lock = it.instance.lock(it.thread.inner, word, &it.memory)?;
                Some((
                    lock.address,
                    lock.holder.and_then(|id| it.ids.outer(task, id)),
                ))
            };
            let (address, holder) = (*by_word.entry(word).or_insert_with(read))?;
            Some((tid, address, holder))
        };
        waiters
            .into_iter()
            .flatten()
            .filter_map(with_owner)
            .collect()
    }

    /// For a dump: the tasks that are on no thread.
    pub fn report_tasks(&mut self) {
        for pid in self.pids() {
            let tid = self
                .process(pid)
                .and_then(|it| it.threads.keys().next().copied());
            if let Some(it) = tid.and_then(|tid| self.inquire(Task { pid, tid })) {
                let tasks = it.instance.tasks(&it.memory);
                self.channel.send(Observation::Tasks(pid, tasks));
            }
        }
    }
}
