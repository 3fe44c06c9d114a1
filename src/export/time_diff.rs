//! What changed in seconds, in few enough lines for a pull request.

use std::io::{self, Write};

use super::titles::kind_of_time;
use crate::analysis::diff::{CONFIDENCE, Change, Comparison, Limit, Test, Verdict};
use crate::model::words::{counted, duration, seconds, shortened, signed_seconds};
use crate::profile::ASSUMED_PERIOD_NS;

const MOST_GROWN: usize = 8;
const MOST_SHRUNK: usize = 4;
const MOST_NAMED: usize = 3;
/// Of the largest change, for a row in the table and for a place in the headline.
const SMALLEST_ROW: f64 = 0.02;
const SMALLEST_NAMED: f64 = 0.25;
const NAME_WIDTH: usize = 70;

pub fn write(comparison: &Comparison, out: &mut dyn Write) -> io::Result<()> {
    let (verdict, changes) = (comparison.verdict(), comparison.changes());
    (headlines(comparison, &verdict, &changes).iter()).try_for_each(|it| writeln!(out, "{it}"))?;
    writeln!(out)?;
    (details(comparison, &verdict).iter()).try_for_each(|it| writeln!(out, "{it}"))?;
    let rows = notable(&changes, (MOST_GROWN, MOST_SHRUNK));
    if !rows.is_empty() {
        writeln!(out, "\n   change    before     after  function")?;
    }
    for change in rows {
        let [before, after] = change.sides.0.each_ref().map(|it| seconds(it.mean()));
        let doubt = if change.sides.is_beyond_noise() {
            ""
        } else {
            " (within noise)"
        };
        let growth = signed_seconds(change.sides.growth());
        writeln!(
            out,
            "{growth:>9} {before:>9} {after:>9}  {}{doubt}",
            place(change)
        )?;
    }
    Ok(())
}

/// The largest in each direction.
pub fn notable<'c, 'p>(
    changes: &'c [Change<'p>],
    (most_grown, most_shrunk): (usize, usize),
) -> Vec<&'c Change<'p>> {
    let largest = changes
        .iter()
        .map(|it| it.sides.growth().abs())
        .fold(0.0, f64::max);
    let grown = changes
        .iter()
        .take(most_grown)
        .filter(|it| it.sides.growth() > SMALLEST_ROW * largest);
    let last = &changes[changes.len().saturating_sub(most_shrunk)..];
    grown
        .chain(
            last.iter()
                .filter(|it| it.sides.growth() < -SMALLEST_ROW * largest),
        )
        .collect()
}

fn place(change: &Change) -> String {
    let function = shortened(change.function, NAME_WIDTH);
    match change.wait {
        Some(wait) => format!("{function} [{}]", shortened(wait, NAME_WIDTH)),
        None => function.into_owned(),
    }
}

/// What became of the total and whether that fails, and then where.
pub fn headlines(comparison: &Comparison, verdict: &Verdict, changes: &[Change]) -> Vec<String> {
    let view = &comparison.sides[0].view;
    let path = if view.critical_path {
        " on the critical path"
    } else {
        ""
    };
    let ([before, after], growth) = (
        verdict.sides.0.each_ref().map(|it| it.mean()),
        verdict.sides.growth(),
    );
    let share = match before {
        0.0 => String::new(),
        _ => format!(", {:+.1}%", 100.0 * growth / before),
    };
    let limit = comparison.terms.limit.map(|limit| match limit {
        Limit::Percent(percent) => format!("{percent}%"),
        Limit::Time(time) => seconds(time.as_secs_f64()),
    });
    let (outcome, reason) = match limit {
        Some(limit) if verdict.has_failed() => {
            ("Failed: ", format!(", which is over the limit of {limit}"))
        }
        Some(limit) if verdict.is_over_limit() => (
            "Passed: ",
            format!(", which is over the limit of {limit} but within the noise"),
        ),
        Some(limit) => (
            "Passed: ",
            format!(", which is within the limit of {limit}"),
        ),
        None if verdict.sides.is_beyond_noise() => ("", String::new()),
        None => ("", ", which is within the noise".to_owned()),
    };
    let mut lines = vec![format!(
        "{outcome}{}{path} went from {} to {} ({}{share}){reason}.",
        kind_of_time(view.mode),
        seconds(before),
        seconds(after),
        signed_seconds(growth),
    )];
    lines.extend(
        verdict
            .sides
            .is_beyond_noise()
            .then(|| causes(changes, growth))
            .flatten(),
    );
    lines.extend(hint(verdict, changes));
    lines
}

/// One function's time can be much steadier than the total.
fn hint(verdict: &Verdict, changes: &[Change]) -> Option<String> {
    let limit =
        (verdict.limit).filter(|_| verdict.is_over_limit() && !verdict.sides.is_beyond_noise())?;
    let mut over = changes.iter().take_while(|it| it.sides.growth() > limit);
    let change = over.find(|it| !it.is_consequence && it.sides.is_beyond_noise())?;
    let (place, growth) = (place(change), signed_seconds(change.sides.growth()));
    Some(format!(
        "{place} ({growth}) grew beyond its own noise; more runs would tell whether the total did."
    ))
}

/// A wait for the job's own work is named only if nothing else changed beyond its noise.
fn causes(changes: &[Change], growth: f64) -> Option<String> {
    let size = |it: &Change| it.sides.growth() * growth.signum();
    let mut named = Vec::from_iter(changes.iter().filter(|it| size(it) > 0.0));
    named.sort_by(|a, b| size(b).total_cmp(&size(a)));
    let is_cause = |it: &&Change| !it.is_consequence && it.sides.is_beyond_noise();
    if named.iter().any(is_cause) {
        named.retain(is_cause);
    }
    let largest = size(named.first()?);
    let named = named
        .iter()
        .take(MOST_NAMED)
        .filter(|it| size(it) >= SMALLEST_NAMED * largest);
    let named = Vec::from_iter(
        named.map(|it| format!("{} ({})", place(it), signed_seconds(it.sides.growth()))),
    );
    let verb = if growth > 0.0 { "grew" } else { "shrank" };
    Some(format!("It {verb} most in {}.", named.join(", ")))
}

/// Each side's runs, and the noise.
pub fn details(comparison: &Comparison, verdict: &Verdict) -> Vec<String> {
    let sides = ["Before:", "After: "]
        .into_iter()
        .zip(&comparison.sides)
        .zip(&verdict.sides.0);
    let mut lines = Vec::from_iter(sides.map(|((label, profile), runs)| {
        let spread = runs
            .spread()
            .map_or(String::new(), |it| format!(" ± {}", seconds(it)));
        let count = counted(runs.seconds.len() as u64, "run");
        format!(
            "{label} {}{spread} in {count} of {}",
            seconds(runs.mean()),
            shortened(&profile.command, 60)
        )
    }));
    let (margin, confidence) = (seconds(verdict.sides.noise().margin), 100.0 * CONFIDENCE);
    let by_test = |test| {
        format!(
            "Noise:  a change under {margin} may be chance ({test} t-test, one-sided, {confidence}%)"
        )
    };
    lines.push(match verdict.sides.noise().test {
        Test::Welch => by_test("Welch's"),
        Test::Student => by_test("Student's"),
        Test::SamplingError => format!(
            "Noise:  unknown with one run a side; sampling alone can make a change of {margin}"
        ),
    });
    if !comparison.is_timed() {
        lines.push(format!(
            "Rate:   unknown, so a count is taken as {}",
            duration(ASSUMED_PERIOD_NS)
        ));
    }
    lines
}
