//! Recognises a file that is given as input, and reads it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::naming::{Named, Progress};
use crate::profile::Input;
use crate::symbolize::Symbolizer;
use crate::sys::files;
use crate::{capture, import};

/// Enough of a file to tell a capture from the rest.
const START_LENGTH: u64 = 16;
const MOST_RUNS: usize = 1000;

/// `-` is standard input. If it is a capture, `copy` gets a complete copy of it.
pub fn load(
    path: &Path,
    names: &mut Symbolizer,
    copy: Option<Arc<File>>,
    progress: Progress,
) -> Result<Input> {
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
        import::ensure_size(file.metadata()?.len()).with_context(cannot_read)?;
        return import::read(&name, start.chain(file));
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
    if let Some(copy) = copy {
        (named.reader.complete(copy)).context("can't copy the capture")?;
    }
    Ok(named.into_input())
}

/// The files of a folder of repeated runs, or the path itself. A run may have left several files,
/// so only those of the best kind are taken.
pub fn runs_in(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let (mut files, name) = (Vec::new(), path.display());
    let cannot_read = || format!("can't read {name}");
    for entry in path.read_dir().with_context(cannot_read)? {
        let path = entry.with_context(cannot_read)?.path();
        files.extend(
            rank(&path)
                .filter(|_| path.is_file())
                .map(|rank| (rank, path)),
        );
    }
    files.sort();
    let best = files
        .first()
        .with_context(|| format!("{name} holds no profile; put one file in it for each run"))?
        .0;
    files.retain(|it| it.0 == best);
    ensure!(
        files.len() <= MOST_RUNS,
        "{name} holds more than the limit of {MOST_RUNS} runs"
    );
    Ok(files.into_iter().map(|it| it.1).collect())
}

/// Lower is better. `None` for what is no run.
fn rank(path: &Path) -> Option<usize> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    let has = |endings: &str| endings.split(' ').any(|it| name.ends_with(it));
    let kinds = [
        capture::ENDING,
        ".pb.gz .pprof .prof",
        ".folded .collapsed .folded.gz",
        "",
    ];
    let is_other = name.starts_with('.')
        || has(".old ~ .svg .html .json .md .log .data thumbs.db desktop.ini");
    kinds.into_iter().position(has).filter(|_| !is_other)
}
