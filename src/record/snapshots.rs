//! From a snapshot to a sample.

use super::tree::Tree;
use crate::arch::{FP, SP};
use crate::engine::Order;
use crate::model::observation::{Memory, Retake, Snapshot, Stack, StackCopy, Wait, word_in};
use crate::model::record::{Activity, Lock, Record, Sample, StackEnd};
use crate::model::{Pid, Tick};
use crate::sys::maps;
use crate::sys::memory::Remote;
use crate::sys::proc::Task;
use crate::unwind::{Walk, Walker};

/// The stack as it was copied, and the code as it is now.
struct Copied<'a>(&'a StackCopy, Pid);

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
        Remote::of(self.1).bytes(address, length)
    }
}

impl Tree {
    pub(super) fn snapshot(&mut self, snapshot: Snapshot, walker: &mut Walker) {
        let Snapshot {
            tid,
            since,
            wait,
            stack,
        } = snapshot;
        let Some(pid) = self.threads.get(&tid).map(|thread| thread.pid) else {
            return;
        };
        let stack = match stack {
            Stack::Copied(copy) => self.unwind(Task { pid, tid }, since, &copy, walker),
            Stack::Missing(end) => Some((Vec::new(), end)),
            Stack::Unchanged => None,
        };
        let activity = self.activity(pid, wait);
        if let Some(thread) = self.threads.get_mut(&tid) {
            if let Some(stack) = stack {
                (thread.frames, thread.end) = stack;
            }
            thread.activity = Some(activity);
        }
        self.write_sample(tid, since);
    }

    fn unwind(
        &mut self,
        task: Task,
        since: Tick,
        copy: &StackCopy,
        walker: &mut Walker,
    ) -> Option<(Vec<(u32, u64)>, StackEnd)> {
        // The kernel's own workers, such as io_uring's, have no user state.
        if copy.registers.pc == 0 && copy.registers.get(SP) == Some(0) {
            return Some((Vec::new(), StackEnd::Root));
        }
        let space = &self.processes.get(&task.pid)?.space;
        let mut walk = walker.walk(&space.code, &copy.registers, &mut Copied(copy, task.tid));
        if matches!(walk.end, StackEnd::UnknownCode | StackEnd::BadReturnAddress) {
            walk = self
                .walk_with_newer_maps(task, copy, walker)
                .unwrap_or(walk);
        }
        let needs_walk = walk.end == StackEnd::StackNotCopied;
        let needs_stop = walk.end == StackEnd::UnknownRegister && copy.registers.get(FP).is_none();
        if copy.is_unchecked && (needs_walk || needs_stop) {
            let tid = task.tid;
            self.channel.order(Order::Retake(Retake {
                tid,
                since,
                needs_walk,
            }));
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
        Some((frames, walk.end))
    }

    /// The process may have gone on to map something else there, even to exec. So the mappings
    /// that it has now are believed only where they make the stack whole.
    fn walk_with_newer_maps(
        &mut self,
        task: Task,
        copy: &StackCopy,
        walker: &mut Walker,
    ) -> Option<Walk> {
        let later = self.maps_budget.spend(|| maps::executable(task))?.ok()?;
        let regions = self
            .processes
            .get(&task.pid)?
            .space
            .regions_extended_by(later)?;
        let space = self.space_with(task, regions)?;
        let walk = walker.walk(&space.code, &copy.registers, &mut Copied(copy, task.tid));
        walk.end.error().is_none().then(|| {
            self.set_space(task.pid, space, None);
            walk
        })
    }

    fn activity(&mut self, pid: Pid, wait: Wait) -> Activity {
        let space = self.processes.get(&pid).map(|process| &process.space);
        let lock = wait.futex.map(|address| {
            let global = space.and_then(|space| space.locate_variable(address));
            let (module, module_address) = global.unwrap_or_default();
            let owner = wait.owner.and_then(|tid| self.threads.get(&tid));
            Lock {
                address,
                module,
                module_address,
                owner: owner.map_or(0, |thread| thread.record.id),
            }
        });
        Activity {
            id: 0,
            state: wait.state.into(),
            call: wait.call,
            target: self.sockets.describe(pid, wait.target),
            lock,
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
        let mut hold = |id| (self.modules.get(id).into_iter()).for_each(|e| e.is_sampled = true);
        activity.lock.iter().for_each(|lock| hold(lock.module));
        let sample = Sample {
            thread: thread.record.id,
            tick: 0,
            node: self.journal.stack(&thread.frames, hold),
            end: thread.end.into(),
            activity: self.journal.activity(activity),
        };
        if thread.written.replace(sample) != Some(sample) {
            self.journal
                .write(Record::Sample(Sample { tick, ..sample }));
        }
    }
}
