//! Records a child of our own, to find out whether recording works here at all.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{DEFAULT_DEPTH, Plan, Session, prepare};
use crate::capture::Reader;
use crate::engine::{Settings, Subject};
use crate::model::record::State;
use crate::sys::spawn;

/// The only argument of the child, which is the sampler's own program.
const CHILD: &str = "--be-profiled";
const PHASE: Duration = Duration::from_millis(25);
const PHASES: u32 = 3;
const RATE: u32 = 1000;

/// Fails unless both a running and a blocked stack are had.
pub fn trial() -> Result<()> {
    let (child, gate) = spawn::spawn(&["/proc/self/exe".into(), CHILD.into()])?;
    prepare()?;
    let (plan, captures) = Plan::in_scratch(Settings::at_rate(RATE), DEFAULT_DEPTH, String::new());
    let recorded =
        Session::start(plan, Subject::Command(child.pid, gate)).and_then(Session::finish);
    child.wait(true)?;
    let segment = recorded.ok().and_then(|()| captures.recv().ok());
    let segment = segment.context("the kernel never reported the command's start")?;
    let recording = Reader::open(segment.file, "the trial")?.into_recording();
    for state in [State::Running, State::Blocked] {
        let spans = recording.spans.iter().filter(|span| span.node != 0);
        let mut states = spans.map(|span| recording.activities[span.activity as usize].state());
        ensure!(
            states.any(|it| it == state),
            "no stack of a {} thread could be read",
            state.name()
        );
    }
    Ok(())
}

/// If this process is that child: runs and sleeps by turns.
pub fn be_trial_child() -> Option<ExitCode> {
    std::env::args_os().skip(1).eq([CHILD]).then(|| {
        for _ in 0..PHASES {
            let began = Instant::now();
            while began.elapsed() < PHASE {}
            std::thread::sleep(PHASE);
        }
        ExitCode::SUCCESS
    })
}
