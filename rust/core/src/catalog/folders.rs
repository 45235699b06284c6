//! What one folder of a run holds, and how it is deleted.
//!
//! A folder with data and no metadata was either cut short, and is passed over, or has been
//! damaged, which must never lead to a fresh start. A marker tells the two apart: a step's folder
//! holds it for as long as it has files and no metadata.

use super::names::{self, MARKER};
use super::{Catalog, Entry};
use crate::engine::names::{METADATA, is_data_file, is_from_a_save, local_ranks, metadata};
use crate::engine::{Checkpoint, read_metadata};
use crate::format::metadata::attributes;
use crate::format::schema;
use crate::store::{Deletion, PutMode};
use crate::{ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    /// It became a checkpoint, even if it has been damaged since.
    Finished,
    /// Its save or its deletion is under way, or stopped half way.
    Unfinished,
    /// It holds only other people's files.
    Foreign,
    Absent,
}

/// What a folder's metadata says. The default is that of metadata which cannot be read.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Summary {
    /// Whether a Checkpointer saved it.
    pub is_own: bool,
    /// Whether it is a rescue that lacks some ranks' parts, which no exact resume takes.
    pub is_partial: bool,
    /// `None` if the release that saved it did not look.
    pub has_finite_weights: Option<bool>,
}

impl Summary {
    pub fn of(entry: &Entry, opened: &Checkpoint) -> Self {
        let attributes = attributes::parse(&opened.manifest.attributes).ok();
        let has = |name| attributes.as_ref().is_some_and(|all| all.get(name).is_some());
        let is_known = has(schema::FINITE_WEIGHTS) || has(schema::NON_FINITE_WEIGHTS);
        Self {
            is_own: opened.manifest.find(schema::STEP).is_some(),
            is_partial: entry.rescue.is_some() && !opened.lost_ranks().is_empty(),
            has_finite_weights: is_known.then(|| !has(schema::NON_FINITE_WEIGHTS)),
        }
    }
}

fn is_removable(name: &str) -> bool {
    is_from_a_save(name) || names::refusing_rank(name).is_some()
}

impl Catalog {
    pub(super) fn status(&self, entry: &Entry) -> Result<Status> {
        let present = match self.location(entry).list() {
            Err(error) if error.is_not_found() && !error.is_dangling_link() => {
                return Ok(Status::Absent);
            }
            listed => listed?,
        };
        let has = |wanted| present.iter().any(|name| name == wanted);
        let is_refused = present.iter().any(|name| names::refusing_rank(name).is_some());
        let has_data = present.iter().any(|name| is_data_file(name) || is_from_a_save(name));
        Ok(if has(METADATA) {
            Status::Finished
        } else if has(MARKER) || present.is_empty() {
            Status::Unfinished
        } else if !is_refused && !has_data && local_ranks(&present).is_empty() {
            Status::Foreign
        } else if entry.rescue.is_some() && self.is_rescued(entry, is_refused)? {
            Status::Finished
        } else if entry.rescue.is_some() || is_refused {
            Status::Unfinished
        } else {
            Status::Finished
        })
    }

    /// A rank that refuses a rescue has no part, and its replicas may do without it. But only the
    /// first rank records a new line, and it also refuses a whole rescue that it finds unsound.
    fn is_rescued(&self, entry: &Entry, is_refused: bool) -> Result<bool> {
        Ok(match self.open(entry)? {
            Ok(opened) if !opened.lost_ranks().is_empty() => self.record()?.knows(entry.line),
            opened => !is_refused && opened.err() != Some(ErrorKind::Incomplete),
        })
    }

    /// Opens an entry. The inner error is a fault of the checkpoint, and the outer one of the
    /// store.
    pub(super) fn open(&self, entry: &Entry) -> Result<std::result::Result<Checkpoint, ErrorKind>> {
        match Checkpoint::open(&self.context, &self.location(entry), 0) {
            Err(error) if error.is_not_found() && !error.is_dangling_link() => {
                Ok(Err(ErrorKind::Incomplete))
            }
            Err(error) if matches!(error.kind(), ErrorKind::Io | ErrorKind::Interrupted) => {
                Err(error)
            }
            opened => Ok(opened.map_err(|error| error.kind())),
        }
    }

    /// Fails unless its metadata is intact, and its files have their sizes.
    pub(super) fn open_complete(&self, entry: &Entry) -> Result<Checkpoint> {
        let checkpoint = Checkpoint::open(&self.context, &self.location(entry), 0)?;
        let rows = Vec::from_iter(0..checkpoint.manifest.records().len());
        checkpoint.check_files(&self.context, &rows)?;
        Ok(checkpoint)
    }

    pub(super) fn summary(&self, entry: &Entry) -> Result<Summary> {
        Ok(self.open(entry)?.map(|opened| Summary::of(entry, &opened)).unwrap_or_default())
    }

    pub(super) fn is_partial(&self, entry: &Entry) -> Result<bool> {
        Ok(entry.rescue.is_some() && self.summary(entry)?.is_partial)
    }

    /// Whether the entry became a checkpoint, even if it has been damaged since.
    pub(crate) fn is_checkpoint(&self, entry: &Entry) -> Result<bool> {
        Ok(self.status(entry)? == Status::Finished)
    }

    pub(super) fn is_link(&self, entry: &Entry) -> Result<bool> {
        match self.location(entry).resolve() {
            // Some servers go on listing a folder whose last object has been deleted.
            Err(error) if error.is_not_found() => Ok(error.is_dangling_link()),
            real => Ok(real? != self.root.resolve()?.join(&entry.name)),
        }
    }

    /// Why an unfinished entry is no checkpoint. `entries` are all of the run's.
    pub(super) fn why_unfinished(&self, entry: &Entry, entries: &[Entry]) -> Result<String> {
        if entry.rescue.is_none() {
            return Ok("its save never finished".to_owned());
        }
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

    /// The reason of the lowest rank that refused a rescue.
    pub fn first_refusal(&self, rescue: &Entry) -> Result<Option<String>> {
        let folder = self.location(rescue);
        let present = folder.list_if_present()?;
        let mut ranks: Vec<_> = present.iter().filter_map(|it| names::refusing_rank(it)).collect();
        ranks.sort_unstable();
        for rank in ranks {
            let file = match folder.join(names::refusal(rank)).open() {
                Err(error) if error.is_not_found() => continue,
                opened => opened?,
            };
            let reason = file.read_vec(0, file.size()?.min(names::MAX_REFUSAL_LEN))?;
            if !reason.is_empty() {
                return Ok(Some(format!("on rank {rank}, {}", String::from_utf8_lossy(&reason))));
            }
        }
        Ok(None)
    }

    /// Deletes the files that dead saves left in a folder. Its checkpoint, if any, stays.
    pub(super) fn clear_leftovers(&self, entry: &Entry) -> Result<()> {
        let folder = self.location(entry);
        let mut leftovers = folder.list()?;
        leftovers.retain(|name| is_from_a_save(name));
        if leftovers.is_empty() {
            return Ok(());
        }
        match read_metadata(&self.context, &folder, None) {
            Ok(whole) => {
                let needed = whole.manifest.files().iter().map(|file| &file.name);
                let needed: std::collections::HashSet<_> = needed.collect();
                leftovers.retain(|name| !needed.contains(name));
            }
            Err(error) if error.is_not_found() && local_ranks(&folder.list()?).is_empty() => {}
            // Which files are needed cannot be known.
            Err(_) => return Ok(()),
        }
        self.check_writer()?;
        folder.delete(&leftovers, Deletion::Lazy)
    }

    /// Deletes our files in such an order that what is left never passes for a checkpoint.
    pub(super) fn delete(&self, entry: &Entry) -> Result<()> {
        let folder = self.location(entry);
        let present = folder.list_if_present()?;
        let journal = self.journal_as_writer()?;
        if present.iter().any(|name| name == METADATA) {
            // Renaming the metadata to the marker needs no free space on a file system, and leaves
            // no moment at which the folder has neither.
            if folder.limits().has_folders && folder.can_replace() {
                folder.relocate(&folder, &[(METADATA, MARKER)], true)?;
            } else {
                folder.join(MARKER).put(&[], PutMode::Replace)?;
                folder.delete(&[METADATA], Deletion::Durable)?;
            }
        }
        let parts: Vec<_> = local_ranks(&present).into_iter().map(Some).map(metadata).collect();
        folder.delete(&parts, Deletion::Durable)?;
        let ours = Vec::from_iter(present.iter().filter(|name| is_removable(name)));
        folder.delete(&ours, Deletion::Durable)?;
        let left = folder.list_if_present()?;
        // Another writer's data files would pass for a damaged checkpoint without the marker.
        if !left.iter().any(|name| is_data_file(name)) {
            folder.delete(&[MARKER], Deletion::Lazy)?;
        }
        if left.iter().all(|name| name == MARKER) {
            folder.delete_empty_folder()?;
        }
        self.forget_damage(&journal, entry)
    }
}
