//! What the sampler can't do, or can't prevent, is said with its cause and remedy.

use crate::lab::{Lab, sampler_path, wait_until};

const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

/// The words that run a copy of the sampler without privileges.
pub fn unprivileged_sampler(lab: &Lab) -> String {
    lab.run(&["cp", &sampler_path(), "copy"]).ok();
    format!(
        "{} ./copy",
        if nix::unistd::geteuid().is_root() {
            AS_NOBODY
        } else {
            ""
        }
    )
}

#[test]
fn a_seccomp_filter_is_named() {
    let lab = Lab::new();
    let refusing = |call: i64, rest: &str| lab.shell(&format!("./refuse {call} $SAMPLER {rest}"));
    lab.build("refuse", &[]);
    refusing(libc::SYS_ptrace, "run -- touch ran")
        .exits(1)
        .says("seccomp")
        .says("SYS_PTRACE");
    refusing(libc::SYS_perf_event_open, "run --engine perf -- touch ran")
        .exits(1)
        .says("--engine ptrace");
    assert_eq!(lab.files(), ["refuse"]);
    assert!(
        refusing(libc::SYS_ptrace, "doctor")
            .exits(1)
            .stdout
            .contains("FAIL  run: ")
    );
    assert!(
        refusing(libc::SYS_perf_event_open, "doctor")
            .ok()
            .stdout
            .contains("note  --engine perf: ")
    );
}

#[test]
fn stacks_are_whole_without_process_vm_readv() {
    let lab = Lab::new();
    let (refuse, deep) = (lab.build("refuse", &[]), lab.build("stacks/deep", &[]));
    lab.shell(&format!(
        "{refuse} {} $SAMPLER run -o out.folded -- {deep} 3 64 0.5",
        libc::SYS_process_vm_readv
    ))
    .ok();
    assert!(
        lab.stacks("out.folded")
            .count(&["main", "descend", "bottom"])
            > 25
    );
}

#[test]
fn another_tracer_is_named() {
    let lab = Lab::new();
    let target = lab.start(&["sleep", "1000"]);
    let pid = target.pid().to_string();
    assert!(
        lab.sampler(&format!("doctor -p {pid}"))
            .ok()
            .stdout
            .contains("can be traced")
    );
    let first = lab.start(&["sampler", "attach", "-p", &pid, "-o", "first.svg"]);
    wait_until("it is attached", || target.is_traced());
    let cause = format!("({}) is tracing it already", first.pid());
    lab.sampler(&format!("attach -p {pid}"))
        .exits(1)
        .says(&cause);
    assert!(
        lab.sampler(&format!("doctor -p {pid}"))
            .exits(1)
            .stdout
            .contains(&cause)
    );
}

#[test]
fn a_process_that_turns_non_dumpable_runs_on_with_a_warning() {
    let lab = Lab::new();
    let (sampler, program) = (
        unprivileged_sampler(&lab),
        lab.build("harm/not_dumpable", &[]),
    );
    assert_eq!(
        lab.shell(&format!("{sampler} run -- {program}"))
            .ok()
            .says("not dumpable")
            .stdout,
        "ok\n"
    );
}

#[test]
#[ignore = "needs root"]
fn another_users_process_and_a_setuid_program_are_explained() {
    let lab = Lab::new();
    let (sampler, mut target) = (unprivileged_sampler(&lab), lab.start(&["sleep", "1000"]));
    lab.shell(&format!("{sampler} attach -p {}", target.pid()))
        .exits(1)
        .says("another user (uid 0)");
    target.assert_untouched();
    lab.shell("cp /bin/sleep privileged && chmod u+s privileged")
        .ok();
    lab.shell(&format!("{sampler} run -- ./privileged 0.1"))
        .ok()
        .says("setuid");
}

#[test]
#[ignore = "needs libasan"]
fn leak_sanitizer_is_noticed() {
    let lab = Lab::new();
    let program = lab.build("stacks/deep", &["-fsanitize=address"]);
    lab.sampler(&format!("run -- {program} 3 64 0.2"))
        .says("detect_leaks=0");
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs a kernel that runs 32-bit programs"]
fn a_32_bit_process_runs_on_unharmed() {
    let lab = Lab::new();
    let source = crate::lab::fixture("workloads/harm/32_bit.s");
    lab.run(&[
        "cc",
        "-m32",
        "-nostdlib",
        "-static",
        source.to_str().unwrap(),
        "-o",
        "old",
    ])
    .ok();
    lab.record("-r 1000", "./old").1.says("32-bit");
}
