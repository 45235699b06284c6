//! How a save is to be committed, and whether it may take a folder.

use std::time::Duration;

use super::checkpoint::read_metadata;
use super::{Context, names};
use crate::format::{Manifest, Origin, metadata};
use crate::store::Location;
use crate::{Error, ErrorKind, Result};

const NO_RENAME: &str = "This file system has no rename, so a save cannot replace one atomically: \
    save to a new directory, or to the bucket's URL";

#[derive(Clone, Debug)]
pub struct CommitOptions {
    pub origin: Origin,
    pub overwrite: bool,
    /// False if the ranks write to disks of their own, which the committing rank cannot see.
    pub shared_filesystem: bool,
    /// How long to wait for other hosts' files to appear. `None` chooses by the store.
    pub visibility_timeout: Option<Duration>,
    /// Each rank writes exactly one file, which ends up as `__{rank}_0.distcp`.
    pub stock_file_names: bool,
}

impl CommitOptions {
    /// Why this save cannot take a folder that holds a checkpoint, if it cannot.
    pub(super) fn reason_not_to_replace(&self) -> Option<&'static str> {
        if !self.overwrite {
            // Programs that were written for the stock writer match this message's first three
            // words.
            Some("Checkpoint already exists and overwrite=False: save to a new directory")
        } else if self.origin.rank.is_some() {
            Some(
                "A save with use_collectives=False cannot replace one atomically: save to a new directory",
            )
        } else if !self.shared_filesystem {
            Some(
                "A save with shared_filesystem=False cannot replace one atomically: save to a new directory",
            )
        } else if self.stock_file_names {
            Some(
                "A save with stock file names cannot replace one atomically: save to a new directory",
            )
        } else {
            None
        }
    }
}

pub(super) fn taken(folder: &Location, reason: &'static str) -> Error {
    Error::new(ErrorKind::Exists, folder.path(), "it already holds a checkpoint").advise(reason)
}

/// Fails if the folder holds a checkpoint that this save may not replace.
pub fn check_destination(
    context: &Context,
    folder: &Location,
    options: &CommitOptions,
) -> Result<()> {
    if options.stock_file_names && options.origin.rank.is_some() {
        let problem = "a save with use_collectives=False cannot have stock file names";
        return Err(Error::new(ErrorKind::Unsupported, folder.path(), problem));
    }
    if options.stock_file_names && !folder.can_replace() {
        let problem = "this file system has no rename, which stock file names need";
        return Err(Error::new(ErrorKind::Unsupported, folder.path(), problem));
    }
    let Some(reason) = options.reason_not_to_replace() else {
        // Looking first also finds a wrong bucket or key before any rank has begun to write.
        let has_metadata = match folder.join(names::METADATA).open() {
            Err(error) if folder.limits().is_by_requests() && !error.is_not_found() => {
                return Err(error);
            }
            opened => opened.is_ok(),
        };
        let is_refused = has_metadata && !folder.can_replace();
        return if is_refused { Err(taken(folder, NO_RENAME)) } else { Ok(()) };
    };
    let present = folder.list_if_present()?;
    let ranks = names::local_ranks(&present);
    // The other ranks of a rank-local save may have committed their parts already.
    let is_peer = |rank| {
        let part = read_metadata(context, folder, Some(rank)).ok();
        let theirs = part.and_then(|part| part.manifest.origin);
        options.origin.rank.is_some_and(|own| !ranks.contains(&own))
            && theirs.is_some_and(|theirs| theirs.save_id == options.origin.save_id)
    };
    if present.iter().any(|name| name == names::METADATA)
        || !ranks.first().copied().is_none_or(is_peer)
    {
        return Err(taken(folder, reason));
    }
    Ok(())
}

pub(super) fn encode(manifest: &Manifest, index: &Location) -> Result<Vec<u8>> {
    metadata::encode(manifest).map_err(|cause| Error::format(index.path(), cause))
}
