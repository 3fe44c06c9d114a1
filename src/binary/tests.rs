//! Corrupt files give fewer answers, never a panic or a huge allocation.

use std::io::Write;
use std::process::Command;

use super::compression::{inflate_gnu, inflate_section, inflate_xz};
use super::*;
use crate::testing::for_all_damage;

const TEXT: &[u8] = b"what goes in comes out, and what goes in comes out\n";

fn program() -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("app");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/names/inlined.c");
    let mut cc = Command::new("cc");
    let status = cc
        .args(["-O2", "-Wl,--build-id", source, "-o"])
        .arg(&path)
        .status();
    assert!(status.unwrap().success());
    std::fs::read(path).unwrap()
}

/// Checks the program with damage to `part` of it.
fn for_all_damage_to(sound: &[u8], part: &[u8], check: impl Fn(Binary)) {
    let start = sound.windows(part.len()).position(|at| at == part).unwrap();
    for_all_damage(part, |damaged| {
        let mut bytes = sound.to_vec();
        bytes[start..][..part.len()].fill(0xff);
        bytes[start..][..damaged.len()].copy_from_slice(damaged);
        if let Ok(binary) = Binary::from_bytes(bytes) {
            check(binary);
        }
    });
}

#[test]
fn damaged_headers_never_give_more_than_the_file_holds() {
    let sound = program();
    let section_headers = bytes::u64_at(&sound, 40).unwrap() as usize;
    for part in [&sound[..64], &sound[..1024], &sound[section_headers..]] {
        for_all_damage_to(&sound, part, |binary| {
            let sections = binary.sections.iter().filter_map(|s| binary.data(s));
            let segments = binary.segments.iter();
            let segments = segments.filter_map(|s| binary.read_address(s.address, u64::MAX));
            assert!(sections.chain(segments).all(|b| b.len() <= sound.len()));
            assert!(CallFrames::load(&binary).size() <= 4 * sound.len());
            assert!(relocations(&binary).len() <= sound.len());
            assert!(GoTable::load(&binary).is_none());
            assert_eq!(binary.bias(&(0..0), u64::MAX), None);
        });
    }
}

#[test]
fn damaged_call_frames_describe_only_what_they_cover() {
    let sound = program();
    let binary = Binary::from_bytes(sound.clone()).unwrap();
    assert!(CallFrames::load(&binary).find(binary.entry).is_some());
    let text = binary.section(".text").unwrap();
    let addresses = (text.address..text.address + text.size).step_by(16);
    for name in [".eh_frame", ".eh_frame_hdr"] {
        for_all_damage_to(&sound, &binary.section_data(name).unwrap(), |binary| {
            let frames = CallFrames::load(&binary);
            let mut context = gimli::UnwindContext::new();
            for address in addresses.clone().chain([0, u64::MAX]) {
                let Some(entry) = frames.find(address) else {
                    assert!(frames.gap(address).start <= address);
                    continue;
                };
                assert!(entry.range().contains(&address));
                let row = entry.row(&mut context, address).ok();
                assert!(row.is_none_or(|row| row.contains(address)));
            }
        });
    }
}

fn zlib(text: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

fn section(kind: u64, size: usize, body: &[u8]) -> Vec<u8> {
    let header = [kind, size as u64, 1].map(u64::to_le_bytes);
    [header.as_flattened(), body].concat()
}

#[test]
fn every_compression_inflates_and_survives_damage() {
    let gnu = [b"ZLIB", &(TEXT.len() as u64).to_be_bytes()[..], &zlib(TEXT)].concat();
    let zstd = include_bytes!("../../fixtures/names/two-frames.zst");
    let xz = include_bytes!("../../fixtures/names/text.xz");
    type Inflate = fn(&[u8]) -> Option<Vec<u8>>;
    let cases: [(Inflate, _, _); 4] = [
        (inflate_section, section(1, TEXT.len(), &zlib(TEXT)), 1),
        (inflate_section, section(2, 2 * TEXT.len(), zstd), 2),
        (inflate_gnu, gnu, 1),
        (inflate_xz, xz.to_vec(), 1),
    ];
    for (inflate, packed, copies) in cases {
        assert_eq!(inflate(&packed), Some(TEXT.repeat(copies)));
        for_all_damage(&packed, |damaged| {
            assert!(inflate(damaged).is_none_or(|text| text.len() < 1 << 20));
        });
    }
}

#[test]
fn a_bomb_is_not_inflated() {
    // A zstd frame of blocks that each repeat one byte 128 Ki times.
    let bomb = |blocks: usize| {
        let (start, block, last) = (b"\x28\xb5\x2f\xfd\x00\x38", [2, 0, 16, 7], [3, 0, 16, 7]);
        let frame = [start, &block.repeat(blocks - 1)[..], &last].concat();
        inflate_section(&section(2, blocks << 17, &frame))
    };
    assert_eq!(bomb(2), Some(vec![7; 2 << 17]));
    assert_eq!(bomb(8000), None);
}
