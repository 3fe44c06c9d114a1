//! Reads what can be known of a running thread without stopping it.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::clearance::Look;
use super::transfers::{Risk, Transfer};
use crate::model::Pid;
use crate::sys::clock;
use crate::sys::descriptor::{Descriptor, FileKind};
use crate::sys::memory::Remote;
use crate::sys::proc::{Entry, IoCount, Status, Task, TaskFile};

/// So much on each side of an sp is watched for changes.
const WATCHED: u64 = 4096;
/// A list of descriptors is believed for so many times as long as it took to go through.
const REUSE_FACTOR: u64 = 50;

/// One thread's files, and where its stack is in use.
#[derive(Default)]
pub struct Lookout {
    pub sp: Option<u64>,
    status: TaskFile,
    stat: TaskFile,
    schedstat: TaskFile,
    syscall: TaskFile,
    io: TaskFile,
}

/// The quick first part of a look.
pub struct Glance {
    pub status: Status,
    pub is_in_own_code: bool,
    stack: u64,
}

/// Which processes have a blocking socket, and until when that is believed.
#[derive(Default)]
pub struct BlockingSockets(FxHashMap<Pid, (bool, u64)>);

impl Lookout {
    pub fn io(&mut self, task: Task) -> Option<IoCount> {
        task.io(&mut self.io).ok()
    }

    pub fn entry(&mut self, task: Task) -> Option<Entry> {
        let entry = task.entry(&mut self.syscall).ok()??;
        self.sp = Some(entry.sp);
        Some(entry)
    }

    pub fn glance(&mut self, task: Task) -> Option<Glance> {
        let before = self.hash_stack(task);
        let status = task.status_through(&mut self.status).ok()?;
        let stack = self.hash_stack(task);
        Some(Glance {
            status,
            is_in_own_code: stack != before,
            stack,
        })
    }

    pub fn look(&mut self, task: Task, glance: &Glance) -> Look {
        let (sleeps, preemptions) = glance.status.switches();
        let count = task.schedstat(&mut self.schedstat).unwrap_or_default();
        // Moving the watched stretch now would pass for a change in it.
        let entry = task.entry(&mut self.syscall).ok().flatten();
        let is_interruptible = glance.status.state() != Some(b'D');
        Look {
            at: clock::now(),
            asleep: entry.map(|entry| risk_at(task, &entry, is_interruptible)),
            sleeps,
            preemptions,
            // `schedstat` counts arrivals on a CPU, and `status` departures.
            is_on_cpu: count.switches > sleeps + preemptions || count.switches == 0,
            run_ns: count.run_ns,
            io: self.io(task).unwrap_or_default(),
            user_ticks: (task.stat(&mut self.stat)).map_or(0, |stat| stat.user_ticks),
            stack: glance.stack,
            is_in_own_code: glance.is_in_own_code,
        }
    }

    fn hash_stack(&self, task: Task) -> u64 {
        let Some(sp) = self.sp else {
            return 0;
        };
        let mut bytes = [0; 2 * WATCHED as usize];
        let remote = Remote::of(task.tid);
        if remote.read(sp.saturating_sub(WATCHED), &mut bytes) == 0 {
            remote.read(sp, &mut bytes);
        }
        FxBuildHasher.hash_one(&bytes[..])
    }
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

pub fn risk_at(task: Task, entry: &Entry, is_interruptible: bool) -> Risk {
    let risk = |call| Transfer::of(task, call).risk_asleep(is_interruptible);
    entry.as_call().map_or(Risk::None, risk)
}
