//! Builds the stack of a runtime whose frames lie on the native one, in generated code.

use std::sync::Arc;

use super::memory::Reader;
use crate::arch::{FP, SP};
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::model::runtime::{
    Code, Entry, MOST_FRAMES, Position, RuntimeFrame, RuntimeStack, Segment,
};

/// A frame in generated code.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
    /// The pc is a return address.
    pub is_return: bool,
}

/// A function and the instruction in it.
pub type Function = (Arc<dyn Code>, i64);

#[derive(Default)]
pub struct StackBuilder {
    frames: Vec<RuntimeFrame>,
    segments: Vec<Segment>,
    open: Vec<(u64, u64)>,
    steps: usize,
    /// A frame's function could not be read.
    pub is_torn: bool,
}

impl Frame {
    pub fn at(position: &Position) -> Self {
        let registers = &position.registers;
        Self {
            pc: registers.pc,
            sp: registers.get(SP).unwrap_or(0),
            fp: registers.get(FP).unwrap_or(0),
            is_return: position.is_return,
        }
    }

    pub fn returning_to(pc: u64, sp: u64, fp: u64) -> Self {
        let (pc, is_return) = (crate::arch::code_address(pc), true);
        Self {
            pc,
            sp,
            fp,
            is_return,
        }
    }

    /// The caller of the frame that has this frame pointer.
    pub fn by_frame_pointer(memory: &mut Reader, fp: u64) -> Option<Self> {
        let (pc, saved) = (memory.word(fp, 8)?, memory.word(fp, 0)?);
        Some(Self::returning_to(pc, fp.wrapping_add(16), saved))
    }

    /// An address inside the instruction that is executing.
    pub fn instruction(&self) -> u64 {
        self.pc.wrapping_sub(self.is_return.into())
    }

    pub fn position(&self) -> Position {
        let mut registers = Registers::at(self.pc);
        registers.set(SP, Some(self.sp));
        registers.set(FP, Some(self.fp));
        Position {
            registers,
            is_return: self.is_return,
        }
    }
}

impl StackBuilder {
    /// Adds a frame that runs these functions, innermost first.
    pub fn push(&mut self, frame: &Frame, functions: &[Function]) -> Result<(), StackEnd> {
        self.steps += 1;
        if self.frames.len() + functions.len() > MOST_FRAMES || self.steps > 4 * MOST_FRAMES {
            return Err(StackEnd::RuntimeTruncated);
        }
        self.open.push((frame.instruction(), frame.sp));
        for (index, (code, instruction)) in functions.iter().enumerate() {
            self.frames.push(RuntimeFrame {
                code: code.clone(),
                instruction: *instruction,
                entry: (index + 1 == functions.len()).then_some(Entry::OnStack(frame.sp)),
            });
        }
        Ok(())
    }

    /// Native code has called the last frame.
    pub fn leave(&mut self, caller: &Frame) {
        self.close(Ok(caller.position().registers));
    }

    fn close(&mut self, caller: Result<Registers, StackEnd>) {
        let frames = std::mem::take(&mut self.open);
        self.segments.push(Segment { frames, caller });
    }

    pub fn finish(mut self, outcome: Result<(), StackEnd>) -> RuntimeStack {
        if let Err(end) = outcome {
            self.close(Err(end));
        }
        RuntimeStack {
            frames: self.frames,
            segments: self.segments,
            end: match self.is_torn {
                true => StackEnd::RuntimeTorn,
                false => StackEnd::Root,
            },
        }
    }
}
