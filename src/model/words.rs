//! Numbers and names as people read them.

use std::borrow::Cow;

/// 0 if the whole is.
pub fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

pub fn duration(nanoseconds: u64) -> String {
    match nanoseconds as f64 / 1e9 {
        seconds @ 100.0.. => format!("{seconds:.0} s"),
        seconds @ 1.0.. => format!("{seconds:.2} s"),
        seconds @ 0.01.. => format!("{:.0} ms", seconds * 1e3),
        0.0 => "0".to_owned(),
        seconds => format!("{:.1} ms", seconds * 1e3),
    }
}

pub fn seconds(seconds: f64) -> String {
    duration((seconds * 1e9).round() as u64)
}

pub fn signed_seconds(change: f64) -> String {
    match seconds(change.abs()) {
        zero if zero == "0" => zero,
        size => format!("{}{size}", if change < 0.0 { '-' } else { '+' }),
    }
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// At most `width` characters, of which the last three are dots if some were cut.
pub fn shortened(text: &str, width: usize) -> Cow<'_, str> {
    if text.chars().nth(width).is_none() {
        return text.into();
    }
    let kept = text.chars().take(width.saturating_sub(3));
    kept.chain("...".chars()).collect()
}

pub fn size(bytes: u64) -> String {
    match bytes as f64 / 1e6 {
        megabytes @ 1000.0.. => format!("{:.1} GB", megabytes / 1e3),
        megabytes @ 10.0.. => format!("{megabytes:.0} MB"),
        megabytes => format!("{megabytes:.1} MB"),
    }
}
