//! A process's command line, which it may overwrite with a title.

use crate::model::command::MOST_BYTES;
use crate::sys::clock::{MILLISECOND, SECOND};
use crate::sys::proc::Task;

#[derive(Default)]
pub struct Title {
    hash: u32,
    next_at: u64,
    gap: u64,
    changes: u32,
    /// A thread that has run since the last reading.
    stale: Option<Task>,
}

impl Title {
    pub fn note_run(&mut self, task: Task) {
        self.stale = Some(task);
    }

    pub fn is_stale(&self) -> bool {
        self.stale.is_some()
    }

    /// One that has changed twice is read after every run.
    pub fn is_due(&self, now: u64) -> bool {
        self.stale.is_some() && (now >= self.next_at || self.changes > 2)
    }

    /// The words with a zero between them, if they are news.
    pub fn read(&mut self, now: u64) -> Option<Vec<u8>> {
        self.gap = (self.gap * 2).clamp(20 * MILLISECOND, SECOND / 2);
        self.next_at = now + self.gap;
        let bytes = self.stale.take()?.command_line(MOST_BYTES).ok()?;
        let length = bytes.iter().rposition(|byte| !matches!(byte, 0 | b' '))? + 1;
        let hash = crc32fast::hash(&bytes);
        (std::mem::replace(&mut self.hash, hash) != hash).then(|| {
            (self.changes, self.gap, self.next_at) = (self.changes.saturating_add(1), 0, now);
            bytes[..length].to_vec()
        })
    }
}
