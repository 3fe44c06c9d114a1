//! Code that is moved, packed, folded or made at run time still has its own name.

use std::fs;

use crate::lab::{Lab, NO_FP, fixture};
use crate::stacks::assert_reached_by;

fn build_with_musl(lab: &Lab, name: &str) {
    let source = fixture(&format!("workloads/names/{name}.c"));
    let source = source.to_str().unwrap();
    lab.run(&["musl-gcc", "-O2", "-g", source, "-o", name]).ok();
}

#[test]
fn code_moved_to_anonymous_pages_keeps_its_names() {
    let lab = Lab::new();
    let (stacks, _) = lab.record("", &lab.build("names/moved_text", &[NO_FP]));
    assert_reached_by(&stacks, &["main", "hot"]);
    assert_eq!(stacks.count(&["[jit]"]), 0, "{stacks:?}");
}

#[test]
fn a_library_inside_an_archive_has_names() {
    const OFFSET: usize = 1 << 16;
    let lab = Lab::new();
    let as_library = ["-DLIBRARY", "-shared", "-fPIC", "-Wl,-e,packed_entry"];
    lab.build("names/packed", &as_library);
    let mut archive = b"PK\x03\x04".to_vec();
    archive.resize(OFFSET, 0);
    archive.extend(fs::read(lab.path("packed")).unwrap());
    lab.write("app.zip", archive);
    let loader = lab.build("names/packed", &[]);
    let (stacks, _) = lab.record("", &format!("{loader} app.zip {OFFSET}"));
    assert_reached_by(&stacks, &["main", "packed_entry", "packed_loop"]);
}

#[test]
fn a_forked_worker_has_the_jit_names_of_its_parent() {
    let lab = Lab::new();
    let (stacks, done) = lab.record("", &lab.build("names/prefork_jit", &[]));
    fs::remove_file(done.stdout.lines().next().unwrap()).unwrap();
    for caller in ["in_parent", "in_worker"] {
        assert!(stacks.count(&[caller, "jitted_loop"]) > 10, "{stacks:?}");
    }
}

#[test]
fn a_coroutine_has_a_root() {
    let lab = Lab::new();
    let (stacks, _) = lab.record("", &lab.build("names/coroutine", &[NO_FP]));
    assert_reached_by(&stacks, &["task", "step"]);
}

#[test]
#[ignore = "needs lld"]
fn folded_functions_are_told_apart_by_the_call_or_else_listed() {
    let lab = Lab::new();
    let folding = ["-ffunction-sections", "-fuse-ld=lld", "-Wl,--icf=all"];
    let twins = lab.build("names/folded_twins", &folding);
    for (called, other) in [("pears", "apples"), ("apples", "pears")] {
        let (stacks, _) = lab.record("", &format!("{twins} {called}"));
        assert_reached_by(&stacks, &["main", &format!("count_{called}")]);
        assert_eq!(stacks.count(&[&format!("count_{other}")]), 0, "{stacks:?}");
    }
    lab.run(&["strip", "--strip-debug", &twins]).ok();
    let (stacks, _) = lab.record("", &format!("{twins} pears"));
    let lists = |it: &String| it.contains("count_apples") && it.contains("count_pears");
    assert!(stacks.weight(|it| it.iter().any(lists)) > 10, "{stacks:?}");
}

#[test]
#[ignore = "needs musl-gcc"]
fn a_symbol_with_no_size_names_only_itself() {
    let lab = Lab::new();
    build_with_musl(&lab, "nap");
    let (stacks, _) = lab.record("", "./nap");
    assert_reached_by(&stacks, &["main", "nap"]);
    assert_eq!(stacks.count(&["nap", "memset"]), 0, "{stacks:?}");
}

#[test]
#[ignore = "needs musl-gcc and namespaces"]
fn in_a_pid_namespace_a_musl_mutex_has_no_false_owner() {
    let lab = Lab::new();
    build_with_musl(&lab, "sixteenth");
    let outer = lab.start_ready(&["unshare", "--pid", "--fork", "./sixteenth"]);
    let children = format!("/proc/{0}/task/{0}/children", outer.pid());
    let pid = fs::read_to_string(children).unwrap();
    let done = lab.sampler(&format!("dump --json -p {pid}")).ok();
    let dump: serde_json::Value = serde_json::from_str(&done.stdout).unwrap();
    assert_eq!(dump["deadlocks"], serde_json::json!([]), "{dump}");
    let threads = dump["processes"][0]["threads"].as_array().unwrap();
    let writer = threads.iter().find(|it| it["name"] == "writer").unwrap();
    assert!(writer["lock"]["owner_tid"].is_null(), "{writer}");
}

#[test]
#[ignore = "needs go"]
fn go_keeps_its_callers_on_the_system_stack() {
    let lab = Lab::new();
    let source = fixture("names/other_stack.go");
    lab.run(&["go", "build", "-o", "work", source.to_str().unwrap()])
        .ok();
    let (stacks, _) = lab.record("", "./work");
    assert!(stacks.count(&["main.viaC", "grind"]) > 10, "{stacks:?}");
    let on_system_stack = ["main.viaRuntime", "runtime.Stack", "runtime.traceback"];
    assert!(stacks.count(&on_system_stack) > 10, "{stacks:?}");
}

#[test]
fn code_is_found_however_often_more_is_mapped() {
    let lab = Lab::new();
    let fresh = lab.build("stacks/fresh_code", &[]);
    // Before Linux 6.11 all mappings must be read to learn of one, which is rationed.
    let seconds = if can_query_mappings() { 2.0 } else { 0.3 };
    // It outlives the recording, since its last samples could not be unwound without its code.
    let target = lab.start_ready(&[&fresh, "keep", "60"]);
    let stacks = lab.attach(&target, &format!("-d {seconds}"));
    drop(target);
    assert_reached_by(&stacks, &["main", "run_page"]);
    if can_query_mappings() {
        let (stacks, _) = lab.record("", &format!("{fresh} drop 1"));
        assert_eq!(
            stacks.count(&["[unwind error: pc in no mapping]"]),
            0,
            "{stacks:?}"
        );
    }

    lab.build("stacks/many_libraries", &["-DLIBRARY", "-shared", "-fPIC"]);
    for number in 0..(seconds * 500.0) as u32 {
        fs::copy(
            lab.path("many_libraries"),
            lab.path(&format!("{number}.so")),
        )
        .unwrap();
    }
    let (stacks, _) = lab.record("", &lab.build("stacks/many_libraries", &[]));
    assert_reached_by(&stacks, &["main", "in_library"]);
}

fn can_query_mappings() -> bool {
    procfs::KernelVersion::current().unwrap() >= procfs::KernelVersion::new(6, 11, 0)
}
