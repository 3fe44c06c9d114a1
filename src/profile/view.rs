//! The choices that shape a profile.

use std::ops::Range;
use std::time::Duration;

use regex::Regex;

use crate::model::Tick;
use crate::model::record::State;
use crate::model::recording::Recording;
use crate::runtime::Frames;

/// Which time counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// All of it.
    #[default]
    Wall,
    /// Time on a CPU, or waiting for one.
    Cpu,
    /// The first part of that.
    OnCpu,
    /// The second.
    Queued,
    /// The rest.
    Blocked,
}

/// The frames that stand before each stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GroupBy {
    /// The process's name, then the thread's where it differs.
    #[default]
    Thread,
    /// The process's name.
    Process,
    /// The process's name and id.
    Pid,
    /// The process's name and id, then the thread's.
    Tid,
    /// The process's forebears and then itself, each by its command line.
    Command,
    /// No frame.
    None,
}

/// Who a profile is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Audience {
    #[default]
    Programs,
    /// They get annotations, and each wait by its peer.
    People,
    /// A program on another machine, which gets no command line.
    Server,
}

/// What to show, and how.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub mode: Mode,
    pub group_by: GroupBy,
    /// Keeps the threads whose name matches.
    pub thread: Option<Regex>,
    /// Keeps the stacks in which a frame matches.
    pub focus: Option<Regex>,
    /// Drops the stacks in which a frame matches.
    pub ignore: Option<Regex>,
    /// Counted from the start of each recording, as is `to`.
    pub from: Option<Duration>,
    pub to: Option<Duration>,
    pub hide_idle: bool,
    pub lines: bool,
    pub no_inline: bool,
    /// `None` leaves it to the audience.
    pub frames: Option<Frames>,
    pub reverse: bool,
    pub blame: bool,
    pub critical_path: bool,
    pub audience: Audience,
    /// Keeps each thread's samples in time order, for the formats that need it.
    pub timeline: bool,
}

impl Mode {
    pub(crate) fn shows(self, state: State, is_queued: bool) -> bool {
        let running = state.is_running();
        match self {
            Self::Wall => true,
            Self::Cpu => running,
            Self::OnCpu => running && !is_queued,
            Self::Queued => is_queued,
            Self::Blocked => !running,
        }
    }
}

impl View {
    pub fn frames(&self) -> Frames {
        self.frames.unwrap_or(match self.audience {
            Audience::People => Frames::Mixed,
            Audience::Programs | Audience::Server => Frames::All,
        })
    }

    pub(super) fn includes(&self, thread_name: &str, has_run: bool) -> bool {
        self.thread
            .as_ref()
            .is_none_or(|it| it.is_match(thread_name))
            && (has_run || !self.hide_idle)
    }

    /// The periods that begin at or after `from`, and before `to`.
    pub fn window(&self, recording: &Recording) -> Range<Tick> {
        let tick = |time: Duration| {
            let periods = time.as_nanos().div_ceil(recording.header.period_ns.into());
            Tick::try_from(periods).unwrap_or(Tick::MAX)
        };
        self.from.map_or(0, tick)..self.to.map_or(Tick::MAX, tick)
    }
}
