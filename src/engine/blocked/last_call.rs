//! Sees through what a stop of ours does to a blocked thread.

use crate::arch::Call;
use crate::sys::proc::KernelEntry;

/// Where one thread was last seen blocked.
#[derive(Default)]
pub struct LastCall {
    entry: Option<KernelEntry>,
    was_woken: bool,
    interrupted: Option<Interrupted>,
}

/// A call that a stop has found the thread in, perhaps before any tick did.
#[derive(Clone, Copy)]
struct Interrupted {
    number: i64,
    sp: u64,
    pc: u64,
}

impl LastCall {
    /// After a stop, `/proc` shows some calls as `restart_syscall`.
    pub fn restore_number(&self, entry: &mut KernelEntry) {
        let is_here = |it: &Interrupted| entry.fits_stop_at(it.sp, it.pc);
        let seen = self.at_same_place(entry).and_then(|it| Some(it.call?.0));
        if let Some(before) = (self.interrupted.filter(is_here).map(|it| it.number)).or(seen)
            && let Some((number @ libc::SYS_restart_syscall, _)) = &mut entry.call
        {
            *number = before;
        }
    }

    /// Only for a signal's or an interrupt's stop that has found the thread in a call.
    pub fn note_stop(&mut self, Call { number, sp, pc, .. }: Call) {
        if number != libc::SYS_restart_syscall {
            self.interrupted = Some(Interrupted { number, sp, pc });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_was_stopped_before_any_look_keeps_its_number() {
        let (mut last, arguments, pc) = (LastCall::default(), [0; 6], 4096);
        for number in [libc::SYS_futex, libc::SYS_restart_syscall] {
            last.note_stop(Call {
                number,
                arguments,
                pc,
                sp: 64,
                result: 0,
            });
        }
        let numbers = [64, 128].map(|sp| {
            let call = Some((libc::SYS_restart_syscall, arguments));
            let mut entry = KernelEntry { call, sp, pc };
            last.restore_number(&mut entry);
            entry.call.unwrap().0
        });
        assert_eq!(numbers, [libc::SYS_futex, libc::SYS_restart_syscall]);
    }
}
