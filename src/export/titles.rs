//! The headings of a profile.

use crate::model::words::{counted, duration, percent, shortened};
use crate::profile::{Mode, Profile};

/// Of a name in a table.
pub const NAME_WIDTH: usize = 100;
pub const TABLE_ROWS: usize = 15;

/// The command, and for how long it was watched.
pub fn title(profile: &Profile, width: usize) -> String {
    let command = shortened(&profile.command, width);
    match profile.timed && (profile.duration_ns > 0 || !profile.graphs.is_empty()) {
        true => format!("{command} ({})", duration(profile.duration_ns)),
        false => command.into_owned(),
    }
}

/// What is counted, and how much of it there is.
pub fn extent(profile: &Profile) -> String {
    let samples = counted(profile.total(), "sample");
    if !profile.timed {
        return samples;
    }
    let (time, rate) = (
        kind_of_time(profile.view.mode),
        1e9 / profile.period_ns as f64,
    );
    if profile.graphs.is_empty() {
        return format!(
            "{}: {samples} at {rate:.0} Hz",
            duration(profile.nanoseconds(profile.total()))
        );
    }
    let threads = counted(profile.thread_count as u64, "thread");
    let path = if profile.view.critical_path {
        "the critical path through "
    } else {
        ""
    };
    format!("{time} of {path}{threads}: {samples} at {rate:.0} Hz")
}

pub fn kind_of_time(mode: Mode) -> &'static str {
    match mode {
        Mode::Wall => "Wall time",
        Mode::Cpu => "Running time",
        Mode::OnCpu => "Time on a CPU",
        Mode::Queued => "Time waiting for a CPU",
        Mode::Blocked => "Waiting time",
    }
}

/// Two columns: the share, and the time or, where the period is unknown, the count.
pub fn amount(profile: &Profile, periods: u64) -> String {
    let amount = match profile.timed {
        true => duration(profile.nanoseconds(periods)),
        false => periods.to_string(),
    };
    format!("{:5.1}% {amount:>8}", percent(periods, profile.total()))
}
