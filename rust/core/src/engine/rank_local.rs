//! A save with `use_collectives=False` leaves one metadata file per rank. Their union is the
//! checkpoint.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::checkpoint::read_part;
use super::{Context, names};
use crate::format::metadata::attributes;
use crate::format::{Entry, Manifest, Origin, Parsed, checksum, malformed};
use crate::geometry::Coverage;
use crate::{Error, Result};

/// The union of the parts of `ranks`, and a CRC that identifies it.
pub(super) fn open(
    context: &Context,
    directory: &Path,
    ranks: &[u32],
    own_rank: u32,
) -> Result<(Manifest, u32)> {
    if ranks.is_empty() {
        let problem = "it has no .metadata: it is no checkpoint, or its save never finished";
        return Err(Error::incomplete(directory, problem)
            .advise("Check the path, or use an earlier checkpoint"));
    }
    let absent = |rank| {
        let path = directory.join(names::metadata(Some(rank)));
        Error::incomplete(&path, format!("rank {rank}'s part of this rank-local save is missing"))
    };
    let parts = context.map(ranks, |&rank| {
        read_part(context, directory, Some(rank))?.ok_or_else(|| absent(rank))
    })?;
    let (mut parts, crcs): (Vec<_>, Vec<_>) = parts.into_iter().unzip();

    let save = |part: &Manifest| part.origin.clone().map(|origin| Origin { rank: None, ..origin });
    let origin = save(&parts[0]);
    if let Some(stranger) = parts.iter().position(|part| save(part) != origin) {
        let path = directory.join(names::metadata(Some(ranks[stranger])));
        let problem = format!("it is from another save than rank {}'s part", ranks[0]);
        return Err(Error::corrupt(&path, problem));
    }
    // Stock torch records no world size. A missing last rank shows as holes in tensors.
    let world_size = origin.as_ref().map_or(ranks.len() as u32, |origin| origin.world_size);
    if let Some(rank) = (0..world_size).find(|&rank| ranks.get(rank as usize) != Some(&rank)) {
        return Err(absent(rank));
    }

    if let Some(own) = parts.get_mut(..=own_rank as usize) {
        own.rotate_right(1);
    }
    let mut union = merge(&parts).map_err(|cause| Error::format(directory, cause))?;
    union.origin = origin;
    let crcs: Vec<_> = crcs.into_iter().flat_map(u32::to_le_bytes).collect();
    Ok((union, checksum::crc(&crcs)))
}

/// Of the copies of a chunk or a value, the first part's is kept.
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
