use std::io::Write;
use std::time::Duration;

use proptest::prelude::*;
use regex::Regex;

use super::test_recording::{RecordingBuilder, export};
use super::*;
use crate::model::record::{Activity, StackEnd};
use crate::testing::{for_all, for_all_damage};

const LOCK: &str = "pthread_mutex_lock";

fn folded(builder: &RecordingBuilder, change: impl FnOnce(&mut View)) -> String {
    let mut view = View::default();
    change(&mut view);
    builder.text("folded", &view)
}

fn refolded(inputs: &[Input], view: &View) -> String {
    String::from_utf8(export(inputs, "folded", view)).unwrap()
}

fn read(text: &[u8]) -> Input {
    crate::import::read("in.folded", text).unwrap()
}

fn pattern(text: &str) -> Option<Regex> {
    Regex::new(text).ok()
}

/// Runs for 3 periods and waits for 2, beside an idle thread.
fn server() -> RecordingBuilder {
    let mut builder = RecordingBuilder::new();
    let (main, pool) = (builder.thread("app"), builder.thread("pool"));
    builder.run(main, "main|work>add", 3);
    builder.wait(main, "main|read", 2, "read pipe:[7]");
    builder.wait(pool, "park", 5, "futex");
    builder.recording.threads[pool as usize].ran = false;
    builder
}

const WORK: &str = "app;main;work;add 3\n";
const READ: &str = "app;main;read;[blocked: read] 2\n";
const PARK: &str = "app;pool;park;[blocked: futex] 5\n";

#[test]
fn each_filter_keeps_its_stacks() {
    let check = |change: fn(&mut View), lines: &[&str]| {
        assert_eq!(folded(&server(), change), lines.concat());
    };
    check(|_| {}, &[READ, WORK, PARK]);
    check(|view| view.mode = Mode::Cpu, &[WORK]);
    check(|view| view.mode = Mode::Blocked, &[READ, PARK]);
    check(|view| view.hide_idle = true, &[READ, WORK]);
    check(|view| view.thread = pattern("^po"), &[PARK]);
    check(|view| view.focus = pattern("^main$"), &[READ, WORK]);
    check(|view| view.ignore = pattern("futex|add"), &[READ]);
}

#[test]
fn a_time_window_cuts_spans() {
    let shown = folded(&server(), |view| {
        view.from = Some(Duration::from_millis(20));
        view.to = Some(Duration::from_millis(40));
    });
    let counts: Vec<_> = shown
        .lines()
        .filter_map(|it| it.rsplit(' ').next())
        .collect();
    assert_eq!(counts, ["1", "1", "2"]);
}

#[test]
fn frames_follow_the_view() {
    let check = |change: fn(&mut View), line: &str| {
        let shown = folded(&server(), change);
        assert!(shown.lines().any(|it| it == line), "{shown}");
    };
    check(|view| view.no_inline = true, "app;main;work 3");
    check(|view| view.reverse = true, "app;add;work;main 3");
    check(
        |view| view.lines = true,
        "app;pool;park (app.c:13);[blocked: futex] 5",
    );
    check(|view| view.group_by = GroupBy::None, "main;work;add 3");
    check(
        |view| view.group_by = GroupBy::Process,
        "app;park;[blocked: futex] 5",
    );
    check(
        |view| view.group_by = GroupBy::Pid,
        "app (100);park;[blocked: futex] 5",
    );
    check(
        |view| view.group_by = GroupBy::Tid,
        "app (100);main;work;add 3",
    );
    check(
        |view| view.group_by = GroupBy::Tid,
        "app (100);pool (101);park;[blocked: futex] 5",
    );
}

#[test]
fn numbered_threads_merge_and_a_lone_one_keeps_its_name() {
    let mut builder = RecordingBuilder::new();
    for name in ["io-1", "io-12", "sha256", ""] {
        let thread = builder.thread(name);
        builder.run(thread, "f", 1);
    }
    let expected = "app;[unnamed];f 1\napp;io-*;f 2\napp;sha256;f 1\n";
    assert_eq!(folded(&builder, |_| {}), expected);
}

#[test]
fn markers_stand_at_both_ends() {
    let mut builder = RecordingBuilder::new();
    let main = builder.thread("app");
    builder.run(main, "f", 1).end = StackEnd::Truncated;
    builder.wait(main, "", 2, "").end = StackEnd::DidNotStop;
    for (state, periods) in [
        (State::Kernel, 3),
        (State::DiskWait, 4),
        (State::Stopped, 5),
    ] {
        let activity = Activity {
            state: state.into(),
            call: "fsync".to_owned(),
            ..Activity::default()
        };
        builder.span(main, "f", periods, activity);
    }
    builder.recording.names.clear();
    let expected = "app;[kernel] 3\napp;[truncated];app+0x1000 1\n\
        app;[unwind error: thread did not stop];[blocked] 2\n\
        app;app+0x1000;[disk wait: fsync] 4\napp;app+0x1000;[stopped] 5\n";
    assert_eq!(folded(&builder, |_| {}), expected);
}

#[test]
fn inputs_of_different_rates_merge_by_time() {
    let mut fast = server();
    fast.recording.header.period_ns = 4_000_000;
    let inputs = [server().input(), fast.input()];
    let profile = Profile::build(&inputs, &View::default());
    assert_eq!((profile.period_ns, profile.total()), (4_000_000, 35));
    assert_eq!(profile.duration_ns, 70_000_000);
}

#[test]
fn a_view_that_shows_nothing_warns() {
    let inputs = [server().input(), read(b"a 1")];
    let view = View {
        focus: pattern("absent"),
        blame: true,
        ..View::default()
    };
    let warnings = Profile::build(&inputs, &view).warnings().join("\n");
    assert!(warnings.contains("no samples") && warnings.contains("--blame does nothing"));
}

#[test]
fn a_recursive_function_counts_once_and_a_wait_is_its_callers_time() {
    let mut builder = RecordingBuilder::new();
    let main = builder.thread("app");
    builder.run(main, "main|walk|walk", 3);
    builder.wait(main, "main|walk|read", 2, "read");
    let inputs = [builder.input()];
    let functions = functions(&Profile::build(&inputs, &View::default()));
    let times = functions
        .iter()
        .map(|it| (it.name.as_str(), it.self_periods, it.total_periods));
    assert_eq!(
        times.collect::<Vec<_>>(),
        [("walk", 3, 5), ("read", 2, 2), ("main", 0, 5)]
    );
}

#[test]
fn an_owner_is_named_only_under_a_mutex_function() {
    let mut builder = server();
    builder.lock(2, LOCK, 1, "journal", 1);
    builder.lock(2, "sem_wait", 1, "ready", 1);
    let recording = &builder.recording;
    let waits = recording
        .spans
        .iter()
        .map(|span| WaitGraph::new(recording, true).describe(span));
    let expected = [
        "running",
        "read pipe:[7]",
        "futex",
        "futex journal held by app",
        "futex ready",
    ];
    assert_eq!(waits.collect::<Vec<_>>(), expected);
}

#[test]
fn blame_follows_a_chain_of_holders_through_time() {
    let mut builder = RecordingBuilder::new();
    let [first, second, third] = ["first", "second", "third"].map(|name| builder.thread(name));
    builder.lock(first, LOCK, 10, "a", second);
    builder.run(second, "sort", 2);
    builder.lock(second, LOCK, 8, "b", third);
    builder.wait(third, "flush", 7, "fsync");
    let shown = folded(&builder, |view| {
        view.blame = true;
        view.thread = pattern("first");
    });
    let waiter = format!("app;first;{LOCK};[lock a held by second]");
    let chain = format!("{waiter};{LOCK};[lock b held by third]");
    let expected = format!("{chain} 3\n{chain};flush;[blocked: fsync] 5\n{waiter};sort 2\n");
    assert_eq!(shown, expected);
}

#[test]
fn a_finding_describes_the_usual_wait_and_not_the_longest() {
    let mut builder = RecordingBuilder::new();
    let [first, second, third] = ["first", "second", "third"].map(|name| builder.thread(name));
    for _ in 0..5 {
        builder.lock(first, LOCK, 20, "a", second);
        builder.run(second, "sort", 20);
    }
    builder.lock(first, LOCK, 30, "a", second);
    builder.lock(second, LOCK, 30, "b", third);
    builder.run(third, "flush", 130);
    let text = builder.text("text", &View::default());
    let words = "for the lock a, whose holder spends 1.00 s in sort";
    assert!(text.contains(words), "{text}");
}

#[test]
fn blame_stops_where_a_deadlock_closes() {
    let mut builder = RecordingBuilder::new();
    let [one, other] = ["one", "other"].map(|name| builder.thread(name));
    builder.lock(one, LOCK, 4, "a", other);
    builder.lock(other, LOCK, 4, "b", one);
    let line = format!("app;one;{LOCK};[lock a held by other];{LOCK};[lock b held by one] 4\n");
    assert!(folded(&builder, |view| view.blame = true).starts_with(&line));
}

#[test]
fn folded_stacks_read_the_same_however_they_were_saved() {
    let plain = "a;f<[u8; 4]> 2\na;operator new 3\n";
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(plain.as_bytes()).unwrap();
    let marked = format!("\u{feff}{plain}");
    let files = [
        marked.replace('\n', "\r\n").into_bytes(),
        plain.replace('\n', "\r").into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        gzip.finish().unwrap(),
        b"# made in 2024\n\n a; operator new_[k]\t1.0 \na;f<[u8; 4]>  2\na;operator new; 2"
            .to_vec(),
    ];
    for file in files {
        let shown = refolded(&[read(&file)], &View::default());
        assert_eq!(shown, "a;f<[u8: 4]> 2\na;operator new 3\n");
    }
}

#[test]
fn decimal_counts_keep_their_proportions() {
    let inputs = [read(b"a 0.25\nb 0.1\nb 0.2"), read(b"c 1")];
    assert_eq!(refolded(&inputs, &View::default()), "a 25\nb 30\nc 100\n");
}

#[test]
fn our_own_folded_stacks_keep_their_states() {
    let inputs = [read(folded(&server(), |_| {}).as_bytes())];
    let view = View {
        mode: Mode::Cpu,
        ..View::default()
    };
    assert_eq!(refolded(&inputs, &view), WORK);
}

#[test]
fn a_bad_folded_line_is_named() {
    for bad in ["a;b", "a -1", "a NaN", "a 1,5", "7", "; 1", "a 1e99"] {
        let error = crate::import::read("in", format!("a 1\r\n\n{bad}\n").as_bytes()).unwrap_err();
        assert!(
            format!("{error:#}").starts_with("in, line 3: "),
            "{error:#}"
        );
    }
    let endless = crate::import::read("in", std::io::repeat(b'a')).unwrap_err();
    assert!(endless.to_string().contains("too long"));
}

#[test]
fn any_folded_input_that_is_read_can_be_written_and_read_again() {
    let check = |bytes: &[u8]| {
        let Ok(input) = crate::import::read("in", bytes) else {
            return;
        };
        let inputs = [input];
        let again = [read(refolded(&inputs, &View::default()).as_bytes())];
        let [one, other] = [&inputs, &again].map(|it| Profile::build(it, &View::default()).total());
        assert_eq!(one, other);
    };
    for_all_damage(
        b"a;b_[i];[blocked: poll] 12\r\n\xef\xbb\xbfa;[u8; 2] 0.5\n",
        check,
    );
    for_all(
        prop::collection::vec("[a;\\[\\] é]{1,9} [0-9.]{1,19}\n", 0..4),
        |lines| {
            check(lines.concat().as_bytes());
        },
    );
}

#[test]
fn a_child_that_ends_with_a_wait_on_sockets_is_not_blamed_for_it() {
    use crate::model::record::{Activity, Process, State};
    use crate::model::waits::{Awaited, AwaitedFile, ChildWait, FileId, FileWait};
    for (kind, is_blamed) in [(FileWait::PipeRead, true), (FileWait::SocketRead, false)] {
        let mut builder = RecordingBuilder::new();
        let (parent, child) = (builder.thread("app"), builder.thread("child"));
        let awaited = Awaited {
            is_set: true,
            children: ChildWait::Polls.into(),
            files: vec![AwaitedFile::new(kind, FileId::default())],
            ..Awaited::default()
        };
        let waiting = Activity {
            state: State::Blocked.into(),
            awaited: Some(awaited),
            ..Activity::default()
        };
        builder.span(parent, "ask", 15, waiting);
        builder.run(parent, "tidy", 5);
        builder.run(child, "vacuum", 15);
        let recording = &mut builder.recording;
        recording.processes.push(Process {
            id: 2,
            pid: 101,
            parent_pid: 100,
            ..Process::default()
        });
        (recording.threads[2].process, recording.threads[2].end) = (2, Some(15));
        let stacks = folded(&builder, |view| view.blame = true);
        assert_eq!(
            stacks.contains("ask;[probably child"),
            is_blamed,
            "{stacks}"
        );
    }
}

#[test]
fn the_critical_path_stays_with_a_parent_that_is_slow_to_wake() {
    use crate::model::record::{Process, State};
    use crate::model::waits::{Awaited, ChildWait};
    let waiting = |how: ChildWait| Activity {
        state: State::Blocked.into(),
        awaited: Some(Awaited {
            children: how.into(),
            ..Awaited::default()
        }),
        ..Activity::default()
    };
    let ways = [ChildWait::Reaps, ChildWait::AwaitsSignal];
    for (how, delay) in ways.into_iter().flat_map(|it| [(it, 0), (it, 3), (it, 8)]) {
        let mut builder = RecordingBuilder::new();
        let [root, beside, shell, first] =
            ["app", "beside", "shell", "first"].map(|it| builder.thread(it));
        builder.span(root, "wait", 90, waiting(how));
        builder.span(root, "wait", 80, waiting(how));
        builder.run(beside, "off_path", 90);
        builder.run(first, "on_path", 80);
        builder.span(shell, "wait", 80 + delay, waiting(how));
        builder.run(shell, "rest", 90 - delay);
        for (id, parent_pid, end) in [(beside, 100, 90), (shell, 100, 170), (first, 102, 80)] {
            let thread = &mut builder.recording.threads[id as usize];
            (thread.process, thread.end) = (id, Some(end));
            let pid = thread.tid;
            builder.recording.processes.push(Process {
                id,
                pid,
                parent_pid,
                ..Process::default()
            });
        }
        let stacks = folded(&builder, |view| view.critical_path = true);
        assert!(
            stacks.contains("on_path 80") && !stacks.contains("off_path"),
            "{how:?} {delay}: {stacks}"
        );
    }
}
