//! Writes a file whole or not at all.

use std::fmt;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow, ensure};
use nix::unistd::{AccessFlags, eaccess};
use tempfile::NamedTempFile;

use crate::capture::{self, Reader};
use crate::sys::files;

const PRIVATE: u32 = 0o600;
const ORDINARY: u32 = 0o666;
/// With less than this, no recording would be worth beginning.
const LEAST_ROOM: usize = 16 << 10;
/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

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

    /// Whether its name asks for gzip.
    pub fn is_gzip(&self) -> bool {
        self.to_string().to_lowercase().ends_with(".gz")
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
                with_room_beside(&resolved(path))?;
            }
            Ok(())
        };
        attempt().map_err(
            |error: anyhow::Error| match error.downcast_ref::<io::Error>() {
                Some(cause) if cause.raw_os_error().is_some() => {
                    anyhow!("can't write {self}: {}", with_remedy(cause))
                }
                _ => anyhow!("can't write {self}: {error}; choose another place"),
            },
        )
    }

    pub fn write(&self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.write_with_mode(ORDINARY, fill)
    }

    /// For its owner's eyes only. An earlier file becomes `NAME.old`.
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
            other => other.map_err(|error| anyhow!("can't write {self}: {}", with_remedy(&error))),
        }
    }

    /// Makes an empty private file to write in place. An earlier one becomes `NAME.old`.
    pub fn create_keeping_old(path: &Path) -> Result<File> {
        let path = resolved(path);
        let create = || {
            let file = with_room_beside(&path)?;
            set_aside(&path)?;
            file.persist(&path).map_err(|failure| failure.error)
        };
        create().map_err(|error| anyhow!("can't write {}: {}", path.display(), with_remedy(&error)))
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

/// Saves a capture whose own place can't be written, in the first of the usual places that can.
pub fn rescue(capture: &File) -> Result<PathBuf> {
    let attempt = |directory: PathBuf| -> io::Result<PathBuf> {
        let mut builder = tempfile::Builder::new();
        let mut file = builder
            .prefix("rescued-")
            .suffix(capture::ENDING)
            .tempfile_in(directory)?;
        files::copy_whole(capture, &mut file)?;
        Ok(file.keep()?.1)
    };
    let places = [
        std::env::temp_dir(),
        "/var/tmp".into(),
        ".".into(),
        "/dev/shm".into(),
    ];
    let saved = places.into_iter().find_map(|place| attempt(place).ok());
    saved.ok_or(anyhow!(
        "the capture could not be saved anywhere else either; set TMPDIR"
    ))
}

/// For a process that is about to end, perhaps in the middle of a write. No other can begin.
pub fn remove_unfinished_file() {
    let unfinished = unfinished();
    if let Some(path) = &*unfinished {
        let _ = fs::remove_file(path);
    }
    std::mem::forget(unfinished);
}

fn unfinished() -> MutexGuard<'static, Option<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn with_remedy(error: &io::Error) -> String {
    // Our own errors name theirs.
    match error.raw_os_error() {
        Some(libc::ENOSPC | libc::EDQUOT) => format!("{error}; make room, or choose another place"),
        Some(libc::EFBIG) => format!("{error}; raise `ulimit -f`"),
        Some(_) => format!("{error}; choose another place"),
        None => error.to_string(),
    }
}

/// An empty private file, on a disk that has been seen to have room.
fn with_room_beside(path: &Path) -> io::Result<NamedTempFile> {
    let file = temporary_beside(path, PRIVATE)?;
    match file.as_file().write_all_at(&[0; LEAST_ROOM], 0) {
        // `ulimit -f` is found out when it matters.
        Err(error) if error.kind() != ErrorKind::FileTooLarge => Err(error),
        _ => file.as_file().set_len(0).map(|()| file),
    }
}

/// A capture with no samples must not displace the one before it.
fn set_aside(path: &Path) -> io::Result<()> {
    let is_empty = |file: File| {
        let is_small = file
            .metadata()
            .is_ok_and(|it| it.len() <= LEAST_ROOM as u64);
        is_small
            && Reader::open(file.into(), "")
                .ok()
                .is_none_or(|it| it.into_recording().spans.is_empty())
    };
    let mut old = path.to_owned().into_os_string();
    old.push(".old");
    if Path::new(&old).exists() && File::open(path).is_ok_and(is_empty) {
        return Ok(());
    }
    match fs::rename(path, old) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// A link is written through, not replaced, even if its target is not there yet.
fn resolved(path: &Path) -> PathBuf {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let chain = std::iter::successors(Some(path.to_owned()), follow);
    chain.take(MOST_LINKS).last().unwrap_or_default()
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
    let mut unfinished = unfinished();
    // The crate's own text would name the temporary file.
    builder
        .tempfile_in(directory)
        .inspect(|file| *unfinished = Some(file.path().to_owned()))
        .map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                io::Error::other(format!("there is no directory {}", directory.display()))
            }
            ErrorKind::StorageFull => io::Error::from_raw_os_error(libc::ENOSPC),
            kind => kind.into(),
        })
}

fn replace(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut file = temporary_beside(path, mode)?;
    fill(file.as_file_mut())?;
    if mode == PRIVATE {
        set_aside(path)?;
    } else if let Ok(earlier) = fs::metadata(path) {
        // Some file systems have no modes.
        let _ = (file.as_file()).set_permissions(Permissions::from_mode(earlier.mode() & 0o777));
    }
    match file.persist(path) {
        Ok(_) => Ok(()),
        // A single file that is mounted into a container can be filled, but not replaced.
        Err(failure) if failure.error.kind() == ErrorKind::ResourceBusy => {
            files::copy_whole(failure.file.as_file(), &mut File::create(path)?)
        }
        Err(failure) => Err(failure.error),
    }
}
