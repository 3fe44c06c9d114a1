//! The main job: run or attach, true shares, a flame graph.

use std::os::unix::process::ExitStatusExt;

use crate::folded::Stacks;
use crate::lab::{FP, Lab, NO_FP, status_field, wait_until};

#[test]
fn run_draws_a_flame_graph_and_keeps_the_capture() {
    let lab = Lab::new();
    let shares = lab.build("stacks/shares", &[]);
    lab.sampler(&format!("run -- {shares} 1"))
        .ok()
        .says("whole stacks")
        .says("Wrote flamegraph.sampler, flamegraph.svg");
    let picture = lab.read("flamegraph.svg");
    for text in [
        "./shares 1 (",
        "<title>compute ",
        "<title>nap ",
        "<title>[blocked: poll] ",
    ] {
        assert!(picture.contains(text), "{text}");
    }
    lab.sampler("run -q -- true").ok();
    assert_eq!(
        lab.files(),
        [
            "flamegraph.sampler",
            "flamegraph.sampler.old",
            "flamegraph.svg",
            "shares"
        ]
    );
}

#[test]
fn run_exits_as_the_command_did() {
    let lab = Lab::new();
    let script = |text| lab.run(&["sampler", "run", "-q", "--", "sh", "-c", text]);
    let done = script("echo out; exit 7").exits(7);
    assert_eq!((done.stdout.as_str(), done.stderr.as_str()), ("out\n", ""));
    assert_eq!(script("kill -TERM $$").status.signal(), Some(libc::SIGTERM));
    lab.sampler("run -- no-such-command")
        .exits(127)
        .says("no-such-command");
    lab.write("data", "");
    lab.sampler("run -- ./data").exits(126).says("./data");
}

#[test]
fn shares_are_true_however_the_threads_are_sampled() {
    let lab = Lab::new();
    for (flag, options) in [
        (FP, "--unwind fp"),
        (NO_FP, "--unwind cfi"),
        (NO_FP, ""),
        (NO_FP, "--suspend always"),
    ] {
        let (stacks, done) = lab.record(
            &format!("-r 500 {options}"),
            &format!("{} 2", lab.build("stacks/shares", &[flag])),
        );
        // The C library's functions have no frame pointer, so theirs skips their callers.
        let (nap, input) = match options {
            "--unwind fp" => ("clock_nanosleep", "poll"),
            _ => ("nap", "await_input"),
        };
        let shares = done
            .stdout
            .replace("nap", nap)
            .replace("await_input", input);
        let waits = stacks.count(&[input, "[blocked: poll]"]);
        assert!(waits * 2 > stacks.count(&[input]), "{options}: {stacks:?}");
        assert!(
            stacks.share_error(&shares) < 0.08 + lab.missed_share(),
            "{options}: {stacks:?}"
        );
        assert!(stacks.count(&["main"]) > 900, "{options}: {stacks:?}");
    }
}

#[test]
fn shares_are_true_without_schedstat() {
    let lab = Lab::new();
    let shim = lab.build("no_schedstat", &["-shared", "-fPIC"]);
    let sampler = format!("LD_PRELOAD={shim} $SAMPLER");
    assert!(
        lab.shell(&format!("{sampler} doctor"))
            .stdout
            .contains("note  schedstat")
    );
    for workload in ["stacks/shares", "stacks/twins"] {
        let program = lab.build(workload, &[]);
        let done = lab
            .shell(&format!(
                "{sampler} run -r 500 -o out.folded --stats stats.json -- {program} 2"
            ))
            .ok();
        let stacks = lab.stacks("out.folded");
        assert!(
            stacks.share_error(&done.stdout) < 0.08 + lab.missed_share(),
            "{stacks:?}"
        );
    }
}

#[test]
fn stopping_every_thread_gives_the_same_stacks_for_those_that_wait() {
    let lab = Lab::new();
    let target = lab.start(&[&lab.build("stacks/deadlock", &[])]);
    wait_until("it deadlocks", || {
        lab.sampler(&format!("dump -p {}", target.pid()))
            .stdout
            .contains("Deadlock")
    });
    let [needed, always] = ["needed", "always"]
        .map(|how| lab.attach(&target, &format!("-d 1 --lines --suspend {how}")));
    let common =
        |stacks: Stacks| Vec::from_iter(stacks.0.into_iter().filter(|it| it.1 > 50).map(|it| it.0));
    let needed = common(needed);
    assert_eq!(needed.len(), target.threads().len());
    assert_eq!(needed, common(always));
}

#[test]
fn threads_children_and_execs_are_followed() {
    let lab = Lab::new();
    let family = lab.build("stacks/family", &[]);
    let (stacks, _) = lab.record("", &family);
    for frames in [
        &["in_parent"][..],
        &["named-worker", "in_thread"],
        &["in_child"],
        &["main", "after_exec"],
    ] {
        assert!(stacks.count(frames) > 25, "{frames:?}: {stacks:?}");
    }
    let (alone, _) = lab.record("--no-children", &family);
    assert!(
        alone.count(&["in_thread"]) > 25 && alone.count(&["in_child"]) == 0,
        "{alone:?}"
    );
}

#[test]
fn attach_counts_every_period_and_leaves_sleepers_asleep() {
    let lab = Lab::new();
    let mut target = lab.start_ready(&[&lab.build("cost/crowd", &[]), "20"]);
    let parked = target.threads().split_off(1);
    wait_until("all are parked", || {
        parked.iter().all(|&tid| status_field(tid, "State") == "S")
    });
    let wakeups = || -> u64 {
        parked
            .iter()
            .map(|&tid| {
                status_field(tid, "voluntary_ctxt_switches")
                    .parse::<u64>()
                    .unwrap()
            })
            .sum()
    };
    let before = wakeups();
    let stacks = lab.attach(&target, "-d 1");
    target.assert_untouched();
    assert_eq!(stacks.total(), 21 * 100, "{stacks:?}");
    assert!(stacks.count(&["parked"]) > 1900, "{stacks:?}");
    assert!(wakeups() - before <= 4 * 20);
    let stats = lab.json("stats.json");
    assert_eq!(
        (stats["threads"].as_u64(), stats["samples"].as_u64()),
        (Some(21), Some(2100))
    );
    assert!(stats["warnings"].to_string().contains("--hide-idle"));
}

#[test]
fn attach_takes_existing_descendants_and_ends_with_its_target() {
    let lab = Lab::new();
    let target = lab.start_ready(&[
        "sh",
        "-c",
        "sleep 1000 & echo; while [ ! -e end ]; do sleep 0.05; done",
    ]);
    let mut sampler = lab.start(&[
        "sampler",
        "attach",
        "-p",
        &target.pid().to_string(),
        "-o",
        "out.folded",
    ]);
    wait_until("it has samples", || {
        lab.sampler("report out.sampler -o -")
            .stdout
            .contains("sleep;")
    });
    lab.write("end", "");
    assert!(sampler.wait().success());
    assert!(
        lab.stacks("out.folded")
            .count(&["sleep", "[blocked: clock_nanosleep]"])
            > 0
    );
}

#[test]
fn after_the_duration_the_files_are_written_and_the_command_goes_on() {
    let lab = Lab::new();
    let script =
        "while [ ! -e out.folded ]; do sleep 0.05; done; grep TracerPid /proc/$$/status; exit 3";
    let done = lab.run(&[
        "sampler",
        "run",
        "-d",
        "300ms",
        "-o",
        "out.folded",
        "--",
        "sh",
        "-c",
        script,
    ]);
    assert_eq!(done.exits(3).stdout, "TracerPid:\t0\n");
}

#[test]
fn a_cut_stack_is_marked_and_the_remedy_named() {
    let lab = Lab::new();
    let (stacks, done) = lab.record("", &format!("{} 200 64", lab.build("stacks/deep", &[])));
    done.says("were cut at 50 frames; the deepest seen had 20");
    let depths = stacks
        .0
        .iter()
        .map(|(frames, _)| frames.iter().filter(|it| it.contains("descend")).count());
    assert!(
        depths.max() >= Some(49) && stacks.count(&["[truncated]", "bottom"]) > 50,
        "{stacks:?}"
    );
}

#[test]
fn bad_input_gets_one_clear_message_before_anything_runs() {
    let lab = Lab::new();
    let cases = [
        ("-r 0", 2, "--rate"),
        ("-r 10001", 2, "--rate"),
        ("-d soon", 2, "500ms"),
        ("--max-depth 0", 2, "--max-depth"),
        ("-o out.png", 2, ".speedscope.json"),
        ("-o missing/out.svg", 1, "no directory missing"),
        ("-o . -f svg", 1, "directory"),
        ("--stats missing/stats.json", 1, "missing/stats.json"),
        ("--thread (", 2, "unclosed"),
        ("--from 2 --to 1", 2, "before"),
        ("--keep 2", 2, "--every"),
        ("--every 1ms", 2, "at least"),
        ("--ring-pages 3 --engine perf", 2, "power of two"),
        ("--no-capture -o a.sampler", 2, "--no-capture"),
        ("--marks missing/marks", 1, "missing/marks"),
        ("--debug-dir missing", 1, "not a directory"),
    ];
    for (options, code, text) in cases {
        lab.sampler(&format!("run {options} -- touch ran"))
            .exits(code)
            .says(text);
        assert_eq!(lab.files(), [""; 0], "{options}");
    }
}

#[test]
fn what_cannot_be_attached_to_is_explained() {
    let lab = Lab::new();
    lab.sampler("attach -p 2147483647")
        .exits(1)
        .says("there is no process");
    lab.sampler("attach --name no-such-name")
        .exits(1)
        .says("no process is named");
    lab.sampler("attach --cgroup /no/such")
        .exits(1)
        .says("is no cgroup");
    lab.shell("exec $SAMPLER attach -p $$")
        .exits(1)
        .says("the sampler itself");
    assert_eq!(lab.files(), [""; 0]);
    let zombie = lab.start(&["true"]);
    wait_until("it is a zombie", || {
        status_field(zombie.pid(), "State") == "Z"
    });
    lab.sampler(&format!("attach -p {}", zombie.pid()))
        .exits(1)
        .says("zombie");
}

#[test]
fn a_long_name_is_told_from_one_that_begins_alike() {
    let lab = Lab::new();
    let (crowd, stem) = (
        lab.build("cost/crowd", &[]),
        format!("./billing-{:07}", std::process::id()),
    );
    lab.write("script", "#!/bin/sh\necho; read -r _ <fifo");
    let copies = format!(
        "for end in reader writer; do cp {crowd} {stem}-$end; cp script {stem}-$end.sh; done"
    );
    lab.shell(&format!("mkfifo fifo; chmod +x script; {copies}"))
        .ok();
    let names = ["reader", "writer", "reader.sh", "writer.sh"].map(|end| format!("{stem}-{end}"));
    let targets = names
        .each_ref()
        .map(|name| lab.start_ready(&[name, "0", "0", "600"]));
    let found = |name: &str| {
        let dump = lab
            .sampler(&format!("dump --json --name {}", &name[2..]))
            .ok();
        let dump: serde_json::Value = serde_json::from_str(&dump.stdout).unwrap();
        Vec::from_iter(
            dump["processes"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["pid"].clone()),
        )
    };
    for (name, target) in names.iter().zip(&targets) {
        assert_eq!(found(name), [target.pid()], "{name}");
    }
    assert_eq!(found(&stem).len(), 4);
}
