//! Starts a command that waits to be let go, so that it can be seen from its first instruction.

use std::ffi::{CString, OsString};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, fork};

use super::{files, signals};
use crate::model::Pid;

/// The command's process.
pub struct Child {
    pub pid: Pid,
    exec_error: PipeReader,
}

/// Holds the child back. If this is dropped instead of opened, the command never runs.
pub struct Gate(PipeWriter);

/// Forks. The child gets the signal state, limits and descriptors that the sampler was given.
pub fn spawn(command: &[OsString]) -> io::Result<(Child, Gate)> {
    let words = command.iter().map(|word| CString::new(word.as_bytes()));
    let words = words.collect::<Result<Vec<_>, _>>()?;
    let program = words.first().ok_or(io::ErrorKind::InvalidInput)?.as_ptr();
    let mut arguments: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
    arguments.push(std::ptr::null());
    let (given, (soft, hard)) = (signals::given(), files::given_limit());
    let ((mut held, gate), (exec_error, mut report)) = (io::pipe()?, io::pipe()?);

    // SAFETY: the child allocates nothing and takes no lock: it makes system calls until it execs.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        let pid = child.as_raw();
        return Ok((Child { pid, exec_error }, Gate(gate)));
    }
    drop(gate);
    if held.read_exact(&mut [0]).is_ok() {
        for signal in [Signal::SIGPIPE, Signal::SIGCHLD, Signal::SIGXFSZ] {
            signals::set_ignored(signal, given.ignored.contains(signal));
        }
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
        let _ = given.mask.thread_set_mask();
        // SAFETY: the descriptors are the runtime's stand-ins, which nothing here uses, and the
        // arguments are C strings in an array that ends with null.
        unsafe {
            for fd in (0..3).filter(|&fd| given.closed[fd as usize]) {
                libc::close(fd);
            }
            libc::execvp(program, arguments.as_ptr());
        }
        let _ = report.write_all(&Errno::last_raw().to_ne_bytes());
    }
    // SAFETY: ends the child without running the parent's destructors.
    unsafe { libc::_exit(127) }
}

impl Gate {
    pub fn open(mut self) {
        // This fails only if the child has been killed, which its exit status will tell.
        let _ = self.0.write_all(&[1]);
    }
}

impl Child {
    /// Why the command could not be executed, if it has failed to be by now.
    pub fn exec_error(&mut self) -> Option<io::Error> {
        let flags = nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK);
        nix::fcntl::fcntl(&self.exec_error, flags).ok()?;
        let mut code = [0; 4];
        self.exec_error.read_exact(&mut code).ok()?;
        Some(io::Error::from_raw_os_error(i32::from_ne_bytes(code)))
    }

    /// Reaps the child. Not while it is traced: this would consume its stops.
    pub fn wait(&self, block: bool) -> io::Result<Option<ExitStatus>> {
        let (mut status, flags) = (0, if block { 0 } else { libc::WNOHANG });
        // SAFETY: writes only to `status`.
        let pid = Errno::result(unsafe { libc::waitpid(self.pid, &raw mut status, flags) })?;
        let ended = pid != 0 && !libc::WIFSTOPPED(status);
        Ok(ended.then(|| ExitStatus::from_raw(status)))
    }
}

/// Lends a child that does nothing, to try things on.
pub fn with_idle_child<T>(attempt: impl FnOnce(Pid) -> T) -> io::Result<T> {
    let (child, gate) = spawn(&["true".into()])?;
    let result = attempt(child.pid);
    drop(gate);
    child.wait(true)?;
    Ok(result)
}
