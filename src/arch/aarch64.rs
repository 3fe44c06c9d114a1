//! arm64.

use super::{Call, call_numbers};
use crate::model::registers::Registers;
pub use crate::sys::authentication::strip as code_address;

pub const NAME: &str = "aarch64";

// Registers, by their DWARF numbers.
pub const REGISTER_COUNT: usize = 32;
pub const FP: u16 = 29;
pub const SP: u16 = 31;
/// The link register.
pub const RETURN_ADDRESS: u16 = 30;
pub const CALL_ARGUMENTS: [u16; 6] = [0, 1, 2, 3, 4, 5];

/// Bytes below sp that still belong to the frame.
pub const RED_ZONE: u64 = 0;
/// `svc #0`.
pub const CALL_INSTRUCTION: &[u8] = &[0x01, 0x00, 0x00, 0xd4];
/// Whether a thread's registers tell at a signal's stop that it is leaving a system call. The
/// kernel forgets the call and decides on a restart before that stop, and the result has
/// overwritten the first argument.
pub const REMEMBERS_CALL: bool = false;

pub const PTHREAD_MUTEX_SIZE: u64 = 48;
/// Where a thread's id is in what its `pthread_t` points to: with glibc, and with musl.
pub const PTHREAD_TID: (u64, u64) = (0xd0, 0x20);

/// The registers of a perf sample: x0 to x30, sp and pc.
pub const PERF_REGISTERS: u64 = (1 << 33) - 1;

pub(super) const OWN_CALLS: &[(&str, i64)] = call_numbers!();
pub(super) const UNLISTED_CALLS: &[(&str, i64)] = &[
    ("SYS_renameat", 38),
    ("SYS_sendfile", 71),
    ("SYS_sync_file_range", 84),
    ("SYS_fadvise64", 223),
    ("SYS_io_pgetevents", 292),
];

// Places in `user_pt_regs`, beyond x0 to x30.
const CALL_NUMBER: usize = 8;
const PC: usize = 32;
/// During a system call stop the kernel puts 0 here for an entry and 1 for an exit.
const DIRECTION: usize = 7;

/// The registers as ptrace reads and writes them.
#[derive(Clone, Copy)]
pub struct UserRegisters(pub [u64; 34]);

impl UserRegisters {
    pub const ZERO: Self = Self([0; 34]);

    pub fn pc(&self) -> u64 {
        self.0[PC]
    }

    pub fn sp(&self) -> u64 {
        self.0[usize::from(SP)]
    }

    pub fn for_unwinding(&self) -> Registers {
        numbered(self.pc(), &self.0)
    }

    /// The call that the thread is in, if it is in one. After the entry, the first argument is
    /// really the result.
    pub fn call(&self) -> Call {
        Call {
            number: self.0[CALL_NUMBER] as i64,
            arguments: CALL_ARGUMENTS.map(|number| self.0[usize::from(number)]),
            pc: self.pc(),
            sp: self.sp(),
            result: self.0[0] as i64,
        }
    }

    /// At a system call stop: whether it may be the entry.
    pub fn may_be_entering(&self) -> bool {
        self.0[DIRECTION] == 0
    }

    /// At a signal's or an interrupt's stop: has the call made again.
    pub fn restart(&mut self, call: &Call) {
        self.rewind(call);
    }

    /// Has the call return `result`, for good.
    pub fn finish(&mut self, call: &Call, result: i64) {
        self.0[0] = result as u64;
        self.0[PC] = call.pc;
    }

    /// Goes back to make the call again. At an entry stop, its number must be cleared as well.
    pub fn rewind(&mut self, call: &Call) {
        self.set_arguments(call);
        self.0[PC] = call.pc.wrapping_sub(CALL_INSTRUCTION.len() as u64);
    }

    pub fn set_arguments(&mut self, call: &Call) {
        self.0[..call.arguments.len()].copy_from_slice(&call.arguments);
    }
}

/// Reads the words of a perf sample, given in the order of [`PERF_REGISTERS`].
pub fn from_perf(words: &[u64]) -> Option<Registers> {
    Some(numbered(*words.get(PC)?, words))
}

fn numbered(pc: u64, values: &[u64]) -> Registers {
    let mut registers = Registers::at(pc);
    for (number, &value) in (0..=SP).zip(values) {
        registers.set(number, Some(value));
    }
    registers
}
