//! Why a process can't be sampled, and what to do about it.

use std::io::Read;
use std::os::unix::fs::MetadataExt;

use anyhow::{Error, Result, anyhow, bail, ensure};
use nix::errno::Errno;

use crate::binary::Root;
use crate::model::Pid;
use crate::sys::proc::{self, Status, Task};
use crate::sys::{ptrace, spawn};

const CAP_DAC_OVERRIDE: u32 = 1;
const CAP_DAC_READ_SEARCH: u32 = 2;
const CAP_SYS_PTRACE: u32 = 19;

/// Checks that an id belongs to something with stacks, and returns the id of its process.
pub fn check_target(id: Pid) -> Result<Pid> {
    let status = Status::read(&format!("/proc/{id}/status")).ok();
    let pid = status.and_then(|status| status.number("Tgid"));
    let Some((pid, Ok(stat))) = pid.map(|pid| (pid, Task::leader(pid).stat())) else {
        ensure!(
            has_proc(),
            "/proc is not mounted for this pid namespace; mount it"
        );
        bail!("there is no process {id}; inside a container, use the pid that `ps` shows there");
    };
    let name = &stat.name;
    ensure!(
        pid != own_pid(),
        "process {pid} is the sampler itself; choose another"
    );
    ensure!(
        !stat.is_kernel_thread,
        "{name} ({pid}) is a kernel thread, which has no user stack; use perf for it"
    );
    ensure!(
        stat.state != b'Z' || proc::threads(pid).len() > 1,
        "{name} ({pid}) is a zombie: it has ended, and waits for its parent ({}) to notice",
        stat.parent
    );
    Ok(pid)
}

pub fn is_32_bit(pid: Pid) -> bool {
    let mut start = [0; 5];
    let program = Root::open_link(format!("/proc/{pid}/exe").as_ref());
    (program.and_then(|mut file| file.read_exact(&mut start))).is_ok() && start == *b"\x7fELF\x01"
}

/// Whether `/proc` exists and numbers processes as our system calls do.
pub fn has_proc() -> bool {
    std::fs::read_link("/proc/self").is_ok_and(|link| link == *own_pid().to_string())
}

pub fn has_ptrace_capability() -> bool {
    has_capability(CAP_SYS_PTRACE)
}

/// Files such as `/proc/PID/syscall` are for their owner's eyes only, whoever may trace it.
pub fn can_read_others_files() -> bool {
    has_capability(CAP_DAC_READ_SEARCH) || has_capability(CAP_DAC_OVERRIDE)
}

fn has_capability(bit: u32) -> bool {
    (Task::own().status()).is_ok_and(|own| own.has_bit("CapEff", bit))
}

/// Why the blocked threads of a process that can be traced can't be read. `{}` stands for it.
pub fn explain_unreadable(task: Task) -> String {
    let user = task.status().ok().and_then(|status| status.number("Uid"));
    let cause = match user == Some(nix::unistd::geteuid().as_raw()) {
        true => "is not dumpable",
        false => "belongs to another user",
    };
    let lack = match has_ptrace_capability() {
        true => "CAP_DAC_READ_SEARCH as well",
        false => "CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH",
    };
    format!(
        "{{}} {cause}, so its blocked threads can't be read; run the sampler as root or with {lack}"
    )
}

fn own_pid() -> Pid {
    std::process::id() as Pid
}

/// Tries whether a process, or else a child of ours, can be traced. That disturbs nothing.
pub fn try_ptrace(pid: Option<Pid>) -> Result<()> {
    let Some(pid) = pid else {
        return spawn::with_idle_child(|child| try_ptrace(Some(child)))?;
    };
    let is_alive = |&tid: &Pid| {
        Task { pid, tid }
            .stat()
            .is_ok_and(|stat| stat.state != b'Z')
    };
    let tid = proc::threads(pid).into_iter().find(is_alive).unwrap_or(pid);
    let seize = move || ptrace::seize(tid, false).map_err(|e| explain(Task { pid, tid }, e));
    let seized = std::thread::Builder::new().spawn(seize)?.join();
    seized.map_err(|_| anyhow!("the attempt panicked"))?
}

/// All that decides whether one process may trace another.
#[derive(Debug, Default)]
struct Circumstances {
    tracer: Option<String>,
    is_filtered: bool,
    yama: i64,
    has_capability: bool,
    own_user: u32,
    /// One of the target's user ids that differs from ours.
    other_user: Option<u32>,
    is_dumpable: bool,
    has_more_capabilities: bool,
}

/// Diagnoses a refusal to trace or to read a thread.
pub fn explain(task: Task, errno: Errno) -> Error {
    let (Ok(status), Ok(stat)) = (task.status(), task.stat()) else {
        return anyhow!("process {} ended before it was sampled", task.pid);
    };
    let own = Task::leader(own_pid()).status().ok();
    let own_has = |bit| own.as_ref().is_some_and(|own| own.has_bit("CapEff", bit));
    let own_user = nix::unistd::getuid().as_raw();
    let users = status.field("Uid").unwrap_or_default().split_whitespace();
    let owner = std::fs::metadata(task.path("mem")).map(|file| file.uid());
    let circumstances = Circumstances {
        tracer: status.number("TracerPid").and_then(describe_tracer),
        // Without a filter, a request about a process that isn't our tracee gives ESRCH.
        is_filtered: ptrace::interrupt(own_pid()) != Err(Errno::ESRCH),
        yama: proc::kernel_setting("yama/ptrace_scope").unwrap_or(0),
        has_capability: has_ptrace_capability(),
        own_user,
        other_user: (users.flat_map(str::parse)).find(|&user: &u32| user != own_user),
        is_dumpable: owner.is_ok_and(|owner| owner == own_user),
        has_more_capabilities: (0..64).any(|bit| status.has_bit("CapPrm", bit) && !own_has(bit)),
    };
    let cause = circumstances.cause(errno);
    anyhow!("can't trace {} ({}): {cause}", stat.name, task.pid)
}

fn describe_tracer(tid: Pid) -> Option<String> {
    let status = Status::read(&format!("/proc/{tid}/status")).ok();
    let pid = status
        .and_then(|status| status.number("Tgid"))
        .unwrap_or(tid);
    let name = Task::leader(pid).stat().map(|stat| stat.name);
    (tid != 0).then(|| format!("{} ({pid})", name.as_deref().unwrap_or("a process")))
}

impl Circumstances {
    fn cause(&self, errno: Errno) -> String {
        let needs_files = self.other_user.is_some() || !self.is_dumpable;
        let privilege = match (self.own_user, needs_files) {
            (0, true) => {
                "this root lacks CAP_SYS_PTRACE; start the container with --cap-add SYS_PTRACE \
                --cap-add DAC_READ_SEARCH"
            }
            (0, _) => {
                "this root lacks CAP_SYS_PTRACE; start the container with --cap-add SYS_PTRACE"
            }
            (_, true) => "run the sampler as root or with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH",
            _ => "run the sampler as root or with CAP_SYS_PTRACE",
        };
        if let Some(tracer) = &self.tracer {
            return format!(
                "{tracer} is tracing it already; detach that, or use `sampler attach --engine perf`"
            );
        }
        match (self.yama, self.other_user) {
            _ if self.is_filtered => "a seccomp filter forbids ptrace; start the container with \
                --cap-add SYS_PTRACE, or with a seccomp profile that allows ptrace"
                .to_owned(),
            (3.., _) => "Yama's ptrace_scope is 3, which forbids ptrace until the next boot; \
                `sampler attach` and `run` can use --engine perf"
                .to_owned(),
            _ if self.has_capability => by_security_module(errno),
            (_, Some(user)) if self.own_user != 0 => {
                format!("it belongs to another user (uid {user}); become that user, or {privilege}")
            }
            (_, Some(user)) => format!("it belongs to another user (uid {user}), and {privilege}"),
            _ if !self.is_dumpable => format!("it is not dumpable; {privilege}"),
            _ if self.has_more_capabilities => {
                format!("it has capabilities that the sampler lacks; {privilege}")
            }
            (2, _) => format!("Yama's ptrace_scope is 2; {privilege}"),
            (1, _) => format!(
                "Yama's ptrace_scope is 1, which allows only one's own children; start it with \
                `sampler run`, set kernel.yama.ptrace_scope=0, or {privilege}"
            ),
            _ => by_security_module(errno),
        }
    }
}

fn by_security_module(errno: Errno) -> String {
    format!(
        "{}; it may be in another user namespace, or AppArmor or SELinux forbids it (see dmesg)",
        errno.desc().to_lowercase()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_names_its_cause_and_remedy() {
        type Change = fn(&mut Circumstances);
        let cases: [(Change, &str, &str); 9] = [
            (|c| c.yama = 1, "ptrace_scope is 1", "sampler run"),
            (|c| c.yama = 2, "ptrace_scope is 2", "CAP_SYS_PTRACE"),
            (|c| (c.yama, c.has_capability) = (3, true), "is 3", "perf"),
            (|c| (c.yama, c.other_user) = (1, Some(7)), "uid 7", "become"),
            (
                |c| (c.own_user, c.other_user) = (0, Some(7)),
                "lacks",
                "--cap-add",
            ),
            (|c| c.is_filtered = true, "seccomp", "--cap-add"),
            (|c| c.is_dumpable = false, "dumpable", "root"),
            (|c| c.tracer = Some("gdb (9)".into()), "gdb (9)", "detach"),
            (
                |c| (c.yama, c.has_capability) = (1, true),
                "AppArmor",
                "dmesg",
            ),
        ];
        for (change, cause, remedy) in cases {
            let mut circumstances = Circumstances {
                own_user: 1000,
                is_dumpable: true,
                ..Circumstances::default()
            };
            change(&mut circumstances);
            let text = circumstances.cause(Errno::EPERM);
            assert!(text.contains(cause) && text.contains(remedy), "{text}");
        }
    }
}
