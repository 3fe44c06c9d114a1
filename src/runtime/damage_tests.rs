//! The readers of HotSpot, V8 and Go on damaged copies of what they read of a live program. Each needs
//! its runtime's own file, so no saved image would do.

use std::cell::Cell;
use std::sync::Arc;

use super::image::{Live, fixture};
use super::{Instance, Loaded, ProcessMemory, Standstill, recognise};
use crate::arch::{FP, SP};
use crate::model::Pid;
use crate::model::observation::Memory;
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::model::runtime::{CodeKind, MOST_FRAMES, NativeCode, Position};
use crate::sys::futex::FutexCall;
use crate::sys::memory::Remote;
use crate::sys::proc::{self, Task, TaskFiles};

/// Stands in for the native walk, and leads to one frame of generated code.
struct FirstFrame(Option<Position>);

impl NativeCode for FirstFrame {
    fn find_generated(&mut self, _: Position, _: &mut dyn Memory) -> Result<Position, StackEnd> {
        self.0.take().ok_or(StackEnd::Root)
    }

    fn kind_at(&self, _: u64) -> CodeKind {
        CodeKind::Anonymous
    }
}

fn loaded(live: &Live) -> Loaded {
    let found = live.binaries().find_map(|(binary, bias)| {
        let layout = recognise(&Arc::new(binary), b"gHotSpotVMStructs\0v8dbg_SmiTag\0")?.ok()?;
        Some(Loaded { layout, bias })
    });
    found.unwrap()
}

/// Asks all that can be asked about a thread, and returns its frames' names.
fn names(
    instance: &mut dyn Instance,
    (tid, first): (Pid, Option<Position>),
    memory: &dyn ProcessMemory,
) -> Vec<String> {
    let stack = instance.stack(Standstill {
        tid,
        is_leader: false,
        registers: &first.map_or(Registers::at(0), |it| it.registers),
        copied: &[],
        memory,
        native: &mut FirstFrame(first),
    });
    let _ = instance.catch_up(memory);
    let wait = FutexCall::new([8, 0, 1, 0, 0, 0]);
    let _ = (
        instance.thread_name(tid, memory),
        instance.lock(tid, wait, memory),
        instance.is_computing(tid, memory),
    );
    let frames = stack.map_or(Vec::new(), |it| it.frames);
    let names = Vec::from_iter(frames.iter().map(|it| it.code.symbol(it.instruction).name));
    assert!(names.len() <= MOST_FRAMES);
    assert!(
        names
            .iter()
            .all(|it| it.len() < 20_000 && !it.contains(char::is_control))
    );
    names
}

/// Damage must sometimes, and not always, change the answer.
fn assert_survives_damage<T: PartialEq>(live: &Live, read: impl Fn(&dyn ProcessMemory) -> T) {
    let (sound, changed) = (read(live), Cell::new([0; 2]));
    live.image.borrow().for_all_damage(|damaged| {
        let mut counts = changed.get();
        counts[usize::from(read(damaged) != sound)] += 1;
        changed.set(counts);
    });
    assert!(changed.get().iter().all(|&it| it > 0), "{changed:?}");
}

#[test]
#[ignore = "needs each version of Java"]
fn a_damaged_jvm_gives_bounded_answers() {
    for java in ["java11", "java25"] {
        let live = Live::start_with(java, "java", &[], "java/Parked.java", &["0"]);
        let (Loaded { layout, bias }, tids) = (loaded(&live), proc::threads(live.pid()));
        let started = |memory: &dyn ProcessMemory| {
            let mut instance = layout.instance(bias).unwrap();
            let _ = (instance.catch_up(memory), instance.catch_up(memory));
            instance
        };
        let read = |instance: &mut dyn Instance, memory: &dyn ProcessMemory| {
            Vec::from_iter(
                tids.iter()
                    .flat_map(|&tid| names(instance, (tid, None), memory)),
            )
        };
        let sound = read(started(&live).as_mut(), &live);
        assert!(sound.contains(&"Parked.inner".to_owned()), "{sound:?}");
        assert_survives_damage(&live, |memory| read(started(memory).as_mut(), memory));
        // Again without the tables, which are most of what is read.
        let tables = live.image.take();
        assert_survives_damage(&live, |memory| read(started(&tables).as_mut(), memory));
    }
}

#[test]
#[ignore = "needs each version of Node"]
fn a_damaged_v8_heap_gives_bounded_answers() {
    for node in ["node20", "node24"] {
        let live = Live::start_with(
            node,
            "node",
            &["--allow-natives-syntax"],
            "javascript/parked.js",
            &[],
        );
        let Loaded { layout, bias } = loaded(&live);
        let read = |first, memory: &dyn ProcessMemory| {
            names(
                layout.instance(bias).unwrap().as_mut(),
                (1, Some(first)),
                memory,
            )
        };
        let is_parked = |first: &Position| {
            let names = read(*first, &live);
            ["park ", "inlined ", "baseline "]
                .map(|start| names.iter().any(|it| it.starts_with(start)))
                == [true; 3]
        };
        let mut attempts = (0..10_000).flat_map(|_| possible_frames(live.pid()));
        let first = attempts.find(is_parked).unwrap();
        live.forget_blocks();
        assert_survives_damage(&live, |memory| read(first, memory));
    }
}

/// Each pair of words on a waiting thread's stack that may be a frame pointer and a return address.
fn possible_frames(pid: Pid) -> Vec<Position> {
    const LENGTH: u64 = 8 << 10;
    let entries = proc::threads(pid)
        .into_iter()
        .filter_map(|tid| TaskFiles::new(Task { pid, tid }).entry().ok()?);
    let places = entries.flat_map(|entry| (entry.sp..entry.sp + LENGTH).step_by(8));
    let frame = |at: u64| {
        let [fp, pc] = Remote::of(pid).words(at)?;
        let mut registers = Registers::at(pc);
        registers.set(SP, Some(at + 16));
        registers.set(FP, Some(fp));
        (at..at + LENGTH).contains(&fp).then_some(Position {
            registers,
            is_return: true,
        })
    };
    places.filter_map(frame).collect()
}

#[test]
#[ignore = "needs Go"]
fn damaged_goroutines_give_bounded_answers() {
    let scratch = tempfile::tempdir().unwrap();
    let mut build = std::process::Command::new("go");
    build
        .args(["build", "-o"])
        .arg(scratch.path().join("bin/parked"));
    assert!(
        build
            .arg(fixture("workloads/go/parked.go"))
            .status()
            .unwrap()
            .success()
    );
    let live = Live::start_with(
        scratch.path().to_str().unwrap(),
        "parked",
        &[],
        "go/parked.go",
        &["20"],
    );
    let Loaded { layout, bias } = loaded(&live);
    let read = |memory: &dyn ProcessMemory| {
        let tasks = layout.tasks(bias, memory, &mut |_| ());
        assert!(tasks.iter().all(|it| it.addresses.len() <= MOST_FRAMES));
        Vec::from_iter(
            tasks
                .into_iter()
                .filter(|it| !it.addresses.is_empty())
                .map(|it| it.addresses),
        )
    };
    assert!(read(&live).len() > 3);
    let image = live.image.borrow().clone();
    let changed = Cell::new(0);
    image.for_all_damage(|damaged| {
        changed.set(changed.get() + u32::from(read(damaged) != read(&image)))
    });
    assert!(changed.get() > 0);
}
