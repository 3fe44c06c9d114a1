//! Reads folded stacks, as tools and people save them.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;

use crate::model::frame::FrameKind;
use crate::model::record::State;
use crate::model::text::{printable, printable_bytes};
use crate::model::trie::{Interner, Trie};

const LONGEST_LINE: u64 = 16 << 20;
/// With the trie's capacity, these bound what a small gzip file can make us hold.
const MOST_NAME_BYTES: usize = 256 << 20;
const MOST_UTF16_BYTES: u64 = 256 << 20;
const GREATEST_COUNT: f64 = 1e18;

/// A file of folded stacks.
#[derive(Clone, Debug, Default)]
pub struct Folded {
    pub name: String,
    frames: Interner<String>,
    frame_bytes: usize,
    trie: Trie,
    /// By node of the trie.
    counts: Vec<f64>,
    /// Some stack does not end in a number.
    has_plain_line: bool,
}

/// What the text of a frame says.
pub struct FoldedFrame<'a> {
    pub name: &'a str,
    pub kind: FrameKind,
    pub is_inlined: bool,
    /// The state that it stands for, and the wait in words.
    pub wait: Option<(State, &'a str)>,
}

/// Reads lines such as `main;work 12`. `name` stands for the source in messages and titles.
pub fn read_folded(name: &str, source: impl Read) -> Result<Folded> {
    let mut folded = Folded {
        name: printable(name).into_owned(),
        ..Folded::default()
    };
    let name = folded.name.clone();
    let cannot_read = || format!("can't read {name}");
    let mut text = BufReader::new(decode(source).with_context(cannot_read)?);
    let mut line = Vec::new();
    for number in 1u64.. {
        line.clear();
        let mut bounded = text.by_ref().take(LONGEST_LINE);
        match bounded
            .read_until(b'\n', &mut line)
            .with_context(cannot_read)? as u64
        {
            0 => break,
            LONGEST_LINE => bail!("{name}, line {number}: too long to be a folded stack"),
            _ => {}
        }
        // Old Mac files end their lines with a carriage return alone.
        for (part, line) in (0..).zip(line.split(|&byte| byte == b'\r')) {
            let place = || format!("{name}, line {}", number + part);
            folded.add_line(line).with_context(place)?;
        }
    }
    ensure!(
        folded.has_plain_line || folded.counts.is_empty(),
        "{name} has two counts on each line, as differential folded stacks do; give the profiles \
        that they were made from"
    );
    Ok(folded)
}

impl Folded {
    fn add_line(&mut self, line: &[u8]) -> Result<()> {
        // Files that were joined with cat have a byte order mark at each seam.
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        let line = line.trim_ascii();
        let gap = line.iter().rposition(|byte| matches!(byte, b' ' | b'\t'));
        let (stack, count) = line.split_at(gap.unwrap_or(0));
        let count = parse_count(count).filter(|_| !stack.is_empty());
        // A process may be called "# 1", so a comment is told from a stack by having no frames.
        let is_comment = line.starts_with(b"#") && (count.is_none() || !line.contains(&b';'));
        if line.is_empty() || is_comment {
            return Ok(());
        }
        let Some(count) = count else {
            let shown: String = printable_bytes(line).chars().take(60).collect();
            bail!("expected a stack and a count, such as \"main;work 12\", but found \"{shown}\"");
        };
        let mut words = stack.trim_ascii().rsplitn(2, u8::is_ascii_whitespace);
        self.has_plain_line |= words
            .next()
            .and_then(parse_count)
            .and(words.next())
            .is_none();
        let mut node = Trie::ROOT;
        for frame in split_frames(stack.trim_ascii()) {
            let (id, is_new) = self.frames.insert_full(printable_bytes(frame));
            self.frame_bytes += if is_new { self.frames[id].len() } else { 0 };
            node = self.trie.child(node, id as u32);
            ensure!(
                self.frame_bytes <= MOST_NAME_BYTES && !self.trie.is_full(),
                "too many different stacks; split the file"
            );
        }
        ensure!(node != Trie::ROOT, "the stack has no frames");
        self.counts.resize(self.trie.node_count(), 0.0);
        self.counts[node as usize] += count;
        Ok(())
    }

    /// Each path after the empty one: its parent and its last frame.
    pub fn paths(&self) -> impl Iterator<Item = (u32, FoldedFrame<'_>)> {
        let edges = (1..).map_while(|node| self.trie.edge(node));
        edges.map(|(parent, frame)| (parent, read_frame(&self.frames[frame as usize])))
    }

    /// The paths that have a count.
    pub fn counts(&self) -> impl Iterator<Item = (u32, f64)> {
        let counts = (0..).zip(self.counts.iter().copied());
        counts.filter(|&(_, count)| count > 0.0)
    }

    /// The least power of ten that makes every count whole, up to a million.
    pub fn whole_factor(&self) -> u64 {
        let is_whole = |count: f64| (count - count.round()).abs() <= count * 1e-9;
        let mut factors = (0..6).map(|power| 10u64.pow(power));
        let fits = |&factor: &u64| self.counts().all(|(_, it)| is_whole(it * factor as f64));
        factors.find(fits).unwrap_or(1_000_000)
    }
}

fn parse_count(word: &[u8]) -> Option<f64> {
    let count: f64 = str::from_utf8(word.trim_ascii()).ok()?.parse().ok()?;
    (0.0..=GREATEST_COUNT).contains(&count).then_some(count)
}

/// Splits at semicolons, except for the one in a Rust array type such as `[u8; 32]`.
fn split_frames(stack: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_separator = |at: usize| stack[at] == b';' && stack.get(at + 1) != Some(&b' ');
    let in_brackets = |before: &[u8]| before.contains(&b'[') && !before.ends_with(b"]");
    let mut start = 0;
    let frames = (0..=stack.len()).filter_map(move |at| {
        let near = &stack[start.max(at.saturating_sub(256))..at];
        let ends = at == stack.len() || is_separator(at) || stack[at] == b';' && !in_brackets(near);
        ends.then(|| stack[std::mem::replace(&mut start, at + 1)..at].trim_ascii())
    });
    frames.filter(|frame| !frame.is_empty())
}

/// The FlameGraph scripts end a name with `_[k]` for the kernel, `_[i]` if inlined, and so on.
fn read_frame(text: &str) -> FoldedFrame<'_> {
    let annotated = ["_[k]", "_[i]", "_[j]", "_[w]"]
        .into_iter()
        .find_map(|ending| {
            let name = text.strip_suffix(ending).filter(|name| !name.is_empty())?;
            Some((name, ending))
        });
    let (name, ending) = annotated.unwrap_or((text, ""));
    let inside = name.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let wait = inside.and_then(read_wait);
    FoldedFrame {
        name,
        kind: match ending {
            "_[k]" => FrameKind::Kernel,
            "" if wait.is_some() => FrameKind::Wait,
            "" if inside.is_some() => FrameKind::Marker,
            _ => FrameKind::User,
        },
        is_inlined: ending == "_[i]",
        wait,
    }
}

fn read_wait(marker: &str) -> Option<(State, &str)> {
    let links = [
        "lock ",
        "pipe",
        "socket ",
        "file lock ",
        "child ",
        "woken by ",
        "probably ",
    ];
    if links.iter().any(|start| marker.starts_with(start)) {
        return Some((State::Blocked, marker));
    }
    let (name, call) = marker.split_once(": ").unwrap_or((marker, marker));
    let mut waits = [State::Blocked, State::DiskWait, State::Stopped].into_iter();
    Some((waits.find(|state| state.name() == name)?, call))
}

/// Undoes gzip, then UTF-16, which is what Windows PowerShell's `>` writes.
fn decode<'a>(source: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let (magic, source) = peek(source)?;
    let (magic, source) = match magic[..] {
        [0x1f, 0x8b, ..] => peek(MultiGzDecoder::new(source))?,
        _ => (magic, source),
    };
    ensure!(
        !crate::capture::has_magic(&magic),
        "it is a compressed capture; unpack it with gunzip"
    );
    let unit_from = match magic[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return Ok(source),
    };
    let mut bytes = Vec::new();
    let length = source.take(MOST_UTF16_BYTES).read_to_end(&mut bytes)? as u64;
    ensure!(
        length < MOST_UTF16_BYTES,
        "it is too large for UTF-16; convert it to UTF-8"
    );
    let units = bytes.as_chunks().0.iter().map(|&pair| unit_from(pair));
    let characters = char::decode_utf16(units).map(|it| it.unwrap_or(char::REPLACEMENT_CHARACTER));
    Ok(Box::new(Cursor::new(characters.collect::<String>())))
}

/// The first eight bytes, and a reader that still begins with them.
fn peek<'a>(mut source: impl Read + 'a) -> io::Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut magic = Vec::new();
    source.by_ref().take(8).read_to_end(&mut magic)?;
    Ok((magic.clone(), Box::new(Cursor::new(magic).chain(source))))
}
