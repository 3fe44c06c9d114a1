//! Draws a tree with inferno, and adds what inferno lacks: a colour for each box, and a legend.

use std::hash::BuildHasher;
use std::io::{self, Write};

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{self, Options, TextTruncateDirection};
use quick_xml::events::{BytesStart, BytesText, Event};
use quick_xml::{Reader, Writer};
use rustc_hash::FxBuildHasher;

use crate::model::words::shortened;
use crate::profile::Tree;

// Names hold no control characters, so these can ride through inferno and be undone afterwards.
/// Stands for a semicolon, at which inferno would split a name.
const SEMICOLON: char = '\x01';
/// Begins each line, or one that begins with `# ` would be dropped.
const LINE_START: char = '\x02';
/// Precedes the number of a node that has a note, as eight hexadecimal digits from `FIRST_SHADE` on.
const NOTE: char = '\x03';
/// Plus its shade, ends each name. Inferno colours by name, and takes a last word for a count.
const FIRST_SHADE: u8 = 0x0e;

/// Narrower boxes than this part of the whole are left out.
const FINEST: u64 = 10_000;
const MOST_BOXES: usize = 100_000;
/// Each line repeats its callers, so the text for inferno grows with the square of the depth.
const MOST_TEXT: usize = 32 << 20;
const LONGEST_NAME: usize = 1000;
const LEGEND_HEIGHT: usize = 22;
/// For the boxes that stand for no frame.
const NEUTRAL: [u8; 3] = [242, 236, 216];

/// A colour, and what it means. One with no meaning is left out of the legend.
pub struct Shade(pub [u8; 3], pub &'static str);

pub struct Flame<'a> {
    pub tree: &'a Tree<'a>,
    pub title: String,
    pub subtitle: String,
    /// At most 18.
    pub shades: &'a [Shade],
    /// Of a node and all that it calls.
    pub width: &'a dyn Fn(u32) -> u64,
    pub shade: &'a dyn Fn(u32) -> u8,
    /// Replaces the count and share that follow a name in its tooltip. It holds no parentheses.
    pub figures: Option<&'a dyn Fn(u32) -> String>,
    /// Follows them.
    pub note: &'a dyn Fn(u32) -> Option<String>,
}

impl Flame<'_> {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut options = Options::default();
        let mut palette = PaletteMap::default();
        let (boxes, cut_at) = self.boxes();
        let lines = self.lines(&boxes, &mut palette);
        if lines.is_empty() {
            return self.write_empty(out);
        }
        palette.insert("", colour(NEUTRAL));
        options.palette_map = Some(&mut palette);
        options.bgcolors = Some(BackgroundColor::Flat(colour([250; 3])));
        options.title = self.title.clone();
        options.subtitle = Some(match cut_at {
            Some(depth) => format!("{}. Drawn to a depth of {depth}.", self.subtitle),
            None => self.subtitle.clone(),
        });
        options.text_truncate_direction = TextTruncateDirection::Right;
        options.name_type = String::new();
        options.min_width = 0.0;
        let mut svg = Vec::new();
        flamegraph::from_lines(&mut options, lines.lines(), &mut svg)?;
        self.finish(&svg, out)
    }

    /// The nodes to draw with their depths, depth first, and the depth at which they were cut.
    fn boxes(&self) -> (Vec<(u32, usize)>, Option<usize>) {
        let mut narrowest = ((self.width)(Tree::ROOT) / FINEST).max(1);
        let widths = self.tree.nodes().map(self.width);
        let mut widths: Vec<u64> = widths.filter(|&width| width >= narrowest).collect();
        if widths.len() > MOST_BOXES {
            narrowest = *widths.select_nth_unstable_by(MOST_BOXES, |a, b| b.cmp(a)).1;
        }
        let is_wide = |node| (self.width)(node) >= narrowest;
        let mut boxes: Vec<_> = self.tree.walk(is_wide, |a, b| a.cmp(&b)).collect();
        let deepest = boxes.iter().map(|&(_, depth)| depth + 1).max().unwrap_or(0);
        let mut depth = deepest;
        while depth > 1 && (boxes.len() > 2 * MOST_BOXES || self.text_size(&boxes) > MOST_TEXT) {
            depth = depth * 3 / 4;
            boxes.retain(|&(_, it)| it < depth);
        }
        (boxes, (depth < deepest).then_some(depth))
    }

    /// For each box, its width less that of the boxes on it.
    fn own_widths(&self, boxes: &[(u32, usize)]) -> Vec<u64> {
        let mut widths: Vec<u64> = boxes.iter().map(|&(node, _)| (self.width)(node)).collect();
        let mut path: Vec<usize> = Vec::new();
        for (index, &(_, depth)) in boxes.iter().enumerate() {
            path.truncate(depth);
            if let Some(&caller) = path.last() {
                widths[caller] = widths[caller].saturating_sub(widths[index]);
            }
            path.push(index);
        }
        widths
    }

    fn text_size(&self, boxes: &[(u32, usize)]) -> usize {
        let mut lengths = vec![0];
        let mut size = 0;
        for (&(node, depth), width) in boxes.iter().zip(self.own_widths(boxes)) {
            lengths.truncate(depth + 1);
            lengths.push(lengths[depth] + self.label(node).len() + 1);
            size += if width > 0 { lengths[depth + 1] } else { 0 };
        }
        size
    }

    fn label(&self, node: u32) -> String {
        let name = shortened(self.tree.name(node), LONGEST_NAME);
        let mut label = name.replace(';', SEMICOLON.encode_utf8(&mut [0; 4]));
        if self.tree.parent(node) == Tree::ROOT {
            label.insert(0, LINE_START);
        }
        if let Some(figures) = self.figures {
            label = format!("{label} ({})", figures(node));
        }
        if (self.note)(node).is_some() {
            let digits = (0..8).rev().map(|place| (node >> (4 * place)) as u8 & 0xf);
            label.push(NOTE);
            label.extend(digits.map(|digit| char::from(FIRST_SHADE + digit)));
        }
        label.push(char::from(FIRST_SHADE + (self.shade)(node)));
        label
    }

    fn lines(&self, boxes: &[(u32, usize)], palette: &mut PaletteMap) -> String {
        let mut lines = String::new();
        let mut path: Vec<String> = Vec::new();
        let mut undrawn = (self.width)(Tree::ROOT);
        for (&(node, depth), width) in boxes.iter().zip(self.own_widths(boxes)) {
            let label = self.label(node);
            // Neighbours of one shade differ a little, so that the eye can part them.
            let darker = (FxBuildHasher.hash_one(self.tree.name(node)) % 18) as u8;
            let Shade(shade, _) = self.shades[usize::from((self.shade)(node))];
            palette.insert(&label, colour(shade.map(|it| it.saturating_sub(darker))));
            path.truncate(depth);
            path.push(label);
            if width > 0 {
                lines += &format!("{} {width}\n", path.join(";"));
                undrawn = undrawn.saturating_sub(width);
            }
        }
        if undrawn > 0 {
            palette.insert("[too narrow to draw]", colour(NEUTRAL));
            lines += &format!("[too narrow to draw] {undrawn}\n");
        }
        lines
    }

    /// Copies inferno's document, with its names restored and a strip for the legend under it.
    fn finish(&self, svg: &[u8], out: &mut dyn Write) -> io::Result<()> {
        let (mut reader, mut writer) = (Reader::from_reader(svg), Writer::new(out));
        let (mut depth, mut top) = (0, 0);
        loop {
            let mut event = reader.read_event().map_err(io::Error::other)?;
            match &mut event {
                Event::Start(element) if element.name().as_ref() == b"title" => {
                    let title = reader.read_text(element.name()).map_err(io::Error::other)?;
                    let title = String::from_utf8_lossy(&title);
                    // Inferno's own figures end each title.
                    let cut = title.rsplit_once(" (").filter(|_| self.figures.is_some());
                    let title = restored(&self.with_note(cut.map_or(&title, |(name, _)| name)));
                    writer.create_element("title").write_text_content(title)?;
                    continue;
                }
                Event::Start(element) => {
                    if depth == 0 {
                        (top, *element) = with_room_for_legend(element)?;
                    }
                    depth += 1;
                }
                Event::Text(text) => *text = restored(&String::from_utf8_lossy(text)),
                Event::End(_) if depth == 1 => {
                    self.write_legend(top, writer.get_mut())?;
                    let script = include_str!("flame.js");
                    write!(writer.get_mut(), "<script><![CDATA[\n{script}]]></script>")?;
                }
                Event::End(_) => depth -= 1,
                Event::Eof => return writeln!(writer.get_mut()),
                _ => {}
            }
            writer.write_event(event)?;
        }
    }

    /// Inferno's script takes all before the last parenthesis for the name, so a note goes inside it.
    fn with_note(&self, title: &str) -> String {
        let note = title.split_once(NOTE).and_then(|(_, rest)| {
            let digits = rest
                .bytes()
                .take(8)
                .map(|digit| u32::from(digit.wrapping_sub(FIRST_SHADE)));
            (self.note)(digits.fold(0, |node, digit| node << 4 | digit))
        });
        match note.zip(title.strip_suffix(')')) {
            Some((note, start)) => {
                let note = note.replace('(', "[").replace(')', "]");
                format!("{start}; {})", quick_xml::escape::partial_escape(note))
            }
            None => title.to_owned(),
        }
    }

    fn write_legend(&self, top: usize, out: &mut dyn Write) -> io::Result<()> {
        // Inferno's search button is all but invisible.
        write!(
            out,
            r#"<style>#search {{ opacity:0.6 }}</style><g id="legend">"#
        )?;
        let fill = "rgb(250,250,250)";
        write!(
            out,
            r#"<rect y="{top}" width="100%" height="{LEGEND_HEIGHT}" fill="{fill}"/>"#
        )?;
        let mut x = 10;
        for Shade([r, g, b], meaning) in self.shades.iter().filter(|it| !it.1.is_empty()) {
            let (swatch_y, text_x, text_y) = (top + 2, x + 18, top + 13);
            write!(
                out,
                r#"<rect x="{x}" y="{swatch_y}" width="13" height="13" fill="rgb({r},{g},{b})"/>"#
            )?;
            write!(out, r#"<text x="{text_x}" y="{text_y}">{meaning}</text>"#)?;
            x += 40 + meaning.len() * 15 / 2;
        }
        write!(out, "</g>")
    }

    fn write_empty(&self, out: &mut dyn Write) -> io::Result<()> {
        let title = quick_xml::escape::partial_escape(&self.title);
        writeln!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="80" font-family="monospace" text-anchor="middle">
<rect width="100%" height="100%" fill="rgb(250,250,250)"/>
<text id="title" x="50%" y="24" font-size="17">{title}</text>
<text x="50%" y="56" font-size="12">No samples</text>
</svg>"#
        )
    }
}

/// Undoes what was put into a name, which is escaped already, for its ride through inferno.
fn restored(text: &str) -> BytesText<'static> {
    let is_added =
        |it| it == LINE_START || it == NOTE || (char::from(FIRST_SHADE)..' ').contains(&it);
    BytesText::from_escaped(text.replace(is_added, "").replace(SEMICOLON, ";"))
}

/// The height of the root element, and that element made taller.
fn with_room_for_legend(root: &BytesStart) -> io::Result<(usize, BytesStart<'static>)> {
    let number = |name: &str| {
        let value = root.try_get_attribute(name).ok()??.value;
        str::from_utf8(&value).ok()?.parse::<usize>().ok()
    };
    let top = number("height").ok_or(io::ErrorKind::InvalidData)?;
    let (mut taller, height) = (BytesStart::new("svg"), top + LEGEND_HEIGHT);
    let view = format!("0 0 {} {height}", number("width").unwrap_or(0));
    for attribute in root.attributes().flatten() {
        match attribute.key.as_ref() {
            b"height" => taller.push_attribute(("height", &*height.to_string())),
            b"viewBox" => taller.push_attribute(("viewBox", &*view)),
            _ => taller.push_attribute(attribute),
        }
    }
    Ok((top, taller))
}

fn colour([r, g, b]: [u8; 3]) -> Color {
    Color { r, g, b }
}
