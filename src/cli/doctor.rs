//! `sampler doctor`: tries each thing that the sampler needs.

use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};

use super::terminal;
use crate::engine::perf;
use crate::engine::targets::refusal;
use crate::model::Pid;
use crate::model::text::printable;
use crate::session;
use crate::sys::proc::{Task, TaskFiles};
use crate::sys::socket::Socket;
use crate::sys::{files, proc};

/// Below this, some threads' files are opened for each read.
const AMPLE_FILES: u64 = 4096;

struct Finding {
    subject: String,
    /// What works, or why it doesn't.
    outcome: Result<String>,
    /// The main job can't be done without it.
    is_needed: bool,
}

pub fn doctor(pid: Option<Pid>) -> Result<ExitCode> {
    let finding = |subject: &str, is_needed, outcome| Finding {
        subject: subject.to_owned(),
        outcome,
        is_needed,
    };
    let mut findings = vec![finding("/proc", true, proc_is_mounted())];
    if refusal::has_proc() {
        let child = refusal::try_ptrace(None).and_then(|()| trial_run());
        let can_run = child.is_ok();
        findings.extend([
            finding("run", true, child),
            finding(
                "attach",
                false,
                can_run
                    .then(yama)
                    .unwrap_or_else(|| Err(anyhow!("it fails as run does"))),
            ),
            finding("schedstat", false, schedstat()),
            finding("open files", false, open_files()),
            finding("pidfd_getfd", false, sockets()),
            finding(
                "--engine perf",
                false,
                perf_engine(pid.filter(|&it| refusal::check_target(it).is_ok())),
            ),
        ]);
        findings.extend(pid.map(|pid| finding(&format!("process {pid}"), true, target(pid))));
    }
    terminal::to_stdout(|out| {
        findings.iter().try_for_each(
            |Finding {
                 subject,
                 outcome,
                 is_needed,
             }| {
                let (verdict, text) = match outcome {
                    Ok(text) => ("ok", text.clone()),
                    Err(error) => (
                        if *is_needed { "FAIL" } else { "note" },
                        format!("{error:#}"),
                    ),
                };
                writeln!(out, "{verdict:<5} {subject}: {}", printable(&text))
            },
        )
    })?;
    let has_failed = findings
        .iter()
        .any(|it| it.is_needed && it.outcome.is_err());
    Ok(ExitCode::from(u8::from(has_failed)))
}

fn proc_is_mounted() -> Result<String> {
    ensure!(
        refusal::has_proc(),
        "it is not mounted for this pid namespace; mount it"
    );
    Ok("mounted".to_owned())
}

fn trial_run() -> Result<String> {
    session::trial().context(
        "ptrace is allowed, but a trial recording failed; if this is a sandbox \
        such as gVisor, profile outside it",
    )?;
    Ok("a command can be traced, and its running and blocked stacks are read".to_owned())
}

fn yama() -> Result<String> {
    if refusal::has_ptrace_capability() {
        ensure!(
            refusal::can_read_others_files(),
            "another user's process can be traced, but not read while it waits; add CAP_DAC_READ_SEARCH"
        );
        return Ok("any user's process can be traced".to_owned());
    }
    let scope = proc::kernel_setting("yama/ptrace_scope").unwrap_or(0);
    ensure!(
        scope == 0,
        "Yama's ptrace_scope is {scope}; use `sampler run`, set kernel.yama.ptrace_scope=0, or run \
        the sampler as root or with CAP_SYS_PTRACE"
    );
    Ok("your own processes can be traced".to_owned())
}

fn schedstat() -> Result<String> {
    let lack = "the kernel lacks CONFIG_SCHED_INFO, so processes with many threads cost more";
    ensure!(proc::has_schedstat(), lack);
    Ok("idle threads cost almost nothing".to_owned())
}

fn open_files() -> Result<String> {
    let limit = files::limit();
    ensure!(
        limit >= AMPLE_FILES,
        "the limit is {limit}, so many threads cost more; raise `ulimit -Hn`"
    );
    Ok(format!("up to {limit}"))
}

fn sockets() -> Result<String> {
    ensure!(
        Socket::borrow(Task::own(), 1).is_ok(),
        "it is refused, so a stop can lengthen or interrupt a wait on a socket with a timeout; in \
        a container, add --cap-add SYS_PTRACE, or use --guard-calls"
    );
    Ok("timeouts on sockets are kept".to_owned())
}

fn perf_engine(pid: Option<Pid>) -> Result<String> {
    Ok(match perf::try_perf(pid)? {
        true => "works, with kernel frames".to_owned(),
        false => "works, without kernel frames".to_owned(),
    })
}

fn target(pid: Pid) -> Result<String> {
    let task = Task::leader(refusal::check_target(pid)?);
    refusal::try_ptrace(Some(task.pid))?;
    let is_refused = TaskFiles::new(task)
        .entry()
        .is_err_and(|it| it.kind() == ErrorKind::PermissionDenied);
    ensure!(
        !is_refused,
        refusal::explain_unreadable(task).replacen("{}", "it", 1)
    );
    Ok("can be traced".to_owned())
}
