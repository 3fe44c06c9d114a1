//! What x86-64 machine code says about its frames.

mod epilogue;
mod prologue;

pub(super) use prologue::frame_height;

use super::rule::{Rule, Saved};
use super::site::{Place, Plan};
use super::{CallSite, ReadCode};
use crate::arch::{CALL_INSTRUCTION, CALL_RESULT, FP, SP};

use crate::model::registers::Registers;

/// `mov $SYS_rt_sigreturn, %rax` or `%eax`, then `syscall`.
const SIGNAL_RETURNS: [&[u8]; 2] = [b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", b"\xb8\x0f\0\0\0\x0f\x05"];

pub(super) fn plan_without_table(place: Place, plt: Option<u64>, read: &mut ReadCode) -> Plan {
    if let Some(rule) = signal_rule(place, read) {
        return Plan::Known(rule);
    }
    match plt.and_then(|start| plt_depth(start, place.pc, read)) {
        Some(depth) => Plan::Known(Rule::new(SP, depth + 8, Saved::At(-8), Vec::new())),
        None => epilogue::plan(place.pc, read),
    }
}

/// Whether the code ends the program: a few instructions with a call in them, and then `hlt`. So
/// does the code to which a coroutine of `makecontext` or Boost returns.
pub(super) fn only_exits(pc: u64, read: &mut ReadCode) -> bool {
    use iced_x86::{Decoder, FlowControl::*, Mnemonic};
    let (code, mut follows_call) = (read(pc, 64), false);
    for instruction in Decoder::new(64, &code, 0) {
        match instruction.flow_control() {
            _ if instruction.mnemonic() == Mnemonic::Hlt => return follows_call,
            flow @ (Next | Call | IndirectCall | ConditionalBranch) => {
                follows_call = matches!(flow, Call | IndirectCall)
            }
            _ => break,
        }
    }
    false
}

/// The way out of a signal trampoline, if this is one.
pub(super) fn signal_rule(place: Place, read: &mut ReadCode) -> Option<Rule> {
    let is_trampoline = SIGNAL_RETURNS.iter().any(|&code| {
        let places = [0, code.len() - CALL_INSTRUCTION.len(), code.len()];
        let places = &places[..if place.is_return { 1 } else { 3 }];
        (places.iter()).any(|&at| read(place.pc.wrapping_sub(at as u64), code.len()) == code)
    });
    // The order of `struct sigcontext`, which is 40 bytes into the `ucontext_t` at sp.
    let registers = [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7];
    is_trampoline.then(|| Rule::signal(40, registers))
}

/// How much a PLT stub has pushed by `pc`.
fn plt_depth(start: u64, pc: u64, read: &mut ReadCode) -> Option<i64> {
    use iced_x86::{Decoder, FlowControl};
    // The first stub, if it is the one for lazy binding, is entered with an index pushed.
    let header = read(start, 6);
    let is_lazy = [&b"\xff\x35"[..], b"\xf3\x0f\x1e\xfa\x41\x53"]
        .iter()
        .any(|code| header.starts_with(code));
    let header_size = if header.starts_with(b"\xf3") { 32 } else { 16 };
    let (from, mut depth) = match pc - start {
        offset if is_lazy && offset < header_size => (start, 8),
        offset => (pc - offset % 16, 0),
    };
    let code = read(from, (pc - from) as usize);
    for instruction in Decoder::new(64, &code, 0) {
        match instruction.flow_control() {
            FlowControl::Next => depth -= i64::from(instruction.stack_pointer_increment()),
            FlowControl::Exception => return None,
            _ => {}
        }
    }
    Some(depth)
}

/// For a Go function whose sp is `delta` below its return address.
pub(super) fn go_rule(delta: i64) -> Rule {
    let saved = match delta {
        0 => Vec::new(),
        _ => vec![(FP, Saved::At(-16))],
    };
    Rule::new(SP, delta.wrapping_add(8), Saved::At(-8), saved)
}

/// The frame pointer is pushed first here, so a step along it has found sp already.
pub(super) fn sp_after_blind_step(_: &Rule, _: &Registers) -> Option<u64> {
    None
}

/// Whether this is a thread fresh out of `clone`, on a stack with no caller. C libraries end the
/// table before that call, since parent and child differ from there on.
pub(super) fn is_new_thread(frame: &Registers, is_return: bool, read: &mut ReadCode) -> bool {
    // `syscall; test %rax, %rax; jl`, of which the thread may have run any part.
    const AFTER_CLONE: &[u8] = b"\x0f\x05\x48\x85\xc0\x7c";
    if is_return || frame.get(CALL_RESULT) != Some(0) {
        return false;
    }
    let code = read(frame.pc.wrapping_sub(7), 11);
    code.windows(AFTER_CLONE.len())
        .any(|code| code == AFTER_CLONE)
}

pub(super) fn call_before(pc: u64, read: &mut ReadCode) -> CallSite {
    let code = read(pc.wrapping_sub(7), 7);
    let Ok(code) = <[u8; 7]>::try_from(code) else {
        return CallSite::NotACall;
    };
    if let [_, _, 0xe8, a, b, c, d] = code {
        return CallSite::Direct(i32::from_le_bytes([a, b, c, d]).into());
    }
    let is_call = |length: usize| {
        let instruction = iced_x86::Decoder::new(64, &code[7 - length..], 0).decode();
        instruction.is_call_near_indirect() && instruction.len() == length
    };
    match (2..=7).any(is_call) {
        true => CallSite::Indirect,
        false => CallSite::NotACall,
    }
}
