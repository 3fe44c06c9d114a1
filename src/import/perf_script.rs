//! Reads what `perf script` prints: for each sample a heading, and then a frame on each line.
//!
//! ```text
//! app  4242 [001]  100.010000:   10000000 cpu-clock:pppH:
//!         55d0c0de1139 nap+0x10 (/bin/app)
//! ```
//!
//! Its fields are chosen with `-F`, so each is optional. Without call chains, the one frame ends the heading.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};

use super::decode::for_each_line;
use super::sums::{Imported, ImportedFrame, ensure_depth};
use super::{Input, folded, perf_recording};
use crate::model::Pid;
use crate::model::frame::FrameKind;
use crate::model::record::ModuleKind;
use crate::model::text::printable_bytes;
use crate::model::trie::Interner;
use crate::model::words::shortened;

const MOST_SAMPLES: usize = 32 << 20;
const MOST_EVENTS: usize = 1000;

/// What a sample's period counts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    /// Nanoseconds.
    Clock,
    /// Also an event that isn't named.
    Cycles,
    Other(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sample {
    /// Its thread's name, among the owners.
    pub owner: u32,
    pub pid: Option<Pid>,
    pub tid: Pid,
    pub time_ns: Option<u64>,
    pub period: Option<u64>,
    pub event: u32,
    pub node: u32,
}

#[derive(Debug, PartialEq)]
struct Heading<'a> {
    thread: &'a str,
    event: Event,
    sample: Sample,
    /// What follows the event.
    rest: &'a str,
}

struct Parser {
    sums: Imported,
    events: Interner<Event>,
    samples: Vec<Sample>,
    /// The sample whose frames are being read, and the frame on its heading.
    open: Option<(Sample, Option<ImportedFrame>)>,
    /// Innermost first.
    frames: Vec<ImportedFrame>,
}

pub fn is_start(start: &[u8]) -> bool {
    let text = String::from_utf8_lossy(start);
    let lines = text.split(['\n', '\r']);
    let mut lines = lines.filter(|it| !it.trim().is_empty() && !it.starts_with('#'));
    let (first, second) = (lines.next().unwrap_or_default(), lines.next());
    let is_stack = |line: &str| folded::split_count(line.trim().as_bytes()).is_some();
    let has_frame =
        second.is_some_and(|it| is_indented(it) && split_frame(it).is_some() && !is_stack(it));
    read_heading(first).is_some_and(|it| match is_stack(first) {
        true => has_frame || it.sample.time_ns.is_some() && !first.contains(';'),
        false => has_frame || it.sample.time_ns.is_some() || split_frame(it.rest).is_some(),
    })
}

pub fn read(name: &str, text: impl Read) -> Result<Input> {
    let mut parser = Parser {
        sums: Imported::new(name),
        events: Interner::default(),
        samples: Vec::new(),
        open: None,
        frames: Vec::new(),
    };
    for_each_line(name, text, |line| {
        parser.add_line(&String::from_utf8_lossy(line))
    })?;
    parser
        .finish()
        .with_context(|| format!("can't read {name}"))
}

impl Parser {
    fn add_line(&mut self, line: &str) -> Result<()> {
        if line.trim().is_empty() || line.starts_with('#') || line.contains(" PERF_RECORD_") {
            return self.end_sample();
        }
        // A heading is indented too, with spaces, if there are no call chains.
        let is_within = self.open.is_some() && is_indented(line);
        let heading = (!is_within || !line.starts_with('\t')).then(|| read_heading(line));
        let is_sure = |it: &Heading| it.sample.time_ns.is_some() || split_frame(it.rest).is_some();
        match heading.flatten().filter(|it| !is_within || is_sure(it)) {
            Some(heading) => self.begin_sample(heading),
            None if is_within => self.add_frame(line),
            // What perf itself says goes to standard error, which people redirect too.
            None if is_remark(line) => Ok(()),
            None => bail!(
                "expected the heading of a perf script sample, but found \"{}\"; print the default fields",
                shortened(&printable_bytes(line.trim().as_bytes()), 60)
            ),
        }
    }

    fn begin_sample(&mut self, heading: Heading) -> Result<()> {
        self.end_sample()?;
        let sample = Sample {
            owner: self
                .sums
                .owner(heading.thread.as_bytes(), heading.thread.as_bytes())?,
            event: self.events.insert_full(heading.event).0 as u32,
            ..heading.sample
        };
        ensure!(
            self.events.len() <= MOST_EVENTS,
            "over the limit of {MOST_EVENTS} events"
        );
        self.open = Some((sample, self.read_frame(heading.rest)?));
        Ok(())
    }

    fn add_frame(&mut self, line: &str) -> Result<()> {
        if let Some(frame) = self.read_frame(line)? {
            self.frames.push(frame);
        } else if let Some((file, number, is_inlined)) = read_source_line(line)
            && let Some(frame) =
                (self.frames.last_mut()).or(self.open.as_mut().and_then(|it| it.1.as_mut()))
        {
            (frame.file, frame.line) = (printable_bytes(file.as_bytes()), number);
            frame.is_inlined |= is_inlined;
        }
        ensure_depth(self.frames.len())
    }

    fn read_frame(&mut self, text: &str) -> Result<Option<ImportedFrame>> {
        let Some((address, symbol, place)) = split_frame(text) else {
            return Ok(None);
        };
        let path = Some(place).filter(|&it| it != "inlined" && it != "[unknown]");
        let module = self.sums.module(path.unwrap_or_default().as_bytes())?;
        let is_kernel = place.starts_with("[kernel") || address >> 63 == 1 && module != 0;
        if is_kernel {
            self.sums.modules[module as usize].set_kind(ModuleKind::Kernel);
        }
        let name = match symbol {
            // Its address may be one of a process or of a file, and differs within a function.
            "" | "[unknown]" if module != 0 => {
                let file = self.sums.modules[module as usize].file_name();
                format!("[{}]", file.trim_matches(['[', ']']))
            }
            "" => "[unknown]".to_owned(),
            _ => symbol.to_owned(),
        };
        Ok(Some(ImportedFrame {
            kind: if is_kernel {
                FrameKind::Kernel
            } else {
                FrameKind::User
            },
            is_inlined: place == "inlined",
            module,
            ..ImportedFrame::named(name.as_bytes())
        }))
    }

    fn end_sample(&mut self) -> Result<()> {
        let Some((sample, only)) = self.open.take() else {
            return Ok(());
        };
        if self.frames.is_empty() {
            self.frames
                .push(only.unwrap_or_else(|| ImportedFrame::named(b"[no stack]")));
        }
        let frames = self.frames.drain(..).rev().map(|it| self.sums.frame(it));
        let frames = frames.collect::<Result<Vec<_>>>()?;
        let node = self.sums.stack(&frames)?;
        self.samples.push(Sample { node, ..sample });
        ensure!(
            self.samples.len() <= MOST_SAMPLES,
            "over the limit of {MOST_SAMPLES} samples; print a part with: perf script --time 0%-50%"
        );
        Ok(())
    }

    /// Keeps one event: the first that measures time, or else the first.
    fn finish(mut self) -> Result<Input> {
        self.end_sample()?;
        let (name, mut sums) = (self.sums.name.clone(), self.sums);
        let chosen = (self
            .events
            .iter()
            .position(|it| !matches!(it, Event::Other(_))))
        .unwrap_or(0);
        let all = self.samples.len();
        self.samples.retain(|it| it.event == chosen as u32);
        if self.samples.len() < all {
            let left_out = all - self.samples.len();
            sums.warnings.push(format!(
                "{name} has several events, and {left_out} samples of the others are left out; \
                split it with: perf script --per-event-dump"
            ));
        }
        let event = self.events.get_index(chosen).unwrap_or(&Event::Cycles);
        if let Event::Other(event) = event {
            sums.warnings
                .push(format!("{name} counts {event}, and not time"));
        } else if let Some(recording) = perf_recording::build(&sums, &mut self.samples, event) {
            return Ok(Input::Recording(recording));
        }
        if *event == Event::Clock {
            sums.period_ns = self
                .samples
                .first()
                .and_then(|it| it.period)
                .filter(|&it| it > 0);
        }
        for sample in &self.samples {
            let count = sample.period.unwrap_or(1) as f64 / sums.period_ns.unwrap_or(1) as f64;
            sums.add(sample.owner, sample.node, count)?;
        }
        Ok(Input::Imported(sums))
    }
}

fn is_indented(line: &str) -> bool {
    line.starts_with([' ', '\t'])
}

fn is_remark(line: &str) -> bool {
    let starts = [
        "Warning:",
        "Processed ",
        "Check IO/CPU",
        "Failed to open",
        "no symbols found",
        "addr2line",
        "BFD: ",
    ];
    starts.iter().any(|start| line.starts_with(start))
}

/// `THREAD [PID/]TID [CPU] TIME: PERIOD EVENT: REST`. A thread's name may hold anything, so the
/// other fields are found from the time outward, or without one from the event.
fn read_heading(line: &str) -> Option<Heading<'_>> {
    let (mut sample, line) = (Sample::default(), line.trim());
    let find = |text, test: fn(&str) -> bool| {
        split_at_word(text, |it| it.strip_suffix(':').is_some_and(test))
    };
    let (mut before, event, rest);
    if let Some((start, time, after)) = find(line, |it| read_time(it).is_some()) {
        (before, sample.time_ns) = (start, read_time(time.trim_end_matches(':')));
        let mut after = after;
        // An address may have only decimal digits, but isn't followed by an event or by nothing.
        let (first, following) = first_word(after);
        let next = first_word(following).0;
        if let Ok(period) = first.parse()
            && (next.is_empty() || next.ends_with(':') || u64::from_str_radix(next, 16).is_ok())
        {
            (sample.period, after) = (Some(period), following);
        }
        (event, rest) = Some(first_word(after))
            .filter(|it| it.0.ends_with(':'))
            .unwrap_or(("", after));
    } else {
        let (thread, others) = first_word(line);
        let named = find(others, |it| !it.is_empty());
        (event, rest) = named.map_or(("", ""), |(_, event, rest)| (event, rest));
        before = named.map_or(line, |(start, ..)| {
            line[..line.len() - others.len() + start.len()].trim_end()
        });
        let (earlier, last) = last_word(before);
        let is_after_ids = earlier != thread
            && (read_ids(last_word(earlier).1).is_some() || earlier.ends_with(']'));
        if let Some(period) = last.parse().ok().filter(|_| is_after_ids) {
            (sample.period, before) = (Some(period), earlier);
        }
    }
    if let (earlier, cpu) = last_word(before)
        && let Some(number) = cpu.strip_prefix('[').and_then(|it| it.strip_suffix(']'))
        && number.parse::<i32>().is_ok()
    {
        before = earlier;
    }
    match read_ids(last_word(before).1) {
        Some(ids) => ((sample.pid, sample.tid), before) = (ids, last_word(before).0),
        None if sample.time_ns.is_none() && event.is_empty() => return None,
        None => {}
    }
    let event = match event.trim_end_matches(':') {
        name if name.contains("cpu-clock") || name.contains("task-clock") => Event::Clock,
        name if name.is_empty() || name.contains("cycles") && !name.contains("stall") => {
            Event::Cycles
        }
        name => Event::Other(shortened(&printable_bytes(name.as_bytes()), 100).into_owned()),
    };
    Some(Heading {
        thread: before,
        event,
        sample,
        rest,
    })
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    (word, rest.trim_start())
}

fn last_word(text: &str) -> (&str, &str) {
    let (rest, word) = text.rsplit_once([' ', '\t']).unwrap_or(("", text));
    (rest.trim_end(), word)
}

/// The first word that passes, with what comes before and after it.
fn split_at_word(text: &str, test: impl Fn(&str) -> bool) -> Option<(&str, &str, &str)> {
    let mut rest = text;
    while !rest.is_empty() {
        let (word, after) = first_word(rest);
        if test(word) {
            return Some((text[..text.len() - rest.len()].trim_end(), word, after));
        }
        rest = after;
    }
    None
}

fn read_ids(word: &str) -> Option<(Option<Pid>, Pid)> {
    match word.split_once('/') {
        Some((pid, tid)) => Some((Some(pid.parse().ok()?), tid.parse().ok()?)),
        None => Some((None, word.parse().ok()?)),
    }
}

fn read_time(word: &str) -> Option<u64> {
    let (seconds, fraction) = word.split_once('.')?;
    let unit = 10u64.pow(9u32.checked_sub(fraction.len().try_into().ok()?)?);
    let seconds_ns = seconds.parse::<u64>().ok()?.checked_mul(1_000_000_000)?;
    seconds_ns.checked_add(fraction.parse::<u64>().ok()? * unit)
}

/// `ADDRESS SYMBOL+OFFSET (FILE)`, as its address, its symbol and its file.
fn split_frame(text: &str) -> Option<(u64, &str, &str)> {
    let (address, rest) = first_word(text.trim());
    let address = u64::from_str_radix(address, 16).ok()?;
    // A C++ symbol may end in parentheses too.
    let starts = ["(/", "([", "(inlined)"].map(|start| rest.rfind(start));
    let start = (starts.into_iter().flatten().max())
        .filter(|&at| rest.ends_with(')') && (at == 0 || rest[..at].ends_with(' ')));
    let (symbol, place) = start.map_or((rest, ""), |at| {
        (rest[..at].trim_end(), &rest[at + 1..rest.len() - 1])
    });
    let is_offset = |it: &(&str, &str)| u64::from_str_radix(it.1, 16).is_ok();
    let symbol = symbol
        .rsplit_once("+0x")
        .filter(is_offset)
        .map_or(symbol, |it| it.0);
    let symbol = symbol.split_once("@@").map_or(symbol, |it| it.0);
    Some((address, symbol, place.trim_end_matches(" (deleted)")))
}

/// What `-F +srcline` adds under a frame.
fn read_source_line(text: &str) -> Option<(&str, u32, bool)> {
    let place = text.trim().trim_end_matches(" (inlined)");
    let (file, number) = place.rsplit_once(':').unwrap_or_default();
    let number = number.parse().unwrap_or(0);
    let is_inlined = place.len() < text.trim().len();
    (number > 0 || is_inlined).then_some((if number > 0 { file } else { "" }, number, is_inlined))
}
