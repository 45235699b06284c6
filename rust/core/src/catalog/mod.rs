//! The folders of a training run: its periodic checkpoints and its rescues.
//!
//! A folder with data and no metadata was either cut short, and is passed over, or has been
//! damaged, which must never lead to a fresh start. A marker tells the two apart: a step's folder
//! holds it for as long as it has files and no metadata. `docs/checkpointer.md` lists what a crash
//! at each step leaves, and `tests.rs` proves it.

mod names;
mod retention;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

pub use names::Entry;
pub use retention::Retention;

use crate::engine::names::{METADATA, is_from_a_save, local_ranks, metadata};
use crate::engine::{Checkpoint, Context};
use crate::store::{Deletion, Location, PutMode};
use crate::{ErrorKind, Result};
use names::MARKER;

/// Only a Checkpointer saves this key.
const STEP_KEY: &str = "dcpfast.step";

pub struct Catalog {
    context: Context,
    root: Location,
}

impl Catalog {
    pub fn new(context: Context, root: Location) -> Self {
        Self { context, root }
    }

    pub fn location(&self, entry: &Entry) -> Location {
        self.root.join(&entry.name)
    }

    /// Lists the entries, newest first. Within a step, the periodic checkpoint comes first.
    ///
    /// Only names are read, so that an unreachable folder causes an error later instead of being
    /// treated as absent.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let names = self.root.list_if_present()?;
        let mut entries: Vec<_> = names.into_iter().filter_map(Entry::parse).collect();
        entries.sort_by_cached_key(|it| (Reverse(it.step), it.rescue.is_some(), it.name.clone()));
        Ok(entries)
    }

    /// Whether any entry became a checkpoint, even if it has been damaged since.
    pub fn has_checkpoints(&self) -> Result<bool> {
        let entries = self.entries()?;
        for entry in &entries {
            if self.why_unfinished(entry, &entries)?.is_none() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Why an entry never became a checkpoint. `None` if it did, even if it has been damaged since.
    pub fn why_unfinished(&self, entry: &Entry, entries: &[Entry]) -> Result<Option<String>> {
        if entry.rescue.is_none() {
            return Ok(self.is_cut_short(entry)?.then(|| "its save never finished".to_owned()));
        }
        match self.open(entry)? {
            Err(ErrorKind::Incomplete) => self.why_rescue_failed(entry, entries).map(Some),
            _ => Ok(None),
        }
    }

    /// Opens an entry. The inner error is a fault of the checkpoint, and the outer one of the
    /// store.
    fn open(&self, entry: &Entry) -> Result<std::result::Result<Checkpoint, ErrorKind>> {
        match Checkpoint::open(&self.context, &self.location(entry), 0) {
            Err(error) if matches!(error.kind(), ErrorKind::Io | ErrorKind::Interrupted) => {
                Err(error)
            }
            opened => Ok(opened.map_err(|error| error.kind())),
        }
    }

    /// Whether the save or the deletion of a periodic checkpoint stopped half way.
    fn is_cut_short(&self, entry: &Entry) -> Result<bool> {
        let present = self.location(entry).list()?;
        let has = |wanted| present.iter().any(|name| name == wanted);
        Ok(!has(METADATA) && (has(MARKER) || present.is_empty()))
    }

    /// Whether the entry is a complete periodic checkpoint that a Checkpointer saved.
    fn is_own_checkpoint(&self, entry: &Entry) -> Result<bool> {
        Ok(entry.rescue.is_none()
            && self.open(entry)?.is_ok_and(|opened| opened.manifest.find(STEP_KEY).is_some()))
    }

    fn why_rescue_failed(&self, entry: &Entry, entries: &[Entry]) -> Result<String> {
        // Ranks that were at different steps wrote into different folders.
        let siblings: Vec<_> = entries.iter().filter(|it| it.rescue == entry.rescue).collect();
        let refusal = siblings.iter().find_map(|sibling| self.first_refusal(sibling).transpose());
        let mut reasons = Vec::from_iter(refusal.transpose()?);
        if siblings.len() > 1 {
            let steps: Vec<_> = siblings.iter().rev().map(|it| it.step.to_string()).collect();
            reasons.push(format!("the ranks were at different steps ({})", steps.join(", ")));
        }
        if reasons.is_empty() {
            reasons.push("not every rank wrote its part".to_owned());
        }
        Ok(reasons.join("; "))
    }

    fn first_refusal(&self, entry: &Entry) -> Result<Option<String>> {
        let folder = self.location(entry);
        let mut ranks: Vec<_> =
            folder.list()?.iter().filter_map(|name| names::refusing_rank(name)).collect();
        ranks.sort_unstable();
        for rank in ranks {
            let file = folder.join(names::refusal(rank)).open()?;
            let reason = file.read_vec(0, file.size()?.min(names::MAX_REFUSAL_LEN))?;
            if !reason.is_empty() {
                return Ok(Some(format!("on rank {rank}, {}", String::from_utf8_lossy(&reason))));
            }
        }
        Ok(None)
    }

    /// Records why a rank wrote no part of a rescue, so that a later resume can report it.
    pub fn record_refusal(&self, rescue: &Entry, rank: u32, reason: &str) -> Result<()> {
        self.location(rescue).join(names::refusal(rank)).put(reason.as_bytes(), PutMode::Replace)
    }

    /// How many ranks have committed their part of a rescue.
    pub fn committed_parts(&self, rescue: &Entry) -> Result<usize> {
        Ok(local_ranks(&self.location(rescue).list_if_present()?).len())
    }

    /// Marks a step's folder as unfinished. This must come before any rank writes to it.
    pub fn begin_save(&self, step: u64) -> Result<()> {
        self.location(&Entry::of_step(step)).join(MARKER).put(&[], PutMode::Replace)
    }

    /// Removes the marker, once the step is committed.
    pub fn end_save(&self, step: u64) -> Result<()> {
        self.location(&Entry::of_step(step)).delete(&[MARKER], Deletion::Lazy)
    }

    /// Deletes our files in such an order that what is left never passes for a checkpoint.
    fn delete(&self, entry: &Entry) -> Result<()> {
        let folder = self.location(entry);
        let present = folder.list()?;
        if present.iter().any(|name| name == METADATA) {
            // Renaming the metadata to the marker needs no free space on a file system, and leaves
            // no moment at which the folder has neither.
            folder.relocate(&folder, &[(METADATA, MARKER)], true)?;
        }
        let parts: Vec<_> = local_ranks(&present).into_iter().map(Some).map(metadata).collect();
        folder.delete(&parts, Deletion::Durable)?;
        let is_ours = |name: &&String| is_from_a_save(name) || names::refusing_rank(name).is_some();
        folder.delete(&Vec::from_iter(present.iter().filter(is_ours)), Deletion::Durable)?;
        // If someone else's files remain, the marker stays too, to show that no checkpoint was
        // lost.
        if folder.list_if_present()?.iter().all(|name| name == MARKER) {
            folder.delete(&[MARKER], Deletion::Lazy)?;
            folder.delete_empty_folder()?;
        }
        Ok(())
    }
}
