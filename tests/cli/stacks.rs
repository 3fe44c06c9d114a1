//! Whole stacks with the right names, and marks on those that aren't whole.

use std::fs;

use crate::folded::Stacks;
use crate::lab::{FP, Lab, NO_FP, fixture, status_field, wait_until};

/// Nearly every stack that holds the last frame holds them all, and is whole.
#[track_caller]
pub fn assert_reached_by(stacks: &Stacks, frames: &[&str]) {
    let seen = stacks.count(&frames[frames.len() - 1..]);
    assert!(
        seen > 10 && stacks.count(frames) * 10 >= seen * 9,
        "{frames:?}: {stacks:?}"
    );
    assert!(stacks.broken() * 10 <= stacks.total(), "{stacks:?}");
}

fn assert_no_frame_is_skipped(lab: &Lab, program: &str) {
    let chain = ["main", "drive", "outer", "middle", "inner"];
    let (stacks, _) = lab.record("-r 2000 -d 0.7", program);
    let wrong = stacks.weight(|frames| {
        let seen: Vec<&str> = frames
            .iter()
            .map(String::as_str)
            .filter(|it| chain.contains(it))
            .collect();
        !chain.starts_with(&seen) && !frames.iter().any(|it| it.starts_with("[unwind error"))
    });
    assert_eq!(wrong, 0, "{stacks:?}");
    assert_reached_by(&stacks, &chain[..4]);
}

#[test]
fn no_frame_is_skipped_in_prologues_leaves_and_stubs() {
    let lab = Lab::new();
    for flags in [[FP, "-no-pie"], [NO_FP, "-static"]] {
        assert_no_frame_is_skipped(&lab, &lab.build("stacks/tiny_calls", &flags));
    }
}

#[test]
#[ignore = "needs lld and mold"]
fn every_linkers_layout_and_stubs_are_understood() {
    let lab = Lab::new();
    for linker in [
        "-fuse-ld=lld",
        "-fuse-ld=mold",
        "-fuse-ld=gold",
        "-Wl,-z,ibtplt,-z,noseparate-code",
    ] {
        assert_no_frame_is_skipped(&lab, &lab.build("stacks/tiny_calls", &[NO_FP, linker]));
    }
}

#[test]
fn signal_frames_are_crossed() {
    let lab = Lab::new();
    let (stacks, _) = lab.record("", &lab.build("stacks/handler", &[NO_FP]));
    assert_reached_by(&stacks, &["main", "interrupted", "on_signal", "in_handler"]);
}

#[test]
fn a_stack_has_no_limit_in_bytes() {
    let lab = Lab::new();
    let deep = lab.build("stacks/deep", &[]);
    for (depth, size) in [(2000, 64), (8, 256 << 10)] {
        let (stacks, _) = lab.record("--max-depth 4096", &format!("{deep} {depth} {size} 0.6"));
        assert_reached_by(
            &stacks,
            &[vec!["main"], vec!["descend"; depth], vec!["bottom"]].concat(),
        );
    }
}

#[test]
fn awkward_stacks_are_whole() {
    let lab = Lab::new();
    let awkward = lab.build("stacks/awkward", &[NO_FP]);
    let cases: [(&str, &[&str]); 5] = [
        ("realigned", &["main", "realigned", "inside"]),
        ("own_stack", &["on_own_stack", "inside"]),
        ("coroutine", &["in_coroutine", "inside"]),
        ("no_table", &["main", "no_table", "inside"]),
        ("jit", &["main", "jit", "compiled", "inside"]),
    ];
    for (kind, frames) in cases {
        let (stacks, done) = lab.record("", &format!("{awkward} {kind}"));
        done.stdout
            .lines()
            .for_each(|map| fs::remove_file(map).unwrap());
        assert_reached_by(&stacks, frames);
    }
}

#[test]
fn a_smashed_or_looping_stack_is_marked() {
    let lab = Lab::new();
    let awkward = lab.build("stacks/awkward", &[FP]);
    for kind in ["smashed", "looping"] {
        let (stacks, done) = lab.record("", &format!("{awkward} {kind}"));
        done.says("stacks are partial");
        let seen = stacks.count(&["smashed", "inside"]);
        assert!(seen > 10 && stacks.broken() >= seen, "{stacks:?}");
    }
}

#[test]
fn a_library_in_anothers_place_gets_its_own_names() {
    let lab = Lab::new();
    for (seconds, turns) in [("-DSECONDS=0.5", 1), ("-DSECONDS=0.001", 400)] {
        for name in ["first", "second"] {
            let flags = ["-shared", "-fPIC", seconds, &format!("-DPLUGIN={name}")];
            fs::rename(
                lab.path(&lab.build("stacks/plugins", &flags)),
                lab.path(name),
            )
            .unwrap();
        }
        let command = lab.build("stacks/plugins", &[]) + &" ./first ./second".repeat(turns);
        let (stacks, _) = lab.record("-r 1000", &command);
        assert_reached_by(&stacks, &["main", "odd_turn", "entry", "first"]);
        assert_reached_by(&stacks, &["main", "even_turn", "entry", "second"]);
    }
}

#[test]
#[ignore = "needs musl-gcc"]
fn stacks_reach_their_roots_through_musl_which_has_no_tables() {
    let lab = Lab::new();
    let source = fixture("workloads/stacks/convoy.c");
    for linking in ["-static", "-pie"] {
        lab.run(&[
            "musl-gcc",
            "-O2",
            linking,
            source.to_str().unwrap(),
            "-o",
            "convoy",
        ])
        .ok();
        let (stacks, _) = lab.record("", "./convoy");
        assert_reached_by(&stacks, &["_start", "main", "flush_journal"]);
        assert_reached_by(&stacks, &["worker", "append_entry"]);
    }
}

#[test]
fn a_program_that_is_deleted_or_oddly_named_keeps_its_names() {
    let lab = Lab::new();
    lab.build("cost/crowd", &[]);
    let target = lab.start_ready(&[
        "sh",
        "-c",
        r#"n=$(printf 'a b\n\377 (deleted)'); mv crowd "$n"; exec "./$n" 1 0 600"#,
    ]);
    assert_reached_by(&lab.attach(&target, "-d 0.3"), &["main", "busy"]);
    lab.shell("for n in a*; do rm \"$n\"; cp /bin/true \"$n\"; done")
        .ok();
    assert_reached_by(&lab.attach(&target, "-d 0.3"), &["main", "busy"]);
}

#[test]
#[ignore = "needs root"]
fn a_container_that_is_gone_by_the_end_keeps_its_names() {
    let lab = Lab::new();
    lab.build("stacks/deep", &["-static"]);
    lab.write(
        "enter",
        "mkdir root; mount -t tmpfs none root; mv deep root; exec chroot root /deep 3 64 0.5",
    );
    assert_reached_by(
        &lab.record("", "unshare --mount --pid --fork sh enter").0,
        &["main", "descend", "bottom"],
    );
}

#[test]
fn a_stripped_program_gets_one_box_per_function_and_advice() {
    let lab = Lab::new();
    let (stacks, done) = lab.record(
        "",
        &format!("{} 3 64 0.4", lab.build("stacks/deep", &["-s"])),
    );
    done.says("no name in deep").says("--debug-dir");
    let frames = stacks
        .0
        .iter()
        .filter(|stack| stack.1 > 2)
        .flat_map(|stack| &stack.0);
    let boxes: std::collections::BTreeSet<_> =
        frames.filter(|it| it.starts_with("deep+0x")).collect();
    assert!((4..=6).contains(&boxes.len()), "{boxes:?}");
}

#[test]
#[ignore = "needs clang and eu-stack"]
fn eu_stack_finds_the_same_frames() {
    let lab = Lab::new();
    let compilers = [
        ("gcc", "c", ["-O0", "-O2"], [FP, NO_FP]),
        ("clang", "c", ["-O0", "-O2"], [FP, NO_FP]),
        (
            "rustc",
            "rs",
            ["-Copt-level=0", "-O"],
            ["-Cforce-frame-pointers=yes", "-Cforce-frame-pointers=no"],
        ),
    ];
    for (compiler, ending, levels, frames) in compilers {
        for (level, frame) in levels
            .into_iter()
            .flat_map(|level| frames.map(|frame| (level, frame)))
        {
            let source = fixture(&format!("workloads/stacks/stepped.{ending}"));
            lab.run(&[
                compiler,
                level,
                frame,
                source.to_str().unwrap(),
                "-o",
                "program",
            ])
            .ok();
            let target = lab.start(&["./program", "wait"]);
            wait_until("it waits", || status_field(target.pid(), "State") == "S");
            let ours = lab
                .sampler(&format!("dump --json -p {}", target.pid()))
                .ok()
                .stdout;
            let thread = &serde_json::from_str::<serde_json::Value>(&ours).unwrap()["processes"][0]
                ["threads"][0];
            let ours = thread["frames"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|frame| frame["inlined"] == false);
            let theirs = lab
                .run(&["eu-stack", "-p", &target.pid().to_string()])
                .ok()
                .stdout;
            let theirs = theirs
                .lines()
                .filter_map(|line| line.strip_prefix('#')?.split_whitespace().nth(1));
            // Modules are loaded at page boundaries, and our callers are one byte into their calls.
            let in_page = |text: &str| u64::from_str_radix(&text[2..], 16).unwrap() % 4096;
            let ours = ours.enumerate().map(|(depth, it)| {
                (in_page(it["address"].as_str().unwrap()) + depth.min(1) as u64) % 4096
            });
            let (ours, theirs): (Vec<_>, Vec<_>) = (ours.collect(), theirs.map(in_page).collect());
            assert_eq!(
                (&ours[1..], thread["end"].as_str()),
                (&theirs[1..], Some("root")),
                "{compiler} {level} {frame}"
            );
        }
    }
}

#[test]
#[ignore = "needs go and node"]
fn stripped_go_and_compiled_javascript_are_named() {
    let lab = Lab::new();
    let [go, js] = ["go", "js"].map(|ending| {
        fixture(&format!("programs/work.{ending}"))
            .display()
            .to_string()
    });
    lab.run(&["go", "build", "-ldflags=-s -w", "-o", "work", &go])
        .ok();
    assert_reached_by(
        &lab.record("", "./work").0,
        &["main.main.func1", "main.encode"],
    );
    let (stacks, _) = lab.record("--max-depth 500", &format!("node --perf-basic-prof {js}"));
    let is_named = |frames: &[String]| {
        frames.iter().any(|it| it.contains("fibonacci"))
            && frames.iter().any(|it| it == "node::Start")
    };
    assert!(stacks.weight(is_named) > 10, "{stacks:?}");
    // The map names what is not read: here, the frames' generated code.
    assert!(lab.view("--frames native").weight(is_named) > 10);
    assert_eq!(
        stacks.weight(|it| it
            .iter()
            .any(|it| it.starts_with("JS:") && it.contains("fibonacci"))
            && it.last().is_some_and(|it| it == "fibonacci (work.js)")),
        0
    );
}
