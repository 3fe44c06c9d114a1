//! One thread's latest snapshot, and the one that it is owed.

use crate::model::Tick;
use crate::model::observation::Wait;
use crate::sys::proc::KernelEntry;

const MOST_RETAKES: u8 = 2;

pub struct Snapshots {
    /// Its first tick.
    start: Tick,
    latest: Option<(Tick, Wait)>,
    /// The tick of the latest that had a stack of its own.
    stack_since: Tick,
    retakes: u8,
    pub request: Option<SampleRequest>,
}

/// A snapshot that a backend owes.
#[derive(Clone, Copy, Debug)]
pub struct SampleRequest {
    pub since: Tick,
    pub asked_at: u64,
    /// Its time of running or waiting for a CPU, as last read by then.
    pub runnable_ns: u64,
    /// What `/proc` showed, if the thread was blocked.
    pub blocked: Option<KernelEntry>,
    /// It is probably on another CPU, and would stop within microseconds.
    pub is_prompt: bool,
}

impl Snapshots {
    pub fn new(start: Tick) -> Self {
        Self {
            start,
            latest: None,
            stack_since: start,
            retakes: 0,
            request: None,
        }
    }

    pub fn has_begun(&self, tick: Tick) -> bool {
        self.start <= tick
    }

    pub fn latest(&self) -> Option<&(Tick, Wait)> {
        self.latest.as_ref()
    }

    /// It has a snapshot, and is owed none.
    pub fn is_answered(&self) -> bool {
        self.latest.is_some() && self.request.is_none()
    }

    pub fn is_running(&self) -> bool {
        self.latest()
            .is_some_and(|(_, wait)| wait.state.is_running())
    }

    /// The tick from which a snapshot that is taken at `tick` counts.
    pub fn next_since(&self, tick: Tick) -> Tick {
        match (self.request, &self.latest) {
            (Some(request), None) => request.since,
            (Some(request), Some((latest, _))) => request.since.max(*latest),
            (None, None) => self.start.min(tick),
            (None, Some(_)) => tick,
        }
    }

    pub fn note(&mut self, since: Tick, wait: Wait, has_own_stack: bool) {
        if has_own_stack && std::mem::replace(&mut self.stack_since, since) != since {
            self.retakes = 0;
        }
        self.latest = Some((since, wait));
    }

    /// The tick from which to take again the stack that was taken at `since`, if it is still in
    /// use. Its wait may have been restated meanwhile, as when a mutex changed hands.
    pub fn retake(&mut self, since: Tick) -> Option<Tick> {
        let may =
            since == self.stack_since && self.request.is_none() && self.retakes < MOST_RETAKES;
        self.retakes += u8::from(may);
        self.latest().filter(|_| may).map(|latest| latest.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::record::State;

    #[test]
    fn a_stack_is_taken_again_even_after_its_wait_has_been_restated() {
        let mut snapshots = Snapshots::new(0);
        snapshots.note(3, Wait::plain(State::Blocked), true);
        snapshots.note(4, Wait::plain(State::Blocked), false);
        assert_eq!(
            [3, 3, 3].map(|it| snapshots.retake(it)),
            [Some(4), Some(4), None]
        );
        snapshots.note(5, Wait::plain(State::Running), true);
        assert_eq!([3, 5].map(|it| snapshots.retake(it)), [None, Some(5)]);
    }
}
