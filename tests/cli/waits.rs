//! Who is waited for: links, deadlocks across processes and their findings.

use serde_json::Value;

use crate::folded::Stacks;
use crate::lab::{Lab, Running, fixture, wait_until};

const PIPELINE: &str = "./stage source | ./stage filter | ./stage sink";

/// Most of the waiter's blocked time reaches these frames. Being held by the sampler, or waiting for
/// a CPU, counts as running.
#[track_caller]
fn assert_reaches(lab: &Lab, chain: &[&str]) -> Stacks {
    assert_share_reaches(lab, chain, 60)
}

#[track_caller]
fn assert_share_reaches(lab: &Lab, chain: &[&str], percent: u64) -> Stacks {
    let done = lab.sampler("report out.sampler --blame --mode blocked -o -");
    let stacks = Stacks::parse(&done.ok().stdout);
    let (waiting, charged) = (stacks.count(&chain[..1]), stacks.count(chain));
    assert!(
        waiting > 30 && charged * 100 > waiting * percent,
        "{chain:?}: {stacks:?}"
    );
    stacks
}

/// On a busy machine one about CPUs may come first.
#[track_caller]
pub fn assert_finds(lab: &Lab, kind: &str, words: &str) {
    let findings = &lab.json("stats.json")["findings"];
    let is_it = |it: &Value| it["kind"] == kind && it["text"].as_str().unwrap().contains(words);
    assert!(findings.as_array().unwrap().iter().any(is_it), "{findings}");
}

pub fn record_script(lab: &Lab, options: &str, script: &str) {
    lab.write("script", script);
    lab.record(options, "sh script");
}

/// Dumps until every thread is blocked.
fn dump(lab: &Lab, target: &Running) -> Value {
    let mut json = Value::Null;
    wait_until("all threads wait", || {
        let done = lab
            .sampler(&format!("dump -p {} --json", target.pid()))
            .ok();
        json = serde_json::from_str(&done.stdout).unwrap();
        json["processes"].as_array().unwrap().len() == 2 && !done.stdout.contains("\"running\"")
    });
    json
}

#[test]
fn both_ends_of_a_pipeline_lead_to_its_slow_stage() {
    let lab = Lab::new();
    lab.build("waits/stage", &[]);
    record_script(&lab, "", PIPELINE);
    assert_reaches(&lab, &["produce", "[pipe read by stage filter]", "filter"]);
    assert_reaches(
        &lab,
        &["consume", "[pipe written by stage filter]", "filter"],
    );
    assert_finds(&lab, "stage", "`stage filter`, which spends");
    let plain = lab.stacks("out.folded");
    lab.sampler("report out.sampler --blame -o blamed.folded -o p.svg")
        .ok();
    assert_eq!(lab.stacks("blamed.folded").total(), plain.total());
    assert_eq!(plain.count(&["produce", "filter"]), 0);
    let again = lab.sampler("report blamed.folded --mode blocked -o -").ok();
    assert!(Stacks::parse(&again.stdout).count(&["consume", "compress_block"]) > 0);

    lab.sampler("report out.sampler -o p.svg -o p.txt").ok();
    assert!(
        lab.read("p.svg")
            .contains("; read pipe written by stage filter")
    );
    let text = lab.read("p.txt");
    let totals = text
        .split("by total time")
        .nth(1)
        .unwrap()
        .split("Top waits")
        .next();
    assert!(!totals.unwrap().contains("_start"), "{text}");
    for words in [
        "stage: write pipe read by stage filter",
        "in produce < main",
        "  stage sink\n",
    ] {
        assert!(text.contains(words), "{words}: {text}");
    }
    assert!(text.contains(&format!("of {} threads", lab.json("stats.json")["threads"])));
}

#[test]
fn a_fifo_is_followed_as_a_pipe_is() {
    let lab = Lab::new();
    lab.build("waits/stage", &[]);
    let script = "mkfifo fifo; ./stage sink <fifo & ./stage source | ./stage filter >fifo; wait";
    record_script(&lab, "", script);
    assert_reaches(
        &lab,
        &["consume", "[pipe written by stage filter]", "filter"],
    );
}

#[test]
fn a_client_leads_to_its_server_and_not_to_a_bystander() {
    let lab = Lab::new();
    let service = lab.build("waits/service", &[]);
    for how in ["tcp read", "tcp epoll", "unix poll"] {
        lab.record("", &format!("{service} {how}"));
        // Other tests lengthen the kernel's table of TCP sockets, until the budget for listing it runs out.
        let percent = if how.starts_with("tcp") { 25 } else { 60 };
        let stacks = assert_share_reaches(&lab, &["ask_server", "slow_query"], percent);
        assert_eq!(stacks.count(&["ask_server", "vacuum"]), 0, "{how}");
        assert_finds(&lab, "peer", "slow_query");
    }
}

#[test]
fn a_chain_goes_through_the_thread_that_answers_also_after_attach() {
    let lab = Lab::new();
    let mut target = lab.start_ready(&[&lab.build("waits/threaded", &[]), "100000"]);
    lab.attach(&target, "-d 2");
    let lock = "[lock table_lock held by threaded]";
    let stacks = assert_reaches(&lab, &["ask_server", "update_row", lock, "write_to_disk"]);
    assert_eq!(stacks.count(&["ask_server", "vacuum"]), 0, "{stacks:?}");
    target.assert_untouched();
}

#[test]
fn a_connection_is_found_among_hundreds() {
    let lab = Lab::new();
    let target = lab.start_ready(&[&lab.build("waits/connections", &[]), "600"]);
    lab.attach(&target, "-d 3");
    assert_reaches(&lab, &["ask_server", "slow_query"]);
}

#[test]
fn a_file_lock_leads_to_its_holder() {
    let lab = Lab::new();
    let program = lab.build("waits/file_lock", &[]);
    for kind in ["flock", "fcntl", "ofd"] {
        lab.record("", &format!("{program} {kind}"));
        assert_reaches(&lab, &["take_turn", "migrate"]);
        assert_finds(&lab, "lock", "jobs.lock");
    }
}

#[test]
fn a_wait_with_no_owner_leads_to_its_waker() {
    let lab = Lab::new();
    let program = lab.build("waits/handoff", &[]);
    for kind in ["futex", "condvar"] {
        lab.record("", &format!("{program} {kind}"));
        let stacks = assert_reaches(&lab, &["await_item", "producer"]);
        assert!(
            stacks.count(&["await_item", "bystander"]) <= 10,
            "{stacks:?}"
        );
    }
    let text = lab.sampler("report out.sampler -f text").ok().stdout;
    assert!(
        text.contains("futex item_ready ") && !text.contains("item_ready+"),
        "{text}"
    );
}

#[test]
fn a_rust_lock_leads_to_its_holder_from_the_users_own_code() {
    let lab = Lab::new();
    let source = fixture("workloads/waits/cache.rs");
    lab.run(&[
        "rustc",
        "-O",
        "-g",
        "--edition=2021",
        source.to_str().unwrap(),
    ])
    .ok();
    lab.record("", "./cache");
    assert_finds(&lab, "lock", "load_from_disk");
    let text = lab.sampler("report out.sampler -f text").ok().stdout;
    assert!(text.contains("in cache::look_up <"), "{text}");
}

#[test]
fn a_pool_that_only_its_timer_wakes_is_no_news() {
    let lab = Lab::new();
    lab.record("", &lab.build("waits/timers", &[]));
    let text = lab.sampler("report out.sampler -f text").ok().stdout;
    let (before, after) = text.split_once("Idle threads and timers").unwrap();
    let top_waits = before.split_once("Top waits").map_or("", |it| it.1);
    assert!(
        !top_waits.contains("await_timer") && after.contains("await_timer"),
        "{text}"
    );
    assert!(
        !lab.json("stats.json")["findings"]
            .to_string()
            .contains("await_timer")
    );
}

#[test]
fn only_waits_that_nothing_else_can_end_are_a_deadlock() {
    let lab = Lab::new();
    let (stuck, full_pipe) = (
        lab.build("waits/stuck", &[]),
        lab.build("waits/full_pipe", &[]),
    );
    for (words, deadlocks) in [
        (&[&stuck, "locks"][..], 1),
        (&[&stuck, "forgotten"], 1),
        (&[&stuck, "flooded"], 1),
        (&[&stuck, "idle"], 0),
        (&[&stuck, "timed"], 0),
        (&[&full_pipe], 1),
        (&[&full_pipe, "drained"], 0),
    ] {
        let mut target = match words[0] == stuck {
            true => lab.start_ready(words),
            false => lab.start(words),
        };
        let json = dump(&lab, &target);
        assert_eq!(
            json["deadlocks"].as_array().unwrap().len(),
            deadlocks,
            "{words:?}: {json}"
        );
        let [parent, child] = [0, 1].map(|it| &json["processes"][it]);
        let parties = child["threads"][0]["waits_for"].as_array().unwrap();
        assert!(
            parties.iter().any(|it| it["pid"] == parent["pid"]),
            "{words:?}: {json}"
        );
        target.assert_untouched();
    }
}

#[test]
fn a_job_that_hangs_throughout_gets_its_answer() {
    let lab = Lab::new();
    let target = lab.start_ready(&[&lab.build("waits/stuck", &[]), "locks"]);
    dump(&lab, &target);
    lab.attach(&target, "-d 0.5");
    assert_finds(&lab, "deadlock", "a.lock");
    let text = lab.sampler("report out.sampler -f text").ok().stdout;
    assert!(
        text.contains("Top waits") && !text.contains("[idle]"),
        "{text}"
    );

    let target = lab.start(&["sh", "-c", "(sleep 1000 &) | cat"]);
    dump(&lab, &target);
    lab.attach(&target, "-d 1");
    assert_finds(&lab, "hang", "pipe written by sleep (");
    assert_finds(
        &lab,
        "hang",
        &format!("sampler attach --pid {},", target.pid()),
    );
    let text = lab
        .sampler(&format!("dump -p {}", target.pid()))
        .ok()
        .stdout;
    assert!(
        text.contains(", not a target)") && !text.contains("Deadlock"),
        "{text}"
    );
}

#[test]
#[ignore = "needs root"]
fn peers_are_found_in_a_container_from_outside() {
    let lab = Lab::new();
    let program = lab.build("waits/service", &[]);
    lab.record(
        "",
        &format!("unshare --net --pid --fork {program} unix read"),
    );
    assert_reaches(&lab, &["ask_server", "slow_query"]);
}

#[test]
#[ignore = "needs Python"]
fn the_readmes_first_command_follows_a_wait_to_its_cause() {
    let lab = Lab::new();
    lab.write("shop.py", include_str!("../../examples/shop.py"));
    lab.record("", "/usr/bin/python3 shop.py");
    assert_finds(
        &lab,
        "peer",
        "in look_up_price (shop.py) for its child `python3 shop.py`",
    );
    assert_reaches(
        &lab,
        &["look_up_price (shop.py)", "scan_all_rows (shop.py)"],
    );
}

fn start_crowd(lab: &Lab, kind: &str, count: &str) -> Running {
    let crowds = fixture("programs/crowds.py");
    lab.start_ready(&["/usr/bin/python3", crowds.to_str().unwrap(), kind, count])
}

#[test]
#[ignore = "needs Python"]
fn each_of_a_thousand_waiters_for_a_file_lock_is_told_its_holder() {
    let lab = Lab::new();
    let target = start_crowd(&lab, "file_lock", "1000");
    wait_until("all have found the holder", || {
        let done = lab.sampler(&format!("dump -p {} --json", target.pid()));
        let json: Value = serde_json::from_str(&done.ok().stdout).unwrap();
        let threads = json["processes"][0]["threads"].as_array().unwrap().iter();
        threads
            .filter(|it| it["waits_for"][0]["pid"] == target.pid())
            .count()
            == 1000
    });
}

#[test]
#[ignore = "needs Python"]
fn an_event_loop_does_not_wait_for_itself_and_its_timeouts_hold_up_a_job() {
    let lab = Lab::new();
    lab.write("nap.py", "import asyncio; asyncio.run(asyncio.sleep(2))");
    lab.record("", "/usr/bin/python3 nap.py");
    assert_finds(&lab, "sleep", "on epoll_wait");
    assert_eq!(
        lab.view("--blame")
            .count(&["[socket pair served by python3 nap.py]"]),
        0
    );
}

#[test]
#[ignore = "needs Python"]
fn a_dump_says_when_it_leaves_tasks_out() {
    let lab = Lab::new();
    let target = start_crowd(&lab, "tasks", "21000");
    let done = lab.sampler(&format!("dump -p {}", target.pid())).ok();
    done.says("more asyncio tasks than the 20000");
}

#[test]
#[ignore = "needs Python"]
fn a_server_that_may_wait_for_a_backend_says_how_to_find_out() {
    let (lab, gateway) = (Lab::new(), fixture("programs/gateway.py"));
    let target = lab.start_ready(&["/usr/bin/python3", gateway.to_str().unwrap()]);
    let advice = "either for requests or for 127.0.0.1:";
    let alone = format!("attach -p {} -d 2 --no-children", target.pid());
    let done = lab.sampler(&alone).ok().says(advice);
    done.says(&format!("`sampler attach --pid {},", target.pid()));
    let done = lab
        .sampler(&format!("attach -p {} -d 2", target.pid()))
        .ok()
        .says("answer_slowly");
    assert!(!done.stderr.contains(advice), "{}", done.stderr);
}

#[test]
#[ignore = "needs root"]
fn a_joined_thread_is_found_among_hundreds_in_a_pid_namespace() {
    let lab = Lab::new();
    let program = lab.build("waits/join_in_crowd", &[]);
    let target = lab.start_ready(&["unshare", "--pid", "--fork", &program]);
    wait_until("the join is followed", || {
        lab.attach(&target, "-d 2");
        lab.view("--blame").count(&["main", "long_job"]) > 0
    });
}
