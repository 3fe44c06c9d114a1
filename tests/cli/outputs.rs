//! Where outputs can go: standard output, pipes, links and devices.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;

use crate::capture::{reported, with_fixture};
use nix::sys::signal::Signal;

use crate::folded::Stacks;
use crate::lab::{Lab, Running, wait_until};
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
        command
            .stdout(std::io::pipe().unwrap().1)
            .stderr(fs::File::create(lab.path("errors")).unwrap());
        assert!(
            Running(command.spawn().unwrap()).wait().success(),
            "{start}"
        );
        assert_eq!(lab.read("errors"), "");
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
    let lines = std::iter::repeat_with(|| reader.line());
    let text: String = lines.take_while(|line| !line.is_empty()).collect();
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

#[test]
fn a_signal_during_a_write_leaves_no_temporary_file() {
    let lab = Lab::new();
    let lines = (0..150_000).map(|it| format!("main;f{};g{it} 1\n", it % 500));
    lab.write("in.folded", String::from_iter(lines));
    let is_writing = || {
        let mut files = lab.files().into_iter();
        files.any(|name| name.starts_with(".sampler-"))
    };
    for (command, signal) in [
        ("report", Signal::SIGINT),
        ("diff in.folded", Signal::SIGINT),
        ("report", Signal::SIGTERM),
    ] {
        let line = format!("sampler {command} in.folded -o out.svg");
        // A try counts if the sampler is stopped while its temporary file exists.
        wait_until("a write is caught", || {
            let mut sampler = lab.start(&Vec::from_iter(line.split(' ')));
            wait_until("it writes", || is_writing() || lab.path("out.svg").exists());
            sampler.signal(Signal::SIGSTOP);
            let is_caught = is_writing();
            sampler.signal(signal);
            sampler.signal(Signal::SIGCONT);
            let status = sampler.wait();
            assert!(!is_writing());
            let is_finished = fs::remove_file(lab.path("out.svg")).is_ok();
            assert!(
                is_finished || status.signal() == Some(signal as i32),
                "{status}"
            );
            is_caught && !is_finished
        });
    }
}
