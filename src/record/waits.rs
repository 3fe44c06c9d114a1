//! Records who ends waits, and who made whom, under the capture's ids.

use rustc_hash::FxHashMap;

use super::recorder::Recorder;
use crate::model::Pid;
use crate::model::observation::Woken;
use crate::model::record::{Record, Sink};
use crate::model::waits::{AwaitedFile, CpuLimit, OtherEnd, Wake};

/// What must be remembered for later records, or for another capture.
#[derive(Default)]
pub struct Relations {
    other_ends: FxHashMap<AwaitedFile, OtherEnd>,
    cpu_limit: Option<CpuLimit>,
    /// The ids of threads that have ended since the last sweep, and before it. A thread's last act
    /// is often to wake another.
    ended: [FxHashMap<Pid, u32>; 2],
    /// The creators of threads that have yet to start.
    creators: FxHashMap<Pid, u32>,
}

impl Relations {
    pub fn note_end(&mut self, tid: Pid, id: u32) {
        self.ended[0].insert(tid, id);
    }

    pub fn take_creator(&mut self, tid: Pid) -> u32 {
        self.creators.remove(&tid).unwrap_or(0)
    }

    pub fn forget(&mut self, file: &AwaitedFile) {
        self.other_ends.remove(file);
    }

    pub fn sweep(&mut self) {
        self.ended = [FxHashMap::default(), std::mem::take(&mut self.ended[0])];
        self.creators.clear();
    }
}

impl<S: Sink> Recorder<S> {
    /// 0 for a thread that is unknown.
    pub(super) fn thread_id(&self, tid: Option<Pid>) -> u32 {
        let living = tid.and_then(|tid| self.threads.get(&tid));
        let ended = || (self.relations.ended.iter()).find_map(|ids| ids.get(&tid?).copied());
        living.map(|it| it.record.id).or_else(ended).unwrap_or(0)
    }

    pub(super) fn note_creator(&mut self, tid: Pid, creator: Pid) {
        let creator = self.thread_id(Some(creator));
        match self.threads.contains_key(&tid) {
            true => self.change_thread(tid, |thread| thread.record.creator = creator),
            false => drop(self.relations.creators.insert(tid, creator)),
        }
    }

    pub(super) fn write_other_end(&mut self, mut end: OtherEnd, users: Vec<Option<Pid>>) {
        for (holder, user) in end.holders.iter_mut().zip(users) {
            holder.process = (self.processes.get(&holder.pid)).map_or(0, |it| it.record.id);
            holder.user = self.thread_id(user);
        }
        self.journal.write(Record::OtherEnd(end.clone()));
        self.relations.other_ends.insert(end.file, end);
    }

    pub(super) fn write_wake(&mut self, woken: Woken) {
        self.journal.write(Record::Wake(Wake {
            waiter: self.thread_id(Some(woken.waiter)),
            since: woken.ticks.start,
            tick: woken.ticks.end,
            waker: self.thread_id(woken.waker),
            is_seen: woken.is_seen,
        }));
    }

    pub(super) fn write_cpu_limit(&mut self, limit: CpuLimit) {
        self.journal.write(Record::CpuLimit(limit.clone()));
        self.relations.cpu_limit = Some(limit);
    }

    pub(super) fn restate_relations(&mut self) {
        let ends = self.relations.other_ends.values().cloned();
        let limit = self.relations.cpu_limit.clone().map(Record::CpuLimit);
        for record in ends.map(Record::OtherEnd).chain(limit) {
            self.journal.write(record);
        }
    }
}
