//! What holds for every format. `scripts/test-viewers` loads each one in its real viewer.

use std::io::{self, Read};
use std::path::Path;

use serde_json::Value;

use super::{DiffFormat, Format};
use crate::analysis::diff::{Comparison, Terms};
use crate::model::record::{Counter, Mapping, Mark};
use crate::profile::test_recording::{RecordingBuilder, export};
use crate::profile::{Input, Profile, View};

fn one_stack(stack: &str, periods: u32) -> RecordingBuilder {
    let mut builder = RecordingBuilder::new();
    let main = builder.thread("app");
    builder.run(main, stack, periods);
    builder
}

fn folded(text: &str) -> [Input; 1] {
    [crate::import::read("in", text.as_bytes()).unwrap()]
}

fn with_timeline() -> View {
    View {
        timeline: true,
        ..View::default()
    }
}

/// What each format gives, uncompressed, or its refusal.
fn in_every_format(inputs: &[Input]) -> Vec<(&'static str, io::Result<Vec<u8>>)> {
    let profile = Profile::build(inputs, &with_timeline());
    let write = |format: &Format| {
        let (mut gzip, mut plain) = (Vec::new(), Vec::new());
        format.write(&profile, true, &mut gzip)?;
        flate2::read::GzDecoder::new(&gzip[..]).read_to_end(&mut plain)?;
        if format.endings[0].ends_with(".json") {
            serde_json::from_slice::<Value>(&plain).unwrap();
        }
        Ok(plain)
    };
    Format::ALL.iter().map(|it| (it.name, write(it))).collect()
}

fn refusals(inputs: &[Input]) -> Vec<&'static str> {
    let outcomes = in_every_format(inputs).into_iter();
    outcomes.filter(|it| it.1.is_err()).map(|it| it.0).collect()
}

fn diff(format: &str, before: &str, after: &str) -> String {
    let inputs = [folded(before), folded(after)];
    let sides = inputs.each_ref().map(|it| &it[..]);
    let comparison = Comparison::new(sides, &View::default(), Terms::default());
    let (format, mut out) = (DiffFormat::of(Format::named(format).unwrap()), Vec::new());
    format.unwrap().write(&comparison, false, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn an_ending_picks_its_format() {
    let name = |path: &str| Format::for_path(Path::new(path)).map(|it| it.name);
    for format in Format::ALL {
        for ending in format.endings {
            assert_eq!(name(&format!("a.txt/b{ending}")), Some(format.name));
        }
    }
    assert_eq!(
        [name("A.SVG"), name("a.json"), name("a.sampler")],
        [Some("svg"), None, None]
    );
}

#[test]
fn an_empty_profile_is_no_error() {
    assert_eq!(refusals(&[RecordingBuilder::new().input()]), [""; 0]);
    assert_eq!(refusals(&[]), [""; 0]);
    for format in Format::ALL.iter().filter(|it| it.write_diff.is_some()) {
        assert!(!diff(format.name, "", "a 1").is_empty());
        assert!(!diff(format.name, "a 1", "").is_empty());
        assert!(!diff(format.name, "", "").contains("NaN"));
    }
}

#[test]
fn only_markup_refuses_folded_stacks() {
    assert_eq!(refusals(&folded("a;b 2\na;[blocked] 1")), ["markup"]);
}

#[test]
fn every_format_holds_a_very_deep_stack() {
    let stack = format!("{}bottom", "descend|".repeat(10_000));
    for (name, bytes) in in_every_format(&[one_stack(&stack, 3).input()]) {
        let wanted = if name == "markup" {
            "bt:10000:"
        } else {
            "bottom"
        };
        assert!(
            String::from_utf8_lossy(&bytes.unwrap()).contains(wanted),
            "{name}"
        );
    }
}

#[test]
fn extreme_numbers_are_written_or_refused() {
    let mut builder = one_stack("main", u32::MAX);
    let recording = &mut builder.recording;
    recording.header.period_ns = u64::from(u32::MAX);
    recording.header.start_unix_ns = u64::MAX;
    recording.mappings[0].bias = u64::MAX;
    for (time_ns, value) in [(1, u64::MAX), (0, 0)] {
        recording.counters.push(Counter {
            process: 1,
            time_ns,
            kind: 1,
            value,
        });
        recording.marks.push(Mark {
            start_ns: time_ns,
            end_ns: value,
            ..Mark::default()
        });
    }
    let mut fast = one_stack("main", 1);
    fast.recording.header.period_ns = 1;
    // So that what is left of the Firefox samples is quick to write.
    let firefox = Format::named("firefox");
    let inputs = [builder.input(), builder.input(), fast.input()];
    let profile = Profile::build(&inputs, &with_timeline());
    let formats = Format::ALL.iter().filter(|it| Some(**it) != firefox);
    let refusals = formats.filter(|it| it.write(&profile, false, &mut io::sink()).is_err());
    assert_eq!(
        Vec::from_iter(refusals.map(|it| it.name)),
        ["perfetto", "sysprof"]
    );
}

#[test]
fn a_failed_write_keeps_its_kind() {
    let inputs = [one_stack(&"a_long_name|".repeat(9000), 1).input()];
    let profile = Profile::build(&inputs, &with_timeline());
    let (reader, mut closed) = io::pipe().unwrap();
    drop(reader);
    for format in Format::ALL {
        let error = format.write(&profile, false, &mut closed).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::BrokenPipe, "{}", format.name);
    }
}

#[test]
fn the_svg_keeps_names_whole_and_as_text() {
    let mut builder = one_stack("<script&\"|[u8; 32]|f_[k]|g 12", 4);
    builder.recording.processes[1].name = "# 1".to_owned();
    let svg = builder.text("svg", &View::default());
    for name in ["# 1", "&lt;script&amp;&quot;", "[u8; 32]", "f_[k]", "g 12"] {
        assert!(
            svg.contains(&format!("<title>{name} (4 samples, 100.00%)")),
            "{name}"
        );
    }
    assert!(!svg.contains(|it: char| it.is_control() && it != '\n'));
    assert!(svg.contains("app --serve (40 ms)") && svg.contains(r#"<g id="legend">"#));
}

#[test]
fn the_svg_of_deep_recursion_stays_small() {
    let mut builder = one_stack(&"descend|".repeat(10_000), 1);
    let span = builder.recording.spans[0];
    builder.recording.spans = (1..=10_000)
        .map(|node| crate::model::recording::Span {
            node,
            start: node,
            ..span
        })
        .collect();
    let svg = builder.text("svg", &View::default());
    assert!(svg.contains("Drawn to a depth of") && svg.contains("all (10,000 samples"));
}

#[test]
fn the_text_report_ranks_waits_and_sets_idle_threads_apart() {
    let mut builder = one_stack("main|work", 5);
    builder.wait(1, "main|nap", 1, "nanosleep");
    builder.wait(1, "main|fetch", 4, "read pipe:[7]");
    let pool = builder.thread("pool");
    builder.wait(pool, "park", 10, "futex");
    builder.recording.threads[pool as usize].ran = false;
    let report = builder.text("text", &View::default());
    let mut rest = report.as_str();
    for expected in [
        "50.0% is from 1 thread that never ran",
        "Top waits\n 20.0%    40 ms  app: read pipe:[7]\n",
        "in fetch < main",
        "app: nanosleep",
        "Idle threads and timers\n 50.0%   100 ms  pool: futex",
        "[idle]",
    ] {
        rest = rest.split_once(expected).expect(&report).1;
    }
}

#[test]
fn a_diff_ignores_length_and_shows_what_vanished() {
    let (before, after) = ("m;same 10\nm;old 10", "m;same 500\nm;new 500");
    assert_eq!(
        diff("folded", before, after),
        "m;new 0 500\nm;old 500 0\nm;same 500 500\n"
    );
    let text = diff("text", before, after);
    assert!(text.contains("-50.0   50.0%    0.0%  old (vanished)") && !text.contains("same"));
    let svg = diff("svg", before, after);
    assert!(svg.contains("<title>old (50.00% to 0.00%, -50.00)</title>"));
}

#[test]
fn a_chrome_slice_lasts_while_its_frame_is_seen() {
    let mut builder = one_stack("main|a", 2);
    builder.run(1, "main", 1);
    builder.run(1, "main|a", 1);
    builder.run(1, "main|a", 1).start += 5;
    let trace: Value = serde_json::from_slice(&builder.export("chrome", &View::default())).unwrap();
    let slices = trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["ph"] == "X");
    let slices: Vec<_> = slices
        .map(|it| format!("{} {}+{}", it["name"], it["ts"], it["dur"]))
        .collect();
    let expected =
        r#""main" 0+40000 "a" 0+20000 "a" 30000+10000 "main" 90000+10000 "a" 90000+10000"#;
    assert_eq!(slices.join(" "), expected);
}

#[test]
fn markup_declares_again_when_a_library_is_replaced() {
    let mut builder = one_stack("main|old", 1);
    let node = builder.run(1, "new", 1).node;
    let recording = &mut builder.recording;
    recording.threads[1].name = "{{{reset}}}".to_owned();
    recording.modules.push(recording.modules[1].clone());
    recording.modules[2].path = b"/lib/a:b".to_vec();
    recording.mappings.push(Mapping {
        module: 2,
        ..recording.mappings[0].clone()
    });
    recording.nodes[node as usize].module = 2;
    let markup = String::from_utf8(export(&[builder.input()], "markup", &View::default())).unwrap();
    let parts: Vec<_> = markup.split("{{{reset}}}").collect();
    assert_eq!(parts.len(), 3, "{markup}");
    assert!(parts[1].contains("{{{bt:0:0x551010:pc}}}\n{{{bt:1:0x551001:ra}}}"));
    assert!(
        parts[2].contains("{{{module:0:/lib/a_b:elf:abab") && parts[2].contains("bt:0:0x551020")
    );
}
