//! `--engine perf`: the same profile, with no stop.

use nix::sys::signal::Signal::{SIGCONT, SIGINT, SIGSTOP, SIGUSR1};
use nix::unistd::{SysconfVar, sysconf};

use crate::harm::assert_undisturbed;
use crate::lab::{FP, Lab, status_field, wait_until};
use crate::refusals::unprivileged_sampler;

#[test]
#[ignore = "needs perf_event"]
fn both_engines_find_the_known_shares() {
    let lab = Lab::new();
    for workload in ["shares", "twins"] {
        let program = lab.build(&format!("stacks/{workload}"), &[FP]);
        for engine in ["ptrace", "perf"] {
            let (stacks, done) = lab.record(
                &format!("-r 500 --engine {engine}"),
                &format!("{program} 2"),
            );
            assert!(
                stacks.share_error(&done.stdout) < 0.08 + lab.missed_share(),
                "{engine}: {stacks:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs perf_event"]
fn no_thread_is_stopped_and_each_adds_up_to_its_life() {
    let lab = Lab::new();
    let target = lab.start_ready(&[&lab.build("cost/crowd", &[FP]), "10", "10", "600"]);
    let stacks = lab.attach(&target, "-d 1 --engine perf");
    assert!(
        stacks.total() == 2100 && stacks.count(&["main", "busy"]) > 70,
        "{stacks:?}"
    );
    assert_eq!(lab.json("stats.json")["stops"], 0);
    assert_undisturbed(
        &["own_ptrace", "big_reads", "exec_from_thread"],
        FP,
        "-r 1000 --engine perf",
    );
}

#[test]
#[ignore = "needs perf_event"]
fn a_program_that_perf_may_not_sample_is_counted_and_explained() {
    let lab = Lab::new();
    lab.shell("install -m 111 /bin/sleep unreadable").ok();
    let sampler = unprivileged_sampler(&lab);
    let done = lab.shell(&format!(
        "{sampler} run --engine perf -o out.folded -- ./unreadable 2"
    ));
    done.ok().says("perf can't sample it");
    assert!(lab.stacks("out.folded").total() > 100);
}

#[test]
#[ignore = "needs perf_event"]
fn time_in_the_kernel_is_counted_without_privileges() {
    let lab = Lab::new();
    let command = "timeout 1 dd if=/dev/urandom of=/dev/null bs=8M";
    lab.shell(&format!(
        "{} run --engine perf -o out.folded -- {command}",
        unprivileged_sampler(&lab)
    ))
    .exits(124);
    let stacks = lab.stacks("out.folded");
    assert!(
        stacks.count(&["dd"]) > 70 && stacks.broken() < 20,
        "{stacks:?}"
    );
}

#[test]
#[ignore = "needs perf_event"]
fn an_overflowing_ring_is_counted_and_the_remedy_named() {
    let lab = Lab::new();
    let target = lab.start_ready(&[&lab.build("cost/crowd", &[]), "0", "0", "600"]);
    let script = format!(
        "exec $SAMPLER attach -p {} --engine perf -r 2000 --ring-pages 1 -o out.folded --stats stats.json",
        target.pid()
    );
    let mut sampler = lab.start(&["sh", "-c", &script]);
    wait_until("it records", || lab.path("out.sampler").exists());
    sampler.signal(SIGSTOP);
    wait_until("it has stopped", || {
        status_field(sampler.pid(), "State") == "T"
    });
    std::thread::sleep(std::time::Duration::from_millis(300));
    sampler.signal(SIGCONT);
    wait_until("the loss is in the capture", || {
        lab.sampler("report out.sampler -o -")
            .stderr
            .contains("raise --ring-pages")
    });
    sampler.signal(SIGINT);
    assert!(sampler.wait().success());
    let rings = lab.json("stats.json")["rings"].as_array().unwrap().clone();
    assert!(rings.iter().any(
        |ring| ring["lost_records"].as_u64() > Some(0) && ring["peak_bytes"].as_u64() > Some(0)
    ));
}

#[test]
#[ignore = "needs perf_event"]
fn a_ring_beyond_the_locked_memory_limit_is_explained() {
    let lab = Lab::new();
    let script = format!(
        "ulimit -l 64; {} run --engine perf --ring-pages 16384 -- true",
        unprivileged_sampler(&lab)
    );
    lab.shell(&script).exits(1).says("locked-memory limit");
}

#[test]
#[ignore = "needs perf_event"]
fn ended_threads_give_their_events_back_and_lost_births_are_found() {
    change_shifts(false);
}

#[test]
#[ignore = "needs perf_event"]
fn threads_whose_exits_were_lost_give_their_events_back() {
    change_shifts(true);
}

fn change_shifts(loses_exits: bool) {
    let lab = Lab::new();
    let mut target = lab.start_ready(&[&lab.build("cost/shifts", &[])]);
    let line = format!(
        "sampler attach --engine perf --ring-pages 1 -r 1000 --stats stats.json -o out.folded -p {}",
        target.pid()
    );
    let mut sampler = lab.start(&Vec::from_iter(line.split(' ')));
    let count = |pid: i32, wanted: &str| {
        let entries = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
        let links = entries.flat_map(|it| std::fs::read_link(it.unwrap().path()));
        links
            .filter(|it| it.to_string_lossy().contains(wanted))
            .count()
    };
    // On each CPU there is one for the ring, and one for each thread.
    let cpus = sysconf(SysconfVar::_NPROCESSORS_ONLN).unwrap().unwrap() as usize;
    let events = || count(sampler.pid(), "perf_event") / cpus;
    wait_until("the events are open", || events() == 52);
    // The rings overflow while nobody reads them.
    if loses_exits {
        sampler.signal(SIGSTOP);
    }
    target.signal(SIGUSR1);
    target.line();
    sampler.signal(SIGCONT);
    wait_until("the events are closed", || events() == 2);
    sampler.signal(SIGSTOP);
    target.signal(SIGUSR1);
    target.line();
    sampler.signal(SIGCONT);
    wait_until("the new threads are found", || {
        count(sampler.pid(), "schedstat") >= 52
    });
    sampler.signal(SIGINT);
    assert!(sampler.wait().success());
    assert!(lab.stacks("out.folded").count(&["later_shift"]) >= 51);
    let stats = lab.json("stats.json");
    assert_eq!([&stats["processes"], &stats["threads"]], [2, 102]);
}

#[test]
#[ignore = "needs perf_event and namespaces"]
fn a_container_whose_clock_is_behind_is_recorded() {
    let lab = Lab::new();
    let program = lab.build("names/coroutine", &[]);
    lab.shell(&format!(
        "unshare --time --monotonic -5 --fork $SAMPLER run --engine perf -o a.folded -- {program}"
    ))
    .ok();
    assert!(lab.stacks("a.folded").count(&["step"]) > 30);
}

#[test]
#[ignore = "needs perf_event"]
fn processes_that_are_shorter_than_a_period_have_stacks_from_all_their_life() {
    let lab = Lab::new();
    lab.build("stacks/brief", &[]);
    lab.write("script", "for run in $(seq 400); do ./brief; done");
    let (stacks, _) = lab.record("--engine perf", "sh script");
    let [first, second] = ["first_half", "second_half"].map(|it| stacks.count(&[it]));
    assert!(
        first + second > 150 && first < 3 * second && second < 3 * first,
        "{first}, {second}"
    );
}
