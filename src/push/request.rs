//! The bodies of Pyroscope's `push.v1.PusherService/Push`, in its JSON form.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use crate::export::write_pprof_rows;
use crate::model::text::printable;
use crate::profile::Profile;

/// Pyroscope's default burst is 2 MiB, so a larger profile could never pass, and two of these can.
const MOST_BYTES: usize = 1 << 20;
// Its default limits for one pprof, and for its labels.
const MOST_SAMPLES: usize = 16_000;
const DEEPEST_STACK: usize = 1000;
const LONGEST_NAME: usize = 1024;
const LONGEST_VALUE: usize = 2048;
/// Of its 30, the rest are for the labels that we and the server add.
const MOST_LABELS: usize = 20;
/// Bounds the memory of one queued profile.
const MOST_PARTS: usize = 256;

const SERVICE: &str = "service_name";
/// The labels that a profile's samples carry.
const OUR_LABELS: [&str; 5] = ["process", "thread", "state", "pid", "tid"];

pub struct Labels(BTreeMap<String, String>);

impl Labels {
    pub fn new(given: &[(String, String)]) -> Result<Self> {
        ensure!(
            given.len() <= MOST_LABELS,
            "give at most {MOST_LABELS} labels"
        );
        let mut labels = BTreeMap::from([("__name__".to_owned(), "wall".to_owned())]);
        for (name, value) in given {
            let shown = printable(name);
            let is_word = name
                .bytes()
                .all(|it| it.is_ascii_alphanumeric() || it == b'_');
            let starts_well = name.starts_with(|first: char| !first.is_ascii_digit());
            ensure!(
                is_word && starts_well && name.len() <= LONGEST_NAME,
                "--label {shown}: a name has letters, digits and _, and does not begin with a digit"
            );
            ensure!(
                !name.starts_with("__") && !OUR_LABELS.contains(&name.as_str()),
                "--label {shown}: that name is reserved; choose another"
            );
            ensure!(
                (1..=LONGEST_VALUE).contains(&value.len()),
                "--label {shown}: give a value of 1 to {LONGEST_VALUE} bytes"
            );
            let earlier = labels.insert(name.clone(), value.clone());
            ensure!(
                earlier.is_none(),
                "--label {shown} is given twice; keep one"
            );
        }
        Ok(Self(labels))
    }

    fn for_profile(&self, profile: &Profile) -> Vec<serde_json::Value> {
        let mut labels = self.0.clone();
        let service = labels.entry(SERVICE.to_owned());
        service.or_insert_with(|| profile.program.clone());
        let pairs = labels.into_iter();
        pairs
            .map(|(name, value)| json!({"name": name, "value": value}))
            .collect()
    }
}

/// One request, or several if the profile is beyond the server's limits.
pub fn bodies(profile: &Profile, labels: &Labels) -> Result<Vec<Vec<u8>>> {
    let labels = labels.for_profile(profile);
    let start_ns = match profile.start_unix_ns {
        0 => SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64,
        known => known,
    };
    let mut bodies = Vec::new();
    let mut parts: Vec<_> = profile.rows.chunks(MOST_SAMPLES).collect();
    while let Some(rows) = parts.pop() {
        // Profiles of one series and one millisecond would be taken for replicas of each other.
        let time_ns = start_ns.saturating_add(bodies.len() as u64 * 1_000_000);
        let mut room = vec![0; MOST_BYTES];
        let mut unused = room.as_mut_slice();
        let fits = write_pprof_rows(profile, rows, time_ns, DEEPEST_STACK, &mut unused).is_ok();
        let length = MOST_BYTES - unused.len();
        ensure!(
            (fits || rows.len() > 1) && bodies.len() + parts.len() < MOST_PARTS,
            "it is too large; shorten --every, or filter it"
        );
        if fits {
            bodies.push(body(&labels, &room[..length])?);
        } else {
            parts.extend(rows.chunks(rows.len().div_ceil(2)));
        }
    }
    Ok(bodies)
}

fn body(labels: &[serde_json::Value], pprof: &[u8]) -> Result<Vec<u8>> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(pprof)?;
    let sample = json!({"ID": random_uuid(), "rawProfile": BASE64_STANDARD.encode(gzip.finish()?)});
    let request = json!({"series": [{"labels": labels, "samples": [sample]}]});
    Ok(serde_json::to_vec(&request)?)
}

/// The server parses a profile's id as a UUID.
fn random_uuid() -> String {
    let digits = |count| (0..count).map(|_| fastrand::digit(16)).collect::<String>();
    let [a, b, c, d, e] = [8, 4, 3, 3, 12].map(digits);
    format!("{a}-{b}-4{c}-8{d}-{e}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::View;

    fn labels(pairs: &[(&str, &str)]) -> Result<Labels> {
        let owned = pairs
            .iter()
            .map(|&(name, value)| (name.to_owned(), value.to_owned()));
        Labels::new(&owned.collect::<Vec<_>>())
    }

    #[test]
    fn labels_that_the_server_would_refuse_are_refused_here() {
        for name in ["", "9lives", "a-b", "__name__", "thread"] {
            assert!(labels(&[(name, "x")]).is_err(), "{name}");
        }
        assert!(labels(&[("a", "")]).is_err());
        assert!(labels(&[("a", "1"), ("a", "2")]).is_err());
        assert!(labels(&[("service_name", "api"), ("_zone9", "é")]).is_ok());
    }

    #[test]
    fn a_profile_is_split_at_the_limits_on_samples_and_bytes() {
        for (stacks, name_length) in [(MOST_SAMPLES + 1, 1), (100, MOST_BYTES / 90)] {
            let name = "f".repeat(name_length);
            let text: String = (0..stacks).map(|it| format!("{name}{it} 1\n")).collect();
            let inputs = [crate::import::read("many", text.as_bytes()).unwrap()];
            let profile = Profile::build(&inputs, &View::default());
            assert_eq!(bodies(&profile, &labels(&[]).unwrap()).unwrap().len(), 2);
        }
    }
}
