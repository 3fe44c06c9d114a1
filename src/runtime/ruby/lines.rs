//! From a position in an instruction sequence to its line.
//!
//! A `succ_index_table` has a bit for each position at which an entry of `insns_info` begins. The number
//! of bits up to a position is stored whole for the first few, and for the others in three levels.

use crate::binary::bytes::{u32_at, u64_at};

/// Nine counts of seven bits fill each of the first six words.
const IMMEDIATE: usize = 54;
const IMMEDIATE_SIZE: usize = 48;
/// A block has the count before it, seven counts of nine bits, and 512 bits.
const BLOCK_SIZE: usize = 80;
pub const ENTRY_SIZE: usize = 12;

/// In bytes, for a sequence of so many words.
pub fn index_size(words: usize) -> usize {
    match words.checked_sub(IMMEDIATE) {
        None => words.div_ceil(9) * 8,
        Some(rest) => IMMEDIATE_SIZE + rest.div_ceil(512) * BLOCK_SIZE,
    }
}

pub fn line(index: &[u8], entries: &[u8], position: usize) -> Option<u32> {
    let count = match entries.len() {
        ENTRY_SIZE => 1,
        _ => rank(index, position)?,
    };
    u32_at(entries, count.checked_sub(1)? as usize * ENTRY_SIZE).filter(|&it| it as i32 > 0)
}

fn rank(index: &[u8], position: usize) -> Option<u64> {
    let Some(rest) = position.checked_sub(IMMEDIATE) else {
        return Some(u64_at(index, position / 9 * 8)? >> (position % 9 * 7) & 0x7f);
    };
    let block = index.get(IMMEDIATE_SIZE + rest / 512 * BLOCK_SIZE..)?;
    let word = rest % 512 / 64;
    let before = match word.checked_sub(1) {
        Some(earlier) => u64_at(block, 8)? >> (earlier * 9) & 0x1ff,
        None => 0,
    };
    let within = (u64_at(block, 16 + word * 8)? << (63 - rest % 64)).count_ones();
    Some(u64::from(u32_at(block, 0)?) + before + u64::from(within))
}
