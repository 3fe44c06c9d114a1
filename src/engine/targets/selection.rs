//! Finds the processes to attach to: by pid, name or cgroup.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashSet;

use super::refusal;
use crate::model::Pid;
use crate::model::text::printable;
use crate::sys::proc::{self, Task};

/// The kernel keeps this much of a name.
const NAME_LENGTH: usize = 15;
const MOST_LISTED: usize = 8;

/// Processes that are running already.
#[derive(Clone, Debug)]
pub struct Selection {
    pub pids: Vec<Pid>,
    /// Where more may appear.
    cgroup: Option<PathBuf>,
    /// The user chose each one, so none may be left out.
    pub is_exact: bool,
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

    /// Those that are in the cgroup now, if a cgroup was chosen.
    pub fn cgroup_members(&self) -> Option<Vec<Pid>> {
        self.cgroup.as_deref().map(members)
    }

    pub fn is_cgroup(&self) -> bool {
        self.cgroup.is_some()
    }

    /// Such as `nginx (41), nginx (42)`.
    pub fn describe(&self) -> String {
        let named = self.pids.iter().take(MOST_LISTED).map(|&pid| {
            let name = Task::leader(pid).stat().map(|stat| stat.name);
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
    let task = Task::leader(pid);
    let Ok(stat) = task.stat() else {
        return false;
    };
    let program = std::fs::read_link(task.path("exe")).unwrap_or_default();
    let is_cut_from_it = stat.name.len() >= NAME_LENGTH && name.starts_with(&stat.name);
    stat.name == name
        || program.file_name().is_some_and(|file| file == name)
        || is_cut_from_it && may_be_called(task, &program, &stat.name, name)
}

/// The kernel cut `short` from the name of a program or a script, unless the process chose it.
fn may_be_called(task: Task, program: &Path, short: &str, name: &str) -> bool {
    let process = procfs::process::Process::new(task.pid);
    let words = process.and_then(|it| it.cmdline()).unwrap_or_default();
    let program = program.to_string_lossy();
    let program = program.strip_suffix(" (deleted)").unwrap_or(&program);
    // An interpreter's option may come before its script.
    let paths = words.iter().take(3).map(String::as_str).chain([program]);
    let files = paths.filter_map(|path| path.rsplit('/').next());
    let sources: Vec<&str> = files.filter(|file| file.starts_with(short)).collect();
    sources.is_empty() || sources.contains(&name)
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
