//! CRC-32 (the zip polynomial) over fixed blocks, which combine into the CRC of the whole.

use std::ops::Range;

use crc32fast::Hasher;

/// The number of bytes that one checksum covers. Format version 1 fixes it.
pub const BLOCK: u64 = 256 << 10;

pub fn crc(bytes: &[u8]) -> u32 {
    crc32fast::hash(bytes)
}

/// The CRC of several slices laid end to end.
pub fn crc_of_parts<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u32 {
    let mut hasher = Hasher::new();
    parts.into_iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}

/// The CRC of two byte strings laid end to end, from the CRC of each.
pub fn combine(first: u32, second: u32, second_len: u64) -> u32 {
    // The CRC of nothing is 0, and 0 stays 0 however far it is shifted.
    if first == 0 {
        return second;
    }
    let mut hasher = Hasher::new_with_initial(first);
    hasher.combine(&Hasher::new_with_initial_len(second, second_len));
    hasher.finalize()
}

/// The CRC of `len` bytes from the CRCs of their blocks.
pub fn combine_blocks(blocks: impl IntoIterator<Item = u32>, len: u64) -> u32 {
    let lens = split(0..len).map(|block| block.end - block.start);
    blocks.into_iter().zip(lens).fold(0, |whole, (block, len)| combine(whole, block, len))
}

pub fn block_count(len: u64) -> usize {
    len.div_ceil(BLOCK) as usize
}

/// The index of the block that holds byte `offset`.
pub fn block_of(offset: u64) -> usize {
    (offset / BLOCK) as usize
}

/// Cuts a range at every block boundary.
pub fn split(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let end = range.end.min((start - start % BLOCK).saturating_add(BLOCK));
        (start < end).then(|| std::mem::replace(&mut start, end)..end)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_published_check_value() {
        assert_eq!(crc(b"123456789"), 0xCBF4_3926);
    }

    #[test]
    fn blocks_combine_into_the_crc_of_the_whole() {
        let bytes: Vec<u8> = (0..2 * BLOCK + 77).map(|i| (i * 31 % 251) as u8).collect();
        for len in [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + 77] {
            let whole = &bytes[..len as usize];
            assert_eq!(combine_blocks(whole.chunks(BLOCK as usize).map(crc), len), crc(whole));
        }
    }

    #[test]
    fn split_cuts_at_block_boundaries() {
        let pieces: Vec<_> = split(5..2 * BLOCK + 1).collect();
        assert_eq!(pieces, [5..BLOCK, BLOCK..2 * BLOCK, 2 * BLOCK..2 * BLOCK + 1]);
    }
}
