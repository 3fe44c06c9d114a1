//! Writes a profile in the formats that viewers read, one file per format.

mod chrome;
mod counters;
mod firefox;
mod firefox_tables;
mod flame;
mod folded;
mod json_diff;
mod markup;
mod page;
mod perfetto;
mod perfetto_schema;
mod pprof;
mod speedscope;
mod svg;
mod sysprof;
mod text;
mod text_diff;
mod text_waits;
mod time_diff;
mod titles;
mod wire;

#[cfg(test)]
mod tests;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::analysis::diff::Comparison;
use crate::profile::{Audience, Profile, View};

pub use pprof::write_rows as write_pprof_rows;
pub use time_diff::headlines as diff_headlines;

type WriteProfile = fn(&Profile, &mut dyn Write) -> io::Result<()>;
type WriteDiff = fn(&Comparison, &mut dyn Write) -> io::Result<()>;

/// A way to write a profile.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub name: &'static str,
    /// Whether the profile must be built with `View::timeline`.
    pub needs_timeline: bool,
    pub audience: Audience,
    /// The endings of the file names that choose it.
    pub endings: &'static [&'static str],
    always_gzip: bool,
    write: WriteProfile,
    write_diff: Option<WriteDiff>,
}

impl Format {
    pub const TEXT: Self = text::FORMAT;
    pub const ALL: &'static [Self] = &[
        svg::FORMAT,
        page::FORMAT,
        folded::FORMAT,
        text::FORMAT,
        pprof::FORMAT,
        speedscope::FORMAT,
        firefox::FORMAT,
        chrome::FORMAT,
        perfetto::FORMAT,
        sysprof::FORMAT,
        markup::FORMAT,
    ];

    const fn new(
        name: &'static str,
        endings: &'static [&'static str],
        write: WriteProfile,
    ) -> Self {
        Self {
            name,
            needs_timeline: false,
            audience: Audience::Programs,
            endings,
            always_gzip: false,
            write,
            write_diff: None,
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|format| format.name == name)
    }

    pub fn for_path(path: &Path) -> Option<Self> {
        let name = path.file_name()?.as_encoded_bytes().to_ascii_lowercase();
        let fits = |ending: &&str| name.ends_with(ending.as_bytes());
        let mut formats = Self::ALL.iter().copied();
        formats.find(|format| format.endings.iter().any(fits))
    }

    /// Every ending that [`Self::for_path`] knows.
    pub fn endings() -> Vec<&'static str> {
        let endings = Self::ALL.iter().flat_map(|format| format.endings);
        endings.copied().collect()
    }

    /// The view that its profile must be built with.
    pub fn view(&self, chosen: &View) -> View {
        View {
            timeline: self.needs_timeline,
            audience: self.audience,
            ..chosen.clone()
        }
    }

    /// Buffers its writes, and flushes `out` at the end.
    pub fn write(&self, profile: &Profile, gzip: bool, out: &mut dyn Write) -> io::Result<()> {
        if self.needs_timeline && !profile.view.timeline {
            let problem = format!("{} needs a profile built with a timeline", self.name);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        encoded(gzip || self.always_gzip, out, |out| {
            (self.write)(profile, out)
        })
    }
}

/// A way to write a comparison.
#[derive(Clone, Copy)]
pub struct DiffFormat {
    audience: Audience,
    /// It has what changed in seconds, whatever is asked for.
    is_by_time: bool,
    write: WriteDiff,
}

impl DiffFormat {
    pub const JSON: Self = Self {
        audience: Audience::People,
        is_by_time: true,
        write: json_diff::write,
    };

    pub fn of(format: Format) -> Option<Self> {
        Some(Self {
            audience: format.audience,
            is_by_time: format == page::FORMAT,
            write: format.write_diff?,
        })
    }

    /// The view that its comparison must be built with. Shares are compared without annotations.
    pub fn view(&self, chosen: &View, is_by_time: bool) -> View {
        let mut view = View {
            audience: self.audience,
            ..chosen.clone()
        };
        view.frames = Some(view.frames());
        if !is_by_time && !self.is_by_time {
            view.audience = Audience::Programs;
        }
        view
    }

    pub fn write(
        &self,
        comparison: &Comparison,
        gzip: bool,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        encoded(gzip, out, |out| (self.write)(comparison, out))
    }
}

impl PartialEq for Format {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Format {}

/// A span of hours is a few bytes in a capture, but some formats spell out each of its periods.
fn ensure_at_most(count: u64, most: u64, what: &str) -> io::Result<()> {
    match count <= most {
        true => Ok(()),
        false => Err(io::Error::other(format!(
            "this format would need over {most} {what}; narrow the view with --hide-idle, \
             --thread, --from or --to, or write .pb.gz"
        ))),
    }
}

fn encoded(
    gzip: bool,
    out: &mut dyn Write,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    if !gzip {
        return buffered(out, write);
    }
    let mut encoder = GzEncoder::new(out, Compression::fast());
    buffered(&mut encoder, write)?;
    encoder.finish()?.flush()
}

fn buffered(
    out: &mut dyn Write,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, out);
    write(&mut out)?;
    out.flush()
}
