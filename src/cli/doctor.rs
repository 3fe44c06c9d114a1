//! `sampler doctor`: tries each thing that the sampler needs.

use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::terminal;
use crate::engine::perf;
use crate::engine::targets::refusal;
use crate::model::Pid;
use crate::model::text::printable;
use crate::sys::proc::Task;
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
        let child = refusal::try_ptrace(None).map(|()| "a command can be traced".to_owned());
        findings.extend([
            finding("run", true, child),
            finding("attach", false, yama()),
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

fn yama() -> Result<String> {
    refusal::try_ptrace(None).map_err(|_| anyhow::anyhow!("ptrace is refused, as for run"))?;
    if refusal::has_ptrace_capability() {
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
    refusal::try_ptrace(Some(refusal::check_target(pid)?))?;
    Ok("can be traced".to_owned())
}
