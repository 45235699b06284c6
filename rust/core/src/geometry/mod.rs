//! Boxes of n-dimensional arrays: how they overlap, tile and lie in memory. No I/O.

mod coverage;
mod overlap;
mod strided;
mod transpose;

pub use coverage::{Coverage, coverage};
pub use overlap::overlaps;
pub use strided::{Run, StridedCopy};
pub use transpose::transpose;

/// The most dimensions that torch allows.
pub const MAX_DIMS: usize = 64;

pub type Dims = smallvec::SmallVec<[u64; 4]>;

/// A box within an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Region<'a> {
    pub offsets: &'a [u64],
    pub sizes: &'a [u64],
}

impl Region<'_> {
    /// The single element of an array with no dimensions.
    pub const POINT: Region<'static> = Region { offsets: &[], sizes: &[] };

    pub fn is_empty(&self) -> bool {
        self.sizes.contains(&0)
    }

    /// The number of elements, saturating.
    pub fn volume(&self) -> u64 {
        volume(self.sizes).unwrap_or(u64::MAX)
    }

    pub fn lies_within(&self, shape: &[u64]) -> bool {
        let ends = self.offsets.iter().zip(self.sizes).map(|(&at, &len)| at.checked_add(len));
        self.offsets.len() == shape.len()
            && self.sizes.len() == shape.len()
            && ends.zip(shape).all(|(end, &dim)| end.is_some_and(|end| end <= dim))
    }
}

/// The start and the length of one of the `count` pieces into which `torch.chunk` cuts `len`.
pub fn chunk(len: u64, count: u64, position: u64) -> (u64, u64) {
    let step = len.div_ceil(count);
    let start = position.saturating_mul(step).min(len);
    (start, step.min(len - start))
}

/// The number of elements, or `None` on overflow.
pub fn volume(shape: &[u64]) -> Option<u64> {
    if shape.contains(&0) {
        return Some(0);
    }
    shape.iter().try_fold(1u64, |count, &dim| count.checked_mul(dim))
}

/// Computes contiguous strides as torch does, which treats a dimension of size 0 as 1.
pub fn row_major_strides(shape: &[u64], element: u64) -> Dims {
    let mut strides = Dims::from_elem(element, shape.len());
    for dim in (1..shape.len()).rev() {
        strides[dim - 1] = strides[dim].saturating_mul(shape[dim].max(1));
    }
    strides
}

/// Bytes from the start of the first element to the end of the last, or `None` on overflow.
pub fn reach(shape: &[u64], strides: &[u64], element: u64) -> Option<u64> {
    if shape.contains(&0) {
        return Some(0);
    }
    let mut steps = shape.iter().zip(strides).map(|(&dim, &stride)| (dim - 1).checked_mul(stride));
    steps.try_fold(element, |reach, step| reach.checked_add(step?))
}

/// Whether each element has bytes of its own, because each dimension steps over the smaller ones.
pub fn is_non_overlapping(shape: &[u64], strides: &[u64], element: u64) -> bool {
    let steps = strides.iter().copied().zip(shape.iter().copied()).filter(|&(_, dim)| dim > 1);
    let mut steps: smallvec::SmallVec<[_; 4]> = steps.collect();
    steps.sort_unstable();
    let nested = steps.iter().try_fold(element, |inner, &(stride, dim)| {
        (stride >= inner).then(|| stride.checked_mul(dim - 1)?.checked_add(inner))?
    });
    shape.contains(&0) || nested.is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlap_is_found_in_expanded_and_windowed_views() {
        assert!(is_non_overlapping(&[3, 4], &[4, 12], 4));
        assert!(is_non_overlapping(&[1, 4], &[0, 4], 4));
        assert!(!is_non_overlapping(&[3, 4], &[0, 4], 4));
        assert!(!is_non_overlapping(&[3, 4], &[12, 4], 4));
    }
}
