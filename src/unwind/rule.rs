//! One step from a frame to its caller, however it was found out.

use gimli::{CfaRule, RegisterRule, UnwindContext};

use super::expression::evaluate;
use crate::arch::{self, FP, RETURN_ADDRESS, SP};
use crate::binary::Description;
use crate::model::observation::Memory;
use crate::model::record::StackEnd;
use crate::model::registers::Registers;

/// Where the caller's registers are, relative to the canonical frame address (CFA): the value
/// that sp had before the call. A register that isn't listed is unchanged.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub cfa: Cfa,
    pub return_address: Saved,
    pub saved: Vec<(u16, Saved)>,
    /// The caller was interrupted, so its pc is no return address.
    pub is_signal: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cfa {
    Register(u16, i64),
    Expression(Box<[u8]>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Saved {
    Lost,
    In(u16),
    At(i64),
    Is(i64),
    AtExpression(Box<[u8]>),
    IsExpression(Box<[u8]>),
}

impl Rule {
    pub fn new(base: u16, offset: i64, return_address: Saved, saved: Vec<(u16, Saved)>) -> Self {
        Self {
            cfa: Cfa::Register(base, offset),
            return_address,
            saved,
            is_signal: false,
        }
    }

    /// Sp points at a signal frame, which holds `registers` and then the pc from `offset` on.
    pub fn signal(offset: i64, registers: impl IntoIterator<Item = u16>) -> Self {
        let slots = (offset..).step_by(8).map(Saved::At);
        let saved: Vec<_> = registers.into_iter().zip(slots).collect();
        let pc = Saved::At(offset + 8 * saved.len() as i64);
        Self {
            is_signal: true,
            ..Self::new(SP, 0, pc, saved)
        }
    }

    /// What a table says of a link-time address.
    pub fn from_table(
        function: &Description,
        context: &mut UnwindContext<usize>,
        address: u64,
    ) -> gimli::Result<Self> {
        let row = function.row(context, address)?;
        let bytes = |expression| function.expression(expression).map(Box::from);
        let cfa = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Cfa::Register(register.0, offset),
            CfaRule::Expression(expression) => Cfa::Expression(bytes(expression)?),
        };
        let return_column = function.return_address_register();
        let (mut return_address, mut saved) = (Saved::In(return_column.0), Vec::new());
        for (register, rule) in row.registers() {
            let place = match *rule {
                RegisterRule::SameValue => Saved::In(register.0),
                RegisterRule::Register(other) => Saved::In(other.0),
                RegisterRule::Offset(offset) => Saved::At(offset),
                RegisterRule::ValOffset(offset) => Saved::Is(offset),
                RegisterRule::Expression(expression) => Saved::AtExpression(bytes(expression)?),
                RegisterRule::ValExpression(expression) => Saved::IsExpression(bytes(expression)?),
                _ => Saved::Lost,
            };
            if *register == return_column {
                return_address = place;
            } else if usize::from(register.0) < arch::REGISTER_COUNT {
                saved.push((register.0, place));
            }
        }
        Ok(Self {
            cfa,
            return_address,
            saved,
            is_signal: function.is_signal_trampoline(),
        })
    }

    pub fn needs_frame_pointer(&self) -> bool {
        matches!(self.cfa, Cfa::Register(FP, _))
    }

    /// The caller's registers.
    pub fn apply(&self, frame: &Registers, memory: &mut dyn Memory) -> Result<Registers, StackEnd> {
        let cfa = match &self.cfa {
            Cfa::Register(base, offset) => {
                let base = frame.get(*base).ok_or(StackEnd::UnknownRegister)?;
                base.wrapping_add_signed(*offset)
            }
            Cfa::Expression(bytes) => evaluate(bytes, None, frame, memory)?,
        };
        let mut caller = *frame;
        caller.pc = arch::code_address(self.return_address.value(cfa, frame, memory)?);
        caller.set(SP, Some(cfa));
        caller.set(RETURN_ADDRESS, None);
        for (register, place) in &self.saved {
            let value = place.value(cfa, frame, memory).ok();
            // Tables don't mention the pops of an epilogue, and a perf sample has no bytes
            // below sp. What is there has been restored already.
            let popped = matches!(place, Saved::At(offset)
                if Some(cfa.wrapping_add_signed(*offset)) < frame.get(SP));
            if value.is_some() || !popped {
                caller.set(*register, value);
            }
        }
        Ok(caller)
    }
}

impl Saved {
    fn value(&self, cfa: u64, frame: &Registers, memory: &mut dyn Memory) -> Result<u64, StackEnd> {
        match self {
            Self::Lost => Err(StackEnd::UnknownRegister),
            Self::In(register) => frame.get(*register).ok_or(StackEnd::UnknownRegister),
            Self::At(offset) => memory.word(cfa.wrapping_add_signed(*offset)),
            Self::Is(offset) => Ok(cfa.wrapping_add_signed(*offset)),
            Self::AtExpression(bytes) => {
                let address = evaluate(bytes, Some(cfa), frame, memory)?;
                memory.word(address)
            }
            Self::IsExpression(bytes) => evaluate(bytes, Some(cfa), frame, memory),
        }
    }
}
