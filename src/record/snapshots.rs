//! From a snapshot to a sample.

use super::host::Host;
use super::recorder::{Recorder, Unwound};
use super::space::Space;
use crate::arch::{FP, SP};
use crate::model::observation::{Memory, Retake, Snapshot, Stack, StackCopy, Wait, word_in};
use crate::model::record::{Activity, Lock, Record, Sample, Sink, StackEnd};
use crate::model::resource::Resource;
use crate::model::runtime::RuntimeStack;
use crate::model::waits::CHILD_NOTICE;
use crate::model::{Pid, Tick};
use crate::sys::proc::Task;
use crate::unwind::Walk;

/// The stack as it was copied, and the code as it is now.
struct Copied<'a>(&'a StackCopy, Pid, &'a mut dyn Host);

impl Memory for Copied<'_> {
    fn word(&mut self, address: u64) -> Result<u64, StackEnd> {
        let word = self
            .0
            .pieces
            .iter()
            .find_map(|piece| word_in(piece, address));
        word.ok_or(match self.0.is_unchecked && !self.0.pieces.is_empty() {
            true => StackEnd::StackNotCopied,
            false => StackEnd::UnreadableStack,
        })
    }

    fn code(&mut self, address: u64, length: usize) -> Vec<u8> {
        self.2.code(self.1, address, length)
    }
}

impl<S: Sink> Recorder<S> {
    /// Returns what the engine could do for a better stack.
    pub(super) fn snapshot(&mut self, snapshot: Snapshot) -> Option<Retake> {
        let Snapshot { tid, since, .. } = snapshot;
        let (pid, mut retake) = (self.threads.get(&tid)?.pid, None);
        let stack = match snapshot.stack {
            Stack::Copied(copy) => {
                self.unwind(Task { pid, tid }, &copy)
                    .inspect(|&Unwound { end, .. }| {
                        let has_runtime =
                            (self.processes.get(&pid)).is_some_and(|it| it.space.runtime.is_some());
                        let needs_runtime = has_runtime && copy.runtime.is_none();
                        let needs_walk = end == StackEnd::StackNotCopied;
                        let needs_stop =
                            end == StackEnd::UnknownRegister && copy.registers.get(FP).is_none();
                        retake = (copy.is_unchecked && (needs_walk || needs_stop) || needs_runtime)
                            .then_some(Retake {
                                tid,
                                since,
                                needs_walk,
                            });
                    })
            }
            Stack::Missing(end) => Some(Unwound::empty(end)),
            Stack::Unchanged => None,
        };
        let activity = self.activity(pid, snapshot.wait);
        let thread = self.threads.get_mut(&tid)?;
        // A new sample shows that the thread woke then, even if it waits as it did before.
        let child_ended_at = self.processes.get(&pid).and_then(|it| it.child_ended_at);
        if child_ended_at.is_some_and(|end| since <= end.saturating_add(CHILD_NOTICE)) {
            thread.written.take_if(|_| activity.awaited.is_some());
        }
        if let Some(stack) = stack {
            thread.stack = stack;
        }
        thread.activity = Some(activity);
        self.write_sample(tid, since);
        retake
    }

    fn unwind(&mut self, task: Task, copy: &StackCopy) -> Option<Unwound> {
        // The kernel's own workers, such as io_uring's, have no user state.
        if copy.registers.pc == 0 && copy.registers.get(SP) == Some(0) {
            return Some(Unwound::empty(StackEnd::Root));
        }
        let space = self.processes.get(&task.pid)?.space.clone();
        let mut walk = self.walk(&space, task, copy);
        if matches!(walk.end, StackEnd::UnknownCode | StackEnd::BadReturnAddress) {
            walk = self
                .walk_with_newer_maps(&space, task, copy, walk.unmapped)
                .unwrap_or(walk);
        }
        let mut frames = Vec::with_capacity(copy.kernel_frames.len() + walk.frames.len());
        if let Some((&pc, callers)) = copy.kernel_frames.split_first() {
            let kernel = self.modules.kernel();
            self.define_module(kernel);
            frames.push((kernel, pc));
            frames.extend(
                callers
                    .iter()
                    .map(|address| (kernel, address.wrapping_sub(1))),
            );
        }
        let space = &self.processes.get(&task.pid)?.space;
        frames.extend(walk.frames.iter().map(|&address| space.locate(address)));
        let mut unwound = Unwound {
            frames,
            ..Unwound::empty(walk.end)
        };
        if let Some(runtime) = space.runtime.clone() {
            let stack = copy
                .runtime
                .as_ref()
                .unwrap_or(const { &RuntimeStack::NOT_READ });
            // Under perf, generated code keeps the names of a perf map.
            let is_unread = !copy.is_from_kernel && stack.segments.is_empty();
            let code = Some(space.code.clone()).filter(|_| is_unread);
            self.merge(&mut unwound, &walk, (&runtime, stack), code.as_deref());
        }
        Some(unwound)
    }

    /// The process may have gone on to map something else there, even to exec. So the mappings
    /// that it has now are believed only where they make the stack whole.
    fn walk_with_newer_maps(
        &mut self,
        known: &Space,
        task: Task,
        copy: &StackCopy,
        unmapped: u64,
    ) -> Option<Walk> {
        let regions = known.regions_extended_by(self.host.mappings(task, unmapped)?)?;
        let space = self.space_with(task, regions)?;
        let walk = self.walk(&space, task, copy);
        walk.end.error().is_none().then(|| {
            self.set_space(task.pid, space, None);
            walk
        })
    }

    fn walk(&mut self, space: &Space, task: Task, copy: &StackCopy) -> Walk {
        let memory = &mut Copied(copy, task.tid, self.host.as_mut());
        let (walker, start) = (&mut self.walker, (&*space.code, &copy.registers));
        let walk = walker.walk(start.0, start.1, copy.segments(), memory);
        (self.spaces.depth_probe).follow(&walk, walker, start, memory);
        walk
    }

    fn activity(&mut self, pid: Pid, wait: Wait) -> Activity {
        let mut lock = None;
        if let Resource::Futex {
            address,
            kind,
            owner,
            joined,
            ..
        } = wait.resource
        {
            let process = self.processes.get(&pid);
            let global = process.and_then(|process| process.space.locate_variable(address));
            let (module, module_address) = global.unwrap_or_default();
            lock = Some(Lock {
                address,
                module,
                module_address,
                owner: self.thread_id(owner),
                joined: self.thread_id(joined),
                kind: kind.into(),
            });
        }
        Activity {
            id: 0,
            state: wait.state.into(),
            call: wait.call,
            target: wait.resource.describe(),
            lock,
            awaited: wait.awaited,
        }
    }

    /// Writes a thread's latest snapshot, unless the sample that holds says the same.
    pub(super) fn write_sample(&mut self, tid: Pid, tick: Tick) {
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        let Some(activity) = &thread.activity else {
            return;
        };
        let mut hold = |id| self.modules.note_sample(id);
        activity.lock.iter().for_each(|lock| hold(lock.module));
        (thread.stack.names.iter()).for_each(|name| self.journal.name(name));
        let sample = Sample {
            thread: thread.record.id,
            tick: 0,
            node: self.journal.stack(&thread.stack.frames, hold),
            end: thread.stack.end.into(),
            activity: self.journal.activity(activity),
        };
        if thread.written.replace(sample) != Some(sample) {
            self.journal
                .write(Record::Sample(Sample { tick, ..sample }));
        }
    }
}
