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

const BATCH_TIME: Duration = Duration::from_millis(100);
const FLUSH_INTERVAL: u64 = 500 * MILLISECOND;
const SWEEP_INTERVAL: u64 = 5 * SECOND;
const CANNOT_WRITE: &str = "sampling ended early; make room for the capture, or choose another \
    place with -o";

/// A capture, and what is needed to name its frames.
#[derive(Clone)]
pub struct Segment {
    pub file: Arc<File>,
    pub start_unix_ns: u64,
    /// By the file's module ids.
    pub sources: FxHashMap<u32, Source>,
    /// The latest place from which it can be read, and when that was written.
    pub restated: (Position, u64),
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
}

impl Capturing {
    /// Records until the channel is closed. Makes no file unless a process is seen.
    pub fn run(mut self, recorder: impl FnOnce(Journal<Writer>) -> Recorder<Writer>) -> Result<()> {
        let is_start = |seen: &Observation| matches!(seen, Observation::ProcessStarted { .. });
        let mut batch = Vec::new();
        while !batch.iter().any(is_start) {
            match self.channel.receive(BATCH_TIME) {
                Some(more) => batch.extend(more),
                None => return Ok(()),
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
        while let Some(batch) = next {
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
                recorder.sink().flush().context(CANNOT_WRITE)?;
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
            next = self.channel.receive(BATCH_TIME);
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
        let segment = Segment {
            file: Arc::new((self.captures.create)(header.start_unix_ns)?),
            start_unix_ns: header.start_unix_ns,
            sources: FxHashMap::default(),
            restated: (Position::default(), clock::now()),
        };
        let mut writer = Writer::new(segment.file.clone());
        writer.write(Record::Header(header));
        writer.flush().context(CANNOT_WRITE)?;
        Ok((segment, Journal::new(writer, first_tick, start_ns)))
    }

    fn close(&mut self, recorder: &mut Recorder<Writer>, mut segment: Segment) -> Result<()> {
        recorder.write_progress();
        recorder.sink().write(Record::Stopped(true));
        let flushed = recorder.sink().flush();
        segment.sources = recorder.sources();
        (self.captures.deliver)(segment);
        flushed.context(CANNOT_WRITE)
    }
}
