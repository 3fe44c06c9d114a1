//! Attaches to a selection with its descendants, and to what joins it later.

use anyhow::{Result, bail};
use rustc_hash::FxHashSet;

use super::backend::Backend;
use super::targets::{Job, Selection, refusal};
use crate::model::Pid;
use crate::sys::clock::MILLISECOND;
use crate::sys::proc::{self, Task};

const CGROUP_INTERVAL: u64 = 100 * MILLISECOND;
const MOST_GENERATIONS: usize = 1000;

pub struct Attacher {
    selection: Selection,
    /// Processes that can't be sampled, so that each is tried once.
    passed_over: FxHashSet<Pid>,
    next_look_at: u64,
}

impl Attacher {
    pub fn new(selection: Selection) -> Self {
        Self {
            selection,
            passed_over: FxHashSet::default(),
            next_look_at: 0,
        }
    }

    pub fn attach_all(&mut self, job: &mut Job, backend: &mut dyn Backend) -> Result<()> {
        let mut first_error = None;
        for pid in self.selection.pids.clone() {
            match attach(job, backend, pid) {
                Err(error) if self.selection.is_exact => return Err(error),
                Err(error) => drop(first_error.get_or_insert(self.pass_over(job, pid, error))),
                Ok(()) => {}
            }
        }
        if job.is_empty() {
            bail!(first_error.unwrap_or(anyhow::anyhow!("the target ended before it was sampled")));
        }
        // A child born from now on is reported, so whoever is missing was there before its parent
        // was attached to, and shows in the next listing.
        let generations = if job.settings.with_children {
            MOST_GENERATIONS
        } else {
            0
        };
        for _ in 0..generations {
            let mut children = proc::processes();
            children.retain(|&pid| self.is_unknown(job, pid) && is_child(job, pid));
            if children.is_empty() {
                break;
            }
            children
                .into_iter()
                .for_each(|pid| self.try_attach(job, backend, pid));
        }
        Ok(())
    }

    pub fn attach_newcomers(&mut self, job: &mut Job, backend: &mut dyn Backend, now: u64) {
        if now < self.next_look_at {
            return;
        }
        self.next_look_at = now + CGROUP_INTERVAL;
        let Some(pids) = self.selection.cgroup_members() else {
            return;
        };
        self.passed_over.retain(|pid| pids.contains(pid));
        for pid in pids {
            if self.is_unknown(job, pid) {
                self.try_attach(job, backend, pid);
            }
        }
    }

    pub fn has_targets(&mut self, job: &Job) -> bool {
        if self.selection.is_cgroup() {
            let is_new = |pid| self.is_unknown(job, pid) && refusal::check_target(pid).is_ok();
            return !job.is_empty()
                || self
                    .selection
                    .cgroup_members()
                    .into_iter()
                    .flatten()
                    .any(is_new);
        }
        let pids = &mut self.selection.pids;
        while pids.pop_if(|pid| !job.has_process(*pid)).is_some() {}
        !pids.is_empty()
    }

    fn is_unknown(&self, job: &Job, pid: Pid) -> bool {
        !job.has_process(pid) && !self.passed_over.contains(&pid)
    }

    fn try_attach(&mut self, job: &mut Job, backend: &mut dyn Backend, pid: Pid) {
        if refusal::check_target(pid).is_ok()
            && let Err(error) = attach(job, backend, pid)
        {
            self.pass_over(job, pid, error);
        }
        if !job.has_process(pid) {
            self.passed_over.insert(pid);
        }
    }

    fn pass_over(&mut self, job: &mut Job, pid: Pid, error: anyhow::Error) -> anyhow::Error {
        self.passed_over.insert(pid);
        if refusal::check_target(pid).is_ok() {
            job.warn(
                "passed over",
                pid,
                &format!("a process was left out: {error:#}"),
            );
        }
        error
    }
}

fn is_child(job: &Job, pid: Pid) -> bool {
    let stat = Task::leader(pid).stat();
    stat.is_ok_and(|stat| job.has_process(stat.parent))
}

fn attach(job: &mut Job, backend: &mut dyn Backend, pid: Pid) -> Result<()> {
    backend.pump(job);
    if job.has_process(pid) {
        return Ok(());
    }
    if !refusal::is_32_bit(pid) {
        return backend.attach(job, pid);
    }
    job.found_process(pid, &Task::leader(pid).stat()?);
    for tid in proc::threads(pid) {
        job.start_thread(Task { pid, tid }, None);
    }
    job.mark_foreign(pid);
    Ok(())
}
