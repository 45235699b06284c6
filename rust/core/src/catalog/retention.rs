//! Chooses the older folders of a run that are deleted after a save.

use std::collections::HashSet;

use super::{Catalog, Entry};
use crate::{Error, Result};

#[derive(Clone, Debug, Default)]
pub struct Retention {
    /// How many of the newest checkpoints stay. `None` keeps all, unless `keep_every` is set.
    pub keep: Option<usize>,
    /// Checkpoints whose step is a multiple of this are kept too.
    pub keep_every: Option<u64>,
    /// The names of checkpoints that failed to load, and so do not count among those kept.
    pub damaged: HashSet<String>,
}

impl Retention {
    /// Deletes the folders that `step`, which must be durable, makes obsolete. A folder whose state
    /// is in doubt is kept.
    ///
    /// Returns the failures. They cost only space, and the next call tries again.
    pub fn apply(&self, catalog: &Catalog, step: u64) -> Vec<Error> {
        let Some(keep) = self.keep.or(self.keep_every.map(|_| 1)) else { return Vec::new() };
        let entries = match catalog.entries() {
            Ok(entries) => entries,
            Err(failure) => return vec![failure],
        };
        let mut kept = Vec::new();
        let mut visit = |entry: &Entry| {
            if kept.len() < keep {
                if !self.damaged.contains(&entry.name) && catalog.is_own_checkpoint(entry)? {
                    kept.push(entry.step);
                }
            } else if Some(&entry.step) < kept.last() && self.may_go(catalog, entry)? {
                catalog.delete(entry)?;
            }
            Ok(())
        };
        entries.iter().filter(|it| it.step <= step).filter_map(|it| visit(it).err()).collect()
    }

    fn may_go(&self, catalog: &Catalog, entry: &Entry) -> Result<bool> {
        let is_link = match catalog.location(entry).resolve() {
            Err(error) if error.is_dangling_link() => true,
            real => real? != catalog.root.resolve()?.join(&entry.name),
        };
        if is_link {
            return Ok(false);
        }
        if entry.rescue.is_some() || catalog.is_cut_short(entry)? {
            return Ok(true);
        }
        let is_milestone = self.keep_every.is_some_and(|every| entry.step.is_multiple_of(every));
        Ok(!is_milestone && catalog.is_own_checkpoint(entry)?)
    }
}
