//! Writes a file whole or not at all.

use std::fmt;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, eaccess};
use tempfile::NamedTempFile;

const PRIVATE: u32 = 0o600;
const ORDINARY: u32 = 0o666;

/// The temporary file that is being written.
static UNFINISHED: Mutex<Option<PathBuf>> = Mutex::new(None);

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    Stdout,
    /// A device, a FIFO or an inherited descriptor, which can't be replaced.
    Stream(PathBuf),
    File(PathBuf),
}

impl Destination {
    pub fn new(path: &Path) -> Self {
        let is_special = fs::metadata(path).is_ok_and(|it| !it.is_file() && !it.is_dir());
        let is_descriptor = ["/dev/fd", "/proc/self/fd", "/dev/stderr"]
            .iter()
            .any(|it| path.starts_with(it));
        match path.to_str() {
            Some("-" | "/dev/stdout") => Self::Stdout,
            _ if is_special || is_descriptor => Self::Stream(path.to_owned()),
            _ => Self::File(path.to_owned()),
        }
    }

    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::File(path) => Some(path),
            _ => None,
        }
    }

    /// Finds out now what would keep it from being written later.
    pub fn check(&self) -> Result<()> {
        let attempt = || {
            if let Self::Stream(path) | Self::File(path) = self {
                let is_directory =
                    path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
                ensure!(!is_directory, "it is a directory");
                match eaccess(path, AccessFlags::W_OK) {
                    Err(nix::errno::Errno::ENOENT) => {}
                    other => other.map_err(io::Error::from)?,
                }
            }
            if let Self::File(path) = self {
                temporary_beside(&resolved(path), PRIVATE)?;
            }
            Ok(())
        };
        attempt()
            .map_err(|error| anyhow::anyhow!("can't write {self}: {error}; choose another place"))
    }

    pub fn write(&self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.write_with_mode(ORDINARY, fill)
    }

    /// For its owner's eyes only.
    pub fn write_private(&self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.write_with_mode(PRIVATE, fill)
    }

    fn write_with_mode(
        &self,
        mode: u32,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let written = match self {
            Self::Stdout => {
                crate::cli::terminal::erase_progress();
                let mut out = io::stdout().lock();
                fill(&mut out).and_then(|()| out.flush())
            }
            Self::Stream(path) => OpenOptions::new()
                .append(true)
                .open(path)
                .and_then(|mut it| fill(&mut it)),
            Self::File(path) => replace(&resolved(path), mode, fill),
        };
        match written {
            // The reader has seen enough, as `head` does.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            other => other.with_context(|| format!("can't write {self}")),
        }
    }

    /// Makes an empty private file to write in place. An earlier one becomes `NAME.old`.
    pub fn create_keeping_old(path: &Path) -> Result<File> {
        let path = resolved(path);
        let mut old = path.clone().into_os_string();
        old.push(".old");
        let create = || {
            match fs::rename(&path, old) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
            OpenOptions::new()
                .read(true)
                .write(true)
                .create_new(true)
                .mode(PRIVATE)
                .open(&path)
        };
        create().with_context(|| format!("can't write {}", path.display()))
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Stdout => formatter.write_str("standard output"),
            Self::Stream(path) | Self::File(path) => path.display().fmt(formatter),
        }
    }
}

pub fn to_stdout(fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    Destination::Stdout.write(fill)
}

/// For a process that is about to end in the middle of a write.
pub fn remove_unfinished_file() {
    if let Some(path) = UNFINISHED.lock().ok().and_then(|mut path| path.take()) {
        let _ = fs::remove_file(path);
    }
}

/// A link is written through, not replaced.
fn resolved(path: &Path) -> PathBuf {
    let target = path.is_symlink().then(|| fs::canonicalize(path).ok());
    target.flatten().unwrap_or(path.to_owned())
}

fn temporary_beside(path: &Path, mode: u32) -> io::Result<NamedTempFile> {
    let directory = path
        .parent()
        .filter(|it| *it != Path::new(""))
        .unwrap_or(Path::new("."));
    let mut builder = tempfile::Builder::new();
    builder
        .prefix(".sampler-")
        .permissions(Permissions::from_mode(mode));
    // The crate's own text would name the temporary file.
    builder
        .tempfile_in(directory)
        .map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                io::Error::other(format!("there is no directory {}", directory.display()))
            }
            kind => kind.into(),
        })
}

fn replace(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut file = temporary_beside(path, mode)?;
    if let Ok(mut unfinished) = UNFINISHED.lock() {
        *unfinished = Some(file.path().to_owned());
    }
    fill(file.as_file_mut())?;
    Ok(file.persist(path).map(drop)?)
}
