//! Checks whether boxes tile an array exactly, in linear time whatever their arrangement.
//!
//! Give each coordinate of each dimension a random weight modulo a prime, and each element the
//! product of its coordinates' weights. A box's total weight is a product of one difference of
//! prefix sums per dimension, and the prefix sums may as well be the random values. The totals of
//! the boxes add up to that of the array if each element is counted once. If not, the two differ as
//! polynomials, and agree with a chance of at most `dimensions / 2^61` (Schwartz-Zippel).

use std::hash::{BuildHasher, RandomState};

use super::{Region, volume};

const PRIME: u64 = (1 << 61) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    Exact,
    /// The boxes hold this many elements too few.
    Short {
        missing: u64,
    },
    /// Some boxes overlap or lie outside the array.
    Tangled,
}

/// Checks whether `boxes` tile an array of `shape`. Empty boxes are ignored, wherever they lie.
pub fn coverage<'a>(shape: &[u64], boxes: impl Iterator<Item = Region<'a>>) -> Coverage {
    let seed = RandomState::new().hash_one(0u8);
    let (mut elements, mut total) = (0u64, 0);
    for region in boxes.filter(|region| !region.is_empty()) {
        if !region.lies_within(shape) {
            return Coverage::Tangled;
        }
        elements = elements.saturating_add(region.volume());
        total = (total + weight(seed, region.offsets.iter().copied(), region.sizes)) % PRIME;
    }
    match volume(shape).unwrap_or(u64::MAX).checked_sub(elements) {
        Some(0) if total == weight(seed, std::iter::repeat(0), shape) => Coverage::Exact,
        Some(0) | None => Coverage::Tangled,
        Some(missing) => Coverage::Short { missing },
    }
}

fn weight(seed: u64, offsets: impl Iterator<Item = u64>, sizes: &[u64]) -> u64 {
    offsets.zip(sizes).zip(0..).fold(1, |product, ((start, size), dim)| {
        let prefix = |at: u64| mix(mix(seed.wrapping_add(dim)) ^ at) % PRIME;
        let wide = u128::from(product)
            * u128::from((prefix(start + size) + PRIME - prefix(start)) % PRIME);
        ((wide >> 61) as u64 + (wide as u64 & PRIME)) % PRIME
    })
}

/// The finalizer of SplitMix64.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_counting_for_every_three_boxes_in_a_small_grid() {
        let spans = |dim: u64| (0..=dim).flat_map(move |at| (0..=dim - at).map(move |n| (at, n)));
        let boxes: Vec<_> =
            spans(2).flat_map(|r| spans(3).map(move |c| ([r.0, c.0], [r.1, c.1]))).collect();
        let count = boxes.len();
        for pick in 0..count.pow(3) {
            let picked =
                [pick % count, pick / count % count, pick / count / count].map(|i| &boxes[i]);
            let mut hits = [0; 6];
            for ([row, column], [rows, columns]) in picked {
                for r in *row..row + rows {
                    (*column..column + columns).for_each(|c| hits[(3 * r + c) as usize] += 1);
                }
            }
            let regions = picked.iter().map(|(offsets, sizes)| Region { offsets, sizes });
            assert_eq!(coverage(&[2, 3], regions) == Coverage::Exact, hits == [1; 6], "{picked:?}");
        }
    }

    #[test]
    fn a_scalar_needs_exactly_one_box() {
        let with = |count| coverage(&[], std::iter::repeat_n(Region::POINT, count));
        assert_eq!(
            [0, 1, 2].map(with),
            [Coverage::Short { missing: 1 }, Coverage::Exact, Coverage::Tangled]
        );
    }

    #[test]
    fn an_empty_array_needs_none() {
        assert_eq!(coverage(&[0, 4], std::iter::empty()), Coverage::Exact);
    }

    #[test]
    fn a_box_outside_the_array_is_tangled() {
        let outside = Region { offsets: &[1], sizes: &[4] };
        assert_eq!(coverage(&[4], [outside].into_iter()), Coverage::Tangled);
    }
}
