//! How much of a stack is copied, with a walk that is scripted.

use super::{StackHints, StackReader, is_blind};
use crate::arch::{FP, RED_ZONE, SP};
use crate::model::Pid;
use crate::model::observation::{Memory, Prewalk, Prewalker, StackCopy};
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::model::runtime::{NativeCode, Segment};
use crate::sys::memory::ReadMemory;
use crate::sys::proc::KernelEntry;

const STACK: u64 = 0x10_0000;
const KB: u64 = 1024;

/// A megabyte of zeros from `STACK` on, with nothing below.
#[derive(Clone, Copy)]
struct Zeros;

impl ReadMemory for Zeros {
    fn bytes_in(self, _: Vec<u8>, address: u64, length: usize) -> Vec<u8> {
        let left = (2 * STACK).saturating_sub(address) as usize;
        vec![0; if address < STACK { 0 } else { length.min(left) }]
    }
}

/// Reads a word in each kilobyte up to this depth, and ends so. `None` has no tables.
struct Scripted(Option<(u64, StackEnd)>);

impl NativeCode for Scripted {}

impl Prewalker for Scripted {
    fn walk(
        &mut self,
        _: (Pid, u64),
        at: &Registers,
        _: &[Segment],
        memory: &mut dyn Memory,
    ) -> Option<Prewalk> {
        let ((depth, end), sp) = (self.0?, at.get(SP)?);
        (sp..sp + depth)
            .step_by(KB as usize)
            .for_each(|it| assert_eq!(memory.word(it), Ok(0)));
        Some(Prewalk {
            end,
            top: (end == StackEnd::Root).then_some(sp + depth),
            fingerprint: Some(depth),
        })
    }
}

fn at(sp: u64) -> Registers {
    let mut registers = Registers::at(1);
    registers.set(SP, Some(sp));
    registers
}

fn reader<'a>(hints: &'a mut StackHints, prewalker: &'a mut Scripted) -> StackReader<'a, Zeros> {
    StackReader {
        memory: Zeros,
        hints,
        prewalker,
        maps: (1, 1),
        runtime: None,
    }
}

fn reach(copy: &StackCopy, sp: u64) -> u64 {
    let ends = copy
        .pieces
        .iter()
        .map(|(start, bytes)| start + bytes.len() as u64);
    (ends.max().unwrap() - sp) / KB
}

#[test]
#[rustfmt::skip]
fn a_copy_is_as_long_as_what_is_known_of_the_stack_demands() {
    use StackEnd::*;
    let (sp, blind) = (STACK + 4 * KB, (64 * KB - RED_ZONE) / KB);
    // The known top, the walk and whether it is needed; then kilobytes copied, and if unchecked.
    for (what, top, walk, needs_walk, expected) in [
        ("small, with a known top", Some(3),   None,                              false, (3, true)),
        ("the same, but walked",    Some(3),   Some((2 * KB, Root)),              true,  (2, false)),
        ("too large to copy blind", Some(300), Some((300 * KB, Root)),            false, (300, false)),
        ("with no known top",       None,      Some((5 * KB, Root)),              false, (5, false)),
        ("with no tables yet",      None,      None,                              false, (blind, true)),
        ("lost in unknown code",    None,      Some((KB, BadReturnAddress)),      false, (blind, false)),
    ] {
        let (mut hints, mut prewalker) = (StackHints::default(), Scripted(walk));
        top.into_iter().for_each(|top| hints.note_first_sp(sp + top * KB));
        let copy = reader(&mut hints, &mut prewalker).copy_quickly(at(sp), needs_walk);
        assert_eq!((reach(&copy, sp), copy.is_unchecked), expected, "{what}");
        assert_eq!(is_blind(&copy), expected == (blind, true), "{what}");
        assert_eq!(hints.top().is_some(), top.is_some() || walk.is_some_and(|it| it.1 == Root));
    }
}

#[test]
fn a_red_zone_that_is_not_mapped_is_left_out() {
    let (mut hints, mut prewalker) = (StackHints::default(), Scripted(None));
    let (copy, _) = reader(&mut hints, &mut prewalker).copy(at(STACK));
    assert_eq!(copy.pieces[0].0, STACK);
}

#[test]
fn a_stops_registers_serve_again_only_at_its_place_and_for_its_frames() {
    let (mut hints, mut stopped) = (StackHints::default(), at(STACK + 4 * KB));
    stopped.set(FP, Some(77));
    let entry = |pc| KernelEntry {
        call: None,
        sp: STACK + 4 * KB,
        pc,
    };
    let walk = |depth| Scripted(Some((depth, StackEnd::Root)));
    reader(&mut hints, &mut walk(KB)).copy_and_remember(stopped, entry(1));
    for (pc, depth, fp) in [(1, KB, Some(77)), (2, KB, None), (1, 2 * KB, None)] {
        let copy = reader(&mut hints, &mut walk(depth)).copy_with_known_registers(&entry(pc));
        assert_eq!(copy.and_then(|copy| copy.registers.get(FP)), fp);
    }
}
