//! The summary's advice on missing names.

use super::*;
use crate::model::record::{Activity, Mapping, Process, StackEnd, State};
use crate::model::recording::Span;

/// Advice on a process that spends `periods` of 100 at a nameless address of `module`.
fn advice_on(process: &str, kind: ModuleKind, path: &str, periods: u32) -> Vec<String> {
    crate::symbolize::advice(&recording_of(process, kind, path, periods))
}

fn recording_of(process: &str, kind: ModuleKind, path: &str, periods: u32) -> Recording {
    let module = Module {
        kind: kind.into(),
        path: path.into(),
        build_id: vec![1, 2],
        ..Module::default()
    };
    let (map, root, uid) = (None, None, 0);
    let mut case = Case::of(
        module,
        Source::Jit {
            inherited: Vec::new(),
            map,
            root,
            uid,
        },
        &[0x10],
    )
    .later();
    case.names();
    let mut recording = case.recording;
    recording.processes.push(Process {
        name: process.into(),
        ..Process::default()
    });
    recording.mappings.push(Mapping {
        process: 1,
        module: 1,
        ..Mapping::default()
    });
    let spans = [(1, periods), (0, 100 - periods)].map(|(node, periods)| Span {
        thread: 1,
        thread_name: 0,
        start: 0,
        periods,
        node,
        activity: 0,
        end: StackEnd::Root,
    });
    recording.spans.extend(spans);
    recording
}

#[test]
fn waiting_threads_do_not_hide_that_the_work_has_no_names() {
    let mut recording = recording_of("node", ModuleKind::Jit, "[jit]", 40);
    let activity = recording.activities.len() as u32;
    let state = State::Blocked.into();
    recording.activities.push(Activity {
        state,
        ..Activity::default()
    });
    recording.spans.push(Span {
        periods: 700,
        activity,
        ..recording.spans[1]
    });
    let lines = crate::symbolize::advice(&recording).join("\n");
    assert!(lines.starts_with("40% of running samples"), "{lines}");
}

#[test]
fn advice_names_the_module_and_the_remedy() {
    for (process, kind, words) in [
        ("app", ModuleKind::Elf, "libq.so; install its debug symbols"),
        ("node", ModuleKind::Jit, "--perf-basic-prof"),
        ("java", ModuleKind::Jit, "Compiler.perfmap"),
        ("python3.13", ModuleKind::Jit, "-X perf"),
        ("luajit", ModuleKind::Jit, "perf-PID.map"),
    ] {
        let lines = advice_on(process, kind, "/absent/libq.so", 40).join("\n");
        assert!(
            lines.starts_with("40% of samples") && lines.contains(words),
            "{lines}"
        );
    }
}

#[test]
fn a_few_samples_or_the_vdso_are_not_worth_advice() {
    assert_eq!(
        advice_on("app", ModuleKind::Elf, "/absent/libq.so", 5),
        [""; 0]
    );
    assert_eq!(advice_on("app", ModuleKind::Elf, "[vdso]", 90), [""; 0]);
}

#[test]
fn modules_with_one_remedy_share_a_line() {
    let mut recording = recording_of("app", ModuleKind::Elf, "/absent/libq.so", 40);
    let (mut module, mut node) = (recording.modules[1].clone(), recording.nodes[1]);
    (module.id, module.path, node.module) = (2, "/absent/libr.so".into(), 2);
    let name = recording.names[&(1, node.address)].clone();
    recording.names.insert((2, node.address), name);
    recording.modules.push(module);
    recording.nodes.push(node);
    recording.spans[1].node = 2;
    let lines = crate::symbolize::advice(&recording);
    assert_eq!(lines.len(), 1);
    assert!(
        lines[0].contains("libr.so, 40% of samples in libq.so; install"),
        "{lines:?}"
    );
}
