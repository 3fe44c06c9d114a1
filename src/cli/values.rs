//! Reads the values of options.

use std::time::Duration;

use regex::Regex;

use crate::analysis::diff::Limit;

const UNITS: [(&str, f64); 6] = [
    ("ms", 1e-3),
    ("s", 1.0),
    ("min", 60.0),
    ("m", 60.0),
    ("h", 3600.0),
    ("", 1.0),
];
/// Ten years, which keeps every sum of nanoseconds in range.
const MOST_SECONDS: f64 = 10.0 * 365.0 * 86_400.0;

/// A time from zero up.
pub fn time(text: &str) -> Result<Duration, String> {
    let in_unit = |&(unit, seconds): &(&str, f64)| {
        let number = text.trim().strip_suffix(unit)?.trim_end();
        let is_plain = number
            .bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'.');
        Some(number.parse::<f64>().ok().filter(|_| is_plain)? * seconds)
    };
    match UNITS.iter().find_map(in_unit) {
        None => Err("give a time such as 30, 30s, 0.3s, 500ms, 2m or 1h".to_owned()),
        Some(seconds) if seconds > MOST_SECONDS => Err("that is more than ten years".to_owned()),
        Some(seconds) => Ok(Duration::from_nanos((seconds * 1e9).round() as u64)),
    }
}

pub fn positive_time(text: &str) -> Result<Duration, String> {
    let time = time(text)?;
    (!time.is_zero())
        .then_some(time)
        .ok_or("the time must be more than zero".to_owned())
}

/// A bare number is refused, since it could mean either.
pub fn limit(text: &str) -> Result<Limit, String> {
    let text = text.trim().trim_start_matches('+');
    let limit = match text.strip_suffix('%') {
        Some(number) => (number.trim_end().parse().ok())
            .filter(|it| (0.0..=1e9).contains(it))
            .map(Limit::Percent),
        None if text.ends_with(char::is_alphabetic) => time(text).ok().map(Limit::Time),
        None => None,
    };
    limit.ok_or("give a share such as 10% or 2.5%, or a time such as 200ms or 3s".to_owned())
}

pub fn ring_pages(text: &str) -> Result<usize, String> {
    let pages = text
        .parse::<usize>()
        .ok()
        .filter(|&pages| pages.is_power_of_two() && pages <= 1 << 20);
    pages.ok_or("it must be a power of two, such as 64 or 256, up to 1048576".to_owned())
}

pub fn label(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("give NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

pub fn pattern(text: &str) -> Result<Regex, String> {
    Regex::new(text).map_err(|error| {
        let error = error.to_string();
        let reason = error
            .lines()
            .last()
            .unwrap_or_default()
            .trim_start_matches("error: ");
        format!("{reason}; in a regular expression, put \\ before a literal ( [ + or *")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_take_units_and_fractions() {
        let cases = [
            ("30", 30_000),
            ("0.3s", 300),
            ("500ms", 500),
            ("2m", 120_000),
            (".5h", 1_800_000),
        ];
        for (text, milliseconds) in cases {
            assert_eq!(
                time(text),
                Ok(Duration::from_millis(milliseconds)),
                "{text}"
            );
        }
    }

    #[test]
    fn a_limit_needs_its_unit() {
        assert_eq!(limit(" +2.5 %"), Ok(Limit::Percent(2.5)));
        assert_eq!(limit("200ms"), Ok(Limit::Time(Duration::from_millis(200))));
        for text in ["10", "%", "-5%", "nan%", "inf%", "2,5%", "fast"] {
            assert!(limit(text).is_err(), "{text}");
        }
    }

    #[test]
    fn what_is_no_length_of_time_is_refused() {
        for text in [
            "",
            "s",
            "-1",
            "0",
            "0ms",
            "nan",
            "inf",
            "1e3",
            "1x",
            "1.2.3",
            "99999999h",
            "１",
        ] {
            assert!(positive_time(text).is_err(), "{text}");
        }
    }
}
