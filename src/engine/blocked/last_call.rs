//! Sees through what a stop of ours does to a blocked thread.

use crate::sys::proc::KernelEntry;

/// Where one thread was last seen blocked.
#[derive(Default)]
pub struct LastCall {
    entry: Option<KernelEntry>,
    was_woken: bool,
}

impl LastCall {
    /// After a stop, `/proc` shows some calls as `restart_syscall`.
    pub fn restore_number(&self, entry: &mut KernelEntry) {
        if let Some((before, _)) = self.at_same_place(entry).and_then(|it| it.call)
            && let Some((number @ libc::SYS_restart_syscall, _)) = &mut entry.call
        {
            *number = before;
        }
    }

    /// Returns whether the thread is only back where a stop of ours woke it.
    pub fn replace(&mut self, entry: KernelEntry) -> bool {
        let is_back = self.take_woken() && self.at_same_place(&entry).is_some();
        self.entry = Some(entry);
        is_back
    }

    pub fn entry(&self) -> Option<KernelEntry> {
        self.entry
    }

    /// A stop of ours has woken it, which doesn't count as running.
    pub fn note_woken(&mut self) {
        self.was_woken = true;
    }

    pub fn take_woken(&mut self) -> bool {
        std::mem::take(&mut self.was_woken)
    }

    fn at_same_place(&self, entry: &KernelEntry) -> Option<KernelEntry> {
        self.entry.filter(|last| last.is_at_same_place(entry))
    }
}
