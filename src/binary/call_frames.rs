//! A file's call frame information: `.eh_frame` and `.debug_frame`, searchable by address.

use std::ops::Range;

use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice, Expression,
    FrameDescriptionEntry, LittleEndian, UnwindContext, UnwindExpression, UnwindOffset,
    UnwindSection, UnwindTableRow, Vendor,
};

use super::Binary;
use super::bytes::{string_at, u32_at};

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// Bounds `.eh_frame` where no section header gives its size.
const LARGEST_TABLE: u64 = 512 << 20;

/// Both tables, in memory.
pub struct CallFrames {
    tables: [Table; 2],
}

struct Table {
    is_debug_frame: bool,
    bytes: Vec<u8>,
    bases: BaseAddresses,
    vendor: Vendor,
    /// Each function's start, and the offset of its entry; sorted.
    index: Vec<(u64, u32)>,
}

/// The entry that describes one function.
pub struct Description<'a> {
    table: &'a Table,
    entry: FrameDescriptionEntry<Slice<'a>>,
}

/// Runs `$body` with `$section` as whichever of gimli's two section types the table is.
macro_rules! with_section {
    ($table:expr, |$section:ident| $body:expr) => {
        if $table.is_debug_frame {
            let mut $section = DebugFrame::new(&$table.bytes, LittleEndian);
            $section.set_vendor($table.vendor);
            $body
        } else {
            let mut $section = EhFrame::new(&$table.bytes, LittleEndian);
            $section.set_vendor($table.vendor);
            $body
        }
    };
}

impl CallFrames {
    /// Reads and indexes the tables. What is missing or corrupt is left out.
    pub fn load(binary: &Binary) -> Self {
        let debug_frame = binary.section_data(".debug_frame").unwrap_or_default();
        let mut debug_frame = Table::new(binary, true, debug_frame);
        debug_frame.build_index();
        Self {
            tables: [Table::eh_frame(binary), debug_frame],
        }
    }

    /// How many bytes the tables occupy.
    pub fn size(&self) -> usize {
        let size = |table: &Table| table.bytes.len() + size_of_val(&table.index[..]);
        self.tables.iter().map(size).sum()
    }

    /// The entry that covers a link-time address.
    pub fn find(&self, address: u64) -> Option<Description<'_>> {
        self.tables.iter().find_map(|table| {
            let found = table.description(table.position(address).checked_sub(1)?)?;
            found.entry.contains(address).then_some(found)
        })
    }

    /// The first stretch of at least this length that lies between two entries.
    pub fn large_gap(&self, length: u64) -> Option<Range<u64>> {
        let pairs = self.tables.iter().flat_map(|table| table.index.windows(2));
        let far_apart = pairs.filter(|pair| pair[1].0.saturating_sub(pair[0].0) >= length);
        let mut gaps = far_apart.map(|pair| self.gap(pair[1].0 - 1));
        gaps.find(|gap| gap.start > 0 && gap.end.saturating_sub(gap.start) >= length)
    }

    /// For an address that no entry covers: the stretch between the entries around it.
    pub fn gap(&self, address: u64) -> Range<u64> {
        let mut gap = 0..u64::MAX;
        for table in &self.tables {
            let next = table.position(address);
            if let Some(before) = next.checked_sub(1).and_then(|at| table.description(at)) {
                gap.start = gap.start.max(before.range().end.min(address));
            }
            if let Some(&(start, _)) = table.index.get(next) {
                gap.end = gap.end.min(start);
            }
        }
        gap
    }
}

impl Table {
    fn new(binary: &Binary, is_debug_frame: bool, mut bytes: Vec<u8>) -> Self {
        if binary.is_aarch64 {
            drop_arm_marks(&mut bytes, if is_debug_frame { u32::MAX } else { 0 });
        }
        let text = binary.section(".text").map_or(0, |text| text.address);
        Self {
            is_debug_frame,
            bytes,
            bases: BaseAddresses::default().set_text(text),
            vendor: match binary.is_aarch64 {
                true => Vendor::AArch64,
                false => Vendor::Default,
            },
            index: Vec::new(),
        }
    }

    fn eh_frame(binary: &Binary) -> Self {
        let header = read_header(binary);
        let place = match (binary.section(".eh_frame"), &header) {
            (Some(section), _) => Some((section.address, section.size)),
            (None, Some((address, _))) => Some((*address, LARGEST_TABLE)),
            (None, None) => None,
        };
        let bytes = place.and_then(|(address, size)| binary.read_address(address, size));
        let mut table = Self::new(binary, false, bytes.unwrap_or_default());
        let address = place.map_or(0, |(address, _)| address);
        table.bases = table.bases.set_eh_frame(address);
        match header {
            Some((start, index)) if start == address && !index.is_empty() => table.index = index,
            _ => table.build_index(),
        }
        table
    }

    fn build_index(&mut self) {
        let mut index = Vec::new();
        with_section!(self, |section| {
            let mut entries = section.entries(&self.bases);
            while let Ok(Some(entry)) = entries.next() {
                // A function that the linker discarded leaves an entry at address 0.
                if let CieOrFde::Fde(partial) = entry
                    && let Ok(entry) = partial.parse(UnwindSection::cie_from_offset)
                    && entry.initial_address() != 0
                    && entry.len() != 0
                {
                    index.push((entry.initial_address(), entry.offset() as u32));
                }
            }
        });
        index.sort_unstable();
        self.index = index;
    }

    /// How many functions start at or before `address`.
    fn position(&self, address: u64) -> usize {
        self.index.partition_point(|&(start, _)| start <= address)
    }

    fn description(&self, position: usize) -> Option<Description<'_>> {
        let offset = self.index.get(position)?.1 as usize;
        let entry = with_section!(self, |section| entry_at(&section, &self.bases, offset))?;
        Some(Description { table: self, entry })
    }
}

/// gimli rejects a common entry that is marked `B` (signed with the second key) or `G` (tagged
/// stack). Neither has data or changes a walk, so the letter makes way for a no-op at the end.
fn drop_arm_marks(mut table: &mut [u8], common_id: u32) {
    /// After the id and the version.
    const LETTERS: usize = 5;
    while let Some(length @ 1..) = u32_at(table, 0)
        && let Some((entry, rest)) = table[4..].split_at_mut_checked(length as usize)
    {
        if u32_at(entry, 0) == Some(common_id) {
            for mark in b"BG" {
                if let Some(at) = string_at(entry, LETTERS).iter().position(|it| it == mark) {
                    entry[LETTERS + at] = gimli::DW_CFA_nop.0;
                    entry[LETTERS + at..].rotate_left(1);
                }
            }
        }
        table = rest;
    }
}

fn entry_at<'a, S: UnwindSection<Slice<'a>, Offset: UnwindOffset<usize>>>(
    section: &S,
    bases: &BaseAddresses,
    offset: usize,
) -> Option<FrameDescriptionEntry<Slice<'a>>> {
    let entry = section.fde_from_offset(bases, offset.into(), S::cie_from_offset);
    entry.ok()
}

/// The address of `.eh_frame` and the linker's own index of it.
fn read_header(binary: &Binary) -> Option<(u64, Vec<(u64, u32)>)> {
    let range = binary.eh_frame_hdr.as_ref()?;
    let bytes = binary.read_address(range.start, (range.end - range.start).min(LARGEST_TABLE))?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(range.start);
    let header = EhFrameHdr::new(&bytes, LittleEndian)
        .parse(&bases, 8)
        .ok()?;
    let eh_frame = header.eh_frame_ptr().direct().ok()?;
    let mut index = Vec::new();
    if let Some(table) = header.table() {
        let mut entries = table.iter(&bases);
        while let Ok(Some((start, entry))) = entries.next() {
            let offset = entry.pointer().wrapping_sub(eh_frame);
            index.push((start.pointer(), offset as u32));
        }
    }
    if !index.is_sorted_by_key(|&(start, _)| start) {
        index.clear();
    }
    Some((eh_frame, index))
}

impl<'a> Description<'a> {
    /// The function's link-time range.
    pub fn range(&self) -> Range<u64> {
        self.entry.initial_address()..self.entry.end_address()
    }

    /// Whether the frame above this one was interrupted, not calling.
    pub fn is_signal_trampoline(&self) -> bool {
        self.entry.is_signal_trampoline()
    }

    /// The column that holds the return address.
    pub fn return_address_register(&self) -> gimli::Register {
        self.entry.cie().return_address_register()
    }

    /// The rules that hold at `address`.
    pub fn row<'c>(
        &self,
        context: &'c mut UnwindContext<usize>,
        address: u64,
    ) -> gimli::Result<&'c UnwindTableRow<usize>> {
        let (entry, bases) = (&self.entry, &self.table.bases);
        with_section!(self.table, |section| {
            entry.unwind_info_for_address(&section, bases, context, address)
        })
    }

    /// The bytes of an expression that a row refers to.
    pub fn expression(&self, expression: UnwindExpression<usize>) -> gimli::Result<&'a [u8]> {
        let found: Expression<Slice<'a>> =
            with_section!(self.table, |section| expression.get(&section))?;
        Ok(found.0.slice())
    }
}
