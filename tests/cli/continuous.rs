//! `--every` and `--keep`.

use std::fs;

use nix::sys::signal::Signal;

use crate::capture::reported;
use crate::folded::Stacks;
use crate::lab::{Lab, Running, wait_until};

/// Three idle threads, one that wakes, and a busy one. It is static because on a busy machine more
/// short intervals than may wait would pass while the C library's debug file is read.
pub fn start_crowd(lab: &Lab) -> Running {
    lab.start_ready(&[&lab.build("cost/crowd", &["-static"]), "3", "1", "200"])
}

fn start_attach(lab: &Lab, target: &Running, options: &str) -> Running {
    let line = format!("sampler attach -p {} {options}", target.pid());
    lab.start(&Vec::from_iter(line.split(' ')))
}

/// The timestamped files with this ending, oldest first.
pub fn series(lab: &Lab, ending: &str) -> Vec<String> {
    let mut files = lab.files();
    files.retain(|name| name.starts_with("p-2") && name.ends_with(ending));
    files
}

#[test]
fn intervals_stand_alone_and_neither_lose_nor_repeat_a_period() {
    let lab = Lab::new();
    let target = start_crowd(&lab);
    let options = "-d 1.5 --every 300ms -o p.folded";
    assert!(
        start_attach(&lab, &target, options).wait().success(),
        "{}",
        lab.read("stderr")
    );
    drop(target);
    fs::remove_file(lab.path("crowd")).unwrap();
    let (captures, mut elapsed) = (series(&lab, ".sampler"), 0);
    assert!((2..=5).contains(&captures.len()), "{captures:?}");
    for (index, capture) in captures.iter().enumerate() {
        let stacks = reported(&lab, &format!("{capture} --stats stats.json"));
        assert_eq!(stacks, lab.stacks(&capture.replace(".sampler", ".folded")));
        let stats = lab.json("stats.json");
        let periods = stats["duration_ns"].as_u64().unwrap() / 10_000_000;
        elapsed += periods;
        // The first tick may come late.
        if index > 0 {
            assert_eq!(
                stacks.count(&["parked", "[blocked: pause]"]),
                3 * periods,
                "{stacks:?}"
            );
            assert_eq!(stacks.total(), 5 * periods, "{stacks:?}");
            let awake = reported(&lab, &format!("{capture} --hide-idle"));
            assert_eq!(awake.count(&["parked"]), 0, "{awake:?}");
        }
    }
    assert_eq!(elapsed, 150);
    let merged = reported(
        &lab,
        &format!("{} --mode cpu --hide-idle", captures[1..].join(" ")),
    );
    assert!(merged.count(&["main", "busy"]) > 0, "{merged:?}");
}

#[test]
fn run_follows_a_job_across_intervals() {
    let lab = Lab::new();
    let family = lab.build("stacks/family", &[]);
    lab.sampler(&format!("run --every 100ms -o p.folded -- {family}"))
        .ok();
    let merged = reported(&lab, &series(&lab, ".sampler").join(" "));
    assert_eq!(merged, reported(&lab, &series(&lab, ".folded").join(" ")));
    for name in ["in_parent", "in_thread", "in_child", "after_exec"] {
        assert!(merged.count(&[name]) >= 25, "{name}: {merged:?}");
    }
}

#[test]
fn paused_intervals_are_empty() {
    let lab = Lab::new();
    let target = start_crowd(&lab);
    let mut sampler = start_attach(&lab, &target, "--paused --every 100ms -o p.folded");
    let latest = || series(&lab, ".folded").last().map(|name| lab.stacks(name));
    wait_until("two intervals pass", || series(&lab, ".folded").len() >= 2);
    assert_eq!(latest().unwrap().total(), 0);
    sampler.signal(Signal::SIGUSR2);
    wait_until("a whole interval is sampled", || {
        latest().unwrap().count(&["parked"]) == 30
    });
    sampler.signal(Signal::SIGUSR2);
    wait_until("an interval is empty again", || {
        latest().unwrap().total() == 0
    });
    sampler.signal(Signal::SIGTERM);
    assert!(sampler.wait().success(), "{}", lab.read("stderr"));
    assert_eq!(latest().unwrap().total(), 0);
}

#[test]
fn keep_deletes_only_what_this_run_wrote() {
    let lab = Lab::new();
    let target = start_crowd(&lab);
    let others = ["p-19990101T000000Z.sampler", "p.folded", "p.sampler"];
    others.iter().for_each(|name| lab.write(name, "not ours"));
    let mut sampler = start_attach(&lab, &target, "--every 100ms --keep 20 -o p.folded -q");
    wait_until("an interval is written", || {
        !series(&lab, ".folded").is_empty()
    });
    let replaced = series(&lab, ".folded").pop().unwrap();
    wait_until("a later one is written", || {
        series(&lab, ".folded").last() > Some(&replaced)
    });
    lab.write("mine", "not ours");
    fs::rename(lab.path("mine"), lab.path(&replaced)).unwrap();
    let its_capture = lab.path(&replaced.replace(".folded", ".sampler"));
    wait_until("its interval is deleted", || !its_capture.exists());
    sampler.signal(Signal::SIGINT);
    assert!(sampler.wait().success(), "{}", lab.read("stderr"));
    assert_eq!(
        [".sampler", ".folded"].map(|it| series(&lab, it).len()),
        [20, 21]
    );
    for name in others.into_iter().chain([replaced.as_str()]) {
        assert_eq!(lab.read(name), "not ours");
    }
}

#[test]
fn an_output_that_stalls_holds_up_neither_sampling_nor_files() {
    let lab = Lab::new();
    let target = start_crowd(&lab);
    nix::unistd::mkfifo(&lab.path("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let mut sampler = start_attach(&lab, &target, "--every 100ms -o fifo -o p.sampler -q");
    wait_until("captures pile up", || series(&lab, ".sampler").len() >= 40);
    let descriptors = fs::read_dir(format!("/proc/{}/fd", sampler.pid())).unwrap();
    let open = descriptors.filter_map(|it| fs::read_link(it.ok()?.path()).ok());
    assert!(
        open.filter(|it| it.extension() == Some("sampler".as_ref()))
            .count()
            <= 36
    );
    sampler.signal(Signal::SIGTERM);
    let _reader = lab.start(&["sh", "-c", "exec cat 0<>fifo >/dev/null"]);
    assert_eq!(sampler.wait().code(), Some(1));
    assert!(lab.read("stderr").contains("lengthen --every"));
    assert!(reported(&lab, &series(&lab, ".sampler")[37]).count(&["parked"]) >= 30);
}

#[test]
fn standard_output_takes_each_interval_as_text() {
    let lab = Lab::new();
    let done = lab.sampler("run --every 100ms -o - -- sleep 0.5").ok();
    assert!(Stacks::parse(&done.stdout).total() >= 25, "{}", done.stdout);
    for (options, message) in [
        ("--every 1s -f pprof -o -", "write to a file"),
        ("--every 10ms", "at least 100ms"),
        ("--keep 2", "--every"),
        ("--every 1s --keep 0", "--keep"),
    ] {
        lab.sampler(&format!("run {options} -- true"))
            .exits(2)
            .says(message);
    }
    assert!(lab.files().is_empty());
}
