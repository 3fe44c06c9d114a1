//! Walks the frames of one thread's generated code, which are chained by their frame pointers.
//!
//! Below its frame pointer a function's frame has its context, itself, and unless it is optimised its
//! bytecode and the offset in that. Any other frame has a small even number, which is its type.

use std::rc::Rc;
use std::sync::Arc;

use super::code::{CodeCache, Compiled};
use super::functions::{Function, Functions};
use super::objects::{Objects, untagged};
use crate::arch::{FP, RETURN_ADDRESS};
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::model::runtime::{CodeKind, MOST_FRAMES, NativeCode, Position, RuntimeStack};
use crate::runtime::segments::{self, Frame, StackBuilder};
use crate::sys::clock;

const LOST: StackEnd = StackEnd::BadReturnAddress;
const TYPE_SLOT: u64 = 8;
const FUNCTION_SLOT: u64 = 16;
const BYTECODE_SLOT: u64 = 32;
const OFFSET_SLOT: u64 = 40;
/// Above the frame pointer of a builtin that is written in C++.
const TARGET_SLOT: u64 = 24;
/// Code with no frame pushes no more words than this.
const MOST_PUSHED: usize = 8;
/// Of an interpreted frame, so many words are searched for its end.
const MOST_REGISTERS: usize = 1024;
const LARGEST_FRAME: u64 = 1 << 16;
/// In blocks.
const MOST_REFETCHED: usize = 24;
/// By their DWARF numbers, where the interpreter has its bytecode and the offset in it.
const INTERPRETER_REGISTERS: [u16; 2] = if cfg!(target_arch = "x86_64") {
    [12, 9]
} else {
    [20, 19]
};

#[derive(Default)]
pub struct Isolate {
    pub functions: Functions,
    code: CodeCache,
    /// The blocks of memory that the last walk used.
    blocks: Vec<u64>,
}

struct Walker<'a, 'm> {
    isolate: &'a mut Isolate,
    objects: &'a mut Objects<'m>,
    native: &'a mut dyn NativeCode,
    stack: StackBuilder,
    now: u64,
    /// The closure that was last looked up. A frame is asked twice, and recursion repeats it.
    latest: Option<(u64, Arc<Function>)>,
}

impl Isolate {
    /// `None` if the native frames can't be walked yet.
    pub fn stack(
        &mut self,
        objects: &mut Objects,
        native: &mut dyn NativeCode,
        start: Position,
    ) -> Option<RuntimeStack> {
        let first = match native.find_generated(start, &mut objects.memory) {
            Ok(found) if found.registers.get(FP).is_some() => found,
            Err(StackEnd::NotSampled) => return None,
            _ => return Some(RuntimeStack::EMPTY),
        };
        // A large stack has mostly changed.
        if self.blocks.len() <= MOST_REFETCHED {
            objects.memory.prefetch(&self.blocks);
        }
        prefetch_functions(objects, Frame::at(&first));
        let mut walker = Walker {
            isolate: self,
            objects,
            native,
            stack: StackBuilder::default(),
            now: clock::now(),
            latest: None,
        };
        let (outcome, stack) = (walker.walk(first), walker.stack);
        objects.memory.used(&mut self.blocks);
        (outcome != Err(StackEnd::NotSampled)).then(|| stack.finish(outcome))
    }
}

/// Fetches all the frames' closures in one call, and what those share in another.
fn prefetch_functions(objects: &mut Objects, first: Frame) {
    let (at, memory) = (objects.at, &mut objects.memory);
    let (mut frame, mut closures) = (first, Vec::new());
    while let Some(kind) = memory.word(frame.fp.wrapping_sub(TYPE_SLOT), 0)
        && (kind & 1 == 1 || !at.entry_frames.contains(&(kind >> 1)))
        && let Some(caller) = Frame::by_frame_pointer(memory, frame.fp)
        && caller.fp.wrapping_sub(frame.fp) < LARGEST_FRAME
        && closures.len() < MOST_FRAMES
    {
        let closure = memory.word(frame.fp.wrapping_sub(FUNCTION_SLOT), 0);
        closures.push(closure.filter(|_| kind & 1 == 1).and_then(untagged));
        frame = caller;
    }
    let fields = closures
        .iter()
        .flatten()
        .map(|it| it.wrapping_add(at.function_shared));
    memory.prefetch_at(fields.clone());
    let shared = Vec::from_iter(fields.filter_map(|it| untagged(memory.word(it, 0)?)));
    memory.prefetch_at(
        shared
            .iter()
            .flat_map(|&it| [it, it.wrapping_add(at.shared_literal)]),
    );
}

impl Walker<'_, '_> {
    fn walk(&mut self, first: Position) -> Result<(), StackEnd> {
        let mut registers = Some(&first.registers).filter(|_| !first.is_return);
        let mut frame = Frame::at(&first);
        if let Some(registers) = registers {
            frame = self.leave_frameless(frame, registers)?;
        }
        loop {
            let kind = self
                .slot(&frame, TYPE_SLOT)
                .filter(|it| it & 1 == 0)
                .map(|it| it >> 1);
            let functions = self.functions(&frame, kind, registers.take());
            self.stack.push(&frame, &functions)?;
            let caller = Frame::by_frame_pointer(&mut self.objects.memory, frame.fp);
            frame = caller.filter(|it| it.sp > frame.sp).ok_or(LOST)?;
            if kind.is_some_and(|it| self.objects.at.entry_frames.contains(&it)) {
                self.stack.leave(&frame);
                frame = match self
                    .native
                    .find_generated(frame.position(), &mut self.objects.memory)
                {
                    Ok(found) => Frame::at(&found),
                    Err(StackEnd::NotSampled) => return Err(StackEnd::NotSampled),
                    Err(_) => return Ok(()),
                };
            }
        }
    }

    /// `None` if it has yet to be pushed.
    fn slot(&mut self, frame: &Frame, distance: u64) -> Option<u64> {
        let address = frame
            .fp
            .checked_sub(distance)
            .filter(|&it| it >= frame.sp)?;
        self.objects.memory.word(address, 0)
    }

    fn function(&mut self, frame: &Frame) -> Option<Arc<Function>> {
        self.slot(frame, TYPE_SLOT)
            .filter(|context| context & 1 == 1)?;
        let closure = self.slot(frame, FUNCTION_SLOT)?;
        if let Some((_, function)) = self.latest.as_ref().filter(|it| it.0 == closure) {
            return Some(function.clone());
        }
        let function = self.isolate.functions.of_closure(self.objects, closure)?;
        self.latest = Some((closure, function.clone()));
        Some(function)
    }

    fn bytecode(&mut self, frame: &Frame) -> Option<u64> {
        let word = self.slot(frame, BYTECODE_SLOT)?;
        let (array, kind) = self.objects.resolve(word)?;
        (kind == self.objects.at.types.bytecode).then_some(array)
    }

    fn compiled(&mut self, pc: u64, expected: Option<&Function>) -> Option<Rc<Compiled>> {
        (self.native.kind_at(pc) != CodeKind::InFile).then_some(())?;
        let Isolate {
            code, functions, ..
        } = self.isolate;
        code.get(self.objects, functions, (pc, self.now), expected)
            .filter(|it| it.runs_functions())
    }

    /// The code at `pc`, if it is that of the function whose frame this is.
    fn own_code(&mut self, frame: &Frame, pc: u64, function: &Function) -> Option<Rc<Compiled>> {
        let code = self.compiled(pc, Some(function))?;
        let is_own = code.runs(self.objects, function, None) || {
            let bytecode = self.bytecode(frame);
            code.runs(self.objects, function, bytecode)
        };
        is_own.then_some(code)
    }

    /// Innermost first. `registers` are given for the innermost frame.
    fn functions(
        &mut self,
        frame: &Frame,
        kind: Option<u64>,
        registers: Option<&Registers>,
    ) -> Vec<segments::Function> {
        let function = match kind {
            None => self.function(frame),
            Some(kind) if kind == self.objects.at.builtin_exit_frame => {
                let target = self.objects.memory.word(frame.fp, TARGET_SLOT);
                let target =
                    target.and_then(|it| self.isolate.functions.of_closure(self.objects, it));
                target.filter(|it| it.is_builtin())
            }
            Some(_) => return Vec::new(),
        };
        let Some(function) = function else {
            // A frame that is being built, or one of a builtin that V8 never looks into.
            let code = self.compiled(frame.instruction(), None);
            let known = code.as_ref().and_then(|it| it.function().cloned());
            let is_built = self.slot(frame, FUNCTION_SLOT).is_some();
            self.stack.is_torn |= is_built
                && known.is_none()
                && (code.is_some()
                    || self.offset(frame).is_some() && self.bytecode(frame).is_some());
            return Vec::from_iter(known.map(|it| (it.clone() as _, it.start())));
        };
        if function.is_builtin() {
            return Vec::from_iter(
                (!function.is_nameless_builtin()).then_some((function as _, -1)),
            );
        }
        if let Some(code) = self.own_code(frame, frame.instruction(), &function) {
            return code.functions(self.objects, &function, frame.instruction());
        }
        let character = self.interpreted(frame, &function, registers);
        vec![(function.clone(), character.unwrap_or(-1))]
    }

    fn offset(&mut self, frame: &Frame) -> Option<i64> {
        self.slot(frame, OFFSET_SLOT)
            .filter(|&it| it as u32 == 0)
            .map(|it| it as i64 >> 32)
    }

    /// The character that an interpreted frame is at. Its slot is written only before calls.
    fn interpreted(
        &mut self,
        frame: &Frame,
        function: &Function,
        registers: Option<&Registers>,
    ) -> Option<i64> {
        let (bytecode, saved) = (self.slot(frame, BYTECODE_SLOT)?, self.offset(frame)?);
        let [array, offset] = INTERPRETER_REGISTERS.map(|it| registers?.get(it));
        // It counts from the array's tagged address.
        let header = self.objects.at.bytecode_data as i64 - 1;
        let mut offset = offset
            .filter(|_| array == Some(bytecode))
            .map(|it| it as i64);
        if offset.is_some() {
            let array = self.bytecode(frame)?;
            let length = self.objects.length(array)?;
            offset = offset.filter(|it| (header..header + length).contains(it));
        }
        let positions = match function.known_positions() {
            Some(known) => known,
            None => {
                let array = self.bytecode(frame)?;
                function.positions(self.objects, array)?
            }
        };
        Some(positions.at(offset.unwrap_or(saved) - header).character())
    }

    /// Handlers of bytecodes, many builtins, and a function at its very start and end have no frame, so
    /// that the frame pointer is their caller's. Then this adds them, and returns that caller.
    fn leave_frameless(&mut self, frame: Frame, registers: &Registers) -> Result<Frame, StackEnd> {
        let function = self.function(&frame).filter(|it| !it.is_builtin());
        let is_own = |walker: &mut Self, pc| {
            function
                .as_ref()
                .is_some_and(|it| walker.own_code(&frame, pc, it).is_some())
        };
        if self.slot(&frame, FUNCTION_SLOT).is_none() || is_own(self, frame.pc) {
            return Ok(frame);
        }
        let code = self.compiled(frame.pc, None);
        if code.is_none() && function.is_none() {
            return Ok(frame);
        }
        let is_interpreted =
            function.is_some() && self.offset(&frame).is_some() && self.bytecode(&frame).is_some();
        let is_builtins = function.is_none() || is_interpreted;
        // A handler gives up its frame pointer before its stack, where old return addresses lie. Its
        // own is the first past the interpreter's registers, which hold only objects and integers.
        let words = frame.fp.saturating_sub(frame.sp) / 8;
        let as_caller = |walker: &mut Self, pc, sp| {
            let caller = Frame::returning_to(pc, sp, frame.fp);
            let is_caller = match walker.native.kind_at(caller.pc) {
                CodeKind::InFile => is_builtins,
                CodeKind::Anonymous => function.is_none() || is_own(walker, caller.instruction()),
                CodeKind::Unmapped => false,
            };
            is_caller.then_some(caller)
        };
        let in_register =
            (registers.get(RETURN_ADDRESS)).and_then(|pc| as_caller(self, pc, frame.sp));
        let pushed = |word| {
            let at = frame.sp + 8 * word;
            let pc = self.objects.memory.word(at, 0)?;
            as_caller(self, pc, at + 8)
        };
        let caller = in_register.or_else(|| match is_interpreted {
            true => (0..words).rev().take(MOST_REGISTERS).find_map(pushed),
            false => (0..words).take(MOST_PUSHED).find_map(pushed),
        });
        let Some(caller) = caller else {
            return Ok(frame);
        };
        let own = code.and_then(|it| it.function().cloned());
        self.stack.push(
            &frame,
            &Vec::from_iter(own.map(|it| (it.clone() as _, it.start()))),
        )?;
        Ok(caller)
    }
}
