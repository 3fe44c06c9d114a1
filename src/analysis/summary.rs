//! The few lines that say how a recording went, and the same as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde::{Serialize, Serializer};

use super::findings::{self, Finding, findings};
use crate::model::record::{Engine, StackEnd, State};
use crate::model::recording::Recording;
use crate::model::runtime::MOST_FRAMES;
use crate::model::words::{counted, duration, percent};
use crate::model::{MEASURED_DEPTH, MOST_DEPTH};
use crate::profile::{Input, Profile};
use crate::symbolize;

/// A fault that touches a smaller share of the samples gets no warning.
const NOTABLE_PERCENT: f64 = 1.0;
const NOTABLE_MISSED_PERCENT: f64 = 5.0;
const NOTABLE_STRIDE: u64 = 3;
const MOST_WARNINGS: usize = 3;
const DOMINANT_PERCENT: f64 = 50.0;
/// That a shorter recording has no samples is no surprise, and not worth breaking `-q` for.
const BRIEF_PERIODS: u64 = 10;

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
    #[serde(serialize_with = "by_reason")]
    unwind_errors: BTreeMap<StackEnd, u64>,
    kernel_samples: u64,
    ticks: u64,
    missed_ticks: u64,
    wake_delay_ns: u64,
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
    pub findings: Vec<Finding>,
    pub warnings: Vec<String>,
    pub files: Vec<String>,
    /// The warnings that are given even when quiet: a target's results changed, or nothing was seen.
    #[serde(skip)]
    alarms: Vec<String>,
    /// The recording goes on.
    #[serde(skip)]
    pub is_interim: bool,
    /// Those of `truncated_stacks` that no option can help.
    #[serde(skip)]
    truncated_runtime_stacks: u64,
    #[serde(skip)]
    max_depth: u32,
    #[serde(skip)]
    deepest_stack: u32,
    #[serde(skip)]
    known_engine: Option<Engine>,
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
    pub fn measure(&mut self, profile: &Profile) {
        let mut advice = Vec::new();
        for input in profile.inputs {
            if let Input::Recording(recording) = input {
                self.max_depth = self.max_depth.max(recording.header.max_depth);
                self.add_costs(recording);
                self.alarms.extend(recording.costs.disturbance_warnings());
                (self.warnings).extend(
                    recording
                        .naming_warnings
                        .iter()
                        .chain(&recording.warnings)
                        .cloned(),
                );
                advice.extend(symbolize::advice(recording));
            }
        }
        let emptiness = profile.emptiness.iter().cloned();
        match profile.duration_ns / BRIEF_PERIODS < profile.period_ns {
            true => self.warnings.extend(emptiness),
            false => self.alarms.extend(emptiness),
        }
        self.warnings.splice(..0, self.alarms.iter().cloned());
        self.add_stacks(profile);
        let families = profile.graphs.iter().map(|graph| &graph.family);
        self.processes = sum(families.map(|it| it.lives[1..].len() as u64));
        (self.threads, self.findings) = (profile.thread_count as u64, findings(profile));
        (self.period_ns, self.duration_ns) = (profile.period_ns, profile.duration_ns);
        (self.samples, self.idle_samples) = (profile.total(), profile.idle_total());
        self.warnings.extend(profile.warnings().iter().cloned());
        // Only the first few are printed, and what was lost matters more than what has no name.
        self.warn_of_losses();
        self.warn_of_stacks();
        self.warnings.extend(findings::advice(profile));
        self.warnings.append(&mut advice);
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

    fn add_stacks(&mut self, profile: &Profile) {
        for (row, end) in profile.rows.iter().filter_map(|row| Some((row, row.end?))) {
            *match end {
                _ if profile.activity(row.activity).state == State::Kernel => {
                    &mut self.kernel_samples
                }
                StackEnd::Root => &mut self.whole_stacks,
                StackEnd::Truncated | StackEnd::RuntimeTruncated => &mut self.truncated_stacks,
                error => self.unwind_errors.entry(error).or_default(),
            } += row.periods;
            self.truncated_runtime_stacks +=
                u64::from(end == StackEnd::RuntimeTruncated) * row.periods;
        }
    }

    /// Of several recordings, the pauses are the worst one's.
    fn add_costs(&mut self, recording: &Recording) {
        let costs = &recording.costs;
        self.engine.clone_from(&recording.header.engine);
        self.known_engine = recording.header.known_engine();
        add(&mut self.ticks, costs.ticks);
        add(&mut self.missed_ticks, costs.missed_ticks);
        add(&mut self.stops, costs.stops);
        self.deepest_stack = self.deepest_stack.max(costs.deepest_stack);
        let delay_ns = (costs.longest_stride).saturating_mul(recording.header.period_ns);
        self.wake_delay_ns = self.wake_delay_ns.max(delay_ns);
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
        if is_notable(self.truncated_runtime_stacks) {
            let share = share(self.truncated_runtime_stacks, stacks);
            self.warnings.push(format!(
                "{share} of stacks were cut at {MOST_FRAMES} runtime frames; that is the most that can be kept"
            ));
        }
        let truncated = self
            .truncated_stacks
            .saturating_sub(self.truncated_runtime_stacks);
        if is_notable(truncated) {
            let (share, depth) = (share(truncated, stacks), self.max_depth);
            let remedy = depth_remedy(depth, self.deepest_stack);
            self.warnings.push(format!(
                "{share} of stacks were cut at {depth} frames; {remedy}"
            ));
        }
        for (&error, &count) in self.unwind_errors.iter().filter(|it| is_notable(*it.1)) {
            let (share, reason) = (share(count, stacks), error.error().unwrap_or_default());
            let remedy = remedy(error, self.known_engine);
            self.warnings.push(format!(
                "{share} of stacks are partial ({reason}); {remedy}"
            ));
        }
        let all = stacks.saturating_add(self.kernel_samples);
        if self.known_engine == Some(Engine::Perf)
            && percent(self.kernel_samples, all) >= 10.0 * NOTABLE_PERCENT
        {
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

    /// What comes before the warnings.
    pub fn headlines(&self) -> Vec<String> {
        let findings = self.findings.iter().map(|finding| finding.text.clone());
        findings.chain(self.extent()).collect()
    }

    /// Whether some input is a recording of our own.
    pub fn is_recorded(&self) -> bool {
        !self.engine.is_empty()
    }

    /// How much was recorded, and at what cost.
    pub fn extent(&self) -> Vec<String> {
        let samples = counted(self.samples, "sample");
        if !self.is_recorded() {
            return vec![samples];
        }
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
        let missed = counted(self.missed_ticks, "missed tick");
        let extent = format!(
            "{time}, {} {processes}, {threads}: {samples}{whole}",
            self.processes
        );
        let mut costs = format!("{missed}; {}", self.pauses());
        if self.wake_delay_ns > self.period_ns.saturating_mul(NOTABLE_STRIDE) {
            let delay = duration(self.wake_delay_ns);
            costs += &format!("; sleeping threads were checked every {delay}");
        }
        vec![extent, costs]
    }

    /// At most three. Each change to a target's results is in one of them.
    pub fn chief_warnings(&self, is_quiet: bool) -> Vec<String> {
        let mut shown = if is_quiet {
            self.alarms.clone()
        } else {
            self.warnings.clone()
        };
        let rest = shown.split_off(shown.len().min(MOST_WARNINGS));
        let (alarms, lesser): (Vec<_>, Vec<_>) =
            rest.into_iter().partition(|it| self.alarms.contains(it));
        if let Some(last) = shown.last_mut() {
            alarms
                .iter()
                .for_each(|alarm| *last += &format!("; also {alarm}"));
            if !lesser.is_empty() {
                *last += &format!(" (and {} more, which --stats lists)", lesser.len());
            }
        }
        shown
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

fn depth_remedy(depth: u32, deepest: u32) -> String {
    // Only a few were measured, so there is room for deeper ones.
    let enough = |frames: u32| {
        (frames.min(MOST_DEPTH) * 3 / 2)
            .next_multiple_of(50)
            .min(MOST_DEPTH)
    };
    match depth {
        MOST_DEPTH.. => "that is the most that can be kept".to_owned(),
        _ if deepest > depth && deepest >= MEASURED_DEPTH => format!(
            "some had {deepest} or more, so use --max-depth {}",
            enough(deepest.saturating_mul(4))
        ),
        _ if deepest > depth => format!(
            "the deepest seen had {deepest}, so use --max-depth {}",
            enough(deepest)
        ),
        _ => format!("use --max-depth {}", (depth * 8).clamp(512, MOST_DEPTH)),
    }
}

fn remedy(error: StackEnd, engine: Option<Engine>) -> &'static str {
    use StackEnd::*;
    match (error, engine) {
        (NotSampled, Some(Engine::Perf)) => {
            "perf gives no sample until a thread has run for a period; raise --rate, or use the ptrace engine"
        }
        (RuntimeNotRead, Some(Engine::Perf)) => {
            "perf gets them only of waiting threads; the ptrace engine gets them all"
        }
        (Dropped | NotSampled, _) => "lower --rate",
        (StackNotCopied | UnknownRegister, Some(Engine::Perf)) => {
            "the ptrace engine can get the rest"
        }
        (UnknownRegister, _) => "those threads wait in calls that a stop would disturb",
        (MaybeInTransfer, _) => {
            "`run --guard-calls` gets them at the price of slower calls, and so does --engine perf"
        }
        (BetweenLooks, _) => {
            "so many threads wake that short runs are over before their look, and only their time is known"
        }
        (Spared, _) => "record without --mode blocked and --thread",
        (NoUnwindInfo, _) => "that code needs frame pointers or unwind tables",
        _ => "they stand under [unwind error] with the frames that were recovered",
    }
}

fn by_reason<S: Serializer>(errors: &BTreeMap<StackEnd, u64>, out: S) -> Result<S::Ok, S::Error> {
    let reasons = errors
        .iter()
        .filter_map(|(end, count)| Some((end.error()?, count)));
    out.collect_map(BTreeMap::from_iter(reasons))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_warnings_are_printed_and_no_alarm_is_lost() {
        let words = |text: &str| text.split(' ').map(str::to_owned).collect();
        let summary = Summary {
            alarms: words("a b c d"),
            warnings: words("a b c d e f"),
            ..Summary::default()
        };
        let last = "c; also d (and 2 more, which --stats lists)";
        assert_eq!(summary.chief_warnings(false), ["a", "b", last]);
        assert_eq!(summary.chief_warnings(true), ["a", "b", "c; also d"]);
    }
}
