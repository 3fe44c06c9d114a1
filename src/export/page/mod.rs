//! One HTML page. The analysis is done here; its scripts, in `web/`, only filter, sum and draw.
//!
//! `web/types.js` describes the data that they get.

mod document;
mod job;
mod layer;
mod paths;
#[cfg(test)]
mod tests;

use std::io::{self, Write};

use serde_json::{Value, json};

use self::document::Document;
use self::job::Job;
use self::layer::{Layer, Limits};
use super::Format;
use super::time_diff::{details, headlines, notable};
use super::titles::{extent, title};
use crate::analysis::diff::{Comparison, Measure};
use crate::analysis::{Finding, FindingKind, Summary};
use crate::model::record::ModuleKind;
use crate::model::words::{duration, shortened};
use crate::profile::{Audience, Input, Mode, Profile, View};
use crate::runtime::Frames;

pub const FORMAT: Format = Format {
    write_diff: Some(write_diff),
    audience: Audience::People,
    needs_timeline: true,
    ..Format::new("html", &[".html", ".htm"], write)
};

const TITLE_WIDTH: usize = 80;

fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let (mut document, job) = (Document::default(), Job::new(profile));
    let chosen = &profile.view;
    let layers = add_layers(&mut document, &[profile], |view| {
        let view = View {
            critical_path: false,
            timeline: job.is_some(),
            ..view
        };
        let key = |it: &View| {
            (
                it.mode,
                it.blame,
                it.frames(),
                it.critical_path,
                it.audience,
            )
        };
        let rebuilt = (key(&view) != key(chosen)).then(|| Profile::build(profile.inputs, &view));
        Layer::new(
            &[rebuilt.as_ref().unwrap_or(profile)],
            job.as_ref(),
            Limits::USUAL,
        )
    })?;
    let summary = summary(profile);
    let unit = profile.timed.then_some(profile.period_ns as f64 / 1e9);
    let report = json!({
        "command": profile.command,
        "duration": (profile.duration_ns > 0).then(|| duration(profile.duration_ns)),
        "startedAt": (profile.start_unix_ns > 0).then_some(profile.start_unix_ns / 1_000_000),
        "facts": if summary.is_recorded() { summary.extent() } else { vec![extent(profile)] },
        "findings": Vec::from_iter(summary.findings.iter().map(|it| evidence(profile, it))),
        "warnings": summary.warnings,
        "filters": filters(chosen),
        "isTimed": profile.timed,
        "scales": [unit.unwrap_or(1.0)],
        "start": start(chosen, chosen.critical_path && job.is_some(), false),
        "layers": layers,
        "job": job,
        "diff": null,
    });
    document.write(&title(profile, TITLE_WIDTH), &report, out)
}

fn write_diff(comparison: &Comparison, out: &mut dyn Write) -> io::Result<()> {
    let (mut document, [before, after]) = (Document::default(), &comparison.sides);
    let layers = add_layers(&mut document, &[before, after], |view| {
        Layer::new(
            &comparison.with_view(&view).sides.each_ref(),
            None,
            Limits::USUAL,
        )
    })?;
    let (verdict, changes) = (comparison.verdict(), comparison.changes());
    let rows = notable(&changes, (25, 15)).into_iter().map(|it| {
        json!({
            "name": it.function,
            "before": it.sides.0[0].mean(),
            "after": it.sides.0[1].mean(),
            "wait": it.wait,
            "isBeyondNoise": it.sides.is_beyond_noise(),
        })
    });
    let warnings = [before, after]
        .into_iter()
        .flat_map(|it| summary(it).warnings);
    let mut filters = filters(&after.view);
    filters.extend(
        after
            .view
            .critical_path
            .then(|| "--critical-path".to_owned()),
    );
    let command = match before.command == after.command {
        true => after.command.clone(),
        false => format!("{} \u{2192} {}", before.command, after.command),
    };
    let report = json!({
        "command": command,
        "duration": null,
        "startedAt": null,
        "facts": details(comparison, &verdict),
        "findings": [],
        "warnings": Vec::from_iter(indexmap::IndexSet::<_>::from_iter(warnings)),
        "filters": filters,
        "isTimed": true,
        "scales": comparison.scales(),
        "start": start(&after.view, false, comparison.terms.by == Some(Measure::Share)),
        "layers": layers,
        "job": null,
        "diff": {
            "headlines": headlines(comparison, &verdict, &changes),
            "hasFailed": verdict.has_failed(),
            "changes": Vec::from_iter(rows),
        },
    });
    document.write(
        &format!("Diff of {}", shortened(&command, TITLE_WIDTH)),
        &report,
        out,
    )
}

/// A layer has all of the time under one choice of stacks, so that the page can choose the mode.
fn add_layers(
    document: &mut Document,
    profiles: &[&Profile],
    build: impl Fn(View) -> io::Result<Layer>,
) -> io::Result<Vec<Value>> {
    let (chosen, mut layers) = (&profiles[0].view, Vec::new());
    let recordings = || {
        profiles
            .iter()
            .flat_map(|it| it.inputs)
            .filter_map(Input::recording)
    };
    let has_runtime = recordings()
        .flat_map(|it| &it.modules)
        .any(|it| it.kind() == ModuleKind::Runtime);
    let may_blame = recordings().any(|it| !it.is_imported);
    for frames in [Frames::Mixed, Frames::All, Frames::Native] {
        let is_wanted = frames == chosen.frames() || has_runtime && frames != Frames::All;
        for blame in [false, true]
            .into_iter()
            .filter(|&it| is_wanted && (!it || may_blame))
        {
            let view = View {
                mode: Mode::Wall,
                frames: Some(frames),
                audience: Audience::People,
                blame,
                ..chosen.clone()
            };
            let blob = document.add(&build(view)?)?;
            layers.push(json!({"frames": frames_name(frames), "blame": blame, "blob": blob}));
        }
    }
    Ok(layers)
}

fn summary(profile: &Profile) -> Summary {
    let mut summary = Summary::default();
    let recordings = profile.inputs.iter().filter_map(Input::recording);
    summary
        .warnings
        .extend(recordings.filter_map(|it| it.damage.clone()));
    summary.measure(profile);
    summary
}

/// The view that the page opens with.
fn start(view: &View, critical: bool, share: bool) -> Value {
    json!({
        "mode": mode_name(view.mode),
        "blame": view.blame,
        "frames": frames_name(view.frames()),
        "inverted": view.reverse,
        "critical": critical,
        "share": share,
    })
}

/// A finding, with the view that shows it best.
fn evidence(profile: &Profile, finding: &Finding) -> Value {
    use FindingKind::*;
    let (mode, blame, critical) = match finding.kind {
        Deadlock | Hang | Stage | Gil | Lock | Peer | Handoff => (Mode::Wall, true, false),
        Serial | Step => (Mode::Wall, false, true),
        TooFewCpus => (Mode::Queued, false, false),
        Hot => (Mode::Cpu, false, false),
        Sleep | BlockedLoop => (Mode::Wall, false, false),
    };
    let stacks = &profile.stacks;
    let frame = finding.function.as_ref().and_then(|name| {
        (stacks.frames.iter()).find(|it| shortened(stacks.text(it.function), 100) == *name)
    });
    json!({
        "text": finding.text,
        "view": {
            "mode": mode_name(mode),
            "blame": blame,
            "critical": critical,
            "name": frame.map_or("", |it| stacks.text(it.label)),
        },
    })
}

/// The options whose effect the page can't undo.
fn filters(view: &View) -> Vec<String> {
    let patterns = [
        ("--thread", &view.thread),
        ("--focus", &view.focus),
        ("--ignore", &view.ignore),
    ];
    let patterns = patterns
        .into_iter()
        .filter_map(|(flag, it)| Some(format!("{flag} {}", it.as_ref()?)));
    let times = [("--from", view.from), ("--to", view.to)].into_iter();
    let times = times.filter_map(|(flag, it)| Some(format!("{flag} {}", it?.as_secs_f64())));
    patterns
        .chain(times)
        .chain(view.hide_idle.then(|| "--hide-idle".to_owned()))
        .collect()
}

fn mode_name(mode: Mode) -> &'static str {
    match mode {
        Mode::Wall => "wall",
        Mode::Cpu => "cpu",
        Mode::OnCpu => "oncpu",
        Mode::Queued => "queued",
        Mode::Blocked => "blocked",
    }
}

fn frames_name(frames: Frames) -> &'static str {
    match frames {
        Frames::All => "all",
        Frames::Mixed => "mixed",
        Frames::Native => "native",
    }
}
