//! The library, called as an embedding program would.

use std::time::{Duration, Instant};

use sampler::{Capture, Sampler};

use crate::capture::{reported, with_fixture};
use crate::continuous::start_crowd;
use crate::folded::Stacks;
use crate::lab::Lab;

fn folded(capture: &Capture) -> Stacks {
    let mut text = Vec::new();
    capture.write("folded", &mut text).unwrap();
    Stacks::parse(&String::from_utf8(text).unwrap())
}

#[test]
fn a_program_can_profile_another_more_than_once() {
    let lab = Lab::new();
    let mut target = start_crowd(&lab);
    for (depth, frame) in [(50, "parked"), (1, "[truncated]")] {
        let sampler = Sampler::new().rate(200).max_depth(depth);
        let stacks = folded(
            &sampler
                .attach(target.pid(), Duration::from_millis(500))
                .unwrap(),
        );
        assert!(
            stacks.count(&[frame]) >= 150 && stacks.total() <= 500,
            "{stacks:?}"
        );
        target.assert_untouched();
    }
}

#[test]
fn a_capture_opens_as_it_does_for_the_command() {
    let lab = with_fixture();
    let capture = Capture::open(lab.path("v1.sampler")).unwrap();
    assert_eq!(folded(&capture), reported(&lab, "v1.sampler"));
    assert!(capture.warnings().is_empty());
    let mut trace = Vec::new();
    capture.write("chrome", &mut trace).unwrap();
    assert!(String::from_utf8(trace).unwrap().contains("stocktaking"));
    let whole = std::fs::read(lab.path("v1.sampler")).unwrap();
    lab.write("torn", &whole[..whole.len() - 1]);
    assert!(Capture::open(lab.path("torn")).unwrap().warnings()[0].contains("incomplete"));
}

#[test]
fn errors_name_their_cause() {
    let lab = with_fixture();
    lab.write("other", "text");
    let (capture, time) = (
        Capture::open(lab.path("v1.sampler")).unwrap(),
        Duration::from_secs(1),
    );
    for (error, cause) in [
        (Capture::open(lab.path("other")).err(), "not a capture"),
        (Capture::open(lab.path("absent")).err(), "absent"),
        (
            capture.write("png", &mut Vec::new()).err(),
            "png is no format; use one of svg",
        ),
        (Sampler::new().rate(0).attach(i32::MAX, time).err(), "rate"),
        (Sampler::new().attach(i32::MAX, time).err(), "2147483647"),
    ] {
        let error = error.unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_status_of_the_programs_own_child_is_left_for_it() {
    let lab = Lab::new();
    let mut target = lab.start(&[
        "sh",
        "-c",
        "until [ -e end ]; do :; done; sleep 0.2; exit 7",
    ]);
    // This one is no target, and ends while the other is traced.
    let is_traced = format!("grep -q 'TracerPid:.[1-9]' /proc/{}/status", target.pid());
    let script = format!("until {is_traced}; do :; done; : >end; exit 7");
    let mut bystander = lab.start(&["sh", "-c", &script]);
    // The test's other threads take SIGCHLD, which must leave no child of the target in a stop.
    let (began, time) = (Instant::now(), Duration::from_secs(100));
    Sampler::new().attach(target.pid(), time).unwrap();
    assert!(began.elapsed() < time);
    assert_eq!(
        [target.wait().code(), bystander.wait().code()],
        [Some(7); 2]
    );
}
