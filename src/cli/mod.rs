//! The `sampler` command.

mod args;
mod diff;
mod doctor;
mod dump;
mod publisher;
mod record;
mod report;
mod terminal;
mod top;
mod values;

use std::fmt;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use nix::sys::signal::Signal;

use self::args::{Arguments, Command};
use crate::sys::signals;

/// Wrong usage that the argument parser can't see. The status is 2.
#[derive(Debug)]
struct Usage(String);

impl fmt::Display for Usage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// For a failure that only the arguments can have caused.
fn as_usage(error: anyhow::Error) -> Usage {
    Usage(format!("{error:#}"))
}

/// A failure whose message has been printed already.
#[derive(Debug)]
struct Shown;

impl fmt::Display for Shown {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("not everything was written")
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    if let Some(status) = crate::session::be_trial_child() {
        return status;
    }
    // A file that grows too large is then an error like a full disk.
    signals::set_ignored(Signal::SIGXFSZ, true);
    execute(Arguments::parse().command).unwrap_or_else(|error| {
        terminal::complain(&error);
        ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
    })
}

fn execute(command: Command) -> Result<ExitCode> {
    match command {
        Command::Run(arguments) => return record::run(arguments),
        Command::Diff(arguments) => return diff::diff(arguments),
        Command::Doctor { pid } => return doctor::doctor(pid),
        Command::Attach(arguments) => record::attach(arguments)?,
        Command::Report(arguments) => report::report(arguments)?,
        Command::Dump(arguments) => dump::dump(arguments)?,
        Command::Top(arguments) => top::top(arguments)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "sampler", &mut script);
            terminal::to_stdout(|out| out.write_all(&script))?;
        }
        Command::Man => terminal::to_stdout(write_manual)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// One page, with a section for each command.
fn write_manual(out: &mut dyn Write) -> std::io::Result<()> {
    let mut whole = Arguments::command().disable_help_subcommand(true);
    whole.build();
    let page = clap_mangen::Man::new(whole.clone());
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_description_section(out)?;
    for command in whole.get_subcommands() {
        let (page, mut text) = (clap_mangen::Man::new(command.clone()), Vec::new());
        page.render_synopsis_section(&mut text)?;
        page.render_description_section(&mut text)?;
        page.render_options_section(&mut text)?;
        writeln!(out, ".SH \"SAMPLER {}\"", command.get_name().to_uppercase())?;
        out.write_all(
            String::from_utf8_lossy(&text)
                .replace("\n.SH ", "\n.SS ")
                .as_bytes(),
        )?;
    }
    Ok(())
}
