//! Finds the threads that wait for each other, and whose waits nothing else can end.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{Moment, Peer, WaitGraph};
use crate::model::Pid;
use crate::model::recording::Span;
use crate::model::waits::{ChildWait, FileWait};

/// A thread that waits for something which is certain to be another's to give.
#[derive(Serialize, PartialEq)]
pub struct DeadlockLink {
    pub tid: Pid,
    pub name: String,
    /// A lock's name, or what else is waited for in words.
    pub lock: String,
    pub owner_tid: Pid,
    pub pid: Pid,
    /// Such as `held by`.
    #[serde(skip)]
    pub relation: &'static str,
    #[serde(skip)]
    pub thread: u32,
}

impl WaitGraph<'_> {
    /// Takes each living thread's span at one moment.
    pub fn deadlocks(&self, spans: &[&Span], moment: &mut Moment) -> Vec<Vec<DeadlockLink>> {
        let mut stuck = BTreeMap::new();
        let mut free = Vec::new();
        let mut waiters = FxHashMap::<Peer, Vec<u32>>::default();
        for span in spans {
            let Some(enders) = self.enders(span, moment) else {
                free.push(span.thread);
                continue;
            };
            (enders.iter()).for_each(|&it| waiters.entry(it).or_default().push(span.thread));
            stuck.insert(span.thread, (*span, enders));
        }
        while let Some(thread) = free.pop() {
            let peers = [Peer::Thread(thread), Peer::Process(self.process_id(thread))];
            let freed = peers
                .iter()
                .filter_map(|peer| waiters.remove(peer))
                .flatten();
            free.extend(freed.filter(|waiter| stuck.remove(waiter).is_some()));
        }
        // A wait that only its own process can end is no link: a signal handler might end it.
        for (&thread, (span, enders)) in &mut stuck {
            let files = self.awaited(span).map_or(&[][..], |it| &it.files);
            if files.iter().all(|file| file.kind() != FileWait::Lock) {
                enders.retain(|&peer| peer != Peer::Process(self.process_id(thread)));
            }
        }
        stuck.retain(|_, (_, enders)| !enders.is_empty());
        let first_of: FxHashMap<u32, u32> = stuck
            .keys()
            .rev()
            .map(|&it| (self.process_id(it), it))
            .collect();
        let threads = &self.recording.threads;
        cycles(stuck.iter().filter_map(|(&thread, (span, enders))| {
            let owner = enders.iter().find_map(|&peer| match peer {
                Peer::Thread(owner) => Some(owner),
                _ => first_of.get(&self.peer_process(peer)?).copied(),
            })?;
            let (lock, relation) = self.awaited_in_words(span, moment);
            Some(DeadlockLink {
                tid: threads[thread as usize].tid,
                name: threads[thread as usize].name.clone(),
                lock,
                owner_tid: threads[owner as usize].tid,
                pid: self.recording.process_of(thread).pid,
                relation,
                thread,
            })
        }))
    }

    /// All who can end a wait. `None` if a timeout or anybody else might.
    fn enders(&self, span: &Span, moment: &mut Moment) -> Option<Vec<Peer>> {
        let awaited = self.awaited(span);
        let is_endless = self
            .runtime_lock(span)
            .is_some_and(|it| it.kind().is_endless())
            || awaited.is_none_or(|it| !it.has_timeout);
        (is_endless && !self.is_changing_hands(span, moment)).then_some(())?;
        if let Some(thread) = self.mutex_owner(span).or(self.joined_thread(span)) {
            return Some(vec![Peer::Thread(thread)]);
        }
        let awaited = awaited.filter(|it| !it.has_other_sources)?;
        if self.recording.activity(span).lock.is_some() {
            return Some(vec![Peer::Process(self.process_id(span.thread))]);
        }
        let mut enders = Vec::new();
        if awaited.children() == ChildWait::Reaps {
            for life in self.awaited_children(span, awaited, moment) {
                enders.push(Peer::Process(self.family.program(life, moment)?));
            }
        }
        for file in &awaited.files {
            let end = self.files.other_end(file, moment)?;
            (!end.holders.is_empty() && !end.has_more_holders).then_some(())?;
            for holder in &end.holders {
                let threads = self.family.threads(holder.process);
                let life = self.family.life_id(holder.process);
                let is_sampled = self.family.program(life, moment) == Some(holder.process);
                let is_idle = |&it: &u32| self.is_idle_connection(end, Peer::Thread(it), moment);
                (is_sampled && !(file.is_socket() && threads.iter().any(is_idle))).then_some(())?;
                enders.push(Peer::Process(holder.process));
            }
        }
        Some(enders).filter(|enders| !enders.is_empty())
    }
}

/// In each, a link waits for the next and the last for the first. The lowest tid comes first.
fn cycles(links: impl Iterator<Item = DeadlockLink>) -> Vec<Vec<DeadlockLink>> {
    let mut links: BTreeMap<Pid, DeadlockLink> = links.map(|link| (link.tid, link)).collect();
    let mut cycles = Vec::new();
    while let Some(&first) = links.keys().next() {
        let (mut chain, mut seen, mut tid) = (Vec::new(), BTreeSet::new(), first);
        while let Some(link) = links.remove(&tid) {
            seen.insert(tid);
            tid = link.owner_tid;
            chain.push(link);
        }
        if seen.contains(&tid) {
            let mut cycle: Vec<DeadlockLink> = chain
                .into_iter()
                .skip_while(|link| link.tid != tid)
                .collect();
            let lowest = (0..cycle.len()).min_by_key(|&at| cycle[at].tid);
            cycle.rotate_left(lowest.unwrap_or(0));
            cycles.push(cycle);
        }
    }
    cycles
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_threads_in_a_cycle_are_in_it() {
        let waits = [(1, 5), (5, 4), (4, 5), (6, 7), (8, 8)];
        let links = waits.into_iter().map(|(tid, owner_tid)| DeadlockLink {
            tid,
            name: String::new(),
            lock: String::new(),
            owner_tid,
            pid: 0,
            relation: "",
            thread: 0,
        });
        let tids = |cycle: Vec<DeadlockLink>| Vec::from_iter(cycle.iter().map(|link| link.tid));
        assert_eq!(
            Vec::from_iter(cycles(links).into_iter().map(tids)),
            [vec![4, 5], vec![8]]
        );
    }
}
