//! The files of `--every`: their names, and which of them `--keep` deletes.

use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, ensure};

use super::destination::Destination;
use super::products::{Content, Product, split_ending};

/// What to write for each capture.
#[derive(Clone)]
pub struct Series {
    pub products: Vec<Product>,
    pub every: Option<Duration>,
}

impl Series {
    /// For the capture that begins at this Unix time.
    pub fn products_at(&self, unix_ns: u64) -> Vec<Product> {
        let mut products = self.products.clone();
        for product in &mut products {
            if let (Destination::File(path), Some(every)) = (&mut product.destination, self.every) {
                *path = stamped(path, unix_ns, every);
            }
        }
        products
    }

    /// The file that the recorder writes for it, unless that has no name.
    pub fn capture_at(&self, unix_ns: u64) -> Option<PathBuf> {
        let products = self.products_at(unix_ns);
        let captures = products.iter().filter(|it| it.content == Content::Capture);
        captures
            .filter_map(|it| it.destination.file())
            .next()
            .map(Path::to_owned)
    }

    /// Only lines of text can be read back when one interval's follow another's.
    pub fn check(&self) -> Result<()> {
        let is_text = |content| matches!(content, Content::Export(it) if ["folded", "text", "markup"].contains(&it.name));
        let mut piped = self
            .products
            .iter()
            .filter(|it| it.destination == Destination::Stdout);
        let problem =
            "with --every, standard output takes only folded, text or markup; write to a file";
        ensure!(
            self.every.is_none() || piped.all(|it| is_text(it.content)),
            problem
        );
        Ok(())
    }
}

/// `out.svg` becomes `out-20261225T083000Z.svg`, with milliseconds where two names could be equal.
pub fn stamped(path: &Path, unix_ns: u64, every: Duration) -> PathBuf {
    let time = UNIX_EPOCH + Duration::from_nanos(unix_ns);
    let stamp = match every.as_secs() {
        ..2 if every != Duration::from_secs(1) => humantime::format_rfc3339_millis(time),
        _ => humantime::format_rfc3339_seconds(time),
    };
    let (mut name, ending) = split_ending(path);
    name.push(format!("-{}", stamp.to_string().replace(['-', ':'], "")));
    name.push(ending);
    name.into()
}

/// Deletes the files of old intervals.
pub struct Retention {
    most: Option<usize>,
    intervals: VecDeque<Vec<(PathBuf, Identity)>>,
}

/// A file that has been replaced or changed since is no longer ours to delete.
type Identity = (u64, u64, i64, i64);

impl Retention {
    pub fn new(most: Option<u32>) -> Self {
        Self {
            most: most.map(|most| most as usize),
            intervals: VecDeque::new(),
        }
    }

    /// Takes the files that were written for one interval.
    pub fn add(&mut self, files: Vec<PathBuf>) {
        let Some(most) = self.most else {
            return;
        };
        let known = |path: PathBuf| identity(&path).map(|it| (path, it));
        let files = Vec::from_iter(files.into_iter().filter_map(known));
        // An interval that was lost must not push a good one out.
        self.intervals.extend((!files.is_empty()).then_some(files));
        let surplus = self.intervals.len().saturating_sub(most);
        for (path, was) in self.intervals.drain(..surplus).flatten() {
            if identity(&path) == Some(was) {
                let _ = std::fs::remove_file(path);
            }
        }
    }
}

fn identity(path: &Path) -> Option<Identity> {
    let file = path.symlink_metadata().ok().filter(|it| it.is_file())?;
    Some((file.dev(), file.ino(), file.mtime(), file.mtime_nsec()))
}
