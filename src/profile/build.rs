//! Merges inputs into a profile.

use super::filter::StackFilter;
use super::groups::Grouper;
use super::spans::add_recording;
use super::{Audience, Doing, Group, Input, Interner, Profile, Row, Stacks, Timeline, View};
use crate::import::Folded;
use crate::model::record::State;
use crate::model::recording::Recording;

/// Folded stacks don't say their rate.
const ASSUMED_PERIOD_NS: u64 = 10_000_000;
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
        for input in inputs {
            match input {
                Input::Recording(recording) => {
                    let first_row = profile.rows.len();
                    add_recording(&mut profile, recording, &grouper, &mut filter);
                    profile.convert_rows(first_row, recording.header.period_ns);
                }
                Input::Folded(folded) => profile.add_folded(folded, factor, &mut filter),
            }
        }
        profile.rows.retain(|row| row.periods > 0);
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

    fn empty(inputs: &[Input], recordings: &[&Recording], view: &View) -> Self {
        let headers = || recordings.iter().map(|recording| &recording.header);
        let period_ns = headers().map(|header| header.period_ns).min();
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
        let program = inputs.first().map_or("", Input::program);
        Self {
            view: view.clone(),
            command: match view.audience {
                Audience::Server => program.to_owned(),
                _ => command_of(inputs),
            },
            program: program.to_owned(),
            period_ns: period_ns.unwrap_or(ASSUMED_PERIOD_NS),
            timed: period_ns.is_some(),
            start_unix_ns: starts.min().unwrap_or(0),
            duration_ns: durations.fold(0, u64::saturating_add),
            graphs: Vec::new(),
            modules: Vec::new(),
            stacks: Stacks::new(),
            groups: Interner::default(),
            activities: Interner::default(),
            rows: Vec::new(),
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
        for row in &mut self.rows[first_row..] {
            let time_ns = u128::from(row.periods) * u128::from(period_ns) + carried_ns;
            carried_ns = time_ns % u128::from(self.period_ns);
            let periods = time_ns / u128::from(self.period_ns);
            row.periods = periods.min((GREATEST_TOTAL - self.total).into()) as u64;
            self.total += row.periods;
        }
    }

    fn add_folded(&mut self, folded: &'a Folded, factor: u64, filter: &mut StackFilter) {
        let first_row = self.rows.len();
        let group = self.groups.insert_full(Group::default()).0 as u32;
        // For each of the file's paths, its stack and the first of its frames that is a wait.
        let mut paths = vec![(Stacks::EMPTY, None)];
        for (parent, frame) in folded.paths() {
            let (mut stack, wait) = paths[parent as usize];
            if !(self.view.no_inline && frame.is_inlined) {
                let frame = self.stacks.named(frame.name, frame.kind);
                let frame = self.stacks.add_frame(frame);
                stack = self.stacks.push(stack, frame);
            }
            paths.push((stack, wait.or(frame.wait)));
        }
        let mut carried = 0.0;
        for (path, count) in folded.counts() {
            let (stack, wait) = paths[path as usize];
            let (state, description) = wait.unwrap_or((State::Running, "running"));
            if !self.view.mode.shows(state, false) || !filter.keeps(&self.stacks, stack) {
                continue;
            }
            let description = description.to_owned();
            let doing = Doing {
                state,
                description,
                is_background: false,
            };
            let activity = self.activities.insert_full(doing).0 as u32;
            let exact = count * factor as f64 + carried;
            carried = exact - exact.round();
            self.rows.push(Row {
                group,
                stack,
                activity,
                end: None,
                periods: exact.round() as u64,
            });
        }
        self.convert_rows(first_row, self.period_ns);
        if self.view.timeline {
            let rows = &self.rows[first_row..];
            (self.timeline).append_rows(&folded.name, rows, self.period_ns);
        }
    }

    fn warn_of_limits(&mut self, inputs: &[Input]) {
        let view = &self.view;
        let needing_a_capture = [
            ("--thread", view.thread.is_some()),
            ("--from", view.from.is_some()),
            ("--to", view.to.is_some()),
            ("--hide-idle", view.hide_idle),
            ("--lines", view.lines),
            ("--blame", view.blame),
            ("--critical-path", view.critical_path),
            ("--group-by", view.group_by != super::GroupBy::default()),
        ];
        let has_folded = inputs.iter().any(|input| input.recording().is_none());
        for (flag, given) in needing_a_capture {
            if given && has_folded {
                self.warn(format!(
                    "{flag} does nothing to folded stacks; give the capture instead"
                ));
            }
        }
        for input in inputs.iter().filter(|input| !input.has_samples()) {
            self.emptiness.push(match input {
                Input::Folded(folded) => format!("{} holds no samples", folded.name),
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
            Self::Folded(_) => None,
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
            Self::Folded(folded) => folded.name.rsplit('/').next().unwrap_or_default(),
        }
    }

    fn has_samples(&self) -> bool {
        match self {
            Self::Recording(recording) => !recording.spans.is_empty(),
            Self::Folded(folded) => folded.counts().any(|(_, count)| count > 0.0),
        }
    }

    fn whole_factor(&self) -> u64 {
        match self {
            Self::Recording(_) => 1,
            Self::Folded(folded) => folded.whole_factor(),
        }
    }
}

fn command_of(inputs: &[Input]) -> String {
    let commands = inputs.iter().map(|input| match input {
        Input::Recording(recording) => recording.header.command.as_str(),
        Input::Folded(folded) => folded.name.as_str(),
    });
    let commands: Interner<&str> = commands.collect();
    match (commands.first(), commands.len()) {
        (Some(first), count @ 2..) => format!("{first} and {} more", count - 1),
        (first, _) => first.copied().unwrap_or_default().to_owned(),
    }
}
