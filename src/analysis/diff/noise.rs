//! How far the means of two sets of runs can differ by chance.

use distrs::{Normal, StudentsT};
use serde::Serialize;

/// One-sided.
pub const CONFIDENCE: f64 = 0.95;

/// At least one.
#[derive(Clone, Debug)]
pub struct Runs {
    pub seconds: Vec<f64>,
    /// Of one run, if it were sampled again.
    pub sampling_variance: f64,
}

/// Before and after.
pub struct Sides(pub [Runs; 2]);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Test {
    /// Each side has its own spread.
    Welch,
    /// A side with one run is taken to spread as the other does.
    Student,
    /// One run a side says nothing of how runs differ.
    SamplingError,
}

#[derive(Clone, Copy, Debug)]
pub struct Noise {
    pub test: Test,
    /// In seconds. A smaller difference can't be told from chance.
    pub margin: f64,
}

impl Runs {
    fn count(&self) -> f64 {
        self.seconds.len() as f64
    }

    pub fn mean(&self) -> f64 {
        self.seconds.iter().sum::<f64>() / self.count()
    }

    /// The standard deviation, if there are several runs.
    pub fn spread(&self) -> Option<f64> {
        let mean = self.mean();
        let squares = self.seconds.iter().map(|it| (it - mean).powi(2));
        (self.seconds.len() > 1).then(|| (squares.sum::<f64>() / (self.count() - 1.0)).sqrt())
    }
}

impl Sides {
    /// To the nanosecond, so that rounding never decides whether it is over a limit.
    pub fn growth(&self) -> f64 {
        super::to_nanosecond(self.0[1].mean() - self.0[0].mean())
    }

    pub fn is_beyond_noise(&self) -> bool {
        self.growth().abs() > self.noise().margin
    }

    pub fn noise(&self) -> Noise {
        let sides = &self.0;
        let spreads = sides.each_ref().map(Runs::spread);
        let known = spreads[0].or(spreads[1]).unwrap_or(0.0);
        // Of each mean. A few runs may agree by luck, and more closely than sampling allows.
        let [before, after] = [0, 1].map(|side| {
            let variance = spreads[side].unwrap_or(known).powi(2);
            variance.max(sides[side].sampling_variance) / sides[side].count()
        });
        let (variance, freedoms) = (before + after, sides.each_ref().map(|it| it.count() - 1.0));
        let (test, factor) = match spreads {
            [None, None] => (Test::SamplingError, Normal::ppf(CONFIDENCE, 0.0, 1.0)),
            [Some(_), Some(_)] => {
                let freedom =
                    variance.powi(2) / (before.powi(2) / freedoms[0] + after.powi(2) / freedoms[1]);
                (Test::Welch, StudentsT::ppf(CONFIDENCE, freedom.max(1.0)))
            }
            _ => (
                Test::Student,
                StudentsT::ppf(CONFIDENCE, freedoms[0] + freedoms[1]),
            ),
        };
        Noise {
            test,
            margin: factor * variance.sqrt(),
        }
    }
}
