//! Compares two checkpoints by what they hold, whatever their formats and their sharding.

use std::collections::{BTreeMap, HashSet};
use std::hash::RandomState;

use serde::Serialize;

use super::arrays::Array;
use super::bands::stored_rows;
use super::fingerprints::{self, Loaded};
use super::keys::{self, Filter, Moved, Selection};
use super::scan::{STRETCH, Scanner, for_each_batch};
use super::source::{Format, Source};
use super::{Progress, misuse, shown};
use crate::Result;
use crate::engine::Context;
use crate::format::number::Number;
use crate::format::schema;
use crate::format::{DType, Entry, saved};
use crate::store::Location;

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub a: String,
    pub b: String,
    pub identical: bool,
    /// The number of keys on both sides.
    pub compared: usize,
    pub only_in_a: Vec<String>,
    pub only_in_b: Vec<String>,
    pub different: BTreeMap<String, Difference>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    /// The key is a tensor on one side only.
    Kind,
    Shape,
    /// The elements are still compared, as numbers, if both dtypes are known.
    Dtype,
    Elements,
    Value,
    /// Only torch can decode the tensor, and its records differ.
    Records,
    /// `skip_frozen` left the tensor out of a side, and the fingerprints differ.
    Fingerprint,
}

#[derive(Debug, Serialize)]
pub struct Difference {
    pub reason: Reason,
    /// Each side's dtype, or `None` for a side that is not a tensor.
    pub dtypes: [Option<String>; 2],
    pub shapes: [Option<Vec<u64>>; 2],
    /// The number of elements that differ: in any bit, or as numbers if the dtypes differ.
    pub differing: Option<u64>,
    /// How many of the differing elements are NaN or infinite on a side. `max_abs_diff` omits them.
    pub non_finite: Option<u64>,
    pub max_abs_diff: Option<f64>,
}

#[derive(Clone, Copy, Default)]
struct ElementDiff {
    differing: u64,
    non_finite: u64,
    largest: Option<f64>,
}

impl ElementDiff {
    fn add(&mut self, other: Self) {
        self.differing += other.differing;
        self.non_finite += other.non_finite;
        self.largest = self.largest.into_iter().chain(other.largest).reduce(f64::max);
    }
}

type Pair<'a> = [&'a Entry; 2];

fn dtype_name(entry: &Entry) -> Option<&String> {
    entry.tensor.as_ref().map(|tensor| &tensor.properties.dtype)
}

fn difference(pair: Pair, reason: Reason, diff: Option<ElementDiff>) -> (Pair, Difference) {
    let tensors = pair.map(|entry| entry.tensor.as_ref());
    let difference = Difference {
        reason,
        dtypes: pair.map(|entry| dtype_name(entry).cloned()),
        shapes: tensors.map(|tensor| tensor.map(|tensor| tensor.shape.to_vec())),
        differing: diff.map(|diff| diff.differing),
        non_finite: diff.map(|diff| diff.non_finite),
        max_abs_diff: diff.and_then(|diff| diff.largest),
    };
    (pair, difference)
}

/// The selection's patterns apply to both sides, and its renaming to `a`.
pub fn diff(
    context: &Context,
    [a, b]: [&Location; 2],
    selection: &Selection,
    progress: Progress,
) -> Result<Comparison> {
    let (mut a, b) =
        (Source::open_with_skipped(context, a)?, Source::open_with_skipped(context, b)?);
    let filter = Filter::new(selection);
    let selected = keys::select(context, &mut a, &filter, &selection.rename);
    let rules = selected.as_ref().map_or(&selection.rename, |selected| &selected.rules);
    let mut in_b: Vec<_> = b.manifest().entries().iter().collect();
    in_b.retain(|entry| takes_from_b(&entry.key, &a, &filter, rules));
    let all = [&a, &b].into_iter().flat_map(|source| source.manifest().entries());
    filter.check_used(all.map(|entry| &*entry.key))?;
    // The weights that the record of `skip_frozen` lists are compared in its place.
    let mut in_a = selected?.keys;
    in_a.retain(|key| !key.is_implied && key.key != schema::SKIPPED);
    in_b.retain(|entry| entry.key != schema::SKIPPED);

    let (mut pairs, mut only_in_a, mut names) = (Vec::new(), Vec::new(), HashSet::new());
    for Moved { entry, key, .. } in in_a {
        let own = &a.manifest().entries()[entry];
        match b.manifest().find(&key) {
            Some(other) => pairs.push([own, other]),
            None => only_in_a.extend((!is_unstorable(&a, own, &b)).then(|| key.clone())),
        }
        names.insert(key);
    }
    // A selection drops the layouts that no longer fit, but only from `a`.
    let is_dropped =
        |key: &str| key.starts_with(schema::LAYOUTS) && a.manifest().find(key).is_some();
    in_b.retain(|it| {
        !names.contains(&it.key) && !is_dropped(&it.key) && !is_unstorable(&b, it, &a)
    });
    if names.is_empty()
        && in_b.is_empty()
        && !(selection.include.is_empty() && selection.exclude.is_empty())
    {
        return Err(misuse("the patterns leave no key"));
    }
    let (compared, sources) = (pairs.len(), [&a, &b]);
    let is_skipped = |[x, y]: &mut Pair| a.skipped_as(x).or(b.skipped_as(y)).is_some();
    let skipped: Vec<_> = pairs.extract_if(.., is_skipped).collect();
    let mut different = differences(context, sources, &pairs, progress)?;
    for (pair @ [x, y], reason) in
        skipped.iter().copied().zip(compare_skipped(context, sources, &skipped)?)
    {
        match reason {
            Some(reason) => different.push(difference(pair, reason, None)),
            // A side that has only the fingerprint cannot take the place of one that has the weight.
            None if a.skipped_as(x).is_none() => only_in_a.push(y.key.clone()),
            None if b.skipped_as(y).is_none() => in_b.push(y),
            None => {}
        }
    }
    Ok(Comparison {
        a: shown(a.path()),
        b: shown(b.path()),
        identical: only_in_a.is_empty() && in_b.is_empty() && different.is_empty(),
        compared,
        only_in_a,
        only_in_b: in_b.into_iter().map(|entry| entry.key.clone()).collect(),
        different: different.into_iter().map(|([_, entry], it)| (entry.key.clone(), it)).collect(),
    })
}

/// Returns how each pair differs, of which at least one side is a weight that `skip_frozen` left out.
fn compare_skipped(
    context: &Context,
    sources: [&Source; 2],
    pairs: &[Pair],
) -> Result<Vec<Option<Reason>>> {
    let by_form = |[x, y]: &Pair| match (&x.tensor, &y.tensor) {
        (Some(x), Some(y)) if x.shape != y.shape => Some(Reason::Shape),
        (Some(x), Some(y)) => (x.properties.dtype != y.properties.dtype).then_some(Reason::Dtype),
        _ => Some(Reason::Kind),
    };
    let sums_of = |side: usize| {
        let (source, mut sums, mut stored) = (sources[side], Vec::new(), Vec::new());
        for (number, pair) in pairs.iter().enumerate() {
            let (entry, skipped) = (pair[side], source.skipped_as(pair[side]));
            sums.push(skipped.map(|skipped| skipped.fingerprint));
            let dtype = entry.dtype().filter(|_| skipped.is_none() && by_form(pair).is_none());
            stored.extend(
                dtype.and_then(|dtype| Some((number, Loaded::new(Array::Stored(entry), dtype)?))),
            );
        }
        let (numbers, tensors): (Vec<_>, Vec<_>) = stored.into_iter().unzip();
        for (number, sum) in numbers.into_iter().zip(fingerprints::of(context, source, &tensors)?) {
            sums[number] = sum;
        }
        Result::Ok(sums)
    };
    let sums = sums_of(0)?.into_iter().zip(sums_of(1)?);
    let by_sums = sums.map(|(x, y)| x.zip(y).filter(|(x, y)| x != y).map(|_| Reason::Fingerprint));
    Ok(pairs.iter().zip(by_sums).map(|(pair, by_sum)| by_form(pair).or(by_sum)).collect())
}

/// Patterns speak of `a`'s keys, so a key of `b` goes by what `a` calls it, or would.
fn takes_from_b(key: &str, a: &Source, filter: &Filter, rename: &[(String, String)]) -> bool {
    let in_a =
        rename.iter().filter_map(|(old, new)| Some(format!("{old}{}", key.strip_prefix(new)?)));
    let in_a: Vec<_> = in_a.chain([key.to_owned()]).collect();
    match in_a.iter().find(|key| a.manifest().find(key).is_some()) {
        Some(key) => filter.takes(&[key]),
        None => filter.takes(&Vec::from_iter(in_a.iter().map(|key| &**key))),
    }
}

/// Whether it is an empty dict, for which DCP has no key.
fn is_unstorable(source: &Source, entry: &Entry, other: &Source) -> bool {
    other.format == Format::Dcp
        && source
            .dicts
            .binary_search_by_key(&&entry.key, |it| &it.key)
            .is_ok_and(|it| source.dicts[it].is_empty)
}

/// Returns the pairs that differ, and how. It verifies all that it reads.
pub(super) fn differences<'e>(
    context: &Context,
    sources: [&Source; 2],
    pairs: &[Pair<'e>],
    progress: Progress,
) -> Result<Vec<(Pair<'e>, Difference)>> {
    let side =
        |side: usize| Scanner::new(context, sources[side], pairs.iter().map(|pair| pair[side]));
    let mut sides = [side(0)?, side(1)?];
    let (mut different, mut arrays, mut opaque) = (Vec::new(), Vec::new(), Vec::new());
    for &pair @ [x, y] in pairs {
        if x.tensor.is_some() != y.tensor.is_some() {
            different.extend([difference(pair, Reason::Kind, None)]);
        } else if x.shape() != y.shape() {
            different.extend([difference(pair, Reason::Shape, None)]);
        } else if let Some(dtypes) = x.dtype().zip(y.dtype()) {
            arrays.push((pair, dtypes.into()));
        } else if dtype_name(x) != dtype_name(y) {
            different.extend([difference(pair, Reason::Dtype, None)]);
        } else {
            opaque.push(pair);
        }
    }
    let diffs = compare_arrays(context, &mut sides, &arrays, progress)?;
    for ((pair, [x, y]), diff) in arrays.into_iter().zip(diffs) {
        match diff {
            None => opaque.push(pair),
            Some(_) if x != y => different.extend([difference(pair, Reason::Dtype, diff)]),
            Some(ElementDiff { differing: 0, .. }) => {}
            Some(_) => different.extend([difference(pair, Reason::Elements, diff)]),
        }
    }
    let hasher = RandomState::new();
    for pair @ [x, y] in opaque {
        context.check_interrupt()?;
        if digests(&sides[0], x, &hasher)? != digests(&sides[1], y, &hasher)? {
            let reason = if x.tensor.is_some() { Reason::Records } else { Reason::Value };
            different.extend([difference(pair, reason, None)]);
        }
    }
    sides.iter_mut().try_for_each(|side| side.reader.settle())?;
    Ok(different)
}

fn digests(
    side: &Scanner,
    entry: &Entry,
    hasher: &RandomState,
) -> Result<HashSet<(Vec<u64>, u64)>> {
    let digest = |row| {
        let record = side.reader.read_records(&[row])?.concat();
        let offsets = side.source.manifest().region(entry, row).offsets.to_vec();
        Ok((offsets, saved::digest(&record, hasher)))
    };
    stored_rows(&side.source.checkpoint, entry).into_iter().map(digest).collect()
}

/// Compares each pair's elements. Returns `None` for a pair that only torch can decode.
fn compare_arrays(
    context: &Context,
    sides: &mut [Scanner; 2],
    arrays: &[(Pair, [&'static DType; 2])],
    progress: Progress,
) -> Result<Vec<Option<ElementDiff>>> {
    let sizes: Vec<_> =
        arrays.iter().map(|([entry, _], [x, y])| (entry.shape(), x.size.max(y.size))).collect();
    let mut diffs = vec![Some(ElementDiff::default()); arrays.len()];
    for_each_batch(context, &sizes, progress, |batch| {
        let wanted = |side: usize| {
            Vec::from_iter(
                batch.iter().map(|(at, band)| (Array::Stored(arrays[*at].0[side]), band)),
            )
        };
        let [a, b] = sides;
        let mut stretches = Vec::new();
        for ((&(array, _), a), b) in batch.iter().zip(a.read(&wanted(0))?).zip(b.read(&wanted(1))?)
        {
            let [x, y] = arrays[array].1.map(|dtype| STRETCH * dtype.size as usize);
            match a.zip(b) {
                Some((a, b)) => stretches.extend(a.chunks(x).zip(b.chunks(y)).map(|s| (array, s))),
                None => diffs[array] = None,
            }
        }
        let found =
            context.map(&stretches, |&(array, (a, b))| Ok(compare(arrays[array].1, a, b)))?;
        for ((array, _), found) in stretches.into_iter().zip(found) {
            diffs[array].iter_mut().for_each(|diff| diff.add(found));
        }
        Ok(())
    })?;
    Ok(diffs)
}

fn compare([x, y]: [&DType; 2], a: &[u8], b: &[u8]) -> ElementDiff {
    let (mut diff, by_bits) = (ElementDiff::default(), x == y);
    if by_bits && a == b {
        return diff;
    }
    let readers = Number::reader(x).zip(Number::reader(y));
    diff.largest = (readers.is_some() && !by_bits).then_some(0.0);
    let elements = a.chunks_exact(x.size as usize).zip(b.chunks_exact(y.size as usize));
    for (a, b) in elements.filter(|(a, b)| !by_bits || a != b) {
        let distance = readers.as_ref().map(|(x, y)| x(a).distance(y(b)));
        diff.add(ElementDiff {
            differing: (by_bits || distance != Some(0.0)).into(),
            non_finite: distance.is_some_and(|distance| !distance.is_finite()).into(),
            largest: distance.filter(|distance| distance.is_finite()),
        });
    }
    diff
}
