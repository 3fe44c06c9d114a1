//! The parts of Perfetto's `TracePacket` that are written. An `iid` is an interned id, from 1.

use prost::Message;

use crate::model::record::StackEnd;

/// The tag of a trace's packets.
pub const PACKET: u32 = 1;

// Sequence flags.
pub const STATE_CLEARED: u32 = 1;
pub const NEEDS_STATE: u32 = 2;

// Types of track event.
pub const SLICE_BEGIN: u32 = 1;
pub const SLICE_END: u32 = 2;
pub const INSTANT: u32 = 3;
pub const COUNTER: u32 = 4;

// CPU modes.
pub const KERNEL_MODE: u32 = 1;
pub const USER_MODE: u32 = 2;

/// The nearest `StackUnwindError`. The stack's outermost frame says the exact reason.
pub fn unwind_error(end: StackEnd) -> Option<u32> {
    Some(match end {
        StackEnd::Root => return None,
        StackEnd::UnreadableStack | StackEnd::StackNotCopied => 2, // MEMORY_INVALID
        StackEnd::NoUnwindInfo | StackEnd::BadUnwindInfo => 3,     // UNWIND_INFO
        StackEnd::BadReturnAddress | StackEnd::UnknownCode => 5,   // INVALID_MAP
        StackEnd::Truncated => 6,                                  // MAX_FRAMES_EXCEEDED
        StackEnd::Loop => 7,                                       // REPEATED_FRAME
        StackEnd::DidNotStop => 10,                                // THREAD_TIMEOUT
        StackEnd::Unsupported => 12,                               // BAD_ARCH
        _ => 0,                                                    // UNKNOWN
    })
}

#[derive(Message)]
pub struct Packet {
    #[prost(uint64, optional, tag = "8")]
    pub timestamp: Option<u64>,
    #[prost(uint32, tag = "10")]
    pub sequence_id: u32,
    #[prost(message, optional, tag = "11")]
    pub track_event: Option<TrackEvent>,
    #[prost(message, optional, tag = "12")]
    pub interned_data: Option<InternedData>,
    #[prost(uint32, tag = "13")]
    pub sequence_flags: u32,
    #[prost(message, optional, tag = "59")]
    pub defaults: Option<Defaults>,
    #[prost(message, optional, tag = "60")]
    pub track_descriptor: Option<TrackDescriptor>,
    #[prost(message, optional, tag = "66")]
    pub perf_sample: Option<PerfSample>,
}

#[derive(Message)]
pub struct Defaults {
    #[prost(message, optional, tag = "12")]
    pub perf_sample: Option<PerfSampleDefaults>,
}

#[derive(Message)]
pub struct PerfSampleDefaults {
    #[prost(message, optional, tag = "1")]
    pub timebase: Option<Timebase>,
}

#[derive(Message)]
pub struct Timebase {
    #[prost(uint64, tag = "1")]
    pub period: u64,
    #[prost(string, tag = "10")]
    pub name: String,
}

#[derive(Message)]
pub struct PerfSample {
    #[prost(uint32, tag = "2")]
    pub pid: u32,
    #[prost(uint32, tag = "3")]
    pub tid: u32,
    #[prost(uint64, tag = "4")]
    pub callstack_iid: u64,
    #[prost(uint32, tag = "5")]
    pub cpu_mode: u32,
    #[prost(uint32, optional, tag = "16")]
    pub unwind_error: Option<u32>,
}

#[derive(Message)]
pub struct InternedData {
    #[prost(message, repeated, tag = "5")]
    pub function_names: Vec<Text>,
    #[prost(message, repeated, tag = "6")]
    pub frames: Vec<InternedFrame>,
    #[prost(message, repeated, tag = "7")]
    pub callstacks: Vec<Callstack>,
    #[prost(message, repeated, tag = "16")]
    pub build_ids: Vec<Text>,
    #[prost(message, repeated, tag = "17")]
    pub mapping_paths: Vec<Text>,
    #[prost(message, repeated, tag = "18")]
    pub source_paths: Vec<Text>,
    #[prost(message, repeated, tag = "19")]
    pub mappings: Vec<Mapping>,
}

#[derive(Message)]
pub struct Text {
    #[prost(uint64, tag = "1")]
    pub iid: u64,
    #[prost(bytes, tag = "2")]
    pub bytes: Vec<u8>,
}

#[derive(Message)]
pub struct Mapping {
    #[prost(uint64, tag = "1")]
    pub iid: u64,
    #[prost(uint64, optional, tag = "2")]
    pub build_id: Option<u64>,
    #[prost(uint64, tag = "4")]
    pub start: u64,
    #[prost(uint64, tag = "5")]
    pub end: u64,
    #[prost(uint64, repeated, packed = "false", tag = "7")]
    pub path_string_ids: Vec<u64>,
    #[prost(uint64, tag = "8")]
    pub exact_offset: u64,
}

#[derive(Message)]
pub struct InternedFrame {
    #[prost(uint64, tag = "1")]
    pub iid: u64,
    #[prost(uint64, tag = "2")]
    pub function_name_id: u64,
    #[prost(uint64, tag = "3")]
    pub mapping_id: u64,
    #[prost(uint64, optional, tag = "4")]
    pub rel_pc: Option<u64>,
    #[prost(uint64, optional, tag = "5")]
    pub source_path_iid: Option<u64>,
    #[prost(uint32, tag = "6")]
    pub line_number: u32,
}

#[derive(Message)]
pub struct Callstack {
    #[prost(uint64, tag = "1")]
    pub iid: u64,
    #[prost(uint64, repeated, packed = "false", tag = "2")]
    pub frame_ids: Vec<u64>,
}

#[derive(Message)]
pub struct TrackDescriptor {
    #[prost(uint64, tag = "1")]
    pub uuid: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, optional, tag = "3")]
    pub process: Option<ProcessDescriptor>,
    #[prost(message, optional, tag = "4")]
    pub thread: Option<ThreadDescriptor>,
    #[prost(uint64, tag = "5")]
    pub parent_uuid: u64,
    #[prost(message, optional, tag = "8")]
    pub counter: Option<CounterDescriptor>,
}

#[derive(Message)]
pub struct ProcessDescriptor {
    #[prost(int32, tag = "1")]
    pub pid: i32,
    #[prost(string, tag = "6")]
    pub name: String,
}

#[derive(Message)]
pub struct ThreadDescriptor {
    #[prost(int32, tag = "1")]
    pub pid: i32,
    #[prost(int32, tag = "2")]
    pub tid: i32,
    #[prost(string, tag = "5")]
    pub name: String,
}

#[derive(Message)]
pub struct CounterDescriptor {
    #[prost(string, tag = "6")]
    pub unit_name: String,
}

#[derive(Message)]
pub struct TrackEvent {
    #[prost(uint32, tag = "9")]
    pub kind: u32,
    #[prost(uint64, tag = "11")]
    pub track_uuid: u64,
    #[prost(string, tag = "23")]
    pub name: String,
    #[prost(int64, optional, tag = "30")]
    pub counter_value: Option<i64>,
}
