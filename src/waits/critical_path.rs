//! The chain of work that decided when the job ended.
//!
//! It is found backward from the end of the first process. A thread's time is its own, until a wait
//! that another thread ended: from there back it is that one's. At a thread's start the path goes on
//! in its creator.

use std::ops::Range;

use super::{Link, Moment, Peer, Via, WaitGraph};
use crate::model::Tick;
use crate::model::recording::Span;
use crate::model::waits::FileWait;

const MOST_WAITERS: usize = 64;
/// Of the threads that a process ended with, so many are asked whether it was their doing.
const MOST_LAST_THREADS: usize = 256;
/// On a busy machine, the threads of a process can take so long to end.
const EXIT_TICKS: Tick = 10;

/// A part of one span.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// The span's place in the recording.
    pub place: u32,
    pub ticks: Range<Tick>,
}

/// A thread that the path has left, and may come back to.
struct Waiter {
    thread: u32,
    since: Tick,
    /// It asked a server or wanted a lock. What the other did before that is not its concern.
    is_request: bool,
}

struct Walk<'g, 'a> {
    graph: &'g WaitGraph<'a>,
    thread: u32,
    /// All from this tick on is accounted for.
    time: Tick,
    waiters: Vec<Waiter>,
    /// The threads that the path has been in at this time, so that it can't go round in a circle.
    visited: Vec<u32>,
    steps: Vec<Step>,
}

impl WaitGraph<'_> {
    /// In time order. It covers each tick of the first process's life once, apart from pauses.
    pub fn critical_path(&self) -> Vec<Step> {
        let Some(root) = self.family.lives.get(1) else {
            return Vec::new();
        };
        let time = root.ticks.end.min(self.recording.ticks);
        let mut moment = Moment::at(time.saturating_sub(1));
        let last = self.family.program(1, &mut moment);
        let Some(thread) = last.and_then(|process| self.last_thread(process, &mut moment)) else {
            return Vec::new();
        };
        let mut walk = Walk {
            graph: self,
            thread,
            time,
            waiters: Vec::new(),
            visited: Vec::new(),
            steps: Vec::new(),
        };
        while walk.time > 0 && walk.step_back().is_some() {}
        walk.steps.reverse();
        walk.steps
    }

    /// The main thread, unless that is idle at a time when exactly one other runs.
    fn last_thread(&self, process: u32, moment: &mut Moment) -> Option<u32> {
        let main = self.family.main_thread(process)?;
        let main_span = self.span_at(main, moment);
        if main_span.is_some_and(|span| !self.is_idle(span) || self.link(span, moment).is_some()) {
            return Some(main);
        }
        let threads = self
            .family
            .threads(process)
            .iter()
            .rev()
            .take(MOST_LAST_THREADS);
        let spans = Vec::from_iter(threads.filter_map(|&thread| self.span_at(thread, moment)));
        let is_running = |span: &&&Span| self.recording.activity(span).state().is_running();
        match Vec::from_iter(spans.iter().filter(is_running))[..] {
            [only] => Some(only.thread),
            _ => main_span.or(spans.first().copied()).map(|span| span.thread),
        }
    }
}

impl Walk<'_, '_> {
    fn step_back(&mut self) -> Option<()> {
        let (graph, mut moment) = (self.graph, Moment::at(self.time - 1));
        self.visited.push(self.thread);
        let has_begun = |it: &Waiter, moment: &mut Moment| moment.has_reached(it.since);
        let answered =
            (self.waiters.iter()).position(|it| it.is_request && !has_begun(it, &mut moment));
        if let Some(waiter) = answered {
            return self.return_to(waiter);
        }
        let Some(place) = graph.place_at(self.thread, &mut moment) else {
            return self.pass_gap(moment);
        };
        let span = graph.span(place);
        let link = graph.link(span, &mut moment);
        if let Some(link) = link
            && let Some(peer) = self.peer(link, &mut moment)
            && !self.visited.contains(&peer)
        {
            let is_request = match link.via {
                Via::File(end) => end.file.is_socket() || end.file.kind() == FileWait::Lock,
                via => matches!(via, Via::Mutex),
            };
            let (thread, since) = (self.thread, span.start);
            self.waiters
                .drain(..(self.waiters.len() + 1).saturating_sub(MOST_WAITERS));
            self.waiters.push(Waiter {
                thread,
                since,
                is_request,
            });
            return self.go_to(peer);
        }
        // It had nothing to do yet, so the time is that of whoever was about to wait for it.
        if link.is_none()
            && graph.is_idle(span)
            && !graph.is_woken_by_child(span, &mut moment)
            && let Some(waiter) = self
                .waiters
                .iter()
                .rposition(|it| !has_begun(it, &mut moment))
        {
            return self.return_to(waiter);
        }
        if link.is_none()
            && let Some(main) = self.main_thread_instead(span, &mut moment)
        {
            return self.go_to(main);
        }
        let ticks = moment.holds.start..self.time;
        self.time = ticks.start;
        self.visited.clear();
        self.steps.push(Step { place, ticks });
        Some(())
    }

    /// An idle thread runs once more to die with its process. Though it may be the last to run,
    /// its wait decided nothing.
    fn main_thread_instead(&self, span: &Span, moment: &mut Moment) -> Option<u32> {
        let (graph, process) = (self.graph, self.graph.process_id(self.thread));
        let end = graph.family.life(process).ticks.end;
        let is_awaited = |it: &Waiter| graph.process_id(it.thread) == process;
        let is_bystander = graph.is_idle(span)
            && span.ticks().end.saturating_add(EXIT_TICKS) >= end
            && !self.waiters.iter().any(is_awaited);
        let main = graph.family.main_thread(process).filter(|_| is_bystander)?;
        (!self.visited.contains(&main) && graph.place_at(main, moment).is_some()).then_some(main)
    }

    fn peer(&self, link: Link, moment: &mut Moment) -> Option<u32> {
        let (graph, Peer::Thread(thread)) = (self.graph, link.peer) else {
            return None;
        };
        let process = graph.process_id(thread);
        let is_process_end =
            moment.has_reached(graph.family.life(process).ticks.end.saturating_sub(1));
        let thread = match link.via {
            Via::Child if is_process_end && process != graph.process_id(self.thread) => {
                graph.last_thread(process, moment)?
            }
            _ => thread,
        };
        graph.place_at(thread, moment).map(|_| thread)
    }

    /// The thread has no sample here: it had yet to start, or sampling was paused.
    fn pass_gap(&mut self, mut moment: Moment) -> Option<()> {
        let family = &self.graph.family;
        if moment.has_reached(family.thread_ticks(self.thread).start) {
            self.time = moment.holds.start;
            self.visited.clear();
            return Some(());
        }
        match family
            .creator(self.thread)
            .filter(|it| !self.visited.contains(it))
        {
            Some(creator) => self.go_to(creator),
            None => self.return_to(self.waiters.len().checked_sub(1)?),
        }
    }

    fn go_to(&mut self, thread: u32) -> Option<()> {
        let earlier = self.waiters.iter().position(|it| it.thread == thread);
        self.waiters.truncate(earlier.unwrap_or(usize::MAX));
        self.thread = thread;
        Some(())
    }

    fn return_to(&mut self, waiter: usize) -> Option<()> {
        self.go_to(self.waiters[waiter].thread)
    }
}

#[cfg(test)]
mod tests {
    use crate::profile::View;
    use crate::profile::test_recording::RecordingBuilder;

    #[test]
    fn an_idle_thread_that_is_the_last_to_die_has_decided_nothing() {
        let mut builder = RecordingBuilder::new();
        let (main, pool) = (builder.thread("app"), builder.thread("pool"));
        builder.run(main, "work", 99);
        builder.lock(pool, "park", 98, "jobs", 0);
        builder.run(pool, "exit", 2);
        builder.recording.threads[main as usize].end = Some(99);
        builder.recording.threads[pool as usize].end = Some(100);
        let view = View {
            critical_path: true,
            ..View::default()
        };
        assert_eq!(
            builder.text("folded", &view),
            "app;pool;exit 2\napp;work 98\n"
        );
    }
}
