//! Keeps the job's tree in step with births and execs. All of it happens after the release.

use std::os::unix::fs::MetadataExt;

use crate::engine::targets::Job;
use crate::model::Pid;
use crate::model::observation::Origin;
use crate::sys::proc::{Status, Task};
use crate::sys::ptrace;

const PRIVILEGE_LOST: &str = "{} is setuid or setgid, and runs without that privilege while it is \
    traced; run the sampler as root, or use --no-children or --engine perf";

/// Adds a thread or a process that has stopped for the first time, with this sp.
pub fn adopt(job: &mut Job, tid: Pid, sp: Option<u64>) {
    let pid = match ptrace::is_leader(tid) {
        true => Some(tid),
        false => (Status::read(&format!("/proc/{tid}/status")).ok()).and_then(|s| s.number("Tgid")),
    };
    let task = Task {
        pid: pid.unwrap_or(tid),
        tid,
    };
    let Ok(stat) = task.stat() else {
        return;
    };
    if task.pid == tid {
        job.start_process(tid, stat.parent, stat.name.clone(), Origin::Fork);
    }
    job.start_thread(task, Some(stat.name));
    if let Some((thread, sp)) = job.thread(tid).filter(|_| task.pid != tid).zip(sp) {
        thread.stack.note_first_sp(sp);
    }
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
