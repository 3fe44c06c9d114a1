//! A profiled program behaves as it does unprofiled. Each workload judges itself.

use std::time::Duration;

use nix::sys::signal::Signal::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM};

use crate::lab::{FP, Lab, NO_FP, status_field, wait_until};

const WAITS: [&str; 4] = [
    "timed_waits",
    "busy_event_loop",
    "ignored_signals",
    "handled_signals",
];

pub fn assert_undisturbed(workloads: &[&str], flag: &str, options: &str) {
    let lab = Lab::new();
    for name in workloads {
        let (_, done) = lab.record(options, &lab.build(&format!("harm/{name}"), &[flag]));
        assert!(done.stdout.starts_with("ok"), "{name}: {}", done.stdout);
    }
}

#[test]
fn waits_neither_fail_nor_change_their_length() {
    assert_undisturbed(&WAITS, NO_FP, "-r 1000");
    assert_undisturbed(&WAITS[..2], FP, "-r 1000 --suspend always");
}

#[test]
fn signals_and_job_control_are_unchanged() {
    assert_undisturbed(
        &["job_control", "rt_signals", "own_sigtrap"],
        NO_FP,
        "-r 1000",
    );
}

#[test]
fn every_kind_of_birth_and_death_is_survived() {
    let workloads = [
        "thread_storm",
        "fork_storm",
        "exec_from_thread",
        "leader_exits_first",
        "slow_vfork",
    ];
    assert_undisturbed(&workloads, NO_FP, "-r 1000");
}

#[test]
fn transfers_are_whole_with_and_without_the_guard() {
    let workloads = [
        "big_writes",
        "big_reads",
        "uring_wait",
        "exit_during_write",
        "idle_while_forking",
    ];
    assert_undisturbed(&workloads, NO_FP, "-r 1000");
    assert_undisturbed(&workloads[..2], NO_FP, "-r 1000 --guard-calls");
    // No tick is to see the write.
    assert_undisturbed(&["starved_write"], NO_FP, "-r 1");
    assert_undisturbed(&["timed_waits"], NO_FP, "-r 1000 --guard-calls");
}

#[test]
fn transfers_are_whole_under_a_seccomp_filter() {
    let lab = Lab::new();
    let filter = lab.build("harm/allow_all", &[]);
    for name in ["harm/big_writes", "harm/big_reads"] {
        let command = format!("{filter} {}", lab.build(name, &[]));
        let (stacks, _) = lab.record("-r 5000 --guard-calls", &command);
        assert!(stacks.count(&["main"]) > 500, "{stacks:?}");
    }
}

#[test]
fn calls_that_no_manual_lists_do_not_fail() {
    assert_undisturbed(&["constant_timeout", "big_fallocate"], NO_FP, "-r 1000");
}

#[test]
#[ignore = "needs root and FUSE"]
fn calls_on_fuse_do_not_fail() {
    assert_undisturbed(&["fuse_stat"], NO_FP, "-r 1000");
}

#[test]
fn the_end_of_a_child_wakes_no_event_loop() {
    assert_undisturbed(&["loops_with_children"], NO_FP, "-r 1000");
}

/// The first transfer of a thread that has just made many calls is the one that can be cut.
#[test]
fn a_thread_that_is_not_guarded_is_cut_at_most_once() {
    let lab = Lab::new();
    let program = lab.build("harm/late_transfers", &[]);
    for kind in ["write", "writev", "send", "sendfile", "tcp"] {
        let done = lab.sampler(&format!(
            "run -q -r 1000 -o out.folded -- {program} {kind} 6"
        ));
        let is_reported = done.stdout.starts_with("FAIL 1 of") && done.stderr.contains("stop cut");
        let is_whole = done.status.success() && done.stderr.is_empty();
        assert!(is_whole || is_reported, "{}{}", done.stdout, done.stderr);
    }
}

#[test]
fn a_write_that_is_under_way_is_sampled_without_a_stop() {
    let lab = Lab::new();
    let mut target = lab.start_ready(&[&lab.build("harm/endless_write", &[])]);
    let stacks = lab.attach(&target, "-d 0.3 -r 1000 --no-children");
    assert!(stacks.count(&["main", "write"]) > 150, "{stacks:?}");
    assert_eq!(lab.json("stats.json")["stops"], 0);
    target.assert_untouched();
}

#[test]
fn a_read_that_gathers_bytes_is_left_alone() {
    for options in ["", "--suspend always"] {
        assert_undisturbed(&["gathering_reads"], NO_FP, options);
    }
}

#[test]
#[ignore = "needs root"]
fn the_first_process_of_a_container_can_crash_and_cannot_stop_itself() {
    let lab = Lab::new();
    lab.write("crash.c", "int main(void) { return *(volatile int *)0; }");
    lab.shell("cc crash.c -o crash").ok();
    let run = "$SAMPLER run -- unshare --pid --fork --kill-child";
    let done = lab.shell(&format!(
        "ulimit -c 0; {run} ./crash; echo $?; {run} sh -c 'kill -STOP 1; echo on'"
    ));
    assert_eq!(done.stdout, "139\non\n", "{}", done.stderr);
}

#[test]
fn a_command_may_signal_its_own_group() {
    let lab = Lab::new();
    let script = "trap : ALRM RTMIN; kill -ALRM 0; kill -RTMIN 0; exit 7";
    lab.run(&["sampler", "run", "--", "bash", "-c", script])
        .exits(7)
        .says("Wrote");
}

#[test]
fn a_cut_that_cannot_be_prevented_is_reported_even_when_quiet() {
    let lab = Lab::new();
    let program = lab.build("harm/endless_write", &[]);
    lab.sampler(&format!("run -q --stats stats.json -- {program} SIGWINCH"))
        .exits(1)
        .says("ignored signal, which wakes only a traced thread, cut a call of write short");
    assert_eq!(lab.json("stats.json")["cut_transfers"], 1);
}

#[test]
fn a_transfer_that_would_be_short_anyway_is_not_reported() {
    let lab = Lab::new();
    let program = lab.build("harm/endless_write", &[]);
    for signal in ["SIGTERM", "SIGSTOP"] {
        let done = lab.sampler(&format!("run -q -- {program} {signal}"));
        assert_eq!((done.status.success(), &*done.stderr), (false, ""));
    }
}

#[test]
fn attaching_and_leaving_in_the_middle_of_waits_changes_none() {
    let lab = Lab::new();
    let mut target = lab.start(&[&lab.build("harm/timed_waits", &[FP])]);
    wait_until("it has threads", || target.threads().len() > 1);
    assert!(lab.attach(&target, "-d 0.3").count(&["waiter"]) > 0);
    assert!(target.wait().success(), "{}", target.line());
}

#[test]
fn however_the_sampler_ends_the_target_lives_on() {
    let (lab, mut random) = (Lab::new(), fastrand::Rng::with_seed(1));
    let mut target = lab.start_ready(&[&lab.build("cost/crowd", &[]), "10", "10", "600"]);
    let pid = target.pid().to_string();
    for signal in [SIGKILL, SIGINT, SIGTERM, SIGHUP].repeat(4) {
        let mut sampler = lab.start(&[
            "sampler",
            "attach",
            "-p",
            &pid,
            "-r",
            "2000",
            "-o",
            "out.folded",
        ]);
        wait_until("it is attached", || target.is_traced());
        std::thread::sleep(Duration::from_micros(random.u64(..50_000)));
        sampler.signal(signal);
        assert_eq!(
            sampler.wait().success(),
            signal != SIGKILL,
            "{}",
            lab.read("stderr")
        );
        target.assert_untouched();
        assert_eq!(
            std::fs::remove_file(lab.path("out.folded")).is_ok(),
            signal != SIGKILL
        );
    }
    lab.shell(&format!("ulimit -f 1; $SAMPLER attach -p {pid} -r 2000"))
        .exits(1)
        .says("make room");
    target.assert_untouched();
    lab.shell(&format!("$SAMPLER attach -p {pid} -d 0.2 -o - 2>&1 | true"))
        .ok();
    target.assert_untouched();
}

#[test]
fn a_command_outlives_a_killed_sampler() {
    let lab = Lab::new();
    let script = "echo; while [ ! -e end ]; do sleep 0.01; done; echo alive";
    let mut sampler = lab.start_ready(&["sampler", "run", "-r", "2000", "--", "sh", "-c", script]);
    sampler.signal(SIGKILL);
    sampler.wait();
    lab.write("end", "");
    assert_eq!(sampler.line(), "alive\n");
}

#[test]
fn a_daemon_is_left_running() {
    let lab = Lab::new();
    let script = "(while [ ! -e end ]; do sleep 0.01; done; echo alive) & sleep 0.1";
    let mut sampler = lab.start(&["sampler", "run", "--", "sh", "-c", script]);
    assert!(sampler.wait().success());
    lab.write("end", "");
    assert_eq!(sampler.line(), "alive\n");
}

#[test]
fn a_stopped_process_stays_stopped() {
    let lab = Lab::new();
    let mut target = lab.start_ready(&[&lab.build("cost/crowd", &[]), "2", "0", "600"]);
    target.signal(SIGSTOP);
    let is_stopped = || {
        target
            .threads()
            .into_iter()
            .all(|tid| status_field(tid, "State") == "T")
    };
    wait_until("it stops", is_stopped);
    let stacks = lab.attach(&target, "-d 0.3");
    assert_eq!(stacks.count(&["[stopped]"]), 90, "{stacks:?}");
    wait_until("it is stopped again", is_stopped);
    target.signal(SIGCONT);
    target.assert_untouched();
}

#[test]
fn a_signal_for_the_sampler_reaches_the_command_once() {
    let lab = Lab::new();
    let counter = lab.build("harm/counts_signals", &[]);
    for signal in [SIGTERM, SIGHUP] {
        let mut sampler = lab.start_ready(&["sampler", "run", "-o", "out.folded", "--", &counter]);
        sampler.signal(signal);
        assert_eq!(
            (sampler.line().as_str(), sampler.wait().code()),
            ("signals: 1\n", Some(5))
        );
        assert!(lab.stacks("out.folded").count(&["main"]) > 0);
    }
}

#[test]
fn the_command_inherits_what_the_sampler_was_given() {
    let lab = Lab::new();
    let probes = [
        "grep -hE 'Sig(Blk|Ign)|open files' /proc/self/status /proc/self/limits",
        "ls /proc/self/fd",
        "env",
    ];
    for setup in [
        "",
        "trap '' HUP PIPE INT XFSZ USR1;",
        "ulimit -Sn 256; exec 7</dev/null <&-;",
    ] {
        for probe in probes {
            let [bare, under] = ["", "$SAMPLER run --"]
                .map(|wrapper| lab.shell(&format!("{setup} {wrapper} {probe}")));
            assert_eq!(bare.ok().stdout, under.ok().stdout, "{setup}");
        }
    }
}

#[test]
fn a_low_limit_on_open_files_loses_no_thread() {
    let lab = Lab::new();
    let target = lab.start_ready(&[&lab.build("cost/crowd", &[]), "300", "10", "600"]);
    lab.shell(&format!(
        "ulimit -n 64; $SAMPLER attach -p {} -d 1 -o out.folded",
        target.pid()
    ))
    .ok();
    let stacks = lab.stacks("out.folded");
    assert!(
        stacks.total() == 31_100 && stacks.count(&["parked"]) > 20_000,
        "{stacks:?}"
    );
}

#[test]
fn under_overload_the_counts_still_add_up() {
    let lab = Lab::new();
    let target = lab.start_ready(&[&lab.build("cost/crowd", &[]), "200", "0", "600"]);
    assert_eq!(
        lab.attach(&target, "-d 0.5 -r 10000 --suspend always")
            .total(),
        201 * 5000
    );
    assert!(
        lab.json("stats.json")["warnings"]
            .to_string()
            .contains("ticks were missed")
    );
}
