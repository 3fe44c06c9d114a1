//! The few lines that say how a recording went, and the same as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde::Serialize;

use super::terminal;
use crate::export::words::{counted, duration, percent};
use crate::model::record::{StackEnd, State};
use crate::model::recording::Recording;
use crate::profile::{Input, Profile, View};
use crate::session::MOST_DEPTH;
use crate::symbolize;

/// A fault that touches a smaller share of the samples gets no warning.
const NOTABLE_PERCENT: f64 = 1.0;
const NOTABLE_MISSED_PERCENT: f64 = 5.0;
const DOMINANT_PERCENT: f64 = 50.0;

/// Its fields are the keys of `--stats`.
#[derive(Default, Serialize)]
pub struct Summary {
    engine: String,
    period_ns: u64,
    duration_ns: u64,
    processes: u64,
    threads: u64,
    samples: u64,
    idle_samples: u64,
    whole_stacks: u64,
    truncated_stacks: u64,
    unwind_errors: BTreeMap<&'static str, u64>,
    kernel_samples: u64,
    ticks: u64,
    missed_ticks: u64,
    stops: u64,
    pause_median_ns: u64,
    pause_p99_ns: u64,
    pause_longest_ns: u64,
    dropped_stacks: u64,
    cut_transfers: u64,
    failed_calls: u64,
    unreadable_marks: u64,
    sampler_cpu_ns: u64,
    rings: Vec<Ring>,
    pub warnings: Vec<String>,
    pub files: Vec<String>,
    /// Those of the warnings that say how the target's results changed.
    #[serde(skip)]
    pub disturbances: Vec<String>,
    /// The recording goes on.
    #[serde(skip)]
    pub is_interim: bool,
    #[serde(skip)]
    max_depth: u32,
}

#[derive(Serialize)]
struct Ring {
    cpu: u32,
    lost_records: u64,
    throttles: u64,
    peak_bytes: u64,
    size_bytes: u64,
}

impl Summary {
    pub fn measure(&mut self, inputs: &[Input], profile: &Profile) {
        for input in inputs {
            if let Input::Recording(recording) = input {
                self.add_stacks(recording, &profile.view);
                self.add_costs(recording);
                self.disturbances
                    .extend(recording.costs.disturbance_warnings());
                self.warnings.extend(recording.costs.disturbance_warnings());
                self.warnings.extend(recording.warnings.iter().cloned());
                self.warnings.extend(symbolize::advice(recording));
            }
        }
        (self.period_ns, self.duration_ns) = (profile.period_ns, profile.duration_ns);
        (self.samples, self.idle_samples) = (profile.total(), profile.idle_total());
        self.warnings.extend(profile.warnings().iter().cloned());
        self.warn_of_stacks();
        self.warn_of_losses();
        let idle = percent(self.idle_samples, self.samples);
        if idle > DOMINANT_PERCENT && self.idle_samples < self.samples {
            let threads = counted(profile.idle_thread_count as u64, "thread");
            self.warnings.push(format!(
                "{} of the samples are of {threads} that never ran; --hide-idle leaves them out",
                share(self.idle_samples, self.samples)
            ));
        }
        let mut seen = BTreeSet::new();
        self.warnings.retain(|warning| seen.insert(warning.clone()));
    }

    fn add_stacks(&mut self, recording: &Recording, view: &View) {
        let pids: BTreeSet<_> = recording.processes[1..].iter().map(|it| it.pid).collect();
        let tids: BTreeSet<_> = recording.threads[1..].iter().map(|it| it.tid).collect();
        self.processes += pids.len() as u64;
        self.threads += tids.len() as u64;
        self.max_depth = self.max_depth.max(recording.header.max_depth);
        let is_wanted = |name: &String| view.thread.as_ref().is_none_or(|it| it.is_match(name));
        let wanted: Vec<bool> = recording.thread_names.iter().map(is_wanted).collect();
        for span in recording
            .spans
            .iter()
            .filter(|span| wanted[span.thread_name as usize])
        {
            let state = recording.activities[span.activity as usize].state();
            let count = match (span.end.error(), span.end) {
                _ if !view.mode.shows(state) => continue,
                _ if state == State::Kernel => &mut self.kernel_samples,
                (Some(reason), _) => self.unwind_errors.entry(reason).or_default(),
                (None, StackEnd::Root) => &mut self.whole_stacks,
                (None, _) => &mut self.truncated_stacks,
            };
            add(count, span.periods.into());
        }
    }

    /// Of several recordings, the pauses are the worst one's.
    fn add_costs(&mut self, recording: &Recording) {
        let costs = &recording.costs;
        self.engine.clone_from(&recording.header.engine);
        add(&mut self.ticks, costs.ticks);
        add(&mut self.missed_ticks, costs.missed_ticks);
        add(&mut self.stops, costs.stops);
        add(&mut self.dropped_stacks, costs.dropped_stacks);
        add(&mut self.cut_transfers, costs.cut_transfers);
        let failures = costs.disturbances.iter().filter(|it| !it.kind().is_cut());
        add(&mut self.failed_calls, sum(failures.map(|it| it.count)));
        add(&mut self.unreadable_marks, costs.unreadable_marks);
        add(&mut self.sampler_cpu_ns, costs.sampler_cpu_ns);
        self.pause_median_ns = self.pause_median_ns.max(costs.pause_median_ns);
        self.pause_p99_ns = self.pause_p99_ns.max(costs.pause_p99_ns);
        self.pause_longest_ns = self.pause_longest_ns.max(costs.pause_longest_ns);
        self.rings.extend(costs.rings.iter().map(|ring| Ring {
            cpu: ring.cpu,
            lost_records: ring.lost_records,
            throttles: ring.throttles,
            peak_bytes: ring.peak_bytes,
            size_bytes: ring.size_bytes,
        }));
    }

    fn stacks(&self) -> u64 {
        sum(self
            .unwind_errors
            .values()
            .copied()
            .chain([self.whole_stacks, self.truncated_stacks]))
    }

    fn warn_of_stacks(&mut self) {
        let stacks = self.stacks();
        let is_notable = |count| percent(count, stacks) >= NOTABLE_PERCENT;
        if is_notable(self.truncated_stacks) {
            let (share, depth) = (share(self.truncated_stacks, stacks), self.max_depth);
            let remedy = match depth {
                ..256 => "use --max-depth 512".to_owned(),
                MOST_DEPTH.. => "that is the most that can be kept".to_owned(),
                _ => format!("use --max-depth {}", (depth * 8).min(MOST_DEPTH)),
            };
            self.warnings.push(format!(
                "{share} of stacks were cut at {depth} frames; {remedy}"
            ));
        }
        for (&reason, &count) in self
            .unwind_errors
            .iter()
            .filter(|&(_, &count)| is_notable(count))
        {
            let (share, remedy) = (share(count, stacks), remedy(reason, self.engine == "perf"));
            self.warnings.push(format!(
                "{share} of stacks are partial ({reason}); {remedy}"
            ));
        }
        let all = stacks.saturating_add(self.kernel_samples);
        if self.engine == "perf" && percent(self.kernel_samples, all) >= 10.0 * NOTABLE_PERCENT {
            self.warnings.push(format!(
                "{} of the samples are in the kernel, where perf may not look; the ptrace engine \
                shows their callers",
                share(self.kernel_samples, all)
            ));
        }
    }

    fn warn_of_losses(&mut self) {
        let periods = self.ticks.saturating_add(self.missed_ticks);
        if self.missed_ticks > 2 && percent(self.missed_ticks, periods) >= NOTABLE_MISSED_PERCENT {
            self.warnings.push(format!(
                "{} of ticks were missed, and the samples before them stand in; lower --rate, or \
                free a CPU for the sampler",
                share(self.missed_ticks, periods)
            ));
        }
        let lost = sum(self.rings.iter().map(|ring| ring.lost_records));
        let throttles = sum(self.rings.iter().map(|ring| ring.throttles));
        let losses = [
            (
                self.dropped_stacks,
                "unwinding fell behind and dropped ",
                "stack",
                "; lower --rate",
            ),
            (
                lost,
                "the kernel lost ",
                "record",
                "; raise --ring-pages, or lower --rate",
            ),
            (
                throttles,
                "the kernel throttled sampling ",
                "time",
                "; lower --rate",
            ),
            (
                self.unreadable_marks,
                "skipped ",
                "line",
                " of --marks; write NAME or START_NS END_NS NAME",
            ),
        ];
        for (count, before, noun, after) in losses.into_iter().filter(|loss| loss.0 > 0) {
            self.warnings
                .push(format!("{before}{}{after}", counted(count, noun)));
        }
    }

    pub fn print(&self) {
        let samples = counted(self.samples, "sample");
        if self.engine.is_empty() {
            terminal::say(&samples);
        } else {
            let processes = if self.processes == 1 {
                "process"
            } else {
                "processes"
            };
            let whole = match self.stacks() {
                0 => String::new(),
                stacks => format!(", {} whole stacks", share(self.whole_stacks, stacks)),
            };
            let (time, threads) = (duration(self.duration_ns), counted(self.threads, "thread"));
            terminal::say(&format!(
                "{time}, {} {processes}, {threads}: {samples}{whole}",
                self.processes
            ));
            terminal::say(&format!(
                "{}; {}",
                counted(self.missed_ticks, "missed tick"),
                self.pauses()
            ));
        }
        self.warnings
            .iter()
            .for_each(|warning| terminal::warn(warning));
        if !self.files.is_empty() {
            terminal::say(&format!("Wrote {}", self.files.join(", ")));
        }
    }

    fn pauses(&self) -> String {
        let pauses = [
            self.pause_median_ns,
            self.pause_p99_ns,
            self.pause_longest_ns,
        ];
        let [median, p99, longest] = pauses.map(|ns| match ns {
            ..1_000_000 => format!("{} µs", ns.div_ceil(1000)),
            _ => duration(ns),
        });
        match self.stops {
            0 => "no thread was stopped".to_owned(),
            _ => {
                format!("pause per stop: median {median}, 99th percentile {p99}, longest {longest}")
            }
        }
    }

    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{}", serde_json::to_string_pretty(self)?)
    }
}

fn remedy(reason: &str, is_perf: bool) -> &'static str {
    let is = |end: StackEnd| end.error() == Some(reason);
    if is_perf && is(StackEnd::NotSampled) {
        "perf gives no sample until a thread has run for a period; raise --rate, or use the ptrace engine"
    } else if is(StackEnd::Dropped) || is(StackEnd::NotSampled) {
        "lower --rate"
    } else if is_perf && (is(StackEnd::StackNotCopied) || is(StackEnd::UnknownRegister)) {
        "the ptrace engine can get the rest"
    } else if is(StackEnd::UnknownRegister) {
        "those threads wait in calls that a stop would disturb"
    } else if is(StackEnd::MaybeInTransfer) {
        "`run --guard-calls` gets them at the price of slower calls, and so does --engine perf"
    } else if is(StackEnd::Spared) {
        "record without --mode blocked and --thread"
    } else if is(StackEnd::NoUnwindInfo) {
        "that code needs frame pointers or unwind tables"
    } else {
        "they stand under [unwind error] with the frames that were recovered"
    }
}

/// Never rounds to all or to nothing.
fn share(part: u64, whole: u64) -> String {
    match percent(part, whole) {
        _ if part == 0 || part == whole => format!("{:.0}%", percent(part, whole)),
        share @ 1.0..98.5 => format!("{share:.0}%"),
        share => format!("{:.1}%", share.clamp(0.1, 99.9)),
    }
}

/// The numbers may come from a damaged file.
fn add(total: &mut u64, more: u64) {
    *total = total.saturating_add(more);
}

fn sum(numbers: impl Iterator<Item = u64>) -> u64 {
    numbers.fold(0, u64::saturating_add)
}
