//! Makes a column-major matrix row-major.

use crate::simd::prefetch;

/// The side of the squares that are turned at once. The lines of so many rows stay in the CPU's
/// cache even if they are a power of two apart.
const TILE: usize = 8;

/// Fills `target` with rows of `columns` elements. In `source`, the elements of a column are
/// adjacent, and each column starts `stride` elements after the last.
pub fn transpose<T: Copy>(target: &mut [T], source: &[T], columns: usize, stride: usize) {
    let rows = target.len().checked_div(columns).unwrap_or(0);
    for column in (0..columns).step_by(TILE) {
        for row in (0..rows).step_by(TILE) {
            let (from, to) =
                (&source[column * stride + row..], &mut target[row * columns + column..]);
            match ((rows - row).min(TILE), (columns - column).min(TILE)) {
                // Constant sizes let the compiler unroll it.
                (TILE, TILE) => turn(to, from, (TILE, TILE), columns, stride),
                sizes => turn(to, from, sizes, columns, stride),
            }
        }
    }
}

#[inline(always)]
fn turn<T: Copy>(to: &mut [T], from: &[T], sizes: (usize, usize), columns: usize, stride: usize) {
    let (height, width) = sizes;
    let mut tile = [[from[0]; TILE]; TILE];
    for (column, own) in tile[..width].iter_mut().enumerate() {
        prefetch(from.as_ptr().wrapping_add((column + TILE) * stride));
        own[..height].copy_from_slice(&from[column * stride..][..height]);
    }
    for row in 0..height {
        to[row * columns..][..width].copy_from_slice(&tile.map(|own| own[row])[..width]);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn each_element_lands_in_its_place(rows in 1..20usize, columns in 1..20usize, stride in 0..30usize) {
            let source = Vec::from_iter(0..(columns - 1) * stride + rows);
            let mut target = vec![usize::MAX; rows * columns];
            super::transpose(&mut target, &source, columns, stride);
            let expected = (0..rows * columns).map(|at| at % columns * stride + at / columns);
            prop_assert_eq!(target, Vec::from_iter(expected));
        }
    }
}
