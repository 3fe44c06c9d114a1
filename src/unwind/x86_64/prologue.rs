//! Finds how far a function's frame pointer is above its sp, by reading it from the start.

use std::ops::Range;

use iced_x86::{Decoder, FlowControl, Instruction, Mnemonic, Register};
use rustc_hash::FxHashMap;

use crate::unwind::ReadCode;

const LARGEST_FUNCTION: u64 = 64 << 10;

/// `None` unless every way to `pc` gives the same height, which `alloca` or realignment prevent.
pub fn frame_height(function: Range<u64>, pc: u64, read: &mut ReadCode) -> Option<u64> {
    let length = function.end.checked_sub(function.start)?;
    let code = (length <= LARGEST_FUNCTION).then(|| read(function.start, length as usize))?;
    // Each of these is `None` where the frame pointer isn't set up.
    let (mut height, mut usual, mut at_pc) = (None::<i64>, None, None);
    let mut at_targets = FxHashMap::<u64, Option<i64>>::default();
    let mut flow = FlowControl::Next;
    for instruction in Decoder::with_ip(64, &code, function.start, 0) {
        let falls_through = matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch);
        let may_return = matches!(flow, FlowControl::Call | FlowControl::IndirectCall);
        if instruction.mnemonic() == Mnemonic::Nop && !falls_through && !may_return {
            continue;
        }
        height = match at_targets.get(&instruction.ip()) {
            Some(&Some(jumped)) if falls_through && height.is_some_and(|h| h != jumped) => {
                return None;
            }
            Some(&jumped) => jumped,
            None if falls_through || may_return => height,
            // Reached backwards or through a table of jumps.
            None => usual,
        };
        at_targets.insert(instruction.ip(), height);
        height = height_after(&instruction, height).ok()?;
        if instruction.next_ip() == pc {
            at_pc = height;
        }
        flow = instruction.flow_control();
        if flow != FlowControl::Next {
            usual = usual.or(height);
        }
        if let FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch = flow {
            let known = at_targets.entry(instruction.near_branch_target());
            if matches!((*known.or_insert(height), height), (Some(a), Some(b)) if a != b) {
                return None;
            }
        }
    }
    u64::try_from(at_pc?).ok()
}

/// Fails if sp moves by an amount that the code doesn't state.
fn height_after(instruction: &Instruction, height: Option<i64>) -> Result<Option<i64>, ()> {
    let lowered = |by: i64| Ok(height.map(|height| height.wrapping_add(by)));
    let constant = instruction.try_immediate(1).map(|value| value as i64);
    let (first, second) = (instruction.op0_register(), instruction.op1_register());
    let displacement = (instruction.memory_displacement64() as i64).wrapping_neg();
    match (instruction.mnemonic(), first) {
        (Mnemonic::INVALID, _) => Err(()),
        (Mnemonic::Mov, Register::RBP) if second == Register::RSP => Ok(Some(0)),
        (Mnemonic::Pop, Register::RBP) | (Mnemonic::Leave, _) => Ok(None),
        (Mnemonic::Push | Mnemonic::Pushfq, _) => lowered(8),
        (Mnemonic::Pop | Mnemonic::Popfq, _) => lowered(-8),
        (Mnemonic::Sub, Register::RSP) => lowered(constant.map_err(drop)?),
        (Mnemonic::Add, Register::RSP) => lowered(constant.map_err(drop)?.wrapping_neg()),
        (Mnemonic::Mov, Register::RSP) if second == Register::RBP => Ok(Some(0)),
        (Mnemonic::Lea, Register::RSP) => match instruction.memory_base() {
            Register::RBP => Ok(Some(displacement)),
            Register::RSP => lowered(displacement),
            _ => Err(()),
        },
        (Mnemonic::Cmp | Mnemonic::Test, _) => Ok(height),
        (_, Register::RSP) => Err(()),
        _ => Ok(height),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// push %rbp; mov %rsp, %rbp; push %rbx; sub $24, %rsp
    const PROLOGUE: &[u8] = b"\x55\x48\x89\xe5\x53\x48\x83\xec\x18";
    const CALL: &[u8] = b"\xe8\0\0\0\0";

    fn height(before_call: &[u8], after_call: &[u8]) -> Option<u64> {
        let code = [PROLOGUE, before_call, CALL, after_call, b"\xc9\xc3"].concat();
        let pc = (PROLOGUE.len() + before_call.len() + CALL.len()) as u64;
        frame_height(0..code.len() as u64, pc, &mut |_, _| code.clone())
    }

    #[test]
    fn pushed_arguments_count() {
        assert_eq!(height(b"", b""), Some(32));
        assert_eq!(height(b"\x50\x50", b""), Some(48));
    }

    #[test]
    fn a_frame_of_changing_size_has_no_height() {
        // sub %rax, %rsp
        assert_eq!(height(b"", b"\x48\x29\xc4"), None);
        // je over; sub $16, %rsp
        assert_eq!(height(b"\x74\x04\x48\x83\xec\x10", b""), None);
    }
}
