//! What the critical path is made of: waiting for a CPU, one step of a build, or its functions.

use indexmap::IndexMap;

use super::{Evidence, Finding, Kind};
use crate::model::Tick;
use crate::model::recording::Span;
use crate::model::words::counted;
use crate::runtime::RuntimeWait;
use crate::waits::{Moment, Step};

impl Evidence<'_, '_> {
    pub(super) fn work(&self) -> Vec<Finding> {
        let graph = self.graph;
        let critical = self.clipped(graph.critical_path());
        let is_most = |periods: u64| periods * 2 > self.elapsed();
        let is_idle = |step: &&Step| self.is_idle(graph.span(step.place));
        let runs = |step: &&Step| self.is_running(graph.span(step.place));
        let mostly_waits = is_most(periods(critical.iter().filter(|step| !runs(step))));
        let busiest = match mostly_waits {
            true => self.clipped(self.busiest_thread()),
            false => Vec::new(),
        };
        // A server's main thread has no path to speak of, so its busiest thread stands in.
        let is_server = is_most(periods(critical.iter().filter(is_idle)));
        let path = if is_server { &busiest } else { &critical };
        let mut findings = Vec::from_iter(self.too_few_cpus(path));
        findings.extend(self.longest_step(path));
        findings.extend(self.functions(path.iter().filter(|step| !is_idle(step))));
        // A main thread may sleep only to give a worker of its process time.
        let work = (busiest.iter().filter(runs)).filter(|step| self.is_in_first_process(step));
        if !is_most(periods(work.clone())) {
            let idle = critical.iter().filter(is_idle);
            findings.extend(self.functions(idle.filter(|step| self.is_timeout(step))));
        } else if !is_server {
            findings.extend(self.functions(work));
        }
        findings
    }

    fn is_in_first_process(&self, step: &Step) -> bool {
        let process = self.graph.process_id(self.graph.span(step.place).thread);
        self.graph.family.life_id(process) == 1
    }

    fn clipped(&self, mut steps: Vec<Step>) -> Vec<Step> {
        steps.retain_mut(|step| {
            step.ticks = self.clip(step.ticks.clone());
            !step.ticks.is_empty()
        });
        steps
    }

    fn busiest_thread(&self) -> Vec<Step> {
        let graph = self.graph;
        let mut running = vec![0; graph.recording.threads.len()];
        for span in (graph.recording.spans.iter()).filter(|it| self.is_running(it)) {
            running[span.thread as usize] += self.clip(span.ticks()).len();
        }
        let busiest = (0..running.len()).max_by_key(|&thread| running[thread]);
        let whole = |&place: &u32| Step {
            place,
            ticks: graph.span(place).ticks(),
        };
        Vec::from_iter(
            graph
                .spans_of(busiest.unwrap_or(0) as u32)
                .iter()
                .map(whole),
        )
    }

    fn has_job_ended(&self) -> bool {
        (self.graph.family.lives.get(1)).is_some_and(|it| it.ticks.end < Tick::MAX)
    }

    /// To a job that came to an end, a `poll` with a timeout and no peer is as good as a sleep.
    fn is_idle(&self, span: &Span) -> bool {
        self.graph.is_idle(span) && !(self.has_job_ended() && self.graph.polls_for_nobody(span))
    }

    /// So is a futex that times out.
    fn is_timeout(&self, step: &Step) -> bool {
        let span = self.graph.span(step.place);
        let has_timed_out = || (self.graph).times_out(span, &mut Moment::at(step.ticks.start));
        self.has_job_ended() && (self.waits_in(span, RuntimeWait::Sleep) || has_timed_out())
    }

    pub(super) fn is_running(&self, span: &Span) -> bool {
        self.graph.recording.activity(span).state().is_running()
    }

    pub(super) fn queued(&self, step: &Step) -> u64 {
        let end = self.graph.queued_ticks(step.place).end;
        (step.ticks.start..step.ticks.end.min(end)).len() as u64
    }

    fn too_few_cpus(&self, path: &[Step]) -> Option<Finding> {
        let queued = path.iter().map(|step| self.queued(step)).sum();
        self.is_notable(queued).then_some(())?;
        let (recording, limit) = (self.graph.recording, &self.graph.recording.cpu_limit);
        let running = recording.spans.iter().filter(|span| self.is_running(span));
        let threads = running.map(|it| self.clip(it.ticks()).len()).sum::<usize>() as f64
            / self.elapsed() as f64;
        let cpus = counted(limit.cpus.into(), "CPU");
        let cause = match limit.quota {
            1.. => format!(
                ": the quota of {} is {} CPU{}",
                limit.cgroup,
                limit.quota as f64 / 1000.0,
                if limit.quota == 1000 { "" } else { "s" }
            ),
            0 if limit.cpus == 0 => String::new(),
            0 if threads > f64::from(limit.cpus) => {
                format!(": on average {threads:.1} threads want its {cpus}")
            }
            0 => format!(": other work competes for its {cpus}"),
        };
        let text = format!("the job waits {} for a CPU{cause}", self.share(queued));
        self.finding(Kind::TooFewCpus, queued, None, text)
    }

    /// Of a job of several processes, the one that holds it up longest.
    fn longest_step(&self, path: &[Step]) -> Option<Finding> {
        let graph = self.graph;
        (graph.family.lives.len() > 3).then_some(())?;
        let mut by_process = IndexMap::<u32, Vec<&Step>>::new();
        for step in path
            .iter()
            .filter(|step| !self.is_idle(graph.span(step.place)))
        {
            let process = graph.process_id(graph.span(step.place).thread);
            by_process.entry(process).or_default().push(step);
        }
        (by_process.len() > 1).then_some(())?;
        let (process, steps) = by_process
            .into_iter()
            .max_by_key(|it| periods(it.1.iter().copied()))?;
        let total = periods(steps.iter().copied());
        self.is_notable(total).then_some(())?;
        let mut moment = Moment::at(steps[0].ticks.start);
        let command = graph.family.label(process, &mut moment);
        let (alone, is_parallel) = self.time_alone(&steps);
        let function = self.dominant_function(&steps);
        let place = function
            .as_deref()
            .map_or(String::new(), |it| format!(", mostly in {it}"));
        let (kind, periods, text) = match is_parallel && self.is_notable(alone) {
            true => (
                Kind::Serial,
                alone,
                format!(
                    "for {} only `{command}` is at work{place}",
                    self.share(alone)
                ),
            ),
            false => (
                Kind::Step,
                total,
                format!(
                    "`{command}` holds up the job for {}{place}",
                    self.share(total)
                ),
            ),
        };
        self.finding(kind, periods, function.as_deref(), text)
    }

    fn dominant_function(&self, steps: &[&Step]) -> Option<String> {
        let mut times = IndexMap::<_, u64>::new();
        for step in steps {
            *times
                .entry(self.function(self.graph.span(step.place)))
                .or_default() += step.ticks.len() as u64;
        }
        let total = periods(steps.iter().copied());
        Some(
            times
                .into_iter()
                .find(|(_, time)| time * 2 > total)?
                .0?
                .to_string(),
        )
    }

    /// For how much of these steps no other thread is at work, and whether the job is parallel at
    /// other times.
    fn time_alone(&self, steps: &[&Step]) -> (u64, bool) {
        // Off the path, a `poll` with a timeout is idle: any runtime has such threads.
        let working = self.graph.recording.spans.iter().filter(|span| {
            let state = self.graph.recording.activity(span).state();
            state.is_running()
                || self.graph.recording.threads[span.thread as usize].ran
                    && !self.graph.is_idle(span)
        });
        // At each time, the change in the threads at work and in the steps under way.
        let mut changes = Vec::<(Tick, i32, i32)>::new();
        for ticks in working
            .map(|span| self.clip(span.ticks()))
            .filter(|it| !it.is_empty())
        {
            changes.extend([(ticks.start, 1, 0), (ticks.end, -1, 0)]);
        }
        changes.extend(
            steps
                .iter()
                .flat_map(|it| [(it.ticks.start, 0, 1), (it.ticks.end, 0, -1)]),
        );
        changes.sort_unstable();
        let (mut alone, mut parallel, mut threads, mut in_step) = (0, 0, 0, 0);
        for pair in changes.windows(2) {
            (threads, in_step) = (threads + pair[0].1, in_step + pair[0].2);
            let length = u64::from(pair[1].0 - pair[0].0);
            alone += if threads == 1 && in_step > 0 {
                length
            } else {
                0
            };
            parallel += if threads > 1 { length } else { 0 };
        }
        (alone, self.is_notable(parallel))
    }
}

pub(super) fn periods<'s>(steps: impl Iterator<Item = &'s Step>) -> u64 {
    steps.map(|step| step.ticks.len() as u64).sum()
}

#[cfg(test)]
mod tests {
    use super::super::findings;
    use super::*;
    use crate::profile::test_recording::RecordingBuilder;
    use crate::profile::{Profile, View};

    #[test]
    fn a_worker_is_hot_while_the_main_thread_sleeps() {
        let mut builder = RecordingBuilder::new();
        let (main, worker) = (builder.thread("app"), builder.thread("worker"));
        builder.wait(main, "main", 100, "clock_nanosleep");
        builder.run(worker, "burn", 100);
        let (inputs, view) = ([builder.input()], View::default());
        let found = findings(&Profile::build(&inputs, &view));
        let found = Vec::from_iter(found.iter().map(|it| (it.kind, it.function.as_deref())));
        assert_eq!(
            found,
            [(Kind::Hot, Some("burn")), (Kind::Sleep, Some("main"))]
        );
    }
}
