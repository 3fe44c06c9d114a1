//! What is left out to save time, and that the profile stays true without it.

use crate::lab::{Lab, Stacks};

/// The seconds that the profile gives the workers for running, over those that the kernel does.
fn running_over_truth(lab: &Lab, arguments: &str) -> (f64, Stacks) {
    let program = lab.build("cost/rota", &[]);
    let (_, done) = lab.record("", &format!("{program} {arguments}"));
    assert!(lab.json("stats.json")["wake_delay_ns"].as_u64().unwrap() > 10_000_000);
    let stacks = lab.view("--mode cpu");
    let counted = stacks.total() - stacks.count(&["main"]) + stacks.count(&["main", "worker"]);
    let truth: f64 = done.stdout.trim().parse().unwrap();
    (counted as f64 / 100.0 / truth, stacks)
}

#[test]
fn workers_that_are_looked_at_in_turn_keep_their_share_and_their_stacks() {
    let (ratio, stacks) = running_over_truth(&Lab::new(), "threads 300 500 1000 4");
    assert!((0.5..2.0).contains(&ratio), "{ratio} {stacks:?}");
    assert!(stacks.count(&["worker"]) > 0, "{stacks:?}");
}

#[test]
fn a_process_that_wakes_among_many_idle_ones_is_counted() {
    let (ratio, stacks) = running_over_truth(&Lab::new(), "processes 200 8000 30000 4");
    assert!((0.6..1.6).contains(&ratio), "{ratio} {stacks:?}");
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
