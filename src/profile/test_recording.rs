//! Hand-built recordings, for tests.

use super::{Input, Profile, View};
use crate::export::Format;
use crate::model::record::{
    Activity, Header, Lock, Mapping, Module, Name, Node, Process, StackEnd, State, Symbol, Thread,
};
use crate::model::recording::{Recording, Span};

/// Process `app` (pid 100), with one module, sampled at 100 Hz.
pub struct RecordingBuilder {
    pub recording: Recording,
    functions: Vec<String>,
}

impl RecordingBuilder {
    pub fn new() -> Self {
        let mut recording = Recording::new(Header {
            command: "app --serve".to_owned(),
            period_ns: 10_000_000,
            start_unix_ns: 1_700_000_000_000_000_000,
            ..Header::default()
        });
        recording.processes.push(Process {
            id: 1,
            pid: 100,
            name: "app".to_owned(),
            ..Process::default()
        });
        recording.modules.push(Module {
            id: 1,
            path: b"/bin/app".to_vec(),
            build_id: vec![0xab; 20],
            ..Module::default()
        });
        recording.mappings.push(Mapping {
            process: 1,
            module: 1,
            start: 0x55_1000,
            end: 0x65_0000,
            file_offset: 0x1000,
            bias: 0x55_0000,
        });
        Self {
            recording,
            functions: Vec::new(),
        }
    }

    /// Adds a thread that has run. The first has tid 100.
    pub fn thread(&mut self, name: &str) -> u32 {
        let id = self.recording.threads.len() as u32;
        self.recording.thread_names.push(name.to_owned());
        self.recording.threads.push(Thread {
            id,
            process: 1,
            tid: 99 + id as i32,
            name: name.to_owned(),
            ran: true,
            ..Thread::default()
        });
        id
    }

    /// Appends a span. `stack` is outermost first, with `|` between frames, and `a>b` is `b`
    /// inlined into `a`.
    pub fn run(&mut self, thread: u32, stack: &str, periods: u32) -> &mut Span {
        self.span(thread, stack, periods, Activity::default())
    }

    /// `wait` is a call, with its target after a space.
    pub fn wait(&mut self, thread: u32, stack: &str, periods: u32, wait: &str) -> &mut Span {
        let (call, target) = wait.split_once(' ').unwrap_or((wait, ""));
        let activity = Activity {
            state: State::Blocked.into(),
            call: call.to_owned(),
            target: target.to_owned(),
            ..Activity::default()
        };
        self.span(thread, stack, periods, activity)
    }

    /// A futex wait on the global `name`, whose memory names `owner`.
    pub fn lock(&mut self, thread: u32, stack: &str, periods: u32, name: &str, owner: u32) {
        let module_address = self.address_of(name);
        let activity = self.wait(thread, stack, periods, "futex").activity;
        self.recording.activities[activity as usize].lock = Some(Lock {
            address: 0x55_0000 + module_address,
            module: 1,
            module_address,
            owner,
            ..Lock::default()
        });
    }

    pub fn span(&mut self, thread: u32, stack: &str, periods: u32, doing: Activity) -> &mut Span {
        let frames = stack.split('|').filter(|frame| !frame.is_empty());
        let node = frames.fold(0, |parent, frame| {
            let (id, address) = (self.recording.nodes.len() as u32, self.address_of(frame));
            self.recording.nodes.push(Node {
                id,
                parent,
                module: 1,
                address,
            });
            id
        });
        let recording = &mut self.recording;
        let earlier = recording.spans.iter().rfind(|span| span.thread == thread);
        let start = earlier.map_or(0, |span| span.start + span.periods);
        recording.ticks = recording.ticks.max(start + periods);
        recording.activities.push(doing);
        recording.spans.push(Span {
            thread,
            thread_name: thread,
            start,
            periods,
            node,
            activity: recording.activities.len() as u32 - 1,
            end: StackEnd::Root,
        });
        recording.spans.last_mut().unwrap()
    }

    fn address_of(&mut self, frame: &str) -> u64 {
        if !self.functions.iter().any(|known| known == frame) {
            self.functions.push(frame.to_owned());
        }
        let index = self.functions.iter().position(|it| it == frame).unwrap();
        let address = 0x1000 + 0x10 * index as u64;
        let symbols = frame.split('>').map(|name| Symbol {
            name: name.to_owned(),
            file: "/src/app.c".to_owned(),
            line: 10 + index as u32,
        });
        let name = Name {
            module: 1,
            address,
            symbols: symbols.collect(),
            ..Name::default()
        };
        self.recording.names.insert((1, address), name);
        address
    }

    pub fn input(&self) -> Input {
        Input::Recording(self.recording.clone())
    }

    pub fn export(&self, format: &str, view: &View) -> Vec<u8> {
        export(&[self.input()], format, view)
    }

    pub fn text(&self, format: &str, view: &View) -> String {
        String::from_utf8(self.export(format, view)).unwrap()
    }
}

pub fn export(inputs: &[Input], format: &str, view: &View) -> Vec<u8> {
    let format = Format::named(format).unwrap();
    let view = format.view(view);
    let mut out = Vec::new();
    let profile = Profile::build(inputs, &view);
    format.write(&profile, false, &mut out).unwrap();
    out
}
