//! Clocks, in nanoseconds, and a precise sleep.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::time::ClockId;

use crate::model::Pid;

pub const MICROSECOND: u64 = 1_000;
pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1_000_000_000;
/// How far a running thread's count of run time can lag, with a margin.
pub const LONGEST_KERNEL_TICK: u64 = 20 * MILLISECOND;

/// `CLOCK_MONOTONIC`.
pub fn now() -> u64 {
    read(ClockId::CLOCK_MONOTONIC).unwrap_or(0)
}

/// How far `now` is ahead of the kernel's own monotonic clock, as it is in a time namespace.
pub fn namespace_offset() -> i64 {
    let text = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let line = text.lines().find_map(|line| line.strip_prefix("monotonic"));
    let parts = line
        .unwrap_or_default()
        .split_whitespace()
        .flat_map(str::parse::<i64>);
    (parts.zip([SECOND as i64, 1])).fold(0, |sum, (part, unit)| {
        sum.saturating_add(part.saturating_mul(unit))
    })
}

/// Time since 1970.
pub fn unix_now() -> u64 {
    read(ClockId::CLOCK_REALTIME).unwrap_or(0)
}

/// The CPU time of all the threads that a process has or had.
pub fn process_cpu(pid: Pid) -> Option<u64> {
    // What `clock_getcpuclockid` computes, without its extra system call.
    read(ClockId::from_raw(!pid << 3 | 2))
}

/// The sampler's own CPU time.
pub fn own_cpu() -> u64 {
    read(ClockId::CLOCK_PROCESS_CPUTIME_ID).unwrap_or(0)
}

pub fn own_thread_cpu() -> u64 {
    read(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap_or(0)
}

fn read(clock: ClockId) -> Option<u64> {
    Some(Duration::from(clock.now().ok()?).as_nanos() as u64)
}

/// Sleeps until `until` or until one of `fds` can be read, and says which can.
pub fn sleep_until<const N: usize>(until: u64, fds: [BorrowedFd; N]) -> [bool; N] {
    let mut polled = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    let left = Duration::from_nanos(until.saturating_sub(now()).min(3600 * SECOND));
    // A failure is an early wake-up, which every caller's loop allows for.
    let _ = ppoll(&mut polled, Some(left.into()), None);
    polled.map(|fd| fd.any().unwrap_or(false))
}

/// Asks the scheduler to wake this thread on time and ahead of busy ones, which needs no privilege:
/// a thread that wants short turns gets them sooner (Linux 6.12).
pub fn be_punctual() {
    let _ = nix::sys::prctl::set_timerslack(MICROSECOND);
    // SAFETY: all zeros is a valid `sched_attr`, and neither call touches more than its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of::<libc::sched_attr>();
        let is_read = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0;
        if is_read && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = 300 * MICROSECOND;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
