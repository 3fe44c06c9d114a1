//! Says what limits the CPUs of threads that wait for one.

use nix::sched::{CpuSet, sched_getaffinity};

use crate::model::text::printable_bytes;
use crate::model::waits::CpuLimit;
use crate::sys::budget::Budget;
use crate::sys::cgroup::{self, Quota};
use crate::sys::clock::MILLISECOND;
use crate::sys::proc::Task;

/// Longer than the usual period of a quota.
const GAP: u64 = 200 * MILLISECOND;

pub struct CpuLimits {
    told: CpuLimit,
    quota: Option<Quota>,
    next_at: u64,
    budget: Budget,
}

impl Default for CpuLimits {
    fn default() -> Self {
        Self {
            told: CpuLimit::default(),
            quota: None,
            next_at: 0,
            budget: Budget::new(2000, MILLISECOND),
        }
    }
}

impl CpuLimits {
    /// For a thread that has waited for a CPU. Returns the limit if that is news.
    pub fn read(&mut self, task: Task, now: u64) -> Option<CpuLimit> {
        (now >= self.next_at).then(|| self.next_at = now + GAP)?;
        let allowed = sched_getaffinity(nix::unistd::Pid::from_raw(task.tid)).ok()?;
        let cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        let mut limit = CpuLimit {
            cpus: cpus.count() as u32,
            ..self.told.clone()
        };
        let before = std::mem::replace(&mut self.quota, self.budget.spend(|| cgroup::quota(task))?);
        if let Some((before, quota)) = before.zip(self.quota.as_ref())
            && before.folder == quota.folder
            && before.throttles < quota.throttles
        {
            limit.quota = quota.size;
            limit.cgroup = printable_bytes(quota.folder.as_os_str().as_encoded_bytes());
        }
        (std::mem::replace(&mut self.told, limit.clone()) != limit).then_some(limit)
    }
}
