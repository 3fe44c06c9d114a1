//! Registers and memory in; addresses and the reason why they end out.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod expression;
mod frame_pointer;
mod rule;
mod site;
mod space;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod walker;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
use aarch64 as machine;
pub use space::{AddressSpace, CodeRange, Image};
pub use walker::{Walk, Walker};
#[cfg(target_arch = "x86_64")]
use x86_64 as machine;

/// How to get from a frame to its caller.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Method {
    /// The frame pointer where a frame is known to have one, tables for the other frames, and the
    /// machine code where there is no table.
    #[default]
    Auto,
    /// Frame pointers, blindly, and tables only once a step fails.
    FramePointer,
    /// Tables alone.
    Tables,
}

/// What the bytes before a return address say.
#[derive(Clone, Copy, Debug, PartialEq)]
enum CallSite {
    NotACall,
    /// A call to this far from the return address.
    Direct(i64),
    Indirect,
}

/// Gives up to so many bytes of code at an address.
type ReadCode<'a> = dyn FnMut(u64, usize) -> Vec<u8> + 'a;
