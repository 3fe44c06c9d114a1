//! Decodes wait statuses.

/// Why a seized thread has stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// We interrupted it, or it is new, or its process has been continued.
    Trap,
    /// Its process is stopping, for this signal.
    GroupStop(i32),
    /// This signal is about to be delivered.
    Signal(i32),
    /// It is entering or leaving a system call.
    Call,
    /// It has made a thread, which reports by itself.
    Clone,
    /// It has made a process, which reports by itself.
    Fork,
    Exec,
}

impl Event {
    pub fn decode(status: i32) -> Self {
        const CALL: i32 = libc::SIGTRAP | 0x80;
        match (status >> 8, status & 0xff) {
            (0, CALL) => Self::Call,
            (0, signal) => Self::Signal(signal),
            (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Self::Trap,
            (libc::PTRACE_EVENT_STOP, signal) => Self::GroupStop(signal),
            (libc::PTRACE_EVENT_EXEC, _) => Self::Exec,
            (libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK, _) => Self::Fork,
            _ => Self::Clone,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_targets_own_sigtrap_is_a_signal() {
        for (status, event) in [
            (0x0005, Event::Signal(libc::SIGTRAP)),
            (0x0040, Event::Signal(64)),
            (0x0085, Event::Call),
            (0x8005, Event::Trap),
            (0x8014, Event::GroupStop(libc::SIGTSTP)),
            (0x0205, Event::Fork),
            (0x0305, Event::Clone),
            (0x0405, Event::Exec),
        ] {
            assert_eq!(Event::decode(status), event);
        }
    }
}
