//! Undoes gzip and UTF-16, within limits, and splits text into lines.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;

const MOST_BYTES: u64 = 4 << 30;
/// Beyond its first bytes, a gzip file may grow only so many times.
const MOST_GROWTH: u64 = 200;
const FREE_BYTES: u64 = 32 << 20;
const MOST_UTF16_BYTES: u64 = 256 << 20;
const LONGEST_LINE: u64 = 16 << 20;
/// Enough to tell a format by.
const START_LENGTH: u64 = 64 << 10;
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A file's first bytes, and a reader that still begins with them.
type Peeked<'a> = (Vec<u8>, Box<dyn Read + 'a>);

/// Tells `check` how much has been read so far.
struct Counted<R, F> {
    source: R,
    length: u64,
    check: F,
}

impl<R: Read, F: FnMut(u64) -> io::Result<()>> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.length += length as u64;
        (self.check)(self.length).map(|()| length)
    }
}

fn counted(source: impl Read, check: impl FnMut(u64) -> io::Result<()>) -> impl Read {
    Counted {
        source,
        length: 0,
        check,
    }
}

pub fn ensure_size(length: u64) -> io::Result<()> {
    match length <= MOST_BYTES {
        true => Ok(()),
        false => Err(io::Error::other(format!(
            "it is over the limit of {} GiB; split it, or record for less time",
            MOST_BYTES >> 30
        ))),
    }
}

/// UTF-16 is what Windows PowerShell's `>` writes.
pub fn open<'a>(source: impl Read + 'a) -> Result<Peeked<'a>> {
    let (start, source) = peek(source)?;
    let (start, source) = match start[..] {
        [0x1f, 0x8b, ..] => peek(gunzip(source))?,
        _ => (start, source),
    };
    let unit_from = match start[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return Ok((start, Box::new(counted(source, ensure_size)))),
    };
    let mut bytes = Vec::new();
    let length = source.take(MOST_UTF16_BYTES).read_to_end(&mut bytes)? as u64;
    ensure!(
        length < MOST_UTF16_BYTES,
        "it is too large for UTF-16; convert it to UTF-8"
    );
    let units = bytes.as_chunks().0.iter().map(|&pair| unit_from(pair));
    let characters = char::decode_utf16(units).map(|it| it.unwrap_or(char::REPLACEMENT_CHARACTER));
    Ok(peek(Cursor::new(characters.collect::<String>()))?)
}

fn gunzip(source: impl Read) -> impl Read {
    let packed = Rc::new(Cell::new(0));
    let count = packed.clone();
    let source = counted(source, move |length| {
        count.set(length);
        Ok(())
    });
    counted(MultiGzDecoder::new(source), move |length| {
        match length <= FREE_BYTES.max(packed.get().saturating_mul(MOST_GROWTH)) {
            true => Ok(()),
            false => Err(io::Error::other(format!(
                "it unpacks to over the limit of {MOST_GROWTH} times its size; if it is a real \
                profile, unpack it with gunzip"
            ))),
        }
    })
}

fn peek<'a>(mut source: impl Read + 'a) -> io::Result<Peeked<'a>> {
    let mut start = Vec::new();
    source.by_ref().take(START_LENGTH).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(source))))
}

/// Gives each line without its ending. A failure is named by its line.
pub fn for_each_line(
    name: &str,
    text: impl Read,
    mut visit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let (mut text, mut buffer, mut number) = (BufReader::new(text), Vec::new(), 0u64);
    loop {
        buffer.clear();
        let length = (text.by_ref().take(LONGEST_LINE)).read_until(b'\n', &mut buffer);
        match length.with_context(|| format!("can't read {name}"))? as u64 {
            0 => return Ok(()),
            LONGEST_LINE => bail!(
                "{name}, line {}: too long; the limit is {} MiB",
                number + 1,
                LONGEST_LINE >> 20
            ),
            _ => {}
        }
        // Old Mac files end their lines with a carriage return alone.
        for line in buffer.trim_ascii_end().split(|&byte| byte == b'\r') {
            number += 1;
            // Files that were joined with cat have a byte order mark at each seam.
            let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
            visit(line).with_context(|| format!("{name}, line {number}"))?;
        }
    }
}
