//! Reads scattered structures with few system calls.
//!
//! A thread's frames are mostly where they were at its last sample. So the blocks that one walk has
//! used are fetched for the next in a single call, and only what is new costs another.

use std::cell::Cell;

use rustc_hash::FxHashMap;

use crate::model::observation::Memory;
use crate::model::record::StackEnd;
use crate::model::text::printable_bytes;
use crate::sys::memory::Remote;

pub const BLOCK: usize = 1024;
/// As many as one call takes.
const MOST_PREFETCHED: usize = 1024;
const MOST_BLOCKS: usize = 1 << 15;

/// A target's memory.
pub trait ProcessMemory {
    /// Returns how much of `buffer` was filled.
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize;
    /// Returns how many of the blocks that begin at `starts` were read.
    fn read_blocks(&self, starts: &[u64], buffer: &mut [u8]) -> usize;
    /// So many bytes at each address. Those that can't be read whole are empty.
    fn read_each(&self, ranges: &[(u64, usize)]) -> Vec<Vec<u8>> {
        let read = |&(address, length): &(u64, usize)| {
            let mut bytes = vec![0; length];
            (self.read(address, &mut bytes) == length).then_some(bytes)
        };
        ranges
            .iter()
            .map(|it| read(it).unwrap_or_default())
            .collect()
    }
}

impl ProcessMemory for Remote<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        Remote::read(*self, address, buffer)
    }

    fn read_blocks(&self, starts: &[u64], buffer: &mut [u8]) -> usize {
        Remote::read_blocks(*self, starts, BLOCK, buffer)
    }

    fn read_each(&self, ranges: &[(u64, usize)]) -> Vec<Vec<u8>> {
        Remote::read_each(*self, ranges)
    }
}

/// Kept between readers, so that a stop allocates nothing.
#[derive(Default)]
struct Blocks {
    /// By address: where each is in `bytes`, and whether it has been used.
    places: FxHashMap<u64, (usize, bool)>,
    bytes: Vec<u8>,
    /// How many of those are taken.
    count: usize,
    readers: u64,
}

thread_local! {
    static SPARE: Cell<Blocks> = Cell::default();
}

/// Memory at one moment.
pub struct Reader<'a> {
    memory: &'a dyn ProcessMemory,
    copied: &'a [(u64, Vec<u8>)],
    blocks: Blocks,
    /// The address and the place of the block that was last used.
    latest: Option<(u64, usize)>,
}

impl<'a> Reader<'a> {
    pub fn new(memory: &'a dyn ProcessMemory, copied: &'a [(u64, Vec<u8>)]) -> Self {
        let mut blocks = SPARE.take();
        blocks.places.clear();
        (blocks.count, blocks.readers) = (0, blocks.readers + 1);
        Self {
            memory,
            copied,
            blocks,
            latest: None,
        }
    }

    /// Differs from that of every earlier reader, if they came one at a time.
    pub fn moment(&self) -> u64 {
        self.blocks.readers
    }

    /// A block that has been read already keeps what it had.
    pub fn prefetch(&mut self, starts: &[u64]) {
        if !starts.is_empty() {
            let first = self.blocks.count;
            let count = (self.memory).read_blocks(starts, self.blocks.room(first, starts.len()));
            for (&start, index) in starts.iter().zip(first..first + count) {
                self.blocks
                    .places
                    .entry(start)
                    .or_insert((index * BLOCK, false));
            }
            self.blocks.count += count;
        }
    }

    /// Fetches what is missing around these addresses, in one call.
    pub fn prefetch_at(&mut self, addresses: impl Iterator<Item = u64>) {
        let starts = addresses.map(|it| it - it % BLOCK as u64);
        let mut starts = Vec::from_iter(starts.filter(|it| !self.blocks.places.contains_key(it)));
        starts.sort_unstable();
        starts.dedup();
        self.prefetch(&starts[..starts.len().min(MOST_PREFETCHED)]);
    }

    /// What is worth prefetching next time, in order.
    pub fn used(&self, starts: &mut Vec<u64>) {
        let used = self
            .blocks
            .places
            .iter()
            .filter(|(_, (_, is_used))| *is_used);
        starts.clear();
        starts.extend(used.map(|(&start, _)| start).take(MOST_PREFETCHED));
        starts.sort_unstable();
    }

    /// Fills all of `buffer`.
    pub fn fill(&mut self, mut address: u64, mut buffer: &mut [u8]) -> Option<()> {
        for (start, bytes) in self.copied {
            let rest = bytes.get(address.wrapping_sub(*start) as usize..);
            if let Some(found) = rest.and_then(|rest| rest.get(..buffer.len())) {
                buffer.copy_from_slice(found);
                return Some(());
            }
        }
        while !buffer.is_empty() {
            let skipped = address as usize % BLOCK;
            let block = &self.block(address - skipped as u64)?[skipped..];
            let part = buffer.split_off_mut(..block.len().min(buffer.len()))?;
            part.copy_from_slice(&block[..part.len()]);
            address = address.wrapping_add(part.len() as u64);
        }
        Some(())
    }

    fn block(&mut self, start: u64) -> Option<&[u8]> {
        if let Some((_, place)) = self.latest.filter(|latest| latest.0 == start) {
            return self.blocks.bytes.get(place..place + BLOCK);
        }
        let count = self.blocks.count;
        let place = match self.blocks.places.get_mut(&start) {
            Some((place, is_used)) => {
                *is_used = true;
                *place
            }
            None if start == 0 || count >= MOST_BLOCKS => return None,
            None => {
                (self.memory.read(start, self.blocks.room(count, 1)) == BLOCK).then_some(())?;
                self.blocks.places.insert(start, (count * BLOCK, true));
                self.blocks.count += 1;
                count * BLOCK
            }
        };
        self.latest = Some((start, place));
        self.blocks.bytes.get(place..place + BLOCK)
    }

    fn array<const N: usize>(&mut self, base: u64, offset: u64) -> Option<[u8; N]> {
        let address = base.wrapping_add(offset);
        // A walk reads hundreds of words in a stop, and a copy of a known size needs no call.
        for (start, bytes) in self.copied {
            let rest = bytes.get(address.wrapping_sub(*start) as usize..);
            if let Some(found) = rest.and_then(<[u8]>::first_chunk) {
                return Some(*found);
            }
        }
        let (skipped, mut bytes) = (address as usize % BLOCK, [0; N]);
        match self.block(address - skipped as u64)?[skipped..].first_chunk() {
            Some(found) => Some(*found),
            None => self.fill(address, &mut bytes).map(|()| bytes),
        }
    }

    pub fn word(&mut self, base: u64, offset: u64) -> Option<u64> {
        self.array(base, offset).map(u64::from_le_bytes)
    }

    /// `None` for a null one too.
    pub fn pointer(&mut self, base: u64, offset: u64) -> Option<u64> {
        self.word(base, offset).filter(|&pointer| pointer != 0)
    }

    pub fn int(&mut self, base: u64, offset: u64) -> Option<i32> {
        self.array(base, offset).map(i32::from_le_bytes)
    }

    pub fn short(&mut self, base: u64, offset: u64) -> Option<u16> {
        self.array(base, offset).map(u16::from_le_bytes)
    }

    /// The caller bounds the length.
    pub fn bytes(&mut self, base: u64, offset: u64, length: usize) -> Option<Vec<u8>> {
        if length > 2 * BLOCK {
            return self.bytes_once(base, offset, length);
        }
        let mut bytes = vec![0; length];
        self.fill(base.wrapping_add(offset), &mut bytes)
            .map(|()| bytes)
    }

    /// Up to a null byte or `most` of them, safe to print.
    pub fn c_string(&mut self, address: u64, most: usize) -> Option<String> {
        self.byte(address, 0)?;
        let bytes = (0..most as u64).map_while(|at| self.byte(address, at).filter(|&it| it != 0));
        Some(printable_bytes(&Vec::from_iter(bytes)))
    }

    pub fn byte(&mut self, base: u64, offset: u64) -> Option<u8> {
        self.array(base, offset).map(u8::from_le_bytes)
    }

    /// For what won't be wanted again. The caller bounds the length.
    pub fn bytes_once(&mut self, base: u64, offset: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        (self.memory.read(base.wrapping_add(offset), &mut bytes) == length).then_some(bytes)
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        SPARE.set(std::mem::take(&mut self.blocks));
    }
}

impl Memory for Reader<'_> {
    fn word(&mut self, address: u64) -> Result<u64, StackEnd> {
        Reader::word(self, address, 0).ok_or(StackEnd::UnreadableStack)
    }

    fn code(&mut self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let length = self.memory.read(address, &mut bytes);
        bytes.truncate(length);
        bytes
    }
}

impl Blocks {
    fn room(&mut self, first: usize, count: usize) -> &mut [u8] {
        let end = (first + count) * BLOCK;
        self.bytes.resize(self.bytes.len().max(end), 0);
        &mut self.bytes[first * BLOCK..end]
    }
}
