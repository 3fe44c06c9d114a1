//! What follows a tick's samples: the search for those who end waits.

use rustc_hash::FxHashMap;

use super::backend::Backend;
use super::targets::{Job, SampleRequest};
use crate::model::observation::Observation;
use crate::model::record::State;
use crate::model::resource::Resource;
use crate::model::{Pid, Tick};
use crate::sys::clock::{self, MILLISECOND, SECOND};

/// So much of a tick may go to the search, if its budget allows.
const LONGEST_SEARCH: u64 = 2 * MILLISECOND;
/// On average a thread's calls are watched at most this often, in all of the job.
const WATCH_GAP: u64 = 50 * MILLISECOND;
const WATCH_BURST: u64 = 32;
/// Of the threads that might use a file, so many are watched.
const MOST_WATCHED: usize = 8;

#[derive(Default)]
pub struct PeerSearch {
    /// When the watches so far will have been paid for.
    repaid_at: u64,
    /// For each process: when its threads may be watched again, and the gap after that.
    rests: FxHashMap<Pid, (u64, u64)>,
}

impl PeerSearch {
    pub fn follow_tick(&mut self, job: &mut Job, backend: &mut dyn Backend, tick: Tick) {
        let now = clock::now();
        job.peers.plan(now);
        while job.peers.step(tick) && (job.settings.once || clock::now() < now + LONGEST_SEARCH) {
            backend.pump(job);
        }
        (job.peers.news.drain(..)).for_each(|news| job.channel.send(news));
        send_wakes(job, tick);
        let mut suspects = Vec::from_iter(job.wakes.suspects.drain(..));
        let mut processes = std::mem::take(&mut job.peers.unexplained);
        processes.retain(|&pid| job.process(pid).is_some_and(|it| it.threads.len() > 1));
        processes.append(&mut job.peers.unsearched);
        for pid in processes {
            suspects.extend(self.possible_users(job, pid, now).into_iter().flatten());
        }
        for tid in suspects {
            if self.repaid_at < now + WATCH_BURST * WATCH_GAP && watch(job, backend, tid).is_some()
            {
                self.repaid_at = self.repaid_at.max(now) + WATCH_GAP;
            }
        }
    }

    fn possible_users(&mut self, job: &mut Job, pid: Pid, now: u64) -> Option<Vec<Pid>> {
        let (until, gap) = self.rests.entry(pid).or_insert((0, WATCH_GAP));
        (now >= *until).then(|| (*until, *gap) = (now + *gap, (*gap * 2).min(30 * SECOND)))?;
        self.rests.retain(|&pid, _| job.has_process(pid));
        let process = job.process(pid)?;
        let mut threads = Vec::from_iter(process.threads.iter().filter_map(|(&tid, thread)| {
            let resource = &thread.snapshots.latest()?.1.resource;
            let is_parked = matches!(resource, Resource::Futex { owner: None, .. });
            let has_run = process.runs.account(tid)?.has_run();
            (has_run || !is_parked).then_some((!has_run, tid))
        }));
        threads.sort_unstable();
        Some(threads.iter().take(MOST_WATCHED).map(|it| it.1).collect())
    }
}

/// Those of the waits that ended before `tick`.
pub fn send_wakes(job: &mut Job, tick: Tick) {
    for woken in job.wakes.settle(tick) {
        job.channel.send(Observation::Woken(woken));
    }
}

/// A running thread will be stopped for its next sample in any case.
fn watch(job: &mut Job, backend: &mut dyn Backend, tid: Pid) -> Option<()> {
    let name = job.thread(tid)?.name().to_owned();
    let is_spared = job.settings.once || job.settings.only_blocked || job.settings.excludes(&name);
    (!is_spared && backend.watch_calls(tid)).then_some(())?;
    let (is_resting, count) = job.account(tid).map(|it| (it.is_resting(), it.count()))?;
    let thread = job.thread(tid)?;
    let (since, wait) = thread.snapshots.latest()?;
    if is_resting && wait.state == State::Blocked && thread.snapshots.request.is_none() {
        let request = SampleRequest {
            since: *since,
            asked_at: clock::now(),
            runnable_ns: count.runnable_ns(),
            blocked: Some(thread.last_call.entry()?),
            is_prompt: false,
        };
        backend.stop_blocked(job, tid, request);
    }
    Some(())
}
