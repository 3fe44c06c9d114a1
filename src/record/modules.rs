//! The modules of all processes. Each file is opened once, and held while it may need naming.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use rustc_hash::{FxHashMap, FxHashSet};

use super::files;
use crate::binary::{Binary, Root, Source};
use crate::model::observation::Region;
use crate::model::record::{Module, ModuleKind};
use crate::sys::files::Allowance;
use crate::sys::proc::Task;
use crate::unwind::Image;

/// When descriptors are scarce, a file up to this size is kept in memory instead.
const LARGEST_IN_MEMORY: u64 = 8 << 20;

#[derive(Default)]
pub struct Modules {
    entries: FxHashMap<u32, Entry>,
    ids: FxHashMap<Key, u32>,
    /// By mount namespace, device and inode.
    roots: FxHashMap<[u64; 3], Weak<Root>>,
    last_id: u32,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    /// A device and an inode, as mappings give them.
    File((u32, u32), u64),
    Vdso,
    Kernel,
    /// The generated code of the process with this id.
    Jit(u32),
}

pub struct Entry {
    pub record: Module,
    pub source: Option<Source>,
    /// The capture that is being written has its record.
    pub is_defined: bool,
    /// That capture has an address in it.
    pub is_sampled: bool,
    /// A file's size and time of change, to notice it being overwritten.
    stamp: Option<(u64, i64, i64)>,
    image: Option<Arc<Image>>,
    was_unmapped: bool,
    _allowance: Option<Allowance>,
}

impl Entry {
    fn new(kind: ModuleKind, path: &[u8]) -> Self {
        let record = Module {
            kind: kind.into(),
            path: path.to_vec(),
            ..Module::default()
        };
        Self {
            record,
            source: None,
            is_defined: false,
            is_sampled: false,
            stamp: None,
            image: None,
            was_unmapped: false,
            _allowance: None,
        }
    }

    fn elf(path: &[u8], binary: Option<Binary>, root: Option<Arc<Root>>) -> Self {
        let Some(binary) = binary.map(Arc::new) else {
            return Self::new(ModuleKind::Unreadable, path);
        };
        let mut entry = Self::new(ModuleKind::Elf, path);
        entry.record.build_id.clone_from(&binary.build_id);
        (entry.record.size, entry.record.modified_ns) = (binary.size, binary.modified_ns);
        entry.source = Some(Source::Elf { binary, root });
        entry
    }

    pub fn image(&mut self) -> Option<Arc<Image>> {
        let Some(Source::Elf { binary, .. }) = &self.source else {
            return None;
        };
        let image = (self.image).get_or_insert_with(|| Arc::new(Image::new(binary.clone())));
        Some(image.clone())
    }

    /// Opens a process's perf map once it exists.
    pub fn look_for_perf_map(&mut self) {
        if let Some(Source::Jit {
            map: map @ None,
            root: Some(root),
            ..
        }) = &mut self.source
        {
            let path = Path::new(OsStr::from_bytes(&self.record.path));
            *map = root.open(path).ok().map(Arc::new);
        }
    }
}

impl Modules {
    pub fn get(&mut self, id: u32) -> Option<&mut Entry> {
        self.entries.get_mut(&id)
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.entries.values_mut()
    }

    /// Looks at a module once, when it is new.
    pub fn has_leak_sanitizer(&mut self, id: u32) -> bool {
        const EXPORT: &[u8] = b"\0__lsan_do_leak_check\0";
        let source = self
            .get(id)
            .filter(|entry| !entry.is_defined)
            .and_then(|e| e.source.as_ref());
        let Some(Source::Elf { binary, .. }) = source else {
            return false;
        };
        let table = binary
            .section(".dynstr")
            .filter(|table| table.size < 1 << 20);
        let names = table
            .and_then(|table| binary.data(table))
            .unwrap_or_default();
        names.windows(EXPORT.len()).any(|name| name == EXPORT)
    }

    pub fn kernel(&mut self) -> u32 {
        self.known_or(Key::Kernel, |_| Entry::new(ModuleKind::Kernel, b"[kernel]"))
    }

    /// The module that a process, which has this id in the capture, has mapped in a region.
    pub fn mapped(&mut self, task: Task, process: u32, region: &Region) -> u32 {
        if region.path == b"[vdso]" {
            return self.known_or(Key::Vdso, |_| Entry::elf(&region.path, files::vdso(), None));
        }
        if region.inode != 0 {
            let id = self.file(task, region);
            let is_elf = (self.get(id)).is_some_and(|entry| entry.record.kind() == ModuleKind::Elf);
            let shared_memory: [&[u8]; 4] = [b"/memfd:", b"/dev/", b"/SYSV", b"/anon_hugepage"];
            if is_elf
                || !shared_memory
                    .iter()
                    .any(|start| region.path.starts_with(start))
            {
                return id;
            }
        }
        self.known_or(Key::Jit(process), |modules| {
            let status = task.status().ok();
            let pid = status.as_ref().and_then(|status| status.inner_pid());
            let path = format!("/tmp/perf-{}.map", pid.unwrap_or(task.pid));
            let mut entry = Entry::new(ModuleKind::Jit, path.as_bytes());
            entry.source = Some(Source::Jit {
                map: None,
                root: modules.root(task),
                uid: status.and_then(|status| status.number("Uid")).unwrap_or(0),
            });
            entry
        })
    }

    fn file(&mut self, task: Task, region: &Region) -> u32 {
        let root = self.root(task);
        let file = files::open_mapped(task, region, root.as_deref());
        let metadata = file.as_ref().and_then(|file| file.metadata().ok());
        let stamp = metadata
            .as_ref()
            .map(|m| (m.len(), m.mtime(), m.mtime_nsec()));
        let key = Key::File(region.device, region.inode);
        let known = self.ids.get(&key).and_then(|id| self.entries.get(id));
        if known.is_some_and(|known| stamp.is_some() && known.stamp != stamp) {
            self.ids.remove(&key);
        }
        self.known_or(key, |_| {
            let allowance = Allowance::take_needed();
            let binary = match file {
                Some(file) => read_binary(file, allowance.is_some()),
                None => rebuilt_or_same(task, region, root.as_deref()),
            };
            let path = match metadata.is_some_and(|file| file.nlink() > 0) {
                true => &region.path,
                false => files::plain_path(region),
            };
            Entry {
                stamp,
                _allowance: allowance,
                ..Entry::elf(path, binary, root)
            }
        })
    }

    fn known_or(&mut self, key: Key, make: impl FnOnce(&mut Self) -> Entry) -> u32 {
        if let Some(&id) = self.ids.get(&key) {
            return id;
        }
        let mut entry = make(self);
        self.last_id += 1;
        entry.record.id = self.last_id;
        self.entries.insert(self.last_id, entry);
        self.ids.insert(key, self.last_id);
        self.last_id
    }

    fn root(&mut self, task: Task) -> Option<Arc<Root>> {
        let namespace = std::fs::metadata(task.path("ns/mnt")).map_or(0, |link| link.ino());
        let directory = std::fs::metadata(task.path("root")).ok()?;
        let key = [namespace, directory.dev(), directory.ino()];
        self.roots.get(&key).and_then(Weak::upgrade).or_else(|| {
            let root = Arc::new(Root::new(task.path("root").as_ref()).ok()?);
            self.roots.insert(key, Arc::downgrade(&root));
            Some(root)
        })
    }

    /// Frees what no process has had mapped at this sweep or the one before.
    pub fn sweep(&mut self, mapped: &FxHashSet<u32>) {
        self.entries.retain(|id, entry| {
            let is_unmapped = !mapped.contains(id) && entry.record.kind() != ModuleKind::Kernel;
            let is_unused = std::mem::replace(&mut entry.was_unmapped, is_unmapped) && is_unmapped;
            entry.image.take_if(|_| is_unused);
            !is_unused || entry.is_sampled
        });
        self.ids.retain(|_, id| self.entries.contains_key(id));
        self.roots.retain(|_, root| root.strong_count() > 0);
    }
}

fn read_binary(file: File, may_keep_open: bool) -> Option<Binary> {
    if may_keep_open || file.metadata().ok()?.len() > LARGEST_IN_MEMORY {
        return Binary::open(file).ok();
    }
    let mut bytes = Vec::new();
    file.take(LARGEST_IN_MEMORY).read_to_end(&mut bytes).ok()?;
    Binary::from_bytes(bytes).ok()
}

/// Memory lacks the symbol table, so a file with the same build id is better. That also serves on
/// a file system whose inode numbers differ from those in mappings.
fn rebuilt_or_same(task: Task, region: &Region, root: Option<&Root>) -> Option<Binary> {
    let rebuilt = files::rebuild(task, region)?;
    let mut others = files::at_path(region, root).flat_map(Binary::open);
    let same =
        others.find(|other| !other.build_id.is_empty() && other.build_id == rebuilt.build_id);
    same.or(Some(rebuilt))
}
