//! What arm64 machine code says about its frames.

use std::ops::Range;

use super::rule::{Cfa, Rule, Saved};
use super::site::{Place, Plan};
use super::{CallSite, ReadCode};
use crate::arch::{FP, RETURN_ADDRESS, SP};

use crate::model::registers::Registers;

const SVC: u32 = 0xd400_0001;
const RET: u32 = 0xd65f_03c0;
/// `mov x8, #SYS_rt_sigreturn`
const SIGNAL_RETURN: u32 = 0xd280_1168;
const MOST_INSTRUCTIONS: usize = 256;
const LARGEST_FUNCTION: u64 = 64 << 10;

fn instructions(address: u64, count: usize, read: &mut ReadCode) -> Vec<u32> {
    let bytes = read(address, count * 4);
    let words = bytes.as_chunks().0.iter();
    words.copied().map(u32::from_le_bytes).collect()
}

/// The return address is still in the link register, and sp is `depth` below the caller's.
fn leaf(depth: i64) -> Rule {
    Rule::new(SP, depth, Saved::In(RETURN_ADDRESS), Vec::new())
}

pub(super) fn plan_without_table(place: Place, plt: Option<u64>, read: &mut ReadCode) -> Plan {
    /// `stp x16, x30, [sp, #-16]!`, which only the first stub, for lazy binding, has.
    const LAZY_PUSH: u32 = 0xa9bf_7bf0;
    if let Some(rule) = signal_rule(place, read) {
        return Plan::Known(rule);
    }
    match plt {
        Some(start) => {
            let done = (place.pc - start) as usize / 4;
            let has_pushed = done < 8 && instructions(start, done, read).contains(&LAZY_PUSH);
            Plan::Known(leaf(if has_pushed { 16 } else { 0 }))
        }
        None => Plan::Guess(rule_from_code_ahead(place, read)),
    }
}

/// Follows the code to its return, or to the prologue's saving of the link register.
fn rule_from_code_ahead(place: Place, read: &mut ReadCode) -> Option<Rule> {
    // A call has overwritten the link register.
    let in_link = |depth| (!place.is_return).then(|| leaf(depth));
    let (mut depth, mut pc, mut record) = (0, place.pc, None::<i64>);
    for _ in 0..MOST_INSTRUCTIONS {
        let word = *instructions(pc, 1, read).first()?;
        let moves_link = word & 31 == 30 || word >> 10 & 31 == 30;
        match word {
            RET | 0xd65f_0bff | 0xd65f_0fff if depth >= 0 => {
                let Some(at) = record.map(|record| record - depth) else {
                    return in_link(depth);
                };
                let saved = vec![(FP, Saved::At(at))];
                return Some(Rule::new(SP, depth, Saved::At(at + 8), saved));
            }
            // `ldp x29, x30, [sp], #N`
            _ if word & 0xffc0_7fff == 0xa8c0_7bfd => {
                record = Some(depth);
                depth += pair_offset(word);
            }
            // A tail call has led into another function.
            _ if record.is_some() && (moves_link || word >> 26 == 0b00_0101) => return None,
            // `stp x29, x30, [sp, #-N]!`
            _ if word & 0xffc0_7fff == 0xa980_7bfd => return in_link(0),
            // `mov x29, sp` follows that, so the frame pointer is still the caller's.
            0x9100_03fd => {
                let before = *instructions(pc.wrapping_sub(4), 1, read).first()?;
                return in_link(-pair_offset(before))
                    .filter(|_| before & 0xffc0_7fff == 0xa980_7bfd);
            }
            // A load of the link register.
            _ if word & 0x0a40_0000 == 0x0840_0000 && moves_link => return None,
            // `b`
            _ if word >> 26 == 0b00_0101 => pc = pc.wrapping_add_signed(branch_distance(word) - 4),
            // Calls and indirect jumps.
            _ if word >> 26 == 0b10_0101 || word >> 25 == 0b110_1011 => return None,
            _ => depth -= lowers_sp(word)?,
        }
        pc = pc.wrapping_add(4);
    }
    None
}

/// The way out of a signal trampoline, if this is one.
pub(super) fn signal_rule(place: Place, read: &mut ReadCode) -> Option<Rule> {
    let behind: &[u64] = if place.is_return { &[0] } else { &[0, 4, 8] };
    let mut starts = behind.iter().map(|&by| place.pc.wrapping_sub(by));
    let is_trampoline = starts.any(|at| instructions(at, 2, read) == [SIGNAL_RETURN, SVC]);
    // After the `siginfo_t`, x0 is 184 bytes into the `ucontext_t`.
    is_trampoline.then(|| Rule::signal(128 + 184, 0..=SP))
}

/// For a Go function with a frame of `delta` bytes. It keeps its return address at sp, and its
/// caller's frame pointer just below.
pub(super) fn go_rule(delta: i64) -> Rule {
    let bottom = delta.wrapping_neg();
    let saved = vec![(FP, Saved::At(bottom.wrapping_sub(8)))];
    match delta {
        0 => leaf(0),
        _ => Rule::new(SP, delta, Saved::At(bottom), saved),
    }
}

/// A frame record may lie anywhere in its frame, so a step along the frame pointer gives only the
/// least that the caller's sp can be. The caller's own record says what it is.
pub(super) fn sp_after_blind_step(rule: &Rule, frame: &Registers) -> Option<u64> {
    let (Cfa::Register(SP, size), Saved::At(link)) = (&rule.cfa, &rule.return_address) else {
        return None;
    };
    let record = link.checked_sub(8)?;
    let has_record = rule.saved.contains(&(FP, Saved::At(record)));
    let sp = (frame.get(FP)?).checked_sub_signed(size.checked_add(record)?)?;
    (has_record && sp >= frame.get(SP)?).then_some(sp)
}

/// Tables here describe `clone` to its end.
pub(super) fn is_new_thread(_: &Registers, _: bool, _: &mut ReadCode) -> bool {
    false
}

/// Whether the code is the end of a Boost coroutine: `ret x30` before it, and `_exit(0)`.
pub(super) fn only_exits(pc: u64, read: &mut ReadCode) -> bool {
    matches!(instructions(pc.wrapping_sub(4), 3, read)[..], [0xd65f_03c0, 0xd280_0000, call] if call >> 26 == 0b10_0101)
}

pub(super) fn call_before(pc: u64, read: &mut ReadCode) -> CallSite {
    match instructions(pc.wrapping_sub(4), 1, read)[..] {
        [word] if word >> 26 == 0b10_0101 => CallSite::Direct(branch_distance(word) - 4),
        // `blr`, with or without authentication.
        [word] if word & 0xfeff_f000 == 0xd63f_0000 => CallSite::Indirect,
        _ => CallSite::NotACall,
    }
}

/// How far the frame pointer is above sp once the prologue is over, unless sp moves again.
pub(super) fn frame_height(function: Range<u64>, pc: u64, read: &mut ReadCode) -> Option<u64> {
    let length = function.end.checked_sub(function.start)?;
    let count = (length <= LARGEST_FUNCTION).then_some(length as usize / 4)?;
    let (mut height, mut in_prologue) = (None, true);
    let addresses = (function.start..).step_by(4);
    for (address, word) in addresses.zip(instructions(function.start, count, read)) {
        let lowered = lowers_sp(word)?;
        let is_branch = word >> 26 & 7 == 0b101 && word >> 24 != 0xd5;
        if word & 0xff80_03ff == 0x9100_03fd && height.is_none() {
            // `add x29, sp, #N`
            height = Some(immediate(word));
        } else if height.is_some() && (is_branch || address >= pc) {
            in_prologue = false;
        } else if lowered > 0 {
            height = height.map(|height| height + lowered);
            in_prologue.then_some(())?;
        }
    }
    u64::try_from(height?).ok()
}

/// By how much an instruction lowers sp; `None` if the code doesn't say.
fn lowers_sp(word: u32) -> Option<i64> {
    let (to, base) = (word & 31, word >> 5 & 31);
    match word {
        // `add` and `sub` of a constant.
        _ if word & 0xbf80_0000 == 0x9100_0000 && to == 31 => {
            let sign = if word >> 30 & 1 == 1 { 1 } else { -1 };
            (base == 31).then(|| sign * immediate(word))
        }
        // `add` and `sub` of a register, and `and` of a constant.
        _ if word & 0xbfe0_001f == 0x8b20_001f || word & 0xff80_001f == 0x9200_001f => None,
        // A pair, or one register, loaded or stored with write-back.
        _ if word & 0x3a80_0000 == 0x2880_0000 && base == 31 => Some(-pair_offset(word)),
        _ if word & 0x3b20_0400 == 0x3800_0400 && base == 31 => {
            Some(-i64::from((word << 11) as i32 >> 23))
        }
        _ => Some(0),
    }
}

fn immediate(word: u32) -> i64 {
    i64::from(word >> 10 & 0xfff) << (12 * (word >> 22 & 1))
}

fn pair_offset(word: u32) -> i64 {
    let is_vector = word >> 26 & 1 == 1;
    let scale = 2 + if is_vector { word >> 30 } else { word >> 31 };
    i64::from((word << 10) as i32 >> 25) << scale
}

fn branch_distance(word: u32) -> i64 {
    i64::from((word << 6) as i32 >> 4)
}
