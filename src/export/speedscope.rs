//! speedscope's own format: one profile per thread, in time order.

use std::cmp::Reverse;
use std::io::{self, Write};

use serde_json::json;

use super::Format;
use crate::profile::{Interner, Profile, Track};

pub const FORMAT: Format = Format {
    needs_timeline: true,
    ..Format::new("speedscope", &[".speedscope.json"], write)
};

fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let stacks = &profile.stacks;
    // Frames at different addresses of one function are one frame to speedscope.
    let mut names = Interner::default();
    let frame_numbers: Vec<usize> = (stacks.frames.iter())
        .map(|frame| names.insert_full((frame.label, frame.file)).0)
        .collect();
    let frames = names.iter().map(|&(label, file)| match stacks.text(file) {
        "" => json!({"name": stacks.text(label)}),
        file => json!({"name": stacks.text(label), "file": file}),
    });
    write!(
        out,
        r#"{{"$schema":"https://www.speedscope.app/file-format-schema.json","exporter":"sampler","name":{},"activeProfileIndex":{},"shared":{{"frames":{}}},"profiles":["#,
        json!(profile.command),
        busiest_track(profile),
        serde_json::Value::from_iter(frames),
    )?;
    for (index, (process, track)) in profile.timeline.tracks().enumerate() {
        let idle = if track.idle { " [idle]" } else { "" };
        let name = format!(
            "{} ({}): {} ({}){idle}",
            process.name, process.pid, track.name, track.tid
        );
        write!(out, "{}", if index > 0 { ",\n" } else { "\n" })?;
        write_track(profile, &name, track, &frame_numbers, out)?;
    }
    writeln!(out, "]}}")
}

/// The thread that has run for longest is the one to open on.
fn busiest_track(profile: &Profile) -> usize {
    let tracks = profile.timeline.tracks().enumerate();
    let busiest = tracks.min_by_key(|(_, (_, track))| {
        let slices = track.slices.iter();
        let running = slices.filter(|slice| profile.activity(slice.activity).is_running());
        let periods: u64 = running.map(|slice| u64::from(slice.periods)).sum();
        (Reverse(periods), track.idle)
    });
    busiest.map_or(0, |(index, _)| index)
}

fn write_track(
    profile: &Profile,
    name: &str,
    track: &Track,
    frame_numbers: &[usize],
    out: &mut dyn Write,
) -> io::Result<()> {
    let (unit, weight) = match profile.timed {
        true => ("milliseconds", track.period_ns as f64 / 1e6),
        false => ("none", 1.0),
    };
    let (name, total) = (json!(name), track.periods() as f64 * weight);
    write!(
        out,
        r#"{{"type":"sampled","name":{name},"unit":"{unit}","startValue":0,"endValue":{total},"samples":["#
    )?;
    for (index, slice) in track.slices.iter().enumerate() {
        let frames = profile.stacks.frame_ids(slice.stack);
        let mut frames: Vec<_> = frames.map(|id| frame_numbers[id as usize]).collect();
        frames.reverse();
        write!(out, "{}", if index > 0 { "," } else { "" })?;
        serde_json::to_writer(&mut *out, &frames)?;
    }
    write!(out, r#"],"weights":"#)?;
    let weights = track
        .slices
        .iter()
        .map(|slice| f64::from(slice.periods) * weight);
    serde_json::to_writer(&mut *out, &weights.collect::<Vec<_>>())?;
    write!(out, "}}")
}
