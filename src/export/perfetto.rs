//! A Perfetto trace: a perf sample for each period, and each thread's states as slices.

use std::io::{self, Write};
use std::ops::Range;

use super::counters::Series;
use super::perfetto_schema::{self as schema, InternedData, Packet, Text, TrackDescriptor};
use super::wire::write_field;
use super::{Format, ensure_at_most};
use crate::model::record::Mark;
use crate::profile::{FrameKind, ProcessTracks, Profile, Slice, StackId, Track};

pub const FORMAT: Format = Format {
    needs_timeline: true,
    ..Format::new("perfetto", &[".pftrace"], write)
};

const MOST_SAMPLES: u64 = 20_000_000;
// The uuids of tracks. Those of a pid and a tid stay the same across an exec.
const PROCESS_TRACKS: u64 = 1 << 40;
const THREAD_TRACKS: u64 = 2 << 40;
const COUNTER_TRACKS: u64 = 3 << 40;

struct Trace<'p> {
    profile: &'p Profile<'p>,
    out: &'p mut dyn Write,
    /// By stack: whether it has been written.
    interned: Vec<bool>,
    mark_count: u64,
}

fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    ensure_at_most(profile.timeline.sample_count(), MOST_SAMPLES, "samples")?;
    let mut trace = Trace {
        profile,
        out,
        interned: vec![false; profile.stacks.count() as usize],
        mark_count: 0,
    };
    let timebase = Some(schema::Timebase {
        period: profile.period_ns,
        name: "wall-clock".to_owned(),
    });
    let perf_sample = Some(schema::PerfSampleDefaults { timebase });
    trace.add(Packet {
        sequence_flags: schema::STATE_CLEARED,
        defaults: Some(schema::Defaults { perf_sample }),
        interned_data: Some(InternedData {
            frames: frames(profile),
            ..names_and_mappings(profile)
        }),
        ..Packet::default()
    })?;
    for process in &profile.timeline.processes {
        trace.add_process(process)?;
    }
    let mut marks = profile.timeline.marks.iter();
    marks.try_for_each(|mark| trace.add_mark(mark, 0))
}

/// Module 0, which is "none" in a profile, holds the markers.
fn names_and_mappings(profile: &Profile) -> InternedData {
    let text = |iid, bytes: &[u8]| Text {
        iid,
        bytes: bytes.to_vec(),
    };
    let mut data = InternedData::default();
    let (mut is_name, mut is_file) = (vec![false; profile.stacks.texts.len()], Vec::new());
    is_file.clone_from(&is_name);
    for frame in &profile.stacks.frames {
        for (id, seen, table) in [
            (frame.label, &mut is_name, &mut data.function_names),
            (frame.file, &mut is_file, &mut data.source_paths),
        ] {
            if id != 0 && !std::mem::replace(&mut seen[id as usize], true) {
                table.push(text(id.into(), profile.stacks.text(id).as_bytes()));
            }
        }
    }
    for index in 0..profile.modules.len().max(1) {
        let (iid, loaded) = (index as u64 + 1, profile.modules.get(index));
        let path = loaded.map(|it| it.path.clone()).unwrap_or_default();
        let build_id = loaded.map(|it| &it.module.build_id[..]).unwrap_or_default();
        let place = loaded
            .and_then(|it| it.mapping)
            .cloned()
            .unwrap_or_default();
        // The reader puts a slash before each part of a path.
        data.mapping_paths
            .push(text(iid, path.trim_start_matches('/').as_bytes()));
        data.build_ids.push(text(iid, build_id));
        data.mappings.push(schema::Mapping {
            iid,
            build_id: Some(iid),
            start: place.start,
            end: place.end,
            exact_offset: place.file_offset,
            path_string_ids: vec![iid],
        });
    }
    data
}

fn frames(profile: &Profile) -> Vec<schema::InternedFrame> {
    let frames = (1..).zip(&profile.stacks.frames);
    let frames = frames.map(|(iid, frame)| schema::InternedFrame {
        iid,
        function_name_id: frame.label.into(),
        mapping_id: u64::from(frame.module.unwrap_or(0)) + 1,
        rel_pc: Some(frame.address),
        source_path_iid: (frame.file != 0).then_some(frame.file.into()),
        line_number: frame.line,
    });
    frames.collect()
}

impl Trace<'_> {
    fn add(&mut self, mut packet: Packet) -> io::Result<()> {
        packet.sequence_id = 1;
        write_field(self.out, schema::PACKET, &packet)
    }

    fn describe(&mut self, track: TrackDescriptor) -> io::Result<()> {
        self.add(Packet {
            track_descriptor: Some(track),
            ..Packet::default()
        })
    }

    fn add_event(&mut self, time_ns: u64, event: schema::TrackEvent) -> io::Result<()> {
        self.add(Packet {
            timestamp: Some(time_ns),
            track_event: Some(event),
            ..Packet::default()
        })
    }

    fn add_slice(&mut self, track_uuid: u64, name: &str, time: Range<u64>) -> io::Result<()> {
        let event = |kind, name: &str| schema::TrackEvent {
            kind,
            track_uuid,
            name: name.to_owned(),
            counter_value: None,
        };
        if time.is_empty() {
            return self.add_event(time.start, event(schema::INSTANT, name));
        }
        self.add_event(time.start, event(schema::SLICE_BEGIN, name))?;
        self.add_event(time.end, event(schema::SLICE_END, ""))
    }

    fn add_process(&mut self, process: &ProcessTracks) -> io::Result<()> {
        let (pid, name) = (process.pid, process.name.to_owned());
        let parent_uuid = PROCESS_TRACKS | u64::from(pid.cast_unsigned());
        self.describe(TrackDescriptor {
            uuid: parent_uuid,
            process: Some(schema::ProcessDescriptor { pid, name }),
            ..TrackDescriptor::default()
        })?;
        for series in Series::all(process) {
            let track_uuid =
                COUNTER_TRACKS | (series.kind as u64) << 32 | parent_uuid as u32 as u64;
            let unit_name = series.unit().to_owned();
            self.describe(TrackDescriptor {
                uuid: track_uuid,
                parent_uuid,
                name: series.name().to_owned(),
                counter: Some(schema::CounterDescriptor { unit_name }),
                ..TrackDescriptor::default()
            })?;
            for (time_ns, value) in series.points {
                let event = schema::TrackEvent {
                    kind: schema::COUNTER,
                    track_uuid,
                    name: String::new(),
                    counter_value: Some(value),
                };
                self.add_event(time_ns, event)?;
            }
        }
        for mark in &process.marks {
            self.add_mark(mark, parent_uuid)?;
        }
        let mut tracks = process.tracks.iter();
        tracks.try_for_each(|track| self.add_thread(pid, track))
    }

    /// Marks may overlap, so each has a track. The viewer draws tracks of one name together.
    fn add_mark(&mut self, mark: &Mark, parent_uuid: u64) -> io::Result<()> {
        self.mark_count += 1;
        self.describe(TrackDescriptor {
            uuid: self.mark_count,
            parent_uuid,
            name: "Marks".to_owned(),
            ..TrackDescriptor::default()
        })?;
        self.add_slice(self.mark_count, &mark.name, mark.start_ns..mark.end_ns)
    }

    fn add_thread(&mut self, pid: i32, track: &Track) -> io::Result<()> {
        let (tid, name) = (track.tid, track.name.to_owned());
        let uuid = THREAD_TRACKS | u64::from(tid.cast_unsigned());
        self.describe(TrackDescriptor {
            uuid,
            thread: Some(schema::ThreadDescriptor { pid, tid, name }),
            ..TrackDescriptor::default()
        })?;
        let continues = |a: &Slice, b: &Slice| a.activity == b.activity && a.ticks().end == b.start;
        for run in track.slices.chunk_by(continues) {
            let time = track.time_ns(run[0].start)..track.interval_ns(&run[run.len() - 1]).end;
            self.add_slice(
                uuid,
                &self.profile.activity(run[0].activity).description,
                time,
            )?;
        }
        for slice in &track.slices {
            let innermost = self.profile.stacks.frames_of(slice.stack).next();
            let in_kernel = innermost.is_some_and(|frame| frame.kind == FrameKind::Kernel);
            for tick in slice.ticks() {
                let packet = Packet {
                    timestamp: Some(track.time_ns(tick)),
                    sequence_flags: schema::NEEDS_STATE,
                    interned_data: self.intern(slice.stack),
                    perf_sample: Some(schema::PerfSample {
                        pid: pid.cast_unsigned(),
                        tid: tid.cast_unsigned(),
                        callstack_iid: slice.stack.into(),
                        cpu_mode: if in_kernel {
                            schema::KERNEL_MODE
                        } else {
                            schema::USER_MODE
                        },
                        unwind_error: schema::unwind_error(slice.end),
                    }),
                    ..Packet::default()
                };
                self.add(packet)?;
            }
        }
        Ok(())
    }

    fn intern(&mut self, stack: StackId) -> Option<InternedData> {
        if std::mem::replace(&mut self.interned[stack as usize], true) {
            return None;
        }
        let frames = self.profile.stacks.frame_ids(stack);
        let mut frame_ids: Vec<_> = frames.map(|id| u64::from(id) + 1).collect();
        frame_ids.reverse();
        let iid = stack.into();
        Some(InternedData {
            callstacks: vec![schema::Callstack { iid, frame_ids }],
            ..InternedData::default()
        })
    }
}
