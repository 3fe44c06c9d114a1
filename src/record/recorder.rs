//! The recorder's loop: takes observations in batches, flushes, and starts each new capture.

use std::fs::File;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

use super::journal::Journal;
use super::scout::Spaces;
use super::tree::Tree;
use crate::binary::Source;
use crate::capture::Writer;
use crate::engine::Channel;
use crate::model::Tick;
use crate::model::observation::Observation;
use crate::model::record::{Header, Record};
use crate::sys::clock::{self, MILLISECOND, SECOND};
use crate::unwind::Walker;

const BATCH_TIME: Duration = Duration::from_millis(100);
const FLUSH_INTERVAL: u64 = 500 * MILLISECOND;
const SWEEP_INTERVAL: u64 = 5 * SECOND;

/// A capture, and what is needed to name its frames.
#[derive(Clone)]
pub struct Segment {
    pub file: Arc<File>,
    pub start_unix_ns: u64,
    /// By the file's module ids.
    pub sources: FxHashMap<u32, Source>,
}

/// What other threads can see of a recorder at work.
#[derive(Default)]
pub struct Live {
    /// Set to ask for `so_far`, and cleared once that is there.
    pub is_wanted: AtomicBool,
    pub so_far: Mutex<Option<Segment>>,
    pub processes: AtomicU64,
    pub threads: AtomicU64,
    pub samples: AtomicU64,
}

pub struct Recorder {
    pub channel: Arc<Channel>,
    pub live: Arc<Live>,
    pub spaces: Spaces,
    pub walker: Walker,
    /// For the first capture.
    pub header: Header,
    /// Makes the file for a capture that begins at this Unix time.
    pub create: Box<dyn FnMut(u64) -> Result<File> + Send>,
    /// Takes each capture when it has ended.
    pub deliver: Box<dyn FnMut(Segment) + Send>,
}

impl Recorder {
    /// Records until the channel is closed. Makes no file unless a process is seen.
    pub fn run(mut self) -> Result<()> {
        let is_start = |seen: &Observation| matches!(seen, Observation::ProcessStarted { .. });
        let mut batch = Vec::new();
        while !batch.iter().any(is_start) {
            match self.channel.receive(BATCH_TIME) {
                Some(more) => batch.extend(more),
                None => return Ok(()),
            }
        }
        let (mut segment, journal) = self.open(0)?;
        let mut tree = Tree::new(journal, self.channel.clone(), self.spaces.clone());
        tree.watches_for_sanitizer = self.header.engine == "ptrace";
        let result = self.record(batch, &mut tree, &mut segment);
        result.and(self.close(&mut tree, segment))
    }

    fn record(
        &mut self,
        first: Vec<Observation>,
        tree: &mut Tree,
        segment: &mut Segment,
    ) -> Result<()> {
        let mut next = Some(first);
        let (mut flushed_at, mut swept_at) = (0, clock::now());
        while let Some(batch) = next {
            for observation in batch {
                let boundary = match observation {
                    Observation::Interval(tick) => Some(tick),
                    _ => None,
                };
                tree.observe(observation, &mut self.walker);
                if let Some(tick) = boundary {
                    let (following, journal) = self.open(tick)?;
                    let ended = self.close(tree, std::mem::replace(segment, following));
                    tree.continue_in(journal, tick);
                    ended?;
                }
            }
            let (now, is_wanted) = (clock::now(), self.live.is_wanted.load(Relaxed));
            if is_wanted || now - flushed_at >= FLUSH_INTERVAL {
                flushed_at = now;
                tree.flush().context(CANNOT_WRITE)?;
            }
            if now - swept_at >= SWEEP_INTERVAL {
                swept_at = now;
                tree.sweep();
            }
            if is_wanted && let Ok(mut so_far) = self.live.so_far.lock() {
                segment.sources = tree.sources();
                *so_far = Some(segment.clone());
                self.live.is_wanted.store(false, Relaxed);
            }
            tree.show(&self.live);
            next = self.channel.receive(BATCH_TIME);
        }
        Ok(())
    }

    fn open(&mut self, first_tick: Tick) -> Result<(Segment, Journal)> {
        let start_ns = u64::from(first_tick) * self.header.period_ns;
        let header = Header {
            start_monotonic_ns: self.header.start_monotonic_ns + start_ns,
            start_unix_ns: self.header.start_unix_ns + start_ns,
            ..self.header.clone()
        };
        let segment = Segment {
            file: Arc::new((self.create)(header.start_unix_ns)?),
            start_unix_ns: header.start_unix_ns,
            sources: FxHashMap::default(),
        };
        let mut writer = Writer::new(segment.file.clone());
        writer.write(Record::Header(header));
        writer.flush().context(CANNOT_WRITE)?;
        Ok((segment, Journal::new(writer, first_tick, start_ns)))
    }

    fn close(&mut self, tree: &mut Tree, mut segment: Segment) -> Result<()> {
        let flushed = tree.flush().and_then(|()| {
            tree.journal.write(Record::Stopped(true));
            tree.journal.writer.flush()
        });
        segment.sources = tree.sources();
        (self.deliver)(segment);
        flushed.context(CANNOT_WRITE)
    }
}

const CANNOT_WRITE: &str = "sampling ended early; make room for the capture, or choose another \
    place with -o";
