//! A process's mappings.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::proc::Task;
use crate::model::observation::Region;

const LARGEST_LISTING: u64 = 256 << 20;

/// `struct procmap_query` of `linux/fs.h`, since Linux 6.11.
#[repr(C)]
#[derive(Default)]
struct Query {
    size: u64,
    query_flags: u64,
    query_address: u64,
    start: u64,
    end: u64,
    flags: u64,
    page_size: u64,
    file_offset: u64,
    inode: u64,
    device_major: u32,
    device_minor: u32,
    name_size: u32,
    build_id_size: u32,
    name_address: u64,
    build_id_address: u64,
}

/// The executable mappings, in address order. None are left once the process is exiting.
pub fn executable(task: Task) -> io::Result<Vec<Region>> {
    static CAN_QUERY: AtomicBool = AtomicBool::new(true);
    let file = File::open(task.path("maps")).inspect_err(super::files::note_failure)?;
    if CAN_QUERY.load(Relaxed) {
        match query_executable(&file) {
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => {
                CAN_QUERY.store(false, Relaxed);
            }
            Err(_) => {}
            regions => return regions,
        }
    }
    list(file, b'x')
}

/// The executable mapping that holds an address, at a cost that is the same however many there are.
/// `None` also if the kernel can't be asked for a single one.
pub fn executable_at(task: Task, address: u64) -> Option<Region> {
    let file = File::open(task.path("maps")).ok()?;
    let region = next_executable(&file, address).ok()??;
    region.range.contains(&address).then_some(region)
}

/// The readable mappings, in address order.
pub fn readable(task: Task) -> io::Result<Vec<Region>> {
    list(File::open(task.path("maps"))?, b'r')
}

/// Asks for one mapping at a time, which spares formatting every thread's stack as text.
fn query_executable(file: &File) -> io::Result<Vec<Region>> {
    let (mut regions, mut from) = (Vec::new(), 0);
    while let Some(mut region) = next_executable(file, from)? {
        // It may have merged with the one before since that was asked for.
        region.file_offset += from.saturating_sub(region.range.start);
        region.range.start = region.range.start.max(from);
        from = region.range.end;
        regions.push(region);
    }
    Ok(regions)
}

/// The first executable mapping that ends above an address.
fn next_executable(file: &File, address: u64) -> io::Result<Option<Region>> {
    const PROCMAP_QUERY: u64 = 0xc068_6611;
    const EXECUTABLE: u64 = 0x04;
    const COVERING_OR_NEXT: u64 = 0x10;
    let mut name = [0u8; 4096];
    let mut query = Query {
        size: size_of::<Query>() as u64,
        query_flags: EXECUTABLE | COVERING_OR_NEXT,
        query_address: address,
        name_size: name.len() as u32,
        name_address: name.as_mut_ptr() as u64,
        ..Query::default()
    };
    // SAFETY: the kernel writes only to `query` and to `name_size` bytes of `name`.
    if unsafe { libc::ioctl(file.as_raw_fd(), PROCMAP_QUERY as _, &raw mut query) } != 0 {
        let error = io::Error::last_os_error();
        return match error.raw_os_error() {
            Some(libc::ENOENT) => Ok(None),
            _ => Err(error),
        };
    }
    let length = (query.name_size as usize).saturating_sub(1).min(name.len());
    Ok(Some(Region {
        range: query.start..query.end,
        file_offset: query.file_offset,
        device: (query.device_major, query.device_minor),
        inode: query.inode,
        path: name[..length].to_vec(),
    }))
}

fn list(file: File, permission: u8) -> io::Result<Vec<Region>> {
    let mut text = Vec::with_capacity(1 << 14);
    file.take(LARGEST_LISTING).read_to_end(&mut text)?;
    let lines = text.split(|&byte| byte == b'\n');
    Ok(lines.filter_map(|line| parse(line, permission)).collect())
}

fn parse(line: &[u8], permission: u8) -> Option<Region> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut next = || str::from_utf8(fields.next()?).ok();
    let (start, end) = next()?.split_once('-')?;
    if !next()?.as_bytes().contains(&permission) {
        return None;
    }
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (file_offset, (major, minor)) = (hex(next()?)?, next()?.split_once(':')?);
    let region = Region {
        range: hex(start)?..hex(end)?,
        file_offset,
        device: (hex(major)? as u32, hex(minor)? as u32),
        inode: next()?.parse().ok()?,
        path: unescape(fields.next().unwrap_or_default().trim_ascii_start()),
    };
    // The vsyscall page is listed, but is no mapping.
    (!region.range.is_empty() && region.path != b"[vsyscall]").then_some(region)
}

fn unescape(mut path: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(path.len());
    while let Some((&first, rest)) = path.split_first() {
        let newline = path.strip_prefix(b"\\012");
        plain.push(if newline.is_some() { b'\n' } else { first });
        path = newline.unwrap_or(rest);
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_all_damage;

    const LINE: &[u8] = b"1000-3000 r-xp 00002000 fe:01 42      /a b\xff\\012c (deleted)";

    #[test]
    fn a_path_keeps_its_spaces_and_bytes() {
        let region = parse(LINE, b'x').unwrap();
        assert_eq!(region.path, b"/a b\xff\nc (deleted)");
        assert_eq!((region.range, region.inode), (0x1000..0x3000, 42));
        assert!(parse(LINE, b'w').is_none());
    }

    #[test]
    fn damaged_lines_give_no_empty_range() {
        for_all_damage(LINE, |line| {
            assert!(parse(line, b'x').is_none_or(|region| !region.range.is_empty()));
        });
    }

    #[test]
    fn both_ways_of_asking_agree() {
        let own = Task::leader(std::process::id() as i32);
        let listed = list(File::open(own.path("maps")).unwrap(), b'x').unwrap();
        assert_eq!(executable(own).unwrap(), listed);
    }
}
