//! `sampler diff`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};

use super::args::Diff;
use super::report::{Loader, refuse_to_overwrite, tidy_when_ended};
use super::{Usage, terminal};
use crate::analysis::diff::{Comparison, Measure};
use crate::export::{DiffFormat, Format, diff_headlines};
use crate::profile::{Input, View};
use crate::session;
use crate::session::destination::Destination;
use crate::session::products::{Content, Product};

const OVER_THE_LIMIT: u8 = 3;

pub fn diff(arguments: Diff) -> Result<ExitCode> {
    tidy_when_ended()?;
    let (products, terms, quiet) = (
        arguments.products()?,
        arguments.terms()?,
        arguments.output.quiet,
    );
    let formats = products.iter().map(format_of).collect::<Result<Vec<_>>>()?;
    let paths = [
        session::runs_in(&arguments.before)?,
        session::runs_in(&arguments.after)?,
    ];
    refuse_to_overwrite(&paths.concat(), &products, None)?;
    let (mut loader, chosen) = (
        Loader::new(arguments.view.debug.symbolizer()?, quiet),
        arguments.view.view()?,
    );
    let mut load = |paths: &[PathBuf]| -> Result<Vec<Input>> {
        let load_one = |path: &PathBuf| match loader.load(path)? {
            // It would pass for a very quick run.
            input if terms.limit.is_some() && !input.has_samples() => {
                bail!(
                    "{} holds no samples to compare; record that run again",
                    path.display()
                )
            }
            input => Ok(input),
        };
        paths.iter().map(load_one).collect()
    };
    let (before, after) = (load(&paths[0])?, load(&paths[1])?);
    let is_by_time = terms.by == Some(Measure::Time);
    let view_of = |format: &DiffFormat| format.view(&chosen, is_by_time);
    let mut comparison = Comparison::new([&before, &after], &view_of(&formats[0]), terms);
    for (format, Product { destination, .. }) in formats.iter().zip(&products) {
        comparison = rebuilt(comparison, view_of(format));
        terminal::show_writing(destination);
        destination.write(|out| format.write(&comparison, destination.is_gzip(), out))?;
        if !quiet && *destination != Destination::Stdout {
            terminal::say(&format!("Wrote {destination}"));
        }
    }
    warn(&comparison, quiet);
    if !is_by_time {
        return Ok(ExitCode::SUCCESS);
    }
    // The outcome must not depend on which formats were asked for.
    let comparison = rebuilt(comparison, view_of(&DiffFormat::JSON));
    let verdict = comparison.verdict();
    let is_printed = |it: &Product| {
        it.destination == Destination::Stdout && it.content == Content::Export(Format::TEXT)
    };
    if (!quiet || verdict.has_failed()) && !products.iter().any(is_printed) {
        let lines = diff_headlines(&comparison, &verdict, &comparison.changes());
        lines.iter().for_each(|it| terminal::say(it));
    }
    Ok(ExitCode::from(if verdict.has_failed() {
        OVER_THE_LIMIT
    } else {
        0
    }))
}

fn format_of(product: &Product) -> Result<DiffFormat> {
    let format = match product.content {
        Content::Export(format) => DiffFormat::of(format),
        Content::Json => Some(DiffFormat::JSON),
        Content::Capture => None,
    };
    let Some(format) = format else {
        bail!(Usage(
            "a diff can be written as .svg, .txt or .folded, or as .html or .json".to_owned()
        ));
    };
    product.destination.check().map(|()| format)
}

fn rebuilt(comparison: Comparison, view: View) -> Comparison {
    let built = &comparison.sides[0].view;
    match (built.audience, built.frames) == (view.audience, view.frames) {
        true => comparison,
        false => comparison.with_view(&view),
    }
}

fn warn(comparison: &Comparison, quiet: bool) {
    let sides = || comparison.sides.iter();
    let recordings = sides()
        .flat_map(|it| it.inputs)
        .filter_map(Input::recording);
    let lesser =
        (recordings.flat_map(|it| &it.naming_warnings)).chain(sides().flat_map(|it| it.warnings()));
    let all = sides()
        .flat_map(|it| &it.emptiness)
        .chain(lesser.filter(|_| !quiet));
    indexmap::IndexSet::<_>::from_iter(all)
        .into_iter()
        .for_each(|it| terminal::warn(it));
}
