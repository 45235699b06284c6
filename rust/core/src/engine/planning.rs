//! The coordinator's plan of a save: who writes each chunk that several ranks hold, and whether
//! the chunks make up their tensors.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;

use super::checkpoint::check_tiling;
use crate::format::{DType, Entry, Manifest, Parsed, TensorInfo};
use crate::geometry::{self, Coverage, Region};
use crate::{Error, Result};

const FIX_THE_STATE: &str = "Every rank must save its shard of the same tensor under one key; \
    give what differs by rank a key for each rank";

pub struct GlobalPlan {
    /// The checkpoint's manifest, whose rows are not stored anywhere yet.
    pub manifest: Manifest,
    /// For each rank, the rows of its own table that it is to write, in no order.
    pub assigned: Vec<Vec<u32>>,
    /// For each rank and each row of its own table, the number of the set of ranks that hold that
    /// chunk. It is 0 if the rank is the only one.
    pub holders: Vec<Vec<u32>>,
    /// The lowest rank of each set, from number 1 on.
    pub first_holders: Vec<u32>,
    /// What the ranks hold and do not write.
    pub spared_bytes: u64,
}

/// A rank's offer to write one row.
#[derive(Clone, Copy)]
struct Claim {
    rank: u32,
    row: u32,
    wins: bool,
}

struct Key {
    name: String,
    tensor: Option<TensorInfo>,
    /// The claims, in rank order.
    claims: Vec<Claim>,
    /// The offsets and sizes of each claim.
    coordinates: Vec<u64>,
}

/// Claims to one chunk, by several ranks.
struct Replicas {
    bytes: u64,
    key: usize,
    claims: Vec<usize>,
}

/// Collects the ranks' tables of what they hold, in rank order, one at a time.
#[derive(Default)]
pub struct Planner {
    keys: Vec<Key>,
    positions: HashMap<String, usize>,
    /// How many rows each rank has.
    row_counts: Vec<usize>,
}

fn refusal(key: &str, problem: String) -> Error {
    Error::invalid(Path::new(""), problem).for_key(key).advise(FIX_THE_STATE)
}

fn describe(tensor: &Option<TensorInfo>) -> String {
    let of =
        |tensor: &TensorInfo| format!("a {} tensor of {:?}", tensor.properties.dtype, tensor.shape);
    tensor.as_ref().map_or_else(|| "no tensor".to_owned(), of)
}

impl Planner {
    pub fn add_rank(&mut self, table: &Manifest) -> Result<()> {
        let (rank, mut expected) = (self.row_counts.len() as u32, 0);
        for entry in table.entries() {
            // Ranks mostly list the same keys in the same order.
            let position = match self.keys.get(expected) {
                Some(key) if key.name == entry.key => expected,
                _ => self.position(entry),
            };
            expected = position + 1;
            let key = &mut self.keys[position];
            let same = |(a, b): (&TensorInfo, &TensorInfo)| {
                a.shape == b.shape && a.properties.dtype == b.properties.dtype
            };
            let tensors = key.tensor.as_ref().zip(entry.tensor.as_ref());
            if !tensors.map_or(key.tensor == entry.tensor, same) {
                let first = key.claims.first().map_or(rank, |claim| claim.rank);
                let (theirs, own) = (describe(&key.tensor), describe(&entry.tensor));
                return Err(refusal(
                    &key.name,
                    format!("it is {theirs} on rank {first}, and {own} on rank {rank}"),
                ));
            }
            for (row, region) in table.regions(entry) {
                key.claims.push(Claim { rank, row: row as u32, wins: false });
                key.coordinates.extend(region.offsets.iter().chain(region.sizes));
            }
        }
        self.row_counts.push(table.entries().last().map_or(0, |entry| entry.rows.end));
        Ok(())
    }

    fn position(&mut self, entry: &Entry) -> usize {
        if let Some(&position) = self.positions.get(&entry.key) {
            return position;
        }
        let (name, tensor) = (entry.key.clone(), entry.tensor.clone());
        self.positions.insert(name.clone(), self.keys.len());
        self.keys.push(Key { name, tensor, claims: Vec::new(), coordinates: Vec::new() });
        self.keys.len() - 1
    }

    /// Makes the global plan. Each replicated chunk goes to the lowest rank that has it if
    /// `to_lowest_rank` is set, and otherwise to the rank that evens out the bytes.
    pub fn finish(mut self, to_lowest_rank: bool) -> Result<GlobalPlan> {
        let mut loads = vec![0u64; self.row_counts.len()];
        let mut replicated = Vec::new();
        for (position, key) in self.keys.iter_mut().enumerate() {
            key.sort_out(position, &mut loads, &mut replicated)?;
        }
        // Assign the largest chunks first, each to the rank with the least to write.
        replicated.sort_by_key(|replicas| Reverse(replicas.bytes));
        let mut plan = GlobalPlan {
            manifest: Manifest::default(),
            assigned: vec![Vec::new(); loads.len()],
            holders: self.row_counts.iter().map(|&rows| vec![0; rows]).collect(),
            first_holders: Vec::new(),
            spared_bytes: 0,
        };
        let mut sets = HashMap::<Vec<u32>, u32>::new();
        for Replicas { bytes, key, claims: candidates } in replicated {
            let claims = &mut self.keys[key].claims;
            let ranks = candidates.iter().map(|&n| claims[n].rank).collect();
            let set = *sets.entry(ranks).or_insert_with(|| {
                plan.first_holders.push(claims[candidates[0]].rank);
                plan.first_holders.len() as u32
            });
            for Claim { rank, row, .. } in candidates.iter().map(|&n| claims[n]) {
                plan.holders[rank as usize][row as usize] = set;
            }
            let spared = bytes.saturating_mul(candidates.len() as u64 - 1);
            plan.spared_bytes = plan.spared_bytes.saturating_add(spared);
            let load = |&n: &usize| if to_lowest_rank { 0 } else { loads[claims[n].rank as usize] };
            if let Some(winner) = candidates.into_iter().min_by_key(load) {
                award(&mut claims[winner], bytes, &mut loads);
            }
        }
        for key in self.keys {
            key.check(loads.len() as u32)?;
            key.add_to(&mut plan).map_err(|cause| Error::format(Path::new(""), cause))?;
        }
        Ok(plan)
    }
}

fn award(claim: &mut Claim, bytes: u64, loads: &mut [u64]) {
    claim.wins = true;
    let load = &mut loads[claim.rank as usize];
    *load = load.saturating_add(bytes);
}

impl Key {
    fn shape(&self) -> &[u64] {
        self.tensor.as_ref().map_or(&[], |tensor| &tensor.shape)
    }

    fn region(&self, claim: usize) -> Region<'_> {
        let dims = self.shape().len();
        let (offsets, sizes) = self.coordinates[2 * dims * claim..][..2 * dims].split_at(dims);
        Region { offsets, sizes }
    }

    fn winners(&self) -> impl Iterator<Item = (Claim, Region<'_>)> {
        let all = self.claims.iter().enumerate().map(|(n, &claim)| (claim, self.region(n)));
        all.filter(|(claim, _)| claim.wins)
    }

    /// Assigns each chunk that only one rank claims, and adds the others to `replicated`. torch
    /// names a chunk by its offsets, so only one of the claims with the same offsets can be
    /// written.
    fn sort_out(
        &mut self,
        key: usize,
        loads: &mut [u64],
        replicated: &mut Vec<Replicas>,
    ) -> Result<()> {
        let dtype = self.tensor.as_ref().and_then(|tensor| DType::named(&tensor.properties.dtype));
        let mut order: Vec<_> = (0..self.claims.len()).collect();
        order.sort_by_key(|&n| (self.region(n).offsets, self.region(n).is_empty()));
        let mut sole = Vec::new();
        for at_one_place in
            order.chunk_by(|&a, &b| self.region(a).offsets == self.region(b).offsets)
        {
            let chunk = self.region(at_one_place[0]);
            let rivals = at_one_place.iter().copied().filter(|&n| self.region(n) != chunk);
            if let Some(rival) = rivals.clone().find(|&n| !self.region(n).is_empty()) {
                let (at, one, other) = (chunk.offsets, chunk.sizes, self.region(rival).sizes);
                return Err(refusal(
                    &self.name,
                    format!("it has chunks of {one:?} and {other:?} at {at:?}"),
                ));
            }
            let bytes = (chunk.volume() * dtype.map_or(1, |dtype| dtype.size)).max(1);
            if let [only] = *at_one_place {
                sole.push((only, bytes));
            } else {
                let claims = at_one_place.iter().copied().filter(|&n| self.region(n) == chunk);
                replicated.push(Replicas { bytes, key, claims: claims.collect() });
            }
        }
        sole.into_iter().for_each(|(claim, bytes)| award(&mut self.claims[claim], bytes, loads));
        Ok(())
    }

    fn check(&self, ranks: u32) -> Result<()> {
        match geometry::coverage(self.shape(), self.winners().map(|(_, region)| region)) {
            // One rank alone may be saving its part of a rank-local checkpoint.
            Coverage::Short { .. } if ranks == 1 => Ok(()),
            coverage => check_tiling(coverage, self.tensor.as_ref(), Path::new(""))
                .map_err(|error| error.for_key(&self.name).advise(FIX_THE_STATE)),
        }
    }

    fn add_to(&self, plan: &mut GlobalPlan) -> Parsed<()> {
        plan.manifest.add_entry(self.name.clone(), self.tensor.clone())?;
        for (claim, region) in self.winners() {
            plan.manifest.add_row(region)?;
            plan.assigned[claim.rank as usize].push(claim.row);
        }
        Ok(())
    }
}
