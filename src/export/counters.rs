//! A process's counters, as the formats with a timeline show them.

use std::collections::BTreeMap;

use crate::model::record::CounterKind;
use crate::profile::ProcessTracks;

pub struct Series {
    pub kind: CounterKind,
    /// Times and values, in time order.
    pub points: Vec<(u64, i64)>,
}

impl Series {
    /// Leaves out the kinds that a later release has added.
    pub fn all(process: &ProcessTracks) -> Vec<Self> {
        let mut by_kind: BTreeMap<CounterKind, Vec<_>> = BTreeMap::new();
        for counter in &process.counters {
            if let Ok(kind) = CounterKind::try_from(counter.kind) {
                let value = i64::try_from(counter.value).unwrap_or(i64::MAX);
                by_kind
                    .entry(kind)
                    .or_default()
                    .push((counter.time_ns, value));
            }
        }
        let series = by_kind.into_iter().map(|(kind, mut points)| {
            points.sort_by_key(|&(time_ns, _)| time_ns);
            Self { kind, points }
        });
        series.collect()
    }

    pub fn name(&self) -> &'static str {
        match self.kind {
            CounterKind::CpuNs => "CPU time",
            CounterKind::ResidentBytes => "Resident memory",
            CounterKind::PageFaults => "Page faults",
            CounterKind::BytesRead => "Bytes read",
            CounterKind::BytesWritten => "Bytes written",
            CounterKind::Threads => "Threads",
        }
    }

    pub fn unit(&self) -> &'static str {
        match self.kind {
            CounterKind::CpuNs => "ns",
            CounterKind::PageFaults | CounterKind::Threads => "count",
            _ => "bytes",
        }
    }
}
