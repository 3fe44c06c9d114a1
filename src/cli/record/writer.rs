//! The thread that names each finished capture and writes its outputs.

use std::fs::Metadata;
use std::io::{self, PipeReader, pipe};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow};

use crate::analysis::Summary;
use crate::capture::Reader;
use crate::cli::args::Recording;
use crate::cli::publisher::Publisher;
use crate::cli::{as_usage, terminal};
use crate::session::destination::{self, Destination};
use crate::session::products::{self, Content, Product};
use crate::session::rotation::{Retention, Series};
use crate::session::{Captures, Named, Segment};
use crate::symbolize::Symbolizer;
use crate::sys::files;

/// Each capture that waits to be named holds files open.
const MOST_WAITING: usize = 32;
const MOST_RESCUES: u32 = 10;

enum Task {
    Finished(Segment),
    /// The capture that began at this Unix time came while too many were waiting.
    Skipped(u64),
    SoFar(Box<dyn Fn() -> Option<Segment> + Send>),
    Close,
}

pub struct Writer {
    series: Series,
    tasks: mpsc::Sender<Task>,
    waiting: Arc<AtomicUsize>,
    thread: Option<JoinHandle<Result<()>>>,
    /// Readable once the thread has ended, in whatever way.
    ended: Arc<PipeReader>,
}

struct Worker {
    series: Series,
    publisher: Publisher,
    symbolizer: Symbolizer,
    retention: Retention,
    rescues: u32,
}

impl Writer {
    pub fn start(options: &Recording) -> Result<Self> {
        let mut products = options.output.products(false)?;
        products::add_capture(&mut products, options.publishing.no_capture).map_err(as_usage)?;
        let series = Series {
            products,
            every: options.every,
        };
        series.check().map_err(as_usage)?;
        let first = series.products_at(crate::sys::clock::unix_now());
        let worker = Worker {
            publisher: Publisher::new(
                &first,
                &options.publishing,
                &options.view,
                options.output.quiet,
            )?,
            symbolizer: options.view.debug.symbolizer()?,
            retention: Retention::new(options.keep),
            series: series.clone(),
            rescues: 0,
        };
        let ((tasks, queue), (ended, running)) = (mpsc::channel(), pipe()?);
        let waiting = Arc::new(AtomicUsize::new(0));
        let backlog = waiting.clone();
        let thread = thread::Builder::new()
            .name("writer".to_owned())
            .spawn(move || {
                let _running = running;
                worker.run(&queue, &backlog)
            })?;
        Ok(Self {
            series,
            tasks,
            waiting,
            thread: Some(thread),
            ended: Arc::new(ended),
        })
    }

    pub fn captures(&self) -> Captures {
        let (series, tasks, waiting) = (
            self.series.clone(),
            self.tasks.clone(),
            self.waiting.clone(),
        );
        let create = move |unix_ns| match series.capture_at(unix_ns) {
            Some(path) => Destination::create_keeping_old(&path),
            None => files::scratch().context("can't make a temporary file"),
        };
        let deliver = move |segment: Segment| {
            let task = if waiting.load(Relaxed) < MOST_WAITING {
                waiting.fetch_add(1, Relaxed);
                Task::Finished(segment)
            } else {
                Task::Skipped(segment.start_unix_ns)
            };
            let _ = tasks.send(task);
        };
        Captures {
            create: Box::new(create),
            deliver: Box::new(deliver),
            restate_every: None,
        }
    }

    pub fn write_so_far(&self, capture_so_far: impl Fn() -> Option<Segment> + Send + 'static) {
        let _ = self.tasks.send(Task::SoFar(Box::new(capture_so_far)));
    }

    /// Returns a descriptor that is readable once everything has been written.
    pub fn close(&self) -> Arc<PipeReader> {
        let _ = self.tasks.send(Task::Close);
        self.ended.clone()
    }

    pub fn join(&mut self) -> Result<()> {
        let panicked = |_| {
            Err(anyhow!(
                "the sampler has a bug; try `sampler report` on the capture"
            ))
        };
        self.thread
            .take()
            .map_or(Ok(()), |thread| thread.join().unwrap_or_else(panicked))
    }
}

impl Worker {
    fn run(mut self, tasks: &mpsc::Receiver<Task>, waiting: &AtomicUsize) -> Result<()> {
        for task in tasks {
            let (start_unix_ns, outcome) = match task {
                Task::Finished(segment) => {
                    waiting.fetch_sub(1, Relaxed);
                    if (segment.failure.as_ref()).is_some_and(|it| self.note_failure(&segment, it))
                    {
                        continue;
                    }
                    (segment.start_unix_ns, self.write(&segment, false))
                }
                Task::Skipped(start_unix_ns) => (start_unix_ns, Err(anyhow!(BEHIND))),
                Task::SoFar(look) => {
                    let outcome = look().map(|segment| self.write(&segment, true));
                    self.publisher.note(outcome.transpose().map(drop));
                    continue;
                }
                Task::Close => break,
            };
            let mut files = Vec::from_iter(self.series.capture_at(start_unix_ns));
            self.publisher
                .note(outcome.map(|written| files.extend(written)));
            self.retention.add(files);
        }
        self.publisher.finish()
    }

    /// Returns the files that it wrote, beside the one that was recorded.
    fn write(&mut self, segment: &Segment, is_interim: bool) -> Result<Vec<PathBuf>> {
        // If the command has cleaned or moved the folder meanwhile, the capture is written anew.
        let identity = |file: io::Result<Metadata>| file.ok().map(|it| (it.dev(), it.ino()));
        let is_there =
            |path: &PathBuf| identity(path.metadata()) == identity(segment.file.metadata());
        let recorded = (self.series.capture_at(segment.start_unix_ns)).filter(is_there);
        let mut products = self.series.products_at(segment.start_unix_ns);
        products.retain(|it| recorded.is_none() || it.destination.file() != recorded.as_deref());
        let mut summary = Summary::default();
        let mut named = Named::segment(segment, &mut self.symbolizer, &mut terminal::progress)?;
        let mut is_safe = is_interim || recorded.is_some();
        if is_interim {
            // A stream can't be written over.
            products.retain(|it| it.content != Content::Capture && it.destination.file().is_some());
        } else {
            let completed = named.reader.complete(segment.file.clone());
            self.publisher.note(completed.context(NAMELESS));
            (summary.files).extend(recorded.map(|path| path.display().to_string()));
        }
        summary.is_interim = is_interim;
        let inputs = [named.into_input()];
        let written = (self.publisher).publish(&inputs, Some(&segment.file), &products, summary);
        let is_written = |it: &Product| {
            it.destination
                .file()
                .is_none_or(|path| written.iter().any(|it| it == path))
        };
        is_safe |= products.iter().all(is_written)
            || products
                .iter()
                .any(|it| it.content == Content::Capture && is_written(it));
        // Rescuing every interval would fill another disk.
        if !is_safe && self.rescues < MOST_RESCUES {
            self.rescues += 1;
            let path = destination::rescue(&segment.file)?;
            terminal::say(&format!(
                "Saved the recording as {}; `sampler report` reads it",
                path.display()
            ));
        }
        Ok(written)
    }

    /// Says that an interval's capture stops short, and removes it if it holds nothing.
    fn note_failure(&mut self, segment: &Segment, cause: &str) -> bool {
        let time = humantime::format_rfc3339_seconds(
            UNIX_EPOCH + Duration::from_nanos(segment.start_unix_ns),
        );
        let reader = Reader::open(segment.file.clone(), "");
        let is_lost = reader
            .ok()
            .is_none_or(|it| it.into_recording().spans.is_empty());
        let part = if is_lost {
            "the interval"
        } else {
            "the end of the interval"
        };
        self.publisher.note(Err(anyhow!(
            "{part} from {time} is lost: {cause}; sampling goes on, so make room"
        )));
        if let Some(path) = self
            .series
            .capture_at(segment.start_unix_ns)
            .filter(|_| is_lost)
        {
            let _ = std::fs::remove_file(path);
        }
        is_lost
    }
}

const BEHIND: &str = "writing fell behind, so an interval has no outputs and its capture no \
    names; lengthen --every, or write to a faster place";
const NAMELESS: &str = "the capture has no names, so report it where the binaries are";
