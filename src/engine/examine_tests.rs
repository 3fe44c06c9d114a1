//! What a look at a thread gives, with threads of this process and a backend that only takes notes.

use std::io::{PipeReader, PipeWriter, Read, pipe};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::backend::{Abilities, Backend};
use super::examine::examine;
use super::targets::{Job, SampleRequest};
use super::{Channel, Settings};
use crate::model::Pid;
use crate::model::observation::{Memory, Observation, Origin, Prewalk, Prewalker, Stack};
use crate::model::record::{Engine, StackEnd, State};
use crate::model::registers::Registers;
use crate::model::resource::{OpenFile, Resource};
use crate::model::runtime::{NativeCode, Segment};
use crate::sys::proc::{Task, TaskFiles};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    AskedForRunning,
    AskedForBlocked,
    Copied(State),
    Missing(State, StackEnd),
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Doing {
    Running,
    Reading,
    Ended,
}

#[derive(Default)]
struct Notes(Vec<Event>);

impl Backend for Notes {
    fn abilities(&self) -> Abilities {
        Abilities {
            engine: Engine::Ptrace,
            reports_mappings: false,
            reports_every_exit: true,
            samples_on_demand: true,
            distorts_run_times: false,
            occupies_ptrace: false,
        }
    }
    fn wait(&mut self, _: &mut Job, _: u64) {
        unreachable!()
    }
    fn await_exec(&mut self, _: Pid) -> anyhow::Result<()> {
        unreachable!()
    }
    fn attach(&mut self, _: &mut Job, _: Pid) -> anyhow::Result<()> {
        unreachable!()
    }
    fn pump(&mut self, _: &mut Job) {}
    fn finish(&mut self, _: &mut Job) {}
    fn sample_running(&mut self, _: &mut Job, _: Pid, _: SampleRequest) {
        self.0.push(Event::AskedForRunning);
    }
    fn stop_blocked(&mut self, _: &mut Job, _: Pid, _: SampleRequest) {
        self.0.push(Event::AskedForBlocked);
    }
}

/// Every walk ends in this way.
struct Ending(StackEnd);

impl NativeCode for Ending {}

impl Prewalker for Ending {
    fn walk(
        &mut self,
        _: (Pid, u64),
        _: &Registers,
        _: &[Segment],
        _: &mut dyn Memory,
    ) -> Option<Prewalk> {
        Some(Prewalk {
            end: self.0,
            top: None,
            fingerprint: None,
        })
    }
}

fn own_thread() -> Task {
    let tid = nix::unistd::gettid().as_raw();
    Task { tid, ..Task::own() }
}

fn wait_until(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60));
        std::thread::yield_now();
    }
}

/// A thread that reads a pipe until its other end is dropped.
fn reading_thread() -> (Task, PipeWriter, JoinHandle<()>) {
    let ((reader, writer), (sender, receiver)) = (pipe().unwrap(), mpsc::channel());
    let thread = std::thread::spawn(move || {
        sender.send(own_thread()).unwrap();
        assert_eq!(PipeReader::read(&mut { reader }, &mut [0]).unwrap(), 0);
    });
    let mut files = TaskFiles::new(receiver.recv().unwrap());
    let is_reading = |call: Option<(i64, _)>| call.is_some_and(|call| call.0 == libc::SYS_read);
    wait_until(|| files.entry().unwrap().is_some_and(|it| is_reading(it.call)));
    (files.task, writer, thread)
}

#[test]
#[rustfmt::skip]
fn a_thread_is_sampled_where_it_is_or_handed_to_the_backend() {
    use {Event::*, StackEnd::*};
    type Change = fn(&mut Settings);
    let (plain, only_blocked, always): (Change, Change, Change) = (|_| (), |it| it.only_blocked = true, |it| it.suspend_always = true);
    let excluded: Change = |it| it.only_threads = regex::Regex::new("^nobody$").ok();
    let (running, blocked) = (State::Running, Copied(State::Blocked));
    for (doing, change, walk, expected) in [
        (Doing::Running, plain,        Root,            vec![AskedForRunning]),
        (Doing::Running, only_blocked, Root,            vec![Missing(running, Spared)]),
        (Doing::Running, excluded,     Root,            vec![Missing(running, Spared)]),
        (Doing::Reading, plain,        Root,            vec![blocked]),
        (Doing::Reading, plain,        UnknownRegister, vec![blocked, AskedForBlocked]),
        (Doing::Reading, excluded,     UnknownRegister, vec![blocked]),
        (Doing::Reading, always,       Root,            vec![blocked, AskedForBlocked]),
        (Doing::Ended,   plain,        Root,            vec![Ended]),
    ] {
        assert_eq!(look(doing, change, walk), expected, "{doing:?} {walk:?}");
    }
}

fn look(doing: Doing, change: fn(&mut Settings), walk: StackEnd) -> Vec<Event> {
    let (mut task, writer, thread) = reading_thread();
    match doing {
        Doing::Running => task = own_thread(),
        Doing::Reading => {}
        Doing::Ended => {
            drop(writer);
            thread.join().unwrap();
            wait_until(|| task.stat().is_err());
        }
    }
    let (mut settings, channel) = (Settings::at_rate(100), Arc::new(Channel::default()));
    change(&mut settings);
    let (mut job, mut notes) = (
        Job::new(
            settings,
            channel.clone(),
            Box::new(Ending(walk)),
            Default::default(),
        ),
        Notes::default(),
    );
    job.start_process(task.pid, 0, String::new(), Origin::Found);
    job.start_thread(task, None);
    examine(&mut job, &mut notes, task.tid, 0);
    let sent = channel.receive(Duration::ZERO).unwrap().into_iter();
    let sent = sent.filter_map(|observation| match observation {
        Observation::ThreadEnded { .. } => Some(Event::Ended),
        Observation::Snapshot(snapshot) => Some(match (snapshot.stack, snapshot.wait.resource) {
            (Stack::Missing(end), _) => Event::Missing(snapshot.wait.state, end),
            (_, Resource::Files(files)) if matches!(files[..], [OpenFile::Pipe(_)]) => {
                Event::Copied(snapshot.wait.state)
            }
            other => panic!("{other:?}"),
        }),
        _ => None,
    });
    sent.chain(notes.0).collect()
}
