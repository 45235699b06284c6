//! Finds the boxes of one set that overlap the boxes of another.

use super::Region;

/// Up to this many wanted boxes, sorting costs more than it saves.
const FEW: usize = 8;

fn meet(a: Region, b: Region) -> bool {
    let ends = |region: Region, dim: usize| region.offsets[dim].saturating_add(region.sizes[dim]);
    a.offsets.len() == b.offsets.len()
        && (0..a.offsets.len()).all(|d| a.offsets[d].max(b.offsets[d]) < ends(a, d).min(ends(b, d)))
}

/// Returns the sorted `(wanted, stored)` pairs of indices whose boxes share an element. All the
/// stored boxes must have the same number of dimensions.
pub fn overlaps(wanted: &[Region], stored: &[Region]) -> Vec<(usize, usize)> {
    let mut pairs = Vec::new();
    let Some(sweep) = (wanted.len() > FEW).then(|| Sweep::new(stored)).flatten() else {
        for (w, &region) in wanted.iter().enumerate() {
            pairs.extend((0..stored.len()).filter(|&s| meet(region, stored[s])).map(|s| (w, s)));
        }
        return pairs;
    };
    for (w, &region) in wanted.iter().enumerate() {
        pairs.extend(sweep.candidates(region).filter(|&s| meet(region, stored[s])).map(|s| (w, s)));
    }
    pairs.sort_unstable();
    pairs
}

/// Boxes sorted along the dimension that has the most cuts.
struct Sweep {
    dim: usize,
    /// For each box: its start, the furthest end among the boxes up to it, and its index.
    boxes: Vec<(u64, u64, usize)>,
}

impl Sweep {
    fn new(stored: &[Region]) -> Option<Self> {
        let along = |dim: usize| {
            let span =
                |(s, r): (usize, &Region)| (r.offsets[dim], r.offsets[dim] + r.sizes[dim], s);
            let mut boxes: Vec<_> = stored.iter().enumerate().map(span).collect();
            boxes.sort_unstable();
            for n in 1..boxes.len() {
                boxes[n].1 = boxes[n].1.max(boxes[n - 1].1);
            }
            Self { dim, boxes }
        };
        let cuts = |sweep: &Self| sweep.boxes.chunk_by(|a, b| a.0 == b.0).count();
        (0..stored.first()?.offsets.len()).map(along).max_by_key(cuts)
    }

    fn candidates(&self, region: Region) -> impl Iterator<Item = usize> {
        let start = region.offsets.get(self.dim).copied().unwrap_or(0);
        let end = start.saturating_add(region.sizes.get(self.dim).copied().unwrap_or(0));
        let first = self.boxes.partition_point(|&(_, furthest, _)| furthest <= start);
        self.boxes[first..].iter().take_while(move |found| found.0 < end).map(|found| found.2)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    type Corners = ([u64; 2], [u64; 2]);

    fn regions(boxes: &[Corners]) -> Vec<Region<'_>> {
        boxes.iter().map(|(offsets, sizes)| Region { offsets, sizes }).collect()
    }

    fn holds((offsets, sizes): &Corners, point: [u64; 2]) -> bool {
        (0..2).all(|dim| (offsets[dim]..offsets[dim] + sizes[dim]).contains(&point[dim]))
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn finds_the_pairs_that_share_an_element(
            wanted in prop::collection::vec(([0..8u64, 0..8u64], [0..4u64, 0..4u64]), 0..20),
            stored in prop::collection::vec(([0..8u64, 0..8u64], [0..4u64, 0..4u64]), 0..20),
        ) {
            let share = |&(w, s): &(usize, usize)| {
                (0..144).any(|n| [wanted[w], stored[s]].iter().all(|b| holds(b, [n / 12, n % 12])))
            };
            let all = (0..wanted.len()).flat_map(|w| (0..stored.len()).map(move |s| (w, s)));
            prop_assert_eq!(overlaps(&regions(&wanted), &regions(&stored)), all.filter(share).collect::<Vec<_>>());
        }
    }
}
