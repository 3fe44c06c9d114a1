//! Walks one thread's chain of frames.
//!
//! | | the innermost frame | where native code called a frame |
//! |---|---|---|
//! | 3.9, 3.10 | in the thread's state | each frame has its own call of the evaluation function |
//! | 3.11 | in the thread's `cframe` | frames with `is_entry` pair off with the `cframe`s |
//! | 3.12 | the same | its caller in the chain is a shim that lies on the stack |
//! | later | in the thread's state | the same |

use super::code::CodeCache;
use super::objects::Objects;
use crate::model::record::StackEnd;
use crate::model::runtime::{Entry, MOST_FRAMES, RuntimeFrame};

/// From this owner on, a frame is a shim.
const OWNED_BY_C_STACK: u8 = 3;
/// 3.14 keeps flags in the low bits of a reference.
pub const TAG_BITS: u64 = 3;
const LARGEST_BYTECODE: i64 = 1 << 26;

/// 0 if the thread runs no Python code.
pub fn innermost(objects: &mut Objects, state: u64) -> Option<u64> {
    let (at, memory) = (objects.at, &mut objects.memory);
    match at.minor {
        11 | 12 => {
            let cframe = memory.pointer(state, at.thread_cframe)?;
            memory.word(cframe, at.cframe_frame)
        }
        _ => memory.word(state, at.thread_frame),
    }
}

/// Adds the frames, innermost first, and says why they end. `None` if the chain is impossible.
pub fn walk(
    objects: &mut Objects,
    codes: &mut CodeCache,
    (state, is_in_evaluator): (u64, bool),
    frames: &mut Vec<RuntimeFrame>,
) -> Option<StackEnd> {
    let (at, mut first) = (objects.at, innermost(objects, state)?);
    let mut cframe = objects.memory.word(state, at.thread_cframe)?;
    if matches!(at.minor, 11 | 12) && is_in_evaluator && first != 0 {
        // A call puts its `cframe` in place before it fills that in.
        let outer = objects.memory.pointer(cframe, at.cframe_previous)?;
        let caller = objects.memory.word(outer, at.cframe_frame)?;
        if caller_of_group(objects, first) != Some(caller) {
            (cframe, first) = (outer, caller);
        }
    }
    let end = walk_chain(objects, codes, first, frames);
    if at.minor == 11 {
        place_on_stack(objects, cframe, frames);
    }
    end
}

/// The frame before those that one call of the evaluation function runs.
fn caller_of_group(objects: &mut Objects, mut frame: u64) -> Option<u64> {
    let (at, memory) = (objects.at, &mut objects.memory);
    for _ in 0..1 << 16 {
        let is_first = match at.minor {
            11 => memory.byte(frame, at.frame_is_entry)? != 0,
            _ => memory.byte(frame, at.frame_owner)? >= OWNED_BY_C_STACK,
        };
        frame = memory.word(frame, at.frame_previous)?;
        if is_first {
            return Some(frame);
        }
    }
    None
}

fn walk_chain(
    objects: &mut Objects,
    codes: &mut CodeCache,
    mut address: u64,
    frames: &mut Vec<RuntimeFrame>,
) -> Option<StackEnd> {
    let at = objects.at;
    // A chain that loops comes back to the frame that was last noted.
    let mut noted = 0;
    for step in 1..=4 * MOST_FRAMES {
        if address == 0 {
            // Native code called the outermost frame, so the chain can't end without saying where.
            return frames
                .last()
                .is_none_or(|it| it.entry.is_some())
                .then_some(StackEnd::Root);
        }
        if address == noted {
            frames.truncate(1);
            return None;
        }
        if step.is_power_of_two() {
            noted = address;
        }
        if at.minor >= 12 && objects.memory.byte(address, at.frame_owner)? >= OWNED_BY_C_STACK {
            if let Some(callee) = frames.last_mut() {
                callee.entry.get_or_insert(Entry::OnStack(address));
            }
        } else if frames.len() == MOST_FRAMES {
            return Some(StackEnd::RuntimeTruncated);
        } else {
            frames.extend(frame(objects, codes, address)?);
        }
        address = objects.memory.word(address, at.frame_previous)?;
    }
    None
}

/// The inner `None` is for a frame that is not the program's.
pub fn frame(
    objects: &mut Objects,
    codes: &mut CodeCache,
    address: u64,
) -> Option<Option<RuntimeFrame>> {
    let at = objects.at;
    let object = objects.memory.pointer(address, at.frame_code)? & !TAG_BITS;
    let code = codes.get(objects, address, object)?;
    let is_entry = match at.minor {
        ..=10 => true,
        11 => objects.memory.byte(address, at.frame_is_entry)? != 0,
        _ => false,
    };
    let instruction = match at.minor {
        9 => objects.memory.int(address, at.frame_instruction)?.into(),
        10 => i64::from(objects.memory.int(address, at.frame_instruction)?) * 2,
        _ => {
            let pointer = objects.memory.word(address, at.frame_instruction)?;
            pointer.wrapping_sub(bytecode(objects, address, object)?) as i64
        }
    };
    (-2..LARGEST_BYTECODE)
        .contains(&instruction)
        .then_some(())?;
    Some((!code.is_trampoline()).then(|| RuntimeFrame {
        code,
        instruction,
        entry: is_entry.then_some(Entry::Evaluation),
    }))
}

/// In the free-threaded 3.14 each thread runs a copy of its own, out of an array that comes just
/// before the first. The frame's index into it follows its stack pointer.
fn bytecode(objects: &mut Objects, frame: u64, code: u64) -> Option<u64> {
    let (at, memory) = (objects.at, &mut objects.memory);
    let first = code.wrapping_add(at.code_bytecode);
    let has_copies = at.is_free_threaded && at.minor >= 14;
    match has_copies.then(|| memory.int(frame, at.frame_top + 8)) {
        None | Some(Some(0)) => Some(first),
        Some(index) => {
            let copies = memory.pointer(first.wrapping_sub(8), 0)?;
            memory.pointer(copies, 8 + 8 * u64::from(index? as u32))
        }
    }
}

/// Gives the entries the addresses of their `cframe`s.
fn place_on_stack(objects: &mut Objects, first: u64, frames: &mut [RuntimeFrame]) {
    let (at, memory) = (objects.at, &mut objects.memory);
    let cframes = std::iter::successors(Some(first), |&it| memory.pointer(it, at.cframe_previous));
    let entries = frames.iter_mut().filter_map(|frame| frame.entry.as_mut());
    (entries.zip(cframes)).for_each(|(entry, at)| *entry = Entry::OnStack(at));
}
