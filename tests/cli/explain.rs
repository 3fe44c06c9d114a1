//! What a waiting or hung process is doing, and the controls of a recording.

use std::fs;

use nix::sys::signal::Signal::{SIGINT, SIGUSR1, SIGUSR2};
use serde_json::Value;

use crate::folded::Stacks;
use crate::lab::{Lab, Running, status_field, wait_until};

/// Dumps once every thread sleeps.
fn dump(lab: &Lab, target: &Running, threads: usize, options: &str) -> String {
    wait_until("all threads wait", || {
        target
            .threads()
            .into_iter()
            .filter(|&tid| status_field(tid, "State") == "S")
            .count()
            >= threads
    });
    lab.sampler(&format!("dump -p {} {options}", target.pid()))
        .ok()
        .stdout
}

#[test]
fn a_deadlock_is_reported_with_its_threads_and_locks() {
    let lab = Lab::new();
    let mut target = lab.start(&[&lab.build("stacks/deadlock", &[])]);
    wait_until("it deadlocks", || {
        dump(&lab, &target, 3, "").contains("\nDeadlock\n")
    });
    let text = dump(&lab, &target, 3, "");
    for words in [
        "waits for ledger, held by audit (",
        "waits for accounts, held by transfer (",
        "read pipe:[",
        "deadlock.c:",
    ] {
        assert!(text.contains(words), "{words}: {text}");
    }
    let json: Value = serde_json::from_str(&dump(&lab, &target, 3, "--json")).unwrap();
    assert_eq!(
        json["deadlocks"][0][0]["owner_tid"],
        json["deadlocks"][0][1]["tid"]
    );
    assert_eq!(json["processes"][0]["threads"][2]["end"], "root");
    target.assert_untouched();
}

#[test]
#[ignore = "needs root"]
fn owners_are_translated_from_a_pid_namespace() {
    let lab = Lab::new();
    let target = lab.start(&[
        "unshare",
        "--pid",
        "--fork",
        &lab.build("stacks/deadlock", &[]),
    ]);
    wait_until("it deadlocks", || {
        dump(&lab, &target, 1, "").contains("waits for ledger, held by audit")
    });
}

#[test]
fn a_dump_says_what_each_thread_waits_on_and_prints_no_escape() {
    let lab = Lab::new();
    let mut target = lab.start(&[&lab.build("stacks/waits", &[])]);
    let port = target.line();
    let text = dump(&lab, &target, 3, "");
    for words in [
        &format!("127.0.0.1:{}", port.trim()),
        "child ",
        "futex has_work",
        "[2Jevil",
    ] {
        assert!(text.contains(words), "{words}: {text}");
    }
    assert!(
        !text.contains('\x1b') && !text.contains("held by") && !text.contains("Deadlock"),
        "{text}"
    );
    assert_eq!(text.matches("Process waits").count(), 2);
}

#[test]
fn threads_with_one_stack_are_grouped() {
    let lab = Lab::new();
    let target = lab.start_ready(&[&lab.build("cost/crowd", &[]), "200", "0", "600"]);
    let text = dump(&lab, &target, 200, "");
    assert!(
        text.contains("and 194 more: blocked in ") && text.contains(": running\n"),
        "{text}"
    );
    assert!(
        text.lines().count() < 40 && !text.contains("unwind error"),
        "{text}"
    );
}

#[test]
fn blame_charges_a_wait_to_the_holder_also_from_a_capture() {
    let lab = Lab::new();
    // Between two rounds the lock has no holder, for as long as a woken worker waits for a CPU.
    let (stacks, _) = lab.record("--blame", &lab.build("stacks/convoy", &["-DROUNDS=3"]));
    // To wait for a CPU on the way to the lock is not the holder's doing.
    let blocked = lab.view("--blame --mode blocked");
    let charged = blocked.count(&[
        "append_entry",
        "[lock journal_lock held by convoy]",
        "main",
        "flush_journal",
    ]);
    assert!(
        charged * 10 > blocked.count(&["append_entry"]) * 8,
        "{blocked:?}"
    );
    assert_eq!(
        Stacks::parse(&lab.sampler("report out.sampler --blame -o -").ok().stdout),
        stacks
    );
}

#[test]
fn a_name_picks_every_process_that_has_it() {
    let lab = Lab::new();
    let name = format!("nap{}", std::process::id());
    lab.run(&["cp", &lab.build("cost/crowd", &[]), &name]).ok();
    let targets = [(); 2].map(|()| lab.start_ready(&[&format!("./{name}"), "0", "0", "600"]));
    let done = lab
        .sampler(&format!("attach --name {name} -d 0.2 -o - --group-by pid"))
        .ok()
        .says("Matched ");
    for label in targets
        .each_ref()
        .map(|target| format!("{name} ({})", target.pid()))
    {
        assert!(done.stderr.contains(&label));
        assert_eq!(Stacks::parse(&done.stdout).count(&[&label]), 20);
    }
}

#[test]
#[ignore = "needs root and a writable cgroup hierarchy"]
fn a_cgroup_takes_what_is_below_it_and_what_joins_later() {
    let lab = Lab::new();
    let hierarchies = ["/sys/fs/cgroup", "/sys/fs/cgroup/pids"];
    let hierarchy = hierarchies
        .iter()
        .find(|it| fs::exists(format!("{it}/cgroup.procs")).unwrap())
        .unwrap();
    let group = format!("{hierarchy}/sampler-test-{}", std::process::id());
    fs::create_dir_all(format!("{group}/inner")).unwrap();
    let join = |command: &str| {
        lab.start_ready(&[
            "sh",
            "-c",
            &format!("echo $$ >{group}/inner/cgroup.procs; echo; exec {command}"),
        ])
    };
    let first = join("sleep 1000");
    let mut sampler = join(&format!("$SAMPLER attach --cgroup {group} -o out.folded"));
    wait_until("it is attached", || first.is_traced());
    let second = join("tail -f /dev/null");
    wait_until("the newcomer is sampled", || {
        lab.sampler("report out.sampler -o -")
            .stdout
            .contains("tail;")
    });
    drop((first, second));
    assert!(sampler.wait().success());
    assert_eq!(lab.stacks("out.folded").count(&["sampler"]), 0);
    [format!("{group}/inner"), group]
        .iter()
        .for_each(|it| fs::remove_dir(it).unwrap());
}

#[test]
fn usr2_switches_sampling_and_usr1_writes_what_there_is() {
    let lab = Lab::new();
    let target = lab.start(&["sleep", "1000"]);
    let pid = target.pid().to_string();
    let mut sampler = lab.start(&[
        "sampler",
        "attach",
        "-p",
        &pid,
        "--paused",
        "-o",
        "out.folded",
    ]);
    wait_until("it is attached", || target.is_traced());
    let so_far = || {
        let _ = fs::remove_file(lab.path("out.folded"));
        sampler.signal(SIGUSR1);
        wait_until("it has written", || lab.path("out.folded").exists());
        lab.stacks("out.folded").total()
    };
    assert_eq!(so_far(), 0);
    sampler.signal(SIGUSR2);
    wait_until("there are samples", || so_far() > 20);
    sampler.signal(SIGUSR2);
    let mut before = 0;
    wait_until("the count stands still", || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        std::mem::replace(&mut before, so_far()) == before
    });
    sampler.signal(SIGINT);
    assert!(sampler.wait().success());
    assert_eq!(lab.stacks("out.folded").total(), before);
}

#[test]
fn marks_and_counters_reach_a_timeline() {
    let lab = Lab::new();
    lab.write("file", "stale\n");
    lab.run(&["mkfifo", "fifo"]).ok();
    for marks in ["file", "fifo", "new"] {
        let script =
            format!("printf 'warm up\\n9 1 backward\\n' >>{marks}; sleep 0.3; echo last >>{marks}");
        let done = lab.run(&[
            "sampler",
            "run",
            "--marks",
            marks,
            "-o",
            "p.trace.json",
            "--",
            "sh",
            "-c",
            &script,
        ]);
        done.ok().says("skipped 1 line of --marks");
        let trace = lab.read("p.trace.json");
        for name in ["\"warm up\"", "\"last\"", "\"exec\"", "\"ph\":\"C\""] {
            assert!(
                trace.contains(name) && !trace.contains("stale"),
                "{marks}: {name}"
            );
        }
    }
}

#[test]
fn excluded_threads_are_never_stopped() {
    let lab = Lab::new();
    let target = lab.start_ready(&[&lab.build("cost/crowd", &[]), "0", "0", "600"]);
    for options in ["--mode blocked", "--thread other"] {
        assert_eq!(lab.attach(&target, &format!("-d 0.3 {options}")).total(), 0);
        assert_eq!(lab.json("stats.json")["stops"], 0);
    }
}
