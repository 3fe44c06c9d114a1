//! Where outputs can go: standard output, pipes, links and devices.

use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};

use crate::capture::{reported, with_fixture};
use crate::lab::{Lab, Stacks};
use crate::report::TOTAL;

const FORMATS: [(&str, &str); 11] = [
    ("svg", "svg"),
    ("folded", "folded"),
    ("text", "txt"),
    ("capture", "sampler"),
    ("markup", "markup"),
    ("pprof", "pb.gz"),
    ("speedscope", "speedscope.json"),
    ("firefox", "firefox.json"),
    ("chrome", "trace.json"),
    ("perfetto", "pftrace"),
    ("sysprof", "syscap"),
];

#[test]
fn every_format_is_the_same_on_standard_output_as_in_a_file() {
    let lab = with_fixture();
    for (name, ending) in FORMATS {
        lab.shell(&format!(
            "$SAMPLER report v1.sampler -f {name} -o - -o p.{ending} > piped"
        ))
        .ok();
        let [piped, file] =
            ["piped", &format!("p.{ending}")].map(|it| fs::read(lab.path(it)).unwrap());
        assert!(piped == file && file.len() > 500, "{name}");
    }
}

#[test]
fn run_writes_every_format_at_once() {
    let lab = Lab::new();
    let outputs = FORMATS
        .map(|(_, ending)| format!("-o p.{ending}"))
        .join(" ");
    lab.sampler(&format!("run {outputs} -- sleep 0.1")).ok();
    assert_eq!(lab.files().len(), FORMATS.len());
    assert_eq!(reported(&lab, "p.sampler"), lab.stacks("p.folded"));
    assert!(lab.json("p.firefox.json")["threads"][0].is_object());
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let lab = with_fixture();
    let reports = FORMATS.map(|(name, _)| format!("report v1.sampler -f {name}"));
    for start in reports
        .iter()
        .map(String::as_str)
        .chain(["diff v1.sampler v1.sampler"])
    {
        let line = format!("sampler {start} -q -o - -o also.txt");
        let mut command = lab.command(&Vec::from_iter(line.split(' ')));
        let done = command.stdout(std::io::pipe().unwrap().1).output().unwrap();
        assert!(
            done.status.success() && done.stderr.is_empty(),
            "{start}: {done:?}"
        );
        fs::remove_file(lab.path("also.txt")).unwrap();
    }
}

#[test]
fn links_are_written_through_and_modes_are_kept() {
    let lab = with_fixture();
    fs::create_dir(lab.path("d")).unwrap();
    symlink("real", lab.path("d/link.folded")).unwrap();
    lab.sampler("report v1.sampler -o d/link.folded").ok();
    assert_eq!(lab.stacks("d/real").total(), TOTAL);
    fs::set_permissions(lab.path("d/real"), Permissions::from_mode(0o640)).unwrap();
    lab.sampler("report v1.sampler -o d/link.folded --focus add_up")
        .ok();
    assert_eq!(lab.stacks("d/real").total(), 40);
    assert!(lab.path("d/link.folded").is_symlink());
    assert_eq!(
        lab.path("d/real").metadata().unwrap().permissions().mode() & 0o777,
        0o640
    );
}

#[test]
fn a_fifo_or_device_is_written_and_not_replaced() {
    let lab = with_fixture();
    nix::unistd::mkfifo(&lab.path("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let mut reader = lab.start(&["cat", "fifo"]);
    lab.sampler("report v1.sampler -o fifo").ok();
    let mut text = String::new();
    (reader.0.stdout.take().unwrap())
        .read_to_string(&mut text)
        .unwrap();
    assert_eq!(Stacks::parse(&text).total(), TOTAL);
    assert!(lab.path("fifo").metadata().unwrap().file_type().is_fifo());
    lab.sampler("run -o /dev/null -- true").ok();
    assert_eq!(lab.files(), ["fifo", "stderr", "v1.sampler"]);
}

#[test]
fn a_failed_write_spares_the_earlier_file_and_the_other_outputs() {
    let lab = with_fixture();
    lab.sampler("report v1.sampler -o /dev/full -o p.folded")
        .exits(1)
        .says("/dev/full")
        .says("make room");
    assert_eq!(lab.stacks("p.folded").total(), TOTAL);
    lab.write("p.svg", "earlier");
    lab.shell("ulimit -f 4; $SAMPLER report v1.sampler -o p.svg")
        .exits(1)
        .says("can't write p.svg");
    assert_eq!(lab.read("p.svg"), "earlier");
    assert_eq!(lab.files(), ["p.folded", "p.svg", "v1.sampler"]);
}

#[test]
fn an_input_is_never_written_over() {
    let lab = with_fixture();
    lab.write("in.folded", "main 1\n");
    for arguments in [
        "report in.folded -o ./in.folded",
        "report v1.sampler --stats v1.sampler",
        "diff v1.sampler in.folded -o in.folded",
    ] {
        lab.sampler(arguments).exits(2).says("is an input");
    }
    assert_eq!(reported(&lab, "in.folded v1.sampler").total(), TOTAL + 1);
}

#[test]
fn a_capture_survives_a_command_that_cleans_its_folder() {
    let lab = Lab::new();
    let clean = "until rm out/p.sampler; do sleep 0.01; done; rmdir out; mkdir out";
    lab.shell(&format!(
        "mkdir out; $SAMPLER run -o out/p.svg -- sh -c '{clean}'"
    ))
    .ok();
    lab.sampler("report out/p.sampler").ok();
}
