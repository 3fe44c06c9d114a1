//! The step along a frame pointer, which framehop takes.

#[cfg(target_arch = "aarch64")]
use framehop::aarch64::{
    CacheAarch64 as Cache, UnwindRegsAarch64 as Regs, UnwinderAarch64 as Stepper,
};
#[cfg(target_arch = "x86_64")]
use framehop::x86_64::{CacheX86_64 as Cache, UnwindRegsX86_64 as Regs, UnwinderX86_64 as Stepper};
use framehop::{FrameAddress, Unwinder};

use crate::arch::{FP, SP, code_address};
use crate::model::observation::Memory;
use crate::model::record::StackEnd;
use crate::model::registers::Registers;

/// It is given no modules, so framehop knows no other way out of any frame.
#[derive(Default)]
pub struct FramePointerStep {
    stepper: Stepper<Vec<u8>>,
    cache: Cache,
}

impl FramePointerStep {
    /// The caller's pc, sp and frame pointer.
    pub fn take(
        &mut self,
        frame: &Registers,
        memory: &mut dyn Memory,
    ) -> Result<Registers, StackEnd> {
        let fp = frame.get(FP).ok_or(StackEnd::UnknownRegister)?;
        let (mut caller_fp, mut end) = (None, StackEnd::BadReturnAddress);
        // framehop refuses a step down, and on arm64 one to a null frame pointer. Go's stacks and a
        // thread's first frame need both, and the walker finds loops itself. So framehop is told
        // of the lowest sp and the highest saved frame pointer.
        let mut read = |address| {
            let word = memory.word(address).map_err(|cause| end = cause)?;
            caller_fp = caller_fp.or((address == fp).then_some(word));
            Ok(if address == fp { u64::MAX } else { word })
        };
        let (address, mut registers) = (FrameAddress::InstructionPointer(0), Regs::new(0, 0, fp));
        let step = (self.stepper).unwind_frame(address, &mut registers, &mut self.cache, &mut read);
        let mut caller = Registers::at(code_address(step.ok().flatten().ok_or(end)?));
        caller.set(SP, Some(registers.sp()));
        caller.set(FP, caller_fp);
        Ok(caller)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A stack of words that begins at 0x100.
    impl Memory for [u64; 4] {
        fn word(&mut self, address: u64) -> Result<u64, StackEnd> {
            let word = self.get((address.wrapping_sub(0x100) / 8) as usize);
            word.copied().ok_or(StackEnd::StackNotCopied)
        }

        fn code(&mut self, _: u64, _: usize) -> Vec<u8> {
            Vec::new()
        }
    }

    #[test]
    fn a_step_leads_up_or_down_or_says_why_not() {
        for (fp, expected) in [
            (Some(0x100), Ok((0x7001, Some(0x110), Some(0x40)))),
            (Some(0x110), Ok((0x7002, Some(0x120), Some(0)))),
            (Some(0x108), Err(StackEnd::BadReturnAddress)),
            (Some(0x200), Err(StackEnd::StackNotCopied)),
            (None, Err(StackEnd::UnknownRegister)),
        ] {
            let mut frame = Registers::at(0x7000);
            frame.set(FP, fp);
            frame.set(SP, Some(0x9000));
            let caller = FramePointerStep::default().take(&frame, &mut [0x40, 0x7001, 0, 0x7002]);
            assert_eq!(caller.map(|it| (it.pc, it.get(SP), it.get(FP))), expected);
        }
    }
}
