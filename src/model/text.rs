//! Makes a target's text safe to show.

use std::borrow::Cow;
use std::fmt::Write;

/// Spells out as `\xNN` or `\u{N}` whatever a terminal or an XML parser would act on or refuse.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for character in text.chars() {
        let _ = match u32::from(character) {
            _ if !is_unsafe(character) => safe.write_char(character),
            code @ ..0x80 => write!(safe, "\\x{code:02x}"),
            code => write!(safe, "\\u{{{code:x}}}"),
        };
    }
    Cow::Owned(safe)
}

/// Like [`printable`], for bytes that need not be UTF-8.
pub fn printable_bytes(bytes: &[u8]) -> String {
    let mut safe = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        safe.push_str(&printable(chunk.valid()));
        for byte in chunk.invalid() {
            let _ = write!(safe, "\\x{byte:02x}");
        }
    }
    safe
}

/// Lower-case hexadecimal, as build ids are written.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_unsafe(character: char) -> bool {
    let reorders_text = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    character.is_control() || reorders_text || matches!(character, '\u{fffe}' | '\u{ffff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_invalid_bytes_are_spelled_out() {
        assert_eq!(printable("a\x1b[2J\n\u{9b}é"), "a\\x1b[2J\\x0a\\u{9b}é");
        assert_eq!(printable_bytes(b"d\xc3\xa9\xff"), "dé\\xff");
    }
}
