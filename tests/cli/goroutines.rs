//! The goroutines in a dump, against Go's own list.

use std::collections::BTreeMap;

use nix::sys::signal::Signal;

use crate::lab::{Lab, versions_of, wait_until, workload};

/// How many have each state and each list of places, which ends with the creator's.
type Census = BTreeMap<(String, Vec<String>), u64>;

fn is_own(key: &(String, Vec<String>)) -> bool {
    key.1.iter().any(|it| it.contains("parked.go"))
}

/// Go leaves out the wrappers that it generates, and `goexit`'s line is not that of a call.
fn places(all: impl Iterator<Item = String>) -> Vec<String> {
    let mut all = Vec::from_iter(all.filter(|it| !it.contains("asm_")));
    all.dedup();
    all
}

fn census_of_go(text: &str) -> Census {
    let mut census = Census::new();
    for block in text.split("\n\n").filter(|it| it.starts_with("goroutine ")) {
        let state = block.split(['[', ']', ',']).nth(1).unwrap().to_owned();
        let lines = block.lines().filter_map(|it| it.strip_prefix('\t'));
        *census
            .entry((
                state,
                places(lines.map(|it| it.split(' ').next().unwrap().to_owned())),
            ))
            .or_default() += 1;
    }
    census.into_iter().filter(|it| is_own(&it.0)).collect()
}

fn census_of_dump(process: &serde_json::Value) -> Census {
    let group = |it: &serde_json::Value| {
        assert_eq!(it["end"], "root", "{it}");
        let frames = it["frames"]
            .as_array()
            .unwrap()
            .iter()
            .chain([&it["created_by"]]);
        let lines =
            frames.filter_map(|it| Some(format!("{}:{}", it["file"].as_str()?, it["line"])));
        (
            (it["awaits"].as_str().unwrap().to_owned(), places(lines)),
            it["count"].as_u64().unwrap(),
        )
    };
    process["tasks"]
        .as_array()
        .unwrap()
        .iter()
        .map(group)
        .filter(|it| is_own(&it.0))
        .collect()
}

#[test]
#[ignore = "needs each version of Go"]
fn a_stripped_program_has_the_goroutines_that_go_lists_itself() {
    for go in versions_of("go")
        .into_iter()
        .chain(["/usr/bin/go".to_owned()])
    {
        for mode in ["-buildmode=exe", "-buildmode=pie"] {
            let lab = Lab::new();
            lab.run(&[
                "env",
                "-u",
                "GOROOT",
                &go,
                "build",
                mode,
                "-ldflags=-s -w",
                &workload("go/parked.go"),
            ])
            .ok();
            let mut target = lab.start_ready(&["./parked", "1000"]);
            wait_until("all are parked", || {
                let text = lab.dump(&target, "");
                text.contains("1000 goroutines: chan receive") && !text.contains(": runn")
            });
            let ours = census_of_dump(&lab.dumped(&target));
            target.assert_untouched();
            target.signal(Signal::SIGQUIT);
            target.wait();
            assert_eq!(ours.len(), 4, "{go} {mode}: {ours:?}");
            assert_eq!(ours, census_of_go(&lab.read("stderr")), "{go} {mode}");
        }
    }
}
