//! What is left out to save time, and that the profile stays true without it.

use crate::folded::Stacks;
use crate::lab::Lab;

/// The workers' running stacks. They must add up to a good part of the work that is asked for, and not
/// to much more than the kernel counts, which on a busy machine is mostly waiting for a CPU.
fn running_workers(arguments: &str, work_seconds: f64) -> Stacks {
    let lab = Lab::new();
    let program = lab.build("cost/rota", &[]);
    let (_, done) = lab.record("", &format!("{program} {arguments}"));
    assert!(lab.json("stats.json")["wake_delay_ns"].as_u64().unwrap() > 10_000_000);
    // The workers all die at once, no sooner than this. They queue for that after their own count.
    let stacks = lab.view("--mode cpu --to 6s");
    let periods = stacks.total() - stacks.count(&["main"]) + stacks.count(&["main", "worker"]);
    let (counted, runnable) = (
        periods as f64 / 100.0,
        done.stdout.trim().parse::<f64>().unwrap(),
    );
    assert!(
        (work_seconds * 0.3..runnable * 2.0 + 2.0).contains(&counted),
        "{counted} {runnable} {stacks:?}"
    );
    stacks
}

#[test]
fn workers_that_are_looked_at_in_turn_keep_their_share() {
    running_workers("threads 300 1200 3000 4", 3.0);
}

#[test]
fn runs_that_are_over_before_their_look_are_counted() {
    let lab = Lab::new();
    let program = lab.build("cost/rota", &[]);
    let (_, done) = lab.record("", &format!("{program} threads 100 50 300 4"));
    let stacks = lab.view("--mode cpu");
    let runnable = done.stdout.trim().parse::<f64>().unwrap();
    // Samples alone catch half of it.
    assert!(
        stacks.total() as f64 / 100.0 > runnable * 0.7,
        "{runnable} {stacks:?}"
    );
}

#[test]
fn a_process_that_wakes_among_many_idle_ones_is_counted() {
    let stacks = running_workers("processes 200 8000 30000 4", 1.7);
    assert!(stacks.count(&["worker", "serve"]) > 0, "{stacks:?}");
}

#[test]
fn threads_that_share_cpus_are_stopped_as_often_as_they_run() {
    let lab = Lab::new();
    let program = lab.build("cost/spinners", &[]);
    let (stacks, _) = lab.record("", &format!("taskset -c 0 {program} 16 2"));
    let (spinning, stops) = (
        stacks.count(&["spin"]),
        lab.json("stats.json")["stops"].as_u64(),
    );
    assert!(
        spinning > 2000 && stops.unwrap() < spinning / 6,
        "{spinning} {stops:?}"
    );
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_thread_that_makes_no_call_can_still_sleep_in_a_page_fault() {
    let lab = Lab::new();
    lab.record("", &lab.build("stacks/page_wait", &[]));
    let [running, waiting] =
        ["cpu", "blocked"].map(|mode| lab.view(&format!("--mode {mode}")).count(&["touch"]));
    assert!(running * 4 < waiting, "{running} {waiting}");
}

#[test]
fn a_lone_thread_that_only_computes_is_still_seen_to_lose_its_cpu() {
    let lab = Lab::new();
    let (stacks, done) = lab.record("", &lab.build("cost/crowded_out", &[]));
    let truth = done.stdout.trim().parse::<f64>().unwrap() * 100.0;
    let queued = lab.view("--mode queued").count(&["compute"]) as f64;
    assert!(stacks.count(&["compute"]) > 100, "{stacks:?}");
    assert!(
        (truth * 0.6..truth * 1.4 + 10.0).contains(&queued),
        "{queued} {truth}"
    );
}
