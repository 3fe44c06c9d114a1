//! What a stop does to each system call, and what the call waits on. The one table of such facts.

use std::sync::LazyLock;

use Cut::*;
use Effect::*;
use Subject::*;
use Timeout::*;

use crate::arch;

/// The facts about one call. Numbers in them are positions among its arguments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Traits {
    pub effect: Effect,
    pub cut: Cut,
    pub subject: Subject,
}

/// What a stop does to a call that has achieved nothing yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// The kernel restarts it.
    Resumes,
    /// It fails with EINTR. The number is what it returns when its time is up.
    Fails(Timeout, i32),
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Timeout {
    Never,
    Milliseconds(usize),
    Timespec(usize),
    /// `SO_RCVTIMEO` of the first argument.
    Receiving,
    /// `SO_SNDTIMEO` of the first argument.
    Sending,
    /// `SO_SNDTIMEO`, with results that depend on the kind of socket.
    Connecting,
    /// `SO_RCVTIMEO` of the first argument if that is a socket, or else `SO_SNDTIMEO` of the third.
    Splicing,
    /// In `io_uring_enter`'s extended argument.
    Uring,
}

/// Whether a stop can make a call return before it has done all that was asked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    Whole,
    /// Writes the third argument's count of bytes, with the `MSG_*` flags given, if any.
    Write(Option<usize>),
    WriteVector,
    WriteMessage,
    /// Only a read from a device that makes up its data.
    Read,
    Random,
    /// Only with `MSG_WAITALL` among these flags.
    Receive(usize),
    /// Only if this argument is above the number.
    Above(usize, u32),
    /// It can, and the result doesn't show whether it did.
    Unseen,
}

/// What a blocked call waits on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    Nothing,
    Descriptor(usize),
    PollSet,
    SelectSet,
    Child(usize),
    Futex,
    Path(usize),
}

const AGAIN: i32 = -libc::EAGAIN;
const RECEIVES: Effect = Fails(Receiving, AGAIN);
const SENDS: Effect = Fails(Sending, AGAIN);
const FD: Subject = Descriptor(0);

#[rustfmt::skip]
const TABLE: &[(&str, Effect, Cut, Subject)] = &[
    ("read",                            RECEIVES,                     Read,           FD),
    ("readv preadv2",                   RECEIVES,                     Read,           FD),
    ("recvfrom",                        RECEIVES,                     Receive(3),     FD),
    ("recvmsg",                         RECEIVES,                     Receive(2),     FD),
    ("recvmmsg",                        RECEIVES,                     Unseen,         FD),
    ("accept accept4",                  RECEIVES,                     Whole,          FD),
    ("write",                           SENDS,                        Write(None),    FD),
    ("sendto",                          SENDS,                        Write(Some(3)), FD),
    ("writev",                          SENDS,                        WriteVector,    FD),
    ("sendmsg",                         SENDS,                        WriteMessage,   FD),
    ("sendmmsg pwritev2 sendfile",      SENDS,                        Unseen,         FD),
    ("connect",                         Fails(Connecting, AGAIN),     Whole,          FD),
    ("splice",                          Fails(Splicing, AGAIN),       Unseen,         FD),
    ("tee vmsplice copy_file_range",    Resumes,                      Unseen,         FD),
    ("getrandom",                       Resumes,                      Random,         Nothing),
    ("epoll_wait epoll_pwait",          Fails(Milliseconds(3), 0),    Whole,          FD),
    ("epoll_pwait2",                    Fails(Timespec(3), 0),        Whole,          FD),
    ("rt_sigtimedwait",                 Fails(Timespec(2), AGAIN),    Whole,          Nothing),
    ("semop",                           Fails(Never, 0),              Whole,          Nothing),
    ("semtimedop",                      Fails(Timespec(3), AGAIN),    Whole,          Nothing),
    ("io_getevents",                    Fails(Timespec(4), 0),        Above(1, 1),    Nothing),
    ("io_uring_enter",                  Fails(Uring, -libc::ETIME),   Above(1, 0),    FD),
    ("poll ppoll",                      Resumes,                      Whole,          PollSet),
    ("select pselect6",                 Resumes,                      Whole,          SelectSet),
    ("futex",                           Resumes,                      Whole,          Futex),
    ("wait4",                           Resumes,                      Whole,          Child(0)),
    ("waitid",                          Resumes,                      Whole,          Child(1)),
    ("nanosleep clock_nanosleep pause", Resumes,                      Whole,          Nothing),
    ("rt_sigsuspend restart_syscall",   Resumes,                      Whole,          Nothing),
    ("futex_wait futex_waitv",          Resumes,                      Whole,          Nothing),
    ("msgrcv msgsnd",                   Resumes,                      Whole,          Nothing),
    ("mq_timedreceive mq_timedsend",    Resumes,                      Whole,          FD),
    ("flock fcntl",                     Resumes,                      Whole,          FD),
    ("pread64 pwrite64 preadv pwritev", Unknown,                      Whole,          FD),
    ("fsync fdatasync sync_file_range", Unknown,                      Whole,          FD),
    ("ioctl getdents64 fallocate",      Unknown,                      Whole,          FD),
    ("ftruncate syncfs",                Unknown,                      Whole,          FD),
    ("open stat execve",                Unknown,                      Whole,          Path(0)),
    ("openat newfstatat statx",         Unknown,                      Whole,          Path(1)),
];

const UNLISTED: Traits = Traits {
    effect: Unknown,
    cut: Whole,
    subject: Nothing,
};

pub fn traits(number: i64) -> Traits {
    static BY_NUMBER: LazyLock<Vec<Traits>> = LazyLock::new(|| (0..512).map(look_up).collect());
    let listed = usize::try_from(number).ok().and_then(|n| BY_NUMBER.get(n));
    listed.copied().unwrap_or(UNLISTED)
}

fn look_up(number: i64) -> Traits {
    let name = arch::call_name(number);
    let mut rows = TABLE.iter();
    let row = rows.find(|row| row.0.split(' ').any(|listed| Some(listed) == name));
    row.map_or(UNLISTED, |&(_, effect, cut, subject)| Traits {
        effect,
        cut,
        subject,
    })
}

impl Traits {
    /// Whether a thread that is asleep in this call may be partway through it.
    pub fn may_be_partway(self, arguments: &[u64; 6]) -> bool {
        match self.cut {
            // The devices whose reads can be cut never sleep.
            Whole | Read => false,
            Receive(flags) => arguments[flags] as i32 & libc::MSG_WAITALL != 0,
            Above(argument, least) => arguments[argument] as u32 > least,
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_name_is_a_call() {
        let known: Vec<_> = (0..512).filter_map(arch::call_name).collect();
        let x86_only = ["poll", "select", "epoll_wait", "pause", "open", "stat"];
        for name in TABLE.iter().flat_map(|row| row.0.split(' ')) {
            let is_elsewhere = arch::NAME != "x86_64" && x86_only.contains(&name);
            assert!(known.contains(&name) || is_elsewhere, "{name}");
        }
    }

    #[test]
    fn only_some_receives_can_be_partway() {
        let receive = traits(libc::SYS_recvfrom);
        assert!(!receive.may_be_partway(&[0; 6]));
        assert!(receive.may_be_partway(&[0, 0, 0, libc::MSG_WAITALL as u64, 0, 0]));
    }
}
