//! JavaScript's own frames, on real versions of Node.

use crate::lab::{Lab, versions_of, wait_until, workload};

#[test]
#[ignore = "needs each version of Node"]
fn each_tier_has_the_lines_that_v8_gives_in_a_worker_too() {
    let lab = Lab::new();
    for node in versions_of("node") {
        let mut target = lab.start(&[
            &node,
            "--allow-natives-syntax",
            &workload("javascript/parked.js"),
        ]);
        let mut expected: Vec<Vec<u64>> = [(); 2]
            .map(|()| serde_json::from_str(&target.line()).unwrap())
            .into();
        expected.sort();
        wait_until("both wait", || {
            let dump = lab.dumped(&target);
            let threads = dump["threads"].as_array().unwrap().iter();
            let is_parked = |it: &&serde_json::Value| {
                it["call"] == "futex" && it["frames"].to_string().contains("park (parked.js)")
            };
            threads.filter(is_parked).count() == 2
        });
        let (dump, mut found) = (lab.dumped(&target), Vec::new());
        for thread in dump["threads"].as_array().unwrap() {
            let frames = thread["frames"].as_array().unwrap().iter();
            let own = Vec::from_iter(frames.filter(|it| {
                it["file"]
                    .as_str()
                    .is_some_and(|it| it.ends_with("parked.js"))
            }));
            if !own.is_empty() {
                let names = [
                    "park",
                    "inlined",
                    "Cart.optimised",
                    "<anonymous>",
                    "shop.größe_注文",
                    "baseline",
                ];
                for (frame, name) in own.iter().zip(names) {
                    assert_eq!(frame["function"], format!("{name} (parked.js)"), "{node}");
                }
                assert_eq!(thread["end"], "root", "{node}");
                found.push(Vec::from_iter(
                    own.iter().map(|it| it["line"].as_u64().unwrap_or(0)),
                ));
            }
        }
        found.sort();
        assert_eq!(found, expected, "{node}");
        target.assert_untouched();
    }
}

#[test]
#[ignore = "needs each version of Node"]
fn collecting_and_deoptimising_never_give_a_wrong_stack() {
    for node in versions_of("node") {
        let (stacks, _) = Lab::new().record(
            "-r 1000",
            &format!("{node} --expose-gc {}", workload("javascript/churn.js")),
        );
        assert!(stacks.generations() > 40, "{node}");
        let wrong = stacks.out_of_order(&[
            "<module> (churn.js)",
            "a (churn.js)",
            "b (churn.js)",
            "c (churn.js)",
        ]);
        assert!(wrong.is_empty(), "{node}: {wrong:?}");
        let collector = "v8::internal::Heap::CollectGarbage";
        let named = stacks.count(&["<module> (churn.js)", collector]);
        assert!(
            named > 20 && named * 10 > stacks.count(&[collector]) * 9,
            "{node}: {named}"
        );
    }
}

#[test]
#[ignore = "needs each version of Node"]
fn a_handler_of_bytecodes_is_never_shown_as_its_functions_caller() {
    let lab = Lab::new();
    lab.write(
        "sum.js",
        "function sum(o) { let n = ''; for (const k in o) n = o[k].length + k; return n }
        const o = { ...Array(200).fill('x') }
        for (const end = Date.now() + 2000; Date.now() < end; ) sum(o)",
    );
    for node in versions_of("node") {
        let (stacks, _) = lab.record("-r 2000", &format!("{node} --jitless sum.js"));
        let folded = lab.read("out.folded");
        assert!(stacks.count(&["sum (sum.js)"]) > 1000, "{node}: {folded}");
        assert!(!folded.contains("Handler;sum ("), "{node}: {folded}");
    }
}

#[test]
#[ignore = "needs each version of Node"]
fn a_blocked_event_loop_names_its_call() {
    let lab = Lab::new();
    lab.write(
        "build.js",
        "function compile() { require('child_process').execSync('sleep 2') }\ncompile()",
    );
    let (_, done) = lab.record("", &format!("{} build.js", versions_of("node")[0]));
    done.says("blocks its event loop for")
        .says("in compile (build.js), which calls execSync (node:child_process)");
}
