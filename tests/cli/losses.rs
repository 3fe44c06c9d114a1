//! A recording is kept whatever happens to its place, and an empty one is never a silent success.

use std::fs;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::lab::{Lab, wait_until};

/// Runs a script with a small disk of its own at `disk`.
fn with_small_disk(script: &str) -> String {
    format!("mkdir disk && mount -t tmpfs -o size=512k none disk && export TMPDIR=$PWD && {script}")
}

#[test]
fn a_recording_outlives_the_folder_of_its_output() {
    let lab = Lab::new();
    let done = lab.shell(
        "mkdir out safe; TMPDIR=$PWD/safe $SAMPLER run -o out/a.svg -- sh -c 'sleep 0.3; rm -r out'",
    );
    let rescued = fs::read_dir(lab.path("safe")).unwrap().next().unwrap();
    let rescued = rescued.unwrap().path().display().to_string();
    done.says(&rescued);
    lab.sampler(&format!("report {rescued} -o a.folded")).ok();
    assert!(lab.stacks("a.folded").total() > 10);
}

#[test]
#[ignore = "needs namespaces"]
fn in_a_container_with_a_full_disk_the_last_capture_stays() {
    let lab = Lab::new();
    let script = with_small_disk(
        "$SAMPLER run -o disk/a.folded -- sleep 0.2 && cp disk/a.sampler good; \
        cat /dev/zero > disk/ballast; \
        for try in 1 2; do $SAMPLER run -o disk/a.folded -- touch ran && exit 9; done; \
        cmp good disk/a.sampler",
    );
    let done = lab.run(&["unshare", "--mount", "sh", "-c", &script]);
    done.ok().says("can't write");
    assert!(!lab.path("ran").exists());
}

#[test]
#[ignore = "needs namespaces"]
fn in_a_container_intervals_go_on_after_a_full_disk() {
    let lab = Lab::new();
    lab.write(
        "fill",
        "cat /dev/zero > disk/ballast
        until grep -q 'make room' stderr; do sleep 0.1; done
        rm disk/*
        until [ $(ls disk | grep -c folded) -ge 3 ]; do sleep 0.1; done
        touch recovered",
    );
    let script = with_small_disk("$SAMPLER run --every 200ms -o disk/a.folded -- sh fill");
    let _running = lab.start(&["unshare", "--mount", "sh", "-c", &script]);
    wait_until("intervals are written again", || {
        lab.path("recovered").exists()
    });
}

#[test]
fn too_few_descriptors_are_refused_before_the_command_starts() {
    let lab = Lab::new();
    let done = lab.shell("ulimit -n 20; $SAMPLER run -o a.folded -- touch ran");
    assert!(!done.says("ulimit").status.success());
    assert!(!lab.path("ran").exists());
}

#[test]
fn an_input_with_no_samples_or_two_counts_is_named() {
    let lab = Lab::new();
    lab.write("empty.folded", "");
    lab.sampler("report empty.folded")
        .says("empty.folded holds no samples");
    lab.write("diff.folded", "main;work 3 5\nmain;rest 7 0\n");
    let done = lab.sampler("report diff.folded").says("two counts");
    assert!(!done.status.success());
}

#[test]
fn a_long_recording_with_no_samples_is_named_even_when_quiet() {
    let lab = Lab::new();
    let done = lab.sampler("run -q --paused -o a.folded -- sleep 0.5");
    done.says("holds no samples");
}

#[test]
fn ticks_that_are_missed_at_the_end_are_counted() {
    let lab = Lab::new();
    let target = lab.start_ready(&[&lab.build("cost/crowd", &[]), "1", "0", "600"]);
    let pid = target.pid().to_string();
    let options = "-d 1 -o out.folded --stats stats.json".split(' ');
    let words = Vec::from_iter(["sampler", "attach", "-p", &pid].into_iter().chain(options));
    let mut sampler = lab.start(&words);
    let has_header = || fs::metadata(lab.path("out.sampler")).is_ok_and(|it| it.len() > 0);
    wait_until("it records", || target.is_traced() && has_header());
    sampler.signal(Signal::SIGSTOP);
    std::thread::sleep(Duration::from_secs(1));
    sampler.signal(Signal::SIGCONT);
    assert!(sampler.wait().success());
    let stats = lab.json("stats.json");
    let [ticks, missed] = ["ticks", "missed_ticks"].map(|key| stats[key].as_u64().unwrap());
    assert_eq!(ticks + missed, 100, "{stats}");
}
