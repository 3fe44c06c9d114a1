//! Finds Go's function table, and the addresses that its offsets count from.

use std::cell::LazyCell;

use object::LittleEndian as LE;

use super::{GoTable, Header, Version};
use crate::binary::bytes::u64_at;
use crate::binary::{Binary, relocations};

const LARGEST_READ: u64 = 512 << 20;
const R_X86_64_RELATIVE: u64 = 8;
const R_AARCH64_RELATIVE: u64 = 1027;

/// Words of the runtime's `moduledata`, which begins with the table's address.
mod module_data {
    pub const NAMES: usize = 1;
    pub const UNITS: usize = 4;
    /// These move between releases, so each is looked for: first where it has been so far.
    pub const TEXT: [std::ops::Range<usize>; 2] = [22..23, 18..30];
    pub const FUNCTION_DATA: [std::ops::Range<usize>; 2] = [38..44, 30..56];
}

pub fn load(binary: &Binary) -> Option<GoTable> {
    let (address, size) = place(binary)?;
    // lld leaves a position-independent program's pointers 0 until they are relocated.
    let pointers = LazyCell::new(|| relocated_pointers(binary));
    let read = |start: u64, size: u64| {
        let mut bytes = binary.read_address(start, size.min(LARGEST_READ))?;
        for (place, value) in pointers.iter() {
            let rest = bytes.get_mut(place.wrapping_sub(start) as usize..);
            if let Some(word) = rest.and_then(|rest| rest.first_chunk_mut()) {
                *word = value.to_le_bytes();
            }
        }
        Some(bytes)
    };
    let bytes = read(address, size)?;
    let header = Header::parse(&bytes)?;
    let mut table = GoTable {
        bytes,
        header,
        text_start: 0,
        data_start: Some(0),
    };
    if table.header.version == Version::Go116 {
        return Some(table);
    }
    let segments = binary.segments.iter().rev().filter(|s| !s.executable);
    let words = (segments.take(4))
        .filter_map(|segment| read(segment.address, segment.file_size))
        .find_map(|data| find_module_data(&data, address, &table.header))
        .unwrap_or_default();
    let at = |places: [std::ops::Range<usize>; 2]| {
        places
            .into_iter()
            .flatten()
            .filter_map(|at| words.get(at).copied())
    };
    // Until Go 1.26, the header has the start of the text too.
    let mut starts = at(module_data::TEXT).chain(u64_at(&table.bytes, 24));
    table.text_start = starts.find(|&start| table.fits_text_at(binary, start))?;
    let data_start = at(module_data::FUNCTION_DATA).find(|&start| {
        table.data_start = Some(start);
        table.has_sound_inlining(binary)
    });
    table.data_start = data_start;
    Some(table)
}

/// The table's address, and a size that takes in all of it.
fn place(binary: &Binary) -> Option<(u64, u64)> {
    let named = |names: [&str; 2]| names.into_iter().find_map(|name| binary.section(name));
    if let Some(section) = named([".gopclntab", ".data.rel.ro.gopclntab"]) {
        return Some((section.address, section.size));
    }
    if !binary.sections.is_empty() && named([".go.buildinfo", ".note.go.buildid"]).is_none() {
        return None;
    }
    // The system's linker merged it into another section, or there are no section headers.
    binary.segments.iter().take(8).find_map(|segment| {
        let start = segment.address.checked_next_multiple_of(8)?;
        let bytes = binary.read_address(start, LARGEST_READ)?;
        let is_table = |at: &usize| {
            let header = Header::parse(&bytes[*at..]);
            header.is_some_and(|header| header.functions < bytes.len() - at)
        };
        let last = bytes.len().saturating_sub(Header::SIZE as usize);
        let at = (0..last).step_by(8).find(is_table)?;
        Some((start.checked_add(at as u64)?, LARGEST_READ))
    })
}

fn relocated_pointers(binary: &Binary) -> Vec<(u64, u64)> {
    let relative = match binary.is_aarch64 {
        true => R_AARCH64_RELATIVE,
        false => R_X86_64_RELATIVE,
    };
    let all = relocations(binary).into_iter();
    all.filter(|entry| entry.r_info.get(LE) == relative)
        .map(|entry| (entry.r_offset.get(LE), entry.r_addend.get(LE) as u64))
        .collect()
}

/// Knows `moduledata` by the distances between its pointers, which a load bias doesn't change.
/// Gives its words as link-time addresses.
fn find_module_data(data: &[u8], table: u64, header: &Header) -> Option<Vec<u64>> {
    (0..data.len()).step_by(8).find_map(|at| {
        let bias = u64_at(data, at)?.wrapping_sub(table);
        let pointer = |index: usize| Some(u64_at(data, at + 8 * index)?.wrapping_sub(bias));
        let points_to = |index, part: usize| pointer(index) == table.checked_add(part as u64);
        let is_module_data = bias.is_multiple_of(4096)
            && points_to(module_data::NAMES, header.names)
            && points_to(module_data::UNITS, header.units);
        is_module_data.then(|| (0..64).map_while(pointer).collect())
    })
}
