//! Lines and inlined frames from DWARF.

mod calls;
mod reader;
mod split;
mod supplementary;

use std::convert::Infallible;

use addr2line::{Context, Frame, LookupContinuation, LookupResult};
use gimli::SectionId;

use self::calls::CallSites;
use self::reader::{Bytes, within_stack_allowance};
use self::split::SplitUnits;
use super::demangle::readable;
use super::search::{Found, Search};
use crate::binary::Binary;
use crate::model::record::Symbol;
use crate::model::text::printable;

type Sections = gimli::Dwarf<Bytes>;

const DEEPEST_INLINING: usize = 200;
const LONGEST_PATH: usize = 4096;

/// The sections that say where code came from. Locations of variables, which are as large, don't.
const NEEDED: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// One file's DWARF, and that of the files it refers to.
pub struct Dwarf {
    context: Context<Bytes>,
    split_units: SplitUnits,
    call_sites: CallSites,
    size: usize,
}

impl Dwarf {
    /// `None` if the DWARF is corrupt.
    pub fn load(file: &Found, search: &mut Search) -> Option<Self> {
        let mut size = 0;
        let mut sections = read_sections(&file.binary, |id| Some(id.name()), &mut size);
        if let Some(shared) = supplementary::find(file, search) {
            sections.set_sup(read_sections(&shared, |id| Some(id.name()), &mut size));
        }
        // After dwz or link-time optimisation, thousands of units share their abbreviations.
        sections.populate_abbreviations_cache(gimli::AbbreviationsCacheStrategy::Duplicates);
        let context = Context::from_dwarf(sections).inspect_err(|error| {
            search.warnings.push(format!(
                "the DWARF of {} is corrupt ({error}); rebuild or reinstall it to get lines and \
                 inlined frames",
                search.module.file_name()
            ));
        });
        Some(Self {
            context: context.ok()?,
            split_units: SplitUnits::default(),
            call_sites: CallSites::default(),
            size,
        })
    }

    /// The machine function at an address, then those inlined into it. A name may be empty.
    pub fn symbols(&self, address: u64, search: &mut Search) -> Vec<Symbol> {
        // addr2line adds 1 to the address.
        if address == u64::MAX {
            return Vec::new();
        }
        let frames =
            within_stack_allowance(|| self.finish(self.context.find_frames(address), search));
        let Ok(mut frames) = frames else {
            return Vec::new();
        };
        let mut all = Vec::new();
        loop {
            match frames.next() {
                Ok(Some(frame)) => all.push(frame),
                Ok(None) => {
                    return all
                        .iter()
                        .rev()
                        .take(DEEPEST_INLINING)
                        .map(symbol)
                        .collect();
                }
                Err(_) => return Vec::new(),
            }
        }
    }

    /// The function that is called by the instruction that holds an address.
    pub fn callee(&self, address: u64, search: &mut Search) -> Option<String> {
        let returns_to = address.checked_add(1)?;
        let lookup = || self.finish(self.context.find_dwarf_and_unit(address), search);
        self.call_sites
            .callee(within_stack_allowance(lookup)?, returns_to)
    }

    /// Gives a lookup the split units that it asks for.
    fn finish<L: LookupContinuation<Buf = Bytes>>(
        &self,
        mut lookup: LookupResult<L>,
        search: &mut Search,
    ) -> L::Output {
        loop {
            lookup = match lookup {
                LookupResult::Output(output) => return output,
                LookupResult::Load { load, continuation } => {
                    continuation.resume(self.split_units.find(&load, search))
                }
            };
        }
    }

    /// Roughly how many bytes are held: the sections, and as much again for what is parsed.
    pub fn weight(&self) -> usize {
        2 * (self.size + self.split_units.size())
    }
}

fn symbol(frame: &Frame<Bytes>) -> Symbol {
    let (function, place) = (frame.function.as_ref(), frame.location.as_ref());
    let file = place.and_then(|place| place.file).unwrap_or_default();
    Symbol {
        name: function.map_or(String::new(), |function| readable(function.name.as_slice())),
        file: printable(&file[..file.floor_char_boundary(LONGEST_PATH)]).into_owned(),
        line: place.and_then(|place| place.line).unwrap_or(0),
    }
}

type SectionNames = fn(SectionId) -> Option<&'static str>;

/// Adds the bytes read to `size`.
fn read_sections(file: &Binary, names: SectionNames, size: &mut usize) -> Sections {
    let read = |id| {
        let name = names(id).filter(|_| NEEDED.contains(&id));
        Ok::<_, Infallible>(read_section(file, name, size))
    };
    let Ok(sections) = Sections::load(read);
    sections
}

fn read_section(file: &Binary, name: Option<&str>, size: &mut usize) -> Bytes {
    let bytes = name
        .and_then(|name| file.section_data(name))
        .unwrap_or_default();
    *size += bytes.len();
    Bytes::new(bytes)
}
