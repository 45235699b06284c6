//! A save with `use_collectives=False` leaves one metadata file per rank. Their union is the
//! checkpoint.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::{MetadataFile, read_metadata};
use crate::engine::{Context, names};
use crate::format::metadata::attributes;
use crate::format::schema::HOLDING;
use crate::format::{Entry, Manifest, Origin, Parsed, checksum, malformed};
use crate::geometry::Coverage;
use crate::store::Location;
use crate::{Error, Result};

/// Refuses a folder whose `.metadata` may hide a later rank-local save.
///
/// Stock torch makes such a save over a checkpoint without removing `.metadata`. Our own rank-local
/// saves refuse such a folder, and our commit removes the parts that it finds. Between two saves of
/// stock's, only the files' times can tell.
pub(super) fn check_none_is_hidden(
    context: &Context,
    folder: &Location,
    whole: &Manifest,
) -> Result<()> {
    let modified = |rank| folder.join(names::metadata(rank)).stat().map(|stat| stat.modified);
    let Ok(part_modified) = modified(Some(0)) else { return Ok(()) };
    let is_ours = |part: MetadataFile| part.manifest.origin.is_some();
    if (whole.origin.is_none() && part_modified < modified(None)?)
        || read_metadata(context, folder, Some(0)).is_ok_and(is_ours)
    {
        return Ok(());
    }
    let problem = "it holds two checkpoints: .metadata, and a save with use_collectives=False";
    Err(Error::invalid(folder.path(), problem)
        .advise("Remove .metadata or the files __*.metadata, whichever is of the earlier save"))
}

/// It bounds the list of the ranks that are lost.
const MAX_RANKS: u32 = 1 << 20;

/// What the union of a rank-local save's parts does not show.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Parts {
    /// The ranks whose parts are there.
    pub ranks: Vec<u32>,
    /// The ranks with no part. Their replicas have all of their state, but for what is a rank's own.
    pub lost: Vec<u32>,
    /// The keys of which two parts hold one chunk or value with different bytes.
    pub differing: Vec<String>,
}

/// Reads the union of the parts of `ranks`, of which there must be at least one.
pub(super) fn open(
    context: &Context,
    folder: &Location,
    ranks: &[u32],
    own_rank: u32,
) -> Result<(MetadataFile, Parts)> {
    let path = |rank| folder.path().join(names::metadata(Some(rank)));
    let absent = |rank| {
        Error::incomplete(
            &path(rank),
            format!("rank {rank}'s part of this rank-local save is missing"),
        )
    };
    let parts = context.map(ranks, |&rank| match read_metadata(context, folder, Some(rank)) {
        Err(error) if error.is_not_found() => {
            Err(Error::missing(error, absent(rank).problem(), "Use an earlier checkpoint"))
        }
        part => part.map(|MetadataFile { manifest, crc }| (manifest, crc)),
    })?;
    let (mut parts, crcs): (Vec<_>, Vec<_>) = parts.into_iter().unzip();

    let save = |part: &Manifest| part.origin.clone().map(|origin| Origin { rank: None, ..origin });
    let origin = save(&parts[0]);
    if let Some(stranger) = parts.iter().position(|part| save(part) != origin) {
        let problem = format!("it is from another save than rank {}'s part", ranks[0]);
        return Err(Error::corrupt(&path(ranks[stranger]), problem));
    }
    // Stock torch records no world size. A missing last rank shows as holes in tensors.
    let world_size = origin.as_ref().map_or(ranks.len() as u32, |origin| origin.world_size);
    let mut lacking = (0..world_size).filter(|rank| ranks.binary_search(rank).is_err()).peekable();
    if let Some(&rank) = lacking.peek().filter(|_| world_size > MAX_RANKS || !hold_it_all(&parts)) {
        return Err(absent(rank));
    }
    let (lost, differing) = (lacking.collect(), differing_keys(&parts));

    if let Ok(own) = ranks.binary_search(&own_rank) {
        parts[..=own].rotate_right(1);
    }
    let mut union = merge(&parts).map_err(|cause| Error::format(folder.path(), cause))?;
    union.origin = origin;
    let crcs: Vec<_> = crcs.into_iter().flat_map(u32::to_le_bytes).collect();
    let parts = Parts { ranks: ranks.to_vec(), lost, differing };
    Ok((MetadataFile { manifest: union, crc: checksum::crc(&crcs) }, parts))
}

fn hold_it_all(parts: &[Manifest]) -> bool {
    let holding = |part: &Manifest| {
        let key = part.entries().iter().rev().find_map(|entry| entry.key.strip_prefix(HOLDING))?;
        let (number, count) = key.split_once("-of-")?;
        number.parse::<usize>().ok().zip(count.parse::<usize>().ok())
    };
    let found: Option<BTreeSet<_>> = parts.iter().map(holding).collect();
    found.is_some_and(|found| (0..).zip(&found).all(|(n, &it)| it == (n, found.len())))
}

/// Gives a rank its own copies, in a union that another rank has read.
pub(super) fn with_own_part(
    context: &Context,
    folder: &Location,
    union: Manifest,
    own_rank: u32,
) -> Result<Manifest> {
    let (own, origin) =
        (read_metadata(context, folder, Some(own_rank))?.manifest, union.origin.clone());
    if own.origin.as_ref().map(|it| &it.save_id) != origin.as_ref().map(|it| &it.save_id) {
        return Err(Error::corrupt(folder.path(), "its parts are from different saves"));
    }
    let mut merged = merge(&[own, union]).map_err(|cause| Error::format(folder.path(), cause))?;
    merged.origin = origin;
    Ok(merged)
}

/// Goes by the block checksums, so it finds none in stock torch's parts.
fn differing_keys(parts: &[Manifest]) -> Vec<String> {
    let (mut first, mut keys) = (HashMap::new(), BTreeSet::new());
    for part in parts {
        for entry in part.entries() {
            for (row, region) in part.regions(entry) {
                let blocks = part.blocks(row);
                if *first.entry((&entry.key, region)).or_insert(blocks) != blocks {
                    keys.insert(&entry.key);
                }
            }
        }
    }
    keys.into_iter().cloned().collect()
}

/// Merges the parts. If several hold a chunk or a value, the first part's copy is kept.
fn merge(parts: &[Manifest]) -> Parsed<Manifest> {
    let mut union = Manifest::default();
    let mut positions = HashMap::new();
    let mut by_key: Vec<Vec<(&Manifest, u32, &Entry)>> = Vec::new();
    for part in parts {
        let first_file = union.add_files_of(part);
        for entry in part.entries() {
            let position = *positions.entry(&entry.key).or_insert(by_key.len());
            by_key.resize_with(by_key.len().max(position + 1), Vec::new);
            by_key[position].push((part, first_file, entry));
        }
    }
    for mut holders in by_key {
        let (first_part, _, first) = holders[0];
        if first_part.coverage(first) == Coverage::Exact {
            holders.truncate(1);
        }
        union.add_entry(first.key.clone(), first.tensor.clone())?;
        let mut seen = HashSet::new();
        for (part, first_file, entry) in holders {
            if kind(entry) != kind(first) {
                return Err(malformed!(
                    "its ranks disagree on the type or shape of {:?}",
                    entry.key
                ));
            }
            for (row, region) in part.regions(entry).filter(|&(_, region)| seen.insert(region)) {
                let new_row = union.add_row(region)?;
                union.place_like(new_row, (part, row), first_file)?;
            }
        }
    }
    let attributes: Vec<_> = parts.iter().map(|part| &part.attributes[..]).collect();
    union.attributes = attributes::merge(&attributes)?;
    Ok(union)
}

fn kind(entry: &Entry) -> Option<(&str, &[u64])> {
    entry.tensor.as_ref().map(|tensor| (&*tensor.properties.dtype, &*tensor.shape))
}
