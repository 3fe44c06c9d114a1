//! Says how tracing changed what a target's calls returned.

use std::fmt;

use super::record::{Costs, Disturbance, DisturbanceKind};
use super::text::printable;

impl Costs {
    /// One sentence for each disturbance, with its remedy.
    pub fn disturbance_warnings(&self) -> Vec<String> {
        match self.cut_transfers {
            // Older captures have only the count.
            cuts @ 1.. if self.disturbances.is_empty() => {
                vec![format!("system calls that tracing cut short: {cuts}")]
            }
            _ => self.disturbances.iter().map(ToString::to_string).collect(),
        }
    }
}

impl fmt::Display for Disturbance {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        const GUARD: &str =
            "`sampler run --guard-calls` or `sampler attach --engine perf` prevents that";
        let (cause, effect, remedy) = match self.kind() {
            DisturbanceKind::CutByStop => ("a stop cut", "short", GUARD),
            DisturbanceKind::CutByIgnoredSignal => (
                "an ignored signal, which wakes only a traced thread, cut",
                "short",
                "--engine perf, for `sampler attach` or `run`, prevents that",
            ),
            DisturbanceKind::Failed => ("tracing made", "fail with EINTR", GUARD),
            DisturbanceKind::FailedAgain => (
                "tracing made",
                "fail with EINTR, since its timeout can't be read,",
                "allow pidfd_getfd if it is on a socket, or use `sampler attach --engine perf`",
            ),
        };
        let (call, name) = (printable(&self.call), printable(&self.process_name));
        write!(
            out,
            "{cause} a call of {call} {effect} in {name} ({})",
            self.pid
        )?;
        if self.count > 1 {
            write!(out, ", and {} more", self.count - 1)?;
        }
        write!(out, "; {remedy}")
    }
}

impl DisturbanceKind {
    pub fn is_cut(self) -> bool {
        matches!(self, Self::CutByStop | Self::CutByIgnoredSignal)
    }
}
