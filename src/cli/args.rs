//! The commands and their options. Help, completions and the manual page all come from here.
//! The few that most people need have no heading, which puts them first.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser};
use clap::{Args, Parser, Subcommand, ValueEnum, ValueHint, value_parser};
use regex::Regex;

use super::{Usage, as_usage, terminal, values};
use crate::analysis::diff::{Limit, Measure, Terms};
use crate::engine::targets::Selection;
use crate::model::{MOST_DEPTH, Pid};
use crate::profile::{GroupBy, Mode, View};
use crate::runtime::Frames;
use crate::session::products::{self, Product};
use crate::session::{DEFAULT_DEPTH, DEFAULT_RATE, MOST_RATE};
use crate::symbolize::{self, Symbolizer};

const EXAMPLES: &str = "\
Examples:
  sampler run -- make -j8                 profile a command into flamegraph.svg
  sampler attach --pid 1234 -d 30s        profile a running process for 30 seconds
  sampler dump --pid 1234                 see why it hangs
  sampler report flamegraph.sampler --blame -o profile.html
                                          the same recording, each wait with its cause";

/// A wall-clock profiler that needs no root, no perf and no rebuild
///
/// It samples every thread of a job, running or waiting, and draws a flame graph of where all
/// the time goes.
#[derive(Parser)]
#[command(name = "sampler", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command and profile it
    ///
    /// Ends when the command ends, and exits as it did. SIGUSR1 writes the outputs so far, and
    /// SIGUSR2 switches sampling on and off.
    Run(Run),
    /// Profile running processes and their descendants
    ///
    /// Ends on --duration, Ctrl-C, SIGTERM, SIGHUP or the last target's exit, and always writes its
    /// files. SIGUSR1 writes the outputs so far, and SIGUSR2 switches sampling on and off.
    Attach(Attach),
    /// Show captures or other profilers' files, in any view or format
    Report(Report),
    /// Show what changed between two profiles, or fail if the time grew
    ///
    /// Exits with 3 if --fail-above is exceeded. Writes .svg, .html, .txt, .folded or .json.
    Diff(Diff),
    /// Print every thread's stack and wait once, and find deadlocks
    Dump(Dump),
    /// Watch functions and threads live
    Top(Top),
    /// Say what works here, and the remedy for what doesn't
    Doctor {
        /// Check this process too
        #[arg(short, long, value_parser = value_parser!(Pid).range(1..))]
        pid: Option<Pid>,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page; read it with `sampler man | man -l -`
    Man,
}

#[derive(Args)]
pub struct Run {
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub options: Recording,
}

#[derive(Args)]
pub struct Attach {
    #[command(flatten)]
    pub target: Target,
    #[command(flatten)]
    pub options: Recording,
}

#[derive(Args)]
pub struct Report {
    /// Captures, pprof, perf script text or folded stacks; several are merged, and - is standard input
    #[arg(required = true, value_name = "CAPTURE")]
    pub inputs: Vec<PathBuf>,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub publishing: Publishing,
    #[command(flatten)]
    pub view: ViewOptions,
}

#[derive(Args)]
#[command(mut_arg("format", |it| it.value_parser(diff_format_names())))]
pub struct Diff {
    /// A profile, or a folder with one for each of several runs
    pub before: PathBuf,
    /// The same, after the change
    pub after: PathBuf,
    /// Compare each frame's share of the total, or its seconds [default: share]
    #[arg(long, value_name = "WHAT")]
    by: Option<MeasureName>,
    /// Exit with 3 if the time grew by more than this, as in 10% or 200ms, and by more than the noise
    #[arg(long, value_name = "LIMIT", value_parser = values::limit)]
    fail_above: Option<Limit>,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub view: ViewOptions,
}

#[derive(Args)]
pub struct Dump {
    #[command(flatten)]
    pub target: Target,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Machine frames to keep of each stack
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = up_to(MOST_DEPTH))]
    pub max_depth: u32,
    /// Leave out the targets' descendants
    #[arg(long)]
    pub no_children: bool,
    #[command(flatten)]
    pub frames: FrameChoice,
    #[command(flatten)]
    pub debug: DebugFiles,
}

#[derive(Args)]
pub struct Top {
    #[command(flatten)]
    pub target: Target,
    #[command(flatten)]
    pub sampling: Sampling,
    #[command(flatten)]
    pub frames: FrameChoice,
    #[command(flatten)]
    pub debug: DebugFiles,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
#[command(next_help_heading = "Target")]
pub struct Target {
    /// Process ids, separated by commas
    #[arg(short, long, value_delimiter = ',', value_parser = value_parser!(Pid).range(1..))]
    pid: Vec<Pid>,
    /// Every process with this name
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Every process in this cgroup and those below it, now or later
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
}

/// What `run` and `attach` share.
#[derive(Args)]
pub struct Recording {
    #[command(flatten)]
    pub sampling: Sampling,
    /// Stop sampling after this long, as in 30, 30s, 500ms or 2m
    #[arg(help_heading = None, display_order = 1)]
    #[arg(short, long, value_name = "TIME", value_parser = values::positive_time)]
    pub duration: Option<Duration>,
    /// Start with sampling off, until SIGUSR2
    #[arg(long)]
    pub paused: bool,
    /// A file or FIFO to which the program appends lines of NAME or START_NS END_NS NAME
    #[arg(long, value_name = "FILE")]
    pub marks: Option<PathBuf>,
    /// Write a capture and the outputs at each interval, under timestamped names
    #[arg(long, value_name = "TIME", value_parser = values::positive_time)]
    pub every: Option<Duration>,
    /// Keep the files of only the last N intervals
    #[arg(long, value_name = "N", requires = "every", value_parser = up_to(u32::MAX))]
    pub keep: Option<u32>,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub publishing: Publishing,
    #[command(flatten)]
    pub view: ViewOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Recording")]
pub struct Sampling {
    /// Samples per second of each thread
    #[arg(short, long, value_name = "HZ", default_value_t = DEFAULT_RATE, value_parser = up_to(MOST_RATE))]
    #[arg(help_heading = None, display_order = 4)]
    pub rate: u32,
    /// Machine frames to keep of each stack, innermost first
    #[arg(long, value_name = "N", default_value_t = DEFAULT_DEPTH, value_parser = up_to(MOST_DEPTH))]
    pub max_depth: u32,
    /// How to walk stacks: with frame pointers, call frame tables, or whichever is right
    #[arg(long, value_name = "HOW", default_value = "auto")]
    pub unwind: Unwind,
    /// Stop only the threads that need it, or every thread on every tick
    #[arg(long, value_name = "WHEN", default_value = "needed")]
    pub suspend: Suspend,
    /// Leave out the targets' descendants
    #[arg(long)]
    pub no_children: bool,
    /// Keep each command's name and none of its arguments; otherwise obvious secrets are masked
    #[arg(long)]
    pub no_arguments: bool,
    /// Stop every thread at every system call, however many it makes, so that none is interrupted
    #[arg(long)]
    pub guard_calls: bool,
    /// How to sample running threads; perf never stops one, but is often forbidden
    #[arg(long, default_value = "ptrace")]
    pub engine: Engine,
    /// Pages in each CPU's ring for --engine perf: a power of two
    #[arg(long, value_name = "N", value_parser = values::ring_pages)]
    pub ring_pages: Option<usize>,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// Where to write; repeatable, and - is standard output [default: flamegraph.svg]
    ///
    /// The ending picks the format: .svg, .html, .folded, .txt, .sampler (the capture), .markup, .pb.gz
    /// (pprof), .speedscope.json, .firefox.json[.gz], .trace.json (Chrome), .pftrace (Perfetto)
    /// or .syscap (Sysprof).
    #[arg(short, long = "output", value_name = "FILE")]
    #[arg(help_heading = None, display_order = 0)]
    pub outputs: Vec<PathBuf>,
    /// The format, where the ending doesn't say
    #[arg(short, long, value_name = "NAME", value_parser = PossibleValuesParser::new(products::format_names()))]
    pub format: Option<String>,
    /// Print no progress and no summary, only what sampling changed for the target
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct Publishing {
    /// Keep no capture beside the output
    #[arg(long)]
    pub no_capture: bool,
    /// Write the summary as JSON
    #[arg(long, value_name = "FILE")]
    pub stats: Option<PathBuf>,
    /// Send the profile to a Grafana Pyroscope server
    #[arg(long, value_name = "URL", value_hint = ValueHint::Url)]
    pub push: Option<String>,
    /// A label for --push; repeatable
    #[arg(long = "label", value_name = "K=V", requires = "push", value_parser = values::label)]
    pub labels: Vec<(String, String)>,
}

#[derive(Args)]
#[command(next_help_heading = "View")]
pub struct ViewOptions {
    /// Show all time, time running (on a CPU, or queued for one), or time blocked
    #[arg(long, default_value = "wall", help_heading = None, display_order = 3)]
    mode: ModeName,
    /// The frames that stand before each stack
    #[arg(long, value_name = "WHAT", default_value = "thread")]
    group_by: GroupName,
    /// Keep the threads whose name matches
    #[arg(long, value_name = "REGEX", value_parser = values::pattern)]
    thread: Option<Regex>,
    /// Keep the stacks in which a frame matches
    #[arg(long, value_name = "REGEX", value_parser = values::pattern)]
    focus: Option<Regex>,
    /// Drop the stacks in which a frame matches
    #[arg(long, value_name = "REGEX", value_parser = values::pattern)]
    ignore: Option<Regex>,
    /// Leave out what came before this time into the recording
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    from: Option<Duration>,
    /// Leave out what came after this time into the recording
    #[arg(long, value_name = "TIME", value_parser = values::positive_time)]
    to: Option<Duration>,
    /// Leave out the threads that never ran
    #[arg(long)]
    hide_idle: bool,
    /// Give each frame its file and line
    #[arg(long)]
    lines: bool,
    /// Leave out inlined functions
    #[arg(long)]
    no_inline: bool,
    #[command(flatten)]
    frames: FrameChoice,
    /// Merge stacks from their innermost frame outward
    #[arg(long)]
    reverse: bool,
    /// Follow each wait with what the thread that it waits for was doing
    #[arg(long, help_heading = None, display_order = 2)]
    blame: bool,
    /// Keep only the chain of work that decided when the job ended
    #[arg(long)]
    critical_path: bool,
    #[command(flatten)]
    pub debug: DebugFiles,
}

#[derive(Args)]
#[command(next_help_heading = "View")]
pub struct FrameChoice {
    /// Show an interpreter's frames among all native ones, without its plumbing, or not at all
    ///
    /// The default is mixed in what people read, and all in what programs read.
    #[arg(long, value_name = "WHICH")]
    frames: Option<FramesName>,
}

#[derive(Args)]
#[command(next_help_heading = "Names")]
pub struct DebugFiles {
    /// Look here too for debug files and binaries; repeatable
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    debug_dir: Vec<PathBuf>,
    /// Fetch missing debug files from the servers in DEBUGINFOD_URLS
    #[arg(long)]
    debuginfod: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Unwind {
    Auto,
    Fp,
    Cfi,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Suspend {
    Needed,
    Always,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Engine {
    Ptrace,
    Perf,
}

#[derive(Clone, Copy, ValueEnum)]
enum ModeName {
    Wall,
    Cpu,
    Oncpu,
    Queued,
    Blocked,
}

#[derive(Clone, Copy, ValueEnum)]
enum GroupName {
    Thread,
    Process,
    Pid,
    Tid,
    Command,
    None,
}

#[derive(Clone, Copy, ValueEnum)]
enum FramesName {
    All,
    Mixed,
    Native,
}

#[derive(Clone, Copy, ValueEnum)]
enum MeasureName {
    Share,
    Time,
}

fn diff_format_names() -> PossibleValuesParser {
    PossibleValuesParser::new(products::format_names().into_iter().chain([products::JSON]))
}

fn up_to(most: u32) -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=i64::from(most))
}

impl Target {
    /// Says what a name or a cgroup matched, unless `quiet`.
    pub fn select(&self, quiet: bool) -> Result<Selection> {
        let selection = match (&self.name, &self.cgroup) {
            (Some(name), _) => Selection::named(name)?,
            (_, Some(path)) => Selection::cgroup(path)?,
            _ => return Selection::pids(&self.pid),
        };
        if !quiet {
            terminal::say(&format!("Matched {}", selection.describe()));
        }
        Ok(selection)
    }
}

impl Output {
    pub fn products(&self, owns_stdout: bool) -> Result<Vec<Product>, Usage> {
        products::plan(&self.outputs, self.format.as_deref(), owns_stdout).map_err(as_usage)
    }
}

impl Diff {
    pub fn terms(&self) -> Result<Terms, Usage> {
        let by = match (self.by, self.fail_above) {
            (Some(MeasureName::Share), Some(_)) => {
                return Err(Usage(
                    "--fail-above compares times; leave out --by share".to_owned(),
                ));
            }
            (Some(MeasureName::Share), None) => Some(Measure::Share),
            (Some(MeasureName::Time), _) | (None, Some(_)) => Some(Measure::Time),
            (None, None) => None,
        };
        Ok(Terms {
            by,
            limit: self.fail_above,
        })
    }

    pub fn products(&self) -> Result<Vec<Product>, Usage> {
        products::plan_diff(&self.output.outputs, self.output.format.as_deref()).map_err(as_usage)
    }
}

impl ViewOptions {
    pub fn view(&self) -> Result<View> {
        let is_backward = self.from.zip(self.to).is_some_and(|(from, to)| from >= to);
        ensure!(
            !is_backward,
            Usage("--from must come before --to".to_owned())
        );
        Ok(View {
            mode: match self.mode {
                ModeName::Wall => Mode::Wall,
                ModeName::Cpu => Mode::Cpu,
                ModeName::Oncpu => Mode::OnCpu,
                ModeName::Queued => Mode::Queued,
                ModeName::Blocked => Mode::Blocked,
            },
            group_by: match self.group_by {
                GroupName::Thread => GroupBy::Thread,
                GroupName::Process => GroupBy::Process,
                GroupName::Pid => GroupBy::Pid,
                GroupName::Tid => GroupBy::Tid,
                GroupName::Command => GroupBy::Command,
                GroupName::None => GroupBy::None,
            },
            thread: self.thread.clone(),
            focus: self.focus.clone(),
            ignore: self.ignore.clone(),
            from: self.from,
            to: self.to,
            hide_idle: self.hide_idle,
            lines: self.lines,
            no_inline: self.no_inline,
            frames: self.frames.chosen(),
            reverse: self.reverse,
            blame: self.blame,
            critical_path: self.critical_path,
            ..View::default()
        })
    }
}

impl FrameChoice {
    pub fn chosen(&self) -> Option<Frames> {
        Some(match self.frames? {
            FramesName::All => Frames::All,
            FramesName::Mixed => Frames::Mixed,
            FramesName::Native => Frames::Native,
        })
    }
}

impl DebugFiles {
    pub fn symbolizer(&self) -> Result<Symbolizer> {
        for directory in &self.debug_dir {
            ensure!(
                directory.is_dir(),
                "--debug-dir {} is not a directory",
                directory.display()
            );
        }
        Ok(Symbolizer::new(symbolize::Options {
            debug_dirs: self.debug_dir.clone(),
            debuginfod: self.debuginfod,
        }))
    }
}
