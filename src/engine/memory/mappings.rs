//! A process's executable mappings, kept up to date for the recorder.

use crate::model::observation::{Observation, Region};
use crate::sys::budget::Budget;
use crate::sys::clock::{self, MILLISECOND, SECOND};
use crate::sys::maps;
use crate::sys::memory::{MemoryFile, Remote};
use crate::sys::proc::Task;

#[derive(Default)]
pub struct Mappings {
    regions: Vec<Region>,
    /// The recorder has yet to be told of `regions`.
    is_unannounced: bool,
    is_stale: bool,
    /// Until then, they are expected to be replaced at any moment.
    unloads_until: u64,
    version: u64,
    file: Option<MemoryFile>,
}

/// Shared by all processes.
pub struct MapsReader {
    versions: u64,
    budget: Budget,
}

impl Mappings {
    /// Those of a child that has just been forked.
    pub fn inherited(&self) -> Self {
        Self {
            regions: self.regions.clone(),
            is_unannounced: !self.regions.is_empty(),
            ..Self::default()
        }
    }

    pub fn remote(&self, task: Task) -> Remote<'_> {
        Remote {
            tid: task.tid,
            fallback: self.file.as_ref(),
        }
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn is_empty(&self) -> bool {
        self.regions.is_empty()
    }

    /// They may have changed.
    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    pub fn has_code_at(&self, pc: u64) -> bool {
        region_at(&self.regions, pc).is_some()
    }

    /// Only mappings that are read while a thread stands still can then be trusted for it.
    pub fn is_unloading_code(&self) -> bool {
        self.unloads_until != 0 && clock::now() < self.unloads_until
    }

    /// Adds a mapping, and says whether it took the place of another file's.
    pub fn add(&mut self, new: Region) -> bool {
        self.is_unannounced = true;
        let inode = new.inode;
        (insert(&mut self.regions, new).iter()).any(|old| old.inode != inode)
    }

    /// Looks up the one mapping that a thread is seen in, if it is news. A JIT's may be gone as
    /// soon as the thread goes on, and there may be too many to read them all each time.
    pub fn look_up(&mut self, task: Task, pc: u64) {
        if self.is_empty() || self.has_code_at(pc) {
            return;
        }
        self.mark_stale();
        if maps::executable_at(task, pc).is_some_and(|new| self.add(new)) {
            self.unloads_until = clock::now() + SECOND;
        }
    }

    fn replace(&mut self, regions: Vec<Region>) {
        self.is_stale = false;
        if regions.is_empty() || regions == self.regions {
            return;
        }
        let is_gone = |old: &Region| {
            let new = region_at(&regions, old.range.start);
            let place = |it: &Region| (it.inode, it.range.start);
            old.inode != 0 && new.map(place) != Some(place(old))
        };
        if self.regions.iter().any(is_gone) {
            self.unloads_until = clock::now() + SECOND;
        }
        (self.regions, self.is_unannounced) = (regions, true);
    }
}

impl Default for MapsReader {
    fn default() -> Self {
        Self {
            versions: 0,
            budget: Budget::new(100, 20 * MILLISECOND),
        }
    }
}

impl MapsReader {
    /// Reads the mappings if they are stale. Returns whether that took any time.
    pub fn refresh(&mut self, mappings: &mut Mappings, task: Task) -> bool {
        let is_first = mappings.version == 0;
        if is_first {
            mappings.file = MemoryFile::open(task);
        }
        let is_stale = mappings.is_stale;
        let is_urgent = mappings.is_empty() || is_stale && mappings.is_unloading_code();
        let mut read = || mappings.replace(maps::executable(task).unwrap_or_default());
        if is_urgent {
            read();
        }
        is_urgent || is_stale && self.budget.spend(read).is_some() || is_first
    }

    /// What the recorder has yet to be told.
    pub fn announce(&mut self, mappings: &mut Mappings, task: Task) -> Option<Observation> {
        std::mem::take(&mut mappings.is_unannounced).then(|| {
            self.versions += 1;
            mappings.version = self.versions;
            Observation::Maps {
                pid: task.pid,
                tid: task.tid,
                version: mappings.version,
                regions: mappings.regions.clone(),
            }
        })
    }
}

fn region_at(regions: &[Region], address: u64) -> Option<&Region> {
    let at = regions.partition_point(|region| region.range.end <= address);
    regions.get(at).filter(|it| it.range.contains(&address))
}

/// Adds a mapping, in place of whatever was there, and returns those that it touched.
fn insert(regions: &mut Vec<Region>, new: Region) -> Vec<Region> {
    let first = regions.partition_point(|old| old.range.end <= new.range.start);
    let end = regions
        .partition_point(|old| old.range.start < new.range.end)
        .max(first);
    let mut before = regions[first..end].first().cloned();
    let mut after = regions[first..end].last().cloned();
    if let Some(old) = &mut before {
        old.range.end = new.range.start;
    }
    if let Some(old) = &mut after {
        old.file_offset = old
            .file_offset
            .wrapping_add(new.range.end - old.range.start);
        old.range.start = new.range.end;
    }
    let parts = [before, Some(new), after].into_iter().flatten();
    let parts = parts.filter(|region| !region.range.is_empty());
    regions.splice(first..end, parts).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region(start: u64, end: u64) -> Region {
        Region {
            range: start..end,
            file_offset: 0,
            device: (0, 0),
            inode: start,
            path: Vec::new(),
        }
    }

    #[test]
    fn a_mapping_splits_the_one_that_it_lands_in() {
        let mut regions = vec![region(10, 50), region(60, 70)];
        insert(&mut regions, region(20, 30));
        insert(&mut regions, region(55, 80));
        let seen = regions
            .iter()
            .map(|r| (r.range.clone(), r.file_offset, r.inode));
        let expected = [
            (10..20, 0, 10),
            (20..30, 0, 20),
            (30..50, 20, 10),
            (55..80, 0, 55),
        ];
        assert!(seen.eq(expected));
    }

    #[test]
    fn a_file_that_vanishes_among_very_many_is_noticed_at_once() {
        let many = |count| Vec::from_iter((1..=count).map(|at| region(at * 10, at * 10 + 5)));
        let mut mappings = Mappings::default();
        // A search of the whole list for each of them would take minutes.
        for (count, is_unloading) in [(300_000, false), (300_001, false), (300_000, true)] {
            mappings.replace(many(count));
            assert_eq!(mappings.unloads_until != 0, is_unloading);
        }
    }
}
