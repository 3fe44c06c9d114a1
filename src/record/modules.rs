//! The modules of all processes. Each file is opened once, and held while it may need naming.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use memchr::memmem;
use rustc_hash::{FxHashMap, FxHashSet};

use super::host::{Host, Stamp};
use crate::binary::{Binary, Root, Source};
use crate::model::observation::Region;
use crate::model::record::{Module, ModuleKind};
use crate::model::runtime::Language;
use crate::runtime::{self, Recognised};
use crate::sys::files::Allowance;
use crate::sys::proc::Task;
use crate::unwind::Image;

/// Nobody moves less code than this, and a JIT makes many small mappings.
const SMALLEST_MOVED: u64 = 64 << 10;
const COMPARED: u64 = 256;
/// In bytes.
const MOST_DYNAMIC_NAMES: u64 = 16 << 20;

#[derive(Default)]
pub struct Modules {
    entries: FxHashMap<u32, HeldModule>,
    ids: FxHashMap<Key, u32>,
    last_id: u32,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    /// A device and an inode, as mappings give them.
    File((u32, u32), u64),
    /// In the module with this id, at this offset.
    Inside(u32, u64),
    Vdso,
    Kernel,
    Runtime(Language),
    /// The generated code of the process with this id.
    Jit(u32),
}

pub struct HeldModule {
    pub record: Module,
    pub source: Option<Source>,
    /// The capture that is being written has its record.
    pub is_defined: bool,
    /// That capture has an address in it.
    pub is_sampled: bool,
    pub has_leak_sanitizer: bool,
    /// If it is an interpreter or a virtual machine.
    pub runtime: Option<Recognised>,
    stamp: Option<Stamp>,
    image: Option<Arc<Image>>,
    was_unmapped: bool,
    _allowance: Option<Allowance>,
}

impl HeldModule {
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
            has_leak_sanitizer: false,
            runtime: None,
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
        let names = binary
            .section(".dynstr")
            .filter(|it| it.size < MOST_DYNAMIC_NAMES);
        let names = names.and_then(|it| binary.data(it)).unwrap_or_default();
        entry.has_leak_sanitizer = memmem::find(&names, b"\0__lsan_do_leak_check\0").is_some();
        entry.runtime = runtime::recognise(&binary, &names);
        if let Some(Ok(layout)) = &entry.runtime
            && layout.instance(0).is_some()
        {
            entry.record.set_language(layout.language());
        }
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
    fn look_for_perf_map(&mut self) {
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
    pub fn get(&mut self, id: u32) -> Option<&mut HeldModule> {
        self.entries.get_mut(&id)
    }

    /// Keeps a module for naming.
    pub fn note_sample(&mut self, id: u32) {
        self.get(id).into_iter().for_each(|it| it.is_sampled = true);
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut HeldModule> {
        self.entries.values_mut()
    }

    /// A map can be opened only while its mount is there.
    pub fn look_for_perf_maps(&mut self) {
        let in_use = self.all().filter(|it| it.is_sampled && !it.was_unmapped);
        in_use.for_each(HeldModule::look_for_perf_map);
    }

    /// The module that holds a runtime's frames.
    pub fn runtime(&mut self, language: Language) -> u32 {
        self.known_or(Key::Runtime(language), || {
            let path = format!("[{}]", language.name());
            let mut entry = HeldModule::new(ModuleKind::Runtime, path.as_bytes());
            entry.record.set_language(language);
            entry
        })
    }

    pub fn kernel(&mut self) -> u32 {
        self.known_or(Key::Kernel, || {
            HeldModule::new(ModuleKind::Kernel, b"[kernel]")
        })
    }

    /// The module that a process, which has this id in the capture, has in a region, and the offset
    /// in its file at which the region begins.
    pub fn mapped(
        &mut self,
        host: &mut dyn Host,
        task: Task,
        process: u32,
        region: &Region,
    ) -> (u32, u64) {
        const SHARED_MEMORY: [&[u8]; 4] = [b"/memfd:", b"/dev/", b"/SYSV", b"/anon_hugepage"];
        if region.path == b"[vdso]" {
            let vdso = || HeldModule::elf(&region.path, host.vdso(), None);
            return (self.known_or(Key::Vdso, vdso), region.file_offset);
        }
        let is_memory =
            region.inode == 0 || SHARED_MEMORY.iter().any(|it| region.path.starts_with(it));
        let file = (region.inode != 0).then(|| self.file(host, task, region));
        let elf = file.filter(|&id| self.bias(id, region).is_some());
        let inside = || {
            file.filter(|_| !is_memory)
                .and_then(|id| self.inside(host, task, region, id))
        };
        if let Some(id) = elf.or_else(inside) {
            return (id, region.file_offset);
        }
        self.moved_from(host, task, region)
            .unwrap_or_else(|| match file {
                Some(id) if !is_memory => (id, region.file_offset),
                _ => (self.jit(host, task, process), region.file_offset),
            })
    }

    fn binary(&self, id: u32) -> Option<&Arc<Binary>> {
        match &self.entries.get(&id)?.source {
            Some(Source::Elf { binary, .. }) => Some(binary),
            _ => None,
        }
    }

    fn bias(&self, id: u32, region: &Region) -> Option<u64> {
        self.binary(id)?.bias(&region.range, region.file_offset)
    }

    /// A library that is mapped straight out of an archive.
    fn inside(
        &mut self,
        host: &mut dyn Host,
        task: Task,
        region: &Region,
        archive: u32,
    ) -> Option<u32> {
        let (binary, path) = (
            host.file_inside(task, region)?,
            self.get(archive)?.record.path.clone(),
        );
        let key = Key::Inside(archive, binary.start());
        Some(self.known_or(key, || HeldModule::elf(&path, Some(binary), None)))
    }

    /// The file whose code has been replaced by a copy at the same address, as for huge pages.
    fn moved_from(
        &mut self,
        host: &mut dyn Host,
        task: Task,
        region: &Region,
    ) -> Option<(u32, u64)> {
        let (start, length) = (region.range.start, region.range.end - region.range.start);
        let neighbours = (length >= SMALLEST_MOVED).then(|| host.neighbours(task, region))?;
        neighbours.iter().find_map(|neighbour| {
            let id = self.file(host, task, neighbour);
            let (binary, bias) = (self.binary(id)?, self.bias(id, neighbour)?);
            let (offset, code) = binary.offset_of_code(start.wrapping_sub(bias), length)?;
            let original = binary.read_address(code, COMPARED)?;
            (host.code(task.tid, code.wrapping_add(bias), original.len()) == original)
                .then_some((id, offset))
        })
    }

    fn jit(&mut self, host: &mut dyn Host, task: Task, process: u32) -> u32 {
        self.known_or(Key::Jit(process), || {
            let (path, source) = host.perf_map(task);
            HeldModule {
                source: Some(source),
                ..HeldModule::new(ModuleKind::Jit, path.as_bytes())
            }
        })
    }

    pub(super) fn file(&mut self, host: &mut dyn Host, task: Task, region: &Region) -> u32 {
        let key = Key::File(region.device, region.inode);
        let known = self.ids.get(&key).and_then(|id| self.entries.get(id));
        let is_known =
            |stamp: Option<Stamp>| known.is_some_and(|it| stamp.is_none() || it.stamp == stamp);
        let Some(file) = host.file(task, region, &is_known) else {
            return known.map_or(0, |known| known.record.id);
        };
        self.ids.remove(&key);
        self.known_or(key, || HeldModule {
            stamp: file.stamp,
            _allowance: file.allowance,
            ..HeldModule::elf(&file.path, file.binary, file.root)
        })
    }

    fn known_or(&mut self, key: Key, make: impl FnOnce() -> HeldModule) -> u32 {
        if let Some(&id) = self.ids.get(&key) {
            return id;
        }
        let mut entry = make();
        self.last_id += 1;
        entry.record.id = self.last_id;
        self.entries.insert(self.last_id, entry);
        self.ids.insert(key, self.last_id);
        self.last_id
    }

    /// Frees what no process has had mapped at this sweep or the one before.
    pub fn sweep(&mut self, mapped: &FxHashSet<u32>) {
        self.entries.retain(|id, entry| {
            let is_lasting = matches!(
                entry.record.kind(),
                ModuleKind::Kernel | ModuleKind::Runtime
            );
            let is_unmapped = !mapped.contains(id) && !is_lasting;
            let is_unused = std::mem::replace(&mut entry.was_unmapped, is_unmapped) && is_unmapped;
            entry.image.take_if(|_| is_unused);
            !is_unused || entry.is_sampled
        });
        self.ids.retain(|_, id| self.entries.contains_key(id));
    }
}
