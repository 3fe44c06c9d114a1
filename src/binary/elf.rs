//! One ELF file: its identity, its layout and its bytes.
//!
//! Bytes are read, never mapped, so a file that shrinks gives an error instead of SIGBUS.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::pod::{self, Pod};
use object::read::elf::NoteIterator;

use super::compression;

const LARGEST_HEADER_TABLE: u64 = 16 << 20;

/// A 64-bit little-endian ELF file.
pub struct Binary {
    content: Content,
    pub build_id: Vec<u8>,
    pub size: u64,
    pub modified_ns: u64,
    pub entry: u64,
    pub is_aarch64: bool,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
    /// The link-time range of `.eh_frame_hdr`, which is known even without section headers.
    pub eh_frame_hdr: Option<Range<u64>>,
    /// The link-time range of the dynamic section.
    pub dynamic: Option<Range<u64>>,
}

enum Content {
    /// With the offset at which the ELF file begins in it.
    File(File, u64),
    Memory(Vec<u8>),
}

/// A loadable segment.
pub struct Segment {
    pub address: u64,
    pub memory_size: u64,
    pub file_offset: u64,
    pub file_size: u64,
    pub executable: bool,
}

/// A section's header.
pub struct Section {
    pub name: String,
    pub address: u64,
    pub size: u64,
    /// The index of a related section, such as a symbol table's strings.
    pub link: usize,
    /// `None` if the file holds no bytes for it.
    file_offset: Option<u64>,
    compressed: bool,
}

impl Binary {
    /// Reads the headers of an open file.
    pub fn open(file: File) -> io::Result<Self> {
        Self::open_at(file, 0)
    }

    /// Finds the library that is stored whole in a file such as a zip, and has code at `offset`.
    pub fn open_inside(file: &File, offset: u64) -> Option<Self> {
        // It can be mapped only if it begins at a page.
        const PAGE: u64 = 4096;
        const MOST_PAGES: usize = 1 << 16;
        let starts = (1..=offset / PAGE)
            .rev()
            .take(MOST_PAGES)
            .map(|page| page * PAGE);
        let mut magic = [0; 4];
        let mut starts =
            starts.filter(|&at| file.read_exact_at(&mut magic, at).is_ok() && magic == *b"\x7fELF");
        starts.find_map(|start| {
            let binary = Self::open_at(file.try_clone().ok()?, start).ok()?;
            binary.bias(&(0..PAGE), offset).map(|_| binary)
        })
    }

    /// Where it begins in the file that holds it.
    pub fn start(&self) -> u64 {
        match self.content {
            Content::File(_, start) => start,
            Content::Memory(_) => 0,
        }
    }

    fn open_at(file: File, start: u64) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let modified_ns = (metadata.mtime() as u64)
            .wrapping_mul(1_000_000_000)
            .wrapping_add(metadata.mtime_nsec() as u64);
        Self::parse(
            Content::File(file, start),
            metadata.len().saturating_sub(start),
            modified_ns,
        )
    }

    /// Reads the headers of an image in memory, such as the vdso.
    pub fn from_bytes(bytes: Vec<u8>) -> io::Result<Self> {
        let size = bytes.len() as u64;
        Self::parse(Content::Memory(bytes), size, 0)
    }

    fn parse(content: Content, size: u64, modified_ns: u64) -> io::Result<Self> {
        let mut binary = Self {
            content,
            build_id: Vec::new(),
            size,
            modified_ns,
            entry: 0,
            is_aarch64: false,
            segments: Vec::new(),
            sections: Vec::new(),
            eh_frame_hdr: None,
            dynamic: None,
        };
        let header = binary
            .read_file(0, 6)
            .filter(|ident| ident == b"\x7fELF\x02\x01")
            .and_then(|_| binary.read_table::<FileHeader64<LE>>(0, 1)?.pop())
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "not a 64-bit ELF file"))?;
        binary.entry = header.e_entry.get(LE);
        binary.is_aarch64 = header.e_machine.get(LE) == elf::EM_AARCH64;
        binary.sections = binary.read_sections(&header).unwrap_or_default();
        binary.read_segments(&header);
        // A separate debug file's program headers may point at bytes that it no longer holds.
        let in_section = binary.section_data(".note.gnu.build-id");
        if let Some(id) = in_section.and_then(|notes| build_id(&notes, 4)) {
            binary.build_id = id;
        }
        Ok(binary)
    }

    fn read_segments(&mut self, header: &FileHeader64<LE>) {
        let count = header.e_phnum.get(LE).into();
        let table = self.read_table::<ProgramHeader64<LE>>(header.e_phoff.get(LE), count);
        for entry in table.unwrap_or_default() {
            let segment = Segment {
                address: entry.p_vaddr.get(LE),
                memory_size: entry.p_memsz.get(LE),
                file_offset: entry.p_offset.get(LE),
                file_size: entry.p_filesz.get(LE),
                executable: entry.p_flags.get(LE).contains(elf::PF_X),
            };
            let range = segment.address..segment.address.saturating_add(segment.file_size);
            match entry.p_type.get(LE) {
                elf::PT_LOAD => self.segments.push(segment),
                elf::PT_GNU_EH_FRAME => self.eh_frame_hdr = Some(range),
                elf::PT_DYNAMIC => self.dynamic = Some(range),
                elf::PT_NOTE if self.build_id.is_empty() => {
                    let notes = self.read_file(segment.file_offset, segment.file_size.min(4096));
                    let id = notes.and_then(|notes| build_id(&notes, entry.p_align.get(LE)));
                    self.build_id = id.unwrap_or_default();
                }
                _ => {}
            }
        }
    }

    fn read_sections(&self, header: &FileHeader64<LE>) -> Option<Vec<Section>> {
        let count = header.e_shnum.get(LE).into();
        let table = self.read_table::<SectionHeader64<LE>>(header.e_shoff.get(LE), count)?;
        let names = table.get(usize::from(header.e_shstrndx.get(LE).0))?;
        let names_size = names.sh_size.get(LE).min(LARGEST_HEADER_TABLE);
        let names = self.read_file(names.sh_offset.get(LE), names_size)?;
        let sections = table.iter().map(|entry| {
            let name = names.get(entry.sh_name.get(LE) as usize..).unwrap_or(&[]);
            let name = name.iter().take(64).take_while(|&&byte| byte != 0);
            Section {
                name: name.map(|&byte| char::from(byte)).collect(),
                address: entry.sh_addr.get(LE),
                size: entry.sh_size.get(LE),
                link: entry.sh_link.get(LE) as usize,
                file_offset: (entry.sh_type.get(LE) != elf::SHT_NOBITS)
                    .then(|| entry.sh_offset.get(LE)),
                compressed: entry.sh_flags.get(LE).contains(elf::SHF_COMPRESSED),
            }
        });
        Some(sections.collect())
    }

    fn read_table<T: Pod>(&self, offset: u64, count: u64) -> Option<Vec<T>> {
        let bytes = self.read_file(offset, count * size_of::<T>() as u64)?;
        Some(pod::slice_from_all_bytes::<T>(&bytes).ok()?.to_vec())
    }

    /// Exactly `length` bytes at a file offset.
    pub fn read_file(&self, offset: u64, length: u64) -> Option<Vec<u8>> {
        let end = offset.checked_add(length)?;
        if end > self.size || length > compression::LARGEST_SECTION {
            return None;
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(length as usize).ok()?;
        match &self.content {
            Content::Memory(all) => bytes.extend(all.get(offset as usize..end as usize)?),
            Content::File(file, start) => {
                bytes.resize(length as usize, 0);
                file.read_exact_at(&mut bytes, start + offset).ok()?;
            }
        }
        Some(bytes)
    }

    /// Up to `length` bytes at a link-time address: fewer where its segment ends.
    pub fn read_address(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        self.segments.iter().find_map(|segment| {
            let skipped = address.checked_sub(segment.address)?;
            let left = segment.file_size.checked_sub(skipped).filter(|&n| n > 0)?;
            self.read_file(segment.file_offset.checked_add(skipped)?, length.min(left))
        })
    }

    /// The section of this name, if the file holds its bytes.
    pub fn section(&self, name: &str) -> Option<&Section> {
        let mut present = self.sections.iter().filter(|s| s.file_offset.is_some());
        present.find(|section| section.name == name)
    }

    /// A section's bytes, decompressed. `.debug_x` also finds the older `.zdebug_x`.
    pub fn section_data(&self, name: &str) -> Option<Vec<u8>> {
        match self.section(name) {
            Some(section) => self.data(section),
            None => {
                let section = self.section(&format!(".zdebug{}", name.strip_prefix(".debug")?))?;
                compression::inflate_gnu(&self.data(section)?)
            }
        }
    }

    /// The bytes of one of this file's sections, decompressed.
    pub fn data(&self, section: &Section) -> Option<Vec<u8>> {
        let bytes = self.read_file(section.file_offset?, section.size)?;
        match section.compressed {
            true => compression::inflate_section(&bytes),
            false => Some(bytes),
        }
    }

    /// MiniDebugInfo: a small ELF file inside this one, with the symbols that `.dynsym` lacks.
    pub fn mini_debug_info(&self) -> Option<Self> {
        let packed = self.section_data(".gnu_debugdata")?;
        Self::from_bytes(compression::inflate_xz(&packed)?).ok()
    }

    /// What is added to link-time addresses, given an executable mapping of this file.
    ///
    /// Linkers such as lld let segments share a page of the file, so the offset alone doesn't
    /// say which segment is mapped: it is the executable one that the mapping overlaps most.
    pub fn bias(&self, mapped: &Range<u64>, file_offset: u64) -> Option<u64> {
        let file_offset = file_offset.checked_sub(self.start())?;
        let mapped_end = file_offset.saturating_add(mapped.end.saturating_sub(mapped.start));
        let overlap = |segment: &Segment| {
            let end = segment.file_offset.saturating_add(segment.file_size);
            (end.min(mapped_end)).saturating_sub(segment.file_offset.max(file_offset))
        };
        let candidates = self.segments.iter().filter(|segment| overlap(segment) > 0);
        let segment = candidates.max_by_key(|segment| (segment.executable, overlap(segment)))?;
        let address_of_offset_0 = segment.address.wrapping_sub(segment.file_offset);
        Some((mapped.start.wrapping_sub(file_offset)).wrapping_sub(address_of_offset_0))
    }

    /// If there is code within `length` bytes of a link-time address: the address's offset in the
    /// file, and the first address of that code.
    pub fn offset_of_code(&self, address: u64, length: u64) -> Option<(u64, u64)> {
        self.segments
            .iter()
            .filter(|it| it.executable)
            .find_map(|segment| {
                let first = address.max(segment.address);
                let is_inside =
                    first - address < length && first - segment.address < segment.file_size;
                let offset = segment
                    .file_offset
                    .checked_add(first - segment.address)?
                    .checked_add(self.start())?;
                Some((offset.checked_sub(first - address)?, first)).filter(|_| is_inside)
            })
    }

    /// Whether a link-time address is in one of the file's segments, `.bss` included.
    pub fn contains(&self, address: u64) -> bool {
        let mut segments = self.segments.iter();
        segments.any(|segment| address.wrapping_sub(segment.address) < segment.memory_size)
    }
}

fn build_id(notes: &[u8], align: u64) -> Option<Vec<u8>> {
    let mut notes = NoteIterator::<FileHeader64<LE>>::new(LE, align, notes).ok()?;
    while let Ok(Some(note)) = notes.next() {
        if note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID {
            return (note.desc().len() <= 64).then(|| note.desc().to_vec());
        }
    }
    None
}
