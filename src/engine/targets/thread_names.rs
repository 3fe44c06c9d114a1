//! Keeps the names of threads up to date.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::Job;
use crate::model::Pid;
use crate::model::observation::{Observation, Stack};
use crate::sys::clock::MILLISECOND;

/// A new thread's name is read again after these times: its creator may name it while it sleeps.
const AGES: [u64; 2] = [20 * MILLISECOND, 500 * MILLISECOND];
/// Of the others, one is read in so many ticks.
const TICKS_PER_NAME: usize = 8;
/// The first of a batch costs as much as the rest, which find the caches warm.
const NAMES_PER_BATCH: usize = 16;

/// Decides whose name to read again. A thread that is named by another doesn't run, so nothing
/// else would notice.
#[derive(Default)]
pub struct NameChecks {
    /// For each of `AGES`: threads and their times of birth.
    newborn: [VecDeque<(Pid, u64)>; 2],
    /// Threads that are still to be read in this round.
    unread: Vec<Pid>,
    ticks_to_batch: usize,
}

impl NameChecks {
    pub fn note_birth(&mut self, tid: Pid, now: u64) {
        self.newborn[0].push_back((tid, now));
    }

    /// Called once a tick, with the living threads as keys.
    fn due(&mut self, now: u64, living: &FxHashMap<Pid, Pid>) -> Vec<Pid> {
        let mut tids = Vec::new();
        if self.ticks_to_batch == 0 {
            if self.unread.is_empty() {
                self.unread.extend(living.keys());
            }
            tids = (self.unread).split_off(self.unread.len().saturating_sub(NAMES_PER_BATCH));
            self.ticks_to_batch = tids.len().max(1) * TICKS_PER_NAME;
        }
        self.ticks_to_batch -= 1;
        for (round, age) in AGES.into_iter().enumerate() {
            while let Some(born) = self.newborn[round].pop_front_if(|born| born.1 + age <= now) {
                if living.contains_key(&born.0) {
                    tids.push(born.0);
                    (self.newborn.get_mut(round + 1).into_iter()).for_each(|it| it.push_back(born));
                }
            }
        }
        tids
    }
}

impl Job {
    /// Reads the names that are due, of threads that are asleep.
    pub fn check_names(&mut self, now: u64) {
        for tid in self.name_checks.due(now, &self.pids) {
            if let Some(thread) = self.thread(tid).filter(|it| !it.snapshots.is_running())
                && let task = thread.files.task
                && let Ok(stat) = task.stat()
            {
                self.read_runtime_name(task);
                self.rename_in_retrospect(tid, &stat.name);
            }
        }
    }

    /// Takes the kernel's name, unless a runtime has one for the thread. Returns whether that is new.
    pub fn rename(&mut self, tid: Pid, name: &str) -> bool {
        let Some(process) = self.process_of(tid) else {
            return false;
        };
        let name = process.runtime.thread_name(tid).unwrap_or(name);
        let Some(thread) = process.threads.get_mut(&tid).filter(|it| it.name != name) else {
            return false;
        };
        let name = name.to_owned();
        thread.name.clone_from(&name);
        self.channel.send(Observation::ThreadRenamed { tid, name });
        true
    }

    /// A sleeping thread that another names has no new snapshot, so its last one gets the name.
    pub fn rename_in_retrospect(&mut self, tid: Pid, name: &str) {
        let sleeper = self
            .thread(tid)
            .filter(|thread| !thread.snapshots.is_running());
        let latest = sleeper.and_then(|thread| thread.snapshots.latest().cloned());
        if self.rename(tid, name)
            && let Some((since, wait)) = latest
        {
            self.snapshot(tid, since, wait, Stack::Unchanged);
        }
    }
}
