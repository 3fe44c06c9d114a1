//! `report` and `diff`: views of the version 1 fixture, merging, and folded stacks as input.

use std::io::Write;

use flate2::write::GzEncoder;

use crate::capture::{reported, with_fixture};
use crate::folded::Stacks;
use crate::lab::Lab;

/// The periods in the fixture.
pub const TOTAL: u64 = 398;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn each_filter_keeps_its_share() {
    let lab = with_fixture();
    for (options, periods) in [
        ("", TOTAL),
        ("--mode cpu", 41),
        ("--mode blocked", TOTAL - 41),
        ("--thread ^worker", 140),
        ("--thread worker-1$ --mode cpu", 1),
        ("--focus count_stock", 40),
        ("--focus truncated", 20),
        ("--ignore ^pay$", TOTAL - 140),
        ("--hide-idle", TOTAL - 119),
        ("--to 100ms", 20),
        ("--from 0.1", TOTAL - 20),
        ("--from 400ms --to 0.5s", 40),
    ] {
        let stacks = reported(&lab, &format!("v1.sampler {options}"));
        assert_eq!(stacks.total(), periods, "{options}");
    }
    lab.sampler("report v1.sampler --from 1h")
        .ok()
        .says("no samples");
    lab.sampler("report v1.sampler --from 2 --to 1")
        .exits(2)
        .says("--from");
    lab.sampler("report v1.sampler --focus (")
        .exits(2)
        .says("regular expression");
}

#[test]
fn each_view_of_frames_keeps_the_total() {
    let lab = with_fixture();
    for (options, start, part) in [
        ("", "shop;worker-*;clone3;", ";count_stock;add_up 40"),
        ("--group-by process", "shop;clone3;", ""),
        ("--group-by pid", "shop (15303);[truncated];", ""),
        ("--group-by tid", "shop (15210);worker-2 (15254);", ""),
        ("--group-by none", "_start;", ""),
        ("--lines", "shop;", ";add_up (v1.c:26) 40"),
        ("--no-inline", "shop;", ";count_stock 40"),
        ("--reverse", "shop;add_up;count_stock;main;", ""),
        (
            "--blame",
            "shop;worker-*;",
            ";[lock till held by shop];_start;",
        ),
    ] {
        let text = lab
            .sampler(&format!("report v1.sampler -o - {options}"))
            .ok()
            .stdout;
        assert!(
            text.lines().any(|line| line.starts_with(start)),
            "{options}: {text}"
        );
        assert!(text.contains(part), "{options}: {text}");
        assert_eq!(Stacks::parse(&text).total(), TOTAL, "{options}");
    }
}

#[test]
fn the_text_report_goes_to_the_terminal() {
    let lab = with_fixture();
    let text = lab.sampler("report v1.sampler -f text").ok().stdout;
    for part in [
        "398 samples at 100 Hz",
        "Top functions by self time",
        "10.1%   400 ms  add_up",
        "worker-*: futex till held by shop",
        "Idle threads",
        "Call tree",
    ] {
        assert!(text.contains(part), "{part}: {text}");
    }
    assert_eq!(lab.files(), ["v1.sampler"]);
}

#[test]
fn inputs_are_merged_in_the_shortest_period() {
    let lab = with_fixture();
    lab.write("more.folded", "other;work 2\n");
    let merged = reported(&lab, "v1.sampler more.folded v1.sampler");
    assert_eq!(
        (merged.total(), merged.count(&["add_up"])),
        (2 * TOTAL + 2, 80)
    );
    let (fast, _) = lab.record("-r 500", "sleep 0.1");
    assert_eq!(
        reported(&lab, "v1.sampler out.sampler").total(),
        5 * TOTAL + fast.total()
    );
    lab.sampler("report v1.sampler out.sampler -o both.sampler")
        .exits(2)
        .says("single capture");
}

#[test]
fn folded_stacks_are_read_however_they_were_saved() {
    let lab = Lab::new();
    let plain = "main;operator new(unsigned long) 3\nmain;é 12\n";
    let utf16 = format!("\u{feff}{plain}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for bytes in [
        plain.replace('\n', "\r\n").into_bytes(),
        plain.replace('\n', "\n\n").into_bytes(),
        format!("\u{feff}# from perf\n{}", plain.trim_end()).into_bytes(),
        utf16,
        gzip(plain.as_bytes()),
    ] {
        lab.write("in", &bytes);
        assert_eq!(
            lab.sampler("report in -o -").ok().stdout,
            plain,
            "{bytes:?}"
        );
        assert_eq!(
            lab.shell("cat in | $SAMPLER report - -o -").ok().stdout,
            plain
        );
    }
}

#[test]
fn an_input_that_cannot_be_read_is_explained() {
    let lab = with_fixture();
    let capture = std::fs::read(lab.path("v1.sampler")).unwrap();
    for (bytes, message) in [
        (
            b"a 1\r\n\r\nmain;work twelve\r\n".to_vec(),
            "in, line 3: expected a stack and a count",
        ),
        (b"a 1\nb -1\n".to_vec(), "line 2"),
        (gzip(b"main 1\n")[..15].to_vec(), "can't read in"),
        (gzip(&capture), "gunzip"),
    ] {
        lab.write("in", bytes);
        lab.sampler("report in").exits(1).says(message);
        lab.sampler("diff v1.sampler in").exits(1).says(message);
    }
    assert_eq!(lab.files(), ["in", "v1.sampler"]);
}

#[test]
fn a_diff_compares_shares_and_shows_what_vanished() {
    let lab = Lab::new();
    lab.write("before", "main;parse 5\nmain;same 4\nmain;old 1\n");
    lab.write("after", "main;parse 300\nmain;same 400\nmain;fresh 300\n");
    lab.sampler("diff before after -o d.txt -o d.svg -o d.folded")
        .ok();
    let table = lab.read("d.txt");
    for row in [
        "-20.0   50.0%   30.0%  parse\n",
        "old (vanished)",
        "fresh < main (new)",
    ] {
        assert!(table.contains(row), "{row}: {table}");
    }
    assert!(!table.contains("same"), "{table}");
    assert!(lab.read("d.svg").contains("old (10.00% to 0.00%, -10.00)"));
    assert!(lab.read("d.folded").contains("main;old 100 0\n"));
    lab.sampler("diff before after -o d.pb.gz")
        .exits(2)
        .says(".svg");
}

#[test]
fn a_diff_takes_captures_and_view_options() {
    let lab = with_fixture();
    let same = lab
        .sampler("diff v1.sampler v1.sampler -f text")
        .ok()
        .stdout;
    assert_eq!(same.matches("   none\n").count(), 3, "{same}");
    lab.write("after", "shop;add_up 5\nshop;rest;[blocked: poll] 5\n");
    let table = lab
        .sampler("diff v1.sampler after -f text --mode cpu")
        .ok()
        .stdout;
    assert!(table.contains("+2.4   97.6%  100.0%  add_up\n"), "{table}");
}
