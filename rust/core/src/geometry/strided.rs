//! Splits a copy between two strided arrays into runs of bytes, one window of the source at a time.

use std::ops::{ControlFlow, Range};

use smallvec::SmallVec;

/// Bytes that are consecutive in both arrays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub source: u64,
    pub target: u64,
    pub len: u64,
}

#[derive(Clone, Copy, Debug)]
struct Axis {
    count: u64,
    source_stride: u64,
    target_stride: u64,
    /// Source bytes spanned by one step along this axis.
    inner_reach: u64,
}

#[derive(Debug)]
pub struct StridedCopy {
    first: Run,
    /// The axes, largest source stride first, so that a walk moves forward through the source.
    axes: SmallVec<[Axis; 3]>,
    source_end: u64,
}

impl StridedCopy {
    /// Plans the copy of a non-empty box of `sizes`, which starts at byte `source_start` of the
    /// source and at byte 0 of the target. Strides are in bytes, and the box must lie within both
    /// arrays.
    pub fn new(
        sizes: &[u64],
        element: u64,
        source_start: u64,
        source_strides: &[u64],
        target_strides: &[u64],
    ) -> Self {
        let dims = sizes.iter().zip(source_strides).zip(target_strides);
        let mut dims: SmallVec<[_; 4]> = dims.filter(|&((&count, _), _)| count > 1).collect();
        dims.sort_by_key(|&((_, &source_stride), _)| source_stride);

        let mut first = Run { source: source_start, target: 0, len: element };
        let mut axes = SmallVec::<[Axis; 3]>::new();
        let mut reach = element;
        for ((&count, &source_stride), &target_stride) in dims {
            let continues = |len: u64, source: u64, target: u64| {
                len.checked_mul(source) == Some(source_stride)
                    && len.checked_mul(target) == Some(target_stride)
            };
            match axes.last_mut() {
                None if continues(first.len, 1, 1) => first.len *= count,
                Some(inner) if continues(inner.count, inner.source_stride, inner.target_stride) => {
                    inner.count *= count;
                }
                _ => axes.push(Axis { count, source_stride, target_stride, inner_reach: reach }),
            }
            reach += (count - 1) * source_stride;
        }
        axes.reverse();
        Self { first, axes, source_end: source_start + reach }
    }

    /// The range from the first source byte that is copied to the last.
    pub fn source_range(&self) -> Range<u64> {
        self.first.source..self.source_end
    }

    /// The whole copy, if it is one run.
    pub fn as_single_run(&self) -> Option<Run> {
        self.axes.is_empty().then_some(self.first)
    }

    /// Whether any source byte in `window` is copied.
    pub fn touches(&self, window: &Range<u64>) -> bool {
        walk(&self.axes, self.first, window, &mut |_| ControlFlow::Break(())).is_break()
    }

    /// Visits the parts of runs whose source lies in `window`.
    pub fn for_each_run(&self, window: &Range<u64>, mut visit: impl FnMut(Run)) {
        let _ = walk(&self.axes, self.first, window, &mut |run| {
            visit(run);
            ControlFlow::Continue(())
        });
    }
}

/// Recurses once per axis, of which there are at most `MAX_DIMS`.
fn walk(
    axes: &[Axis],
    base: Run,
    window: &Range<u64>,
    visit: &mut impl FnMut(Run) -> ControlFlow<()>,
) -> ControlFlow<()> {
    let Some((axis, inner)) = axes.split_first() else { return clip(base, window, visit) };
    if window.end <= base.source {
        return ControlFlow::Continue(());
    }
    let behind = (window.start + 1).saturating_sub(base.source + axis.inner_reach);
    let steps = match axis.source_stride {
        0 if behind > 0 => 0..0,
        0 => 0..axis.count,
        stride => {
            behind.div_ceil(stride)..(window.end - base.source).div_ceil(stride).min(axis.count)
        }
    };
    for step in steps {
        let source = base.source + step * axis.source_stride;
        let run = Run { source, target: base.target + step * axis.target_stride, ..base };
        if inner.is_empty() { clip(run, window, visit)? } else { walk(inner, run, window, visit)? }
    }
    ControlFlow::Continue(())
}

#[inline]
fn clip(
    run: Run,
    window: &Range<u64>,
    visit: &mut impl FnMut(Run) -> ControlFlow<()>,
) -> ControlFlow<()> {
    let (start, end) = (run.source.max(window.start), (run.source + run.len).min(window.end));
    if start >= end {
        return ControlFlow::Continue(());
    }
    visit(Run { source: start, target: run.target + (start - run.source), len: end - start })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::geometry::row_major_strides;

    #[test]
    fn contiguous_dimensions_merge_into_one_run() {
        let strides = row_major_strides(&[2, 1, 3, 4], 2);
        let copy = StridedCopy::new(&[2, 1, 3, 4], 2, 10, &strides, &strides);
        assert_eq!(copy.as_single_run(), Some(Run { source: 10, target: 0, len: 48 }));
    }

    proptest! {
        #![proptest_config(crate::seeded(5_000))]

        /// Compares with a walk of every byte, for any source strides, even zero or overlapping.
        #[test]
        fn a_window_yields_exactly_its_bytes(
            dims in prop::collection::vec((1..4u64, 0..13u64), 0..5),
            element in 1..4u64,
            start in 0..5u64,
            (from, len) in (0..60u64, 0..60u64),
        ) {
            let (sizes, strides): (Vec<_>, Vec<_>) = dims.iter().map(|&(n, s)| (n, s * element)).unzip();
            let window = from..from + len;
            let mut expected = Vec::new();
            for target in 0..sizes.iter().product::<u64>() * element {
                let (mut rest, mut source) = (target / element, start + target % element);
                for (size, stride) in sizes.iter().zip(&strides).rev() {
                    source += rest % size * stride;
                    rest /= size;
                }
                expected.extend(window.contains(&source).then_some((target, source)));
            }

            let copy = StridedCopy::new(&sizes, element, start, &strides, &row_major_strides(&sizes, element));
            let mut found = Vec::new();
            copy.for_each_run(&window, |run| found.extend((0..run.len).map(|i| (run.target + i, run.source + i))));
            found.sort_unstable();
            prop_assert_eq!(copy.touches(&window), !expected.is_empty());
            prop_assert_eq!(found, expected);
        }
    }
}
