//! Go's `.gopclntab`.

use super::Binary;

/// The function table of a Go program.
pub struct GoTable;

/// What the unwinder needs to know at one address of a Go function.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GoFrame {
    /// How far sp is below its value at the function's entry.
    pub sp_delta: u64,
    /// The function is the root of its stack (`TOPFRAME`).
    pub is_root: bool,
    /// The function moves sp to another stack (`SPWRITE`), so `sp_delta` may not hold.
    pub switches_stacks: bool,
}

impl GoTable {
    /// `None` if this is no Go program.
    pub fn load(_binary: &Binary) -> Option<Self> {
        None
    }

    /// The frame at a link-time address.
    pub fn frame(&self, _address: u64) -> Option<GoFrame> {
        None
    }

    /// The name of the function that holds a link-time address.
    pub fn function_name(&self, _address: u64) -> Option<&str> {
        None
    }
}
