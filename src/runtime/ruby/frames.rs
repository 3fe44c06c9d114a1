//! Walks the control frames of one execution context. They lie in an array at the end of its stack.

use super::code::CodeCache;
use super::objects::{Imemo, Objects};
use crate::model::record::StackEnd;
use crate::model::runtime::{Entry, MOST_FRAMES, RuntimeFrame};

/// In a context.
pub const STACK: u64 = 0;
const STACK_WORDS: u64 = 8;
const INNERMOST: u64 = 16;
/// In a frame.
const PC: u64 = 0;
const ISEQ: u64 = 16;
const ENVIRONMENT: u64 = 32;
/// An environment begins with its frame's flags.
const MAGIC_MASK: u64 = 0x7fff_0001;
const MAGIC_TOP: u64 = 0x4444_0001;
const MAGIC_CFUNC: u64 = 0x5555_0001;
const MAGIC_IFUNC: u64 = 0x6666_0001;
const MAGIC_DUMMY: u64 = 0x7999_0001;
/// Those of a method, a block, a class, `eval` and `rescue`.
const OTHER_MAGICS: [u64; 5] = [
    0x1111_0001,
    0x2222_0001,
    0x3333_0001,
    0x7777_0001,
    0x7888_0001,
];
/// It is not nested in another.
const FLAG_LOCAL: u64 = 0x02;
/// Native code has called it.
const FLAG_FINISH: u64 = 0x20;
const DEEPEST_NESTING: usize = 256;

/// Adds the frames, innermost first, and says why they end. `None` if the stack is impossible.
pub fn walk(
    objects: &mut Objects,
    codes: &mut CodeCache,
    context: u64,
    frames: &mut Vec<RuntimeFrame>,
) -> Option<StackEnd> {
    let (size, memory) = (objects.at.frame_size, &mut objects.memory);
    let (start, innermost) = (
        memory.word(context, STACK)?,
        memory.word(context, INNERMOST)?,
    );
    let end = start.checked_add(memory.word(context, STACK_WORDS)?.checked_mul(8)?)?;
    ((start..=end).contains(&innermost) && (end - innermost) % size == 0).then_some(())?;
    for (index, address) in (innermost..end).step_by(size as usize).enumerate() {
        match frame(objects, codes, address, frames.is_empty()) {
            Some(Some(_)) if frames.len() == MOST_FRAMES => {
                return Some(StackEnd::RuntimeTruncated);
            }
            _ if index > 4 * MOST_FRAMES => return Some(StackEnd::RuntimeTruncated),
            Some(frame) => frames.extend(frame),
            // A frame can be made the innermost before it is filled in.
            None if index == 0 => {}
            None => return None,
        }
    }
    Some(StackEnd::Root)
}

/// The inner `None` is for a frame that no backtrace shows.
fn frame(
    objects: &mut Objects,
    codes: &mut CodeCache,
    address: u64,
    is_innermost: bool,
) -> Option<Option<RuntimeFrame>> {
    let environment = objects.memory.pointer(address, ENVIRONMENT)?;
    let (flags, pc) = (
        objects.memory.word(environment, 0)?,
        objects.memory.word(address, PC)?,
    );
    let (code, instruction) = match flags & MAGIC_MASK {
        MAGIC_DUMMY | MAGIC_IFUNC => return Some(None),
        // An extension is being initialised.
        MAGIC_TOP if pc == 0 => return Some(None),
        MAGIC_CFUNC => {
            let method = method(objects, environment)?;
            (codes.c_method(objects, method)?, 0)
        }
        magic if magic == MAGIC_TOP || OTHER_MAGICS.contains(&magic) => {
            let (iseq, method) = (
                objects.memory.word(address, ISEQ)?,
                method(objects, environment),
            );
            let code = codes.sequence(objects, iseq, method)?;
            // YJIT saves the pc only before a call.
            let position = code.position(pc).or(is_innermost.then_some(-1))?;
            (code, position)
        }
        _ => return None,
    };
    Some(Some(RuntimeFrame {
        code,
        instruction,
        entry: (flags & FLAG_FINISH != 0).then_some(Entry::Evaluation),
    }))
}

/// The entry of the method that an environment belongs to. Under its flags are the environment around it,
/// and then that entry or something else.
fn method(objects: &mut Objects, mut environment: u64) -> Option<u64> {
    for _ in 0..DEEPEST_NESTING {
        let mut value = objects.memory.word(environment.wrapping_sub(16), 0)?;
        // The first use of `$~` or `$_` takes the entry's place, and keeps it.
        if objects.is_imemo(value, Imemo::Svar) {
            value = objects.memory.word(value, 8)?;
        }
        if objects.is_imemo(value, Imemo::MethodEntry) {
            return Some(value);
        }
        (objects.memory.word(environment, 0)? & FLAG_LOCAL == 0).then_some(())?;
        environment = objects.memory.word(environment.wrapping_sub(8), 0)? & !3;
    }
    None
}
