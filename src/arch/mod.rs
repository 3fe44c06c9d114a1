//! What differs between processors: registers, system call numbers, pointer masks.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("sampler runs on Linux, on x86-64 or arm64");

/// A system call that a thread is entering or leaving.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Call {
    pub number: i64,
    pub arguments: [u64; 6],
    /// The address after the call's instruction.
    pub pc: u64,
    pub sp: u64,
    /// Meaningless at entry.
    pub result: i64,
}

impl Call {
    /// Whether both are made from the same place, at the same depth.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.number, self.pc, self.sp) == (other.number, other.pc, other.sp)
    }
}

/// Pairs the name of each system call with its number.
macro_rules! call_numbers {
    ($($name:ident)*) => { &[$((stringify!($name), libc::$name)),*] };
}
use call_numbers;

/// The calls in which a thread can wait and which both processors have.
const COMMON_CALLS: &[(&str, i64)] = call_numbers!(
    SYS_read SYS_write SYS_readv SYS_writev SYS_pread64 SYS_pwrite64 SYS_preadv SYS_pwritev
    SYS_preadv2 SYS_pwritev2 SYS_splice SYS_vmsplice SYS_tee SYS_copy_file_range SYS_getrandom
    SYS_recvfrom SYS_recvmsg SYS_recvmmsg SYS_sendto SYS_sendmsg SYS_sendmmsg SYS_accept
    SYS_accept4 SYS_connect SYS_socket SYS_bind SYS_listen SYS_shutdown SYS_setsockopt
    SYS_ppoll SYS_pselect6 SYS_epoll_pwait SYS_epoll_pwait2 SYS_epoll_ctl SYS_futex
    SYS_futex_waitv SYS_nanosleep SYS_clock_nanosleep SYS_restart_syscall SYS_rt_sigsuspend
    SYS_rt_sigtimedwait SYS_rt_sigreturn SYS_rt_sigprocmask SYS_rt_sigaction SYS_kill SYS_tgkill
    SYS_wait4 SYS_waitid SYS_clone SYS_clone3 SYS_execve SYS_execveat SYS_exit SYS_exit_group
    SYS_semop SYS_semtimedop SYS_msgrcv SYS_msgsnd SYS_mq_timedreceive SYS_mq_timedsend
    SYS_io_getevents SYS_io_submit SYS_io_destroy SYS_io_uring_enter SYS_io_uring_register
    SYS_openat SYS_openat2 SYS_close SYS_ioctl SYS_fcntl SYS_flock SYS_lseek SYS_fsync
    SYS_fdatasync SYS_sync SYS_syncfs SYS_msync SYS_fallocate SYS_ftruncate SYS_truncate
    SYS_getdents64 SYS_newfstatat SYS_fstat SYS_statx SYS_statfs SYS_fstatfs SYS_readlinkat
    SYS_faccessat SYS_faccessat2 SYS_unlinkat SYS_mkdirat SYS_linkat SYS_symlinkat SYS_renameat2
    SYS_fchmod SYS_fchmodat SYS_fchown SYS_fchownat SYS_utimensat SYS_getxattr SYS_setxattr
    SYS_chdir SYS_readahead SYS_mmap SYS_munmap SYS_mremap SYS_mprotect SYS_madvise SYS_mlock
    SYS_mlockall SYS_brk SYS_mount SYS_umount2 SYS_unshare SYS_setns SYS_membarrier SYS_bpf
    SYS_sched_yield SYS_sched_setaffinity SYS_prctl SYS_ptrace SYS_syslog SYS_perf_event_open
    SYS_process_vm_readv SYS_process_vm_writev SYS_inotify_add_watch SYS_finit_module
    SYS_fchdir SYS_mknodat SYS_lgetxattr SYS_fgetxattr SYS_lsetxattr SYS_fsetxattr SYS_listxattr
    SYS_llistxattr SYS_flistxattr SYS_removexattr SYS_lremovexattr SYS_fremovexattr
);

/// Newer than libc's lists, and numbered alike everywhere.
const NEW_CALLS: &[(&str, i64)] = &[("SYS_futex_wait", 455)];

/// A call's name, or its number in words.
pub fn describe_call(number: i64) -> String {
    call_name(number).map_or_else(|| format!("syscall {number}"), str::to_owned)
}

/// The name of a system call in which a thread can wait.
pub fn call_name(number: i64) -> Option<&'static str> {
    static NAMES: std::sync::LazyLock<[Option<&str>; 512]> = std::sync::LazyLock::new(|| {
        let mut names = [None; 512];
        for &(name, number) in [COMMON_CALLS, NEW_CALLS, OWN_CALLS, UNLISTED_CALLS]
            .concat()
            .iter()
        {
            names[number as usize] = name.strip_prefix("SYS_");
        }
        names
    });
    *NAMES.get(usize::try_from(number).ok()?)?
}
