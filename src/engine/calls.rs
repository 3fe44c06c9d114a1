//! What a stop does to each system call, and what the call waits on. The one table of such facts.

use std::sync::LazyLock;

use Cut::*;
use Effect::*;
use Length::*;
use Subject::*;
use Timeout::*;
use libc::{EAGAIN, EINTR};

use rustc_hash::FxHashMap;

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
    /// It fails with this errno on some kernels, file systems or arguments, and can be made again.
    MayFail(Timeout, i32),
    /// It may fail, and making it again may do something twice: `close`, and every unlisted call.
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
    /// It may have one, which can't be read or can't be ended by hand.
    Hidden,
}

/// Whether a stop can make a call return before it has done all that was asked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    Whole,
    /// Writes to the first argument, with the `MSG_*` flags given, if any.
    Write(Length, Option<usize>),
    /// Only from a device that makes up its data, or on FUSE.
    Read(Length),
    /// `getrandom`.
    Random,
    /// Only with `MSG_WAITALL` among these flags.
    Receive(Length, usize),
    /// Moves at most `length` bytes between two descriptors.
    Splice {
        from: usize,
        to: usize,
        length: usize,
    },
    /// `sendmmsg` and `recvmmsg`.
    Messages,
    /// Waits for several events, if the argument asks for more than one.
    Events(usize),
    /// `io_uring_enter`, which reports success early if it has submitted anything.
    Submit,
}

/// Where a call says how many bytes it wants moved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    /// In the third argument.
    Count,
    /// In an array of `iovec`.
    Vector,
    /// In a `msghdr`.
    Message,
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

const AGAIN: i32 = -EAGAIN;
const RECEIVES: Effect = Fails(Receiving, AGAIN);
const SENDS: Effect = Fails(Sending, AGAIN);
const ON_FILE: Effect = MayFail(Never, EINTR);
const FD: Subject = Descriptor(0);

const fn splice(from: usize, to: usize, length: usize) -> Cut {
    Splice { from, to, length }
}

#[rustfmt::skip]
const TABLE: &[(&str, Effect, Cut, Subject)] = &[
    ("read",                             RECEIVES,                     Read(Count),              FD),
    ("readv preadv2",                    RECEIVES,                     Read(Vector),             FD),
    ("pread64",                          ON_FILE,                      Read(Count),              FD),
    ("preadv",                           ON_FILE,                      Read(Vector),             FD),
    ("recvfrom",                         RECEIVES,                     Receive(Count, 3),        FD),
    ("recvmsg",                          RECEIVES,                     Receive(Message, 2),      FD),
    ("recvmmsg",                         RECEIVES,                     Messages,                 FD),
    ("accept accept4",                   RECEIVES,                     Whole,                    FD),
    ("write",                            SENDS,                        Write(Count, None),       FD),
    ("writev pwritev2",                  SENDS,                        Write(Vector, None),      FD),
    ("pwrite64",                         ON_FILE,                      Write(Count, None),       FD),
    ("pwritev",                          ON_FILE,                      Write(Vector, None),      FD),
    ("vmsplice",                         Resumes,                      Write(Vector, None),      FD),
    ("sendto",                           SENDS,                        Write(Count, Some(3)),    FD),
    ("sendmsg",                          SENDS,                        Write(Message, Some(2)),  FD),
    ("sendmmsg",                         SENDS,                        Messages,                 FD),
    ("connect",                          Fails(Connecting, AGAIN),     Whole,                    FD),
    ("sendfile",                         SENDS,                        splice(1, 0, 3),          FD),
    ("splice",                           Fails(Splicing, AGAIN),       splice(0, 2, 4),          FD),
    ("tee",                              Resumes,                      splice(0, 1, 2),          FD),
    ("copy_file_range",                  ON_FILE,                      splice(0, 2, 4),          FD),
    ("getrandom",                        Resumes,                      Random,                   Nothing),
    ("epoll_wait epoll_pwait",           Fails(Milliseconds(3), 0),    Whole,                    FD),
    ("epoll_pwait2",                     Fails(Timespec(3), 0),        Whole,                    FD),
    ("rt_sigtimedwait",                  Fails(Timespec(2), AGAIN),    Whole,                    Nothing),
    ("semop",                            Fails(Never, 0),              Whole,                    Nothing),
    ("semtimedop",                       Fails(Timespec(3), AGAIN),    Whole,                    Nothing),
    ("io_getevents",                     Fails(Timespec(4), 0),        Events(1),                Nothing),
    ("io_pgetevents",                    Resumes,                      Events(1),                Nothing),
    ("io_uring_enter",                   Fails(Uring, -libc::ETIME),   Submit,                   FD),
    ("poll",                             Resumes,                      Whole,                    PollSet),
    // These fail if the time that is left can't be written back.
    ("ppoll",                            MayFail(Timespec(2), EINTR),  Whole,                    PollSet),
    ("select pselect6",                  MayFail(Hidden, EINTR),       Whole,                    SelectSet),
    ("futex",                            Resumes,                      Whole,                    Futex),
    ("wait4",                            Resumes,                      Whole,                    Child(0)),
    ("waitid",                           Resumes,                      Whole,                    Child(1)),
    ("nanosleep clock_nanosleep pause",  Resumes,                      Whole,                    Nothing),
    ("rt_sigsuspend restart_syscall",    Resumes,                      Whole,                    Nothing),
    ("futex_wait futex_waitv",           Resumes,                      Whole,                    Nothing),
    ("msgrcv msgsnd",                    Resumes,                      Whole,                    Nothing),
    ("clone clone3 fork vfork",          Resumes,                      Whole,                    Nothing),
    ("mq_timedreceive mq_timedsend",     Resumes,                      Whole,                    FD),
    ("flock fcntl",                      Resumes,                      Whole,                    FD),
    ("ioctl",                            MayFail(Hidden, EINTR),       Whole,                    FD),
    ("bpf",                              MayFail(Hidden, EAGAIN),      Whole,                    Nothing),
    ("fsync fdatasync sync_file_range",  ON_FILE,                      Whole,                    FD),
    ("getdents64 fallocate",             ON_FILE,                      Whole,                    FD),
    ("ftruncate syncfs",                 ON_FILE,                      Whole,                    FD),
    ("open stat execve",                 ON_FILE,                      Whole,                    Path(0)),
    ("openat newfstatat statx",          ON_FILE,                      Whole,                    Path(1)),
    (OTHER_FILE_CALLS,                   ON_FILE,                      Whole,                    Nothing),
];

/// On FUSE any of these is a request that the server may drop when it is interrupted.
const OTHER_FILE_CALLS: &str = "access chdir chmod chown creat execveat faccessat faccessat2 \
    fchdir fchmod fchmodat fchown fchownat fgetxattr flistxattr fremovexattr fsetxattr fstat \
    fstatfs getdents getxattr lchown lgetxattr link linkat listxattr llistxattr lremovexattr \
    lseek lsetxattr lstat mkdir mkdirat mknod mknodat msync openat2 readlink readlinkat \
    removexattr rename renameat renameat2 rmdir setxattr statfs symlink symlinkat truncate unlink \
    unlinkat utimensat";

const UNLISTED: Traits = Traits {
    effect: Unknown,
    cut: Whole,
    subject: Nothing,
};

pub fn traits(number: i64) -> Traits {
    static BY_NUMBER: LazyLock<Vec<Traits>> = LazyLock::new(by_number);
    let listed = usize::try_from(number).ok().and_then(|n| BY_NUMBER.get(n));
    listed.copied().unwrap_or(UNLISTED)
}

/// Quick, since a thread may be in its first stop meanwhile.
fn by_number() -> Vec<Traits> {
    let mut by_name = FxHashMap::default();
    for &(names, effect, cut, subject) in TABLE.iter().rev() {
        let traits = Traits {
            effect,
            cut,
            subject,
        };
        by_name.extend(names.split(' ').map(|name| (name, traits)));
    }
    let listed = |number| by_name.get(arch::call_name(number)?).copied();
    Vec::from_iter((0..512).map(|number| listed(number).unwrap_or(UNLISTED)))
}

impl Effect {
    /// The errno of a failure that making the call again undoes.
    pub fn errno(self) -> Option<i32> {
        match self {
            Fails(..) => Some(EINTR),
            MayFail(_, errno) => Some(errno),
            Resumes | Unknown => None,
        }
    }
}

impl Traits {
    /// The argument that, with all its bits set, makes the call fail before it does anything. It is
    /// a pointer or flags where there are any, since seccomp filters do look at descriptors.
    pub fn spoilable_argument(self) -> Option<usize> {
        match self.cut {
            Whole => None,
            // A bad pointer would still use up the socket's pending error.
            Messages => Some(0),
            Write(..) | Read(_) | Receive(..) | Events(_) => Some(1),
            Splice { from, .. } => Some(from + 1),
            Random => Some(2),
            Submit => Some(3),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_name_is_a_call() {
        let known: Vec<_> = (0..512).filter_map(arch::call_name).collect();
        let x86_only = "poll select epoll_wait pause open stat fork vfork access chmod chown creat \
            getdents lchown link lstat mkdir mknod readlink rename rmdir symlink unlink";
        for name in TABLE.iter().flat_map(|row| row.0.split(' ')) {
            let is_elsewhere = arch::NAME != "x86_64" && x86_only.split(' ').any(|it| it == name);
            assert!(known.contains(&name) || is_elsewhere, "{name}");
        }
    }
}
