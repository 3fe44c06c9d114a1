//! Draws a tree with inferno, and adds what inferno lacks: a colour for each box, and a legend.

use std::hash::BuildHasher;
use std::io::{self, Write};

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{self, Options, TextTruncateDirection};
use regex::Regex;
use rustc_hash::FxBuildHasher;

use super::words::shortened;
use crate::profile::Tree;

// Names hold no control characters, so these can ride through inferno and be undone afterwards.
/// Stands for a semicolon, at which inferno would split a name.
const SEMICOLON: char = '\x01';
/// Begins each line, or one that begins with `# ` would be dropped.
const LINE_START: char = '\x02';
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
        self.finish(svg, out)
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

    fn finish(&self, mut svg: Vec<u8>, out: &mut dyn Write) -> io::Result<()> {
        svg.retain(|&byte| byte != LINE_START as u8 && !(FIRST_SHADE..b' ').contains(&byte));
        for byte in svg.iter_mut().filter(|byte| **byte == SEMICOLON as u8) {
            *byte = b';';
        }
        let mut svg = String::from_utf8(svg).map_err(io::Error::other)?;
        let pattern = |text| Regex::new(text).map_err(io::Error::other);
        if self.figures.is_some() {
            let counts = pattern(r" \([0-9,]+ samples, [0-9.]+%\)</title>")?;
            svg = counts.replace_all(&svg, "</title>").into_owned();
        }
        // The legend gets a strip of its own, under the rest.
        let size = pattern(r#"height="([0-9]+)"( onload="[^"]*" viewBox="0 0 [0-9]+) [0-9]+""#)?;
        let (Some(found), Some(end)) = (size.captures(&svg), svg.rfind("</svg>")) else {
            return out.write_all(svg.as_bytes());
        };
        let top: usize = found[1].parse().map_err(io::Error::other)?;
        let (height, place) = (top + LEGEND_HEIGHT, found.get_match());
        let (head, body) = (&svg[..place.start()], &svg[place.end()..end]);
        write!(
            out,
            r#"{head}height="{height}"{} {height}"{body}"#,
            &found[2]
        )?;
        self.write_legend(top, out)?;
        writeln!(
            out,
            "<script><![CDATA[\n{}]]></script></svg>",
            include_str!("flame.js")
        )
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
        let title = self.title.replace('&', "&amp;").replace('<', "&lt;");
        writeln!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="80" font-family="monospace" text-anchor="middle">
<rect width="100%" height="100%" fill="rgb(250,250,250)"/>
<text id="title" x="50%" y="24" font-size="17">{}</text>
<text x="50%" y="56" font-size="12">No samples</text>
</svg>"#,
            title.replace('>', "&gt;")
        )
    }
}

fn colour([r, g, b]: [u8; 3]) -> Color {
    Color { r, g, b }
}
