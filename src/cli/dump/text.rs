//! A dump for people.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use indexmap::{IndexMap, IndexSet};

use crate::analysis::dump::{Dump, Function, Process, Task, TaskKind, Thread};
use crate::model::record::State;
use crate::model::words::{counted, shortened};
use crate::waits::{DeadlockLink, Party};

/// The rest of a group's threads, or of its waits, are only counted.
const MOST_LISTED: usize = 6;

pub fn write(dump: &Dump, out: &mut dyn Write) -> io::Result<()> {
    for (index, process) in dump.processes.iter().enumerate() {
        write!(out, "{}", if index > 0 { "\n" } else { "" })?;
        write_process(process, out)?;
    }
    if let Some(command) = &dump.advice {
        writeln!(out, "\nSome peers are not targets; {command} includes them")?;
    }
    // Last, where it is still on the screen.
    for cycle in &dump.deadlocks {
        writeln!(out, "\nDeadlock")?;
        for (link, owner) in cycle.iter().zip(cycle.iter().cycle().skip(1)) {
            let DeadlockLink {
                name,
                tid,
                lock,
                relation,
                ..
            } = link;
            writeln!(
                out,
                "  {name} ({tid}) waits for {lock}, {relation} {} ({})",
                owner.name, owner.tid
            )?;
        }
    }
    out.flush()
}

fn write_process(process: &Process, out: &mut dyn Write) -> io::Result<()> {
    let threads = counted(process.threads.len() as u64, "thread");
    writeln!(out, "Process {} ({}), {threads}", process.name, process.pid)?;
    if process.command.len() > 1 || process.command.iter().any(|title| title.contains(' ')) {
        writeln!(out, "  $ {}", shortened(&process.command.join(" "), 200))?;
    }
    let mut groups: IndexMap<_, Vec<&Thread>> = IndexMap::new();
    for thread in &process.threads {
        let key = (
            &thread.frames,
            thread.end,
            thread.state.name(),
            &thread.call,
        );
        groups.entry(key).or_default().push(thread);
    }
    for ((frames, end, ..), threads) in groups {
        writeln!(out)?;
        write_waits(&threads, out)?;
        frames
            .iter()
            .try_for_each(|frame| write_frame(frame, "", out))?;
        (end.marker()).map_or(Ok(()), |marker| writeln!(out, "      {marker}"))?;
    }
    write_tasks(&process.tasks, out)?;
    write_goroutines(&process.tasks, out)
}

/// The largest group comes first.
fn write_goroutines(tasks: &[Task], out: &mut dyn Write) -> io::Result<()> {
    let mut groups = Vec::from_iter(tasks.iter().filter(|it| it.kind == TaskKind::Goroutine));
    groups.sort_by_key(|group| std::cmp::Reverse(group.count));
    for group in groups {
        let who = match group.count {
            1 => format!("goroutine {}", group.name),
            count => format!("{count} goroutines"),
        };
        let waited = group
            .waited_seconds
            .map(|it| humantime::format_duration(Duration::from_secs(it)));
        let longest = if group.count > 1 { "the longest " } else { "" };
        let waited = waited.map_or(String::new(), |it| format!(", {longest}for at least {it}"));
        writeln!(
            out,
            "\n  {who}: {}{waited}",
            group.awaits.as_deref().unwrap_or_default()
        )?;
        group
            .frames
            .iter()
            .try_for_each(|frame| write_frame(frame, "", out))?;
        (group.end.marker()).map_or(Ok(()), |marker| writeln!(out, "      {marker}"))?;
        (group.created_by.iter()).try_for_each(|frame| write_frame(frame, "created by ", out))?;
    }
    Ok(())
}

/// The largest group comes first.
fn write_tasks(tasks: &[Task], out: &mut dyn Write) -> io::Result<()> {
    let mut groups: IndexMap<_, Vec<&Task>> = IndexMap::new();
    for task in tasks.iter().filter(|it| it.kind == TaskKind::Task) {
        groups.entry(&task.frames).or_default().push(task);
    }
    groups.sort_by(|_, one, _, other| other.len().cmp(&one.len()));
    for (frames, tasks) in groups {
        let names = IndexSet::<&str>::from_iter(tasks.iter().map(|task| &*task.name));
        let awaited =
            IndexSet::<&str>::from_iter(tasks.iter().filter_map(|it| it.awaits.as_deref()));
        let awaits = match awaited.is_empty() {
            true => "ready to run".to_owned(),
            false => format!("awaiting {}", listed(awaited.into_iter())),
        };
        let count = counted(tasks.len() as u64, "task");
        writeln!(out, "\n  {count} ({}): {awaits}", listed(names.into_iter()))?;
        frames
            .iter()
            .try_for_each(|frame| write_frame(frame, "", out))?;
    }
    Ok(())
}

fn listed(items: impl ExactSizeIterator<Item: Display>) -> String {
    let more = items.len().saturating_sub(MOST_LISTED);
    let first = Vec::from_iter(items.take(MOST_LISTED).map(|it| it.to_string())).join(", ");
    match more {
        0 => first,
        _ => format!("{first} and {more} more"),
    }
}

/// One line for each thing that threads with the same stack wait on.
fn write_waits(threads: &[&Thread], out: &mut dyn Write) -> io::Result<()> {
    let mut waits: IndexMap<String, Vec<&Thread>> = IndexMap::new();
    for &thread in threads {
        let is_in_call = thread.state == State::Blocked && thread.call.is_some();
        let state = if is_in_call { "blocked in " } else { "" };
        let owner = thread.lock.as_ref().and_then(|lock| lock.owner_tid);
        let owner = owner.map_or_else(|| parties(thread), |tid| format!(" ({tid})"));
        waits
            .entry(format!("{state}{}{owner}", thread.wait))
            .or_default()
            .push(thread);
    }
    for (wait, threads) in waits.iter().take(MOST_LISTED) {
        let names = threads.iter().map(|it| format!("{} ({})", it.name, it.tid));
        writeln!(out, "  {}: {wait}", listed(names))?;
    }
    match waits.values().skip(MOST_LISTED).map(Vec::len).sum() {
        0 => Ok(()),
        more => writeln!(
            out,
            "  and {more} more with this stack; --json lists them all"
        ),
    }
}

/// Such as `, written by sleep 20 (4711)`.
fn parties(thread: &Thread) -> String {
    let name = |party: &Party| {
        let outside = if party.is_target {
            ""
        } else {
            ", not a target"
        };
        format!(
            "{} ({}{outside})",
            party.name,
            party.tid.unwrap_or(party.pid)
        )
    };
    match &thread.waits_for[..] {
        [] => String::new(),
        all => format!(", {} {}", thread.relation, listed(all.iter().map(name))),
    }
}

fn write_frame(frame: &Function, prefix: &str, out: &mut dyn Write) -> io::Result<()> {
    let inlined = if frame.inlined { " (inlined)" } else { "" };
    let place = match (&frame.file, frame.line) {
        (Some(file), Some(line)) => format!("  at {file}:{line}"),
        _ if frame.function.starts_with(&frame.module) => String::new(),
        _ => format!("  in {}", frame.module),
    };
    writeln!(out, "      {prefix}{}{inlined}{place}", frame.function)
}
