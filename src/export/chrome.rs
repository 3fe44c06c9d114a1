//! Chrome's trace events: each frame is a slice, for as long as samples keep showing it.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::counters::Series;
use super::{Format, ensure_at_most};
use crate::model::record::Mark;
use crate::model::{Pid, Tick};
use crate::profile::{ProcessTracks, Profile, Track};

pub const FORMAT: Format = Format {
    needs_timeline: true,
    ..Format::new("chrome", &[".trace.json", ".trace.json.gz"], write)
};

/// At about 80 bytes each, more than any viewer opens.
const MOST_SLICES: u64 = 20_000_000;

struct Call {
    label: u32,
    start: Tick,
    end: Tick,
}

struct Events<'o> {
    out: &'o mut dyn Write,
    count: u64,
}

fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    write!(out, r#"{{"displayTimeUnit":"ms","traceEvents":["#)?;
    let mut events = Events { out, count: 0 };
    let stacks = &profile.stacks;
    let quoted: Vec<_> = stacks
        .texts
        .iter()
        .map(|text| json!(text).to_string())
        .collect();
    for process in &profile.timeline.processes {
        events.add_process(process)?;
        for track in &process.tracks {
            events.add_track(
                process.pid,
                track,
                &calls(profile, track, events.count)?,
                &quoted,
            )?;
        }
    }
    let first_pid = profile.timeline.processes.first().map_or(0, |it| it.pid);
    for mark in &profile.timeline.marks {
        events.add_mark(first_pid, mark, "g")?;
    }
    writeln!(out, "\n]}}")
}

/// Callers come before their callees: viewers nest slices of equal extent by their order.
fn calls(profile: &Profile, track: &Track, written: u64) -> io::Result<Vec<Call>> {
    let mut calls: Vec<Call> = Vec::new();
    let mut open: Vec<usize> = Vec::new();
    for slice in &track.slices {
        let frames = profile.stacks.frames_of(slice.stack);
        let labels: Vec<_> = frames.map(|frame| frame.label).collect();
        let (start, end) = (slice.start, slice.ticks().end);
        for (depth, &label) in labels.iter().rev().enumerate() {
            match open.get(depth).map(|&index| &mut calls[index]) {
                Some(call) if call.label == label && call.end == start => call.end = end,
                _ => {
                    open.truncate(depth);
                    open.push(calls.len());
                    calls.push(Call { label, start, end });
                }
            }
        }
        ensure_at_most(written + calls.len() as u64, MOST_SLICES, "slices")?;
    }
    Ok(calls)
}

impl Events<'_> {
    fn add(&mut self, event: impl std::fmt::Display) -> io::Result<()> {
        self.count += 1;
        write!(
            self.out,
            "{}\n{event}",
            if self.count > 1 { "," } else { "" }
        )
    }

    fn add_process(&mut self, process: &ProcessTracks) -> io::Result<()> {
        let pid = process.pid;
        self.add(naming("process_name", pid, pid, process.name))?;
        for series in Series::all(process) {
            for &(time_ns, value) in &series.points {
                let (name, args) = (series.name(), json!({series.unit(): value}));
                self.add(json!({"ph": "C", "name": name, "pid": pid, "ts": time_ns / 1000, "args": args}))?;
            }
        }
        let mut marks = process.marks.iter();
        marks.try_for_each(|mark| self.add_mark(pid, mark, "p"))
    }

    fn add_track(
        &mut self,
        pid: Pid,
        track: &Track,
        calls: &[Call],
        quoted: &[String],
    ) -> io::Result<()> {
        let tid = track.tid;
        self.add(naming("thread_name", pid, tid, track.name))?;
        for call in calls {
            // Whole microseconds, so that rounding cannot make a callee outlast its caller.
            let [start, end] = [call.start, call.end].map(|tick| track.time_ns(tick) / 1000);
            let (name, length) = (&quoted[call.label as usize], end - start);
            self.add(format_args!(
                r#"{{"ph":"X","name":{name},"pid":{pid},"tid":{tid},"ts":{start},"dur":{length}}}"#
            ))?;
        }
        Ok(())
    }

    /// Intervals are asynchronous events, because they need not nest with anything.
    fn add_mark(&mut self, pid: Pid, mark: &Mark, scope: &str) -> io::Result<()> {
        let id = self.count;
        let event = |phase: &str, time_ns: u64| {
            json!({
                "ph": phase, "cat": "mark", "name": mark.name, "ts": time_ns / 1000,
                "pid": pid, "tid": pid, "s": scope, "id": id,
            })
        };
        if mark.start_ns == mark.end_ns {
            return self.add(event("i", mark.start_ns));
        }
        self.add(event("b", mark.start_ns))?;
        self.add(event("e", mark.end_ns))
    }
}

fn naming(what: &str, pid: Pid, tid: Pid, name: &str) -> Value {
    json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}})
}
