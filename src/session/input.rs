//! Recognises a file that is given as input, and reads it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::naming::{Named, Progress};
use crate::profile::Input;
use crate::symbolize::Symbolizer;
use crate::sys::files;
use crate::{capture, import};

/// Enough of a file to tell a capture from folded stacks.
const START_LENGTH: u64 = 16;

pub struct Loaded {
    pub input: Input,
    /// That the file is not all there.
    pub damage: Option<String>,
    pub warnings: Vec<String>,
}

/// `-` is standard input. If it is a capture, `copy` gets a complete copy of it.
pub fn load(
    path: &Path,
    names: &mut Symbolizer,
    copy: Option<Arc<File>>,
    progress: Progress,
) -> Result<Loaded> {
    // /dev/stdin can't be opened if it is a socket, or another user's pipe.
    let (name, opened) = match path == Path::new("-") {
        true => {
            let stdin = io::stdin().as_fd().try_clone_to_owned();
            ("standard input".to_owned(), stdin.map(File::from))
        }
        false => (path.display().to_string(), File::open(path)),
    };
    let cannot_read = || format!("can't read {name}");
    progress(&format!("reading {name}"));
    let (mut file, mut start) = (opened.with_context(cannot_read)?, Vec::new());
    ((&file).take(START_LENGTH).read_to_end(&mut start)).with_context(cannot_read)?;
    if !capture::has_ending(path) && !capture::has_magic(&start) {
        return Ok(Loaded {
            input: Input::Folded(import::read_folded(&name, start.chain(file))?),
            damage: None,
            warnings: Vec::new(),
        });
    }
    // A capture is read out of order, which a pipe doesn't allow. And one that is to be
    // completed must not grow meanwhile.
    if copy.is_some() || !file.metadata()?.is_file() {
        let mut whole = (copy.as_deref()).map_or_else(files::scratch, File::try_clone)?;
        io::copy(&mut start.chain(file), &mut whole)
            .with_context(|| format!("can't make a temporary copy of {name}"))?;
        file = whole;
    }
    let mut named = Named::file(file, &name, names, progress)?;
    let damage = named.reader.warning();
    if let Some(copy) = copy {
        (named.reader.complete(copy)).context("can't copy the capture")?;
    }
    Ok(Loaded {
        input: Input::Recording(named.reader.into_recording()),
        damage,
        warnings: named.warnings,
    })
}
