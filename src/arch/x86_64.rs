//! x86-64.

use super::{Call, call_numbers};
use crate::model::registers::Registers;

pub const NAME: &str = "x86_64";

// Registers, by their DWARF numbers.
pub const REGISTER_COUNT: usize = 16;
pub const FP: u16 = 6;
pub const SP: u16 = 7;
/// The column of the return address in unwind tables.
pub const RETURN_ADDRESS: u16 = 16;
/// rbx, rbp and r12 to r15.
pub const CALLEE_SAVED: u32 = 1 << 3 | 1 << 6 | 0xf << 12;
pub const CALL_ARGUMENTS: [u16; 6] = [5, 4, 1, 10, 8, 9];
pub const CALL_RESULT: u16 = 0;

/// Bytes below sp that still belong to the frame.
pub const RED_ZONE: u64 = 128;
pub const CALL_INSTRUCTION: &[u8] = &[0x0f, 0x05];
/// Whether a thread's registers tell at a signal's stop that it is leaving a system call.
pub const REMEMBERS_CALL: bool = true;

pub const PTHREAD_MUTEX_SIZE: u64 = 40;
/// Where a thread's id is in what its `pthread_t` points to: with glibc, and with musl.
pub const PTHREAD_TID: (u64, u64) = (0x2d0, 0x30);

/// The registers of a perf sample: rax to rip, then r8 to r15.
pub const PERF_REGISTERS: u64 = 0x00ff_01ff;

pub(super) const OWN_CALLS: &[(&str, i64)] = call_numbers!(
    SYS_poll SYS_select SYS_epoll_wait SYS_pause SYS_open SYS_creat SYS_stat SYS_lstat SYS_access
    SYS_readlink SYS_unlink SYS_rename SYS_renameat SYS_mkdir SYS_rmdir SYS_link SYS_symlink
    SYS_chmod SYS_chown SYS_getdents SYS_fork SYS_vfork SYS_sendfile SYS_sync_file_range
    SYS_fadvise64 SYS_lchown SYS_mknod
);
pub(super) const UNLISTED_CALLS: &[(&str, i64)] = &[("SYS_io_pgetevents", 333)];

// Places in `user_regs_struct`.
const RAX: usize = 10;
const ORIG_RAX: usize = 15;
const RIP: usize = 16;
const RSP: usize = 19;
const BY_DWARF_NUMBER: [usize; 16] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0];

/// Restarts a call unless a signal handler runs first. Never reaches user space.
const ERESTARTNOHAND: i64 = 514;

/// The registers as ptrace reads and writes them.
#[derive(Clone, Copy)]
pub struct UserRegisters(pub [u64; 27]);

impl UserRegisters {
    pub const ZERO: Self = Self([0; 27]);

    pub fn pc(&self) -> u64 {
        self.0[RIP]
    }

    pub fn sp(&self) -> u64 {
        self.0[RSP]
    }

    pub fn for_unwinding(&self) -> Registers {
        numbered(self.pc(), BY_DWARF_NUMBER.map(|place| self.0[place]))
    }

    /// The call that the thread is in, if its number is not negative.
    pub fn call(&self) -> Call {
        Call {
            number: self.0[ORIG_RAX] as i64,
            arguments: CALL_ARGUMENTS.map(|number| self.0[BY_DWARF_NUMBER[usize::from(number)]]),
            pc: self.pc(),
            sp: self.sp(),
            result: self.0[RAX] as i64,
        }
    }

    /// At a system call stop: whether it may be the entry.
    pub fn may_be_entering(&self) -> bool {
        self.0[RAX] as i64 == -i64::from(libc::ENOSYS)
    }

    /// At a signal's or an interrupt's stop: has the call made again.
    pub fn restart(&mut self, call: &Call) {
        self.finish(call, -ERESTARTNOHAND);
        self.0[ORIG_RAX] = call.number as u64;
    }

    /// Has the call return `result`, for good.
    pub fn finish(&mut self, call: &Call, result: i64) {
        self.0[RAX] = result as u64;
        self.0[RIP] = call.pc;
        self.0[ORIG_RAX] = u64::MAX;
    }

    /// Goes back to make the call again. At an entry stop, this one is skipped.
    pub fn rewind(&mut self, call: &Call) {
        self.finish(call, call.number);
        self.set_arguments(call);
        self.0[RIP] = call.pc.wrapping_sub(CALL_INSTRUCTION.len() as u64);
    }

    pub fn set_arguments(&mut self, call: &Call) {
        for (number, value) in CALL_ARGUMENTS.into_iter().zip(call.arguments) {
            self.0[BY_DWARF_NUMBER[usize::from(number)]] = value;
        }
    }
}

/// Reads the words of a perf sample, given in the order of [`PERF_REGISTERS`].
pub fn from_perf(words: &[u64]) -> Option<Registers> {
    let words: &[u64; 17] = words.try_into().ok()?;
    let places = [0, 3, 2, 1, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 16];
    Some(numbered(words[8], places.map(|place| words[place])))
}

/// Removes whatever the processor adds to a return address.
pub fn code_address(return_address: u64) -> u64 {
    return_address
}

fn numbered(pc: u64, values: [u64; 16]) -> Registers {
    let mut registers = Registers::at(pc);
    for (number, value) in (0..).zip(values) {
        registers.set(number, Some(value));
    }
    registers
}
