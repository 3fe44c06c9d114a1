//! Keeps the job's tree in step with births and execs. All of it happens after the release.

use std::os::unix::fs::MetadataExt;

use crate::engine::targets::Job;
use crate::model::Pid;
use crate::model::observation::Origin;
use crate::sys::proc::{Status, Task};
use crate::sys::ptrace;

const PRIVILEGE_LOST: &str = "{} is setuid or setgid, and runs without that privilege while it is \
    traced; run the sampler as root, or use --no-children or --engine perf";

/// Adds a thread or a process that has stopped for the first time, with this sp. A thread is likely
/// to belong to `last_grown`, the process of the one before it.
pub fn adopt(job: &mut Job, tid: Pid, sp: Option<u64>, last_grown: &mut Pid) -> Option<()> {
    let is_of = |pid| ptrace::is_thread_of(pid, tid);
    if !is_of(*last_grown) || *last_grown == tid {
        if is_of(tid) {
            let stat = Task::leader(tid).stat().ok()?;
            job.start_process(tid, stat.parent, stat.name.clone(), Origin::Fork);
            job.start_thread(Task::leader(tid), Some(stat.name));
            return Some(());
        }
        *last_grown = (Status::read(&format!("/proc/{tid}/status")).ok()?).number("Tgid")?;
    }
    // Many threads end before a tick, and the first look at the others reads their own names.
    let (pid, name) = (*last_grown, job.process(*last_grown)?.name.clone());
    job.start_thread(Task { pid, tid }, Some(name));
    job.thread(tid)?.stack.note_first_sp(sp?);
    Some(())
}

pub fn note_exec(job: &mut Job, pid: Pid) {
    let task = Task::leader(pid);
    let stat = task.stat();
    let (parent, name) = stat.map(|s| (s.parent, s.name)).unwrap_or_default();
    job.start_process(pid, parent, name.clone(), Origin::Exec);
    job.start_thread(task, Some(name));
    if !nix::unistd::geteuid().is_root() && lost_privilege(task) {
        job.warn("setuid", pid, PRIVILEGE_LOST);
    }
}

fn lost_privilege(task: Task) -> bool {
    let Ok(file) = std::fs::metadata(task.path("exe")) else {
        return false;
    };
    let wanted = [("Uid", 0o4000, file.uid()), ("Gid", 0o2000, file.gid())];
    wanted.into_iter().any(|(field, bit, id)| {
        let effective = || {
            let status = task.status().ok()?;
            status.field(field)?.split_whitespace().nth(1)?.parse().ok()
        };
        file.mode() & bit != 0 && effective() != Some(id)
    })
}
