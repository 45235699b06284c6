//! Cuts tensors over a device mesh as DTensor does, and gives each chunk to one rank.

use std::collections::HashMap;

use super::select::{Item, Pattern};
use crate::Result;
use crate::ops::bands::Cuboid;
use crate::ops::misuse;

const MAX_WORLD_SIZE: u32 = 1 << 20;

pub(super) struct Shard {
    pub rank: u32,
    pub cuboid: Cuboid,
}

/// For each dimension of the mesh, the tensor dimension that it splits. Negative ones count from
/// the end.
type Placement = Vec<Option<i32>>;

pub(super) fn world_size(mesh: &[u32]) -> Result<u32> {
    let size = mesh.iter().try_fold(1u32, |size, &dim| size.checked_mul(dim));
    let size = size.filter(|size| (1..=MAX_WORLD_SIZE).contains(size) && !mesh.is_empty());
    size.ok_or_else(|| misuse(format!("the world size must be from 1 to {MAX_WORLD_SIZE}")))
}

fn parse(text: &str, mesh: &[u32]) -> Result<Placement> {
    let part = |part: &str| match part.trim() {
        "r" | "R" => Some(None),
        dim => dim.parse().ok().map(Some),
    };
    let placement: Option<Placement> = text.split(',').map(part).collect();
    placement.filter(|placement| placement.len() == mesh.len()).ok_or_else(|| {
        misuse(format!(
            "the placement {text:?} needs a tensor dimension or r for each of the mesh's {} \
             dimensions, with commas between",
            mesh.len()
        ))
    })
}

/// Fills in every tensor's shards. The first rule that matches its old or new key applies.
pub(super) fn place(items: &mut [Item], mesh: &[u32], rules: &[(String, String)]) -> Result<()> {
    let rule = |(pattern, placement)| Ok((Pattern::new(pattern), parse(placement, mesh)?));
    let rules = rules.iter().map(|(pattern, placement)| (&**pattern, &**placement)).map(rule);
    let rules = rules.collect::<Result<Vec<_>>>()?;
    let rows = vec![Some(0); mesh.len()];
    let mut loads = vec![0; world_size(mesh)? as usize];
    for item in items.iter_mut() {
        let (Some(dtype), shape) = (item.dtype, item.entry.shape()) else { continue };
        let applies =
            |pattern: &Pattern| pattern.matches(&item.key) || pattern.matches(&item.entry.key);
        let placement = rules.iter().find(|(pattern, _)| applies(pattern)).map_or(&rows, |r| &r.1);
        let resolve = |&dim: &Option<i32>| match dim {
            Some(dim) if !shape.is_empty() && !item.is_per_rank() => {
                let from_start = if dim < 0 { dim + shape.len() as i32 } else { dim };
                let found = usize::try_from(from_start).ok().filter(|&dim| dim < shape.len());
                let problem = || misuse(format!("a tensor of {shape:?} has no dimension {dim}"));
                found.map(Some).ok_or_else(|| problem().for_key(&item.key))
            }
            _ => Ok(None),
        };
        let dims = placement.iter().map(resolve).collect::<Result<Vec<_>>>()?;
        item.shards = shards(shape, mesh, &dims, &loads);
        for Shard { rank, cuboid } in &item.shards {
            let load = &mut loads[*rank as usize];
            *load = load.saturating_add(cuboid.volume() * dtype.size);
        }
    }
    let keys = || items.iter().filter(|item| item.dtype.is_some()).map(|item| &*item.key);
    rules.iter().try_for_each(|(pattern, _)| pattern.check_used("placement", keys()))
}

/// Lists a tensor's shards. As in DCP, a replicated one goes to the rank with the least to write.
fn shards(shape: &[u64], mesh: &[u32], dims: &[Option<usize>], loads: &[u64]) -> Vec<Shard> {
    let (mut shards, mut by_offsets) = (Vec::<Shard>::new(), HashMap::new());
    for rank in 0..loads.len() as u32 {
        let cuboid = local_box(shape, mesh, dims, rank);
        let known = *by_offsets.entry(cuboid.offsets.clone()).or_insert(shards.len());
        match shards.get_mut(known) {
            Some(shard) if loads[rank as usize] < loads[shard.rank as usize] => shard.rank = rank,
            Some(_) => {}
            None => shards.push(Shard { rank, cuboid }),
        }
    }
    shards
}

/// Computes one rank's box. Each mesh dimension in turn cuts what the earlier ones left, as
/// `torch.chunk` would. An empty shard lies at the end of its dimension.
fn local_box(shape: &[u64], mesh: &[u32], dims: &[Option<usize>], rank: u32) -> Cuboid {
    let mut local = Cuboid::whole(shape);
    let mut stride: u32 = mesh.iter().product();
    for (&parts, &dim) in mesh.iter().zip(dims) {
        stride /= parts;
        let Some(dim) = dim else { continue };
        let (size, position) = (local.sizes[dim], u64::from(rank / stride % parts));
        let step = size.div_ceil(parts.into());
        let start = (position * step).min(size);
        local.sizes[dim] = step.min(size - start);
        local.offsets[dim] = if start == size { shape[dim] } else { local.offsets[dim] + start };
    }
    local
}
