//! Each process's time and memory.

use std::cmp::Reverse;
use std::ops::Range;

use super::findings::covered;
use crate::model::record::CounterKind;
use crate::model::{Pid, Tick};
use crate::profile::Profile;
use crate::waits::{Moment, WaitGraph};

/// One program in one process.
pub struct ProcessTime {
    /// Its place among the profile's graphs, and its id in that recording.
    pub id: (usize, u32),
    /// From its first sample in the view to the end of its last.
    pub ticks: Range<Tick>,
    pub pid: Pid,
    /// Its command line or title in the middle of its time, shortened.
    pub command: String,
    pub wall_ns: u64,
    /// Summed over its threads, as is the next.
    pub on_cpu_ns: u64,
    pub queued_ns: u64,
    /// The time for which none of its threads was running.
    pub waiting_ns: u64,
    pub peak_bytes: Option<u64>,
}

/// Those with samples in the view's time, the greatest CPU time first.
pub fn processes(profile: &Profile) -> Vec<ProcessTime> {
    let mut all = Vec::new();
    for (place, graph) in profile.graphs.iter().enumerate() {
        let (recording, window) = (graph.recording, profile.view.window(graph.recording));
        let mut peaks = vec![None; recording.processes.len()];
        for counter in
            (recording.counters.iter()).filter(|it| it.kind() == CounterKind::ResidentBytes)
        {
            let peak = &mut peaks[counter.process as usize];
            *peak = Some(counter.value).max(*peak);
        }
        let measured = (0..)
            .zip(peaks)
            .map(|(id, peak)| measure(graph, (place, id), &window, peak));
        all.extend(measured.filter(|it| it.wall_ns > 0));
    }
    all.sort_by_key(|it| Reverse((it.on_cpu_ns, it.wall_ns)));
    all
}

fn measure(
    graph: &WaitGraph,
    id @ (_, process): (usize, u32),
    window: &Range<Tick>,
    peak_bytes: Option<u64>,
) -> ProcessTime {
    let clip = |ticks: Range<Tick>| ticks.start.max(window.start)..ticks.end.min(window.end);
    let (mut alive, mut running, mut queued) = (Vec::<Range<Tick>>::new(), Vec::new(), 0);
    let threads = graph.family.threads(process).iter();
    for &place in threads.flat_map(|&thread| graph.spans_of(thread)) {
        let ticks = clip(graph.span(place).ticks());
        match alive.last_mut() {
            Some(last) if last.end == ticks.start => last.end = ticks.end.max(last.end),
            _ => alive.push(ticks.clone()),
        }
        if graph
            .recording
            .activity(graph.span(place))
            .state()
            .is_running()
        {
            queued += clip(graph.queued_ticks(place)).len() as u64;
            running.push(ticks);
        }
    }
    let middle = (alive.first().zip(alive.last())).map_or(0, |(a, b)| a.start.midpoint(b.end));
    let extent = alive.iter().filter(|it| !it.is_empty()).cloned();
    let ticks = extent.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    let time = |periods: u64| periods.saturating_mul(graph.recording.header.period_ns);
    let (wall, all_running) = (
        covered(alive),
        running.iter().map(|it| it.len() as u64).sum::<u64>(),
    );
    ProcessTime {
        id,
        ticks: ticks.unwrap_or_default(),
        pid: graph.recording.processes[process as usize].pid,
        command: graph
            .family
            .label(process, &mut Moment::at(middle))
            .to_owned(),
        wall_ns: time(wall),
        on_cpu_ns: time(all_running - queued),
        queued_ns: time(queued),
        waiting_ns: time(wall - covered(running)),
        peak_bytes,
    }
}
