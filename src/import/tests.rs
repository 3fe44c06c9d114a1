use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::prelude::*;
use prost::Message;

use super::{Input, read};
use crate::model::pprof_schema as schema;
use crate::profile::test_recording::{RecordingBuilder, export};
use crate::profile::{GroupBy, Mode, Profile, View};
use crate::testing::{for_all, for_all_damage};

const PERF: &str = "# a comment\n\
    my app 1  41/42 [001]   100.010000:   10000000 cpu-clock:pppH: \n\
    \tffffffff81000010 do_read+0x10 ([kernel.kallsyms])\n\
    \t          1139 step+0x3 (inlined)\n\
    \t          1139 Cart::total(int) const+0x10 (/opt/a b/app (deleted))\n\
    \t          1060 main+0x9 (/opt/a b/app (deleted))\n\n\
    app  41/41 [000]   100.050000:   10000000 cpu-clock:pppH: \n\
    \t          2000 [unknown] (/lib/libz.so.1)\n\
    \t          1060 main+0x9 (/opt/a b/app (deleted))\n";

fn folded(bytes: &[u8], view: &View) -> String {
    String::from_utf8(export(&[read("in", bytes).unwrap()], "folded", view)).unwrap()
}

fn refusal(source: impl Read) -> String {
    format!("{:#}", read("in", source).unwrap_err())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str) -> Vec<u8> {
    let units = [0xfeff].into_iter().chain(text.encode_utf16());
    units.flat_map(u16::to_le_bytes).collect()
}

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!(
        "{}/fixtures/imports/{name}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

fn server() -> RecordingBuilder {
    let mut builder = RecordingBuilder::new();
    let (main, worker) = (builder.thread("app"), builder.thread("worker"));
    builder.wait(main, "main|serve", 30, "poll");
    builder.run(worker, "work|parse>lex", 20);
    builder
}

fn plain_pprof() -> Vec<u8> {
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(&server().export("pprof", &View::default())[..])
        .read_to_end(&mut plain)
        .unwrap();
    plain
}

#[test]
fn our_own_pprof_keeps_its_views() {
    let pprof = server().export("pprof", &View::default());
    for view in [
        View::default(),
        View {
            mode: Mode::Blocked,
            group_by: GroupBy::Process,
            ..View::default()
        },
        View {
            lines: true,
            thread: "work".parse().ok(),
            ..View::default()
        },
        View {
            no_inline: true,
            group_by: GroupBy::None,
            ..View::default()
        },
    ] {
        assert_eq!(folded(&pprof, &view), server().text("folded", &view));
        assert_eq!(
            folded(&plain_pprof(), &view),
            server().text("folded", &view)
        );
    }
}

#[test]
fn perf_script_gives_threads_times_and_frames() {
    let expected =
        "app;main;[libz.so.1] 1\napp;my app 1;main;Cart::total(int) const;step;do_read 1\n";
    for saved in [
        PERF.into(),
        PERF.replace('\n', "\r\n").into(),
        PERF.replace('\t', "    ").into(),
        gzip(PERF.as_bytes()),
        utf16(PERF),
    ] {
        assert_eq!(folded(&saved, &View::default()), expected);
    }
    let early = View {
        to: Some(std::time::Duration::from_millis(20)),
        no_inline: true,
        ..View::default()
    };
    assert_eq!(
        folded(PERF.as_bytes(), &early),
        "app;my app 1;main;Cart::total(int) const;do_read 1\n"
    );
}

/// `fixtures/imports/README.md` says how each was written.
#[test]
fn files_of_the_real_tools_have_the_totals_that_those_give() {
    for (name, function, count, total) in [
        ("go-cpu.pb.gz", "main.rank", 95, 95),
        ("go-block.pb.gz", "main.await", 5066, 16_386),
        ("go-heap.pb.gz", "main.rank", 32_003_847, 33_052_679),
        ("perf-default.txt.gz", "main;render", 32, 48),
        ("perf-timeless.txt.gz", "main;render", 32, 48),
        ("perf-dwarf.txt.gz", "main;render", 33, 49),
        ("perf-flat.txt.gz", "render", 30, 46),
        ("perf-faults.txt.gz", "_dl_map_object_from_fd", 3, 56),
    ] {
        let stacks = folded(&fixture(name), &View::default());
        let sum = |wanted: &str| {
            let lines = stacks.lines().filter_map(|it| it.rsplit_once(' '));
            lines
                .filter(|it| it.0.contains(wanted))
                .map(|it| it.1.parse::<u64>().unwrap())
                .sum::<u64>()
        };
        assert_eq!((sum(function), sum("")), (count, total), "{name}");
    }
}

#[test]
fn only_what_is_time_is_shown_as_time() {
    for (name, is_timed) in [
        ("go-cpu.pb.gz", true),
        ("go-block.pb.gz", true),
        ("go-heap.pb.gz", false),
        ("perf-faults.txt.gz", false),
    ] {
        let inputs = [read(name, &fixture(name)[..]).unwrap()];
        let profile = Profile::build(&inputs, &View::default());
        assert_eq!(profile.timed, is_timed, "{name}");
        assert_eq!(
            profile
                .warnings()
                .iter()
                .any(|it| it.ends_with("and not time")),
            !is_timed,
            "{name}"
        );
    }
    let running = View {
        mode: Mode::Cpu,
        ..View::default()
    };
    assert_eq!(folded(&fixture("go-block.pb.gz"), &running), "");
}

#[test]
fn a_known_format_is_refused_by_its_name_with_a_remedy() {
    let export = |format| server().export(format, &View::default());
    for (bytes, words) in [
        (export("speedscope"), "speedscope profile; convert"),
        (gzip(&export("speedscope")), "speedscope profile; convert"),
        (export("firefox"), "Firefox"),
        (export("chrome"), "Chrome"),
        (export("perfetto"), "Perfetto"),
        (export("sysprof"), "Sysprof"),
        (export("svg"), "SVG"),
        (export("html"), "HTML"),
        (
            b"PERFILE2h\0\0\0".into(),
            "perf.data file; convert it with: perf script",
        ),
        (b"FLR\0\0\x02\0\x01".into(), "(JFR) file; convert"),
        (br#"{"nodes":[{"id":1,"callFrame":{"#.into(), ".cpuprofile"),
    ] {
        let said = refusal(&bytes[..]);
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn folded_stacks_are_not_taken_for_another_format() {
    for text in [
        "{main};f 1\n",
        "[unknown];f 1\n",
        "<svg onload=x>;f 1\n",
        "a 1\n add 2\n",
        "at 1.5: x;f 1\n",
        "\u{8}a;b 1\n",
    ] {
        assert!(
            matches!(read("in", text.as_bytes()), Ok(Input::Imported(it)) if it.counts().count() > 0),
            "{text}"
        );
    }
}

#[test]
fn input_beyond_a_limit_is_refused() {
    let bomb = gzip(&[&[b'#'; 1023][..], b"\n"].concat().repeat(1 << 10)).repeat(64);
    assert!(refusal(&bomb[..]).contains("200 times its size"));
    let deep = format!("{}a 1\n", "a;".repeat(1_000_000));
    assert!(refusal(deep.as_bytes()).contains("deeper than the limit"));
    let sample = schema::Sample {
        location_id: vec![1; 1_000_001],
        value: vec![1; 3],
        label: Vec::new(),
    };
    let deep = [
        plain_pprof(),
        vec![0x12],
        sample.encode_length_delimited_to_vec(),
    ]
    .concat();
    assert!(refusal(&deep[..]).contains("deeper than the limit"));
    assert!(refusal(plain_pprof().chain(io::repeat(0))).contains("256 MiB"));
}

#[test]
fn whatever_is_read_can_be_shown() {
    let check = |bytes: &[u8]| {
        if let Ok(input) = read("in", bytes) {
            let inputs = [input];
            assert!(export(&inputs, "text", &View::default()).ends_with(b"\n"));
        }
    };
    for_all_damage(&plain_pprof(), check);
    for_all_damage(PERF.as_bytes(), check);
    for_all_damage(&gzip(PERF.as_bytes()), check);
    for_all_damage(&utf16(PERF), check);
    let word = "(app|é|-1|7/9|\\[01\\]|[0-9]{1,20}|[0-9]{1,12}\\.[0-9]{0,10}:|cycles:|cpu-clock:|x:|\\(/a\\)|\\(inlined\\)|\n|\n\t)";
    for_all(prop::collection::vec(word, 0..24), |words| {
        check(format!("{PERF}\n{}", words.join(" ")).as_bytes())
    });
}
