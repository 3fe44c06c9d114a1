//! DWARF expressions in unwind tables.

use gimli::{EndianSlice, EvaluationResult, LittleEndian, Location, Value};

use crate::model::observation::Memory;
use crate::model::record::StackEnd;
use crate::model::registers::Registers;

/// x86-64's column for the pc, which the expressions for PLT stubs read.
const PC: u16 = 16;
const MOST_OPERATIONS: u32 = 1000;

/// The expression's value. `cfa` is pushed first if given.
pub fn evaluate(
    bytes: &[u8],
    cfa: Option<u64>,
    registers: &Registers,
    memory: &mut dyn Memory,
) -> Result<u64, StackEnd> {
    let encoding = gimli::Encoding {
        address_size: 8,
        format: gimli::Format::Dwarf32,
        version: 4,
    };
    let bad = |_| StackEnd::BadUnwindInfo;
    let mut evaluation = gimli::Evaluation::new(EndianSlice::new(bytes, LittleEndian), encoding);
    evaluation.set_max_iterations(MOST_OPERATIONS);
    if let Some(cfa) = cfa {
        evaluation.set_initial_value(cfa);
    }
    let mut state = evaluation.evaluate();
    loop {
        state = match state.map_err(bad)? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresRegister { register, .. } => {
                let value = match register.0 {
                    PC if cfg!(target_arch = "x86_64") => registers.pc,
                    number => registers.get(number).ok_or(StackEnd::UnknownRegister)?,
                };
                evaluation.resume_with_register(Value::Generic(value))
            }
            EvaluationResult::RequiresMemory { address, size, .. } => {
                let mask = u64::MAX >> (64 - 8 * u32::from(size.clamp(1, 8)));
                evaluation.resume_with_memory(Value::Generic(memory.word(address)? & mask))
            }
            _ => return Err(StackEnd::BadUnwindInfo),
        };
    }
    match evaluation.as_result().first().map(|piece| &piece.location) {
        Some(Location::Address { address }) => Ok(*address),
        Some(Location::Value { value }) => value.to_u64(u64::MAX).map_err(bad),
        _ => Err(StackEnd::BadUnwindInfo),
    }
}
