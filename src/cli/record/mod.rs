//! `sampler run` and `sampler attach`.

mod marks;
mod relay;
mod supervisor;
mod writer;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use anyhow::{Context, Result, ensure};

use self::marks::Marks;
use self::supervisor::Supervisor;
use self::writer::Writer;
use super::args::{Attach, Engine, Recording, Run, Sampling, Suspend, Unwind};
use super::{Usage, terminal};
use crate::engine::{BackendChoice, Settings, Subject};
use crate::model::text::printable_bytes;
use crate::model::{Tick, command};
use crate::profile::Mode;
use crate::session::{self, NothingSeen, Plan, Session};
use crate::sys::{signals, spawn};
use crate::unwind::Method;

/// A capture takes some time to close, so shorter intervals would pile up.
const SHORTEST_INTERVAL_NS: u64 = 100_000_000;

pub fn run(Run { command, options }: Run) -> Result<ExitCode> {
    session::ensure_descriptors()?;
    // Before the rest, because the C library takes over two signals when a process starts a thread.
    let (mut child, gate) = spawn::spawn(&command).context("can't start a process")?;
    let (mut supervisor, plan) = prepare(
        &options,
        false,
        describe(&command, options.sampling.no_arguments),
    )?;
    let session = Session::start(plan, Subject::Command(child.pid, gate))?;
    let recorded = supervisor.oversee(session, Some(child.pid));
    let is_unseen = recorded
        .as_ref()
        .is_err_and(anyhow::Error::is::<NothingSeen>);
    (recorded.as_ref().err().into_iter().filter(|_| !is_unseen)).for_each(terminal::complain);
    let status = supervisor.await_command(&child)?;
    if let Some(error) = child.exec_error() {
        let name = printable_bytes(command[0].as_encoded_bytes());
        let (code, reason) = match error.kind() {
            ErrorKind::NotFound => (127, "command not found".to_owned()),
            _ => (126, error.to_string()),
        };
        terminal::say(&format!("error: can't run {name}: {reason}"));
        return Ok(ExitCode::from(code));
    }
    // Only now is it known that the command did run.
    (recorded.as_ref().err().into_iter().filter(|_| is_unseen)).for_each(terminal::complain);
    Ok(match status.success() {
        true => ExitCode::from(u8::from(recorded.is_err())),
        false => exit_as(status),
    })
}

pub fn attach(Attach { target, options }: Attach) -> Result<()> {
    let (mut supervisor, mut plan) = prepare(&options, true, String::new())?;
    let selection = target.select(options.output.quiet)?;
    plan.description = selection.describe();
    supervisor.oversee(Session::start(plan, Subject::Running(selection))?, None)
}

/// Does all that can fail before a target is touched.
fn prepare(
    options: &Recording,
    is_attach: bool,
    description: String,
) -> Result<(Supervisor, Plan)> {
    let mut settings = options.sampling.settings()?;
    let view = options.view.view()?;
    settings.duration_ns = options.duration.map(|time| time.as_nanos() as u64);
    settings.paused = options.paused;
    // These need the stacks of those who are waited for, whoever they are.
    let follows_waits = view.blame || view.critical_path;
    settings.only_blocked = view.mode == Mode::Blocked && !follows_waits;
    settings.only_threads = view.thread.filter(|_| !follows_waits);
    if let Some(every) = options.every.map(|time| time.as_nanos() as u64) {
        let problem = "--every must be at least 100ms, and at least one period of --rate";
        ensure!(
            every >= SHORTEST_INTERVAL_NS.max(settings.period_ns),
            Usage(problem.to_owned())
        );
        let periods = (every + settings.period_ns / 2) / settings.period_ns;
        settings.interval = Some(Tick::try_from(periods).unwrap_or(Tick::MAX));
    }
    session::prepare()?;
    let signals = supervisor::divert_signals(is_attach)?;
    let writer = Writer::start(options)?;
    let marks = options.marks.as_deref().map(Marks::open).transpose()?;
    let plan = Plan {
        settings,
        method: options.sampling.method(),
        max_depth: options.sampling.max_depth,
        description,
        captures: writer.captures(),
    };
    Ok((Supervisor::new(signals, writer, marks, options), plan))
}

impl Sampling {
    pub fn settings(&self) -> Result<Settings> {
        let is_perf = self.engine == Engine::Perf;
        let suspend_always = self.suspend == Suspend::Always;
        let conflicts = [
            (
                self.ring_pages.is_some() && !is_perf,
                "--ring-pages needs --engine perf",
            ),
            (
                suspend_always && is_perf,
                "--engine perf stops no thread; leave out --suspend always",
            ),
        ];
        for (holds, problem) in conflicts {
            ensure!(!holds, Usage(problem.to_owned()));
        }
        Ok(Settings {
            backend: if is_perf {
                BackendChoice::Perf {
                    ring_pages: self.ring_pages,
                }
            } else {
                BackendChoice::Ptrace
            },
            with_children: !self.no_children,
            suspend_always,
            guard_calls: self.guard_calls,
            no_arguments: self.no_arguments,
            ..Settings::at_rate(self.rate)
        })
    }

    pub fn method(&self) -> Method {
        match self.unwind {
            Unwind::Auto => Method::Auto,
            Unwind::Fp => Method::FramePointer,
            Unwind::Cfi => Method::Tables,
        }
    }
}

fn describe(words: &[OsString], no_arguments: bool) -> String {
    let kept = words.iter().take(if no_arguments { 1 } else { usize::MAX });
    command::masked(kept.map(|word| word.as_encoded_bytes())).join(" ")
}

fn exit_as(status: ExitStatus) -> ExitCode {
    status.signal().into_iter().for_each(signals::die_by);
    // The first process of a container can't be ended by its own signal.
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    ExitCode::from(code.unwrap_or(1) as u8)
}
