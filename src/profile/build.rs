//! Merges inputs into a profile.

use super::filter::StackFilter;
use super::groups::Grouper;
use super::imported::add_imported;
use super::spans::add_recording;
use super::{Audience, GroupBy, Input, Interner, Part, Profile, Stacks, Timeline, View};
use crate::import::Imported;
use crate::model::recording::Recording;

/// Folded stacks don't say their rate.
pub const ASSUMED_PERIOD_NS: u64 = 10_000_000;
/// Up to here counts are exact as floating-point numbers, which is how viewers hold them.
const GREATEST_TOTAL: u64 = 1 << 53;

impl<'a> Profile<'a> {
    pub fn build(inputs: &'a [Input], view: &View) -> Self {
        let recordings: Vec<_> = inputs.iter().filter_map(Input::recording).collect();
        let mut profile = Self::empty(inputs, &recordings, view);
        let grouper = Grouper::new(view.group_by, &recordings);
        let mut filter = StackFilter::new(view);
        let factor = inputs.iter().map(Input::whole_factor).max();
        let factor = factor.filter(|_| !profile.timed).unwrap_or(1);
        if factor > 1 {
            profile.warn(format!(
                "some counts have decimals, so all were multiplied by {factor}"
            ));
        }
        profile.count_factor = factor;
        for input in inputs {
            let first_row = profile.rows.len();
            let (period_ns, stretches) = match input {
                Input::Recording(recording) => {
                    let stretches = add_recording(&mut profile, recording, &grouper, &mut filter);
                    (recording.header.period_ns, stretches as f64)
                }
                Input::Imported(sums) => {
                    let samples = add_imported(&mut profile, sums, &mut filter);
                    (sums.period_ns.unwrap_or(profile.period_ns), samples)
                }
            };
            profile.convert_rows(first_row, period_ns);
            if let Input::Imported(sums) = input
                && view.timeline
            {
                let rows = &profile.rows[first_row..];
                (profile.timeline).append_rows(&sums.name, rows, profile.period_ns);
            }
            let weight = factor as f64 * period_ns as f64 / profile.period_ns as f64;
            profile.parts.push(Part {
                rows: first_row..profile.rows.len(),
                sampling_variance: stretches * weight * weight,
            });
        }
        profile.warn_of_limits(inputs);
        profile
    }

    /// For another format of the same chosen view. It is built anew only if that needs more.
    pub fn rebuilt(self, inputs: &'a [Input], view: View) -> Self {
        if self.view.audience == view.audience && self.view.timeline >= view.timeline {
            return self;
        }
        drop(self);
        Self::build(inputs, &view)
    }

    fn empty(inputs: &'a [Input], recordings: &[&Recording], view: &View) -> Self {
        let imported = || inputs.iter().filter_map(Input::imported);
        let periods = recordings
            .iter()
            .map(|recording| recording.header.period_ns);
        let period_ns = periods
            .chain(imported().filter_map(|it| it.period_ns))
            .min();
        let durations = recordings.iter().map(|recording| {
            let window = view.window(recording);
            let periods = window.end.min(recording.ticks).saturating_sub(window.start);
            recording.header.period_ns.saturating_mul(periods.into())
        });
        let starts = recordings.iter().map(|recording| {
            let skipped = view.window(recording).start.min(recording.ticks);
            let skipped_ns = recording.header.period_ns.saturating_mul(skipped.into());
            recording.header.start_unix_ns.saturating_add(skipped_ns)
        });
        let durations = durations.chain(imported().map(|it| it.duration_ns));
        let starts = starts.chain(imported().map(|it| it.start_unix_ns).filter(|&it| it != 0));
        let program = inputs.first().map_or("", Input::program);
        Self {
            inputs,
            view: view.clone(),
            command: match view.audience {
                Audience::Server => program.to_owned(),
                _ => command_of(inputs),
            },
            program: program.to_owned(),
            period_ns: period_ns.unwrap_or(ASSUMED_PERIOD_NS),
            timed: period_ns.is_some(),
            count_factor: 1,
            start_unix_ns: starts.min().unwrap_or(0),
            duration_ns: durations.fold(0, u64::saturating_add),
            graphs: Vec::new(),
            modules: Vec::new(),
            stacks: Stacks::new(),
            groups: Interner::default(),
            activities: Interner::default(),
            rows: Vec::new(),
            parts: Vec::new(),
            timeline: Timeline::default(),
            thread_count: 0,
            idle_thread_count: 0,
            total: 0,
            warnings: Vec::new(),
            emptiness: Vec::new(),
        }
    }

    /// Restates the latest rows in the profile's period, and adds them to the total.
    fn convert_rows(&mut self, first_row: usize, period_ns: u64) {
        // What rounding takes from one row goes to the next, so that the total stays true.
        let mut carried_ns = 0;
        for mut row in self.rows.split_off(first_row) {
            let time_ns = u128::from(row.periods) * u128::from(period_ns) + carried_ns;
            carried_ns = time_ns % u128::from(self.period_ns);
            let periods = time_ns / u128::from(self.period_ns);
            row.periods = periods.min((GREATEST_TOTAL - self.total).into()) as u64;
            self.total += row.periods;
            self.rows.extend((row.periods > 0).then_some(row));
        }
    }

    fn warn_of_limits(&mut self, inputs: &[Input]) {
        for sums in inputs.iter().filter_map(Input::imported) {
            let (view, has_threads) = (&self.view, sums.owners.len() > 1);
            let has_lines = sums.frames.iter().any(|it| it.line != 0);
            let needing_a_capture = [
                ("--thread", view.thread.is_some() && !has_threads),
                ("--from", view.from.is_some()),
                ("--to", view.to.is_some()),
                ("--hide-idle", view.hide_idle),
                ("--lines", view.lines && !has_lines),
                ("--blame", view.blame),
                ("--critical-path", view.critical_path),
                (
                    "--group-by",
                    view.group_by != GroupBy::default() && !has_threads,
                ),
            ];
            for (flag, _) in needing_a_capture.into_iter().filter(|it| it.1) {
                self.warn(format!(
                    "{flag} does nothing to folded stacks and other sums; give the capture instead"
                ));
            }
            sums.warnings.iter().for_each(|it| self.warn(it.clone()));
        }
        let has_no_waits = self.graphs.iter().any(|it| it.recording.is_imported);
        if has_no_waits && (self.view.critical_path || self.view.blame) {
            self.warn("--blame and --critical-path need waits, which perf script lacks".to_owned());
        }
        for input in inputs.iter().filter(|input| !input.has_samples()) {
            self.emptiness.push(match input {
                Input::Imported(sums) => format!("{} holds no samples", sums.name),
                Input::Recording(_) => "the recording holds no samples: it was paused, or the \
                    target ended within a period; for a short one, raise --rate"
                    .to_owned(),
            });
        }
        if self.total == 0 && inputs.iter().any(Input::has_samples) {
            self.warn("the view leaves no samples; loosen its filters or its --mode".to_owned());
        }
        if self.stacks.is_full() || self.total == GREATEST_TOTAL {
            self.warn("the profile is too large to show whole; narrow it with filters".to_owned());
        }
    }
}

impl Input {
    pub fn recording(&self) -> Option<&Recording> {
        match self {
            Self::Recording(recording) => Some(recording),
            Self::Imported(_) => None,
        }
    }

    fn imported(&self) -> Option<&Imported> {
        match self {
            Self::Recording(_) => None,
            Self::Imported(sums) => Some(sums),
        }
    }

    /// After an exec, as by `env` or a wrapper script, it is the last program that counts.
    fn program(&self) -> &str {
        match self {
            Self::Recording(recording) => {
                let pid = recording.processes.get(1).map(|first| first.pid);
                let last = recording.processes.iter().rfind(|it| Some(it.pid) == pid);
                crate::waits::or_unnamed(last.map_or("", |process| &process.name))
            }
            Self::Imported(sums) => sums.name.rsplit('/').next().unwrap_or_default(),
        }
    }

    pub fn has_samples(&self) -> bool {
        match self {
            Self::Recording(recording) => !recording.spans.is_empty(),
            Self::Imported(sums) => sums.counts().next().is_some(),
        }
    }

    fn whole_factor(&self) -> u64 {
        self.imported().map_or(1, Imported::whole_factor)
    }
}

fn command_of(inputs: &[Input]) -> String {
    let commands = inputs.iter().map(|input| match input {
        Input::Recording(recording) => recording.header.command.as_str(),
        Input::Imported(sums) => sums.name.as_str(),
    });
    let commands: Interner<&str> = commands.collect();
    match (commands.first(), commands.len()) {
        (Some(first), count @ 2..) => format!("{first} and {} more", count - 1),
        (first, _) => first.copied().unwrap_or_default().to_owned(),
    }
}
