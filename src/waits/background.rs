//! Tells the threads that have nothing to do from those whose waits matter.

use super::{Moment, Peer, Via, WaitGraph};
use crate::model::recording::Span;

/// A thread in the background spends at most one part in so many on anything but its timer.
const PARTS: u64 = 20;

#[derive(Clone, Copy, Default)]
struct Tally {
    all: u64,
    /// Running, in a wait that another ends, or being waited for.
    busy: u64,
    /// It waits for a lock or for room in a pipe, or holds up a thread that does.
    is_stuck: bool,
}

impl WaitGraph<'_> {
    /// Whether no thread at all has run.
    pub fn is_at_standstill(&self) -> bool {
        self.recording.threads.iter().all(|thread| !thread.ran)
    }

    /// By thread: whether it never ran, or only its timer wakes it, and it holds nobody up.
    pub fn background_threads(&self) -> Vec<bool> {
        let mut tallies = vec![Tally::default(); self.recording.threads.len()];
        for span in &self.recording.spans {
            tallies[span.thread as usize].all += u64::from(span.periods);
            let look =
                |moment: &mut Moment| (self.link(span, moment), self.is_unwanted(span, moment));
            for (ticks, (link, is_unwanted)) in Moment::split(span.ticks(), look) {
                let peer = link.and_then(|link| match link.peer {
                    Peer::Thread(thread) => Some(thread),
                    _ => None,
                });
                let is_stuck = link.is_some_and(|link| match link.via {
                    Via::File(end) => end.file.waits_for_holder(),
                    via => matches!(via, Via::Mutex),
                });
                let waiter = (link.is_some() || !is_unwanted).then_some(span.thread);
                for thread in waiter.into_iter().chain(peer) {
                    tallies[thread as usize].busy += ticks.len() as u64;
                    tallies[thread as usize].is_stuck |= is_stuck;
                }
            }
        }
        let is_at_standstill = self.is_at_standstill();
        let threads = self.recording.threads.iter().zip(tallies);
        Vec::from_iter(threads.map(|(thread, tally)| {
            let is_main = thread.tid == self.recording.processes[thread.process as usize].pid;
            match thread.ran {
                true => !is_main && tally.busy * PARTS < tally.all,
                false => !tally.is_stuck && !is_at_standstill,
            }
        }))
    }

    /// Whether only its timer ends a wait, or nothing ever does.
    fn is_unwanted(&self, span: &Span, moment: &mut Moment) -> bool {
        let is_endless = self.recording.activity(span).lock.is_some() && self.is_last(span);
        let has_timer = self
            .awaited(span)
            .is_some_and(|it| it.has_timeout || is_endless);
        has_timer && self.wake(span, moment).is_none()
    }
}
