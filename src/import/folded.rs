//! Reads folded stacks, as tools and people save them.

use std::io::Read;

use anyhow::{Result, bail, ensure};

use super::decode::for_each_line;
use super::sums::{Imported, ImportedFrame, ensure_depth};
use crate::model::frame::FrameKind;
use crate::model::text::printable_bytes;

const GREATEST_COUNT: f64 = 1e18;

/// Reads lines such as `main;work 12`.
pub fn read(name: &str, text: impl Read) -> Result<Imported> {
    let (mut sums, mut frames) = (Imported::new(name), Vec::new());
    // Whether some stack does not end in a number.
    let mut has_plain_line = false;
    for_each_line(name, text, |line| {
        let line = line.trim_ascii();
        let parsed = split_count(line);
        // A process may be called "# 1", so a comment is told from a stack by having no frames.
        let is_comment = line.starts_with(b"#") && (parsed.is_none() || !line.contains(&b';'));
        if line.is_empty() || is_comment {
            return Ok(());
        }
        let Some((stack, count)) = parsed else {
            let shown: String = printable_bytes(line).chars().take(60).collect();
            bail!("expected a stack and a count, such as \"main;work 12\", but found \"{shown}\"");
        };
        has_plain_line |= split_count(stack).is_none();
        frames.clear();
        for text in split_frames(stack) {
            frames.push(sums.frame(read_frame(text))?);
            ensure_depth(frames.len())?;
        }
        ensure!(!frames.is_empty(), "the stack has no frames");
        let node = sums.stack(&frames)?;
        sums.add(0, node, count)
    })?;
    ensure!(
        has_plain_line || sums.frames.is_empty(),
        "{name} has two counts on each line, as differential folded stacks do; give the profiles \
        that they were made from"
    );
    Ok(sums)
}

/// What comes before a line's last word, if that is a count.
pub fn split_count(line: &[u8]) -> Option<(&[u8], f64)> {
    let (stack, count) = line.split_at(line.iter().rposition(|it| matches!(it, b' ' | b'\t'))?);
    Some((stack.trim_ascii(), parse_count(count)?))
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
fn read_frame(text: &[u8]) -> ImportedFrame {
    match text {
        [
            name @ ..,
            b'_',
            b'[',
            letter @ (b'k' | b'i' | b'j' | b'w'),
            b']',
        ] if !name.is_empty() => ImportedFrame {
            kind: match letter {
                b'k' => FrameKind::Kernel,
                _ => FrameKind::User,
            },
            is_inlined: *letter == b'i',
            ..ImportedFrame::named(name)
        },
        _ => ImportedFrame::named(text),
    }
}
