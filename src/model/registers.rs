//! A thread's registers, as far as they are known.

/// General registers by their DWARF numbers, and the pc.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub struct Registers {
    pub pc: u64,
    values: [u64; Self::COUNT],
    known: u32,
}

impl Registers {
    pub const COUNT: usize = 32;

    /// Only the pc is known.
    pub fn at(pc: u64) -> Self {
        Self {
            pc,
            values: [0; Self::COUNT],
            known: 0,
        }
    }

    pub fn get(&self, number: u16) -> Option<u64> {
        let value = self.values.get(usize::from(number))?;
        (self.known >> number & 1 == 1).then_some(*value)
    }

    /// `None` makes the register unknown. Numbers beyond the general registers are ignored.
    pub fn set(&mut self, number: u16, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(usize::from(number)) {
            *slot = value.unwrap_or(0);
            self.known = self.known & !(1 << number) | u32::from(value.is_some()) << number;
        }
    }
}
