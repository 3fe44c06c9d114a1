//! Lowers the rate at which a large set is looked at, so that each tick costs about the same.

use crate::model::Tick;

/// However large the set, a turn comes about this often.
const LONGEST_STRIDE: Tick = 100;

/// One set. Every member asks on every tick, which gives its size for the next.
pub struct Turns {
    /// Up to this size, all of it is looked at on every tick.
    small: u32,
    /// Otherwise this much of it is.
    pub per_tick: u32,
    /// Where a tick would take fewer turns, they are put off until it takes about so many.
    batch_size: u32,
    /// The next tick that takes them, which may be this one.
    batch_at: Tick,
    size: u32,
    last_size: u32,
    tick: Tick,
    stride: Tick,
    random: fastrand::Rng,
}

/// One member's next turn.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Turn {
    #[default]
    Now,
    /// It has just joined, and its first turn must not depend on why.
    Undecided,
    At(Tick),
}

impl Turns {
    pub fn new(small: u32, per_tick: u32) -> Self {
        Self {
            small,
            per_tick,
            batch_size: 1,
            batch_at: 0,
            size: 0,
            last_size: 0,
            tick: 0,
            stride: 1,
            random: fastrand::Rng::with_seed(small.into()),
        }
    }

    /// The first look of a tick costs several times as much as the next, which finds the caches warm.
    pub fn in_batches(self, batch_size: u32) -> Self {
        Self { batch_size, ..self }
    }

    pub fn begin_tick(&mut self, tick: Tick) {
        let size = std::mem::take(&mut self.size);
        (self.tick, self.last_size) = (tick, size);
        self.stride = match size > self.small {
            true => size.div_ceil(self.per_tick).min(LONGEST_STRIDE),
            false => 1,
        };
        if tick > self.batch_at {
            self.batch_at = tick.saturating_add(self.random.u32(..=self.longest_delay()));
        }
    }

    fn longest_delay(&self) -> Tick {
        let ticks_per_batch = self.batch_size * self.stride / self.last_size.max(1);
        (2 * ticks_per_batch.saturating_sub(1)).min(self.stride / 4)
    }

    /// As it was at the tick before, unless it has been seen to grow since.
    pub fn size(&self) -> u32 {
        self.last_size.max(self.size)
    }

    /// The mean number of ticks from one turn to the next.
    pub fn stride(&self) -> Tick {
        self.stride
    }

    /// Stands in for `take` where that would say no, and says whether it has.
    pub fn pass(&mut self, turn: Turn, size: u32) -> bool {
        let is_ahead =
            |at: Tick| (1..self.stride + self.stride / 2).contains(&at.wrapping_sub(self.tick));
        let is_put_off = self.tick < self.batch_at && self.stride > 1;
        let is_early = matches!(turn, Turn::At(at) if is_ahead(at) || is_put_off);
        self.size = self.size.saturating_add(if is_early { size } else { 0 });
        is_early
    }

    /// Whether it is the turn of a member of this size.
    pub fn take(&mut self, turn: &mut Turn, size: u32) -> bool {
        if self.pass(*turn, size) {
            return false;
        }
        self.size = self.size.saturating_add(size);
        let (tick, stride) = (self.tick, self.stride);
        let wait = match *turn {
            Turn::Now => 0,
            Turn::At(at) if at <= tick => 0,
            _ => self.random.u32(..stride),
        };
        // The gaps vary, so that they don't keep step with periodic work.
        let gap = self
            .random
            .u32(stride - stride / 2..=stride + stride / 2 - self.longest_delay());
        *turn = Turn::At(tick.saturating_add(if wait == 0 { gap } else { wait }));
        wait == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean number of looks in a tick, and the longest gap between two at one member.
    fn looks(members: usize) -> (usize, Tick) {
        let (looks, longest, _) = simulate(Turns::new(32, 10), members);
        (looks, longest)
    }

    /// The same, and the percentage of the ticks that have a look.
    fn simulate(mut turns: Turns, members: usize) -> (usize, Tick, usize) {
        let mut all = vec![(Turn::Now, 0); members];
        let (mut looks, mut longest, mut busy_ticks) = (0, 0, 0);
        for tick in 0..3000 {
            turns.begin_tick(tick);
            let before = looks;
            for (turn, last) in &mut all {
                if turns.take(turn, 1) {
                    longest = longest.max(tick - std::mem::replace(last, tick));
                    looks += usize::from(tick >= 1000);
                }
            }
            busy_ticks += usize::from(looks > before);
        }
        ((looks + 1000) / 2000, longest, busy_ticks / 20)
    }

    #[test]
    fn batches_keep_the_rate_and_the_longest_gap() {
        let batched = |members| simulate(Turns::new(32, 1).in_batches(8), members);
        assert_eq!(batched(32), (32, 1, 100));
        assert!(matches!(batched(100), (1, ..=150, 10..16)));
        assert_eq!(batched(2000), (20, 150, 100));
    }

    #[test]
    fn only_a_large_set_takes_turns_and_none_waits_for_ever() {
        assert_eq!(looks(32), (32, 1));
        assert_eq!(looks(200), (10, 30));
        assert_eq!(looks(2000), (20, 150));
    }
}
