//! Finds the weights that are, bit for bit, another weight under a second name.

use std::collections::{HashMap, HashSet};

use crate::Result;
use crate::engine::Context;
use crate::format::Entry;
use crate::ops::diff::differences;
use crate::ops::scan;
use crate::ops::source::Source;

/// Only tensors whose first elements are equal are compared in full.
const FIRST_ELEMENTS: u64 = 1024;

fn kind(entry: &Entry) -> (Option<&str>, &[u64]) {
    (entry.tensor.as_ref().map(|tensor| &*tensor.properties.dtype), entry.shape())
}

/// Returns those of `unmatched` that equal none of `matched`. Unless it `reads_data`, it compares only
/// dtypes and shapes.
pub(super) fn untied<'e>(
    context: &Context,
    source: &'e Source,
    unmatched: &[&'e Entry],
    matched: &[&'e Entry],
    reads_data: bool,
) -> Result<Vec<&'e Entry>> {
    let kinds: HashSet<_> = unmatched.iter().map(|entry| kind(entry)).collect();
    let mut all: Vec<_> = matched.iter().copied().filter(|it| kinds.contains(&kind(it))).collect();
    let candidates = all.len();
    all.extend(unmatched);
    let starts = match reads_data && candidates > 0 {
        true => scan::first_elements(context, source, &all, FIRST_ELEMENTS, false)?,
        false => vec![None; all.len()],
    };
    let mut alike = HashMap::<_, Vec<_>>::new();
    for (&entry, start) in all.iter().zip(&starts).take(candidates) {
        alike.entry((kind(entry), start)).or_default().push(entry);
    }
    let mut untied = Vec::new();
    'weights: for (&entry, start) in all.iter().zip(&starts).skip(candidates) {
        for &twin in alike.get(&(kind(entry), start)).into_iter().flatten() {
            if !reads_data
                || differences(context, [source; 2], &[[entry, twin]], &|_, _| {})?.is_empty()
            {
                continue 'weights;
            }
        }
        untied.push(entry);
    }
    Ok(untied)
}
