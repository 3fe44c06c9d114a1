//! `sampler report`, and the reading of files that it shares with `diff`.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::args::Report;
use super::publisher::Publisher;
use super::{Usage, terminal};
use crate::analysis::Summary;
use crate::profile::Input;
use crate::session;
use crate::session::destination;
use crate::session::products::{Content, Product};
use crate::symbolize::Symbolizer;
use crate::sys::{files, inbox, signals};

pub fn report(arguments: Report) -> Result<()> {
    tidy_when_ended()?;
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
        output.products(true)?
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
        !wants_capture || inputs[0].recording().is_some_and(|it| !it.is_imported),
        one_capture()
    );
    publisher.publish(
        &inputs,
        loader.copy.as_deref(),
        &products,
        Summary::default(),
    );
    publisher.finish()
}

/// A capture may be written over itself, which only adds names.
pub fn refuse_to_overwrite(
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

pub struct Loader {
    symbolizer: Symbolizer,
    /// Where to put a complete copy of the capture that is loaded.
    copy: Option<Arc<File>>,
}

impl Loader {
    pub fn new(symbolizer: Symbolizer, quiet: bool) -> Self {
        if !quiet {
            terminal::allow_progress();
        }

        Self {
            symbolizer,
            copy: None,
        }
    }

    pub fn load(&mut self, path: &Path) -> Result<Input> {
        let (names, copy) = (&mut self.symbolizer, self.copy.clone());
        let input = session::load(path, names, copy, &mut terminal::progress)?;
        // Even --quiet doesn't hide that the profile is not all there.
        (input.recording().iter().flat_map(|it| &it.damage)).for_each(|it| terminal::warn(it));
        Ok(input)
    }
}

/// Has Ctrl-C, SIGTERM and SIGHUP leave no temporary file. Must be called before there are threads.
pub fn tidy_when_ended() -> Result<()> {
    inbox::before_being_ended(destination::remove_unfinished_file)?;
    // ctrlc would install its handler even over an inherited wish to ignore the signal.
    if !signals::given().ignored.contains(Signal::SIGINT) {
        ctrlc::set_handler(|| {
            destination::remove_unfinished_file();
            signals::die_by(libc::SIGINT);
            // The first process of a container can't be ended by its own signal.
            std::process::exit(128 + libc::SIGINT);
        })?;
    }
    Ok(())
}
