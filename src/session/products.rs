//! Decides what is written where, from the paths and the format that were asked for.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::destination::Destination;
use crate::capture;
use crate::export::Format;

const DEFAULT_FILE: &str = "flamegraph.svg";
const CAPTURE: &str = "capture";
pub const JSON: &str = "json";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Content {
    Capture,
    Export(Format),
    /// Only of a diff.
    Json,
}

/// One thing to write.
#[derive(Clone, Debug, PartialEq)]
pub struct Product {
    pub content: Content,
    pub destination: Destination,
}

pub fn format_names() -> Vec<&'static str> {
    Format::ALL
        .iter()
        .map(|format| format.name)
        .chain([CAPTURE])
        .collect()
}

impl Content {
    fn named(name: &str) -> Self {
        match name {
            JSON => Self::Json,
            _ => Format::named(name).map_or(Self::Capture, Self::Export),
        }
    }

    fn for_path(path: &Path) -> Option<Self> {
        match capture::has_ending(path) {
            true => Some(Self::Capture),
            false => Format::for_path(path).map(Self::Export),
        }
    }

    fn endings(self) -> &'static [&'static str] {
        match self {
            Self::Capture => &[capture::ENDING],
            Self::Export(format) => format.endings,
            Self::Json => &[".json"],
        }
    }
}

/// `owns_stdout` is false where a command may be writing there.
pub fn plan(outputs: &[PathBuf], format: Option<&str>, owns_stdout: bool) -> Result<Vec<Product>> {
    plan_with(outputs, format, owns_stdout, |_| None)
}

/// An ending of `.json` that is no other format's means a diff's own JSON.
pub fn plan_diff(outputs: &[PathBuf], format: Option<&str>) -> Result<Vec<Product>> {
    plan_with(outputs, format, true, |path| {
        path.extension()?
            .eq_ignore_ascii_case(JSON)
            .then_some(Content::Json)
    })
}

/// `by_default` is for a path whose ending names no format, when none was chosen either.
fn plan_with(
    outputs: &[PathBuf],
    format: Option<&str>,
    owns_stdout: bool,
    by_default: fn(&Path) -> Option<Content>,
) -> Result<Vec<Product>> {
    let chosen = format.map(Content::named);
    let default = [PathBuf::from(match (format, chosen) {
        (Some("text" | "folded" | JSON), _) if owns_stdout => "-".to_owned(),
        (Some("svg"), _) | (_, None) => DEFAULT_FILE.to_owned(),
        (_, Some(content)) => format!("profile{}", content.endings()[0]),
    })];
    let paths = if outputs.is_empty() {
        &default
    } else {
        outputs
    };
    let mut products: Vec<Product> = Vec::new();
    for path in paths {
        let destination = Destination::new(path);
        let for_stream = destination
            .file()
            .is_none()
            .then(|| Content::named("folded"));
        let content = Content::for_path(path).or(chosen).or(by_default(path));
        let Some(content) = content.or(for_stream) else {
            bail!(
                "the ending of {} names no format; use {} or {}, or give --format",
                path.display(),
                Format::endings().join(", "),
                capture::ENDING
            );
        };
        if !products
            .iter()
            .any(|product| product.destination == destination)
        {
            products.push(Product {
                content,
                destination,
            });
        }
    }
    Ok(products)
}

/// Adds the capture that a recording keeps beside its first file.
pub fn add_capture(products: &mut Vec<Product>, is_unwanted: bool) -> Result<()> {
    let is_named = products
        .iter()
        .any(|product| product.content == Content::Capture);
    let conflict = "--no-capture contradicts the output that is a capture";
    ensure!(!(is_named && is_unwanted), conflict);
    let first = products
        .iter()
        .find_map(|product| product.destination.file());
    if let Some(path) = first.filter(|_| !is_named && !is_unwanted) {
        let mut name = split_ending(path).0;
        name.push(capture::ENDING);
        products.push(Product {
            content: Content::Capture,
            destination: Destination::new(name.as_ref()),
        });
    }
    Ok(())
}

/// A path before its ending, and the ending with its dot.
pub fn split_ending(path: &Path) -> (OsString, OsString) {
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    let whole = path.as_os_str().as_bytes();
    let endings = Content::for_path(path)
        .map_or(&[][..], Content::endings)
        .iter();
    let known = endings.filter(|it| whole.to_ascii_lowercase().ends_with(it.as_bytes()));
    let length = known.map(|ending| ending.len()).max();
    let length = length
        .or(path.extension().map(|it| it.len() + 1))
        .unwrap_or(0);
    let (stem, ending) = whole.split_at(whole.len().saturating_sub(length));
    (
        OsString::from_vec(stem.to_vec()),
        OsString::from_vec(ending.to_vec()),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(outputs: &[&str], format: Option<&str>) -> Vec<String> {
        let outputs = Vec::from_iter(outputs.iter().map(PathBuf::from));
        let mut products = plan(&outputs, format, false).unwrap();
        add_capture(&mut products, false).unwrap();
        let describe = |it: &Product| format!("{} {}", it.content.endings()[0], it.destination);
        products.iter().map(describe).collect()
    }

    #[test]
    fn the_capture_is_kept_beside_the_first_file() {
        assert_eq!(
            planned(&[], None),
            [".svg flamegraph.svg", ".sampler flamegraph.sampler"]
        );
        assert_eq!(planned(&["-"], None), [".folded standard output"]);
        assert_eq!(
            planned(&["-", "a.b/p.firefox.json.gz"], None)[2],
            ".sampler a.b/p.sampler"
        );
        assert_eq!(planned(&["x.svg", "y.sampler", "x.svg"], None).len(), 2);
    }

    #[test]
    fn the_format_applies_where_the_ending_says_nothing() {
        let plan = planned(&["a.out", "b.svg"], Some("text"));
        assert_eq!(plan, [".txt a.out", ".svg b.svg", ".sampler a.sampler"]);
        assert_eq!(planned(&[], Some("pprof"))[0], ".pb.gz profile.pb.gz");
    }
}
