//! The CPU quota of a thread's cgroup.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use super::proc::Task;

const ROOT: &str = "/sys/fs/cgroup";

#[derive(Debug, PartialEq)]
pub struct Quota {
    pub folder: PathBuf,
    /// Thousandths of a CPU.
    pub size: u64,
    /// How many of its periods have ended with the quota used up.
    pub throttles: u64,
}

/// The smallest quota of the thread's cgroup and those above it.
pub fn quota(task: Task) -> Option<Quota> {
    let text = read_to_string(task.path("cgroup")).ok()?;
    let folders = text.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let has_cpu = controllers.is_empty() || controllers.split(',').any(|it| it == "cpu");
        has_cpu.then(|| {
            Path::new(ROOT)
                .join(controllers)
                .join(&path[path.len().min(1)..])
        })
    });
    // In a container only the last of these folders may be there, and is the container's own.
    let quotas = folders.flat_map(|folder| {
        let above = folder.ancestors().take_while(|it| it.starts_with(ROOT));
        Vec::from_iter(above.filter_map(quota_in))
    });
    quotas.min_by_key(|quota| quota.size)
}

fn quota_in(folder: &Path) -> Option<Quota> {
    let read = |name: &str| read_to_string(folder.join(name)).ok();
    let version_1 = || Some(read("cpu.cfs_quota_us")? + &read("cpu.cfs_period_us")?);
    let text = read("cpu.max").or_else(version_1)?;
    let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
    let (quota, period) = (numbers.next()??, numbers.next()??);
    let statistics = read("cpu.stat")?;
    let throttles = (statistics.lines()).find_map(|line| line.strip_prefix("nr_throttled "))?;
    Some(Quota {
        folder: folder.to_owned(),
        size: quota.checked_mul(1000)?.checked_div(period)?,
        throttles: throttles.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_give_their_quota() {
        let size = |files: &[(&str, &str)]| {
            let folder = tempfile::tempdir().unwrap();
            for (name, text) in files.iter().chain(&[("cpu.stat", "nr_throttled 4\n")]) {
                std::fs::write(folder.path().join(name), text).unwrap();
            }
            quota_in(folder.path()).map(|it| (it.size, it.throttles))
        };
        let old = |quota| {
            [
                ("cpu.cfs_quota_us", quota),
                ("cpu.cfs_period_us", "100000\n"),
            ]
        };
        assert_eq!(size(&[("cpu.max", "50000 100000\n")]), Some((500, 4)));
        assert_eq!(size(&[("cpu.max", "max 100000\n")]), None);
        assert_eq!(size(&old("200000\n")), Some((2000, 4)));
        assert_eq!(size(&old("-1\n")), None);
    }
}
