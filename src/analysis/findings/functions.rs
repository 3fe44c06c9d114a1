//! The functions in which a path runs or sleeps for long.

use indexmap::{IndexMap, IndexSet};

use super::work::periods;
use super::{Evidence, Finding, Kind};
use crate::model::words::counted;
use crate::waits::Step;

impl Evidence<'_, '_> {
    pub(super) fn functions<'s>(&self, path: impl Iterator<Item = &'s Step>) -> Vec<Finding> {
        let mut by_function = IndexMap::<_, Vec<&Step>>::new();
        for step in path {
            let span = self.graph.span(step.place);
            if let Some(function) = self.function(span) {
                let key = (function, self.is_running(span));
                by_function.entry(key).or_default().push(step);
            }
        }
        let mut findings = Vec::new();
        let mut small_waits = IndexMap::<String, IndexMap<&str, u64>>::new();
        for ((function, is_running), steps) in &by_function {
            match self.function_finding(function, steps) {
                Some(finding) => findings.push(finding),
                None if *is_running => {}
                None => {
                    for step in steps {
                        let wait = self.graph.call_in_words(self.graph.span(step.place));
                        let times = small_waits.entry(wait).or_default();
                        *times.entry(function).or_default() += step.ticks.len() as u64;
                    }
                }
            }
        }
        let waits = small_waits.iter();
        findings.extend(waits.filter_map(|(wait, times)| self.spread_wait(wait, times)));
        findings
    }

    /// A wait that is long only in its sum over many functions, as a test suite's sleeps are.
    fn spread_wait(&self, wait: &str, times: &IndexMap<&str, u64>) -> Option<Finding> {
        let (function, longest) = times.iter().max_by_key(|it| it.1)?;
        let total = times.values().sum();
        let text = format!(
            "the critical path waits {} on {wait} in {}, of which {function} has the most, {}",
            self.share(total),
            counted(times.len() as u64, "function"),
            self.time(*longest)
        );
        self.finding(Kind::Sleep, total, Some(function), text)
    }

    fn function_finding(&self, function: &str, steps: &[&Step]) -> Option<Finding> {
        let queued = steps.iter().map(|step| self.queued(step)).sum::<u64>();
        let periods = periods(steps.iter().copied()) - queued;
        self.is_notable(periods).then_some(())?;
        let longest = steps.iter().max_by_key(|step| step.ticks.len())?;
        let span = self.graph.span(longest.place);
        let threads =
            IndexSet::<u32>::from_iter(steps.iter().map(|it| self.graph.span(it.place).thread));
        let processes =
            IndexSet::<u32>::from_iter(threads.iter().map(|&it| self.graph.process_id(it)));
        let who = match (processes.len(), threads.len()) {
            (_, 1) => self.who(span.thread, longest.ticks.start),
            (1, count) => format!("the critical path, through {count} threads,"),
            (count, _) => format!("the critical path, through {count} processes,"),
        };
        let share = self.share(periods);
        let wait = match self.graph.recording.activity(span).lock {
            Some(_) => self.graph.describe_alike(span),
            None => self.graph.describe(span),
        };
        let (kind, text) = match self.is_running(span) {
            true => (Kind::Hot, format!("{who} runs for {share} in {function}")),
            false => (
                Kind::Sleep,
                format!("{who} waits {share} in {function}, on {wait}"),
            ),
        };
        self.finding(kind, periods, Some(function), text)
    }
}
