//! Copies as much of a thread's stack as unwinding it will need.

use crate::arch::{RED_ZONE, SP};
use crate::model::Pid;
use crate::model::observation::{Memory, Prewalk, Prewalker, StackCopy, word_in};
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::model::runtime::RuntimeStack;
use crate::runtime::{Instance, Standstill};
use crate::sys::memory::{ReadMemory, Remote};
use crate::sys::proc::{KernelEntry, Stat};

/// Up to this much is copied in one read, without looking at it.
const LARGEST_PLAIN_COPY: u64 = 32 << 10;
/// The same with a runtime, whose frames take longer to walk than to copy.
const LARGEST_RUNTIME_COPY: u64 = 512 << 10;
/// What is copied when a walk isn't possible yet.
const BLIND_COPY: usize = 64 << 10;
const SMALLEST_READ: usize = 8 << 10;
const LARGEST_READ: usize = 128 << 10;
const MOST_KNOWN: usize = 4;
/// What a root frame may keep above its sp.
const ROOT_FRAME: u64 = 256;

/// What is known of one thread's memory.
#[derive(Default)]
pub struct StackHints {
    /// Nothing above this address belongs to its usual stack.
    top: Option<u64>,
    known: Vec<KnownRegisters>,
    /// Its page faults and the size of its address space.
    footprint: (u64, u64),
    /// For the next copy, which is likely to be about as long as the last.
    buffer: Vec<u8>,
    last_length: usize,
}

/// The registers that a stop gave at one place where a thread blocks. They serve again as long as
/// they lead through the same frames.
struct KnownRegisters {
    entry: KernelEntry,
    registers: Registers,
    fingerprint: u64,
}

/// Copies one thread's stack.
pub struct StackReader<'a, M> {
    pub memory: M,
    pub hints: &'a mut StackHints,
    pub prewalker: &'a mut dyn Prewalker,
    /// The process, and the version of its mappings.
    pub maps: (Pid, u64),
    pub runtime: Option<RuntimeReader<'a>>,
}

/// A process's runtime, with the thread's id as that knows it.
pub struct RuntimeReader<'a> {
    pub instance: &'a mut dyn Instance,
    pub tid: Pid,
    pub is_leader: bool,
    pub memory: Remote<'a>,
}

impl StackHints {
    pub fn top(&self) -> Option<u64> {
        self.top
    }

    pub fn note_first_sp(&mut self, sp: u64) {
        self.top = Some(sp.saturating_add(ROOT_FRAME));
    }

    /// Called before a stop, so that no heap has to grow during it.
    pub fn prepare_buffer(&mut self) {
        // Zeros would not touch the pages.
        self.buffer.resize(self.last_length, 1);
    }

    /// Whether the thread may have loaded code since it was last asked, which leaves traces here.
    pub fn may_have_mapped(&mut self, stat: &Stat, has_run: bool) -> bool {
        let footprint = (stat.faults, stat.virtual_size);
        let before = std::mem::replace(&mut self.footprint, footprint);
        before != footprint && (has_run || before != (0, 0))
    }
}

/// Whether a copy was made for want of a table, which the recorder loads when it sees the copy.
pub fn is_blind(copy: &StackCopy) -> bool {
    copy.is_unchecked && copy.runtime.is_none() && copy.size() as u64 > LARGEST_PLAIN_COPY
}

impl<M: ReadMemory> StackReader<'_, M> {
    /// For a thread that is waiting to be released: as fast as can be. A stack that `needs_walk`
    /// can lead outside the stretch from sp to the top.
    pub fn copy_quickly(&mut self, at: Registers, needs_walk: bool) -> StackCopy {
        let mut pages = self.first_pages(&at);
        if pages.pieces.is_empty() || needs_walk {
            return self.walk(at, pages).0;
        }
        let runtime = self.read_runtime(&at, &mut pages);
        let mut copy = StackCopy::new(at, pages.pieces);
        (copy.runtime, copy.is_unchecked) = (runtime, true);
        copy
    }

    /// Also says how far the copy can be unwound, if that can be told yet.
    pub fn copy(&mut self, at: Registers) -> (StackCopy, Option<Prewalk>) {
        let pages = self.first_pages(&at);
        self.walk(at, pages)
    }

    /// Copies with the registers of an earlier stop at this place, if they still fit.
    pub fn copy_with_known_registers(&mut self, entry: &KernelEntry) -> Option<StackCopy> {
        let candidates = self.hints.known.iter();
        let candidates = candidates.filter(|known| known.entry.is_at_same_place(entry));
        let candidates: Vec<_> = candidates
            .map(|it| (it.registers, it.fingerprint))
            .collect();
        candidates.into_iter().find_map(|(registers, fingerprint)| {
            let (copy, prewalk) = self.copy(registers);
            (prewalk?.fingerprint? == fingerprint).then_some(copy)
        })
    }

    /// Copies the stack of a blocked thread that has been stopped for its registers.
    pub fn copy_and_remember(&mut self, registers: Registers, entry: KernelEntry) -> StackCopy {
        let (copy, prewalk) = self.copy(registers);
        if let Some(fingerprint) = prewalk.and_then(|prewalk| prewalk.fingerprint) {
            self.hints.known.truncate(MOST_KNOWN - 1);
            let known = KnownRegisters {
                entry,
                registers,
                fingerprint,
            };
            self.hints.known.insert(0, known);
        }
        copy
    }

    /// The whole stack, if that is known to be small.
    fn first_pages(&mut self, at: &Registers) -> Pages<M> {
        let mut pages = Pages {
            memory: self.memory,
            buffer: std::mem::take(&mut self.hints.buffer),
            pieces: Vec::with_capacity(1),
        };
        let start = at.get(SP).unwrap_or(0).saturating_sub(RED_ZONE);
        let most = if self.runtime.is_some() {
            LARGEST_RUNTIME_COPY
        } else {
            LARGEST_PLAIN_COPY
        };
        let length = self.hints.top.and_then(|top| top.checked_sub(start));
        if let Some(length) = length.filter(|it| (1..=most).contains(it)) {
            self.hints.last_length = length as usize;
            pages.read(start, length as usize);
        }
        pages
    }

    fn read_runtime(&mut self, at: &Registers, pages: &mut Pages<M>) -> Option<RuntimeStack> {
        let runtime = self.runtime.as_mut()?;
        if pages.pieces.is_empty() {
            pages.read(at.get(SP)?.saturating_sub(RED_ZONE), 2 * SMALLEST_READ);
        }
        self.prewalker.choose(self.maps.0);
        runtime.instance.stack(Standstill {
            tid: runtime.tid,
            is_leader: runtime.is_leader,
            registers: at,
            copied: &pages.pieces,
            memory: &runtime.memory,
            native: self.prewalker,
        })
    }

    fn walk(&mut self, at: Registers, mut pages: Pages<M>) -> (StackCopy, Option<Prewalk>) {
        let runtime = self.read_runtime(&at, &mut pages);
        let segments = runtime.as_ref().map_or(&[][..], |it| &it.segments);
        let prewalk = self.prewalker.walk(self.maps, &at, segments, &mut pages);
        let sp = at.get(SP).unwrap_or(0);
        if let Some(top) = prewalk.and_then(|prewalk| prewalk.top) {
            let top = top.saturating_add(ROOT_FRAME);
            self.hints.top.get_or_insert(top);
            for (start, bytes) in &mut pages.pieces {
                bytes.truncate(top.saturating_sub(*start) as usize);
                bytes.shrink_to_fit();
            }
        }
        // The recorder may get further, with newer mappings or tables.
        let is_lost = |end| matches!(end, StackEnd::BadReturnAddress | StackEnd::UnknownCode);
        if prewalk.is_none_or(|prewalk| is_lost(prewalk.end)) {
            pages.read(sp.saturating_sub(RED_ZONE), BLIND_COPY);
            let outermost = segments.last().and_then(|it| it.caller.ok()?.get(SP));
            outermost
                .into_iter()
                .for_each(|sp| pages.read(sp, 2 * SMALLEST_READ));
        }
        let mut copy = StackCopy::new(at, pages.pieces);
        (copy.runtime, copy.is_unchecked) = (runtime, prewalk.is_none());
        (copy, prewalk)
    }
}

/// Reads a stack piece by piece, as a walk touches it.
struct Pages<M> {
    memory: M,
    /// For the first piece.
    buffer: Vec<u8>,
    pieces: Vec<(u64, Vec<u8>)>,
}

impl<M: ReadMemory> Pages<M> {
    fn read(&mut self, start: u64, length: usize) {
        let buffer = std::mem::take(&mut self.buffer);
        let mut piece = (start, self.memory.bytes_in(buffer, start, length));
        // The red zone may reach into a page that isn't there.
        let skipped = start.wrapping_neg() % 4096;
        if piece.1.is_empty() && skipped != 0 && (0..=RED_ZONE).contains(&skipped) {
            piece = (
                start + skipped,
                self.memory.bytes_in(piece.1, start + skipped, length),
            );
        }
        if !piece.1.is_empty() {
            self.pieces.push(piece);
        }
    }
}

impl<M: ReadMemory> Memory for Pages<M> {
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
        self.memory.bytes_in(Vec::new(), address, length)
    }
}
