//! A scratch directory in which to build workloads, run the sampler and read what it wrote.

use std::fs;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::folded::Stacks;

pub const FP: &str = "-fno-omit-frame-pointer";
pub const NO_FP: &str = "-fomit-frame-pointer";
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// An allowance above this would let any profile pass.
const MOST_MISSED_SHARE: f64 = 0.12;

pub struct Lab(TempDir);

/// A process in a group of its own, which is killed when this is dropped.
pub struct Running(pub Child);

pub struct Done {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// `SAMPLER` names another build to test.
pub fn sampler_path() -> String {
    std::env::var("SAMPLER").unwrap_or(env!("CARGO_BIN_EXE_sampler").to_owned())
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("fixtures")
        .join(name)
}

pub fn workload(name: &str) -> String {
    fixture(&format!("workloads/{name}"))
        .to_str()
        .unwrap()
        .to_owned()
}

/// Each version of a program that scripts/test-with-tools has installed, the oldest first.
pub fn versions_of(program: &str) -> Vec<String> {
    let folders = fs::read_dir(std::env::var("RUNTIMES").expect("RUNTIMES")).unwrap();
    let folders = folders
        .map(Result::unwrap)
        .filter(|it| it.file_name().to_str().unwrap().starts_with(program));
    let mut all =
        Vec::from_iter(folders.map(|it| format!("{}/bin/{program}", it.path().display())));
    assert!(!all.is_empty(), "{program}");
    all.sort();
    all
}

/// `nohup cargo test &` has these ignored. What a test starts would inherit that, but not a handler.
fn stop_passing_on_ignored_signals() {
    let ignored = u64::from_str_radix(&status_field(std::process::id() as i32, "SigIgn"), 16);
    for signal in [libc::SIGINT, libc::SIGHUP, libc::SIGQUIT, libc::SIGTERM] {
        if ignored.as_ref().unwrap() >> (signal - 1) & 1 == 1 {
            signal_hook::flag::register(signal, Default::default()).unwrap();
        }
    }
}

impl Lab {
    pub fn new() -> Self {
        stop_passing_on_ignored_signals();
        let directory = TempDir::new().unwrap();
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o777)).unwrap();
        Self(directory)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap()).into_owned()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn json(&self, name: &str) -> serde_json::Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    pub fn files(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).unwrap();
        let mut names: Vec<_> = entries
            .map(|it| it.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// Compiles `fixtures/workloads/NAME.c`, and returns the word that runs it.
    pub fn build(&self, name: &str, flags: &[&str]) -> String {
        let program = name.rsplit('/').next().unwrap();
        let source = fixture(&format!("workloads/{name}.c"));
        let words = [
            "cc",
            "-O2",
            "-g",
            "-pthread",
            source.to_str().unwrap(),
            "-o",
            program,
        ];
        self.run(&[&words, flags].concat()).ok();
        format!("./{program}")
    }

    /// The word `sampler` stands for the binary under test.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut words = words.iter().map(|&word| match word {
            "sampler" => sampler_path(),
            _ => word.to_owned(),
        });
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .current_dir(&self.0)
            .stdin(Stdio::null())
            .env("SAMPLER", sampler_path());
        command
    }

    /// Its output is piped, and its errors go to the file `stderr`.
    pub fn start(&self, words: &[&str]) -> Running {
        let mut command = self.command(words);
        let errors = fs::OpenOptions::new()
            .create(true)
            .append(true)
            .open(self.path("stderr"))
            .unwrap();
        Running(
            command
                .process_group(0)
                .stdout(Stdio::piped())
                .stderr(errors)
                .spawn()
                .unwrap(),
        )
    }

    /// Starts a workload, and waits for the line that says it is ready.
    pub fn start_ready(&self, words: &[&str]) -> Running {
        let mut running = self.start(words);
        running.line();
        running
    }

    pub fn run(&self, words: &[&str]) -> Done {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let mut command = self.command(words);
        command
            .process_group(0)
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap());
        let status = Running(
            command
                .spawn()
                .unwrap_or_else(|error| panic!("{words:?}: {error}")),
        )
        .wait();
        let [stdout, stderr] =
            [stdout, stderr].map(|it| String::from_utf8_lossy(&fs::read(it).unwrap()).into_owned());
        Done {
            status,
            stdout,
            stderr,
        }
    }

    /// Runs the sampler with arguments that are separated by spaces.
    pub fn sampler(&self, arguments: &str) -> Done {
        self.run(&Vec::from_iter(
            ["sampler"].into_iter().chain(arguments.split_whitespace()),
        ))
    }

    /// Runs a shell script, in which `$SAMPLER` is the binary.
    pub fn shell(&self, script: &str) -> Done {
        self.run(&["sh", "-c", script])
    }

    /// `sampler run` into `out.folded`, `out.sampler` and `stats.json`. It must succeed.
    pub fn record(&self, options: &str, command: &str) -> (Stacks, Done) {
        let done = self
            .sampler(&format!(
                "run -o out.folded --stats stats.json {options} -- {command}"
            ))
            .ok();
        (self.stacks("out.folded"), done)
    }

    /// `sampler attach` into the same files.
    pub fn attach(&self, target: &Running, options: &str) -> Stacks {
        self.sampler(&format!(
            "attach -p {} -o out.folded --stats stats.json {options}",
            target.pid()
        ))
        .ok();
        self.stacks("out.folded")
    }

    /// The last recording in another view.
    pub fn view(&self, options: &str) -> Stacks {
        Stacks::parse(
            &self
                .sampler(&format!("report out.sampler -o - {options}"))
                .ok()
                .stdout,
        )
    }

    pub fn dump(&self, target: &Running, options: &str) -> String {
        self.sampler(&format!("dump -p {} {options}", target.pid()))
            .ok()
            .stdout
    }

    /// The first process of a dump.
    pub fn dumped(&self, target: &Running) -> serde_json::Value {
        let mut dump: serde_json::Value =
            serde_json::from_str(&self.dump(target, "--json")).unwrap();
        dump["processes"][0].take()
    }

    /// The share of the last recording in which the sampler had no CPU to look with, up to a limit.
    pub fn missed_share(&self) -> f64 {
        let stats = self.json("stats.json");
        let [missed, ticks] = ["missed_ticks", "ticks"].map(|key| stats[key].as_f64().unwrap());
        (missed / (missed + ticks)).min(MOST_MISSED_SHARE)
    }

    pub fn stacks(&self, name: &str) -> Stacks {
        Stacks::parse(&self.read(name))
    }
}

impl Running {
    pub fn pid(&self) -> i32 {
        self.0.id() as i32
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid()), signal).unwrap();
    }

    pub fn line(&mut self) -> String {
        let (out, mut line) = (self.0.stdout.as_mut().unwrap(), Vec::new());
        while !line.ends_with(b"\n") {
            let polled = &mut [PollFd::new(out.as_fd(), PollFlags::POLLIN)];
            let ready = poll(polled, PollTimeout::try_from(PATIENCE).unwrap());
            assert_ne!(ready, Ok(0), "waited in vain for a line");
            if ready.is_ok() && out.take(1).read_to_end(&mut line).unwrap() == 0 {
                break;
            }
        }
        String::from_utf8(line).unwrap()
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_until("a process ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }

    pub fn threads(&self) -> Vec<i32> {
        let entries = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        entries
            .map(|it| it.unwrap().file_name().to_str().unwrap().parse().unwrap())
            .collect()
    }

    pub fn is_traced(&self) -> bool {
        status_field(self.pid(), "TracerPid") != "0"
    }

    /// It lives, and no thread of it is traced or stopped.
    pub fn assert_untouched(&mut self) {
        wait_until("every thread is let go", || {
            let is_free = |tid| {
                status_field(tid, "TracerPid") == "0" && !"tT".contains(&status_field(tid, "State"))
            };
            self.threads().into_iter().all(is_free)
        });
        assert_eq!(self.0.try_wait().unwrap(), None);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.pid()), Signal::SIGKILL);
        let _ = self.0.wait();
    }
}

impl Done {
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(
            self.status.code(),
            Some(code),
            "{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    /// Standard error holds the text.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text),
            "{text:?} is not in {:?}",
            self.stderr
        );
        self
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The first word of a line of `/proc/ID/status`; `?` if the thread is gone.
pub fn status_field(id: i32, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value
        .and_then(|it| it.split_whitespace().next())
        .unwrap_or("?")
        .to_owned()
}
