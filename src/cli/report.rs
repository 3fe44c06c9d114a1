//! `sampler report` and `sampler diff`.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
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
use crate::sys::files;

/// Enough of a file to tell a capture from folded stacks.
const START_LENGTH: u64 = 16;

pub fn report(arguments: Report) -> Result<()> {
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
    paths
        .iter()
        .try_for_each(|path| refuse_to_overwrite(path, &products))?;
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
    [&before, &after]
        .into_iter()
        .try_for_each(|path| refuse_to_overwrite(path, &products))?;
    let (mut loader, view) = (
        Loader::new(view.debug.symbolizer()?, output.quiet),
        view.view()?,
    );
    let inputs = [loader.load(&before)?, loader.load(&after)?];
    let [before, after] = inputs
        .each_ref()
        .map(|input| Profile::build(slice::from_ref(input), &view));
    for (format, Product { destination, .. }) in formats.iter().zip(&products) {
        destination.write(|out| format.write_diff(&before, &after, out))?;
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
fn refuse_to_overwrite(input: &Path, products: &[Product]) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let exports = products
        .iter()
        .filter(|product| product.content != Content::Capture);
    let mut outputs = exports.filter_map(|product| identity(product.destination.file()?));
    let problem = format!("{} is an input; write to another file", input.display());
    ensure!(
        !outputs.any(|output| Some(output) == identity(input)),
        Usage(problem)
    );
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
        // Without a handler only a temporary file is left behind.
        let _ = ctrlc::set_handler(|| {
            output::remove_unfinished_file();
            crate::sys::signals::die_by(libc::SIGINT);
        });
        Self {
            symbolizer,
            summary: Summary::default(),
            copy: None,
        }
    }

    fn load(&mut self, path: &Path) -> Result<Input> {
        let (name, path) = match path == Path::new("-") {
            true => ("standard input".to_owned(), Path::new("/dev/stdin")),
            false => (path.display().to_string(), path),
        };
        let cannot_read = || format!("can't read {name}");
        terminal::progress(&format!("reading {name}"));
        let (mut file, mut start) = (File::open(path).with_context(cannot_read)?, Vec::new());
        (&file)
            .take(START_LENGTH)
            .read_to_end(&mut start)
            .with_context(cannot_read)?;
        if !capture::has_ending(path) && !capture::has_magic(&start) {
            return read_folded(&name, start.chain(file));
        }
        // A capture is read out of order, which a pipe doesn't allow.
        if !file.metadata()?.is_file() {
            let mut whole = files::scratch()?;
            io::copy(&mut start.chain(file), &mut whole).with_context(cannot_read)?;
            file = whole;
        }
        if let Some(mut copy) = self.copy.as_deref() {
            files::copy_whole(&file, &mut copy).with_context(cannot_read)?;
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
