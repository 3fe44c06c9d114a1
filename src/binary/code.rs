//! How far a function reaches, by its machine code alone.

/// What one instruction means for that.
struct Step {
    length: usize,
    /// Where it may jump, counted from the function's start.
    target: Option<i64>,
    /// The next instruction can follow it.
    goes_on: bool,
}

/// A tail call looks like any other jump, but seldom goes such a short way.
const LONGEST_PLAIN_JUMP: i64 = 512;

/// The length of the function at the start of `code`: up to the first return or jump that no
/// branch before it leads past.
pub fn function_length(code: &[u8], is_aarch64: bool) -> usize {
    let (mut at, mut furthest) = (0, 0);
    while let Some(step) = if is_aarch64 {
        aarch64(code, at)
    } else {
        x86_64(code, at)
    } {
        at += step.length;
        // What follows a jump belongs to the function only if something else leads there too.
        let is_inside = |&target: &i64| {
            step.goes_on || furthest >= at as i64 && target < at as i64 + LONGEST_PLAIN_JUMP
        };
        let target = step
            .target
            .filter(|&it| it < code.len() as i64)
            .filter(is_inside);
        furthest = furthest.max(target.unwrap_or(0));
        if !step.goes_on && furthest < at as i64 {
            break;
        }
    }
    at
}

fn aarch64(code: &[u8], at: usize) -> Option<Step> {
    let word = super::bytes::u32_at(code, at)?;
    // A signed count of instructions, in `bits` bits from `low` on.
    let target = |low: u32, bits: u32| {
        Some(at as i64 + 4 * i64::from((word << (32 - low - bits)) as i32 >> (32 - bits)))
    };
    let (target, goes_on) = match word {
        _ if word >> 26 == 0b00_0101 => (target(0, 26), false),
        _ if word >> 24 == 0x54 || word >> 25 & 0x3f == 0b01_1010 => (target(5, 19), true),
        _ if word >> 25 & 0x3f == 0b01_1011 => (target(5, 14), true),
        // `ret` and `br`, with or without authentication.
        _ => (None, word & 0xfeb0_0000 != 0xd610_0000),
    };
    Some(Step {
        length: 4,
        target,
        goes_on,
    })
}

#[cfg(target_arch = "x86_64")]
fn x86_64(code: &[u8], at: usize) -> Option<Step> {
    use iced_x86::{Decoder, FlowControl::*, Mnemonic};
    let instruction = Decoder::with_ip(64, code.get(at..)?, at as u64, 0).decode();
    let flow = instruction.flow_control();
    (!instruction.is_invalid()).then(|| Step {
        length: instruction.len(),
        target: matches!(flow, ConditionalBranch | UnconditionalBranch)
            .then(|| instruction.near_branch_target() as i64),
        goes_on: !matches!(
            flow,
            UnconditionalBranch | IndirectBranch | Return | Exception
        ) && instruction.mnemonic() != Mnemonic::Hlt,
    })
}

/// The decoder is built only for its own processor.
#[cfg(not(target_arch = "x86_64"))]
fn x86_64(_: &[u8], _: usize) -> Option<Step> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_ends_at_the_last_return_that_it_can_reach() {
        // `cbz x0, +8; ret; ret`, `b +8`, and a `nop` after each.
        let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()));
        let (ret, nop) = (0xd65f_03c0, 0xd503_201f);
        assert_eq!(
            function_length(&words(&[0xb400_0040, ret, ret, nop]), true),
            12
        );
        assert_eq!(
            function_length(&words(&[0x1400_0002, nop, nop, ret]), true),
            4
        );
        if cfg!(target_arch = "x86_64") {
            // `je +1; ret; ret`, and `jmp +1` as a tail call.
            assert_eq!(function_length(b"\x74\x01\xc3\xc3\x90\xc3", false), 4);
            assert_eq!(function_length(b"\xeb\x01\x90\x90\xc3", false), 2);
        }
    }
}
