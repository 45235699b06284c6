//! The digest, by which two copies of a tensor's bytes are compared.
//!
//! The bytes are read as signed words of four bytes, with zeros after the end. The digest is the
//! sum, modulo 2^64, of each word times an odd coefficient that its position decides. So a device
//! can compute it with a product and a sum, and the digests of any pieces add up to the whole's.
//!
//! A change to one word always shows. Any other escapes about once in 2^64 times, or 2^32 if it is
//! only to the words' highest bits. It does not resist forgery.
//!
//! A checkpoint records the digests of buffers that it does not save, so it must not change.

use super::fingerprint::mix;
use crate::simd::dot_product;

const WORD: usize = 4;
const BLOCK: usize = 2048;

/// A word's coefficient is the product of its block's and of this one, for its place in the block.
pub const IN_BLOCK: [u64; BLOCK] = {
    let (mut table, mut at) = ([0; BLOCK], 0);
    while at < BLOCK {
        table[at] = mix(at as u64) | 1;
        at += 1;
    }
    table
};

/// The same as `low + 2^32 * high`, since AVX2 cannot multiply numbers of 64 bits.
static HALVES: [[i32; BLOCK]; 2] = {
    let ([mut low, mut high], mut at) = ([[0; BLOCK]; 2], 0);
    while at < BLOCK {
        low[at] = IN_BLOCK[at] as i32;
        high[at] = (IN_BLOCK[at].wrapping_sub(low[at] as u64) >> 32) as i32;
        at += 1;
    }
    [low, high]
};

/// The digest of consecutive blocks, from the sum of each one's words times [`IN_BLOCK`].
pub fn of_block_sums(first_block: usize, sums: impl IntoIterator<Item = u64>) -> u64 {
    let weighted = |(sum, block): (u64, usize)| sum.wrapping_mul(mix((BLOCK + block) as u64) | 1);
    sums.into_iter().zip(first_block..).map(weighted).fold(0, u64::wrapping_add)
}

/// The digest of a piece that starts `offset` bytes into its tensor.
pub fn of_bytes(offset: usize, bytes: &[u8]) -> u64 {
    let (head, rest) = bytes.split_at(bytes.len().min(offset.wrapping_neg() % WORD));
    let (words, tail) = rest.as_chunks();
    let first = offset.div_ceil(WORD);
    of_part_of_a_word(offset, head)
        .wrapping_add(of_words(first, words))
        .wrapping_add(of_part_of_a_word((first + words.len()) * WORD, tail))
}

fn of_part_of_a_word(offset: usize, bytes: &[u8]) -> u64 {
    if bytes.is_empty() {
        return 0;
    }
    let mut word = [0; WORD];
    word[offset % WORD..][..bytes.len()].copy_from_slice(bytes);
    of_words(offset / WORD, &[word])
}

fn of_words(first: usize, words: &[[u8; WORD]]) -> u64 {
    let (head, rest) = words.split_at(words.len().min(BLOCK - first % BLOCK));
    let later = rest.chunks(BLOCK).map(|block| block_sum(block, 0));
    of_block_sums(first / BLOCK, [block_sum(head, first % BLOCK)].into_iter().chain(later))
}

/// For words that begin at `start` in their block.
fn block_sum(words: &[[u8; WORD]], start: usize) -> u64 {
    dot_product(words, &HALVES[0][start..], &HALVES[1][start..])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn noise(seed: u64, len: usize) -> Vec<u8> {
        (0..len as u64).map(|at| mix(seed ^ at) as u8).collect()
    }

    #[test]
    fn the_coefficients_are_those_that_checkpoints_have_recorded() {
        let minus_three = (-3i64 as u64).wrapping_mul(0xE220_A839_7B1D_CDAF);
        assert_eq!(of_bytes(0, &(-3i32).to_le_bytes()), minus_three.wrapping_mul(mix(2048) | 1));
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn the_halves_give_the_sum_that_the_whole_coefficients_do(seed: u64, start in 0..BLOCK) {
            let bytes = noise(seed, WORD * (BLOCK - start));
            let words = bytes.as_chunks().0;
            let numbers = words.iter().map(|&word| i32::from_le_bytes(word) as u64);
            let products = numbers.zip(&IN_BLOCK[start..]).map(|(a, &b)| a.wrapping_mul(b));
            prop_assert_eq!(block_sum(words, start), products.fold(0, u64::wrapping_add));
        }

        #[test]
        fn the_digests_of_pieces_add_up(seed: u64, len in 0..20_000usize, cut: prop::sample::Index) {
            let (bytes, cut) = (noise(seed, len), cut.index(len + 1));
            let sum = of_bytes(0, &bytes[..cut]).wrapping_add(of_bytes(cut, &bytes[cut..]));
            prop_assert_eq!(sum, of_bytes(0, &bytes));
        }

        #[test]
        fn a_swap_shows_and_so_do_two_signs(seed: u64, a in 0..20_000usize, b in 0..20_000usize) {
            let bytes = noise(seed, 20_000);
            prop_assume!(bytes[a] != bytes[b]);
            let (mut swapped, mut negated) = (bytes.clone(), bytes.clone());
            swapped.swap(a, b);
            negated[a | 7] ^= 0x80;
            negated[b | 3] ^= 0x80;
            prop_assert_ne!(of_bytes(0, &swapped), of_bytes(0, &bytes));
            prop_assert_eq!(of_bytes(0, &negated) == of_bytes(0, &bytes), negated == bytes);
        }
    }
}
