//! The file into which dwz moves what several debug files have in common.

use std::sync::Arc;

use crate::binary::Binary;
use crate::binary::bytes::string_at;
use crate::model::text::printable_bytes;
use crate::symbolize::search::{Found, Search, path_of};

/// The supplementary file, if `file` has one. Without it, inlined functions lose their names.
pub fn find(file: &Found, search: &mut Search) -> Option<Arc<Binary>> {
    let (name, id) = gnu_link(&file.binary).or_else(|| standard_link(&file.binary))?;
    let path = path_of(&name);
    let mut candidates = search.by_build_id(&id, ".debug", "debuginfo");
    candidates.push(file.place.beside(path));
    candidates.extend(
        path.file_name()
            .map(|name| file.place.beside(name.as_ref())),
    );
    // A debug package unpacked in a --debug-dir keeps the part of the path from here on.
    let unpacked = path.strip_prefix("/usr/lib/debug").unwrap_or(path);
    candidates.extend(search.in_debug_dirs(unpacked));
    let matches = |other: &Binary| {
        other.build_id == id || standard_link(other).is_some_and(|own| own == (vec![], id.clone()))
    };
    let mut files = candidates.iter().filter_map(|place| search.open(place));
    let found = files.find(matches).map(Arc::new);
    let found = found.or_else(|| Some(search.download(&id)?.binary));
    if found.is_none() {
        search.warnings.push(format!(
            "inlined frames of {} need {}, which was not found; give its folder with --debug-dir",
            search.module.file_name(),
            printable_bytes(&name)
        ));
    }
    found
}

/// A path, then a build id.
fn gnu_link(file: &Binary) -> Option<(Vec<u8>, Vec<u8>)> {
    let section = file.section_data(".gnu_debugaltlink")?;
    let name = string_at(&section, 0);
    let id = section
        .get(name.len() + 1..)
        .filter(|id| (1..=64).contains(&id.len()))?;
    Some((name.to_vec(), id.to_vec()))
}

/// DWARF 5: a version, a flag, a path (empty in the supplementary file), a length, a checksum.
fn standard_link(file: &Binary) -> Option<(Vec<u8>, Vec<u8>)> {
    let section = file.section_data(".debug_sup")?;
    let name = string_at(&section, 3);
    let (&length, rest) = section.get(name.len() + 4..)?.split_first()?;
    Some((name.to_vec(), rest.get(..length.into())?.to_vec()))
}
