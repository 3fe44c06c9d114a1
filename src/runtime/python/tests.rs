//! What is read of `parked.py`, against what it says of itself: alive, from images, and damaged.

use serde::Deserialize;

use super::instance::Python;
use super::objects::Objects;
use super::versions::Offsets;
use super::{TABLE_SIZE, frames, layout, offsets_for, python_symbols, tasks, threads};
use crate::binary::RawSymbols;
use crate::model::Pid;
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::model::runtime::{MOST_FRAMES, RuntimeFrame, RuntimeStack};
use crate::runtime::image::{Image, Live, NoNativeCode, is_tested};
use crate::runtime::memory::Reader;
use crate::runtime::{Instance, ProcessMemory, Standstill, pthread};

const VERSIONS: [&str; 7] = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.14t"];

#[derive(Deserialize)]
struct Truth {
    threads: Vec<Chain>,
    tasks: Vec<Chain>,
}

#[derive(Deserialize)]
struct Chain {
    #[serde(default)]
    tid: Pid,
    name: String,
    /// Each one's name, file and line.
    frames: Vec<(String, String, u32)>,
}

fn truth(image: &Image) -> Truth {
    serde_json::from_str(&image.truth).unwrap()
}

/// An image's facts are the minor version and the address of `_PyRuntime`.
fn offsets(facts: &[u64], memory: &dyn ProcessMemory) -> Offsets {
    let mut table = [0; TABLE_SIZE as usize];
    memory.read(facts[1], &mut table);
    offsets_for((3, facts[0] as u8), &table).unwrap()
}

fn images() -> impl Iterator<Item = (Image, Offsets)> {
    VERSIONS.iter().map(|version| {
        let image = Image::load(&format!("python{version}"));
        let offsets = offsets(&image.facts, &image);
        (image, offsets)
    })
}

fn stack(python: &mut Python, tid: Pid, memory: &dyn ProcessMemory) -> RuntimeStack {
    let stack = python.stack(Standstill {
        tid,
        is_leader: false,
        registers: &Registers::at(0),
        copied: &[],
        memory,
        native: &mut NoNativeCode,
    });
    stack.unwrap()
}

fn assert_same(minor: u8, frames: &[RuntimeFrame], truth: &Chain) {
    let found = Vec::from_iter(frames.iter().map(|frame| {
        let symbol = frame.code.symbol(frame.instruction);
        let name = symbol.name.split(" (").next().unwrap();
        // There Python itself has no qualified name for a frame.
        let name = name
            .rsplit('.')
            .next()
            .filter(|_| minor <= 10)
            .unwrap_or(name);
        (name.to_owned(), symbol.file, symbol.line)
    }));
    assert_eq!(found, truth.frames, "3.{minor}");
}

fn assert_is_read_right(facts: &[u64], truth: &Truth, memory: &dyn ProcessMemory) {
    let (mut python, minor) = (
        Python::new(offsets(facts, memory), facts[1], 0..0),
        facts[0] as u8,
    );
    // The later rounds come from the caches.
    for thread in truth.threads.iter().cycle().take(3 * truth.threads.len()) {
        let stack = stack(&mut python, thread.tid, memory);
        assert_eq!(stack.end, StackEnd::Root, "3.{minor}");
        assert_same(minor, &stack.frames, thread);
        let name = python.thread_name(thread.tid, memory);
        assert_eq!(name.as_ref(), Some(&thread.name), "3.{minor}");
    }
    let frames = stack(&mut python, truth.threads[0].tid, memory).frames;
    let names = Vec::from_iter(frames.iter().map(|it| it.code.symbol(0).name));
    for method in [
        "Cart.make",
        "Cart.size",
        "Cart.total",
        "Base.__init__",
        "Cart.__init__",
    ] {
        assert!(
            names.contains(&format!("{method} (parked.py)")),
            "{names:?}"
        );
    }
    let tasks = tasks::suspended(&offsets(facts, memory), facts[1], memory, &mut |it| {
        panic!("{it}")
    });
    assert_eq!(tasks.len(), truth.tasks.len(), "3.{minor}: {tasks:?}");
    for expected in &truth.tasks {
        let task = tasks.iter().find(|it| it.name == expected.name).unwrap();
        assert_same(minor, &task.frames, expected);
        let awaited = if task.name == "supervisor" {
            "first client"
        } else {
            "_asyncio.Future"
        };
        assert_eq!(task.awaits, awaited, "3.{minor}");
    }
}

#[test]
#[ignore = "needs each version of Python"]
fn each_live_python_agrees_with_its_own_tracebacks() {
    for version in VERSIONS
        .into_iter()
        .filter(|it| is_tested(it, &["3.9", "3.14", "3.14t"]))
    {
        let live = Live::start(&format!("python{version}"), "python", "python/parked.py");
        let facts = live.binaries().find_map(|(binary, bias)| {
            let found = layout(&binary, &python_symbols(RawSymbols::dynamic(&binary)?)).ok()?;
            Some(vec![found.offsets.minor.into(), found.runtime + bias])
        });
        let (facts, truth) = (facts.unwrap(), truth(&live.image.borrow()));
        assert_is_read_right(&facts, &truth, &live);
        live.image.borrow_mut().facts = facts;
        live.save_if_asked(&format!("python{version}"));
    }
}

#[test]
fn each_saved_image_agrees_with_its_tracebacks() {
    for (image, _) in images() {
        assert_is_read_right(&image.facts, &truth(&image), &image);
    }
}

#[test]
fn a_damaged_image_gives_bounded_answers() {
    for (image, offsets) in images() {
        let threads = truth(&image).threads;
        image.for_all_damage(|damaged| {
            let mut python = Python::new(offsets, image.facts[1], 0..0);
            let mut all = Vec::from_iter(
                tasks::suspended(&offsets, image.facts[1], damaged, &mut |_| ())
                    .into_iter()
                    .map(|it| it.frames),
            );
            for thread in &threads {
                all.push(stack(&mut python, thread.tid, damaged).frames);
                let name = python.thread_name(thread.tid, damaged);
                assert!(!name.unwrap_or_default().contains(char::is_control));
            }
            assert!(all.iter().all(|frames| frames.len() <= MOST_FRAMES));
            for frame in all.iter().flatten() {
                let symbol = frame.code.symbol(frame.instruction);
                assert!(symbol.name.len() < 20_000 && !symbol.name.contains(char::is_control));
            }
        });
    }
}

#[test]
fn an_impossible_chain_is_marked() {
    for (image, at) in images() {
        let tid = truth(&image).threads[0].tid;
        let memory = Reader::new(&image, &[]);
        let objects = &mut Objects { at: &at, memory };
        let interpreter = threads::interpreters(objects, image.facts[1])[0];
        let mut states = threads::states(objects, interpreter, usize::MAX).into_iter();
        let state = states.find(|it| pthread::tid(&mut objects.memory, it.pthread) == Some(tid));
        let innermost = frames::innermost(objects, state.unwrap().address).unwrap();
        let caller = objects.memory.word(innermost, at.frame_previous).unwrap();
        for (what, field, value) in [
            ("a loop", at.frame_previous, innermost),
            ("a wild caller", at.frame_previous, 1 << 50),
            ("no code", at.frame_code, interpreter),
            ("a wild instruction", at.frame_instruction, 0x7000_0000),
        ] {
            let mut damaged = image.clone();
            damaged.set_word(caller + field, value);
            let stack = stack(&mut Python::new(at, image.facts[1], 0..0), tid, &damaged);
            assert_eq!(stack.end, StackEnd::RuntimeTorn, "3.{}: {what}", at.minor);
            assert!(stack.frames.len() <= 2, "3.{}: {what}", at.minor);
        }
    }
}

#[test]
fn a_version_is_known_only_with_the_right_kind_of_table() {
    let known = |version, table: &[u8]| offsets_for(version, table).is_some();
    assert!(known((3, 12), b"") && known((3, 13), b"xdebugpy"));
    assert!(!known((3, 13), b"") && !known((3, 99), b"xdebugpy") && !known((4, 9), b""));
}
