//! What is read of `parked.php`, against its own backtrace: alive, from images, and damaged.

use super::frames::Php;
use super::{Offsets, layout, version};
use crate::model::record::StackEnd;
use crate::runtime::ProcessMemory;
use crate::runtime::image::{Image, Live, stack_of};
use crate::runtime::memory::Reader;

/// Each with its folder.
const VERSIONS: [(&str, &str); 2] = [("8.2", "/usr"), ("8.5", "php8.5")];

/// An image's one fact is the address of `executor_globals`.
fn images() -> [(Image, Offsets); 2] {
    VERSIONS.map(|(it, _)| (Image::load(&format!("php{it}")), Offsets::of(it).unwrap()))
}

fn assert_is_read_right(mut php: Php, truth: &str, memory: &dyn ProcessMemory) {
    // A backtrace has each function with the line that called it.
    let truth: Vec<(String, u32)> = serde_json::from_str(truth).unwrap();
    for _ in 0..2 {
        let (symbols, end) = stack_of(&mut php, 1, memory);
        assert_eq!(
            (end, symbols.len()),
            (StackEnd::Root, truth.len() + 2),
            "{symbols:?}"
        );
        for (pair, (function, line)) in symbols[1..].windows(2).zip(&truth) {
            let expected = match function.as_str() {
                "eval" => "{main}",
                _ if function.contains("{closure") => "Shop\\Cart.{closure}",
                function => function,
            };
            let name = pair[0].name.split(" (").next().unwrap();
            assert!(
                name.ends_with(expected) && pair[1].line == *line,
                "{pair:?} {function} {line}"
            );
        }
        assert_eq!(symbols[0].name, "sleep");
    }
}

#[test]
#[ignore = "needs each version of PHP"]
fn each_live_php_agrees_with_its_own_backtrace() {
    for (name, folder) in VERSIONS {
        let live = Live::start(folder, "php", "php/parked.php");
        live.wait_until_in_call(libc::SYS_clock_nanosleep);
        let found = live.binaries().find_map(|(binary, bias)| {
            let found = layout(&binary)?.unwrap();
            assert_eq!(version(&binary).unwrap(), name);
            Some((found.offsets, found.globals + bias))
        });
        let ((offsets, globals), truth) = (found.unwrap(), live.image.borrow().truth.clone());
        assert_is_read_right(Php::new(offsets, globals), &truth, &live);
        live.image.borrow_mut().facts = vec![globals];
        live.save_if_asked(&format!("php{name}"));
    }
}

#[test]
fn each_saved_image_agrees_with_its_backtrace() {
    for (image, offsets) in images() {
        assert_is_read_right(Php::new(offsets, image.facts[0]), &image.truth, &image);
    }
}

#[test]
fn a_damaged_image_gives_bounded_answers() {
    for (image, offsets) in images() {
        image.for_all_damage(|damaged| {
            stack_of(&mut Php::new(offsets, image.facts[0]), 1, damaged);
        });
    }
}

#[test]
fn an_impossible_chain_is_marked() {
    for (image, at) in images() {
        let memory = &mut Reader::new(&image, &[]);
        let innermost = memory
            .word(image.facts[0], at.current_execute_data)
            .unwrap();
        let caller = memory.word(innermost, 48).unwrap();
        for (what, field, value) in [
            ("a loop", 48, innermost),
            ("a wild caller", 48, 1 << 50),
            ("no function", 24, 1 << 50),
        ] {
            let mut damaged = image.clone();
            damaged.set_word(caller + field, value);
            let (symbols, end) = stack_of(&mut Php::new(at, image.facts[0]), 1, &damaged);
            assert!(
                end == StackEnd::RuntimeTorn && symbols.len() <= 2,
                "{what}: {symbols:?}"
            );
        }
    }
}
