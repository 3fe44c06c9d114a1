//! Mutates the records of a real capture under sound checksums, and reports the result in every
//! format. `FUZZ_ROUNDS` makes it run longer.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use prost::encoding::{self, WireType};

use super::Reader;
use super::chunk::{self, HEADER_SIZE, Header, PREAMBLE_SIZE};
use crate::analysis::diff::{Comparison, Measure, Terms};
use crate::export::{DiffFormat, Format};
use crate::profile::{Audience, GroupBy, Input, Mode, Profile, View};
use crate::symbolize::{self, Symbolizer};

const SOUND: [&[u8]; 2] = [
    include_bytes!("../../fixtures/captures/v1-x86_64.sampler"),
    include_bytes!("../../fixtures/captures/v1-waits.sampler"),
];
const EDGES: [u64; 7] = [0, 1, 1 << 31, (1 << 32) - 1, 1 << 53, 1 << 63, u64::MAX];

fn plain_records(capture: &[u8]) -> Vec<u8> {
    let (mut rest, mut plain) = (&capture[PREAMBLE_SIZE..], Vec::new());
    while let Some(header) = Header::parse(rest) {
        let (packed, after) = rest[HEADER_SIZE..].split_at(header.packed_size);
        plain.extend(header.unpack(packed).unwrap());
        rest = after;
    }
    plain
}

/// Changes about one field in `rarity`, and keeps the lengths around it true.
fn mutated(mut bytes: &[u8], rarity: u32, depth: u32, random: &mut Rng) -> Option<Vec<u8>> {
    let mut out = Vec::new();
    while !bytes.is_empty() {
        let (tag, kind) = encoding::decode_key(&mut bytes).ok()?;
        let mut number = encoding::decode_varint(&mut bytes).ok()?;
        let mut body = Vec::new();
        match kind {
            WireType::Varint if random.u32(..rarity) == 0 => {
                let edge = random.choice(EDGES)?;
                number = random.choice([edge, number ^ 1, 7])?;
            }
            WireType::Varint => {}
            WireType::LengthDelimited => {
                let inner = bytes.split_off(..number as usize)?;
                let nested = (depth < 2).then(|| mutated(inner, rarity, depth + 1, random));
                body = nested.flatten().unwrap_or(inner.to_vec());
                if !body.is_empty() && random.u32(..8 * rarity) == 0 {
                    let at = random.usize(..body.len());
                    body[at] = random.u8(..128);
                }
                number = body.len() as u64;
            }
            _ => return None,
        }
        let is_lost_or_doubled = random.u32(..rarity) == 0;
        let copies = if is_lost_or_doubled {
            2 * random.u8(..2)
        } else {
            1
        };
        for _ in 0..copies {
            encoding::encode_key(tag, kind, &mut out);
            encoding::encode_varint(number, &mut out);
            out.extend(&body);
        }
    }
    Some(out)
}

fn any_view(random: &mut Rng) -> View {
    let groups = [
        GroupBy::Thread,
        GroupBy::Tid,
        GroupBy::Command,
        GroupBy::None,
    ];
    let modes = [Mode::Wall, Mode::Blocked, Mode::OnCpu];
    View {
        mode: random.choice(modes).unwrap(),
        group_by: random.choice(groups).unwrap(),
        from: random.bool().then_some(Duration::from_millis(300)),
        lines: random.bool(),
        reverse: random.bool(),
        blame: random.bool(),
        critical_path: random.u8(..4) == 0,
        audience: random
            .choice([Audience::Programs, Audience::People])
            .unwrap(),
        timeline: true,
        ..View::default()
    }
}

#[test]
fn no_records_make_a_report_panic() {
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(100, |it| it.parse().unwrap());
    let (plain, mut symbolizer) = (
        SOUND.map(plain_records),
        Symbolizer::new(Default::default()),
    );
    let (mut room, mut with_samples) = (vec![0; 1 << 18], 0);
    for seed in 0..rounds {
        let random = &mut Rng::with_seed(seed);
        let rarity = random.choice([10, 50, 300]).unwrap();
        let records = mutated(&plain[seed as usize % plain.len()], rarity, 0, random).unwrap();
        let mut file = crate::sys::files::scratch().unwrap();
        file.write_all(&[chunk::preamble(), chunk::pack(0, &records)].concat())
            .unwrap();
        let Ok(reader) = Reader::open(Arc::new(file), "it") else {
            continue;
        };
        let mut recording = reader.into_recording();
        symbolizer.name(&mut recording, &Default::default(), &mut |_| ());
        symbolize::advice(&recording);
        // Twice over, so that the sums of a merge are reached.
        let inputs = [recording.clone(), recording].map(Input::Recording);
        let profile = Profile::build(&inputs, &any_view(random));
        with_samples += u64::from(profile.total() > 0);
        for format in Format::ALL {
            // A refusal, or more output than there is room for, is no fault.
            let _ = format.write(&profile, false, &mut &mut room[..]);
        }
        let by = random.choice([Measure::Share, Measure::Time]);
        let terms = Terms { by, limit: None };
        let comparison = Comparison::new([&inputs[..1], &inputs], &profile.view, terms);
        let formats = Format::ALL.iter().copied().filter_map(DiffFormat::of);
        for format in formats.chain([DiffFormat::JSON]) {
            let _ = format.write(&comparison, false, &mut &mut room[..]);
        }
    }
    assert!(with_samples > rounds / 2, "{with_samples}");
}
