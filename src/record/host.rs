//! All that the recorder asks of the machine that its targets run on.

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::files;
use crate::binary::{Binary, Root, Source};
use crate::model::Pid;
use crate::model::observation::Region;
use crate::runtime::ProcessMemory;
use crate::sys::budget::Budget;
use crate::sys::clock::MILLISECOND;
use crate::sys::files::Allowance;
use crate::sys::maps;
use crate::sys::memory::Remote;
use crate::sys::proc::Task;

const MOST_FOREBEARS: usize = 4;

/// A file's size and time of change, to notice it being overwritten.
pub type Stamp = (u64, i64, i64);

pub trait Host {
    /// Up to `length` bytes of a live process.
    fn code(&mut self, tid: Pid, address: u64, length: usize) -> Vec<u8>;
    fn memory(&mut self, tid: Pid) -> Option<Box<dyn ProcessMemory>>;
    /// Its executable mappings now. If they have been asked for too often, only the wanted one.
    fn mappings(&mut self, task: Task, wanted: u64) -> Option<Vec<Region>>;
    /// The file behind a mapping, unless its stamp is known.
    fn file(
        &mut self,
        task: Task,
        region: &Region,
        is_known: &dyn Fn(Option<Stamp>) -> bool,
    ) -> Option<MappedFile>;
    /// The library inside the file, such as a zip, that a mapping is of.
    fn file_inside(&mut self, task: Task, region: &Region) -> Option<Binary>;
    /// The mappings of files that are next below and above anonymous memory.
    fn neighbours(&mut self, task: Task, region: &Region) -> Vec<Region>;
    fn vdso(&mut self) -> Option<Binary>;
    /// Where a process would write the names of its generated code.
    fn perf_map(&mut self, task: Task) -> (String, Source);
}

#[derive(Default)]
pub struct MappedFile {
    pub path: Vec<u8>,
    pub stamp: Option<Stamp>,
    pub binary: Option<Binary>,
    pub root: Option<Arc<Root>>,
    pub allowance: Option<Allowance>,
}

/// This machine, through `/proc`.
pub struct ProcHost {
    /// By mount namespace, device and inode.
    roots: FxHashMap<[u64; 3], Weak<Root>>,
    maps_budget: Budget,
    listing_budget: Budget,
}

impl ProcHost {
    pub fn new() -> Self {
        Self {
            roots: FxHashMap::default(),
            listing_budget: Budget::new(100, 100 * MILLISECOND),
            maps_budget: Budget::new(100, 10 * MILLISECOND),
        }
    }

    fn root(&mut self, task: Task) -> Option<Arc<Root>> {
        let namespace = std::fs::metadata(task.path("ns/mnt")).map_or(0, |link| link.ino());
        let directory = std::fs::metadata(task.path("root")).ok()?;
        let key = [namespace, directory.dev(), directory.ino()];
        self.roots.get(&key).and_then(Weak::upgrade).or_else(|| {
            let root = Arc::new(Root::new(task.path("root").as_ref()).ok()?);
            self.roots.retain(|_, root| root.strong_count() > 0);
            self.roots.insert(key, Arc::downgrade(&root));
            Some(root)
        })
    }
}

impl Host for ProcHost {
    fn code(&mut self, tid: Pid, address: u64, length: usize) -> Vec<u8> {
        Remote::of(tid).bytes(address, length)
    }

    fn memory(&mut self, tid: Pid) -> Option<Box<dyn ProcessMemory>> {
        Some(Box::new(Remote::of(tid)))
    }

    fn mappings(&mut self, task: Task, wanted: u64) -> Option<Vec<Region>> {
        match self.maps_budget.spend(|| maps::executable(task)) {
            Some(all) => all.ok(),
            None => Some(vec![maps::executable_at(task, wanted)?]),
        }
    }

    fn file(
        &mut self,
        task: Task,
        region: &Region,
        is_known: &dyn Fn(Option<Stamp>) -> bool,
    ) -> Option<MappedFile> {
        let root = self.root(task);
        let file = files::open_mapped(task, region, root.as_deref());
        let metadata = file.as_ref().and_then(|file| file.metadata().ok());
        let stamp = (metadata.as_ref()).map(|it| (it.len(), it.mtime(), it.mtime_nsec()));
        let allowance = (!is_known(stamp)).then(Allowance::take_needed)?;
        Some(MappedFile {
            path: match metadata.is_some_and(|file| file.nlink() > 0) {
                true => region.path.clone(),
                false => files::plain_path(region).to_vec(),
            },
            stamp,
            binary: match file {
                Some(file) => files::read_binary(file, allowance.is_some()),
                None => files::rebuilt_or_same(task, region, root.as_deref()),
            },
            root,
            allowance,
        })
    }

    fn file_inside(&mut self, task: Task, region: &Region) -> Option<Binary> {
        let file = files::open_mapped(task, region, self.root(task).as_deref())?;
        Binary::open_inside(&file, region.file_offset)
    }

    fn neighbours(&mut self, task: Task, region: &Region) -> Vec<Region> {
        let all = self
            .listing_budget
            .spend(|| maps::readable(task).ok())
            .flatten();
        let files = Vec::from_iter(
            all.into_iter()
                .flatten()
                .filter(|it| it.inode != 0 && it.range != region.range),
        );
        let next = files.partition_point(|it| it.range.start < region.range.start);
        files
            .into_iter()
            .take(next + 1)
            .skip(next.saturating_sub(1))
            .collect()
    }

    fn vdso(&mut self) -> Option<Binary> {
        files::vdso()
    }

    fn perf_map(&mut self, task: Task) -> (String, Source) {
        let root = self.root(task);
        let forebears = std::iter::successors(Some(task), |&child| forked_from(child)).skip(1);
        let inherited = forebears.take(MOST_FOREBEARS).filter_map(|parent| {
            let file = root.as_ref()?.open(perf_map_path(parent).as_ref()).ok()?;
            Some((file.metadata().ok()?.len(), Arc::new(file)))
        });
        let source = Source::Jit {
            map: None,
            inherited: inherited.collect(),
            root,
            uid: task
                .status()
                .ok()
                .and_then(|it| it.number("Uid"))
                .unwrap_or(0),
        };
        (perf_map_path(task), source)
    }
}

fn perf_map_path(task: Task) -> String {
    let pid = task.status().ok().and_then(|status| status.inner_pid());
    format!("/tmp/perf-{}.map", pid.unwrap_or(task.pid))
}

/// The parent, if the child is a copy of it: an exec would have put its stack elsewhere.
fn forked_from(child: Task) -> Option<Task> {
    let stat = Task::leader(child.pid)
        .stat()
        .ok()
        .filter(|it| it.is_copy_of_parent && it.stack_start != 0)?;
    let parent = Task::leader(stat.parent);
    (parent.stat().ok()?.stack_start == stat.stack_start).then_some(parent)
}
