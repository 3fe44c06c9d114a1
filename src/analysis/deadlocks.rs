//! Finds the cycles among threads that wait for each other.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::model::Pid;

/// A thread that waits for a lock whose owner is certain.
#[derive(Serialize, PartialEq)]
pub struct Link {
    pub tid: Pid,
    pub name: String,
    pub lock: String,
    pub owner_tid: Pid,
}

/// In each, a link waits for the next and the last for the first. The lowest tid comes first.
pub fn cycles(links: impl Iterator<Item = Link>) -> Vec<Vec<Link>> {
    let mut links: BTreeMap<Pid, Link> = links.map(|link| (link.tid, link)).collect();
    let mut cycles = Vec::new();
    while let Some(&first) = links.keys().next() {
        let (mut chain, mut seen, mut tid) = (Vec::new(), BTreeSet::new(), first);
        while let Some(link) = links.remove(&tid) {
            seen.insert(tid);
            tid = link.owner_tid;
            chain.push(link);
        }
        if seen.contains(&tid) {
            let mut cycle: Vec<Link> = chain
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
        let links = waits.into_iter().map(|(tid, owner_tid)| Link {
            tid,
            name: String::new(),
            lock: String::new(),
            owner_tid,
        });
        let tids = |cycle: Vec<Link>| Vec::from_iter(cycle.iter().map(|link| link.tid));
        assert_eq!(
            Vec::from_iter(cycles(links).into_iter().map(tids)),
            [vec![4, 5], vec![8]]
        );
    }
}
