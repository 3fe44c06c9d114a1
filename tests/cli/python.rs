//! Python's own functions, on real interpreters. scripts/test-with-tools installs them.

use std::fs;

use crate::folded::Stacks;
use crate::lab::{Lab, Running, fixture, status_field, wait_until, workload};

/// Stripped, and linked at a fixed address.
const DEBIAN: &str = "/usr/bin/python3";
const OLDEST_AND_NEWEST: [&str; 3] = ["3.9", "3.14", "3.14t"];
const BETWEEN: [&str; 4] = ["3.10", "3.11", "3.12", "3.13"];

fn runtimes() -> String {
    std::env::var("RUNTIMES").expect("RUNTIMES")
}

fn python(version: &str) -> String {
    format!("{}/python{version}/bin/python", runtimes())
}

/// The first versions, and with `ALL_RUNTIMES` the second too.
fn pythons(always: &[&str], others: &[&str]) -> Vec<String> {
    let others = if std::env::var_os("ALL_RUNTIMES").is_some() {
        others
    } else {
        &[]
    };
    always.iter().chain(others).map(|it| python(it)).collect()
}

fn all_pythons() -> impl Iterator<Item = String> {
    pythons(&OLDEST_AND_NEWEST, &BETWEEN)
        .into_iter()
        .chain([DEBIAN.to_owned()])
}

fn script(name: &str) -> String {
    workload(&format!("python/{name}"))
}

/// Returns the dump.
fn assert_dump_agrees(lab: &Lab, mut target: Running) -> serde_json::Value {
    let truth: serde_json::Value = serde_json::from_str(&target.line()).unwrap();
    let dump = lab
        .sampler(&format!("dump -p {} --json", target.pid()))
        .ok();
    let dump: serde_json::Value = serde_json::from_str(&dump.stdout).unwrap();
    let process = dump["processes"].as_array().unwrap().last().unwrap();
    for kind in ["threads", "tasks"] {
        for expected in truth[kind].as_array().unwrap() {
            let mut all = process[kind].as_array().unwrap().iter();
            let found = all.find(|it| it["name"] == expected["name"]).expect(kind);
            let frames = found["frames"].as_array().unwrap().iter();
            let places = frames
                .filter(|it| it["module"] == "[Python]")
                .map(|it| (&it["file"], &it["line"]));
            let expected = expected["frames"].as_array().unwrap().iter();
            assert_eq!(
                Vec::from_iter(places),
                Vec::from_iter(expected.map(|it| (&it[1], &it[2])))
            );
            assert!(kind == "tasks" || found["end"] == "root", "{found}");
        }
    }
    target.assert_untouched();
    dump
}

#[test]
#[ignore = "needs each version of Python"]
fn a_dump_shows_threads_and_tasks_as_python_does() {
    let lab = Lab::new();
    for python in all_pythons() {
        assert_dump_agrees(&lab, lab.start(&[&python, &script("parked.py")]));
    }
    let target = lab.start_ready(&[DEBIAN, &script("parked.py")]);
    let text = lab
        .sampler(&format!("dump -p {}", target.pid()))
        .ok()
        .stdout;
    assert!(
        text.contains("1 task (supervisor): awaiting first client"),
        "{text}"
    );
    assert_eq!(text.matches("fetch_reply").count(), 1, "{text}");
    assert!(
        text.contains("3 tasks (") && !text.contains("_PyEval"),
        "{text}"
    );
}

#[test]
#[ignore = "needs Python and namespaces"]
fn python_in_a_container_is_read() {
    let lab = Lab::new();
    let unshare = ["unshare", "--mount", "--pid", "--fork", "--mount-proc"];
    let target = lab.start(&[&unshare[..], &[DEBIAN, &script("parked.py")]].concat());
    let dump = assert_dump_agrees(&lab, target);
    assert_eq!(dump["processes"].as_array().unwrap().len(), 2);
}

#[test]
#[ignore = "needs each version of Python"]
fn calls_and_returns_never_tear_a_stack_or_misplace_a_frame() {
    let chain = ["<module>", "a", "b", "c", "d", "e"].map(|it| format!("{it} (calls.py)"));
    for python in all_pythons() {
        let lab = Lab::new();
        let (stacks, _) = lab.record("-r 1000", &format!("{python} {}", script("calls.py")));
        let is_wrong = |frames: &[String]| {
            let own = Vec::from_iter(
                frames
                    .iter()
                    .filter(|it| it.ends_with("(calls.py)"))
                    .cloned(),
            );
            let place = |name: &str| frames.iter().position(|it| it == name);
            let builtin = place("builtin_min").or(place("min_max"));
            let is_between = |at| {
                place(&chain[3]).is_some_and(|c| c < at) && place(&chain[4]).is_none_or(|d| at < d)
            };
            !chain.starts_with(&own) || builtin.is_some_and(|at| !own.is_empty() && !is_between(at))
        };
        let unread = stacks.weight(|frames| frames.iter().any(|it| it.contains("runtime frames")));
        let own = stacks.count(&[&chain[1]]);
        assert!(
            own > 100 && unread * 50 < own,
            "{python}: {unread} of {own}"
        );
        let is_marked = |frames: &[String]| frames[1].starts_with("[unwind error");
        let wrong = Vec::from_iter(
            stacks
                .0
                .iter()
                .filter(|it| is_wrong(&it.0) && !is_marked(&it.0)),
        );
        assert!(wrong.is_empty(), "{python}: {wrong:?}");
    }
}

#[test]
#[ignore = "needs each version of Python"]
fn freed_code_lends_its_name_to_no_other() {
    for python in pythons(&["3.9", "3.14t"], &["3.11"]) {
        let lab = Lab::new();
        let (stacks, _) = lab.record("-r 500", &format!("{python} {}", script("reborn.py")));
        assert!(stacks.generations() > 50, "{python}");
    }
}

#[test]
#[ignore = "needs each version of Python"]
fn forks_and_execs_are_followed() {
    for python in pythons(&["3.9", "3.14"], &["3.13"]) {
        let (stacks, _) = Lab::new().record("", &format!("{python} {}", script("family.py")));
        for caller in ["in_forked", "in_spawned", "after_exec"] {
            let names = [&format!("{caller} (family.py)"), "spin (family.py)"];
            assert!(stacks.count(&names) >= 15, "{python} {caller}: {stacks:?}");
        }
    }
}

#[test]
#[ignore = "needs each version of Python"]
fn a_deep_stack_reaches_its_outermost_function() {
    let lab = Lab::new();
    let sleeping = |stacks: Stacks| stacks.0.into_iter().max_by_key(|it| it.1).unwrap().0;
    let layers = |frames: &[String]| {
        frames
            .iter()
            .filter(|it| it.starts_with("Layer.__call__"))
            .count()
    };
    for python in [pythons(&["3.9"], &["3.10"]), vec![DEBIAN.to_owned()]].concat() {
        lab.record("", &format!("{python} {} 300", script("deep.py")));
        let mixed = sleeping(lab.view("--frames mixed"));
        assert_eq!((&*mixed[1], layers(&mixed)), ("<module> (deep.py)", 301));
        let all = sleeping(lab.view("--no-inline"));
        assert_eq!(all[1..3], ["[truncated]", "<module> (deep.py)"]);
        // With the process, two markers and the module.
        assert_eq!(all.len(), 301 + 50 + 4);
        assert_eq!(
            sleeping(lab.view("--no-inline --frames native")).len(),
            50 + 3
        );
    }
    let (_, done) = lab.record(
        "--frames mixed",
        &format!("{DEBIAN} {} 1100", script("deep.py")),
    );
    done.says("cut at 1024 runtime frames");
    let mixed = sleeping(lab.stacks("out.folded"));
    assert_eq!((&*mixed[1], layers(&mixed)), ("[truncated]", 1024));
}

#[test]
#[ignore = "needs each version of Python"]
fn a_wait_for_the_gil_leads_to_its_holder() {
    for python in pythons(&["3.9", "3.14"], &["3.12"]) {
        let lab = Lab::new();
        let (stacks, _) = lab.record("", &format!("{python} {}", script("gil.py")));
        assert!(
            stacks.count(&["respond (gil.py)", "[blocked: GIL]"]) > 30,
            "{stacks:?}"
        );
        let link = [
            "respond (gil.py)",
            "[lock GIL held by report-builder]",
            "crunch (gil.py)",
        ];
        assert!(lab.view("--blame").count(&link) > 30, "{python}");
        let findings = lab.json("stats.json")["findings"].clone();
        let mut findings = findings.as_array().unwrap().iter();
        assert!(findings.any(|it| it["kind"] == "gil" && it["function"] == "crunch (gil.py)"));
    }
}

#[test]
#[ignore = "needs Python"]
fn the_gil_can_be_part_of_a_deadlock() {
    let lab = Lab::new();
    let target = lab.start_ready(&[DEBIAN, &script("gil_deadlock.py")]);
    wait_until("the deadlock is seen", || {
        let text = lab
            .sampler(&format!("dump -p {}", target.pid()))
            .ok()
            .stdout;
        text.contains("\nDeadlock\n") && text.contains("waits for GIL, held by python3")
    });
}

#[test]
#[ignore = "needs Python"]
fn idle_threads_are_read_without_a_stop_and_drawn_together() {
    let lab = Lab::new();
    let target = lab.start_ready(&[DEBIAN, &script("crowd.py"), "200"]);
    wait_until("all wait", || {
        let stack = lab
            .sampler(&format!("dump -p {} --json", target.pid()))
            .ok()
            .stdout;
        !stack.contains("\"running\"") && !stack.contains("GIL")
    });
    let switches = || {
        Vec::from_iter(
            target
                .threads()
                .iter()
                .map(|&it| status_field(it, "voluntary_ctxt_switches")),
        )
    };
    let (before, stacks) = (switches(), lab.attach(&target, "-d 2"));
    assert_eq!(before, switches());
    let named = stacks.count(&["Thread-* (await_job)", "await_job (crowd.py)"]);
    assert_eq!(
        (named / 200, stacks.broken()),
        (stacks.total() / 201, 0),
        "{stacks:?}"
    );
}

#[test]
#[ignore = "needs each version of Python"]
fn an_embedded_python_is_read_once_it_is_loaded() {
    let lab = Lab::new();
    let (embedder, home) = (
        lab.build("python/embedder", &[]),
        format!("{}/python3.14", runtimes()),
    );
    lab.write(
        "plugin.py",
        "import time\ndef nap(): time.sleep(0.5)\nnap()",
    );
    let environment = format!("env PYTHONHOME={home} PYTHONPATH=.");
    let command =
        format!("{environment} {embedder} {home}/lib/libpython3.14.so __import__('plugin')");
    let (stacks, _) = lab.record("--frames mixed", &command);
    assert!(
        stacks.count(&["run_plugin", "<module> (<string>)", "nap (plugin.py)"]) > 30,
        "{stacks:?}"
    );
}

#[test]
#[ignore = "needs each version of Python"]
fn a_call_into_another_interpreter_has_the_frames_of_both() {
    let lab = Lab::new();
    lab.write(
        "outer.py",
        "from concurrent import interpreters\n\
        interpreters.create().exec('import time\\ndef nap(): time.sleep(0.5)\\nnap()')",
    );
    let (stacks, _) = lab.record("", &format!("{} outer.py", python("3.14")));
    let names = [
        "<module> (outer.py)",
        "Interpreter.exec (__init__.py)",
        "nap (<script>)",
    ];
    assert!(stacks.count(&names) > 30, "{stacks:?}");
}

#[test]
#[ignore = "needs Python 3.8"]
fn an_unknown_version_keeps_its_native_frames_and_says_why() {
    let (stacks, done) =
        Lab::new().record("", &format!("{} {} 0.5", python("3.8"), script("shop.py")));
    assert_eq!(
        done.stderr.matches("only native frames are shown").count(),
        1,
        "{}",
        done.stderr
    );
    assert!(
        stacks.count(&["_PyEval_EvalFrameDefault"]) > 20,
        "{stacks:?}"
    );
}

#[test]
#[ignore = "needs Python and perf_event"]
fn under_perf_engine_only_a_waiting_thread_has_its_frames() {
    let (stacks, done) = Lab::new().record(
        "--engine perf",
        &format!("{DEBIAN} {} 2", script("shop.py")),
    );
    assert!(
        stacks.count(&["handle_request (shop.py)", "query_stock (shop.py)"]) > 30,
        "{stacks:?}"
    );
    assert!(
        stacks.count(&["[unwind error: runtime frames not read]"]) > 30,
        "{stacks:?}"
    );
    done.says("the ptrace engine gets them all");
}

#[test]
fn each_view_and_export_of_a_capture_has_its_runtime_frames() {
    let lab = Lab::new();
    fs::copy(
        fixture("captures/v1-python.sampler"),
        lab.path("out.sampler"),
    )
    .unwrap();
    let [caller, callback] = ["handle_request (shop.py)", "parse_order (shop.py)"];
    let evaluator = "_PyEval_EvalFrameDefault";
    let [all, mixed, native] =
        ["all", "mixed", "native"].map(|it| lab.view(&format!("--frames {it}")));
    assert_eq!(
        (all.total(), mixed.total()),
        (native.total(), native.total())
    );
    assert_eq!(lab.view(""), all);
    let inside = all.count(&[evaluator, caller, "builtin_sorted", evaluator, callback]);
    assert!(inside > 10 && inside == all.count(&[callback]), "{all:?}");
    let direct = [caller, "builtin_sorted", callback];
    assert_eq!(
        mixed.weight(|frames| frames.windows(3).any(|it| it == direct)),
        inside
    );
    assert_eq!(native.count(&[caller]), 0);
    assert!(lab.view("--lines").count(&["query_stock (shop.py:15)"]) > 10);
    for (format, is_mixed) in [
        ("svg", true),
        ("text", true),
        ("speedscope", false),
        ("firefox", false),
        ("chrome", false),
        ("perfetto", false),
        ("sysprof", false),
        ("markup", false),
    ] {
        lab.sampler(&format!("report out.sampler -f {format} -o export"))
            .ok();
        let text = lab.read("export");
        assert!(text.contains(callback), "{format}");
        assert!(!is_mixed || !text.contains(evaluator), "{format}");
    }
    let diff = lab
        .sampler("diff out.sampler out.sampler -f svg -o -")
        .ok()
        .stdout;
    assert!(diff.contains(callback) && !diff.contains(evaluator));
}
