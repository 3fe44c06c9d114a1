//! Walks the chain of `zend_execute_data`.

use super::Offsets;
use super::functions::Functions;
use crate::model::Pid;
use crate::model::record::StackEnd;
use crate::model::runtime::{Entry, MOST_FRAMES, RuntimeFrame, RuntimeStack};
use crate::runtime::memory::Reader;
use crate::runtime::{Instance, Standstill};

/// In a frame.
const OPLINE: u64 = 0;
const FUNCTION: u64 = 24;
const THIS: u64 = 32;
const CALL_INFO: u64 = 40;
const PREVIOUS: u64 = 48;
/// Native code has made the call.
const ZEND_CALL_TOP: i32 = 0x20000;
const IS_OBJECT: u8 = 8;
/// The types of function.
const INTERNAL: u8 = 1;
const USER: u8 = 2;
const EVAL: u8 = 4;
const OP_SIZE: u64 = 32;
const OP_LINE: u64 = 24;
/// In a `zend_generator`.
const GENERATOR_FRAME: u64 = 56;
const GENERATOR_DELEGATE: u64 = 152;

pub struct Php {
    at: Offsets,
    globals: u64,
    functions: Functions,
    /// The blocks of memory that the last walk used.
    blocks: Vec<u64>,
}

impl Php {
    pub fn new(at: Offsets, globals: u64) -> Self {
        Self {
            at,
            globals,
            functions: Functions::default(),
            blocks: Vec::new(),
        }
    }

    /// Adds the frames, innermost first, and says why they end. `None` if the chain is impossible.
    fn walk(&mut self, memory: &mut Reader, frames: &mut Vec<RuntimeFrame>) -> Option<StackEnd> {
        let mut address = memory.word(self.globals, self.at.current_execute_data)?;
        // A chain that loops comes back to the frame that was last noted.
        let mut noted = 0;
        for step in 1..=4 * MOST_FRAMES {
            if frames.len() > MOST_FRAMES {
                frames.truncate(MOST_FRAMES);
                return Some(StackEnd::RuntimeTruncated);
            }
            if address == 0 {
                return Some(StackEnd::Root);
            }
            if address == noted {
                frames.truncate(1);
                return None;
            }
            if step.is_power_of_two() {
                noted = address;
            }
            match memory.word(address, FUNCTION)? {
                0 => frames.extend(self.delegating(memory, address)?),
                _ => frames.extend(self.frame(memory, address)?),
            }
            address = memory.word(address, PREVIOUS)?;
        }
        None
    }

    /// One frame with no function stands for all the generators that wait in `yield from`.
    fn delegating(&mut self, memory: &mut Reader, placeholder: u64) -> Option<Vec<RuntimeFrame>> {
        let mut frames = Vec::new();
        if memory.byte(placeholder, CALL_INFO)? == IS_OBJECT {
            let mut generator = memory.word(placeholder, THIS)?;
            while let Some(delegate) = memory.pointer(generator, GENERATOR_DELEGATE)
                && frames.len() <= MOST_FRAMES
            {
                let address = memory.pointer(generator, GENERATOR_FRAME)?;
                let frame = self.frame(memory, address)??;
                frames.push(RuntimeFrame {
                    entry: None,
                    ..frame
                });
                generator = delegate;
            }
        }
        frames.reverse();
        Some(frames)
    }

    /// The inner `None` is for the nameless function at the bottom of a fiber.
    fn frame(&mut self, memory: &mut Reader, address: u64) -> Option<Option<RuntimeFrame>> {
        let function = memory.pointer(address, FUNCTION)?;
        let (file, instruction, is_entry) = match memory.byte(function, 0)? {
            INTERNAL if memory.word(function, 8)? == 0 => return Some(None),
            INTERNAL => (0, 0, false),
            USER | EVAL => (
                memory.pointer(function, self.at.filename)?,
                self.line(memory, address, function).unwrap_or(0),
                memory.int(address, CALL_INFO)? & ZEND_CALL_TOP != 0,
            ),
            _ => return None,
        };
        Some(Some(RuntimeFrame {
            code: self.functions.get(memory, function, file)?,
            instruction: instruction.into(),
            entry: is_entry.then_some(Entry::Evaluation),
        }))
    }

    /// The interpreter keeps its position in a register, and a new frame has none saved yet.
    fn line(&self, memory: &mut Reader, frame: u64, function: u64) -> Option<i32> {
        let op = memory.word(frame, OPLINE)?;
        let offset = op.wrapping_sub(memory.word(function, self.at.opcodes)?);
        let count = u64::try_from(memory.int(function, self.at.last)?).ok()?;
        (offset % OP_SIZE == 0 && offset / OP_SIZE < count).then(|| memory.int(op, OP_LINE))?
    }
}

impl Instance for Php {
    fn stack(&mut self, still: Standstill) -> Option<RuntimeStack> {
        let mut stack = RuntimeStack::EMPTY;
        // Other threads are an extension's own.
        if still.is_leader {
            let memory = &mut Reader::new(still.memory, still.copied);
            memory.prefetch(&self.blocks);
            let end = self.walk(memory, &mut stack.frames);
            stack.end = end.unwrap_or(StackEnd::RuntimeTorn);
            stack.frames.truncate(MOST_FRAMES);
            memory.used(&mut self.blocks);
        }
        Some(stack)
    }

    fn forget(&mut self, _: Pid) {}
}
