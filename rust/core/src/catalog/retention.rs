//! Chooses the folders of a run that are deleted. A folder whose state is in doubt is kept.
//!
//! Milestones, tagged steps and steps that are set aside are told by their names, so that the work
//! does not grow with their number. Each method returns its failures. They cost only space, and
//! the next call tries again.

use std::sync::Mutex;

use super::folders::Status;
use super::{Catalog, Entry, Fork, Line, Listing, Names};
use crate::store::Deletion;
use crate::{Error, Result, lock};

#[derive(Debug, Default)]
pub struct Retention {
    /// How many of the newest checkpoints stay. `None` deletes nothing.
    keep: Option<usize>,
    /// Checkpoints whose step is a multiple of this are kept too.
    keep_every: Option<u64>,
    /// Old folders that were found not to be ours to delete. They are not read again.
    ignored: Mutex<Names>,
}

/// What only the running job knows of the folders.
#[derive(Clone, Debug, Default)]
pub struct Spared {
    /// Folders that failed to load, and so do not count among those kept.
    pub rejected: Names,
    /// Folders that the job is still reading.
    pub in_use: Names,
    /// The id of the rescue that the job may be writing.
    pub rescue_id: Option<String>,
}

/// One reading of the root, and the deletions that are based on it.
struct Pass<'a> {
    catalog: &'a Catalog,
    listing: Listing,
    current_line: u32,
    spared: &'a Spared,
}

impl Retention {
    pub fn new(keep: Option<usize>, keep_every: Option<u64>) -> Self {
        Self { keep: keep.or(keep_every.map(|_| 1)), keep_every, ignored: Mutex::default() }
    }

    pub fn keeps_one(&self) -> bool {
        self.keep == Some(1)
    }

    /// Deletes the dead saves that are newer than the newest checkpoint. No save may be in flight.
    pub fn clear_dead_saves(&self, catalog: &Catalog, spared: &Spared) -> Vec<Error> {
        self.in_a_pass(catalog, spared, |pass| {
            let (is_in_history, mut is_below_the_newest) = (pass.history(), false);
            pass.visit(|entry| {
                let is_new = is_in_history(entry) && !is_below_the_newest;
                if entry.rescue.is_none() && (is_new || pass.is_of_an_empty_line(entry)) {
                    match catalog.status(entry)? {
                        Status::Unfinished => pass.delete(entry)?,
                        Status::Finished => is_below_the_newest |= !pass.is_rejected(entry),
                        Status::Foreign | Status::Absent => {}
                    }
                }
                Ok(())
            })
        })
    }

    /// Deletes the rescues that failed, and those older than the newest that counts. A partial one
    /// replaces only partial ones. `line` is the one that the job is on.
    pub fn clear_rescues(&self, catalog: &Catalog, line: Line, spared: &Spared) -> Vec<Error> {
        self.in_a_pass(catalog, spared, |pass| {
            // Until the job's line has a checkpoint, it stands on the one that it started from.
            let start = line.fork.filter(|_| line.number > pass.current_line);
            let mut record = pass.listing.record.clone();
            record.forks.extend(start.map(|fork| (line.number, fork)));
            let is_in_history = record.history(line.number.max(pass.current_line));
            let mut newest = None::<Entry>;
            pass.visit(|entry| {
                if entry.rescue.is_none()
                    || !(is_in_history(entry) || pass.is_of_an_empty_line(entry))
                    || start == Some(Fork { line: entry.line, step: entry.step })
                    || lock(&self.ignored).contains(&entry.name)
                {
                    return Ok(());
                }
                match (catalog.status(entry)?, &newest) {
                    (Status::Unfinished, _) if entry.rescue != spared.rescue_id => {
                        pass.delete(entry)
                    }
                    (Status::Finished, Some(newest))
                        if !catalog.is_partial(newest)? || catalog.is_partial(entry)? =>
                    {
                        // Its ranks may have been killed between their commits and their syncs.
                        catalog.location(newest).delete(&[] as &[&str], Deletion::Durable)?;
                        pass.delete(entry)
                    }
                    (Status::Finished, _) if !pass.is_rejected(entry) => {
                        newest = catalog.is_own_checkpoint(entry)?.then(|| entry.clone());
                        Ok(())
                    }
                    (Status::Foreign, _) => {
                        lock(&self.ignored).insert(entry.name.clone());
                        Ok(())
                    }
                    _ => Ok(()),
                }
            })
        })
    }

    /// Deletes the folders that the checkpoint of `step`, which must be durable, makes obsolete.
    pub fn apply(&self, catalog: &Catalog, step: u64, spared: &Spared) -> Vec<Error> {
        self.in_a_pass(catalog, spared, |pass| {
            let (is_in_history, mut kept) = (pass.history(), Vec::new());
            let tagged: Names = pass.listing.record.tags.values().cloned().collect();
            let is_pinned = |entry: &Entry| {
                let is_milestone = self.keep_every.is_some_and(|it| entry.step.is_multiple_of(it));
                entry.rescue.is_none() && (is_milestone || tagged.contains(&entry.name))
            };
            pass.visit(|entry| {
                let is_ignored = lock(&self.ignored).contains(&entry.name);
                if entry.step > step || !is_in_history(entry) || is_ignored {
                    return Ok(());
                }
                if Some(kept.len()) >= self.keep {
                    // A rescue of the oldest kept step stays as long as that step does.
                    let is_old = entry.rescue.is_none() || Some(&entry.step) < kept.last();
                    if is_old && !is_pinned(entry) && !pass.delete_if_ours(entry)? {
                        lock(&self.ignored).insert(entry.name.clone());
                    }
                } else if entry.rescue.is_none() && !pass.is_rejected(entry) {
                    if catalog.is_own_checkpoint(entry)? {
                        kept.push(entry.step);
                    } else if catalog.status(entry)? == Status::Unfinished {
                        pass.delete(entry)?;
                    }
                }
                Ok(())
            })
        })
    }

    fn in_a_pass(
        &self,
        catalog: &Catalog,
        spared: &Spared,
        work: impl FnOnce(&Pass) -> Vec<Error>,
    ) -> Vec<Error> {
        if self.keep.is_none() {
            return Vec::new();
        }
        let pass = catalog.listing().and_then(|listing| {
            Ok(Pass { catalog, current_line: catalog.current_line(&listing)?, listing, spared })
        });
        pass.map_or_else(|failure| vec![failure], |pass| work(&pass))
    }
}

impl Pass<'_> {
    /// Visits each entry, newest first, and returns the failures.
    fn visit(&self, mut visit: impl FnMut(&Entry) -> Result<()>) -> Vec<Error> {
        self.listing.entries.iter().filter_map(|entry| visit(entry).err()).collect()
    }

    fn history(&self) -> impl Fn(&Entry) -> bool + use<> {
        self.listing.record.history(self.current_line)
    }

    /// Whether a run went back to start the entry's line, and has no checkpoint on it.
    fn is_of_an_empty_line(&self, entry: &Entry) -> bool {
        entry.line > self.current_line
    }

    fn is_rejected(&self, entry: &Entry) -> bool {
        self.spared.rejected.contains(&entry.name)
    }

    fn delete(&self, entry: &Entry) -> Result<()> {
        if self.spared.in_use.contains(&entry.name) || self.catalog.is_link(entry)? {
            return Ok(());
        }
        self.catalog.delete(entry)
    }

    /// Returns whether it is ours.
    fn delete_if_ours(&self, entry: &Entry) -> Result<bool> {
        let is_ours = !self.catalog.is_link(entry)?
            && match self.catalog.status(entry)? {
                Status::Unfinished => true,
                Status::Finished => {
                    entry.rescue.is_some() || self.catalog.is_own_checkpoint(entry)?
                }
                Status::Foreign | Status::Absent => false,
            };
        if is_ours {
            self.delete(entry)?;
        }
        Ok(is_ours)
    }
}
