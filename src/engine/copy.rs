//! Copies what an unwinder will need: a process's mappings, and a thread's stack.

use super::Channel;
use super::job::Thread;
use crate::arch::{RED_ZONE, SP};
use crate::model::observation::{self, Observation, Region, Scout, Scouted, StackCopy, word_in};
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::sys::budget::Budget;
use crate::sys::clock::{self, MILLISECOND, SECOND};
use crate::sys::maps;
use crate::sys::memory::{MemoryFile, Remote};
use crate::sys::proc::{Entry, Task};

/// Up to this much is copied in one read, without looking at it.
pub const LARGEST_PLAIN_COPY: u64 = 32 << 10;
/// What is copied when a walk isn't possible yet.
const BLIND_COPY: usize = 64 << 10;
const SMALLEST_READ: usize = 8 << 10;
const LARGEST_READ: usize = 128 << 10;
const MOST_TAUGHT: usize = 4;
/// What a root frame may keep above its sp.
pub const ROOT_FRAME: u64 = 256;

/// What the engine knows of one process's memory.
#[derive(Default)]
pub struct Memory {
    pub regions: Vec<Region>,
    /// The recorder has yet to be told of `regions`.
    pub is_unannounced: bool,
    /// The mappings may have changed.
    pub is_stale: bool,
    /// Its stacks can lead outside the stretch from sp to the top.
    pub needs_walks: bool,
    /// Until then, its mappings are expected to be replaced at any moment.
    unloads_until: u64,
    version: u64,
    file: Option<MemoryFile>,
}

/// The registers that a stop gave at one place where a thread blocks. They serve again as long as
/// they lead through the same frames.
pub struct Taught {
    entry: Entry,
    registers: Registers,
    fingerprint: u64,
}

pub struct Copier {
    scout: Box<dyn Scout>,
    versions: u64,
    maps_budget: Budget,
}

impl Memory {
    pub fn remote(&self, task: Task) -> Remote<'_> {
        Remote {
            tid: task.tid,
            fallback: self.file.as_ref(),
        }
    }

    pub fn has_code_at(&self, pc: u64) -> bool {
        let at = (self.regions).partition_point(|region| region.range.end <= pc);
        (self.regions.get(at)).is_some_and(|region| region.range.contains(&pc))
    }

    /// Only mappings that are read while a thread stands still can then be trusted for it.
    pub fn is_unloading_code(&self) -> bool {
        self.unloads_until != 0 && clock::now() < self.unloads_until
    }

    fn read_maps(&mut self, task: Task) {
        self.is_stale = false;
        let regions = maps::executable(task).unwrap_or_default();
        if !regions.is_empty() && regions != self.regions {
            let is_gone = |old: &Region| {
                old.inode != 0
                    && !regions
                        .iter()
                        .any(|new| (new.inode, new.range.start) == (old.inode, old.range.start))
            };
            if self.regions.iter().any(is_gone) {
                self.unloads_until = clock::now() + SECOND;
            }
            (self.regions, self.is_unannounced) = (regions, true);
        }
    }
}

impl Copier {
    pub fn new(scout: Box<dyn Scout>) -> Self {
        Self {
            scout,
            versions: 0,
            maps_budget: Budget::new(100, 20 * MILLISECOND),
        }
    }

    /// Brings the recorder's idea of the mappings up to date. Returns whether that took any time.
    pub fn update_maps(&mut self, memory: &mut Memory, task: Task, channel: &Channel) -> bool {
        let mut has_worked = memory.version == 0;
        if memory.version == 0 {
            memory.file = MemoryFile::open(task);
        }
        if memory.regions.is_empty() || memory.is_stale && memory.is_unloading_code() {
            memory.read_maps(task);
        } else if memory.is_stale {
            has_worked |= self.maps_budget.spend(|| memory.read_maps(task)).is_some();
        }
        if std::mem::take(&mut memory.is_unannounced) {
            self.versions += 1;
            memory.version = self.versions;
            channel.send(Observation::Maps {
                pid: task.pid,
                tid: task.tid,
                version: memory.version,
                regions: memory.regions.clone(),
            });
        }
        has_worked
    }

    /// For a thread that is waiting to be released: as fast as can be.
    pub fn copy_quickly(
        &mut self,
        memory: &Memory,
        thread: &mut Thread,
        at: Registers,
    ) -> StackCopy {
        let mut pages = Pages::new(memory, thread, &at);
        if pages.pieces.is_empty() || memory.needs_walks {
            return self.walk(memory, thread, at, pages).0;
        }
        let mut copy = StackCopy::new(at, std::mem::take(&mut pages.pieces));
        copy.is_unchecked = true;
        copy
    }

    /// Also says how far the copy can be unwound, if that can be told yet.
    pub fn copy(
        &mut self,
        memory: &Memory,
        thread: &mut Thread,
        at: Registers,
    ) -> (StackCopy, Option<Scouted>) {
        self.walk(memory, thread, at, Pages::new(memory, thread, &at))
    }

    /// Copies with the registers of an earlier stop at this place, if they still fit.
    pub fn copy_as_taught(
        &mut self,
        memory: &Memory,
        thread: &mut Thread,
        entry: &Entry,
    ) -> Option<StackCopy> {
        let is_here = |taught: &&Taught| (taught.entry.sp, taught.entry.pc) == (entry.sp, entry.pc);
        let candidates = thread.taught.iter().filter(is_here);
        let candidates: Vec<_> = candidates.map(|t| (t.registers, t.fingerprint)).collect();
        candidates.into_iter().find_map(|(registers, fingerprint)| {
            let (copy, scouted) = self.copy(memory, thread, registers);
            (scouted?.fingerprint? == fingerprint).then_some(copy)
        })
    }

    /// Copies the stack of a blocked thread that has been stopped for its registers.
    pub fn copy_and_learn(
        &mut self,
        memory: &Memory,
        thread: &mut Thread,
        registers: Registers,
        entry: Entry,
    ) -> StackCopy {
        let (copy, scouted) = self.copy(memory, thread, registers);
        if let Some(fingerprint) = scouted.and_then(|scouted| scouted.fingerprint) {
            thread.taught.truncate(MOST_TAUGHT - 1);
            let taught = Taught {
                entry,
                registers,
                fingerprint,
            };
            thread.taught.insert(0, taught);
        }
        copy
    }

    fn walk(
        &mut self,
        memory: &Memory,
        thread: &mut Thread,
        at: Registers,
        mut pages: Pages,
    ) -> (StackCopy, Option<Scouted>) {
        let maps = (thread.task.pid, memory.version);
        let scouted = self.scout.walk(maps, &at, &mut pages);
        let sp = at.get(SP).unwrap_or(0);
        if let Some(top) = scouted.and_then(|scouted| scouted.top) {
            let top = top.saturating_add(ROOT_FRAME);
            thread.top.get_or_insert(top);
            for (start, bytes) in &mut pages.pieces {
                bytes.truncate(top.saturating_sub(*start) as usize);
                bytes.shrink_to_fit();
            }
        }
        // The recorder may get further, with newer mappings or tables.
        let is_lost = |end| matches!(end, StackEnd::BadReturnAddress | StackEnd::UnknownCode);
        if scouted.is_none_or(|scouted| is_lost(scouted.end)) {
            pages.read(sp.saturating_sub(RED_ZONE), BLIND_COPY);
        }
        let mut copy = StackCopy::new(at, pages.pieces);
        copy.is_unchecked = scouted.is_none();
        (copy, scouted)
    }
}

/// Reads a stack piece by piece, as a walk touches it.
struct Pages<'a> {
    remote: Remote<'a>,
    pieces: Vec<(u64, Vec<u8>)>,
}

impl<'a> Pages<'a> {
    /// Starts with the whole stack, if that is known to be small.
    fn new(memory: &'a Memory, thread: &Thread, registers: &Registers) -> Self {
        let mut pages = Self {
            remote: memory.remote(thread.task),
            pieces: Vec::new(),
        };
        let start = registers.get(SP).unwrap_or(0).saturating_sub(RED_ZONE);
        if let Some(length @ 1..=LARGEST_PLAIN_COPY) = thread.top.and_then(|t| t.checked_sub(start))
        {
            pages.read(start, length as usize);
        }
        pages
    }

    fn read(&mut self, start: u64, length: usize) {
        let mut piece = (start, self.remote.bytes(start, length));
        // The red zone may reach into a page that isn't there.
        let skipped = start.wrapping_neg() % 4096;
        if piece.1.is_empty() && skipped != 0 && (0..=RED_ZONE).contains(&skipped) {
            piece = (start + skipped, self.remote.bytes(start + skipped, length));
        }
        if !piece.1.is_empty() {
            self.pieces.push(piece);
        }
    }
}

impl observation::Memory for Pages<'_> {
    fn word(&mut self, address: u64) -> Result<u64, StackEnd> {
        let find = |pages: &Self| pages.pieces.iter().rev().find_map(|p| word_in(p, address));
        if let Some(word) = find(self) {
            return Ok(word);
        }
        // A walk that runs off the end of a piece is likely to go much further.
        let length = match self.pieces.last() {
            Some((start, bytes)) if address.wrapping_sub(*start) < bytes.len() as u64 + 4096 => {
                (bytes.len() * 2).clamp(SMALLEST_READ, LARGEST_READ)
            }
            _ => SMALLEST_READ,
        };
        self.read(address.saturating_sub(RED_ZONE), length);
        find(self).ok_or(StackEnd::UnreadableStack)
    }

    fn code(&mut self, address: u64, length: usize) -> Vec<u8> {
        self.remote.bytes(address, length)
    }
}
