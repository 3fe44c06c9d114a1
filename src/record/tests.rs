//! The recorder, with no kernel behind it and no file after it.

use super::host::{Host, MappedFile, Stamp};
use super::{Journal, Recorder, Spaces};
use crate::arch::{FP, SP};
use crate::binary::{Binary, Source};
use crate::model::observation::{
    Observation, Origin, Region, Retake, Snapshot, Stack, StackCopy, Wait,
};
use crate::model::record::{Record, Sink, StackEnd, State};
use crate::model::registers::Registers;
use crate::model::resource::Resource;
use crate::model::{Pid, Tick};
use crate::sys::proc::Task;
use crate::unwind::{Method, Walker};

const PID: Pid = 7;
const STACK: u64 = 0x9000;

/// Has mapped more code than the engine has told of, and can open none of it.
struct Machine;

impl Host for Machine {
    fn code(&mut self, _: Pid, _: u64, _: usize) -> Vec<u8> {
        Vec::new()
    }
    fn memory(&mut self, _: Pid) -> Option<Box<dyn crate::runtime::ProcessMemory>> {
        None
    }
    fn mappings(&mut self, _: Task, _: u64) -> Option<Vec<Region>> {
        Some(vec![region(0x1000, 1), region(0x3000, 3)])
    }
    fn file(
        &mut self,
        _: Task,
        _: &Region,
        is_known: &dyn Fn(Option<Stamp>) -> bool,
    ) -> Option<MappedFile> {
        (!is_known(None)).then(MappedFile::default)
    }
    fn file_inside(&mut self, _: Task, _: &Region) -> Option<Binary> {
        None
    }
    fn neighbours(&mut self, _: Task, _: &Region) -> Vec<Region> {
        Vec::new()
    }
    fn vdso(&mut self) -> Option<Binary> {
        None
    }
    fn perf_map(&mut self, _: Task) -> (String, Source) {
        unreachable!()
    }
}

impl Sink for Vec<Record> {
    fn write(&mut self, record: Record) {
        self.push(record);
    }
}

fn region(start: u64, inode: u64) -> Region {
    Region {
        range: start..start + 0x1000,
        file_offset: 0,
        device: (0, 0),
        inode,
        path: Vec::new(),
    }
}

fn maps(inode: u64) -> Observation {
    Observation::Maps {
        pid: PID,
        tid: PID,
        version: inode,
        regions: vec![region(0x1000, inode)],
    }
}

/// Keeps two frames, by frame pointers.
fn recorder() -> Recorder<Vec<Record>> {
    let (journal, walker) = (
        Journal::new(Vec::new(), 0, 0),
        Walker::new(Method::FramePointer, 2),
    );
    let mut recorder = Recorder::new(journal, Box::new(Machine), walker, Spaces::default(), true);
    recorder.observe(Observation::ProcessStarted {
        pid: PID,
        parent: 1,
        name: String::new(),
        origin: Origin::Found,
        time_ns: 0,
    });
    recorder.observe(Observation::ThreadStarted {
        pid: PID,
        tid: PID,
        name: String::new(),
        tick: 0,
    });
    recorder.observe(maps(1));
    recorder
}

/// So many words of a stack on which `pc` was called from 0x1100, and that from 0x1200.
fn copied(pc: u64, words: usize) -> Stack {
    let mut registers = Registers::at(pc);
    registers.set(SP, Some(STACK));
    registers.set(FP, Some(STACK));
    let stack = [STACK + 16, 0x1101, 0, 0x1201].into_iter().take(words);
    let mut copy = StackCopy::new(
        registers,
        vec![(STACK, stack.flat_map(u64::to_le_bytes).collect())],
    );
    copy.is_unchecked = true;
    Stack::Copied(Box::new(copy))
}

fn snapshot(since: Tick, resource: Resource, stack: Stack) -> Observation {
    Observation::Snapshot(Snapshot {
        tid: PID,
        since,
        wait: Wait {
            resource,
            ..Wait::plain(State::Blocked)
        },
        stack,
    })
}

fn at(since: Tick, pc: u64) -> Observation {
    snapshot(since, Resource::Unknown, copied(pc, 4))
}

/// Each sample as its tick, its innermost module and address, and what it waits on.
fn samples(records: &[Record]) -> Vec<String> {
    let (mut nodes, mut targets, mut samples) = (Vec::new(), Vec::new(), Vec::new());
    for record in records {
        match record {
            Record::Node(node) => nodes.push(*node),
            Record::Activity(activity) => targets.push((activity.id, &activity.target)),
            Record::Sample(sample) => {
                let node = nodes.iter().find(|it| it.id == sample.node).unwrap();
                let (_, target) = targets.iter().find(|it| it.0 == sample.activity).unwrap();
                let text = format!(
                    "{} {}:{:x} {target}",
                    sample.tick, node.module, node.address
                );
                samples.push(text.trim_end().to_owned());
            }
            _ => {}
        }
    }
    samples
}

#[test]
#[rustfmt::skip]
fn observations_become_samples() {
    for (what, observations, expected) in [
        ("a repeated stack is written once",   vec![at(0, 0x1010), at(1, 0x1010), at(2, 0x1020)],                       vec!["0 1:10", "2 1:20"]),
        ("a pause ends a sample",              vec![at(0, 0x1010), Observation::Paused(1), at(5, 0x1010)],               vec!["0 1:10", "5 1:10"]),
        ("a frame keeps the file of its time", vec![at(0, 0x1010), maps(2), at(1, 0x1010), maps(1), at(2, 0x1010)],      vec!["0 1:10", "1 2:10", "2 1:10"]),
        ("newer mappings are asked for",       vec![at(0, 0x3010)],                                                      vec!["0 2:10"]),
        ("a wait can change without a stack",  vec![at(0, 0x1010), snapshot(1, Resource::Child(None), Stack::Unchanged)], vec!["0 1:10", "1 1:10 any child"]),
    ] {
        let mut recorder = recorder();
        assert!(observations.into_iter().all(|it| recorder.observe(it).is_none()), "{what}");
        assert_eq!(samples(recorder.sink()), expected, "{what}");
    }
}

#[test]
fn a_stack_that_outruns_its_copy_is_marked_and_asked_for_again() {
    let mut recorder = recorder();
    let retake = recorder.observe(snapshot(3, Resource::Unknown, copied(0x1010, 2)));
    let expected = Retake {
        tid: PID,
        since: 3,
        needs_walk: true,
    };
    assert_eq!(retake, Some(expected));
    let end = i32::from(StackEnd::StackNotCopied);
    assert!(matches!(recorder.sink().last(), Some(Record::Sample(it)) if it.end == end));
}

#[test]
fn a_new_capture_and_a_restatement_stand_on_their_own() {
    for is_new in [true, false] {
        let mut recorder = recorder();
        recorder.observe(at(0, 0x1010));
        recorder.observe(Observation::Progress(9));
        recorder.sink().clear();
        match is_new {
            true => recorder.continue_in(Journal::new(Vec::new(), 9, 0), 9),
            false => recorder.restate(),
        }
        let records = recorder.sink();
        assert_eq!(samples(records), [if is_new { "0 1:10" } else { "9 1:10" }]);
        use Record::{Mapping, Module, Process, Thread};
        assert!(matches!(
            records[..],
            [Process(_), Module(_), Mapping(_), Thread(_), ..]
        ));
    }
}
