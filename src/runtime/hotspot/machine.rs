//! What differs between processors: the interpreter's registers and slots, and where the caller is
//! of a frame that has been interrupted while it was being built or taken down.

use super::code_cache::Site;
use crate::arch::RETURN_ADDRESS;
use crate::model::registers::Registers;
use crate::runtime::memory::Reader;
use crate::runtime::segments::Frame;

const IS_X86: bool = cfg!(target_arch = "x86_64");

// How far below an interpreted frame's fp these are. The last is the last to be filled.
pub const CALLER_SP_SLOT: u64 = 8;
pub const METHOD_SLOT: u64 = 24;
pub const BYTECODE_SLOT: u64 = if IS_X86 { 64 } else { 72 };

// By their DWARF numbers.
pub const BYTECODE_REGISTER: u16 = if IS_X86 { 13 } else { 22 };
const CALLER_SP_REGISTERS: &[u16] = if IS_X86 { &[13] } else { &[13, 19] };
const RAX: u16 = 0;

/// No stub has a larger frame.
const LARGEST_STUB_FRAME: u64 = 4096;
/// In words, outside a frame.
const MOST_PUSHED: u64 = 8;
const LONGEST_PROLOGUE: u64 = 64;

/// The caller of a frame that has its whole size.
pub fn by_size(memory: &mut Reader, sp: u64, size: u64) -> Option<Frame> {
    Frame::by_frame_pointer(memory, sp.wrapping_add(size).wrapping_sub(16))
}

/// The caller of code that has pushed nothing.
fn frameless(memory: &mut Reader, frame: &Frame, registers: &Registers) -> Option<Frame> {
    Some(match IS_X86 {
        true => Frame::returning_to(
            memory.word(frame.sp, 0)?,
            frame.sp.wrapping_add(8),
            frame.fp,
        ),
        false => Frame::returning_to(registers.get(RETURN_ADDRESS)?, frame.sp, frame.fp),
    })
}

/// The possible callers of an interrupted method, the likeliest first, and whether it is in its body.
pub fn callers_of_compiled(
    memory: &mut Reader,
    frame: &Frame,
    registers: &Registers,
    site: &Site,
) -> (Vec<Frame>, bool) {
    let (bare, whole) = (
        frameless(memory, frame, registers),
        by_size(memory, frame.sp, site.frame_size),
    );
    let pushed = by_size(memory, frame.sp, 16);
    let entry = site.nmethod.as_ref().map_or(0, |it| it.entry);
    let is_complete = frame.pc >= site.complete_at && site.frame_size > 0;
    // The frame pointer is saved some time after the room for it is made.
    let unsaved = whole.map(|it| Frame { fp: frame.fp, ..it });
    let (callers, is_in_body) = match (IS_X86, is_complete) {
        (true, true) => match memory.bytes(frame.pc.wrapping_sub(1), 0, 8).as_deref() {
            Some([_, 0x5d, ..]) => ([pushed, None, None], false),
            // A `ret`, and the polls for a safepoint between `pop rbp` and that.
            Some(
                [_, 0xc3, ..]
                | [0x5d, 0x49, 0x3b, ..]
                | [0x5d, 0x4d, 0x8b, ..]
                | [0xc9, 0x49, ..]
                | [_, 0x0f, 0x87, _, _, _, _, 0xc3]
                | [_, 0x41, 0x85, 0x02, 0xc3, ..],
            ) => ([bare, None, None], false),
            // A poll's slow path has no frame.
            _ => ([whole, bare, None], true),
        },
        (true, false) => {
            let length = frame.pc.saturating_sub(entry).min(LONGEST_PROLOGUE);
            let done = memory.bytes(entry, 0, length as usize).unwrap_or_default();
            match done
                .windows(3)
                .any(|it| matches!(it, [0x48, 0x81 | 0x83, 0xec]))
            {
                true => ([unsaved, whole, None], false),
                false => ([bare, pushed, None], false),
            }
        }
        (false, true) => ([whole, bare, None], true),
        (false, false) => {
            let lowered = bare.map(|it| Frame {
                sp: it.sp.wrapping_add(site.frame_size),
                ..it
            });
            ([bare, lowered, whole], false)
        }
    };
    // A barrier's slow path, or a move through the stack, pushes for a moment.
    let pushed = (1..MOST_PUSHED)
        .filter(|_| is_in_body)
        .map(|it| by_size(memory, frame.sp, site.frame_size + 8 * it));
    (
        callers.into_iter().chain(pushed).flatten().collect(),
        is_in_body,
    )
}

/// The same for a stub, or for the interpreter as it enters a method.
pub fn callers_of_stub(
    memory: &mut Reader,
    frame: &Frame,
    registers: &Registers,
    size: u64,
) -> Vec<Frame> {
    let bare = frameless(memory, frame, registers);
    let is_near = frame.fp.wrapping_sub(frame.sp) < LARGEST_STUB_FRAME;
    let chained = Frame::by_frame_pointer(memory, frame.fp).filter(|_| is_near);
    let mut callers = vec![
        bare,
        by_size(memory, frame.sp, size).filter(|_| size > 0),
        chained,
    ];
    callers.push(by_size(memory, frame.sp, 16));
    // The barrier at a method's entry pushes a word before its frame pointer.
    let behind_barrier = Frame::by_frame_pointer(memory, frame.fp.wrapping_add(8)).zip(chained);
    callers.push(behind_barrier.map(|(it, chained)| Frame {
        fp: chained.fp,
        ..it
    }));
    for pushed in (0..MOST_PUSHED)
        .map(|count| frame.sp.wrapping_add(8 * count))
        .filter(|_| IS_X86)
    {
        let caller = frameless(
            memory,
            &Frame {
                sp: pushed,
                ..*frame
            },
            registers,
        );
        // C1 pushes the two arguments of its check for a subtype.
        callers.extend([
            caller,
            caller.map(|it| Frame {
                sp: it.sp.wrapping_add(16),
                ..it
            }),
        ]);
    }
    // Arguments are being moved, and a register has the caller's sp.
    let saved_sp = memory.word(frame.fp.wrapping_sub(CALLER_SP_SLOT), 0);
    callers.push(chained.zip(saved_sp).map(|(it, sp)| Frame { sp, ..it }));
    let popped =
        (registers.get(RAX).filter(|_| IS_X86)).map(|pc| Frame::returning_to(pc, 0, frame.fp));
    for sp in CALLER_SP_REGISTERS
        .iter()
        .filter_map(|&it| registers.get(it))
    {
        callers.extend([bare, popped, chained].map(|caller| caller.map(|it| Frame { sp, ..it })));
    }
    callers
        .into_iter()
        .flatten()
        .filter(|it| it.sp >= frame.sp)
        .collect()
}
