//! Finds the very file that a process has mapped, wherever its path leads by now.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::binary::{Binary, Root};
use crate::model::observation::Region;
use crate::sys::maps;
use crate::sys::memory::{MemoryFile, Remote};
use crate::sys::proc::Task;

/// When descriptors are scarce, a file up to this size is kept in memory instead.
const LARGEST_IN_MEMORY: u64 = 8 << 20;
const LARGEST_REBUILT: u64 = 256 << 20;
/// Where an ELF header counts its sections.
const SECTION_COUNT: std::ops::Range<usize> = 60..62;

/// The path without the kernel's remark, unless that is really part of it.
pub fn plain_path(region: &Region) -> &[u8] {
    (region.path.strip_suffix(b" (deleted)")).unwrap_or(&region.path)
}

/// Opens the file with the mapping's inode.
pub fn open_mapped(task: Task, region: &Region, root: Option<&Root>) -> Option<File> {
    let (tid, range) = (task.tid, &region.range);
    let is_it = |file: &File| file.metadata().is_ok_and(|file| file.ino() == region.inode);
    let links = [
        format!("/proc/{tid}/map_files/{:x}-{:x}", range.start, range.end),
        task.path("exe"),
    ];
    let linked = links.iter().flat_map(|link| Root::open_link(link.as_ref()));
    at_path(region, root).chain(linked).find(is_it)
}

/// Whatever has the mapping's path. The kernel spells it from our root if the file is under that.
fn at_path(region: &Region, root: Option<&Root>) -> impl Iterator<Item = File> {
    let open = |root: &Root, path| root.open(Path::new(OsStr::from_bytes(path))).ok();
    let own = move |path| open(&Root::new(Path::new("/")).ok()?, path);
    let paths = [&region.path[..], plain_path(region)].into_iter();
    let theirs = paths.clone().filter_map(move |path| open(root?, path));
    theirs.chain(paths.filter_map(own))
}

/// Pieces the loaded parts of a file together from the process's memory.
fn rebuild(task: Task, region: &Region) -> Option<Binary> {
    let mut parts = maps::readable(task).ok()?;
    parts.retain(|part| (part.device, part.inode) == (region.device, region.inode));
    let mut image = Vec::new();
    // Where two segments share a page, the earlier one has it as the file does.
    for part in parts.iter().rev() {
        let length = part.range.end - part.range.start;
        let end = part
            .file_offset
            .checked_add(length)
            .filter(|&end| end <= LARGEST_REBUILT)?;
        image.resize(image.len().max(end as usize), 0);
        let place = &mut image[part.file_offset as usize..end as usize];
        Remote::of(task.tid).read(part.range.start, place);
    }
    image.get_mut(SECTION_COUNT)?.fill(0);
    Binary::from_bytes(image).ok()
}

/// Every 64-bit process has the same vdso as we do.
pub fn vdso() -> Option<Binary> {
    let own = Task::own();
    let regions = maps::executable(own).ok()?;
    let range = &regions
        .iter()
        .find(|region| region.path == b"[vdso]")?
        .range;
    let file = MemoryFile::open(own);
    let remote = Remote {
        tid: own.tid,
        fallback: file.as_ref(),
    };
    Binary::from_bytes(remote.bytes(range.start, (range.end - range.start) as usize)).ok()
}

pub fn read_binary(file: File, may_keep_open: bool) -> Option<Binary> {
    if may_keep_open || file.metadata().ok()?.len() > LARGEST_IN_MEMORY {
        return Binary::open(file).ok();
    }
    let mut bytes = Vec::new();
    file.take(LARGEST_IN_MEMORY).read_to_end(&mut bytes).ok()?;
    Binary::from_bytes(bytes).ok()
}

/// Memory lacks the symbol table, so a file with the same build id is better. That also serves on
/// a file system whose inode numbers differ from those in mappings.
pub fn rebuilt_or_same(task: Task, region: &Region, root: Option<&Root>) -> Option<Binary> {
    let rebuilt = rebuild(task, region)?;
    let mut others = at_path(region, root).flat_map(Binary::open);
    let same =
        others.find(|other| !other.build_id.is_empty() && other.build_id == rebuilt.build_id);
    same.or(Some(rebuilt))
}
