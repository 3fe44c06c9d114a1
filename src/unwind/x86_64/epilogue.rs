//! Finds a frame's caller without a table, by following the code until it returns.

use iced_x86::{
    Code, Decoder, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};
use rustc_hash::FxHashSet;

use crate::arch::{CALLEE_SAVED, FP, SP};
use crate::unwind::ReadCode;
use crate::unwind::rule::{Rule, Saved};
use crate::unwind::site::Plan;

const MOST_INSTRUCTIONS: usize = 4000;
const CODE_CHUNK: usize = 512;
/// Stands for sp after it has been rounded down: a place to push to, though no register says where.
const ALIGNED: u16 = u16::MAX;

/// A value, in terms of the registers at the start.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Value {
    Unknown,
    /// A register plus an offset.
    Sum(u16, i64),
    /// The word at such a sum.
    Word(u16, i64),
}

/// One way through the code.
#[derive(Clone)]
struct Path {
    pc: u64,
    registers: [Value; 16],
    /// Pushes so far: address and value.
    stored: Vec<(Value, Value)>,
    /// The value of sp at each call that was passed.
    calls: Vec<Value>,
}

pub(super) fn plan(pc: u64, read: &mut ReadCode) -> Plan {
    let mut paths = vec![Path {
        pc,
        registers: std::array::from_fn(|number| Value::Sum(number as u16, 0)),
        stored: Vec::new(),
        calls: Vec::new(),
    }];
    let (mut seen, mut factory) = (FxHashSet::default(), InstructionInfoFactory::new());
    let (mut start, mut code) = (0, Vec::new());
    while let Some(mut path) = paths.pop() {
        let mut previous = Code::INVALID;
        while seen.len() < MOST_INSTRUCTIONS && seen.insert(path.pc) {
            if path.pc < start || (path.pc - start).saturating_add(15) > code.len() as u64 {
                (start, code) = (path.pc, read(path.pc, CODE_CHUNK));
            }
            let bytes = &code[(path.pc - start) as usize..];
            let instruction = Decoder::with_ip(64, bytes, path.pc, 0).decode();
            path.pc = instruction.next_ip();
            match instruction.flow_control() {
                // A thread's first function ends with `exit`.
                _ if (previous, instruction.code()) == (Code::Syscall, Code::Hlt) => {
                    return Plan::Root;
                }
                _ if instruction.code() == Code::Hlt => break,
                _ if instruction.code() == Code::Syscall => path.forget_scratch(),
                FlowControl::Next => path.run(&instruction, &mut factory),
                FlowControl::Call | FlowControl::IndirectCall => {
                    path.calls.push(path.registers[usize::from(SP)]);
                    path.forget_scratch();
                }
                FlowControl::UnconditionalBranch => path.pc = instruction.near_branch_target(),
                FlowControl::ConditionalBranch => paths.push(Path {
                    pc: instruction.near_branch_target(),
                    ..path.clone()
                }),
                FlowControl::Return => match path.rule() {
                    Some(rule) => return Plan::Guess(Some(rule)),
                    None => break,
                },
                // A tail call through the GOT leaves the stack as a return would.
                FlowControl::IndirectBranch if instruction.is_ip_rel_memory_operand() => {
                    match path.rule() {
                        Some(rule) => return Plan::Guess(Some(rule)),
                        None => break,
                    }
                }
                _ => break,
            }
            previous = instruction.code();
        }
    }
    Plan::Guess(None)
}

impl Value {
    fn plus(self, more: i64) -> Self {
        match self {
            Self::Sum(base, offset) => Self::Sum(base, offset.wrapping_add(more)),
            _ => Self::Unknown,
        }
    }
}

impl Path {
    fn run(&mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) {
        let (sp, fp) = (usize::from(SP), usize::from(FP));
        let first = number(instruction.op0_register());
        let constant = instruction.try_immediate(1).ok().map(|value| value as i64);
        match (instruction.mnemonic(), first, constant) {
            (Mnemonic::Push | Mnemonic::Pushfq, ..) => {
                let value = self.get(instruction.op0_register());
                self.registers[sp] = self.registers[sp].plus(-8);
                self.stored.push((self.registers[sp], value));
            }
            (Mnemonic::Pop | Mnemonic::Popfq, ..) => self.pop(first),
            (Mnemonic::Leave, ..) => {
                self.registers[sp] = self.registers[fp];
                self.pop(Some(fp));
            }
            (Mnemonic::Add, Some(to), Some(by)) => self.registers[to] = self.registers[to].plus(by),
            (Mnemonic::Sub, Some(to), Some(by)) => {
                self.registers[to] = self.registers[to].plus(by.wrapping_neg());
            }
            (Mnemonic::And, Some(to), Some(_)) if to == sp => {
                self.stored
                    .retain(|(place, _)| !matches!(place, Value::Sum(ALIGNED, _)));
                self.registers[sp] = Value::Sum(ALIGNED, 0);
            }
            (Mnemonic::Lea, Some(to), _) => self.registers[to] = self.address(instruction),
            (Mnemonic::Mov, Some(to), _) if instruction.op1_kind() == OpKind::Memory => {
                self.registers[to] = self.load(self.address(instruction));
            }
            (Mnemonic::Mov, Some(to), _) => {
                self.registers[to] = self.get(instruction.op1_register());
            }
            (Mnemonic::Mov, ..) if instruction.op0_kind() == OpKind::Memory => {
                let value = self.get(instruction.op1_register());
                self.stored.push((self.address(instruction), value));
            }
            _ => {
                for used in factory.info(instruction).used_registers() {
                    let is_read = matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
                    if let Some(to) = number(used.register().full_register()).filter(|_| !is_read) {
                        self.registers[to] = Value::Unknown;
                    }
                }
            }
        }
    }

    fn get(&self, register: Register) -> Value {
        number(register).map_or(Value::Unknown, |number| self.registers[number])
    }

    fn address(&self, instruction: &Instruction) -> Value {
        let base = self.get(instruction.memory_base());
        match instruction.memory_index() {
            Register::None => base.plus(instruction.memory_displacement64() as i64),
            _ => Value::Unknown,
        }
    }

    fn load(&self, address: Value) -> Value {
        let Value::Sum(base, offset) = address else {
            return Value::Unknown;
        };
        let stored = self.stored.iter().rfind(|(place, _)| *place == address);
        let earlier = if base == ALIGNED {
            Value::Unknown
        } else {
            Value::Word(base, offset)
        };
        stored.map_or(earlier, |&(_, value)| value)
    }

    fn pop(&mut self, into: Option<usize>) {
        let sp = self.registers[usize::from(SP)];
        self.registers[usize::from(SP)] = sp.plus(8);
        if let Some(into) = into {
            self.registers[into] = self.load(sp);
        }
    }

    fn forget_scratch(&mut self) {
        for (number, value) in self.registers.iter_mut().enumerate() {
            if (CALLEE_SAVED | 1 << SP) >> number & 1 == 0 {
                *value = Value::Unknown;
            }
        }
    }

    /// The rule, if the path is about to return.
    fn rule(&self) -> Option<Rule> {
        let Value::Word(base, slot) = self.load(self.registers[usize::from(SP)]) else {
            return None;
        };
        // After a call that never returns comes another function, whose return isn't ours.
        let is_ours = |sp: &Value| !matches!(*sp, Value::Sum(b, at) if b == base && at >= slot);
        if !self.calls.iter().all(is_ours) || base == SP && slot < 0 {
            return None;
        }
        let cfa = slot.wrapping_add(8);
        let saved = (0..).zip(self.registers).filter_map(|(number, value)| {
            let place = match value {
                _ if number == SP || value == Value::Sum(number, 0) => return None,
                Value::Sum(other, 0) if other != ALIGNED => Saved::In(other),
                Value::Word(from, at) if from == base => Saved::At(at.wrapping_sub(cfa)),
                _ => Saved::Lost,
            };
            Some((number, place))
        });
        Some(Rule::new(base, cfa, Saved::At(-8), saved.collect()))
    }
}

/// The DWARF number of a whole general register.
fn number(register: Register) -> Option<usize> {
    const BY_ENCODING: [usize; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
    register
        .is_gpr64()
        .then(|| BY_ENCODING.get(register.number()).copied())?
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::for_all;

    fn plan_of(code: &[u8]) -> Plan {
        let read = &mut |at, _| code.get(at as usize..).unwrap_or_default().to_vec();
        plan(0, read)
    }

    fn guess(base: u16, offset: i64, saved: Vec<(u16, Saved)>) -> Plan {
        Plan::Guess(Some(Rule::new(base, offset, Saved::At(-8), saved)))
    }

    #[test]
    fn epilogues_give_their_rules() {
        // add $24, %rsp; pop %rbx; ret
        let saved = vec![(3, Saved::At(-16))];
        assert_eq!(plan_of(b"\x48\x83\xc4\x18\x5b\xc3"), guess(SP, 40, saved));
        // leave; ret
        let saved = vec![(FP, Saved::At(-16))];
        assert_eq!(plan_of(b"\xc9\xc3"), guess(FP, 16, saved));
        // push %rbp; mov %rsp, %rbp; and $-32, %rsp; leave; ret
        let whole = b"\x55\x48\x89\xe5\x48\x83\xe4\xe0\xc9\xc3";
        assert_eq!(plan_of(whole), guess(SP, 8, vec![]));
    }

    #[test]
    fn the_function_after_a_last_call_is_not_believed() {
        assert_eq!(plan_of(b"\xe8\0\0\0\0\x53\x5b\xc3"), Plan::Guess(None));
    }

    #[test]
    fn any_bytes_give_a_guess_at_most() {
        for_all(prop::collection::vec(any::<u8>(), 0..200), |code| {
            assert!(matches!(plan_of(&code), Plan::Guess(_) | Plan::Root));
        });
    }
}
