//! How long stops took, in constant memory.

use std::collections::BTreeMap;

/// Counts by duration, rounded down to seven significant bits.
#[derive(Default)]
pub struct Pauses {
    counts: BTreeMap<u64, u64>,
    pub total: u64,
    pub longest: u64,
}

impl Pauses {
    pub fn add(&mut self, ns: u64) {
        let dropped_bits = (u64::BITS - ns.leading_zeros()).saturating_sub(7);
        let rounded = ns >> dropped_bits << dropped_bits;
        *self.counts.entry(rounded).or_default() += 1;
        self.total += 1;
        self.longest = self.longest.max(ns);
    }

    pub fn percentile(&self, percent: u64) -> u64 {
        let mut left = (self.total * percent).div_ceil(100);
        let reached = self.counts.iter().find(|&(_, &count)| {
            left = left.saturating_sub(count);
            left == 0
        });
        reached.map_or(0, |(&ns, _)| ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_within_two_percent() {
        let mut pauses = Pauses::default();
        (1..=1000).for_each(|step| pauses.add(step * 1000));
        assert!((490_000..=500_000).contains(&pauses.percentile(50)));
        assert!((970_000..=990_000).contains(&pauses.percentile(99)));
        assert_eq!(pauses.longest, 1_000_000);
    }
}
