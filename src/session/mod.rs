//! A recording from its start to its files: what the commands and the library share.

mod capturing;
pub mod destination;
mod input;
mod naming;
pub mod products;
pub mod rotation;
mod trial;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, Signal};

pub use self::capturing::{Captures, NothingSeen, Segment};
use self::capturing::{Capturing, Live};
pub use self::input::{load, runs_in};
pub use self::naming::Named;
pub use self::trial::{be_trial_child, trial};
use crate::engine::targets::{Selection, refusal};
use crate::engine::{self, Abilities, Channel, Order, Settings, Subject};
use crate::model::record::Header;
use crate::record::{Preloaded, ProcHost, Recorder, Spaces, TablePrewalker};
use crate::sys::{clock, files, signals};
use crate::unwind::{Method, Walker};

pub const DEFAULT_RATE: u32 = 100;
pub const MOST_RATE: u32 = 10_000;
pub const DEFAULT_DEPTH: u32 = 50;

/// All that a session needs.
pub struct Plan {
    pub settings: Settings,
    pub method: Method,
    pub max_depth: u32,
    /// For titles.
    pub description: String,
    pub captures: Captures,
}

/// Dropping it ends the sampling.
pub struct Session {
    pub channel: Arc<Channel>,
    pub live: Arc<Live>,
    /// When the first period began, on `CLOCK_MONOTONIC`.
    pub start_ns: u64,
    engine_ended: Arc<EventFd>,
    engine: Option<JoinHandle<Result<()>>>,
    engine_tid: nix::unistd::Pid,
    recorder: Option<JoinHandle<Result<()>>>,
}

/// Runs on the way out of a thread, even by a panic.
struct AtExit<F: FnMut()>(F);

impl<F: FnMut()> Drop for AtExit<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// Readies the process. Best called before it has other threads, which must block SIGCHLD too.
pub fn prepare() -> Result<()> {
    ensure!(
        refusal::has_proc(),
        "/proc is not mounted for this pid namespace; mount it"
    );
    ensure_descriptors()?;
    files::reserve();
    // If it were ignored, the kernel would not say when a tracee stops.
    if signals::given().ignored.contains(Signal::SIGCHLD) {
        signals::set_ignored(Signal::SIGCHLD, false);
    }
    Ok(SigSet::from(Signal::SIGCHLD).thread_block()?)
}

/// Best called before anything is opened, which could fail with no more than EMFILE to show.
pub fn ensure_descriptors() -> Result<()> {
    let (free, needed) = (files::free(), files::FEWEST + 4);
    ensure!(
        free >= needed || !refusal::has_proc(),
        "only {free} more files can be opened, and sampling needs {needed}; raise `ulimit -Hn`"
    );
    Ok(())
}

impl Plan {
    /// A plan whose capture has no name, and comes through the receiver.
    pub fn in_scratch(
        settings: Settings,
        max_depth: u32,
        description: String,
    ) -> (Self, mpsc::Receiver<Segment>) {
        let (sender, receiver) = mpsc::channel();
        let plan = Self {
            settings,
            method: Method::Auto,
            max_depth,
            description,
            captures: Captures {
                create: Box::new(|_| files::scratch().context("can't make a temporary file")),
                deliver: Box::new(move |segment| drop(sender.send(segment))),
                restate_every: None,
            },
        };
        (plan, receiver)
    }
}

/// Samples until the settings or the targets end it.
pub fn record(settings: Settings, max_depth: u32, targets: Selection) -> Result<Segment> {
    let (plan, captures) = Plan::in_scratch(settings, max_depth, targets.describe());
    Session::start(plan, Subject::Running(targets))?.finish()?;
    captures
        .recv()
        .context("the target ended before it was sampled")
}

impl Session {
    /// Returns once the subject has been attached to.
    pub fn start(plan: Plan, subject: Subject) -> Result<Self> {
        let preloaded = match &subject {
            // A dump takes a stack again for as long as that helps.
            Subject::Running(targets) if !plan.settings.once => Preloaded::of(targets.pids.clone()),
            _ => Preloaded::default(),
        };
        let (channel, spaces) = (Arc::<Channel>::default(), Spaces::default());
        let engine_ended = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
        let (method, max_depth) = (plan.method, plan.max_depth as usize);
        let walker = move || Walker::new(method, max_depth);
        let prewalker = Box::new(TablePrewalker::new(spaces.clone(), walker()));
        let runtimes = spaces.runtimes.clone();
        let (settings, (started, start)) = (plan.settings.clone(), mpsc::channel());
        let (to_recorder, ended) = (channel.clone(), engine_ended.clone());
        let engine = thread::Builder::new()
            .name("engine".to_owned())
            .spawn(move || {
                let _guard = AtExit(|| _ = ended.write(1));
                engine::run(
                    settings,
                    subject,
                    to_recorder,
                    (prewalker, runtimes),
                    |start_ns, abilities| {
                        Ok(started.send((start_ns, abilities, nix::unistd::gettid()))?)
                    },
                )
            })?;
        let Ok((start_ns, abilities, engine_tid)) = start.recv() else {
            return Err(join(Some(engine))
                .err()
                .unwrap_or(anyhow!("the engine did not start")));
        };
        let mut session = Self {
            channel,
            live: Arc::default(),
            start_ns,
            engine_ended,
            engine: Some(engine),
            engine_tid,
            recorder: None,
        };
        // A dump is over long before a sanitizer could mind.
        let excludes_sanitizers = abilities.occupies_ptrace && !plan.settings.once;
        let capturing = Capturing {
            channel: session.channel.clone(),
            live: session.live.clone(),
            header: header(&plan, start_ns, abilities),
            is_continuous: plan.settings.interval.is_some(),
            captures: plan.captures,
        };
        let to_engine = session.channel.clone();
        session.recorder = Some(thread::Builder::new().name("recorder".to_owned()).spawn(
            move || {
                let _guard = AtExit(|| to_engine.order(Order::Stop));
                capturing.run(|journal| {
                    let host = Box::new(ProcHost::new());
                    Recorder::new(journal, host, walker(), spaces, excludes_sanitizers)
                        .with(preloaded)
                })
            },
        )?);
        Ok(session)
    }

    /// Readable once sampling is over.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.engine_ended.as_fd()
    }

    /// Waits until sampling is over and every target has been let go. Says how it went only once.
    pub fn wait_for_engine(&mut self) -> Result<()> {
        let result = join(self.engine.take());
        // A thread can be joined a moment before the kernel detaches its tracees.
        while std::fs::exists(format!("/proc/self/task/{}", self.engine_tid)).unwrap_or(false) {
            thread::sleep(Duration::from_micros(200));
        }
        self.channel.stop_signal.store(0, Relaxed);
        result
    }

    /// Waits for the engine, then for the last capture to be delivered.
    pub fn finish(mut self) -> Result<()> {
        let sampled = self.wait_for_engine();
        self.channel.close();
        sampled.and(join(self.recorder.take()))
    }

    /// Gives a way to get the capture so far, from any thread.
    pub fn capture_so_far(&self) -> impl Fn() -> Option<Segment> + Send + 'static {
        let (live, channel) = (self.live.clone(), self.channel.clone());
        move || {
            live.is_wanted.store(true, Relaxed);
            let until = clock::now() + 2 * clock::SECOND;
            while live.is_wanted.load(Relaxed) && clock::now() < until && !channel.is_closed() {
                channel.hurry();
                thread::sleep(Duration::from_millis(1));
            }
            live.so_far.lock().ok()?.take()
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.channel.order(Order::Stop);
        let _ = self.wait_for_engine();
        self.channel.close();
    }
}

fn join(thread: Option<JoinHandle<Result<()>>>) -> Result<()> {
    let panicked = |_| {
        Err(anyhow!(
            "the sampler has a bug; its targets have been let go"
        ))
    };
    thread.map_or(Ok(()), |thread| thread.join().unwrap_or_else(panicked))
}

fn header(plan: &Plan, start_ns: u64, abilities: Abilities) -> Header {
    Header {
        sampler_version: env!("CARGO_PKG_VERSION").to_owned(),
        command: plan.description.clone(),
        arch: crate::arch::NAME.to_owned(),
        engine: abilities.engine.name().to_owned(),
        period_ns: plan.settings.period_ns,
        start_monotonic_ns: start_ns,
        start_unix_ns: clock::unix_now().saturating_sub(clock::now() - start_ns),
        max_depth: plan.max_depth,
    }
}
