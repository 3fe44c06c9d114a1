//! Java's own frames, on real JVMs.

use crate::lab::{Lab, status_field, versions_of, wait_until, workload};

fn compiled(classes: &[&str]) -> Lab {
    let (lab, oldest) = (Lab::new(), versions_of("java").remove(0) + "c");
    let sources = Vec::from_iter(
        classes
            .iter()
            .map(|it| workload(&format!("java/{it}.java"))),
    );
    lab.shell(&format!(
        "{oldest} -encoding UTF-8 -d . {}",
        sources.join(" ")
    ))
    .ok();
    lab
}

/// Such as `Parked.nap:9`. `jstack` has no frames of hidden classes, and no lines in native methods.
fn jstack_frames(text: &str, thread: &str) -> Vec<String> {
    let lines = text
        .split(&format!("\n\"{thread}\" "))
        .nth(1)
        .expect(text)
        .lines();
    let calls = lines
        .take_while(|it| !it.is_empty())
        .filter_map(|it| it.strip_prefix("\tat "));
    let frame = |call: &str| {
        let (name, place) = call.trim_end_matches(')').split_once('(').unwrap();
        format!("{name}:{}", place.split_once(':').map_or("null", |it| it.1))
    };
    calls.map(frame).collect()
}

#[test]
#[ignore = "needs each version of Java"]
fn a_dump_agrees_with_jstack_under_each_kind_of_heap() {
    let (lab, all) = (compiled(&["Parked"]), versions_of("java"));
    let newest = all.last().unwrap();
    let heaps = [
        "-XX:+UseZGC",
        "-XX:+UseCompactObjectHeaders",
        "-XX:-UseCompressedOops",
    ];
    for (java, heap) in all
        .iter()
        .map(|it| (it, "-XX:+UseG1GC"))
        .chain(heaps.map(|it| (newest, it)))
    {
        let mut target = lab.start_ready(&[
            java,
            heap,
            "-Xbatch",
            "-Dfile.encoding=UTF-8",
            "Parked",
            "0",
        ]);
        let jstack = lab
            .run(&[
                &java.replace("bin/java", "bin/jstack"),
                "-J-Dfile.encoding=UTF-8",
                "-J-Dstdout.encoding=UTF-8",
                &target.pid().to_string(),
            ])
            .ok();
        let dump = lab.dumped(&target);
        let threads = dump["threads"].as_array().unwrap().iter();
        let parked =
            Vec::from_iter(threads.filter(|it| it["name"].as_str().unwrap().starts_with("parked")));
        assert_eq!(parked.len(), 4, "{java} {heap}: {dump}");
        for thread in parked {
            let frames = thread["frames"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| !it["file"].is_null() && it["module"] == "[Java]");
            let frames =
                frames.map(|it| format!("{}:{}", it["function"].as_str().unwrap(), it["line"]));
            let expected = jstack_frames(&jstack.stdout, thread["name"].as_str().unwrap());
            assert_eq!(
                (Vec::from_iter(frames), &thread["end"]),
                (expected, &"root".into()),
                "{java} {heap}"
            );
        }
        let text = lab.dump(&target, "");
        assert!(
            text.contains("waits for ReentrantLock, held by parked with till"),
            "{java} {heap}: {text}"
        );
        target.assert_untouched();
    }
}

#[test]
#[ignore = "needs each version of Java"]
fn a_cycle_of_monitors_is_a_deadlock() {
    let lab = compiled(&["Bank"]);
    for java in versions_of("java") {
        let target = lab.start_ready(&[&java, "Bank"]);
        wait_until("the deadlock is seen", || {
            lab.dump(&target, "").contains("\nDeadlock\n")
        });
        // Shorter than it takes to recognise the runtime.
        let stacks = lab.attach(&target, "-d 0.02 --blame");
        let link = "[lock java.lang.Object held by a-name-longer-than-fifteen]";
        assert!(
            stacks.count(&["Bank.audit", link, "Bank.transfer"]) > 0,
            "{java}: {stacks:?}"
        );
    }
}

#[test]
#[ignore = "needs each version of Java"]
fn unloading_deoptimising_and_collecting_never_give_a_wrong_stack() {
    let lab = compiled(&["Churn"]);
    for java in versions_of("java") {
        let (stacks, _) = lab.record(
            "-r 1000 --thread ^main$",
            &format!("{java} -XX:+UseG1GC -Xmx64m Churn"),
        );
        assert!(stacks.generations() > 40, "{java}");
        let wrong = stacks.out_of_order(&["Churn.main", "Churn.a", "Churn.b", "Churn.c"]);
        assert!(wrong.is_empty(), "{java}: {wrong:?}");
        let (whole, lost) = (
            stacks.count(&["Churn.main"]),
            stacks.count(&["[unwind error: bad return address]"]),
        );
        assert!(
            whole > 500 && lost * 20 < whole,
            "{java}: {lost} of {whole}"
        );
        assert!(
            stacks.count(&["Churn.main", "[blocked: garbage collection]"]) > 0,
            "{java}"
        );
    }
}

#[test]
#[ignore = "needs each version of Java"]
fn idle_threads_are_read_without_a_stop() {
    let lab = compiled(&["Parked"]);
    let target = lab.start_ready(&[versions_of("java").last().unwrap(), "Parked", "500"]);
    let is_idle = |&tid: &i32| status_field(tid, "Name").starts_with("idle-");
    let idle = Vec::from_iter(target.threads().into_iter().filter(is_idle));
    let switches = || {
        Vec::from_iter(
            idle.iter()
                .map(|&it| status_field(it, "voluntary_ctxt_switches")),
        )
    };
    let (before, stacks) = (switches(), lab.attach(&target, "-d 2 --thread ^idle"));
    assert_eq!((idle.len(), before), (500, switches()));
    assert_eq!(
        (stacks.count(&["idle-*", "Parked.nap"]), stacks.broken()),
        (stacks.total(), 0)
    );
}

#[test]
#[ignore = "needs each version of Java"]
fn a_sleep_is_a_finding_and_so_is_a_monitor_that_is_held_through_one() {
    let lab = compiled(&["Naps"]);
    for java in versions_of("java") {
        let (_, done) = lab.record("", &format!("{java} Naps"));
        done.says("Thread main of `java Naps` waits")
            .says("in Naps.backOff, on futex")
            .says("in Naps.save for the lock");
    }
}
