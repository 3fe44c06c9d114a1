//! Opens paths that a target supplied.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{self, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::{self, Mode};

const HANDLE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

/// A root directory, held open. No path leads out of it, and only regular files open: the
/// sampler may be root, and a FIFO or a device acts on being opened.
pub struct Root(OwnedFd);

impl Root {
    /// Holds a directory such as `/` or `/proc/PID/root`.
    pub fn new(directory: &Path) -> io::Result<Self> {
        let flags = HANDLE | OFlag::O_DIRECTORY;
        Ok(Self(fcntl::open(directory, flags, Mode::empty())?))
    }

    /// Opens a regular file for reading.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let inside = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
        let how = OpenHow::new().flags(HANDLE).resolve(inside);
        let handle = match fcntl::openat2(&self.0, path, how) {
            // Before Linux 5.6, under an old seccomp profile, or racing with a rename.
            Err(Errno::ENOSYS | Errno::EPERM | Errno::EAGAIN) => self.resolve_by_steps(path),
            handle => handle,
        };
        reopen_regular(&handle?)
    }

    /// Opens a regular file through a link that the kernel keeps, such as `/proc/PID/exe`.
    pub fn open_link(link: &Path) -> io::Result<File> {
        reopen_regular(&fcntl::open(link, HANDLE, Mode::empty())?)
    }

    fn resolve_by_steps(&self, path: &Path) -> nix::Result<OwnedFd> {
        let parts = |path: &Path| -> Vec<_> { path.iter().rev().map(ToOwned::to_owned).collect() };
        let (mut left, mut opened, mut links) = (parts(path), Vec::<OwnedFd>::new(), 0);
        while let Some(part) = left.pop() {
            if part == "/" {
                opened.clear();
            } else if part == ".." {
                opened.pop();
            } else if part != "." {
                let directory = opened.last().unwrap_or(&self.0);
                let flags = HANDLE | OFlag::O_NOFOLLOW;
                let next = fcntl::openat(directory, part.as_os_str(), flags, Mode::empty())?;
                if stat::fstat(&next)?.st_mode & libc::S_IFMT != libc::S_IFLNK {
                    opened.push(next);
                } else if links < 40 {
                    links += 1;
                    left.extend(parts(fcntl::readlinkat(&next, "")?.as_ref()));
                } else {
                    return Err(Errno::ELOOP);
                }
            }
        }
        opened.pop().ok_or(Errno::EISDIR)
    }
}

fn reopen_regular(handle: &OwnedFd) -> io::Result<File> {
    if stat::fstat(handle)?.st_mode & libc::S_IFMT != libc::S_IFREG {
        return Err(io::Error::other("not a regular file"));
    }
    File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
        .inspect_err(crate::sys::files::note_failure)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn paths_stay_inside_and_only_regular_files_open() {
        let folder = tempfile::tempdir().unwrap();
        let inside = |name: &str| folder.path().join(name);
        std::fs::write(inside("file"), "inside").unwrap();
        symlink("/file", inside("absolute")).unwrap();
        symlink("../../../../etc/passwd", inside("escape")).unwrap();
        symlink("loop", inside("loop")).unwrap();
        nix::unistd::mkfifo(&inside("fifo"), Mode::S_IRWXU).unwrap();
        let root = Root::new(folder.path()).unwrap();
        for (path, opens) in [
            ("/file", true),
            ("/../../file", true),
            ("/absolute", true),
            ("/escape", false),
            ("/loop", false),
            ("/fifo", false),
            ("/", false),
        ] {
            let by_steps = root.resolve_by_steps(path.as_ref());
            let by_steps = by_steps.is_ok_and(|handle| reopen_regular(&handle).is_ok());
            assert_eq!(root.open(path.as_ref()).is_ok(), opens, "{path}");
            assert_eq!(by_steps, opens, "{path} by steps");
        }
    }
}
