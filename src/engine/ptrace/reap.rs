//! Hands a child that has ended to its parent at a moment when SIGCHLD does no harm.
//!
//! The kernel sends that signal when the tracer reaps the child, to the thread that forked it. An
//! untraced thread sleeps through an ignored one. A traced thread wakes, which cuts a transfer
//! short. And if that thread is in one of our stops, another is woken in its place, and gets a
//! bare EINTR if the first then takes the signal.

use super::look::{self, QuickLook};
use super::transfer_evidence::{Evidence, Finding, LOOK_GAP, Look};
use super::transfers::{Risk, Transfer};
use super::{Tracer, requests, stop};
use crate::engine::calls::{self, Effect};
use crate::engine::targets::Job;
use crate::model::Pid;
use crate::sys::clock::{self, MILLISECOND, SECOND};
use crate::sys::proc::Task;
use crate::sys::wait;

/// The parent may be asking for the child without waiting, so doubt alone delays it only so long.
const PATIENCE_IN_DOUBT: u64 = 30 * MILLISECOND;
/// A parent that has had less CPU time than this has had no chance to show where it is.
const RUN_IN_DOUBT: u64 = 5 * MILLISECOND;
const PATIENCE_WITH_STARVED: u64 = SECOND;
/// Another of the parent's threads may be waiting for the child.
const PATIENCE_WITH_THREADS: u64 = SECOND;
const LONGEST_GAP: u64 = 10 * MILLISECOND;

/// A process that has ended and is not yet reaped.
pub struct Zombie {
    since: u64,
    pub retry_at: u64,
    evidence: Evidence,
    /// The first look at the parent since it was last known to be in a transfer.
    first_in_doubt: Option<Look>,
    has_interrupted_parent: bool,
}

enum Obstacle {
    /// The program that embeds the sampler is the parent, and the status is for it to take.
    OwnChild,
    Doubt,
    /// The parent is in one of our stops, or has yet to run after one. The kernel would choose
    /// another thread, and on a busy machine that can last.
    Stop,
    /// The parent is in one, or has not run enough to show otherwise.
    Transfer,
}

impl Tracer {
    /// Reaps a process now, or as soon as that is harmless.
    pub(super) fn reap_process(&mut self, job: &mut Job, pid: Pid) {
        let now = clock::now();
        let mut zombie = self.zombies.remove(&pid).unwrap_or(Zombie {
            since: now,
            retry_at: now,
            evidence: Evidence::default(),
            first_in_doubt: None,
            has_interrupted_parent: false,
        });
        let parent = self.forking_thread(job, pid);
        let obstacle = parent.and_then(|tid| self.obstacle(job, tid, &mut zombie));
        let patience = match obstacle {
            None => 0,
            Some(Obstacle::OwnChild) => {
                zombie.retry_at = u64::MAX;
                self.zombies.insert(pid, zombie);
                return;
            }
            Some(Obstacle::Stop | Obstacle::Transfer)
                if parent.is_some_and(|tid| has_other_threads(job, tid)) =>
            {
                PATIENCE_WITH_THREADS
            }
            Some(Obstacle::Doubt | Obstacle::Stop) => PATIENCE_IN_DOUBT,
            Some(Obstacle::Transfer) => u64::MAX,
        };
        let waited = now - zombie.since;
        if waited >= patience {
            self.forking_threads.remove(&pid);
            return wait::reap(pid);
        }
        zombie.retry_at = now + (waited / 8).clamp(LOOK_GAP, LONGEST_GAP);
        self.zombies.insert(pid, zombie);
    }

    /// What speaks against a SIGCHLD for this thread now.
    fn obstacle(&mut self, job: &mut Job, tid: Pid, zombie: &mut Zombie) -> Option<Obstacle> {
        if tid == Task::own().pid {
            return Some(Obstacle::OwnChild);
        }
        self.poll(job, tid);
        let has_other_threads = has_other_threads(job, tid);
        let files = &mut job.thread(tid)?.files;
        let task = files.task;
        let parent = (self.tracees.get_mut(&tid)).filter(|it| !it.state.is_parked)?;
        if parent.state.is_interrupted {
            return Some(Obstacle::Stop);
        }
        // One that has just been released shows its call until its CPU takes note, but is not asleep.
        let is_awake = has_other_threads && files.stat().is_ok_and(|it| it.state == b'R');
        let entry = files.entry().ok().flatten().filter(|_| !is_awake);
        let effect = (entry.and_then(|entry| entry.call)).map(|call| calls::traits(call.0).effect);
        let risk = entry.map(|entry| look::risk_at(task, &entry, true));
        if (effect, risk) == (Some(Effect::Resumes), Some(Risk::None)) {
            // Unless what looks like a sleep is a stop that has come since.
            return wait::peek(tid).map(|_| Obstacle::Stop);
        }
        let quick = QuickLook::take(files, parent.safety.sp)?;
        let status = &quick.status;
        let bit = libc::SIGCHLD as u32 - 1;
        let wakes_nobody = status.has_bit("SigIgn", bit);
        if wakes_nobody || status.has_bit("SigBlk", bit) || !stop::is_ignored(status, libc::SIGCHLD)
        {
            return None;
        }
        let followed = parent.state.call().map(|call| Transfer::of(task, call));
        let is_in_transfer = match risk.or(followed.map(|call| call.risk_asleep(true))) {
            Some(risk) => risk != Risk::None,
            None => parent.safety.is_in_same_write(files),
        };
        if is_in_transfer {
            zombie.first_in_doubt = None;
            return Some(Obstacle::Transfer);
        }
        if entry.is_none() {
            let is_guarded = parent.state.guards;
            let has_socket = self.blocking_sockets.has_any(task);
            let look = quick.complete(files);
            let has_run_on = |last: Look| look.sleeps == last.sleeps && look.run_ns > last.run_ns;
            let is_past_stops = look.is_on_cpu || zombie.evidence.last().is_some_and(has_run_on);
            let finding = zombie.evidence.add(look, has_socket);
            let is_outside = finding == Finding::IsOutside;
            let first = *zombie.first_in_doubt.get_or_insert(look);
            let is_starved = look.run_ns < first.run_ns + RUN_IN_DOUBT
                && look.at < first.at + PATIENCE_WITH_STARVED;
            return match (has_other_threads, is_past_stops) {
                (true, false) => Some(Obstacle::Stop),
                _ if is_starved && !is_guarded && !is_outside => Some(Obstacle::Transfer),
                // Its next call is a stop, and may come before the signal does.
                (true, true) => (is_guarded || !is_outside).then_some(Obstacle::Doubt),
                (false, _) => (!is_guarded && !is_outside).then_some(Obstacle::Doubt),
            };
        }
        // Any thread may take the signal. Only a call that is followed stops all the same.
        let is_exposed = has_other_threads && !parent.state.is_inside_call();
        if is_exposed
            && matches!(effect, Some(Effect::Fails(..)))
            && !zombie.has_interrupted_parent
            && entry.is_some_and(|entry| requests::survives_stop(task, &entry))
        {
            zombie.has_interrupted_parent = true;
            self.interrupt(tid);
            return Some(Obstacle::Stop);
        }
        wait::peek(tid).map(|_| Obstacle::Stop)
    }

    fn forking_thread(&mut self, job: &mut Job, child: Pid) -> Option<Pid> {
        let known = |tracer: &Self| {
            let tid = tracer.forking_threads.get(&child).copied();
            tid.filter(|tid| tracer.tracees.contains_key(tid))
        };
        known(self).or_else(|| {
            let parent = Task::leader(child).stat().ok()?.parent;
            // A child can end before its fork has been reported.
            let threads = job
                .process(parent)
                .into_iter()
                .flat_map(|it| it.threads.keys());
            for tid in threads.copied().collect::<Vec<_>>() {
                self.poll(job, tid);
            }
            Some(known(self).unwrap_or(parent))
        })
    }
}

fn has_other_threads(job: &mut Job, tid: Pid) -> bool {
    job.process_of(tid).is_some_and(|it| it.threads.len() > 1)
}
