//! A fingerprint of a tensor that is the sum of its boxes' fingerprints, however it is cut up.
//!
//! The tensor's row-major bytes are read as unsigned words of up to four bytes. The fingerprint is
//! the sum, modulo 2^128, of each word times an odd coefficient that its position decides. A change
//! to one word always shows, and any other escapes about once in 2^64 times. It does not resist
//! forgery. Checkpoints record it, so the coefficients must never change.

use crate::geometry::{Region, row_major_strides};
use crate::simd::vectorized;

/// A coefficient is the product of one for the word's block and one for its place in that.
const BLOCK: usize = 1024;
const LOW: u64 = u32::MAX as u64;
/// The low and the high halves of the second kind, since AVX2 cannot multiply numbers of 64 bits.
/// They are stored wide, as its multiplication takes them.
static IN_BLOCK: [[u64; BLOCK]; 2] = {
    let ([mut low, mut high], mut at) = ([[0; BLOCK]; 2], 0);
    while at < BLOCK {
        let whole = mix(at as u64) | 1;
        (low[at], high[at]) = (whole & LOW, whole >> 32);
        at += 1;
    }
    [low, high]
};

/// SplitMix64.
pub(super) const fn mix(number: u64) -> u64 {
    let z = number.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

fn of_block(block: u64) -> u128 {
    let seed = BLOCK as u64 + 2 * block;
    u128::from(mix(seed)) << 64 | u128::from(mix(seed + 1)) | 1
}

/// `first` is the position of the first word in the tensor.
fn of_words<const SIZE: usize>(bytes: &[u8], mut first: u64) -> u128 {
    let (mut words, mut sum) = (bytes.as_chunks::<SIZE>().0, 0u128);
    while !words.is_empty() {
        let start = first as usize % BLOCK;
        let own;
        (own, words) = words.split_at(words.len().min(BLOCK - start));
        let inner = block_sum(own, start);
        sum = sum.wrapping_add(inner.wrapping_mul(of_block(first / BLOCK as u64)));
        first += own.len() as u64;
    }
    sum
}

/// For words that begin at `start` in their block.
fn block_sum<const SIZE: usize>(words: &[[u8; SIZE]], start: usize) -> u128 {
    // The products of 16 bits of each word add up within 64 bits. Those of whole words overflow,
    // but with those of their top bits they give the rest's.
    let [by_low, by_high] = vectorized(
        #[inline(always)]
        || {
            let mut sums = [(0u64, 0u64); 2];
            let coefficients = IN_BLOCK[0][start..].iter().zip(&IN_BLOCK[1][start..]);
            for (word, (&low, &high)) in words.iter().zip(coefficients) {
                let mut wide = [0; 8];
                wide[..SIZE].copy_from_slice(word);
                let word = u64::from_le_bytes(wide);
                for ((of_words, of_tops), half) in sums.iter_mut().zip([low & LOW, high & LOW]) {
                    *of_words = of_words.wrapping_add(word * half);
                    *of_tops = of_tops.wrapping_add((word >> 16) * half);
                }
            }
            sums
        },
    )
    .map(|(of_words, of_tops)| {
        u128::from(of_words.wrapping_sub(of_tops << 16)) + (u128::from(of_tops) << 16)
    });
    by_low + (by_high << 32)
}

/// The fingerprint of some of a box's row-major bytes, which start `skipped` bytes into it. Both are
/// whole elements of `element` bytes.
pub fn of_box(shape: &[u64], part: Region, element: u64, skipped: u64, mut bytes: &[u8]) -> u128 {
    // The box is consecutive in the tensor from the last dimension that it cuts.
    let cut = (0..shape.len()).rfind(|&dim| part.sizes[dim] != shape[dim]).unwrap_or(0);
    let run = part.sizes[cut..].iter().product::<u64>() * element;
    let (strides, word) = (row_major_strides(shape, element), element.min(4));
    let corner: u64 = part.offsets.iter().zip(&strides).map(|(at, stride)| at * stride).sum();
    let (mut done, mut sum) = (skipped, 0u128);
    while !bytes.is_empty() {
        let (mut rest, mut at) = (done / run, corner + done % run);
        for dim in (0..cut).rev() {
            at += rest % part.sizes[dim] * strides[dim];
            rest /= part.sizes[dim];
        }
        let own;
        (own, bytes) = bytes.split_at(bytes.len().min((run - done % run) as usize));
        sum = sum.wrapping_add(match word {
            1 => of_words::<1>(own, at),
            2 => of_words::<2>(own, at / 2),
            _ => of_words::<4>(own, at / 4),
        });
        done += own.len() as u64;
    }
    sum
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn whole(shape: &[u64], element: u64, bytes: &[u8]) -> u128 {
        of_box(shape, Region { offsets: &vec![0; shape.len()], sizes: shape }, element, 0, bytes)
    }

    #[test]
    fn the_coefficients_are_those_that_checkpoints_have_recorded() {
        // The first output of SplitMix64 from the seed 0.
        assert_eq!(mix(0), 0xE220_A839_7B1D_CDAF);
        let block = u128::from(mix(1024)) << 64 | u128::from(mix(1025)) | 1;
        assert_eq!(whole(&[], 2, &[3, 0]), block.wrapping_mul(3 * 0xE220_A839_7B1D_CDAF));
    }

    #[test]
    fn the_halves_give_the_sum_that_the_whole_coefficients_do() {
        fn check<const SIZE: usize>(byte: impl Fn(u64) -> u8, start: usize) {
            let bytes = Vec::from_iter((0..(SIZE * (BLOCK - start)) as u64).map(byte));
            let words = bytes.as_chunks::<SIZE>().0;
            let number = |word: &[u8; SIZE]| word.iter().rfold(0, |n, &b| n << 8 | u128::from(b));
            let products = words.iter().zip(start as u64..);
            let expected = products.map(|(word, at)| number(word) * u128::from(mix(at) | 1));
            assert_eq!(block_sum(words, start), expected.sum());
        }
        for (byte, start) in [((|_| 0xFF) as fn(u64) -> u8, 0), (|at| mix(at) as u8, 37)] {
            check::<1>(byte, start);
            check::<2>(byte, start);
            check::<4>(byte, start);
        }
    }

    proptest! {
        #[test]
        fn it_is_the_sum_of_any_boxes_and_shows_any_change(
            (rows, columns, size) in (1..40usize, 2..90usize, 0..5u32),
            seed: u64,
        ) {
            let (element, shape) = (1usize << size, [rows as u64, columns as u64]);
            let count = (rows * columns * element) as u64;
            let mut bytes = Vec::from_iter((0..count).map(|at| mix(seed ^ at) as u8));
            let (cut, mut sum) = (1 + seed as usize % (columns - 1), 0u128);
            for range in [0..cut, cut..columns] {
                let rows = bytes.chunks(columns * element);
                let own = Vec::from_iter(rows.flat_map(|row| row[range.start * element..range.end * element].to_vec()));
                let (offsets, sizes) = ([0, range.start as u64], [shape[0], range.len() as u64]);
                let (part, half) = (Region { offsets: &offsets, sizes: &sizes }, own.len() / element / 2 * element);
                for (skipped, bytes) in [(0, &own[..half]), (half, &own[half..])] {
                    sum = sum.wrapping_add(of_box(&shape, part, element as u64, skipped as u64, bytes));
                }
            }
            prop_assert_eq!(sum, whole(&shape, element as u64, &bytes));
            bytes[(seed % count) as usize] ^= 0x80;
            prop_assert_ne!(sum, whole(&shape, element as u64, &bytes));
        }
    }
}
