//! Stays awake between the stops of a job that starts and ends processes in quick succession.
//!
//! Each such stop holds a thread until the engine has woken, which takes longer than handling it.

use crate::sys::clock::{self, MICROSECOND, MILLISECOND};
use crate::sys::proc::RunQueue;

const LENGTH: u64 = 150 * MICROSECOND;
const QUICK_SUCCESSION: u64 = 2 * MILLISECOND;
const LOAD_INTERVAL: u64 = 5 * MILLISECOND;

pub struct BusyPoll {
    cpus: usize,
    run_queue: RunQueue,
    event_at: u64,
    until: u64,
    load_read_at: u64,
    has_spare_cpu: bool,
}

impl BusyPoll {
    pub fn new() -> Self {
        Self {
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            run_queue: RunQueue::open(),
            event_at: 0,
            until: 0,
            load_read_at: 0,
            has_spare_cpu: false,
        }
    }

    /// Takes note of a birth or a death, which another is likely to follow.
    pub fn expect_more(&mut self) {
        let now = clock::now();
        if now - std::mem::replace(&mut self.event_at, now) > QUICK_SUCCESSION || self.cpus < 2 {
            return;
        }
        if now - self.load_read_at > LOAD_INTERVAL {
            self.load_read_at = now;
            self.has_spare_cpu = self.run_queue.length().is_some_and(|it| it <= self.cpus);
        }
        if self.has_spare_cpu {
            self.until = now + LENGTH;
        }
    }

    pub fn is_on(&self) -> bool {
        clock::now() < self.until
    }
}
