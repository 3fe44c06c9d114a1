//! `sampler report` and `sampler diff`.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::slice;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::args::{Diff, Report};
use super::output::{self, Content, Destination, Product, Publisher};
use super::summary::Summary;
use super::{Usage, terminal};
use crate::capture;
use crate::naming::Named;
use crate::profile::{Input, Profile, read_folded};
use crate::symbolize::Symbolizer;
use crate::sys::{files, inbox};

/// Enough of a file to tell a capture from folded stacks.
const START_LENGTH: u64 = 16;

pub fn report(arguments: Report) -> Result<()> {
    inbox::before_being_ended(output::remove_unfinished_file)?;
    let Report {
        inputs: paths,
        output,
        publishing,
        view,
    } = arguments;
    let only_pushes =
        publishing.push.is_some() && output.outputs.is_empty() && output.format.is_none();
    let products = if only_pushes {
        Vec::new()
    } else {
        output::products(&output, true)?
    };
    let wants_capture = products
        .iter()
        .any(|product| product.content == Content::Capture);
    let one_capture = || Usage("only a single capture can be written as a capture".to_owned());
    ensure!(!wants_capture || paths.len() == 1, one_capture());
    refuse_to_overwrite(&paths, &products, publishing.stats.as_deref())?;
    let mut publisher = Publisher::new(&products, &publishing, &view, output.quiet)?;
    let mut loader = Loader::new(view.debug.symbolizer()?, output.quiet);
    loader.copy = wants_capture
        .then(files::scratch)
        .transpose()?
        .map(Arc::new);
    let inputs = paths
        .iter()
        .map(|path| loader.load(path))
        .collect::<Result<Vec<_>>>()?;
    ensure!(
        !wants_capture || matches!(inputs[..], [Input::Recording(_)]),
        one_capture()
    );
    publisher.publish(&inputs, loader.copy.as_deref(), &products, loader.summary);
    publisher.finish()
}

pub fn diff(arguments: Diff) -> Result<()> {
    inbox::before_being_ended(output::remove_unfinished_file)?;
    let Diff {
        before,
        after,
        output,
        view,
    } = arguments;
    let products = output::products(&output, true)?;
    let mut formats = Vec::new();
    for product in &products {
        match product.content {
            Content::Export(format) if format.can_diff() => formats.push(format),
            _ => bail!(Usage(
                "a diff can be written as .svg, .txt or .folded".to_owned()
            )),
        }
        product.destination.check()?;
    }
    refuse_to_overwrite(&[before.clone(), after.clone()], &products, None)?;
    let (mut loader, view) = (
        Loader::new(view.debug.symbolizer()?, output.quiet),
        view.view()?,
    );
    let inputs = [loader.load(&before)?, loader.load(&after)?];
    let [before, after] = inputs
        .each_ref()
        .map(|input| Profile::build(slice::from_ref(input), &view));
    for (format, Product { destination, .. }) in formats.iter().zip(&products) {
        destination.write(|out| format.write_diff(&before, &after, destination.is_gzip(), out))?;
        if !output.quiet && *destination != Destination::Stdout {
            terminal::say(&format!("Wrote {destination}"));
        }
    }
    let warnings = loader
        .summary
        .warnings
        .iter()
        .chain(before.warnings())
        .chain(after.warnings());
    warnings
        .filter(|_| !output.quiet)
        .for_each(|warning| terminal::warn(warning));
    Ok(())
}

/// A capture may be written over itself, which only adds names.
fn refuse_to_overwrite(
    inputs: &[PathBuf],
    products: &[Product],
    stats: Option<&Path>,
) -> Result<()> {
    let identity = |path: &Path| {
        let file = path.metadata().ok().filter(|file| file.is_file())?;
        Some((file.dev(), file.ino()))
    };
    let exports = products
        .iter()
        .filter(|product| product.content != Content::Capture)
        .filter_map(|product| product.destination.file());
    let outputs: Vec<_> = exports.chain(stats).filter_map(identity).collect();
    for input in inputs {
        ensure!(
            !identity(input).is_some_and(|it| outputs.contains(&it)),
            Usage(format!(
                "{} is an input; write to another file",
                input.display()
            ))
        );
    }
    Ok(())
}

struct Loader {
    symbolizer: Symbolizer,
    summary: Summary,
    /// Where to put a complete copy of the capture that is loaded.
    copy: Option<Arc<File>>,
}

impl Loader {
    fn new(symbolizer: Symbolizer, quiet: bool) -> Self {
        if !quiet {
            terminal::allow_progress();
        }

        Self {
            symbolizer,
            summary: Summary::default(),
            copy: None,
        }
    }

    fn load(&mut self, path: &Path) -> Result<Input> {
        // /dev/stdin can't be opened if it is a socket, or another user's pipe.
        let (name, opened) = match path == Path::new("-") {
            true => {
                let stdin = io::stdin().as_fd().try_clone_to_owned();
                ("standard input".to_owned(), stdin.map(File::from))
            }
            false => (path.display().to_string(), File::open(path)),
        };
        let cannot_read = || format!("can't read {name}");
        terminal::progress(&format!("reading {name}"));
        let (mut file, mut start) = (opened.with_context(cannot_read)?, Vec::new());
        (&file)
            .take(START_LENGTH)
            .read_to_end(&mut start)
            .with_context(cannot_read)?;
        if !capture::has_ending(path) && !capture::has_magic(&start) {
            return read_folded(&name, start.chain(file));
        }
        // A capture is read out of order, which a pipe doesn't allow. And one that is to be
        // completed must not grow meanwhile.
        if self.copy.is_some() || !file.metadata()?.is_file() {
            let mut whole = (self.copy.as_deref()).map_or_else(files::scratch, File::try_clone)?;
            io::copy(&mut start.chain(file), &mut whole)
                .with_context(|| format!("can't make a temporary copy of {name}"))?;
            file = whole;
        }
        let mut named = Named::file(file, &name, &mut self.symbolizer, &mut terminal::progress)?;
        // Even --quiet doesn't hide that the profile is not all there.
        named
            .reader
            .warning()
            .iter()
            .for_each(|warning| terminal::warn(warning));
        if let Some(copy) = self.copy.clone() {
            named
                .reader
                .complete(copy)
                .context("can't copy the capture")?;
        }
        self.summary.warnings.extend(named.warnings);
        Ok(Input::Recording(named.reader.into_recording()))
    }
}
