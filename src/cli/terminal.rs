//! Messages on standard error, and the line that shows progress.

use std::io::{IsTerminal, Write, stderr};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::unistd::{getpgrp, tcgetpgrp};

use crate::model::text::printable;
use crate::model::words::shortened;
use crate::session::destination::Destination;

/// Narrow enough that the line doesn't wrap.
const PROGRESS_WIDTH: usize = 72;

/// The progress line stands above the cursor, so a command's output never lands on it.
struct Line {
    /// Tells of writes to the terminal. `None` if there is no progress to show.
    writes: Option<Inotify>,
    is_shown: bool,
}

static LINE: Mutex<Line> = Mutex::new(Line {
    writes: None,
    is_shown: false,
});

fn line() -> MutexGuard<'static, Line> {
    LINE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Prints one line. A closed or full standard error is no reason to fail.
pub fn say(text: &str) {
    let mut line = line();
    line.erase();
    line.write(&format!("{}\n", printable(text)));
}

pub fn warn(text: &str) {
    say(&format!("warning: {text}"));
}

pub fn complain(error: &anyhow::Error) {
    if !error.is::<super::Shown>() {
        say(&format!("error: {error:#}"));
    }
}

/// Lets [`progress`] show, if standard error is a terminal, until another program writes there.
pub fn allow_progress() {
    let watch = || {
        let writes = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok()?;
        writes
            .add_watch("/proc/self/fd/2", AddWatchFlags::IN_MODIFY)
            .ok()?;
        // Prompts for passwords go this way.
        let _ = writes.add_watch("/dev/tty", AddWatchFlags::IN_MODIFY);
        Some(writes)
    };
    let is_capable =
        stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|it| it != "dumb");
    let mut line = line();
    if line.writes.is_none() && is_capable {
        line.writes = watch();
    }
}

pub fn progress(text: &str) {
    let mut line = line();
    if line.is_ours() {
        let text = printable(text);
        let text = shortened(&text, PROGRESS_WIDTH);
        match std::mem::replace(&mut line.is_shown, true) {
            true => line.write(&format!("\x1b7\x1b[A\r{text}\x1b[K\x1b8")),
            false => line.write(&format!("{text}\n")),
        }
    }
}

pub fn shows_progress() -> bool {
    line().writes.is_some()
}

pub fn erase_progress() {
    line().erase();
}

pub fn to_stdout(fill: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> anyhow::Result<()> {
    Destination::Stdout.write(fill)
}

/// Says that something is being written, unless that would land among what is written.
pub fn show_writing(destination: &Destination) {
    match destination {
        Destination::Stdout => erase_progress(),
        _ => progress(&format!("writing {destination}")),
    }
}

/// Whether the keyboard's signals come to the sampler.
pub fn is_in_foreground() -> bool {
    std::fs::File::open("/dev/tty").is_ok_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()))
}

impl Line {
    fn is_ours(&mut self) -> bool {
        if self
            .writes
            .as_ref()
            .is_some_and(|writes| writes.read_events().is_ok())
        {
            (self.writes, self.is_shown) = (None, false);
        }
        self.writes.is_some() && tcgetpgrp(stderr()) == Ok(getpgrp())
    }

    fn erase(&mut self) {
        if self.is_ours() && self.is_shown {
            self.write("\x1b[A\r\x1b[J");
        }
        self.is_shown = false;
    }

    fn write(&mut self, text: &str) {
        let _ = stderr().write_all(text.as_bytes());
        // That write was our own.
        while self
            .writes
            .as_ref()
            .is_some_and(|writes| writes.read_events().is_ok())
        {}
    }
}
