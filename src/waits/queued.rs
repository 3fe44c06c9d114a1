//! Shares the kernel's count of each thread's wait for a CPU among its running spans.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::model::Tick;
use crate::model::recording::Recording;
use crate::model::waits::Queued;

/// A wait is reported at most so many ticks after it has ended.
const DELAY: Tick = 2;
/// A thread that mostly sleeps has few running samples. What they can't take waits for the next.
const MOST_CARRIED: u32 = 50;

/// Empty if no thread has waited.
pub fn periods_by_span(recording: &Recording) -> Vec<u32> {
    // Each thread's reports that are still to come, and the periods that no span has taken.
    let mut accounts = FxHashMap::<u32, (VecDeque<Queued>, u32)>::default();
    for queued in &recording.queued {
        accounts
            .entry(queued.thread)
            .or_default()
            .0
            .push_back(*queued);
    }
    let spans = recording
        .spans
        .iter()
        .filter(|_| !recording.queued.is_empty());
    let periods = spans.map(|span| {
        let account = accounts.get_mut(&span.thread);
        let Some((reports, owed)) =
            account.filter(|_| recording.activity(span).state().is_running())
        else {
            return 0;
        };
        let horizon = span.ticks().end.saturating_add(DELAY);
        while let Some(report) = reports.pop_front_if(|report| report.tick < horizon) {
            *owed = owed.saturating_add(report.periods);
        }
        let taken = span.periods.min(*owed);
        *owed = (*owed - taken).min(MOST_CARRIED);
        taken
    });
    periods.collect()
}
