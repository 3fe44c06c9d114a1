//! Finds the files that describe a module, and checks that they do.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Options;
use super::debuginfod::{self, Debuginfod};
use crate::binary::bytes::{string_at, u32_at};
use crate::binary::{Binary, Root};
use crate::model::record::Module;
use crate::model::text::{hex, printable_bytes};

const SYSTEM_DEBUG_DIR: &str = "/usr/lib/debug";

/// Where to look, whatever the module.
pub struct Places {
    own_root: Option<Root>,
    debug_dirs: Vec<PathBuf>,
    download_cache: Option<PathBuf>,
    servers: Option<Debuginfod>,
}

/// A search on behalf of one module.
pub struct Search<'a> {
    pub module: &'a Module,
    /// The target's root, if it is held.
    pub root: Option<&'a Root>,
    pub places: &'a mut Places,
    pub progress: &'a mut dyn FnMut(&str),
    pub warnings: &'a mut Vec<String>,
}

/// A path where a file might be.
#[derive(Clone, PartialEq)]
pub enum Candidate {
    InTarget(PathBuf),
    Own(PathBuf),
}

/// A file that matches, and where it is.
pub struct Found {
    pub binary: Arc<Binary>,
    pub place: Candidate,
}

/// `.gnu_debuglink`: the name and checksum of a debug file.
struct DebugLink {
    name: PathBuf,
    checksum: u32,
}

impl Places {
    pub fn new(options: &Options) -> Self {
        let absolute = |path: &PathBuf| std::path::absolute(path).ok();
        Self {
            own_root: Root::new(Path::new("/")).ok(),
            debug_dirs: options.debug_dirs.iter().filter_map(absolute).collect(),
            download_cache: debuginfod::cache_folder().as_ref().and_then(absolute),
            servers: options.debuginfod.then(Debuginfod::from_environment),
        }
    }
}

impl Candidate {
    /// `name` as seen from this file's folder.
    pub fn beside(&self, name: &Path) -> Self {
        let path = self.path().parent().unwrap_or(Path::new("/")).join(name);
        match self {
            Self::InTarget(_) => Self::InTarget(path),
            Self::Own(_) => Self::Own(path),
        }
    }

    fn path(&self) -> &Path {
        let (Self::InTarget(path) | Self::Own(path)) = self;
        path
    }
}

impl Search<'_> {
    /// The module's own file, as the target saw it.
    pub fn origin(&self) -> Candidate {
        Candidate::InTarget(path_of(&self.module.path).to_owned())
    }

    /// The file that was mapped, or a copy of it.
    pub fn original(&self) -> Option<Arc<Binary>> {
        let module = self.module;
        let is_same = |file: &Binary| is_same_build(module, file) && holds_code(file);
        let mut candidates = vec![self.origin()];
        candidates.extend(self.in_debug_dirs(path_of(&module.path)));
        candidates.extend(self.by_build_id(&module.build_id, "", "executable"));
        let mut files = candidates.iter().filter_map(|place| self.open(place));
        files.find(is_same).map(Arc::new)
    }

    /// The file that has the module's DWARF, which may be `binary`, or at least its symbols.
    pub fn debug_file(&mut self, binary: Option<&Arc<Binary>>) -> Option<Found> {
        if let Some(binary) = binary.filter(|binary| has_dwarf(binary)) {
            let (binary, place) = (binary.clone(), self.origin());
            return Some(Found { binary, place });
        }
        let link = binary.and_then(|binary| DebugLink::of(binary));
        let module = self.module;
        let matches = |file: &Binary| {
            let lacks_id = module.build_id.is_empty() || file.build_id.is_empty();
            let link = link.as_ref().filter(|_| lacks_id);
            is_same_build(module, file) || link.is_some_and(|link| link.matches(file))
        };
        let (mut symbols_only, mut stale) = (None, None);
        for place in self.debug_candidates(link.as_ref()) {
            let Some(binary) = self.open(&place).map(Arc::new) else {
                continue;
            };
            if !has_dwarf(&binary) && binary.section(".symtab").is_none() {
                continue;
            } else if !matches(&binary) {
                stale.get_or_insert(place);
            } else if has_dwarf(&binary) {
                return Some(Found { binary, place });
            } else {
                symbols_only.get_or_insert(Found { binary, place });
            }
        }
        let found = self.download(&module.build_id).or(symbols_only);
        if let (None, Some(stale)) = (&found, stale) {
            self.warnings.push(format!(
                "{} is not from the same build as {}; give the right debug file with --debug-dir",
                printable_bytes(stale.path().as_os_str().as_bytes()),
                self.module.file_name()
            ));
        }
        found
    }

    fn debug_candidates(&self, link: Option<&DebugLink>) -> Vec<Candidate> {
        let path = path_of(&self.module.path);
        let mut candidates = self.by_build_id(&self.module.build_id, ".debug", "debuginfo");
        if let Some(link) = link {
            let linked = self.origin().beside(&link.name);
            let mirrored = inside(Path::new(SYSTEM_DEBUG_DIR), linked.path());
            candidates.extend(self.in_debug_dirs(linked.path()));
            candidates.push(linked);
            candidates.push(self.origin().beside(&Path::new(".debug").join(&link.name)));
            candidates.push(Candidate::InTarget(mirrored));
        }
        candidates.extend(self.in_debug_dirs(&path.with_added_extension("debug")));
        candidates.extend(self.in_debug_dirs(path));
        // The name that a link would give, in case the file that held the link is gone.
        candidates.push(Candidate::InTarget(path.with_added_extension("debug")));
        candidates
    }

    /// Under each `--debug-dir`: a file of this name, and one with this whole path.
    pub fn in_debug_dirs(&self, path: &Path) -> Vec<Candidate> {
        let name = path.file_name().unwrap_or_default();
        let folders = self.places.debug_dirs.iter();
        let paths = folders.flat_map(|folder| [folder.join(name), inside(folder, path)]);
        paths.map(Candidate::Own).collect()
    }

    /// In the `.build-id/xx/restENDING` trees, and in debuginfod's `ID/KIND` cache.
    pub fn by_build_id(&self, build_id: &[u8], ending: &str, kind: &str) -> Vec<Candidate> {
        let id = hex(build_id);
        let Some((first, rest)) = id.split_at_checked(2) else {
            return Vec::new();
        };
        let in_tree = |folder: &Path| folder.join(format!(".build-id/{first}/{rest}{ending}"));
        let in_cache = |folder: &PathBuf| Candidate::Own(folder.join(&id).join(kind));
        let (given, cache) = (&self.places.debug_dirs, &self.places.download_cache);
        let system = in_tree(Path::new(SYSTEM_DEBUG_DIR));
        (given.iter().map(|folder| Candidate::Own(in_tree(folder))))
            .chain([Candidate::InTarget(system.clone()), Candidate::Own(system)])
            .chain(given.iter().chain(cache).map(in_cache))
            .collect()
    }

    /// With `--debuginfod`, fetches the debug file that has this build id.
    pub fn download(&mut self, build_id: &[u8]) -> Option<Found> {
        let servers = self.places.servers.as_mut()?;
        let name = self.module.file_name();
        let mut progress = |bytes: u64| {
            let megabytes = bytes as f64 / 1e6;
            (self.progress)(&format!(
                "fetching debug symbols for {name}: {megabytes:.1} MB"
            ));
        };
        let cache = self.places.download_cache.as_deref();
        let place = Candidate::Own(servers.fetch(build_id, cache, &mut progress, self.warnings)?);
        let binary = Arc::new(self.open(&place)?);
        Some(Found { binary, place })
    }

    /// Opens a regular ELF file. Whether it is the right one is for the caller to check.
    pub fn open(&self, candidate: &Candidate) -> Option<Binary> {
        let own_root = self.places.own_root.as_ref();
        let root = match candidate {
            Candidate::InTarget(_) => self.root.or(own_root),
            Candidate::Own(_) => own_root,
        };
        Binary::open(root?.open(candidate.path()).ok()?).ok()
    }
}

impl DebugLink {
    fn of(binary: &Binary) -> Option<Self> {
        let section = binary.section_data(".gnu_debuglink")?;
        let name = string_at(&section, 0);
        Some(Self {
            name: path_of(name).file_name()?.into(),
            checksum: u32_at(&section, (name.len() + 1).next_multiple_of(4))?,
        })
    }

    fn matches(&self, file: &Binary) -> bool {
        const PIECE: u64 = 1 << 20;
        // A sparse file can be of any size.
        const LARGEST_FILE: u64 = 16 << 30;
        let mut checksum = crc32fast::Hasher::new();
        let mut offsets = (0..file.size).step_by(PIECE as usize);
        let add = |offset| {
            let piece = file.read_file(offset, PIECE.min(file.size - offset));
            piece.map(|piece| checksum.update(&piece)).is_some()
        };
        file.size <= LARGEST_FILE && offsets.all(add) && checksum.finalize() == self.checksum
    }
}

pub fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// `path` under `folder`. It comes from a target, so it gets no way to climb out.
fn inside(folder: &Path, path: &Path) -> PathBuf {
    let parts = path.iter().filter(|&part| part != "/" && part != "..");
    folder.iter().chain(parts).collect()
}

fn is_same_build(module: &Module, file: &Binary) -> bool {
    match module.build_id.is_empty() {
        true => (file.size, file.modified_ns) == (module.size, module.modified_ns),
        false => file.build_id == module.build_id,
    }
}

fn has_dwarf(file: &Binary) -> bool {
    (file.section(".debug_info").or(file.section(".zdebug_info"))).is_some()
}

/// A debug file has the headers of the code, but not its bytes.
fn holds_code(file: &Binary) -> bool {
    file.sections.is_empty() || file.section(".text").is_some()
}
