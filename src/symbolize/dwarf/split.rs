//! Units that `-gsplit-dwarf` left in `.dwo` files, or that `dwp` packed into one file.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;

use addr2line::SplitDwarfLoad;
use gimli::{DwarfPackage, SectionId};

use super::reader::Bytes;
use super::{Sections, read_section, read_sections};
use crate::binary::Binary;
use crate::symbolize::search::{Candidate, Search, path_of};

/// Finds one module's split units, each by its id.
#[derive(Default)]
pub struct SplitUnits {
    packages: OnceCell<Vec<DwarfPackage<Bytes>>>,
    size: Cell<usize>,
    has_warned: Cell<bool>,
}

impl SplitUnits {
    pub fn find(&self, unit: &SplitDwarfLoad<Bytes>, search: &mut Search) -> Option<Arc<Sections>> {
        let mut packages = self
            .packages
            .get_or_init(|| self.open_packages(search))
            .iter();
        let packed = packages.find_map(|all| all.find_cu(unit.dwo_id, &unit.parent).ok()?);
        let found = packed.or_else(|| self.in_own_file(unit, search));
        if found.is_none() && !self.has_warned.replace(true) {
            search.warnings.push(format!(
                "inlined frames of {} are in .dwo or .dwp files that were not found; give their \
                 folder with --debug-dir",
                search.module.file_name()
            ));
        }
        found.map(Arc::new)
    }

    /// How many bytes have been read.
    pub fn size(&self) -> usize {
        self.size.get()
    }

    fn open_packages(&self, search: &Search) -> Vec<DwarfPackage<Bytes>> {
        let path = path_of(&search.module.path).with_added_extension("dwp");
        let mut candidates = search.in_debug_dirs(&path);
        candidates.push(Candidate::InTarget(path));
        let mut size = self.size.get();
        let mut read = |file: Binary| {
            let section = |id: SectionId| Ok(read_section(&file, id.dwo_name(), &mut size));
            DwarfPackage::load::<_, gimli::Error>(section, Bytes::default()).ok()
        };
        let files = candidates.iter().filter_map(|place| search.open(place));
        let packages = files.filter_map(&mut read).collect();
        self.size.set(size);
        packages
    }

    fn in_own_file(&self, unit: &SplitDwarfLoad<Bytes>, search: &Search) -> Option<Sections> {
        let name = path_of(unit.path.as_ref()?.as_slice());
        let built_in = unit.comp_dir.as_ref().map_or(&[][..], Bytes::as_slice);
        let mut candidates = search.in_debug_dirs(name);
        candidates.push(Candidate::InTarget(path_of(built_in).join(name)));
        candidates.push(search.origin().beside(name.file_name()?.as_ref()));
        candidates.iter().find_map(|place| {
            let mut size = self.size.get();
            let mut sections = read_sections(&search.open(place)?, SectionId::dwo_name, &mut size);
            sections.make_dwo(&unit.parent);
            let first = sections.unit(sections.units().next().ok()??).ok()?;
            (first.dwo_id == Some(unit.dwo_id)).then(|| {
                self.size.set(size);
                sections
            })
        })
    }
}
