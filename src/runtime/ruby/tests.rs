//! What is read of `parked.rb`, against its own backtraces: alive, from images, and damaged.

use std::sync::Arc;

use proptest::prelude::*;
use serde::Deserialize;

use super::discover::Globals;
use super::instance::Ruby;
use super::versions::Offsets;
use super::{layout, lines};
use crate::model::Pid;
use crate::model::record::StackEnd;
use crate::runtime::image::{Image, Live, is_tested, stack_of};
use crate::runtime::{Instance, ProcessMemory};
use crate::sys::futex::FutexCall;
use crate::testing::for_all;

const VERSIONS: [&str; 4] = ["ruby3.1", "ruby3.2", "ruby3.3", "ruby3.4"];

#[derive(Deserialize)]
struct Backtrace {
    tid: Pid,
    /// Each one's base label, file and line.
    frames: Vec<(String, String, u32)>,
}

fn truth(image: &Image) -> Vec<Backtrace> {
    serde_json::from_str(&image.truth).unwrap()
}

/// An image's facts are the minor version, and the addresses of the variables with the symbols and the VM.
fn ruby(facts: &[u64], memory: &dyn ProcessMemory) -> Ruby {
    let globals = Globals::within(facts[1]..facts[1] + 16, facts[2]..facts[2] + 8);
    let mut ruby = Ruby::new(Offsets::of(facts[0] as u8).unwrap(), Arc::new(globals), 0);
    ruby.catch_up(memory).unwrap();
    ruby
}

fn assert_is_read_right(facts: &[u64], truth: &[Backtrace], memory: &dyn ProcessMemory) {
    let (mut ruby, minor) = (ruby(facts, memory), facts[0]);
    // The later rounds come from the caches.
    for (index, thread) in truth.iter().enumerate().cycle().take(3 * truth.len()) {
        let (mut symbols, end) = stack_of(&mut ruby, thread.tid, memory);
        // From 3.4 on a backtrace joins a rescue clause with its method.
        let rescue = symbols
            .iter()
            .position(|it| it.name.starts_with("rescue in"));
        if let Some(at) = rescue.filter(|_| minor >= 4) {
            symbols.remove(at + 1);
        }
        assert_eq!(
            (end, symbols.len()),
            (StackEnd::Root, thread.frames.len()),
            "3.{minor} {symbols:?}"
        );
        for (symbol, (label, file, line)) in symbols.iter().zip(&thread.frames) {
            let name = symbol
                .name
                .rsplit_once(" (")
                .map_or(&*symbol.name, |it| it.0);
            // From 3.4 on a backtrace gives evaluated code the label of its caller.
            assert!(
                name.ends_with(label) || name == "<compiled>",
                "3.{minor}: {symbol:?} {label}"
            );
            // A backtrace gives a method that is written in C the place of its caller.
            if !symbol.file.is_empty() {
                assert!(
                    symbol.file.ends_with(file) && symbol.line == *line,
                    "3.{minor}: {symbol:?} {line}"
                );
            }
        }
        let qualified: &[&str] = match index {
            0 => &[
                "block in Shop::Cart.total (parked.rb)",
                "Array.each",
                "Shop::Cart.make (parked.rb)",
                "Shop.open (parked.rb)",
                "serve (parked.rb)",
            ],
            _ => &["Kernel.sleep"],
        };
        for name in qualified {
            assert!(
                symbols.iter().any(|it| it.name == *name),
                "3.{minor}: {name} {symbols:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs each version of Ruby"]
fn each_live_ruby_agrees_with_its_own_backtraces() {
    for version in VERSIONS
        .into_iter()
        .filter(|it| is_tested(it, &["ruby3.1", "ruby3.4"]))
    {
        let live = Live::start(version, "ruby", "ruby/parked.rb");
        let facts = live.binaries().find_map(|(binary, bias)| {
            let found = layout(&binary)?.unwrap();
            let mut ruby = Ruby::new(found.offsets, found.globals.clone(), bias);
            ruby.catch_up(&live).unwrap();
            let [symbols, vm] =
                [&found.globals.symbols, &found.globals.vm].map(|it| it.get().unwrap() + bias);
            Some(vec![found.offsets.minor.into(), symbols, vm])
        });
        let (facts, truth) = (facts.unwrap(), truth(&live.image.borrow()));
        live.forget_blocks();
        assert_is_read_right(&facts, &truth, &live);
        live.image.borrow_mut().facts = facts;
        live.save_if_asked(version);
    }
}

#[test]
fn each_saved_image_agrees_with_its_backtraces() {
    for image in VERSIONS.map(Image::load) {
        assert_is_read_right(&image.facts, &truth(&image), &image);
    }
}

#[test]
fn a_damaged_image_gives_bounded_answers() {
    for image in VERSIONS.map(Image::load) {
        let threads = truth(&image);
        image.for_all_damage(|damaged| {
            let mut ruby = ruby(&image.facts, damaged);
            for thread in &threads {
                stack_of(&mut ruby, thread.tid, damaged);
                let wait = FutexCall::new([8, 0, 0, 0, 0, 0]);
                ruby.lock(thread.tid, wait, damaged);
            }
        });
    }
}

#[test]
fn any_table_of_lines_gives_one_of_its_entries_or_none() {
    let bytes = |most| prop::collection::vec(any::<u8>(), 0..most);
    for_all(
        (bytes(300), bytes(100), 0..2000usize),
        |(index, entries, position)| {
            if let Some(line) = lines::line(&index, &entries, position) {
                assert!(
                    entries
                        .chunks(lines::ENTRY_SIZE)
                        .any(|it| it.starts_with(&line.to_le_bytes()))
                );
            }
        },
    );
}
