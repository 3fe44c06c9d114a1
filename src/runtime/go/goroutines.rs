//! Reads each goroutine while the program runs on. A stack counts only if its goroutine was parked at the
//! same place, on the same memory, before and after it was copied.

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::discover::Scheduler;
use crate::binary::bytes::{u32_at, u64_at};
use crate::binary::{GoFrame, GoTable};
use crate::model::record::StackEnd;
use crate::model::runtime::{MOST_FRAMES, SuspendedTask};
use crate::runtime::ProcessMemory;
use crate::sys::clock;

const RUNNABLE: u32 = 1;
const RUNNING: u32 = 2;
const IN_SYSTEM_CALL: u32 = 3;
const WAITING: u32 = 4;
const PREEMPTED: u32 = 9;
const LEAKED: u32 = 10;
/// Those of a goroutine that has yet to start, or has ended.
const UNUSED: [u32; 3] = [0, 6, 11];
/// Added to a status while the collector reads the stack.
const SCANNED: u32 = 0x1000;
const BATCH: usize = 256;
const LARGEST_COPY: u64 = 256 << 10;
/// Of all the stacks together.
const MOST_COPIED: u64 = 8 << 30;
const ATTEMPTS: usize = 3;

/// What is needed of a `g`.
#[derive(Clone, Copy, PartialEq)]
struct Goroutine {
    id: u64,
    status: u32,
    reason: u8,
    sp: u64,
    pc: u64,
    stack_end: u64,
    wait_since: u64,
    creator: u64,
}

/// What the goroutines of one group have in common: frames and their end, status, reason and creator.
type Likeness = ((Vec<u64>, StackEnd), u32, u8, u64);

struct Grouper<'a> {
    at: &'a Scheduler,
    memory: &'a dyn ProcessMemory,
    table: &'a GoTable,
    bias: u64,
    room: u64,
    frames: FxHashMap<u64, Option<GoFrame>>,
    /// The first of each, how many there are, and the earliest start of a wait that is known.
    groups: IndexMap<Likeness, (u64, u32, u64), FxBuildHasher>,
}

pub fn grouped(
    at: &Scheduler,
    (table, bias): (&GoTable, u64),
    memory: &dyn ProcessMemory,
) -> Vec<SuspendedTask> {
    let mut grouper = Grouper {
        at,
        memory,
        table,
        bias,
        room: MOST_COPIED,
        frames: FxHashMap::default(),
        groups: IndexMap::default(),
    };
    let array = memory
        .read_each(&[(at.all.0, 8 * at.all.1 as usize)])
        .concat();
    for batch in array.as_chunks().0.chunks(BATCH) {
        let mut left = Vec::from_iter(batch.iter().copied().map(u64::from_le_bytes));
        (1..=ATTEMPTS).for_each(|attempt| left = grouper.add(&left, attempt == ATTEMPTS));
    }
    let now = clock::now();
    let task = |(((addresses, end), status, reason, creator), (id, count, since)): (
        Likeness,
        (u64, u32, u64),
    )| SuspendedTask {
        name: id.to_string(),
        awaits: match status {
            RUNNING => "running".to_owned(),
            IN_SYSTEM_CALL => "syscall".to_owned(),
            RUNNABLE | PREEMPTED => "runnable".to_owned(),
            _ => (at
                .reasons
                .get(usize::from(reason))
                .filter(|it| !it.is_empty())
                .cloned())
            .unwrap_or("waiting".to_owned()),
        },
        frames: Vec::new(),
        addresses,
        end,
        count,
        waited_ns: now.saturating_sub(since),
        creator: creator.checked_sub(1),
    };
    grouper.groups.into_iter().map(task).collect()
}

impl Grouper<'_> {
    /// Returns those that were on the move.
    fn add(&mut self, addresses: &[u64], is_last: bool) -> Vec<u64> {
        let before = self.read(addresses);
        let copied = |it: &Option<Goroutine>| match it.filter(Goroutine::is_parked) {
            Some(it) => {
                let length = it
                    .stack_end
                    .saturating_sub(it.sp)
                    .min(LARGEST_COPY.min(self.room));
                self.room -= length;
                (it.sp, length as usize)
            }
            None => (0, 0),
        };
        let ranges = Vec::from_iter(before.iter().map(copied));
        let stacks = self.memory.read_each(&ranges);
        let mut moving = Vec::new();
        for (((&address, before), stack), after) in addresses
            .iter()
            .zip(before)
            .zip(stacks)
            .zip(self.read(addresses))
        {
            let Some(it) = before.filter(|it| !UNUSED.contains(&it.status)) else {
                continue;
            };
            let frames = match it.is_parked() && before == after {
                true => self.walk(&it, &stack),
                // Its stack is among the threads'.
                false if is_last => (Vec::new(), StackEnd::Root),
                false => {
                    moving.push(address);
                    continue;
                }
            };
            let status = if frames.0.is_empty() {
                RUNNING
            } else {
                it.status
            };
            let is_waiting = matches!(status, WAITING | LEAKED);
            let likeness = (
                frames,
                status,
                if is_waiting { it.reason } else { 0 },
                it.creator,
            );
            let (_, count, since) = self.groups.entry(likeness).or_insert((it.id, 0, u64::MAX));
            *count += 1;
            if it.wait_since != 0 && (is_waiting || status == IN_SYSTEM_CALL) {
                *since = it.wait_since.min(*since);
            }
        }
        moving
    }

    fn read(&self, addresses: &[u64]) -> Vec<Option<Goroutine>> {
        let at = self.at;
        let parse = |bytes: Vec<u8>| {
            let word = |offset: u64| u64_at(&bytes, offset as usize);
            let status = u32_at(&bytes, at.status as usize)? & !SCANNED;
            let [sp, pc] = if status == IN_SYSTEM_CALL {
                [at.call_sp, at.call_pc]
            } else {
                [at.saved, at.saved + 8]
            };
            Some(Goroutine {
                id: word(at.id)?,
                status,
                reason: *bytes.get(at.wait_reason as usize)?,
                sp: word(sp)?,
                pc: word(pc)?,
                stack_end: word(at.stack + 8)?,
                wait_since: word(at.wait_since)?,
                // The runtime itself starts the main goroutine.
                creator: if word(at.id)? == 1 {
                    0
                } else {
                    word(at.creator)?
                },
            })
        };
        let ranges = Vec::from_iter(addresses.iter().map(|&it| (it, at.size)));
        self.memory
            .read_each(&ranges)
            .into_iter()
            .map(parse)
            .collect()
    }

    /// An address inside each instruction that is executing, innermost first.
    fn walk(&mut self, goroutine: &Goroutine, stack: &[u8]) -> (Vec<u64>, StackEnd) {
        let (mut addresses, mut pc, mut depth) = (Vec::new(), goroutine.pc, 0);
        // One that has yet to run is at its function's first instruction.
        let is_new = self
            .frame(pc)
            .is_some_and(|it| it.entry.wrapping_add(self.bias) == pc);
        let end = loop {
            let address = pc.wrapping_sub(u64::from(!is_new || !addresses.is_empty()));
            addresses.push(address);
            let Some(frame) = self.frame(address) else {
                break StackEnd::NoUnwindInfo;
            };
            let size = frame.sp_delta as usize;
            let (slot, size) = if cfg!(target_arch = "x86_64") {
                (depth + size, size + 8)
            } else {
                (depth, size)
            };
            match u64_at(stack, slot) {
                _ if frame.is_root || is_new => break StackEnd::Root,
                _ if addresses.len() == MOST_FRAMES => break StackEnd::Truncated,
                _ if size == 0 => break StackEnd::UnknownRegister,
                Some(caller) => (pc, depth) = (caller, depth + size),
                None => break StackEnd::StackNotCopied,
            }
        };
        (addresses, end)
    }

    fn frame(&mut self, address: u64) -> Option<GoFrame> {
        let linked = address.wrapping_sub(self.bias);
        *self
            .frames
            .entry(address)
            .or_insert_with(|| self.table.frame(linked))
    }
}

impl Goroutine {
    fn is_parked(&self) -> bool {
        matches!(
            self.status,
            RUNNABLE | IN_SYSTEM_CALL | WAITING | PREEMPTED | LEAKED
        )
    }
}
