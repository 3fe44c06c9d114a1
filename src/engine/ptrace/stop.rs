//! A stopped thread: answers the lifecycle's questions and carries out its actions.

use super::lifecycle::{Actions, Edit, Facts, Limit};
use super::timeouts;
use super::transfers::{Shortfall, Transfer};
use crate::arch::{self, CALL_INSTRUCTION, Call, UserRegisters};
use crate::engine::calls;
use crate::model::Pid;
use crate::sys::memory::Remote;
use crate::sys::proc::{Status, Task, TaskFiles};
use crate::sys::{clock, ptrace};

pub struct Stop {
    pub task: Task,
    /// Read on first use. The inner `None` is for a thread that has been killed, or is 32-bit.
    registers: Option<Option<UserRegisters>>,
    is_foreign: bool,
}

impl Stop {
    pub fn new(task: Task) -> Self {
        Self {
            task,
            registers: None,
            is_foreign: false,
        }
    }

    fn tid(&self) -> Pid {
        self.task.tid
    }

    /// As they were when the thread stopped.
    pub fn registers(&mut self) -> Option<UserRegisters> {
        *self.registers.get_or_insert_with(|| {
            let mut registers = UserRegisters::ZERO;
            let size = ptrace::read_registers(self.task.tid, &mut registers.0).ok()?;
            self.is_foreign = size != size_of::<UserRegisters>();
            (!self.is_foreign).then_some(registers)
        })
    }

    /// Whether the thread runs 32-bit code.
    pub fn is_foreign(&mut self) -> bool {
        self.registers();
        self.is_foreign
    }

    /// The stack pointer, if the registers have been read.
    pub fn sp(&self) -> Option<u64> {
        Some(self.known_registers()?.sp())
    }

    /// `None` unless something has needed them.
    pub fn known_registers(&self) -> Option<UserRegisters> {
        self.registers?
    }

    /// Every step fails only if the thread has been killed, and then needs no release.
    pub fn carry_out(&mut self, actions: Actions) {
        if let Some(edit) = actions.edit
            && let Some(mut registers) = self.registers()
        {
            match edit {
                Edit::Restart(call) => registers.restart(&call),
                Edit::Finish(call, result) => registers.finish(&call, result),
                Edit::Concede(call) => registers.finish(&call, call.result),
                Edit::Skip(call) | Edit::Repeat(call, _) => registers.rewind(&call),
                Edit::Spoil(mut call, argument) => {
                    call.arguments[argument] = u64::MAX;
                    registers.set_arguments(&call);
                }
            }
            let _ = ptrace::write_registers(self.tid(), &mut registers.0);
            if matches!(edit, Edit::Skip(_)) && !arch::REMEMBERS_CALL {
                let _ = ptrace::write_call_number(self.tid(), -1);
            }
        }
        if actions.interrupt {
            let _ = ptrace::interrupt(self.tid());
        }
        let _ = ptrace::release(self.tid(), actions.release);
    }

    /// Completes the call that the registers suggest, if the thread is really leaving it. arm64
    /// keeps the first argument to itself, but shows it in `/proc` while the thread has a call
    /// number.
    fn recall(&self, mut call: Call) -> Option<Call> {
        if arch::REMEMBERS_CALL {
            return Some(call);
        }
        let before = call.pc.wrapping_sub(CALL_INSTRUCTION.len() as u64);
        let follows_call = self.has_call_instruction_at(before);
        if !follows_call || arch::call_name(call.number).is_none() {
            return None;
        }
        ptrace::write_call_number(self.tid(), call.number as i32).ok()?;
        let entry = TaskFiles::new(self.task).entry();
        ptrace::write_call_number(self.tid(), -1).ok()?;
        call.arguments[0] = entry.ok()??.call?.1[0];
        Some(call)
    }

    fn has_call_instruction_at(&self, address: u64) -> bool {
        Remote::of(self.tid()).bytes(address, CALL_INSTRUCTION.len()) == CALL_INSTRUCTION
    }

    fn status(&self) -> Option<Status> {
        self.task.status().ok()
    }
}

impl Facts for Stop {
    fn now(&mut self) -> u64 {
        clock::now()
    }

    fn call(&mut self) -> Option<(Call, bool)> {
        let registers = self.registers()?;
        Some((registers.call(), registers.may_be_entering()))
    }

    fn interrupted_call(&mut self) -> Option<Call> {
        let call = self.registers()?.call();
        let errno = calls::traits(call.number).effect.errno();
        let has_failed = call.result == -i64::from(errno.unwrap_or(libc::EINTR));
        (has_failed && call.number >= 0).then(|| self.recall(call))?
    }

    fn short_transfer(&mut self) -> Option<(Call, Shortfall)> {
        let call = self.registers()?.call();
        let call = (Transfer::of(self.task, call).is_short()).then(|| self.recall(call))??;
        Some((call, Transfer::of(self.task, call).shortfall()?))
    }

    fn restarting_call(&mut self) -> Option<Call> {
        let mut call = self.registers().filter(|_| !arch::REMEMBERS_CALL)?.call();
        let is_before_call = self.has_call_instruction_at(call.pc);
        call.pc = call.pc.wrapping_add(CALL_INSTRUCTION.len() as u64);
        is_before_call.then_some(call)
    }

    fn is_ignored(&mut self, signal: i32) -> bool {
        (self.status()).is_some_and(|status| is_ignored(&status, signal))
    }

    fn has_handler(&mut self, signal: i32) -> bool {
        (self.status()).is_none_or(|status| status.has_bit("SigCgt", signal as u32 - 1))
    }

    fn limit(&mut self, call: &Call) -> Limit {
        timeouts::limit(self.task, call)
    }

    fn may_skip_calls(&mut self) -> bool {
        (self.status()).is_some_and(|status| status.number("Seccomp").unwrap_or(0) == 0)
    }
}

/// Whether a process ignores a signal, by its own choice or by default.
pub fn is_ignored(status: &Status, signal: i32) -> bool {
    use libc::{SIGCHLD, SIGCONT, SIGURG, SIGWINCH};
    let is_in = |mask| status.has_bit(mask, signal as u32 - 1);
    is_in("SigIgn") || matches!(signal, SIGCHLD | SIGCONT | SIGURG | SIGWINCH) && !is_in("SigCgt")
}
