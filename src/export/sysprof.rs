//! A Sysprof capture. Frames are entries of its JIT map, so the viewer needs no binaries.

use std::io::{self, Write};

use super::counters::Series;
use super::{Format, ensure_at_most};
use crate::model::Pid;
use crate::model::record::{Mark, TRUNCATED};
use crate::profile::{Interner, ProcessTracks, Profile, Track};

pub const FORMAT: Format = Format {
    needs_timeline: true,
    ..Format::new("sysprof", &[".syscap"], write)
};

const MAGIC: u32 = 0xfdca_975e;
const VERSION_1_LITTLE_ENDIAN: u32 = 0x101;
const JIT_ADDRESSES: u64 = 0xe000_0000_0000_0000;
/// Readers take a time of 0 for none.
const START_NS: u64 = 1_000_000_000;
const MOST_BYTES: u64 = 4 << 30;
/// Its reader drops a stack of over 1,024 frames, of which one is the thread.
const DEEPEST_STACK: usize = 1023;
/// A record's length has 16 bits.
const LONGEST_TEXT: usize = 4000;
const HEADER_BYTES: usize = 24;

#[derive(Clone, Copy)]
enum Kind {
    Sample = 2,
    Process = 4,
    Exit = 6,
    JitMap = 7,
    DefineCounters = 8,
    SetCounters = 9,
    Mark = 10,
}

struct Capture<'p> {
    profile: &'p Profile<'p>,
    out: &'p mut dyn Write,
    names: Interner<&'p str>,
    counter_count: u32,
}

fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    ensure_at_most(sample_bytes(profile), MOST_BYTES, "bytes")?;
    let header: [&[u8]; _] = [
        &MAGIC.to_le_bytes(),
        &VERSION_1_LITTLE_ENDIAN.to_le_bytes(),
        &field(&date(profile.start_unix_ns), 64),
        &time(0),
        &time(profile.timeline.end_ns),
        &[0; 168],
    ];
    out.write_all(&header.concat())?;
    let mut capture = Capture {
        profile,
        out,
        names: Interner::default(),
        counter_count: 0,
    };
    for process in &profile.timeline.processes {
        capture.add_process(process)?;
    }
    let mut marks = profile.timeline.marks.iter();
    marks.try_for_each(|mark| capture.add_mark(-1, "job", mark))
}

fn sample_bytes(profile: &Profile) -> u64 {
    let slices = profile
        .timeline
        .tracks()
        .flat_map(|(_, track)| &track.slices);
    let sizes = slices.map(|slice| {
        let depth = profile
            .stacks
            .frame_ids(slice.stack)
            .take(DEEPEST_STACK)
            .count();
        (HEADER_BYTES + 16 + 8 * depth) as u64 * u64::from(slice.periods)
    });
    sizes.fold(0, u64::saturating_add)
}

impl<'p> Capture<'p> {
    fn add(&mut self, kind: Kind, pid: Pid, time_ns: u64, body: &[&[u8]]) -> io::Result<()> {
        let used = HEADER_BYTES + body.iter().map(|part| part.len()).sum::<usize>();
        let (length, any_cpu) = (used.next_multiple_of(8), -1i16);
        let header: [&[u8]; _] = [
            &(length as u16).to_le_bytes(),
            &any_cpu.to_le_bytes(),
            &pid.to_le_bytes(),
            &time(time_ns),
            &(kind as u64).to_le_bytes(),
        ];
        let padding = &[0; 8][..length - used];
        let mut parts = header.iter().chain(body).chain([&padding]);
        parts.try_for_each(|part| self.out.write_all(part))
    }

    fn add_process(&mut self, process: &'p ProcessTracks) -> io::Result<()> {
        let pid = process.pid;
        self.add(Kind::Process, pid, process.start_ns, &[&text(process.name)])?;
        for track in &process.tracks {
            self.add_samples(process, track)?;
        }
        for series in Series::all(process) {
            self.add_counter(process, &series)?;
        }
        for mark in &process.marks {
            self.add_mark(pid, process.name, mark)?;
        }
        let end = process.end_ns;
        end.map_or(Ok(()), |end_ns| self.add(Kind::Exit, pid, end_ns, &[]))
    }

    fn add_samples(&mut self, process: &ProcessTracks, track: &'p Track) -> io::Result<()> {
        let stacks = &self.profile.stacks;
        // The format has no thread names, so the name is the outermost frame.
        let thread = Some(track.name).filter(|&name| name != process.name);
        for slice in &track.slices {
            let (frames, is_cut) = stacks.innermost(slice.stack, DEEPEST_STACK);
            let names = frames
                .into_iter()
                .map(|id| stacks.text(stacks.frame(id).label));
            let mut addresses = Vec::new();
            for name in names.chain(is_cut.then_some(TRUNCATED)).chain(thread) {
                addresses.extend(self.address_of(name)?.to_le_bytes());
            }
            let depth = (addresses.len() as u32 / 8).to_le_bytes();
            for tick in slice.ticks() {
                let body: [&[u8]; _] = [&depth, &track.tid.to_le_bytes(), &addresses];
                self.add(Kind::Sample, process.pid, track.time_ns(tick), &body)?;
            }
        }
        Ok(())
    }

    fn address_of(&mut self, name: &'p str) -> io::Result<u64> {
        let (index, is_new) = self.names.insert_full(name);
        let address = JIT_ADDRESSES | (index as u64 + 1);
        if is_new {
            let body: [&[u8]; _] = [&1u32.to_le_bytes(), &address.to_le_bytes(), &text(name)];
            self.add(Kind::JitMap, -1, 0, &body)?;
        }
        Ok(address)
    }

    fn add_counter(&mut self, process: &ProcessTracks, series: &Series) -> io::Result<()> {
        // An id has 24 bits. The 8 above them are the type, and 0 is a 64-bit integer.
        self.counter_count += 1;
        let id = (self.counter_count & 0xff_ffff).to_le_bytes();
        let (pid, one) = (process.pid, 1u64.to_le_bytes());
        let definition: [&[u8]; _] = [
            &one,
            &field(&format!("{} ({pid})", process.name), 32),
            &field(series.name(), 32),
            &field(series.unit(), 52),
            &id,
            &[0; 8],
        ];
        self.add(Kind::DefineCounters, pid, process.start_ns, &definition)?;
        for &(time_ns, value) in &series.points {
            // Values come in groups of eight, of which those with id 0 are unused.
            let group: [&[u8]; _] = [&one, &id, &[0; 28], &value.to_le_bytes(), &[0; 56]];
            self.add(Kind::SetCounters, pid, time_ns, &group)?;
        }
        Ok(())
    }

    fn add_mark(&mut self, pid: Pid, group: &str, mark: &Mark) -> io::Result<()> {
        let body: [&[u8]; _] = [
            &(mark.end_ns - mark.start_ns).to_le_bytes(),
            &field(group, 24),
            &field(&mark.name, 40),
            &text(&mark.name),
        ];
        self.add(Kind::Mark, pid, mark.start_ns, &body)
    }
}

fn time(time_ns: u64) -> [u8; 8] {
    time_ns.saturating_add(START_NS).to_le_bytes()
}

/// A C string in `size` bytes.
fn field(text: &str, size: usize) -> Vec<u8> {
    let mut bytes = text.as_bytes()[..text.floor_char_boundary(size - 1)].to_vec();
    bytes.resize(size, 0);
    bytes
}

/// A C string that ends a record.
fn text(text: &str) -> Vec<u8> {
    field(text, text.len().min(LONGEST_TEXT) + 1)
}

/// In ISO 8601.
fn date(unix_ns: u64) -> String {
    let seconds = unix_ns / 1_000_000_000;
    let (mut day, mut year, mut month) = (seconds / 86_400, 1970, 1);
    loop {
        let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
        let length = match month {
            2 => 28 + u64::from(is_leap),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if day < length {
            break;
        }
        (day, year, month) = (day - length, year + month / 12, month % 12 + 1);
    }
    let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    format!(
        "{year}-{month:02}-{:02}T{hour:02}:{minute:02}:{second:02}Z",
        day + 1
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_count_leap_days() {
        assert_eq!(date(0), "1970-01-01T00:00:00Z");
        assert_eq!(date(1_709_251_199_000_000_000), "2024-02-29T23:59:59Z");
    }

    #[test]
    fn a_field_is_cut_between_characters() {
        assert_eq!(field("aé", 3), b"a\0\0");
    }
}
