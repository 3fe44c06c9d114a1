//! arm64's pointer authentication.

/// Removes the signature from a return address. Only the processor knows which bits hold it.
pub fn strip(mut address: u64) -> u64 {
    // SAFETY: `xpaclri` changes only the link register, and does nothing on older processors.
    unsafe {
        std::arch::asm!("hint #7", inout("lr") address, options(pure, nomem, nostack, preserves_flags));
    }
    address
}
