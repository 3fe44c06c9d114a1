//! Finds the processes to attach to: by pid, name or cgroup, with their descendants.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashSet;

use super::job::Job;
use super::{Backend, refusal};
use crate::binary::Root;
use crate::model::Pid;
use crate::model::text::printable;
use crate::sys::clock::MILLISECOND;
use crate::sys::proc::{self, Task};

const CGROUP_INTERVAL: u64 = 100 * MILLISECOND;
/// The kernel keeps this much of a name.
const NAME_LENGTH: usize = 15;
const MOST_LISTED: usize = 8;
const MOST_GENERATIONS: usize = 1000;

const FOREIGN: &str = "{} is a 32-bit process: it runs undisturbed, but has no stacks and its \
    children are not followed; profile a 64-bit build";

/// Processes that are running already.
#[derive(Clone, Debug)]
pub struct Selection {
    pub pids: Vec<Pid>,
    /// Where more may appear.
    cgroup: Option<PathBuf>,
    /// The user chose each one, so none may be left out.
    is_exact: bool,
}

impl Selection {
    /// The id of a thread stands for its process.
    pub fn pids(pids: &[Pid]) -> Result<Self> {
        let checked = pids.iter().map(|&pid| refusal::check_target(pid));
        let mut pids = checked.collect::<Result<Vec<_>>>()?;
        let mut seen = FxHashSet::default();
        pids.retain(|&pid| seen.insert(pid));
        Ok(Self {
            pids,
            cgroup: None,
            is_exact: true,
        })
    }

    /// Processes with this name, or whose program has it.
    pub fn named(name: &str) -> Result<Self> {
        let mut pids = proc::processes();
        pids.retain(|&pid| has_name(pid, name) && refusal::check_target(pid).is_ok());
        let name = printable(name);
        ensure!(
            !pids.is_empty(),
            "no process is named {name}; `ps -e` lists the names"
        );
        Ok(Self {
            pids,
            cgroup: None,
            is_exact: false,
        })
    }

    /// A cgroup's directory, or its path as `/proc/PID/cgroup` gives it.
    pub fn cgroup(path: &Path) -> Result<Self> {
        let shown = path.display();
        let directory = cgroup_directory(path).with_context(|| {
            format!(
                "{shown} is no cgroup; give a path that /proc/PID/cgroup shows, or its directory"
            )
        })?;
        let mut pids = members(&directory);
        pids.retain(|&pid| refusal::check_target(pid).is_ok());
        ensure!(
            !pids.is_empty(),
            "the cgroup {shown} holds no process to sample"
        );
        Ok(Self {
            pids,
            cgroup: Some(directory),
            is_exact: false,
        })
    }

    /// Such as `nginx (41), nginx (42)`.
    pub fn describe(&self) -> String {
        let named = self.pids.iter().take(MOST_LISTED).map(|&pid| {
            let name = Task::leader(pid).stat_once().map(|stat| stat.name);
            format!("{} ({pid})", name.unwrap_or_default())
        });
        let listed = named.collect::<Vec<_>>().join(", ");
        match self.pids.len().saturating_sub(MOST_LISTED) {
            0 => listed,
            more => format!("{listed} and {more} more"),
        }
    }
}

fn has_name(pid: Pid, name: &str) -> bool {
    let Ok(stat) = Task::leader(pid).stat_once() else {
        return false;
    };
    let is_file = |path: &Path| path.file_name().is_some_and(|file| file == name);
    stat.name == name
        || stat.name.len() >= NAME_LENGTH && name.starts_with(&stat.name)
        || std::fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|exe| is_file(&exe))
}

fn cgroup_directory(path: &Path) -> Option<PathBuf> {
    let mounts = procfs::process::Process::myself().and_then(|own| own.mountinfo());
    let mut mounts = mounts.map(|mounts| mounts.0).unwrap_or_default();
    mounts.retain(|mount| mount.fs_type.starts_with("cgroup"));
    mounts.sort_by_key(|mount| mount.fs_type != "cgroup2");
    let absolute = Path::new("/").join(path);
    let mounted = mounts.iter().filter_map(|mount| {
        let inside = absolute.strip_prefix(&mount.root).ok()?;
        Some(mount.mount_point.join(inside))
    });
    let mut found: Vec<_> = [path.to_owned()].into_iter().chain(mounted).collect();
    found.retain(|directory| directory.join("cgroup.procs").is_file());
    // With several hierarchies, the same path may be in use in only one.
    let in_use = found
        .iter()
        .find(|directory| !members(directory).is_empty());
    in_use.or(found.first()).cloned()
}

/// The processes in a cgroup and in those below it.
fn members(cgroup: &Path) -> Vec<Pid> {
    let (mut directories, mut pids) = (vec![cgroup.to_owned()], Vec::new());
    while let Some(directory) = directories.pop() {
        let listed = std::fs::read_to_string(directory.join("cgroup.procs")).unwrap_or_default();
        pids.extend(listed.lines().filter_map(|line| line.parse::<Pid>().ok()));
        let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
        let below = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        directories.extend(below.map(|entry| entry.path()));
    }
    pids
}

/// Attaches to a selection, and to what joins it later.
pub(super) struct Finder {
    selection: Selection,
    /// Processes that can't be sampled, so that each is tried once.
    passed_over: FxHashSet<Pid>,
    next_look_at: u64,
}

impl Finder {
    pub fn new(selection: Selection) -> Self {
        Self {
            selection,
            passed_over: FxHashSet::default(),
            next_look_at: 0,
        }
    }

    pub fn attach_all(&mut self, job: &mut Job, backend: &mut dyn Backend) -> Result<()> {
        let mut first_error = None;
        for pid in self.selection.pids.clone() {
            match attach(job, backend, pid) {
                Err(error) if self.selection.is_exact => return Err(error),
                Err(error) => drop(first_error.get_or_insert(self.pass_over(job, pid, error))),
                Ok(()) => {}
            }
        }
        if job.processes.is_empty() {
            bail!(first_error.unwrap_or(anyhow::anyhow!("the target ended before it was sampled")));
        }
        // A child born from now on is reported, so whoever is missing was there before its parent
        // was attached to, and shows in the next listing.
        let generations = if job.settings.with_children {
            MOST_GENERATIONS
        } else {
            0
        };
        for _ in 0..generations {
            let mut children = proc::processes();
            children.retain(|&pid| self.is_unknown(job, pid) && is_child(job, pid));
            if children.is_empty() {
                break;
            }
            children
                .into_iter()
                .for_each(|pid| self.try_attach(job, backend, pid));
        }
        Ok(())
    }

    pub fn attach_newcomers(&mut self, job: &mut Job, backend: &mut dyn Backend, now: u64) {
        let Some(cgroup) = self
            .selection
            .cgroup
            .as_ref()
            .filter(|_| now >= self.next_look_at)
        else {
            return;
        };
        self.next_look_at = now + CGROUP_INTERVAL;
        let pids = members(cgroup);
        self.passed_over.retain(|pid| pids.contains(pid));
        for pid in pids {
            if self.is_unknown(job, pid) {
                self.try_attach(job, backend, pid);
            }
        }
    }

    pub fn has_targets(&mut self, job: &Job) -> bool {
        if let Some(cgroup) = &self.selection.cgroup {
            let is_new = |pid| self.is_unknown(job, pid) && refusal::check_target(pid).is_ok();
            return !job.processes.is_empty() || members(cgroup).into_iter().any(is_new);
        }
        let pids = &mut self.selection.pids;
        while pids
            .pop_if(|pid| !job.processes.contains_key(pid))
            .is_some()
        {}
        !pids.is_empty()
    }

    fn is_unknown(&self, job: &Job, pid: Pid) -> bool {
        !job.processes.contains_key(&pid) && !self.passed_over.contains(&pid)
    }

    fn try_attach(&mut self, job: &mut Job, backend: &mut dyn Backend, pid: Pid) {
        if refusal::check_target(pid).is_ok()
            && let Err(error) = attach(job, backend, pid)
        {
            self.pass_over(job, pid, error);
        }
        if !job.processes.contains_key(&pid) {
            self.passed_over.insert(pid);
        }
    }

    fn pass_over(&mut self, job: &mut Job, pid: Pid, error: anyhow::Error) -> anyhow::Error {
        self.passed_over.insert(pid);
        if refusal::check_target(pid).is_ok() {
            job.warn(
                "passed over",
                pid,
                &format!("a process was left out: {error:#}"),
            );
        }
        error
    }
}

fn is_child(job: &Job, pid: Pid) -> bool {
    let stat = Task::leader(pid).stat_once();
    stat.is_ok_and(|stat| job.processes.contains_key(&stat.parent))
}

fn attach(job: &mut Job, backend: &mut dyn Backend, pid: Pid) -> Result<()> {
    backend.pump(job);
    if job.processes.contains_key(&pid) {
        return Ok(());
    }
    if !is_32_bit(pid) {
        return backend.attach(job, pid);
    }
    job.found_process(pid, &Task::leader(pid).stat_once()?);
    for tid in proc::threads(pid) {
        job.start_thread(Task { pid, tid }, None);
    }
    mark_foreign(job, pid);
    Ok(())
}

pub(super) fn is_32_bit(pid: Pid) -> bool {
    let mut start = [0; 5];
    let program = Root::open_link(format!("/proc/{pid}/exe").as_ref());
    program
        .and_then(|mut file| file.read_exact(&mut start))
        .is_ok()
        && start == *b"\x7fELF\x01"
}

pub(super) fn mark_foreign(job: &mut Job, pid: Pid) {
    if let Some(process) = job.processes.get_mut(&pid) {
        process.is_foreign = true;
    }
    job.warn("32-bit", pid, FOREIGN);
}
