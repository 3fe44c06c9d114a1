//! Which function a call names in the source, from DWARF's call sites.

use std::cell::RefCell;

use gimli::{AttributeValue, UnitOffset, UnitRef};
use rustc_hash::FxHashMap;

use super::reader::Bytes;
use crate::symbolize::demangle::readable;

/// From a concrete instance to its abstract one, and on to the declaration.
const MOST_HOPS: usize = 4;

/// By a unit's split id and its offset, then by return address.
#[derive(Default)]
pub struct CallSites(RefCell<FxHashMap<(u64, usize), Origins>>);

type Origins = FxHashMap<u64, UnitOffset>;

impl CallSites {
    pub fn callee(&self, unit: UnitRef<Bytes>, returns_to: u64) -> Option<String> {
        let mut units = self.0.borrow_mut();
        let key = (unit.dwo_id.map_or(0, |id| id.0), unit.header.offset().0);
        let mut origin = *units
            .entry(key)
            .or_insert_with(|| origins(unit))
            .get(&returns_to)?;
        let mut name = None;
        for _ in 0..MOST_HOPS {
            let entry = unit.entry(origin).ok()?;
            let text = |attribute| unit.attr_string(entry.attr_value(attribute)?).ok();
            if let Some(mangled) = text(gimli::DW_AT_linkage_name) {
                return Some(readable(mangled.as_slice()));
            }
            name = name.or(text(gimli::DW_AT_name));
            let links = [gimli::DW_AT_abstract_origin, gimli::DW_AT_specification];
            match links.into_iter().find_map(|link| entry.attr_value(link)) {
                Some(AttributeValue::UnitRef(next)) => origin = next,
                _ => break,
            }
        }
        name.map(|name| readable(name.as_slice()))
    }
}

fn origins(unit: UnitRef<Bytes>) -> Origins {
    let (mut origins, mut entries) = (Origins::default(), unit.entries());
    while let Ok(Some(entry)) = entries.next_dfs() {
        let (place, origin) = match entry.tag() {
            gimli::DW_TAG_call_site => (gimli::DW_AT_call_return_pc, gimli::DW_AT_call_origin),
            gimli::DW_TAG_GNU_call_site => (gimli::DW_AT_low_pc, gimli::DW_AT_abstract_origin),
            _ => continue,
        };
        if let Some(AttributeValue::UnitRef(origin)) = entry.attr_value(origin)
            && let Some(Ok(Some(place))) = entry.attr_value(place).map(|it| unit.attr_address(it))
        {
            origins.insert(place, origin);
        }
    }
    origins
}
