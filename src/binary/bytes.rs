//! Reads values out of untrusted bytes.

/// The little-endian `u32` at `offset`.
pub fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The little-endian `u64` at `offset`.
pub fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The NUL-terminated string at `offset`; empty if there is none of a believable length.
pub fn string_at(bytes: &[u8], offset: usize) -> &[u8] {
    const LONGEST: usize = 64 << 10;
    let rest = bytes.get(offset..).unwrap_or_default();
    let string = std::ffi::CStr::from_bytes_until_nul(&rest[..rest.len().min(LONGEST)]);
    string.map_or(&[], |string| string.to_bytes())
}
