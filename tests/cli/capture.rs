//! The capture file: what it keeps, and what it survives.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;

use crate::folded::Stacks;
use crate::lab::{Lab, fixture, wait_until};

/// A lab that holds the version 1 fixture as `v1.sampler`.
pub fn with_fixture() -> Lab {
    let lab = Lab::new();
    fs::copy(
        fixture("captures/v1-x86_64.sampler"),
        lab.path("v1.sampler"),
    )
    .unwrap();
    lab
}

/// The stacks that `sampler report` prints. It must succeed.
#[track_caller]
pub fn reported(lab: &Lab, arguments: &str) -> Stacks {
    Stacks::parse(&lab.sampler(&format!("report -o - {arguments}")).ok().stdout)
}

fn mode(lab: &Lab, name: &str) -> u32 {
    lab.path(name).metadata().unwrap().permissions().mode() & 0o777
}

#[test]
fn a_version_1_capture_opens_whole() {
    let lab = with_fixture();
    for origin in ["x86_64", "aarch64", "39b1f4a", "waits", "python"] {
        let capture = fixture(&format!("captures/v1-{origin}.sampler"));
        fs::copy(&capture, lab.path("it.sampler")).unwrap();
        let done = lab.sampler("report it.sampler -q -o - --lines --blame --group-by tid");
        let expected = fs::read_to_string(capture.with_extension("folded")).unwrap();
        assert_eq!((done.stdout, done.stderr.as_str()), (expected, ""));
    }

    lab.sampler("report v1.sampler -o v1.trace.json --stats stats.json")
        .ok();
    let (trace, stats) = (lab.json("v1.trace.json"), lab.json("stats.json"));
    let events = trace["traceEvents"].as_array().unwrap();
    let first = |name| events.iter().find(|it| it["name"] == name).unwrap();
    assert_eq!(first("Resident memory")["args"]["bytes"], 1_138_688);
    assert_eq!(first("stocktaking")["ts"], 285_563);
    assert_eq!(first("fork")["pid"], 15303);
    assert_eq!(first("open")["ph"], "i");
    for (key, value) in [
        ("processes", 2),
        ("threads", 5),
        ("idle_samples", 119),
        ("truncated_stacks", 20),
    ] {
        assert_eq!(stats[key], value, "{key}");
    }
    assert!(stats["stops"].as_u64().unwrap() > 0);
}

#[test]
fn the_first_release_keeps_its_counters_and_marks() {
    let lab = Lab::new();
    fs::copy(
        fixture("captures/v1-39b1f4a.sampler"),
        lab.path("it.sampler"),
    )
    .unwrap();
    lab.sampler("report it.sampler -o it.trace.json").ok();
    let trace = lab.json("it.trace.json");
    let events = trace["traceEvents"].as_array().unwrap();
    let first = |name| events.iter().find(|it| it["name"] == name).unwrap();
    assert_eq!(first("Resident memory")["args"]["bytes"], 987_136);
    assert_eq!(first("stocktaking")["ts"], 511_121);
}

#[test]
fn the_counts_of_stacks_follow_the_view() {
    let lab = with_fixture();
    for (view, whole, truncated) in [
        ("--focus add_up", 40, 0),
        ("--focus descend", 0, 20),
        ("--from 9s", 0, 0),
    ] {
        lab.sampler(&format!("report v1.sampler -o - --stats stats.json {view}"))
            .ok();
        let stats = lab.json("stats.json");
        let counts = ["samples", "whole_stacks", "truncated_stacks"].map(|key| &stats[key]);
        assert_eq!(counts, [whole + truncated, whole, truncated], "{view}");
    }
}

#[test]
fn a_finished_capture_is_private_and_needs_no_binaries() {
    let lab = Lab::new();
    let shares = lab.build("stacks/shares", &[]);
    let script = format!("umask 0; $SAMPLER run --lines -o out.folded -- {shares} 0.5");
    lab.shell(&script).ok();
    fs::remove_file(lab.path("shares")).unwrap();
    let again = reported(&lab, "out.sampler --lines");
    assert_eq!(again, lab.stacks("out.folded"));
    assert!(lab.read("out.folded").contains(";compute (shares.c:"));

    lab.write("copy.sampler", "earlier");
    lab.shell("umask 0; $SAMPLER report out.sampler -o copy.sampler")
        .ok();
    assert_eq!(reported(&lab, "copy.sampler --lines"), again);
    assert_eq!(lab.read("copy.sampler.old"), "earlier");
    assert_eq!(
        [mode(&lab, "out.sampler"), mode(&lab, "copy.sampler")],
        [0o600; 2]
    );
}

#[test]
fn a_killed_recorder_leaves_a_capture_that_is_named_by_build_id() {
    let lab = Lab::new();
    let crowd = lab.build("cost/crowd", &["-Wl,--build-id=0x0123456789abcdef"]);
    let mut target = lab.start_ready(&[&crowd, "2", "1", "200"]);
    let pid = target.pid().to_string();
    let mut recorder = lab.start(&["sampler", "attach", "-p", &pid, "-o", "out.folded"]);
    wait_until("samples reach the disk", || {
        Stacks::parse(&lab.sampler("report out.sampler -o -").stdout).count(&["parked"]) >= 100
    });
    recorder.signal(Signal::SIGKILL);
    recorder.wait();
    target.assert_untouched();
    drop(target);
    lab.sampler("report out.sampler -q -o -")
        .ok()
        .says("out.sampler is incomplete");
    let named = reported(&lab, "out.sampler");
    assert!(named.count(&["parked"]) >= 100, "{named:?}");

    fs::create_dir_all(lab.path("debug/.build-id/01")).unwrap();
    fs::rename(
        lab.path("crowd"),
        lab.path("debug/.build-id/01/23456789abcdef.debug"),
    )
    .unwrap();
    // Another build in its place must not lend its names.
    lab.build("cost/crowd", &["-Wl,--build-id=0x99"]);
    let done = lab.sampler("report out.sampler -o - -o nameless.sampler");
    let nameless = Stacks::parse(&done.ok().says("--debug-dir").stdout);
    assert_eq!(
        (nameless.count(&["parked"]), nameless.total()),
        (0, named.total())
    );
    assert_eq!(reported(&lab, "out.sampler --debug-dir debug"), named);

    lab.sampler("report nameless.sampler --debug-dir debug -o nameless.sampler")
        .ok();
    fs::remove_dir_all(lab.path("debug")).unwrap();
    assert_eq!(reported(&lab, "nameless.sampler"), named);
    lab.sampler("report nameless.sampler")
        .ok()
        .says("incomplete");
}

#[test]
fn when_the_capture_cannot_grow_sampling_ends_and_the_rest_opens() {
    let lab = Lab::new();
    let mut target = lab.start_ready(&[&lab.build("cost/crowd", &[]), "2", "1", "200"]);
    let script = format!(
        "ulimit -f 16; exec $SAMPLER attach -p {} -r 500 -o out.sampler",
        target.pid()
    );
    lab.shell(&script).exits(1).says("make room");
    target.assert_untouched();
    let done = lab
        .sampler("report out.sampler -o -")
        .ok()
        .says("incomplete");
    assert!(Stacks::parse(&done.stdout).count(&["main", "busy"]) > 0);
}

#[test]
fn a_torn_or_corrupt_capture_gives_what_is_sound() {
    let lab = with_fixture();
    let whole = fs::read(lab.path("v1.sampler")).unwrap();
    let total = reported(&lab, "v1.sampler").total();
    let mut partial = 0;
    for at in (40..whole.len()).step_by(200) {
        let mut flipped = whole.clone();
        flipped[at] ^= 0xff;
        for (bytes, word) in [(&whole[..at], "incomplete"), (&flipped, "damaged")] {
            lab.write("bad.sampler", bytes);
            let done = lab.sampler("report bad.sampler -q -o -").says(word);
            let kept = Stacks::parse(&done.stdout).total();
            assert!(
                matches!(done.status.code(), Some(0 | 1)) && kept <= total,
                "at {at}"
            );
            partial += u32::from(0 < kept && kept < total);
        }
    }
    assert!(partial > 5, "{partial}");
}

#[test]
fn what_is_no_capture_of_this_version_is_named() {
    let lab = with_fixture();
    for (content, message) in [
        (&b""[..], "not a capture"),
        (b"main;work 12\n", "not a capture"),
        (b"\x89SAMPLER\x09\0\0\0", "format version 9"),
        (b"\x89SAMPLER\x01\0\0\0", "holds nothing sound"),
    ] {
        lab.write("odd.sampler", content);
        lab.sampler("report odd.sampler").exits(1).says(message);
    }
    lab.sampler("report absent.sampler")
        .exits(1)
        .says("can't read absent.sampler");
    lab.sampler("report .").exits(1).says("directory");
    assert_eq!(lab.files(), ["odd.sampler", "v1.sampler"]);
}

#[test]
fn a_capture_is_known_by_its_content_and_can_be_piped() {
    let lab = with_fixture();
    let expected = reported(&lab, "v1.sampler");
    for script in [
        "cp v1.sampler v1.sampler.old; $SAMPLER report v1.sampler.old -o -",
        "$SAMPLER report - -o - < v1.sampler",
        "$SAMPLER report v1.sampler -f capture -o - | $SAMPLER report - -o -",
    ] {
        assert_eq!(
            Stacks::parse(&lab.shell(script).ok().stdout),
            expected,
            "{script}"
        );
    }
}

#[test]
fn idle_threads_add_nothing_to_a_capture() {
    let lab = Lab::new();
    let target = lab.start_ready(&[&lab.build("cost/crowd", &[]), "200", "0", "200"]);
    let stacks = lab.attach(&target, "-d 1 -r 500");
    let size = lab.path("out.sampler").metadata().unwrap().len();
    assert!(
        stacks.count(&["parked"]) > 50_000 && size < 30_000,
        "{size} {stacks:?}"
    );
}
