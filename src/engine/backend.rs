//! What follows a job's lifecycle and gets the stacks of its running threads.

use anyhow::Result;

use super::targets::{Job, SampleRequest};
use crate::model::Pid;
use crate::model::record::{Engine, State};
use crate::model::registers::Registers;
use crate::sys::proc::KernelEntry;

/// What others may need to know of a backend.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// For the capture's header.
    pub engine: Engine,
    /// It is told of each new mapping, so nobody need guess when to read them.
    pub reports_mappings: bool,
    /// It is told of the end of every process that it follows.
    pub reports_every_exit: bool,
    /// It can get a running thread's stack at any moment.
    pub samples_on_demand: bool,
    /// It holds threads at every call, which the kernel counts as time asleep.
    pub distorts_run_times: bool,
    /// Its targets can't be traced by anything else, a sanitizer included.
    pub occupies_ptrace: bool,
}

pub(super) trait Backend {
    fn abilities(&self) -> Abilities;
    /// Sleeps until that time or a SIGCHLD, and handles what has happened.
    fn wait(&mut self, job: &mut Job, until: u64);
    /// Follows a child from its coming exec on.
    fn await_exec(&mut self, pid: Pid) -> Result<()>;
    /// Adds a process to the job, with all its threads.
    fn attach(&mut self, job: &mut Job, pid: Pid) -> Result<()>;
    /// Handles what has happened, without waiting.
    fn pump(&mut self, job: &mut Job);
    /// Arranges for a snapshot of a running thread, now or soon.
    fn sample_running(&mut self, job: &mut Job, tid: Pid, request: SampleRequest);
    /// Does what can't wait until the backend is dropped.
    fn finish(&mut self, job: &mut Job);

    /// Arranges for a better snapshot of a blocked thread, if that does it no harm.
    fn stop_blocked(&mut self, _job: &mut Job, _tid: Pid, _request: SampleRequest) {}
    /// Arranges to see a thread's next few calls, from its next stop on. Returns whether it would
    /// take a stop to begin.
    fn watch_calls(&mut self, _tid: Pid) -> bool {
        false
    }
    /// A thread has ended, or has blocked while it was owed a snapshot.
    fn settle(&mut self, _job: &mut Job, _tid: Pid) {}
    /// Whether it is still working on a snapshot that it will finish by itself.
    fn is_busy(&self) -> bool {
        false
    }
    /// A thread has been found asleep, and its stack is about to be copied.
    fn note_asleep(&mut self, _job: &mut Job, _tid: Pid, _entry: &KernelEntry, _state: State) {}
    /// Whether that copy is sound, given whether the thread has run meanwhile.
    fn confirm_asleep(&mut self, _job: &mut Job, _tid: Pid, has_run: bool) -> bool {
        !has_run
    }
    /// Whether a thread is known to have entered no system call since its last sample.
    fn has_made_no_call(&self, _tid: Pid) -> bool {
        false
    }
    /// Whether a thread has neither slept nor stopped since its last sample, so that a new one
    /// can wait.
    fn has_stayed_awake(&mut self, _job: &mut Job, _tid: Pid) -> bool {
        false
    }
    /// Whether a thread that `/proc` shows in a tracing stop is waiting for this backend.
    fn holds(&self, _tid: Pid) -> bool {
        false
    }
    /// All the registers of a thread in a system call, if they are known without a stop.
    fn registers_in_call(&self, _tid: Pid) -> Option<Registers> {
        None
    }
}
