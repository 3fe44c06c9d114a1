//! What decides when a job ends: steps, sleeps, hot functions and too few CPUs.

use crate::folded::Stacks;
use crate::lab::Lab;
use crate::waits::{assert_finds, record_script};

#[test]
fn the_critical_path_of_a_build_follows_its_dependencies() {
    let lab = Lab::new();
    lab.build("waits/step", &[]);
    let script =
        "./step beside 0.9 sleep & (./step first 0.8 sleep; ./step second 0.8 sleep) & wait
        ./step last 0.4 sleep";
    record_script(&lab, "--critical-path --group-by command", script);
    let stacks = lab.stacks("out.folded");
    let time = |step: &str| stacks.count(&["sh script", &format!("step {step} sleep"), "download"]);
    assert!(
        time("first 0.8") > 60 && time("second 0.8") > 60 && time("last 0.4") > 25,
        "{stacks:?}"
    );
    // A late tick can show the shell waiting already, and its second child not yet.
    assert!(time("beside 0.9") <= 3, "{stacks:?}");
    let elapsed = lab.json("stats.json")["duration_ns"].as_u64().unwrap() / 10_000_000;
    assert!(
        stacks.total().abs_diff(elapsed) <= 10,
        "{elapsed}: {stacks:?}"
    );
}

#[test]
fn time_in_many_processes_is_not_put_down_to_one() {
    let lab = Lab::new();
    lab.build("waits/step", &[]);
    record_script(
        &lab,
        "",
        "for i in 1 2 3 4 5 6 7 8; do ./step $i 0.2 sleep; done",
    );
    assert_finds(&lab, "sleep", "through 8 processes, waits");
    let stats = lab.json("stats.json");
    assert!(stats["processes"] == 9 && stats["threads"] == 9, "{stats}");
}

#[test]
fn sleeps_that_are_long_only_together_are_a_finding() {
    let lab = Lab::new();
    let tests =
        String::from_iter((0..20).map(|it| format!("void test{it}() {{ usleep(60000); }}")));
    let calls = String::from_iter((0..20).map(|it| format!("test{it}();")));
    let source = format!("#include <unistd.h>\n{tests} int main() {{ {calls} }}");
    lab.write("suite.c", source);
    lab.run(&["cc", "suite.c", "-o", "suite"]).ok();
    lab.record("", "./suite");
    assert_finds(&lab, "sleep", " functions, of which test");
}

#[test]
fn a_futex_that_times_out_holds_up_a_job() {
    let lab = Lab::new();
    lab.write(
        "ready.c",
        "#include <semaphore.h>\n#include <time.h>\nsem_t ready;
        void await_ready() { sem_timedwait(&ready, &(struct timespec){time(0) + 2}); }
        int main() { sem_init(&ready, 0, 0); await_ready(); }",
    );
    lab.run(&["cc", "-pthread", "ready.c", "-o", "ready"]).ok();
    lab.record("", "./ready");
    assert_finds(&lab, "sleep", "in await_ready, on futex");
}

#[test]
fn waiting_for_a_cpu_is_told_from_running() {
    let lab = Lab::new();
    let (stacks, done) = lab.record("--mode cpu", &lab.build("waits/starved", &[]));
    let [on_cpu, queued] = ["oncpu", "queued"].map(|mode| {
        let done = lab
            .sampler(&format!("report out.sampler --mode {mode} -o -"))
            .ok();
        Stacks::parse(&done.stdout).total()
    });
    assert_eq!(on_cpu + queued, stacks.total());
    // Time for which the sampler or a hypervisor holds a thread is in neither of the kernel's counts.
    let truth = (done.stdout.trim().parse::<f64>().unwrap() * 100.0) as u64;
    assert!(
        on_cpu * 10 > truth * 8 && queued > on_cpu,
        "{on_cpu} {queued} {truth}"
    );
    assert_finds(&lab, "too_few_cpus", "1 CPU");
    let text = lab.sampler("report out.sampler -f text").ok().stdout;
    assert!(text.contains("[waiting for CPU]") && !lab.read("out.folded").contains("CPU]"));
}

#[test]
#[ignore = "needs root and a writable cgroup hierarchy"]
fn a_cgroup_quota_is_named() {
    let lab = Lab::new();
    let (hierarchy, limit) = match std::fs::exists("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").unwrap() {
        true => ("/sys/fs/cgroup/cpu", "echo 25000 >$G/cpu.cfs_quota_us"),
        false => (
            "/sys/fs/cgroup",
            "echo +cpu >$G/../cgroup.subtree_control; echo 25000 >$G/cpu.max",
        ),
    };
    let group = format!("{hierarchy}/sampler-quota-{}", std::process::id());
    lab.build("waits/step", &[]);
    let script = format!(
        "set -e; G={group}; mkdir $G; {limit}; echo $$ >$G/cgroup.procs; exec ./step one 2"
    );
    record_script(&lab, "", &script);
    std::fs::remove_dir(&group).unwrap();
    assert_finds(
        &lab,
        "too_few_cpus",
        &format!("the quota of {group} is 0.25 CPUs"),
    );
}
