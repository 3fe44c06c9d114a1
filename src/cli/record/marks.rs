//! Reads the marks that a program appends to a file or FIFO.

use std::fs::{File, OpenOptions};
use std::io::{Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use crate::model::observation::Observation;
use crate::model::record::Mark;
use crate::model::text::printable;
use crate::session::Session;
use crate::sys::clock;

const LONGEST_LINE: usize = 4096;
/// Bounds the time for which signals wait.
const MOST_BYTES_AT_ONCE: u64 = 1 << 20;

pub struct Marks {
    file: File,
    /// A regular file is always readable, so this tells when it has grown.
    growth: Option<Inotify>,
    /// The start of a line, and at most one byte too many.
    line: Vec<u8>,
}

impl Marks {
    /// What the file holds already belongs to an earlier run.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let is_fifo = path.metadata().is_ok_and(|it| it.file_type().is_fifo());
            // As one of a FIFO's writers, we never see it end.
            let (mut options, writes) = (OpenOptions::new(), is_fifo || !path.exists());
            options
                .read(true)
                .write(writes)
                .create(writes)
                .custom_flags(libc::O_NONBLOCK);
            let (mut file, mut growth) = (options.open(path)?, None);
            if !is_fifo {
                ensure!(
                    file.metadata()?.is_file(),
                    "it is neither a file nor a FIFO"
                );
                let flags = InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK;
                growth
                    .insert(Inotify::init(flags)?)
                    .add_watch(path, AddWatchFlags::IN_MODIFY)?;
                file.seek(SeekFrom::End(0))?;
            }
            Ok(Self {
                file,
                growth,
                line: Vec::new(),
            })
        };
        open().with_context(|| format!("can't read marks from {}", path.display()))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.growth.as_ref().map_or(self.file.as_fd(), AsFd::as_fd)
    }

    /// Without a session the lines are dropped, so that their writer doesn't block.
    pub fn read(&mut self, session: Option<&Session>) {
        if let Some(growth) = &self.growth {
            let _ = growth.read_events();
            let length = self.file.metadata().map_or(0, |it| it.len());
            if self
                .file
                .stream_position()
                .is_ok_and(|position| position > length)
            {
                let _ = self.file.rewind();
            }
        }
        let mut bytes = Vec::new();
        // A FIFO that is empty for now gives an error, after what it held.
        let _ = (&self.file)
            .take(MOST_BYTES_AT_ONCE)
            .read_to_end(&mut bytes);
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let room = (LONGEST_LINE + 1).saturating_sub(self.line.len());
            self.line.extend(piece.iter().take(room));
            if piece.ends_with(b"\n") {
                let line = std::mem::take(&mut self.line);
                if let Some(session) = session.filter(|_| !line.trim_ascii().is_empty()) {
                    let mark = parse(&line, session.start_ns, clock::now());
                    session
                        .channel
                        .send(mark.map_or(Observation::UnreadableMark, Observation::Mark));
                }
            }
        }
    }
}

/// Times in a line are on `CLOCK_MONOTONIC`; those in the mark count from `origin`.
fn parse(line: &[u8], origin: u64, now: u64) -> Option<Mark> {
    let text = str::from_utf8(line)
        .ok()
        .filter(|_| line.len() <= LONGEST_LINE)?;
    let text = text.trim_start_matches('\u{feff}').trim();
    let (start, end, name) =
        match number(text).and_then(|(start, rest)| Some((start, number(rest)?))) {
            Some((start, (end, name))) => (start.parse().ok()?, end.parse().ok()?, name),
            None => (now, now, text),
        };
    // A time far ahead is from another clock.
    let is_sound = start <= end && origin <= end && end <= now.saturating_add(60 * clock::SECOND);
    (is_sound && !name.is_empty()).then(|| Mark {
        process: 0,
        start_ns: u64::saturating_sub(start, origin),
        end_ns: end - origin,
        name: printable(name).into_owned(),
    })
}

/// The first word if it is all digits, and what follows.
fn number(text: &str) -> Option<(&str, &str)> {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (!word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit()))
        .then(|| (word, rest.trim_start()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &[u8]) -> Option<(u64, u64, String)> {
        parse(line, 100, 500).map(|mark| (mark.start_ns, mark.end_ns, mark.name))
    }

    #[test]
    fn a_line_is_an_instant_or_an_interval() {
        assert_eq!(parsed(b"warm up\r\n"), Some((400, 400, "warm up".into())));
        assert_eq!(
            parsed(b"404 errors\n"),
            Some((400, 400, "404 errors".into()))
        );
        assert_eq!(
            parsed(b"\xef\xbb\xbf150\t300  GET /\n"),
            Some((50, 200, "GET /".into()))
        );
        assert_eq!(parsed(b"50 300 early\n"), Some((0, 200, "early".into())));
    }

    #[test]
    fn a_line_that_makes_no_sense_is_unreadable() {
        let lines: [&[u8]; 6] = [
            b"300 150 backward",
            b"150 300",
            b"1 2 before",
            b"1 99999999999999999999999 huge",
            b"\xff\n",
            &[b'x'; LONGEST_LINE + 1],
        ];
        lines.iter().for_each(|line| assert_eq!(parsed(line), None));
    }

    #[test]
    fn no_line_causes_a_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let line: Vec<u8> = (0..random.usize(..30))
                .flat_map(|_| random.choice(*b"0199  \t\xc2\xa0x"))
                .collect();
            assert!(parsed(&line).is_none_or(|(start, end, _)| start <= end));
        }
    }
}
