//! A question about one tick, which also finds out for how long its answer holds.

use std::ops::Range;

use crate::model::Tick;

#[derive(Clone, Debug)]
pub struct Moment {
    pub tick: Tick,
    /// Around `tick`: the time for which all that has been looked up stays the same.
    pub holds: Range<Tick>,
}

impl Moment {
    pub fn at(tick: Tick) -> Self {
        let holds = 0..Tick::MAX;
        Self { tick, holds }
    }

    /// Calls `look` at the start of `ticks`, and again whenever its answer may have changed.
    pub fn split<T>(
        ticks: Range<Tick>,
        mut look: impl FnMut(&mut Self) -> T,
    ) -> impl Iterator<Item = (Range<Tick>, T)> {
        let mut tick = ticks.start;
        std::iter::from_fn(move || {
            let mut moment = (tick < ticks.end).then(|| Self::at(tick))?;
            let answer = look(&mut moment);
            tick = moment.holds.end.min(ticks.end);
            Some((moment.tick..tick, answer))
        })
    }

    /// Whether `time` has come.
    pub fn has_reached(&mut self, time: Tick) -> bool {
        match time <= self.tick {
            true => self.holds.start = self.holds.start.max(time),
            false => self.holds.end = self.holds.end.min(time),
        }
        time <= self.tick
    }

    pub fn is_within(&mut self, ticks: Range<Tick>) -> bool {
        self.has_reached(ticks.start) && !self.has_reached(ticks.end)
    }

    /// How many items, which are in the order of their times, have a time that has come.
    pub fn count_reached<T>(&mut self, items: &[T], time_of: impl Fn(&T) -> Tick) -> usize {
        let count = items.partition_point(|item| time_of(item) <= self.tick);
        for item in items.iter().skip(count.saturating_sub(1)).take(2) {
            self.has_reached(time_of(item));
        }
        count
    }

    /// The last item whose time has come, or else the first.
    pub fn current<'a, T>(
        &mut self,
        items: &'a [T],
        time_of: impl Fn(&T) -> Tick,
    ) -> Option<&'a T> {
        items.get(self.count_reached(items.get(1..)?, time_of))
    }
}
