//! The recorder's thread: takes observations in batches, flushes, and starts each new capture.

use std::fs::File;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

use crate::binary::Source;
use crate::capture::{Position, Writer};
use crate::engine::{Channel, Order};
use crate::model::Tick;
use crate::model::observation::Observation;
use crate::model::record::{Header, Record, Sink};
use crate::record::{Journal, Recorder};
use crate::sys::clock::{self, MILLISECOND, SECOND};
use crate::sys::files;

const BATCH_TIME: Duration = Duration::from_millis(100);
/// For once no new code has been seen for a while, so that no stack is likely to need a retake.
const CALM_BATCH_TIME: Duration = Duration::from_millis(250);
const CALM_AFTER: u64 = SECOND;
const FLUSH_INTERVAL: u64 = 500 * MILLISECOND;
const SWEEP_INTERVAL: u64 = 5 * SECOND;
const CANNOT_WRITE: &str = "sampling ended early; make room for the capture, or choose another \
    place with -o";

/// The engine never saw a process.
#[derive(Debug)]
pub struct NothingSeen;

impl std::error::Error for NothingSeen {}

impl std::fmt::Display for NothingSeen {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(
            "nothing was recorded: the kernel never reported the command's start, as in a \
            sandbox such as gVisor; `sampler doctor` says what works here",
        )
    }
}

/// A capture, and what is needed to name its frames.
#[derive(Clone)]
pub struct Segment {
    pub file: Arc<File>,
    pub start_unix_ns: u64,
    /// By the file's module ids.
    pub sources: FxHashMap<u32, Source>,
    /// The latest place from which it can be read, and when that was written.
    pub restated: (Position, u64),
    /// Why the capture of one interval stops short.
    pub failure: Option<String>,
}

/// What other threads can see of a recorder at work.
#[derive(Default)]
pub struct Live {
    /// Set to ask for `so_far`, and cleared once that is there.
    pub is_wanted: AtomicBool,
    pub so_far: Mutex<Option<Segment>>,
    pub threads: AtomicU64,
    pub samples: AtomicU64,
}

/// Where captures come from and go to.
pub struct Captures {
    /// Makes the file for a capture that begins at this Unix time.
    pub create: Box<dyn FnMut(u64) -> Result<File> + Send>,
    /// Takes each capture when it has ended. It must not take long.
    pub deliver: Box<dyn FnMut(Segment) + Send>,
    /// How often to state everything again, for a reader that wants only the recent past.
    pub restate_every: Option<u64>,
}

pub struct Capturing {
    pub channel: Arc<Channel>,
    pub live: Arc<Live>,
    /// For the first capture.
    pub header: Header,
    pub captures: Captures,
    /// There are intervals, so a failure to write ends only one of them.
    pub is_continuous: bool,
}

impl Capturing {
    /// Records until the channel is closed. Makes no file unless a process is seen.
    pub fn run(mut self, recorder: impl FnOnce(Journal<Writer>) -> Recorder<Writer>) -> Result<()> {
        let is_start = |seen: &Observation| matches!(seen, Observation::ProcessStarted { .. });
        let mut batch = Vec::new();
        while !batch.iter().any(is_start) {
            match self.channel.receive(BATCH_TIME) {
                Some(more) => batch.extend(more),
                None => return Err(NothingSeen.into()),
            }
        }
        let (mut segment, journal) = self.open(0)?;
        let mut recorder = recorder(journal);
        let result = self.record(batch, &mut recorder, &mut segment);
        result.and(self.close(&mut recorder, segment))
    }

    fn record(
        &mut self,
        first: Vec<Observation>,
        recorder: &mut Recorder<Writer>,
        segment: &mut Segment,
    ) -> Result<()> {
        let mut next = Some(first);
        let (mut flushed_at, mut swept_at, mut first_tick) = (0, clock::now(), 0);
        let mut calm_from = 0;
        while let Some(batch) = next {
            if batch
                .iter()
                .any(|it| matches!(it, Observation::Maps { .. }))
            {
                calm_from = clock::now() + CALM_AFTER;
            }
            for observation in batch {
                let boundary = match observation {
                    Observation::Interval(tick) => Some(tick),
                    _ => None,
                };
                if let Some(retake) = recorder.observe(observation) {
                    self.channel.order(Order::Retake(retake));
                }
                if let Some(tick) = boundary {
                    let (following, journal) = self.open(tick)?;
                    let ended = self.close(recorder, std::mem::replace(segment, following));
                    recorder.continue_in(journal, tick);
                    first_tick = tick;
                    ended?;
                }
            }
            let (now, is_wanted) = (clock::now(), self.live.is_wanted.load(Relaxed));
            if is_wanted || now - flushed_at >= FLUSH_INTERVAL {
                flushed_at = now;
                recorder.write_progress();
                self.flush(recorder.sink(), segment)?;
                if (self.captures.restate_every).is_some_and(|gap| now - segment.restated.1 >= gap)
                {
                    segment.restated = (recorder.sink().position(), now);
                    recorder
                        .sink()
                        .write(Record::Header(self.header_at(first_tick)));
                    recorder.restate();
                }
            }
            if now - swept_at >= SWEEP_INTERVAL {
                swept_at = now;
                recorder.sweep();
            }
            if is_wanted && let Ok(mut so_far) = self.live.so_far.lock() {
                segment.sources = recorder.sources();
                *so_far = Some(segment.clone());
                self.live.is_wanted.store(false, Relaxed);
            }
            let (threads, samples) = recorder.extent();
            self.live.threads.store(threads, Relaxed);
            self.live.samples.store(samples, Relaxed);
            next = (self.channel).receive(if now < calm_from {
                BATCH_TIME
            } else {
                CALM_BATCH_TIME
            });
        }
        Ok(())
    }

    fn header_at(&self, first_tick: Tick) -> Header {
        let start_ns = u64::from(first_tick) * self.header.period_ns;
        Header {
            start_monotonic_ns: self.header.start_monotonic_ns + start_ns,
            start_unix_ns: self.header.start_unix_ns + start_ns,
            ..self.header.clone()
        }
    }

    fn open(&mut self, first_tick: Tick) -> Result<(Segment, Journal<Writer>)> {
        let header = self.header_at(first_tick);
        let start_ns = header.start_monotonic_ns - self.header.start_monotonic_ns;
        let created = (self.captures.create)(header.start_unix_ns);
        // The writer copies it to its place if there is room by then.
        let in_memory = |error| {
            if self.is_continuous {
                Ok(files::in_memory()?)
            } else {
                Err(error)
            }
        };
        let mut segment = Segment {
            file: Arc::new(created.or_else(in_memory)?),
            start_unix_ns: header.start_unix_ns,
            sources: FxHashMap::default(),
            restated: (Position::default(), clock::now()),
            failure: None,
        };
        let mut writer = Writer::new(segment.file.clone());
        writer.write(Record::Header(header));
        self.flush(&mut writer, &mut segment)?;
        Ok((segment, Journal::new(writer, first_tick, start_ns)))
    }

    fn close(&mut self, recorder: &mut Recorder<Writer>, mut segment: Segment) -> Result<()> {
        recorder.write_progress();
        recorder.sink().write(Record::Stopped(true));
        let flushed = self.flush(recorder.sink(), &mut segment);
        segment.sources = recorder.sources();
        (self.captures.deliver)(segment);
        flushed
    }

    fn flush(&self, writer: &mut Writer, segment: &mut Segment) -> Result<()> {
        let flushed = writer.flush();
        segment.failure =
            (flushed.as_ref().err().filter(|_| self.is_continuous)).map(ToString::to_string);
        if self.is_continuous {
            Ok(())
        } else {
            flushed.context(CANNOT_WRITE)
        }
    }
}
