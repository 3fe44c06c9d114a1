//! Compares two profiles, each of one or more runs. docs/diff.md has the rules.

mod changes;
mod matching;
mod noise;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use self::changes::Change;
pub use self::noise::{CONFIDENCE, Runs, Sides, Test};
use crate::profile::{Input, Profile, View};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Measure {
    /// Of each side's own total.
    Share,
    Time,
}

/// By how much the total may grow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    /// Of the total before.
    Percent(f64),
    Time(Duration),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    /// `None` leaves it to the format.
    pub by: Option<Measure>,
    pub limit: Option<Limit>,
}

pub struct Comparison<'a> {
    /// Before and after. Each input of a side is one run.
    pub sides: [Profile<'a>; 2],
    pub terms: Terms,
}

/// What became of the total. Times are in seconds.
pub struct Verdict {
    pub sides: Sides,
    pub limit: Option<f64>,
}

impl<'a> Comparison<'a> {
    pub fn new(inputs: [&'a [Input]; 2], view: &View, terms: Terms) -> Self {
        let mut sides = inputs.map(|it| Profile::build(it, view));
        matching::match_names(&mut sides);
        Self { sides, terms }
    }

    pub fn with_view(&self, view: &View) -> Self {
        Self::new(self.sides.each_ref().map(|it| it.inputs), view, self.terms)
    }

    pub fn is_by_time(&self) -> bool {
        self.terms.by == Some(Measure::Time)
    }

    /// Whether seconds are known, and not a guess.
    pub fn is_timed(&self) -> bool {
        self.sides.iter().all(|it| it.timed)
    }

    /// For each side, what one count adds to the seconds of its mean run.
    pub fn scales(&self) -> [f64; 2] {
        (self.sides.each_ref()).map(|it| seconds_per_count(it) / it.parts.len().max(1) as f64)
    }

    pub fn verdict(&self) -> Verdict {
        let sides = self.sides.each_ref().map(|profile| {
            let (unit, parts) = (seconds_per_count(profile), &profile.parts);
            let totals = parts.iter().map(|it| {
                profile.rows[it.rows.clone()]
                    .iter()
                    .map(|row| row.periods)
                    .sum::<u64>()
            });
            let variance = parts.iter().map(|it| it.sampling_variance).sum::<f64>()
                / parts.len().max(1) as f64;
            Runs {
                seconds: totals.map(|it| it as f64 * unit).collect(),
                sampling_variance: variance * unit * unit,
            }
        });
        Verdict {
            limit: self.terms.limit.map(|limit| match limit {
                Limit::Percent(percent) => sides[0].mean() * percent / 100.0,
                Limit::Time(time) => time.as_secs_f64(),
            }),
            sides: Sides(sides),
        }
    }

    /// They add up to the change in the total. The largest growth comes first.
    pub fn changes(&self) -> Vec<Change<'_>> {
        changes::changes(self)
    }
}

fn seconds_per_count(profile: &Profile) -> f64 {
    profile.period_ns as f64 / 1e9 / profile.count_factor as f64
}

impl Verdict {
    pub fn is_over_limit(&self) -> bool {
        (self.limit).is_some_and(|limit| self.sides.growth() > to_nanosecond(limit))
    }

    pub fn has_failed(&self) -> bool {
        self.is_over_limit() && self.sides.is_beyond_noise()
    }
}

pub fn to_nanosecond(seconds: f64) -> f64 {
    (seconds * 1e9).round() / 1e9 + 0.0
}
