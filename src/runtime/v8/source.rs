//! What only a script's text tells: where its lines begin, and which class a method is in.

use std::ops::Range;

const LONGEST_CLASS_NAME: usize = 100;
/// A longer line is minified, so it may hold several classes.
const LONGEST_LINE: usize = 400;

#[derive(Debug, Default)]
pub struct SourceIndex {
    line_starts: Vec<u32>,
    /// The lines that are indented as a class's members are, with an index into `classes`.
    member_lines: Vec<(Range<u32>, u32)>,
    classes: Vec<String>,
}

/// A class whose body is being read.
struct Open {
    index: u32,
    indent: usize,
    member_indent: Option<usize>,
}

impl SourceIndex {
    /// `text` has one byte for each of V8's characters.
    pub fn new(text: &[u8]) -> Self {
        let (mut index, mut open, mut start) = (Self::default(), Vec::<Open>::new(), 0);
        let is_end = |&at: &usize| text[at] == b'\n' || text.get(at + 1) != Some(&b'\n');
        for end in memchr::memchr2_iter(b'\n', b'\r', text)
            .filter(is_end)
            .chain([text.len()])
        {
            index.line_starts.push(start as u32);
            let code = text[start..end].trim_ascii_start();
            let (indent, place) = (end - start - code.len(), start as u32..end as u32);
            start = end + 1;
            if code.is_empty()
                || code.starts_with(b"//")
                || code.starts_with(b"*")
                || code.starts_with(b"{")
            {
                continue;
            }
            while open.pop_if(|class| indent <= class.indent).is_some() {}
            if let Some(class) = open.last_mut()
                && *class.member_indent.get_or_insert(indent) == indent
                && code.len() < LONGEST_LINE
            {
                index.member_lines.push((place, class.index));
            }
            if let Some(name) = class_name(code) {
                open.push(Open {
                    index: index.classes.len() as u32,
                    indent,
                    member_indent: None,
                });
                index.classes.push(name);
            }
        }
        index
    }

    /// The first is 1.
    pub fn line(&self, position: u32) -> u32 {
        self.line_starts.partition_point(|&start| start <= position) as u32
    }

    /// For a function that begins at this position. It is known by its indentation alone.
    pub fn class(&self, position: u32) -> Option<&str> {
        let next = self.member_lines.partition_point(|it| it.0.end <= position);
        let (_, class) = self
            .member_lines
            .get(next)
            .filter(|it| it.0.contains(&position))?;
        Some(&self.classes[*class as usize])
    }
}

/// Of a line such as `export class Cart extends Base {` or `var Cart = class {`.
fn class_name(line: &[u8]) -> Option<String> {
    (line.len() < LONGEST_LINE).then(|| memchr::memmem::find(line, b"class "))??;
    let line = str::from_utf8(line).ok()?.trim_end();
    (!line.ends_with(['}', ';', ','])).then_some(())?;
    let words = Vec::from_iter(line.split([' ', '{']).filter(|it| !it.is_empty()));
    let name = match words[..] {
        ["var" | "let" | "const", name, "=", "class", ..]
        | [.., "=", "class", name, "extends", _]
        | [.., "=", "class", name]
        | ["class", name, ..]
        | ["export", "class", name, ..]
        | ["export", "default", "class", name, ..] => name,
        _ => return None,
    };
    let is_name = name
        .chars()
        .all(|it| it.is_ascii_alphanumeric() || "_$".contains(it));
    (is_name && name != "extends" && name.len() < LONGEST_CLASS_NAME).then(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_all;

    #[test]
    fn a_method_is_known_by_its_indentation() {
        let text = "export class Cart extends Base {\r\n  total() {\r\n    function inner() {}\r\n  }\r\n\r\n  size() {}\r\n}\r\
            function free() {\n  var Line = class {\n\t\t\tprice() {}\n  };\n  function after() {}\n}";
        let index = SourceIndex::new(text.as_bytes());
        let found = ["total", "inner", "size", "free", "price", "after"].map(|name| {
            let position = text.find(name).unwrap() as u32;
            (index.line(position), index.class(position).unwrap_or("-"))
        });
        assert_eq!(
            found,
            [
                (2, "Cart"),
                (3, "-"),
                (6, "Cart"),
                (8, "-"),
                (10, "Line"),
                (12, "-")
            ]
        );
    }

    #[test]
    fn any_text_has_a_line_for_each_position() {
        for_all("(class a|[ \n\r{}é=])*", |text| {
            let index = SourceIndex::new(text.as_bytes());
            for position in 0..=text.len() as u32 {
                assert!(index.line(position) > 0 && index.class(position) != Some(""));
            }
        });
    }
}
