//! What an embedding program can call.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::engine::Settings;
use crate::engine::targets::Selection;
use crate::export::Format;
use crate::model::MOST_DEPTH;
use crate::profile::{Input, Profile, View};
use crate::session::{self, DEFAULT_DEPTH, DEFAULT_RATE, MOST_RATE, Named};
use crate::symbolize::Symbolizer;

/// How to sample a process.
#[derive(Clone, Debug)]
pub struct Sampler {
    rate: u32,
    max_depth: u32,
}

/// A finished recording, with its names.
#[derive(Debug)]
pub struct Capture {
    inputs: [Input; 1],
    warnings: Vec<String>,
}

/// A failure. Its text names the cause and the remedy.
#[derive(Debug)]
pub struct Error(String);

impl Sampler {
    /// Samples 100 times a second, and keeps 50 frames.
    pub fn new() -> Self {
        Self {
            rate: DEFAULT_RATE,
            max_depth: DEFAULT_DEPTH,
        }
    }

    /// Sets the samples per second, from 1 to 10,000.
    #[must_use]
    pub fn rate(self, rate: u32) -> Self {
        Self { rate, ..self }
    }

    /// Sets the frames kept of each stack, from 1 to 10,000.
    #[must_use]
    pub fn max_depth(self, max_depth: u32) -> Self {
        Self { max_depth, ..self }
    }

    /// Samples another process and its descendants, until `duration` has passed or it has ended.
    ///
    /// The kernel reports each stop with SIGCHLD. This blocks that signal in the calling thread,
    /// and the program's other threads should block it too, or the target's pauses grow longer.
    /// No thread may wait for the target meanwhile; if it is a child of the program, its status is
    /// left for the program to take afterwards. This also raises the soft limit on open files.
    pub fn attach(&self, pid: i32, duration: Duration) -> Result<Capture, Error> {
        described(|| {
            ensure!(
                (1..=MOST_RATE).contains(&self.rate),
                "the rate must be 1 to {MOST_RATE}"
            );
            let is_depth = (1..=MOST_DEPTH).contains(&self.max_depth);
            ensure!(is_depth, "the depth must be 1 to {MOST_DEPTH}");
            session::prepare()?;
            let settings = Settings {
                duration_ns: Some(duration.as_nanos().try_into().unwrap_or(u64::MAX)),
                is_embedded: true,
                ..Settings::at_rate(self.rate)
            };
            let segment = session::record(settings, self.max_depth, Selection::pids(&[pid])?)?;
            Ok(Capture::new(Named::segment(
                &segment,
                &mut symbolizer(),
                &mut |_| (),
            )?))
        })
    }
}

impl Default for Sampler {
    fn default() -> Self {
        Self::new()
    }
}

impl Capture {
    /// Reads a `.sampler` file. One that is damaged gives its sound parts, and a warning.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        described(|| {
            let name = path.as_ref().display().to_string();
            let file = File::open(&path).with_context(|| format!("can't open {name}"))?;
            Ok(Self::new(Named::file(
                file,
                &name,
                &mut symbolizer(),
                &mut |_| (),
            )?))
        })
    }

    fn new(named: Named) -> Self {
        let (input, mut warnings) = (named.into_input(), Vec::new());
        if let Some(recording) = input.recording() {
            warnings.extend(recording.damage.clone());
            let is_empty = recording.spans.is_empty();
            warnings.extend(is_empty.then(|| "the recording holds no samples".to_owned()));
            warnings.extend(recording.costs.disturbance_warnings());
            warnings.extend(
                recording
                    .warnings
                    .iter()
                    .chain(&recording.naming_warnings)
                    .cloned(),
            );
        }
        Self {
            inputs: [input],
            warnings,
        }
    }

    /// What the user should know about the recording.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Writes the profile in a format of `sampler report --format` other than `capture`, such as
    /// `svg`, `html`, `folded`, `text` or `pprof`.
    pub fn write(&self, format: &str, out: &mut dyn Write) -> Result<(), Error> {
        described(|| {
            let format = Format::named(format).with_context(|| {
                let names = Vec::from_iter(Format::ALL.iter().map(|it| it.name));
                format!("{format} is no format; use one of {}", names.join(", "))
            })?;
            let view = format.view(&View::default());
            Ok(format.write(&Profile::build(&self.inputs, &view), false, out)?)
        })
    }
}

fn symbolizer() -> Symbolizer {
    Symbolizer::new(Default::default())
}

fn described<T>(attempt: impl FnOnce() -> Result<T>) -> Result<T, Error> {
    attempt().map_err(|error| Error(format!("{error:#}")))
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
