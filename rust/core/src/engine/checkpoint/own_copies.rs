//! Gives a rank its own copies of the keys that `FastWriter` kept by rank.

use std::collections::{HashMap, HashSet};

use super::Checkpoint;
use crate::format::{Entry, Manifest, Parsed, schema};
use crate::{Error, Result};

/// The keys whose values differed between the ranks that saved.
#[derive(Debug, Default)]
pub struct Differing {
    pub saved_world_size: u32,
    /// Those of which this rank has its own copy.
    pub own: HashSet<String>,
    /// Those of which it has another rank's.
    pub foreign: HashSet<String>,
}

impl Checkpoint {
    /// Leaves the keys that the caller saved. At the world size that saved, each is `rank`'s copy.
    pub fn take_own_copies(&mut self, rank: u32, world_size: u32) -> Result<()> {
        let saved = &self.manifest;
        let Some(kept) = saved.kept_by_ranks() else { return Ok(()) };
        let mut own_copies = HashMap::new();
        for entry in saved.entries() {
            if let Some((holder, key)) = schema::of_rank(&entry.key) {
                let own = own_copies.entry(key).or_insert(None);
                *own = own.or((holder == rank && world_size == kept.world_size).then_some(entry));
            }
        }
        let mut differing = Differing { saved_world_size: kept.world_size, ..Differing::default() };
        let mut view = Manifest::default();
        view.add_files_of(saved);
        for usual in saved.entries().iter().filter(|entry| !kept.has_added(&entry.key)) {
            let own = own_copies.get(&*usual.key).copied();
            if let Some(own) = own {
                let keys = if own.is_some() { &mut differing.own } else { &mut differing.foreign };
                keys.insert(usual.key.clone());
            }
            add_as(&mut view, &usual.key, saved, own.flatten().unwrap_or(usual))
                .map_err(|cause| Error::format(self.folder.path(), cause))?;
        }
        view.origin = self.manifest.origin.take();
        view.attributes = std::mem::take(&mut self.manifest.attributes);
        (self.manifest, self.differing) = (view, differing);
        Ok(())
    }
}

fn add_as(view: &mut Manifest, key: &str, saved: &Manifest, entry: &Entry) -> Parsed<()> {
    view.add_entry(key.to_owned(), entry.tensor.clone())?;
    saved.regions(entry).try_for_each(|(row, region)| {
        let new_row = view.add_row(region)?;
        view.place_like(new_row, (saved, row), 0)
    })
}
