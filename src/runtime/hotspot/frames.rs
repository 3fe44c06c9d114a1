//! Walks a thread's Java frames.
//!
//! An interpreted frame has a frame pointer, and a compiled one a fixed size. At the call stub native
//! code has called Java, and has saved the anchor of the Java frames further out. The innermost frame
//! may be half built: then each place where its caller can be is tried, and one counts only if the
//! walk from there comes to the call stub.

use std::ops::Range;
use std::sync::Arc;

use super::code_cache::CodeCache;
use super::machine::{self, BYTECODE_REGISTER, BYTECODE_SLOT, CALLER_SP_SLOT, METHOD_SLOT};
use super::methods::{Methods, Stub};
use super::offsets::Offsets;
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::model::runtime::RuntimeStack;
use crate::runtime::memory::Reader;
use crate::runtime::segments::{Frame, Function, StackBuilder};

const LOST: StackEnd = StackEnd::BadReturnAddress;
/// Of an interpreted frame's monitors and values, in bytes.
const LARGEST_EXPRESSION_STACK: u64 = 8 << 10;

/// The JVM's generated code.
pub struct Generated {
    pub cache: CodeCache,
    pub methods: Methods,
    interpreter: Range<u64>,
    has_started: bool,
    call_stub_return: u64,
    call_stub: Function,
    interpreter_stub: Function,
}

pub struct Walker<'a, 'm> {
    pub at: &'a Offsets,
    pub memory: &'a mut Reader<'m>,
    pub code: &'a mut Generated,
    /// Where the blobs that were passed have their identities.
    pub identities: &'a mut Vec<u64>,
    /// The innermost frame is that of a native method.
    pub is_in_native_method: bool,
}

impl Generated {
    /// `None` until the JVM has generated it.
    pub fn new(at: &Offsets, memory: &mut Reader) -> Option<Self> {
        Some(Self {
            cache: CodeCache::new(at, memory)?,
            methods: Methods::default(),
            interpreter: interpreter(at, memory)?,
            has_started: false,
            call_stub_return: memory.pointer(at.call_stub_return, 0)?,
            call_stub: (Arc::new(Stub::new("call_stub")), 0),
            interpreter_stub: (Arc::new(Stub::new("Interpreter")), 0),
        })
    }

    /// While it starts, the JVM gives back the room that the interpreter didn't need.
    pub fn settle(&mut self, at: &Offsets, memory: &mut Reader) -> Option<()> {
        if !self.has_started {
            self.has_started = memory.int(at.thread_count, 0)? > 1;
            self.interpreter = interpreter(at, memory)?;
        }
        Some(())
    }
}

fn interpreter(at: &Offsets, memory: &mut Reader) -> Option<Range<u64>> {
    let queue = memory.pointer(at.interpreter, 0)?;
    let start = memory.pointer(queue, at.queue_buffer)?;
    Some(start..start.wrapping_add(memory.int(queue, at.queue_limit)? as u64))
}

/// The frame in which a thread left Java code, if it has.
pub fn anchored(at: &Offsets, memory: &mut Reader, anchor: u64) -> Option<Frame> {
    let sp = memory.pointer(anchor, at.anchor_sp)?;
    let pc = memory
        .pointer(anchor, at.anchor_pc)
        .or_else(|| memory.word(sp.wrapping_sub(8), 0));
    Some(Frame::returning_to(
        pc?,
        sp,
        memory.word(anchor, at.anchor_fp)?,
    ))
}

impl Walker<'_, '_> {
    pub fn walk(&mut self, innermost: Frame, registers: &Registers) -> RuntimeStack {
        let mut partial = None;
        if innermost.is_return {
            match self.attempt(None, innermost) {
                (stack, true) => return stack,
                (stack, false) => partial = Some(stack),
            }
        }
        let (functions, callers) = self.interrupted(&innermost, registers).unwrap_or_default();
        // A stub that calls native code may have a frame of its own kind.
        let is_stub = functions.first().is_some_and(|it| it.0.is_stub())
            && !self.code.interpreter.contains(&innermost.pc);
        if let Some(partial) = partial.take_if(|it| !is_stub || it.frames.len() > 2) {
            return partial;
        }
        for caller in callers {
            if let (stack, true) = self.attempt(Some((&innermost, &functions)), caller) {
                return stack;
            }
        }
        let mut stack = StackBuilder::default();
        let _ = stack.push(&innermost, &functions);
        stack.finish(Err(LOST))
    }

    /// Also says whether the frames are sound.
    fn attempt(
        &mut self,
        innermost: Option<(&Frame, &[Function])>,
        frame: Frame,
    ) -> (RuntimeStack, bool) {
        let mut stack = StackBuilder::default();
        let begun = innermost.map_or(Ok(()), |(frame, functions)| stack.push(frame, functions));
        let outcome = begun.and_then(|()| self.walk_out(frame, &mut stack));
        (stack.finish(outcome), outcome != Err(LOST))
    }

    fn walk_out(&mut self, mut frame: Frame, stack: &mut StackBuilder) -> Result<(), StackEnd> {
        for depth in 0.. {
            let caller = if frame.pc == self.code.call_stub_return {
                stack.push(&frame, std::slice::from_ref(&self.code.call_stub))?;
                let (native, outer) = self.leave_call_stub(&frame).ok_or(LOST)?;
                stack.leave(&native);
                let Some(outer) = outer else { break };
                outer
            } else if self.code.interpreter.contains(&frame.pc) {
                let (function, caller) = self.interpreted(&frame, None).ok_or(LOST)?;
                self.is_in_native_method |= depth == 0 && function.1 < 0;
                stack.push(&frame, &[function])?;
                caller
            } else {
                self.compiled(&frame, stack, depth)?
            };
            (caller.sp > frame.sp).then_some(()).ok_or(LOST)?;
            frame = caller;
        }
        Ok(())
    }

    /// The native caller, and the next Java frame beyond that.
    fn leave_call_stub(&mut self, frame: &Frame) -> Option<(Frame, Option<Frame>)> {
        let (at, memory) = (self.at, &mut *self.memory);
        let native = Frame::by_frame_pointer(memory, frame.fp).filter(|it| it.sp > frame.sp)?;
        // It is a local variable of the caller's.
        let wrapper = memory.pointer(frame.fp, at.wrapper_slot.wrapping_mul(8))?;
        (wrapper.wrapping_sub(frame.fp) < LARGEST_EXPRESSION_STACK).then_some(())?;
        Some((
            native,
            anchored(at, memory, wrapper.wrapping_add(at.wrapper_anchor)),
        ))
    }

    /// The frame's slot is written only before calls, so `register` is better if it fits.
    fn interpreted(&mut self, frame: &Frame, register: Option<u64>) -> Option<(Function, Frame)> {
        (frame.sp <= frame.fp.checked_sub(BYTECODE_SLOT)?).then_some(())?;
        let slots = [METHOD_SLOT, BYTECODE_SLOT, CALLER_SP_SLOT];
        let [address, saved, caller_sp] = slots.map(|it| self.memory.word(frame.fp - it, 0));
        for _ in 0..2 {
            let method = self.code.methods.get(self.at, self.memory, address?)?;
            let mut pointers = register.into_iter().chain(saved);
            let index = match pointers.find(|it| method.bytecode.contains(it)) {
                Some(pointer) => (pointer - method.bytecode.start) as i64,
                None if method.bytecode.is_empty() => -1,
                None => {
                    self.code.methods.forget(address?);
                    continue;
                }
            };
            let caller = Frame::by_frame_pointer(self.memory, frame.fp)?;
            return Some((
                (method, index),
                Frame {
                    sp: caller_sp?,
                    ..caller
                },
            ));
        }
        None
    }

    fn compiled(
        &mut self,
        frame: &Frame,
        stack: &mut StackBuilder,
        depth: usize,
    ) -> Result<Frame, StackEnd> {
        let Generated { cache, methods, .. } = self.code;
        let mut site = cache
            .site(self.at, self.memory, methods, frame)
            .ok_or(LOST)?;
        if let Some(slot) = site.nmethod.as_ref().and_then(|it| it.original_pc) {
            let pc = self.memory.word(frame.sp, slot).ok_or(LOST)?;
            site = cache
                .site(self.at, self.memory, methods, &Frame { pc, ..*frame })
                .ok_or(LOST)?;
        }
        self.identities.push(site.identity.0);
        self.is_in_native_method |= depth == 0 && site.nmethod.is_some();
        stack.push(frame, &site.functions)?;
        let caller = match site.frame_size {
            0 => Frame::by_frame_pointer(self.memory, frame.fp),
            size => machine::by_size(self.memory, frame.sp, size),
        };
        caller.ok_or(LOST)
    }

    /// The functions of a frame that is at any instruction, and its possible callers.
    fn interrupted(
        &mut self,
        frame: &Frame,
        registers: &Registers,
    ) -> Option<(Vec<Function>, Vec<Frame>)> {
        if self.code.interpreter.contains(&frame.pc) {
            let is_built = self.is_innermost_interpreted(frame);
            let built = is_built.then(|| self.interpreted(frame, registers.get(BYTECODE_REGISTER)));
            return Some(match built.flatten() {
                Some((function, caller)) => (vec![function], vec![caller]),
                None => (
                    vec![self.code.interpreter_stub.clone()],
                    self.callers_of_stub(frame, registers, 0),
                ),
            });
        }
        let Generated { cache, methods, .. } = self.code;
        let site = cache.site(self.at, self.memory, methods, frame)?;
        let Some(nmethod) = &site.nmethod else {
            return Some((
                site.functions.clone(),
                self.callers_of_stub(frame, registers, site.frame_size),
            ));
        };
        Some(
            match machine::callers_of_compiled(self.memory, frame, registers, &site) {
                (callers, true) => (site.functions.clone(), callers),
                (callers, false) => (vec![nmethod.method.clone()], callers),
            },
        )
    }

    fn callers_of_stub(&mut self, frame: &Frame, registers: &Registers, size: u64) -> Vec<Frame> {
        let mut callers = machine::callers_of_stub(self.memory, frame, registers, size);
        // The interpreter has called it, and the return address is in transit.
        if self.is_innermost_interpreted(frame) {
            let pc = self.code.interpreter.start.wrapping_add(1);
            callers.push(Frame::returning_to(pc, frame.sp.wrapping_add(8), frame.fp));
        }
        callers
    }

    /// Compiled code may leave the frame pointer as it was in an interpreted frame further out. Then
    /// there is a return address between sp and that frame.
    fn is_innermost_interpreted(&mut self, frame: &Frame) -> bool {
        let values = frame.sp..frame.fp.saturating_sub(BYTECODE_SLOT);
        values.end.wrapping_sub(values.start) < LARGEST_EXPRESSION_STACK
            && (values.step_by(8)).all(|at| {
                self.memory
                    .word(at, 0)
                    .is_some_and(|it| !self.code.cache.contains(it))
            })
    }
}
