//! Tells the threads that have nothing to do from those whose waits matter.

use super::{Moment, Peer, Via, WaitGraph};
use crate::model::recording::Span;

/// A thread in the background spends at most one part in so many on anything but its timer.
const PARTS: u64 = 10;

#[derive(Clone, Copy, Default)]
struct Tally {
    all: u64,
    /// On a CPU, in a wait that another ends, or being waited for.
    busy: u64,
    /// It waits for a lock or for room in a pipe, or holds up a thread that does.
    is_stuck: bool,
    /// The stack of its latest wait for its timer.
    timer_node: Option<u32>,
}

impl WaitGraph<'_> {
    /// Whether no thread at all has run.
    pub fn is_at_standstill(&self) -> bool {
        self.recording.threads.iter().all(|thread| !thread.ran)
    }

    /// By thread: whether it never ran, or only its timer wakes it, and it holds nobody up.
    pub fn background_threads(&self) -> Vec<bool> {
        let mut tallies = vec![Tally::default(); self.recording.threads.len()];
        for (place, span) in (0..).zip(&self.recording.spans) {
            let own = &mut tallies[span.thread as usize];
            own.all += u64::from(span.periods);
            // On a busy machine it takes a while to get out of the call.
            let is_waking = own.timer_node == Some(span.node)
                && self.recording.activity(span).state().is_running();
            if is_waking {
                continue;
            }
            let look =
                |moment: &mut Moment| (self.link(span, moment), self.is_unwanted(span, moment));
            let unqueued = self.queued_ticks(place).end..span.ticks().end;
            for (ticks, (link, is_unwanted)) in Moment::split(unqueued, look) {
                if is_unwanted {
                    tallies[span.thread as usize].timer_node = Some(span.node);
                }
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
        Vec::from_iter(threads.map(|(thread, tally)| match thread.ran {
            true => tally.busy * PARTS < tally.all,
            false => !tally.is_stuck && !is_at_standstill,
        }))
    }

    /// Whether only its timer ends a wait, or nothing ever does.
    fn is_unwanted(&self, span: &Span, moment: &mut Moment) -> bool {
        let process = self.process_id(span.thread);
        // A main thread's sleep is its process's work. So is any wait of the job's own main thread.
        let is_work = self.family.main_thread(process) == Some(span.thread)
            && (!self.is_idle(span) || self.family.life(process).parent.is_none());
        let is_endless = self.recording.activity(span).lock.is_some() && self.is_last(span);
        let has_timer = self
            .awaited(span)
            .is_some_and(|it| it.has_timeout || is_endless);
        !is_work && has_timer && self.wake(span, moment).is_none()
    }
}
