//! Reads what can be known of a running thread without stopping it.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::transfer_evidence::Look;
use super::transfers::{Risk, Transfer};
use crate::model::Pid;
use crate::sys::clock;
use crate::sys::descriptor::{Descriptor, FileKind};
use crate::sys::memory::Remote;
use crate::sys::proc::{KernelEntry, Status, Task, TaskFiles};

/// So much on each side of an sp is watched for changes.
const WATCHED: u64 = 4096;
/// A list of descriptors is believed for so many times as long as it took to go through.
const REUSE_FACTOR: u64 = 50;

/// The quick first part of a look.
pub struct QuickLook {
    pub status: Status,
    pub is_in_own_code: bool,
    stack: u64,
}

/// Which processes have a blocking socket, and until when that is believed.
#[derive(Default)]
pub struct BlockingSockets(FxHashMap<Pid, (bool, u64)>);

impl QuickLook {
    /// `sp` is where the thread's stack was last known to be in use.
    pub fn take(files: &mut TaskFiles, sp: Option<u64>) -> Option<Self> {
        let before = hash_stack(files.task, sp);
        let status = files.status().ok()?;
        let stack = hash_stack(files.task, sp);
        Some(Self {
            status,
            is_in_own_code: stack != before,
            stack,
        })
    }

    pub fn complete(&self, files: &mut TaskFiles) -> Look {
        let (sleeps, preemptions) = self.status.switches();
        let count = files.schedstat().unwrap_or_default();
        let entry = files.entry().ok().flatten();
        let is_interruptible = self.status.state() != Some(b'D');
        Look {
            at: clock::now(),
            asleep: entry.map(|entry| risk_at(files.task, &entry, is_interruptible)),
            sleeps,
            preemptions,
            // `schedstat` counts arrivals on a CPU, and `status` departures.
            is_on_cpu: count.switches > sleeps + preemptions || count.switches == 0,
            run_ns: count.run_ns,
            io: files.io().unwrap_or_default(),
            user_ticks: files.stat().map_or(0, |stat| stat.user_ticks),
            stack: self.stack,
            is_in_own_code: self.is_in_own_code,
        }
    }
}

fn hash_stack(task: Task, sp: Option<u64>) -> u64 {
    let Some(sp) = sp else {
        return 0;
    };
    let mut bytes = [0; 2 * WATCHED as usize];
    let remote = Remote::of(task.tid);
    if remote.read(sp.saturating_sub(WATCHED), &mut bytes) == 0 {
        remote.read(sp, &mut bytes);
    }
    FxBuildHasher.hash_one(&bytes[..])
}

impl BlockingSockets {
    pub fn has_any(&mut self, task: Task) -> bool {
        let began = clock::now();
        let (has_any, until) = self.0.entry(task.pid).or_default();
        if began >= *until {
            let is_one =
                |it: Descriptor| it.kind() == Some(FileKind::Socket) && !it.is_nonblocking();
            *has_any = Descriptor::all(task).any(is_one);
            *until = began + (clock::now() - began) * REUSE_FACTOR;
        }
        *has_any
    }

    pub fn forget(&mut self, pid: Pid) {
        self.0.remove(&pid);
    }
}

pub fn risk_at(task: Task, entry: &KernelEntry, is_interruptible: bool) -> Risk {
    let risk = |call| Transfer::of(task, call).risk_asleep(is_interruptible);
    entry.as_call().map_or(Risk::None, risk)
}
