//! Seizes every thread of a running process, racing with its clones, exits and execs.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use nix::errno::Errno;
use rustc_hash::FxHashSet;

use crate::engine::targets::refusal;
use crate::model::Pid;
use crate::sys::proc::{self, Task};
use crate::sys::ptrace;
use crate::sys::wait::{self, Report};

const STALL: Duration = Duration::from_millis(20);
/// Once its creator is seized a new thread is too, so only a storm needs more than a few rounds.
const MOST_ROUNDS: usize = 100;

/// Returns the threads that it seized. One that the kernel seized at birth reports by itself.
pub fn seize_process(pid: Pid, with_children: bool) -> Result<Vec<Pid>> {
    let (progress, (done, is_done)) = (&AtomicUsize::new(0), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        let reaper = std::thread::Builder::new().spawn_scoped(scope, move || {
            let (mut reaped, mut before) = (Vec::new(), usize::MAX);
            while is_done.recv_timeout(STALL) == Err(RecvTimeoutError::Timeout) {
                let now = progress.load(Relaxed);
                if std::mem::replace(&mut before, now) == now {
                    reaped.extend(reap_dead_threads(pid));
                }
            }
            reaped
        })?;
        let seized = seize_threads(pid, with_children, progress);
        drop(done);
        let (mut seized, reaped) = (seized?, reaper.join().unwrap_or_default());
        seized.retain(|tid| !reaped.contains(tid));
        Ok(seized)
    })
}

/// A seize waits for an exec to finish, and the exec for us to reap the threads that it killed.
fn reap_dead_threads(pid: Pid) -> Vec<Pid> {
    let mut dead = proc::threads(pid);
    dead.retain(|&tid| tid != pid && wait::peek(tid) == Some(Report::Ended));
    dead.iter().for_each(|&tid| wait::reap(tid));
    dead
}

fn seize_threads(pid: Pid, with_children: bool, progress: &AtomicUsize) -> Result<Vec<Pid>> {
    let (mut tried, mut seized) = (FxHashSet::default(), Vec::new());
    for _ in 0..MOST_ROUNDS {
        // An exec by a thread that we didn't have yet gives it the leader's id.
        if seized.contains(&pid) && needs_seizing(Task::leader(pid)) {
            tried.remove(&pid);
            seized.retain(|&tid| tid != pid);
        }
        let mut is_complete = true;
        for tid in proc::threads(pid)
            .into_iter()
            .filter(|&tid| tried.insert(tid))
        {
            progress.fetch_add(1, Relaxed);
            match ptrace::seize(tid, with_children) {
                Ok(()) => seized.push(tid),
                Err(Errno::ESRCH) => {}
                Err(errno) if needs_seizing(Task { pid, tid }) => {
                    return Err(refusal::explain(Task { pid, tid }, errno));
                }
                Err(_) => continue,
            }
            is_complete = false;
        }
        if is_complete {
            break;
        }
    }
    Ok(seized)
}

/// Whether a thread is alive and not yet ours.
fn needs_seizing(task: Task) -> bool {
    task.status().is_ok_and(|status| {
        let is_dead = matches!(status.state(), None | Some(b'Z' | b'X'));
        !is_dead && status.number("TracerPid") != Some(nix::unistd::gettid().as_raw())
    })
}
