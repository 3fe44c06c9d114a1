//! The Firefox Profiler's processed format, at a version that the viewer upgrades on loading.
//!
//! The fxprof-processed-profile crate has no place for files, lines or inlined frames.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Value, json};

use super::Format;
use super::counters::Series;
use super::firefox_tables::{CATEGORIES, Tables};
use crate::model::record::{CounterKind, Mark};
use crate::model::text::hex;
use crate::profile::{Interner, LoadedModule, ProcessTracks, Profile, Track};

pub const FORMAT: Format = Format {
    needs_timeline: true,
    ..Format::new("firefox", &[".firefox.json", ".firefox.json.gz"], write)
};

const VERSION: u32 = 55;
/// Beyond this many periods, one sample stands for several.
const MOST_SAMPLES: u64 = 2_000_000;

#[derive(Serialize)]
struct Thread<'t> {
    #[serde(flatten)]
    about: Value,
    #[serde(flatten)]
    tables: &'t Tables<'t>,
    samples: Samples,
}

#[derive(Default, Serialize)]
struct Samples {
    length: usize,
    stack: Vec<Option<usize>>,
    time: Vec<f64>,
    weight: Vec<f64>,
    #[serde(rename = "weightType")]
    weight_type: &'static str,
    #[serde(rename = "threadCPUDelta")]
    cpu_us: Vec<u64>,
}

fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let libraries = Value::from_iter(profile.modules.iter().map(library));
    write!(
        out,
        r#"{{"meta":{},"libs":{libraries},"pages":[],"threads":["#,
        meta(profile)
    )?;
    let stride = profile.timeline.sample_count().div_ceil(MOST_SAMPLES);
    let stride = u32::try_from(stride.max(1)).unwrap_or(u32::MAX);
    let (mut pids, mut tids) = (Interner::default(), Interner::default());
    let mut counters = Vec::new();
    for (index, process) in profile.timeline.processes.iter().enumerate() {
        let pid = unique(&mut pids, process.pid);
        let mut series = Series::all(process);
        // The viewer would draw this level as a rate, and its tracks show the threads anyway.
        series.retain(|it| it.kind != CounterKind::Threads);
        counters.extend(series.iter().map(|it| counter(it, &pid, tids.len())));
        let main = process.tracks.iter().position(|it| it.tid == process.pid);
        for (place, track) in process.tracks.iter().enumerate() {
            let is_main = place == main.unwrap_or(0);
            let job_marks = profile.timeline.marks.iter().filter(|_| index == 0);
            let marks = job_marks.chain(&process.marks).filter(|_| is_main);
            let mut tables = Tables::new(profile);
            let mut about = about(process, track, is_main);
            about["markers"] = markers(&marks.collect::<Vec<_>>(), &mut tables);
            write!(out, "{}", if tids.is_empty() { "\n" } else { ",\n" })?;
            about["pid"] = json!(pid);
            about["tid"] = json!(unique(&mut tids, track.tid));
            let samples = samples(profile, track, stride, &mut tables);
            let tables = &tables;
            serde_json::to_writer(
                &mut *out,
                &Thread {
                    about,
                    tables,
                    samples,
                },
            )?;
        }
    }
    writeln!(out, r#"],"counters":{}}}"#, json!(counters))
}

/// An id that comes again, after an exec or in another capture, needs telling apart.
fn unique(seen: &mut Interner<String>, id: i32) -> String {
    let text = match seen.contains(&id.to_string()) {
        true => format!("{id}.{}", seen.len()),
        false => id.to_string(),
    };
    seen.insert(text.clone());
    text
}

fn milliseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e6
}

fn meta(profile: &Profile) -> Value {
    let categories = CATEGORIES
        .map(|(name, colour)| json!({"name": name, "color": colour, "subcategories": ["Other"]}));
    let places = ["marker-chart", "marker-table", "timeline-overview"];
    json!({
        "preprocessedProfileVersion": VERSION,
        "version": 24,
        "product": profile.command,
        "oscpu": "Linux",
        "processType": 0,
        "interval": milliseconds(profile.period_ns),
        "startTime": milliseconds(profile.start_unix_ns),
        "symbolicated": true,
        "usesOnlyOneStackType": true,
        "sourceCodeIsNotOnSearchfox": true,
        "sampleUnits": {"time": "ms", "eventDelay": "ms", "threadCPUDelta": "\u{b5}s"},
        "categories": categories,
        "markerSchema": [{"name": "Mark", "display": places, "fields": []}],
    })
}

fn library(loaded: &LoadedModule) -> Value {
    let (name, path) = (&loaded.name, &loaded.path);
    // A Breakpad id is the build id's first 16 bytes, read as a little-endian GUID, and an age.
    let order = [3, 2, 1, 0, 5, 4, 7, 6, 8, 9, 10, 11, 12, 13, 14, 15];
    let guid = order.map(|at| loaded.module.build_id.get(at).copied().unwrap_or(0));
    json!({
        "name": name, "debugName": name, "path": path, "debugPath": path, "arch": null,
        "breakpadId": format!("{}0", hex(&guid).to_uppercase()),
        "codeId": hex(&loaded.module.build_id),
    })
}

fn about(process: &ProcessTracks, track: &Track, is_main: bool) -> Value {
    let extent = track.extent_ns();
    json!({
        "name": track.name,
        "isMainThread": is_main,
        "showMarkersInTimeline": is_main,
        "processName": process.name,
        "processType": "default",
        "processStartupTime": milliseconds(process.start_ns),
        "processShutdownTime": process.end_ns.map(milliseconds),
        "registerTime": milliseconds(extent.start),
        "unregisterTime": milliseconds(extent.end),
        "pausedRanges": [],
        "nativeSymbols": {"length": 0, "address": [], "functionSize": [], "libIndex": [], "name": []},
    })
}

fn samples(profile: &Profile, track: &Track, stride: u32, tables: &mut Tables) -> Samples {
    let mut samples = Samples {
        weight_type: "samples",
        ..Samples::default()
    };
    for slice in &track.slices {
        let running = profile.activity(slice.activity).is_running();
        let stack = tables.stack(slice.stack);
        for tick in slice.ticks().step_by(stride as usize) {
            let periods = stride.min(slice.ticks().end - tick);
            let length_ns = track.period_ns.saturating_mul(periods.into());
            samples.length += 1;
            samples.stack.push(stack);
            samples.time.push(milliseconds(track.time_ns(tick)));
            samples
                .weight
                .push(length_ns as f64 / profile.period_ns as f64);
            samples
                .cpu_us
                .push(if running { length_ns / 1000 } else { 0 });
        }
    }
    samples
}

fn markers<'p>(marks: &[&'p Mark], tables: &mut Tables<'p>) -> Value {
    let column = |value: fn(&Mark) -> Value| Value::from_iter(marks.iter().map(|it| value(it)));
    json!({
        "length": marks.len(),
        "name": Value::from_iter(marks.iter().map(|mark| tables.string(&mark.name))),
        "startTime": column(|mark| json!(milliseconds(mark.start_ns))),
        "endTime": column(|mark| json!(milliseconds(mark.end_ns))),
        "phase": column(|mark| json!(u8::from(mark.end_ns > mark.start_ns))),
        "category": column(|_| json!(0)),
        "data": column(|_| json!({"type": "Mark"})),
    })
}

/// The viewer takes changes, not values, and sums them only in the category Memory.
fn counter(series: &Series, pid: &str, thread_index: usize) -> Value {
    let is_level = series.kind == CounterKind::ResidentBytes;
    let first = series.points.first().filter(|_| !is_level);
    let mut previous = first.map_or(0, |&(_, value)| value);
    let points = || series.points.iter();
    let changes = points().map(|&(_, value)| value - std::mem::replace(&mut previous, value));
    json!({
        "name": series.name(),
        "category": if is_level { "Memory" } else { "Other" },
        "description": format!("{} ({})", series.name(), series.unit()),
        "pid": pid,
        "mainThreadIndex": thread_index,
        "samples": {
            "length": series.points.len(),
            "time": Value::from_iter(points().map(|&(time_ns, _)| milliseconds(time_ns))),
            "count": Value::from_iter(changes),
        },
    })
}
