//! The thread that names each finished capture and writes its outputs.

use std::fs::File;
use std::io::{PipeReader, pipe};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};

use super::series::{Retention, Series};
use crate::cli::args::Recording;
use crate::cli::output::{self, Content, Destination, Product, Publisher};
use crate::cli::summary::Summary;
use crate::cli::terminal;
use crate::naming::Named;
use crate::profile::Input;
use crate::record::Segment;
use crate::symbolize::Symbolizer;
use crate::sys::files;

enum Task {
    Finished(Segment),
    SoFar(Box<dyn Fn() -> Option<Segment> + Send>),
    Close,
}

pub struct Writer {
    series: Series,
    tasks: mpsc::Sender<Task>,
    thread: Option<JoinHandle<Result<()>>>,
    /// Readable once the thread has ended, in whatever way.
    ended: Arc<PipeReader>,
}

struct Worker {
    series: Series,
    publisher: Publisher,
    symbolizer: Symbolizer,
    retention: Retention,
}

impl Writer {
    pub fn start(options: &Recording) -> Result<Self> {
        let mut products = output::products(&options.output, false)?;
        output::add_capture(&mut products, options.publishing.no_capture)?;
        let series = Series {
            products,
            every: options.every,
        };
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
        };
        let ((tasks, queue), (ended, running)) = (mpsc::channel(), pipe()?);
        let thread = thread::Builder::new()
            .name("writer".to_owned())
            .spawn(move || {
                let _running = running;
                worker.run(&queue)
            })?;
        Ok(Self {
            series,
            tasks,
            thread: Some(thread),
            ended: Arc::new(ended),
        })
    }

    /// Makes the file that the recorder writes.
    pub fn creator(&self) -> Box<dyn FnMut(u64) -> Result<File> + Send> {
        let series = self.series.clone();
        Box::new(move |unix_ns| {
            let products = series.products_at(unix_ns);
            match products
                .iter()
                .find(|it| is_capture_file(it))
                .and_then(|it| it.destination.file())
            {
                Some(path) => Destination::create_keeping_old(path),
                None => files::scratch().context("can't make a temporary file"),
            }
        })
    }

    pub fn deliverer(&self) -> Box<dyn FnMut(Segment) + Send> {
        let tasks = self.tasks.clone();
        Box::new(move |segment| drop(tasks.send(Task::Finished(segment))))
    }

    pub fn write_so_far(&self, peephole: impl Fn() -> Option<Segment> + Send + 'static) {
        let _ = self.tasks.send(Task::SoFar(Box::new(peephole)));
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

fn is_capture_file(product: &Product) -> bool {
    product.content == Content::Capture && product.destination.file().is_some()
}

impl Worker {
    fn run(mut self, tasks: &mpsc::Receiver<Task>) -> Result<()> {
        for task in tasks {
            let outcome = match task {
                Task::Finished(segment) => self.write(&segment, false),
                Task::SoFar(look) => look().map_or(Ok(()), |segment| self.write(&segment, true)),
                Task::Close => break,
            };
            self.publisher.note(outcome);
        }
        self.publisher.finish()
    }

    fn write(&mut self, segment: &Segment, is_interim: bool) -> Result<()> {
        let all = self.series.products_at(segment.start_unix_ns);
        let (mut products, mut summary) = (all.clone(), Summary::default());
        let recorded = products
            .iter()
            .position(is_capture_file)
            .map(|at| products.remove(at));
        let mut named = Named::segment(segment, &mut self.symbolizer, &mut terminal::progress)?;
        if is_interim {
            // A stream can't be written over.
            products.retain(|it| it.content != Content::Capture && it.destination.file().is_some());
        } else {
            let completed = named.reader.complete(segment.file.clone());
            self.publisher
                .note(completed.context("can't add the names to the capture"));
            summary
                .files
                .extend(recorded.map(|capture| capture.destination.to_string()));
        }
        (summary.warnings, summary.is_interim) = (named.warnings, is_interim);
        let inputs = [Input::Recording(named.reader.into_recording())];
        self.publisher
            .publish(&inputs, Some(&segment.file), &products, summary);
        if !is_interim {
            self.retention.add(&all);
        }
        Ok(())
    }
}
