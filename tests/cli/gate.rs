//! `diff --by time` and `--fail-above`.

use std::fs;

use crate::capture::with_fixture;
use crate::lab::Lab;

#[test]
fn a_longer_wait_fails_and_is_named_in_every_format() {
    let lab = Lab::new();
    let program = lab.build("stacks/request", &[]);
    lab.sampler(&format!("run -o a.sampler -- {program} 0.1 0.1 0.1"))
        .ok();
    lab.sampler(&format!("run -r 250 -o b.sampler -- {program} 0.1 2 0.1"))
        .ok();
    let outputs = "-o d.json -o d.txt -o d.svg -o d.html -o d.folded";
    lab.sampler(&format!(
        "diff a.sampler b.sampler -q --fail-above 500ms {outputs}"
    ))
    .exits(3)
    .says("grew most in query [clock_nanosleep]");
    let (json, text) = (lab.json("d.json"), lab.read("d.txt"));
    let first = &json["changes"][0];
    assert!(
        json["failed"] == true && first["function"] == "query",
        "{json}"
    );
    assert!(first["after"].as_f64().unwrap() > 1.5, "{json}");
    assert!(
        text.contains("unknown with one run a side") && text.lines().count() < 25,
        "{text}"
    );
    assert!(lab.read("d.svg").contains("change in a frame&apos;s time"));
    for passing in [
        "b.sampler a.sampler --fail-above 1%",
        "a.sampler b.sampler --fail-above 1h",
        "a.sampler b.sampler --by time",
    ] {
        lab.sampler(&format!("diff {passing} -f json")).ok();
    }
}

#[test]
fn a_grown_wait_names_its_peer() {
    let lab = Lab::new();
    let program = lab.build("stacks/request", &[]);
    for (name, query) in [("a", 0.3), ("b", 2.0)] {
        lab.shell(&format!(
            "$SAMPLER run -o {name}.sampler -- sh -c '{program} 0 {query} 0 | cat'"
        ))
        .ok();
    }
    lab.sampler("diff a.sampler b.sampler -o d.json").ok();
    let json = lab.json("d.json");
    let changes = json["changes"].as_array().unwrap();
    let names_peer = |it: &&serde_json::Value| {
        it["wait"]
            .as_str()
            .is_some_and(|it| it.contains("pipe written by request"))
    };
    assert_eq!(
        changes.iter().find(names_peer).map(|it| &it["consequence"]),
        Some(&true.into()),
        "{json}"
    );
    assert!(
        json["summary"]
            .as_str()
            .unwrap()
            .contains("grew most in query"),
        "{json}"
    );
}

#[test]
fn a_folder_holds_repeated_runs_and_whatever_else_they_left() {
    let lab = Lab::new();
    for (folder, counts) in [
        ("before", [900, 1100, 1500]),
        ("same", [1000, 1400, 1600]),
        ("slower", [2000, 2400, 2600]),
    ] {
        fs::create_dir(lab.path(folder)).unwrap();
        for count in counts {
            lab.write(
                &format!("{folder}/{count}.folded"),
                format!("main;work {count}\n"),
            );
            lab.write(&format!("{folder}/{count}.txt"), "a report");
        }
        lab.write(&format!("{folder}/.DS_Store"), "\0");
    }
    let done = lab.sampler("diff before same --fail-above 5% -f text").ok();
    assert!(
        done.stdout.contains("but within the noise")
            && done.stdout.contains("11.67 s ± 3.06 s in 3 runs"),
        "{}",
        done.stdout
    );
    lab.write("same/1600.folded", "main;work 1200\nmain;audit 400\n");
    lab.write("same/1400.folded", "main;work 1000\nmain;audit 400\n");
    lab.write("same/1000.folded", "main;work 600\nmain;audit 400\n");
    lab.sampler("diff before same --fail-above 5%")
        .ok()
        .says("audit (+4.00 s) grew beyond its own noise");
    lab.sampler("diff before slower --fail-above 5%").exits(3);
    let done = lab
        .sampler("diff before slower/2000.folded --by time -o -")
        .ok();
    assert_eq!(done.stdout, "main;work 1167 2000\n");
}

#[test]
fn what_can_not_be_judged_never_passes() {
    let lab = with_fixture();
    fs::create_dir(lab.path("none")).unwrap();
    lab.write("empty.folded", "");
    for (arguments, status, words) in [
        ("none --fail-above 5%", 1, "holds no profile"),
        (
            "empty.folded --fail-above 5%",
            1,
            "holds no samples to compare",
        ),
        ("v1.sampler --fail-above 5", 2, "such as 10%"),
        (
            "v1.sampler --fail-above 5% --by share",
            2,
            "leave out --by share",
        ),
    ] {
        lab.sampler(&format!("diff v1.sampler {arguments}"))
            .exits(status)
            .says(words);
    }
}
