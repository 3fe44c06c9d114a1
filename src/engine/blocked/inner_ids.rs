//! A process in a pid namespace knows its threads by other ids than the sampler does.

use rustc_hash::FxHashMap;

use crate::model::Pid;
use crate::sys::budget::Budget;
use crate::sys::clock::MILLISECOND;
use crate::sys::proc::Task;

pub struct InnerIds {
    /// Each thread's, once it has been read.
    ids: FxHashMap<Pid, Option<Pid>>,
    /// The reverse, for those that have been asked for.
    outer: FxHashMap<Pid, Pid>,
    is_namespaced: Option<bool>,
    /// For a search among what may be thousands.
    budget: Budget,
    /// A search has been put off.
    pub is_incomplete: bool,
}

fn read(task: Task) -> Option<Pid> {
    task.status().ok()?.inner_id()
}

impl InnerIds {
    /// With only one tick, there is no later one to leave work to.
    pub fn new(has_one_tick: bool) -> Self {
        Self {
            ids: FxHashMap::default(),
            outer: FxHashMap::default(),
            is_namespaced: None,
            budget: Budget::new(if has_one_tick { 0 } else { 20 }, MILLISECOND),
            is_incomplete: false,
        }
    }

    pub fn add_thread(&mut self, tid: Pid) {
        self.ids.insert(tid, None);
    }

    pub fn remove_thread(&mut self, tid: Pid) {
        (self.ids.remove(&tid).flatten().into_iter())
            .for_each(|inner| _ = self.outer.remove(&inner));
    }

    fn is_namespaced(&mut self, task: Task) -> bool {
        let differs = || read(task).is_some_and(|id| id != task.tid);
        *self.is_namespaced.get_or_insert_with(differs)
    }

    pub fn inner(&mut self, task: Task) -> Option<Pid> {
        if !self.is_namespaced(task) {
            return Some(task.tid);
        }
        let id = self.ids.get_mut(&task.tid)?;
        Some(*id.get_or_insert_with(|| read(task).unwrap_or(0)))
    }

    /// The thread that the process of `task` knows by this id.
    pub fn outer(&mut self, task: Task, inner: Pid) -> Option<Pid> {
        if !self.is_namespaced(task) {
            return self.ids.contains_key(&inner).then_some(inner);
        }
        if let Some(&tid) = self.outer.get(&inner) {
            return Some(tid);
        }
        let mut is_incomplete = false;
        let found = self.ids.iter_mut().find_map(|(&tid, id)| {
            if id.is_none() && !is_incomplete {
                *id = (self.budget).spend(|| read(Task { tid, ..task }).unwrap_or(0));
                is_incomplete = id.is_none();
            }
            (inner > 0 && *id == Some(inner)).then_some(tid)
        });
        self.outer.extend(found.map(|tid| (inner, tid)));
        self.is_incomplete |= is_incomplete && found.is_none();
        found
    }
}
