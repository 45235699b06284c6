//! The files that a save may remove: its own, the replaced checkpoint's, and long-abandoned ones.

use std::collections::HashSet;
use std::time::Duration;

use super::checkpoint::read_metadata;
use super::{Context, Report, names};
use crate::format::{Manifest, metadata};
use crate::store::{Deletion, Location};
use crate::{ErrorKind, Result};

/// An unreferenced file of ours that is younger than this may belong to a save in flight.
pub(crate) const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// Lists the files that `new` makes obsolete. This runs before its commit, so that the list cannot
/// include what a later save commits.
pub(super) fn obsolete_files(
    context: &Context,
    folder: &Location,
    new: &Manifest,
) -> Result<Vec<String>> {
    let present = folder.list_if_present()?;
    let parts: Vec<_> = names::local_ranks(&present).into_iter().map(Some).collect();
    let mut obsolete = HashSet::<_>::from_iter(files_named_by(context, folder, None)?);
    let of_parts = context.map(&parts, |&rank| files_named_by(context, folder, rank))?;
    obsolete.extend(of_parts.into_iter().flatten());
    obsolete.retain(|name: &String| names::is_data_file(name));
    obsolete.extend(parts.into_iter().map(names::metadata));

    // Use a newly written file's time as the present, so that ages follow the store's clock.
    let modified = |name: &str| folder.join(name).stat().ok().map(|stat| stat.modified);
    let now = new.files().first().and_then(|file| modified(&file.name));
    let cutoff = now.and_then(|now| now.checked_sub(ABANDONED_AFTER));
    let kept: HashSet<_> = new.files().iter().map(|file| &file.name).collect();
    for name in present.iter().filter(|name| names::is_ours(name) && !kept.contains(name)) {
        if !obsolete.contains(name)
            && modified(name).zip(cutoff).is_some_and(|(at, cutoff)| at < cutoff)
        {
            obsolete.insert(name.clone());
        }
    }
    Ok(obsolete.into_iter().filter(|name| !kept.contains(name)).collect())
}

fn files_named_by(context: &Context, folder: &Location, rank: Option<u32>) -> Result<Vec<String>> {
    if let Some(files) = files_in_index(&folder.join(names::metadata(rank))) {
        return Ok(files);
    }
    match read_metadata(context, folder, rank) {
        Ok(old) => Ok(file_names(&old.manifest)),
        Err(error) if error.kind() == ErrorKind::Interrupted => Err(error),
        // Metadata that cannot be read names nothing, and is no reason to lose a good save.
        Err(_) => Ok(Vec::new()),
    }
}

/// One data file of the folder's checkpoint, if it has one, for those that replace it to take after.
pub(super) fn replaced_data_file(folder: &Location) -> Option<Location> {
    let index = folder.join(names::METADATA);
    let mut files =
        index.stat().ok().map(|_| files_in_index(&index).or_else(|| folder.list().ok()))??;
    files.retain(|name| names::is_data_file(name));
    files.iter().min().map(|name| folder.join(name))
}

/// Reads only the names from our index, unverified, which spares reading all of a large file.
/// Damage cannot turn a name into that of a save in flight, whose token is random.
fn files_in_index(index: &Location) -> Option<Vec<String>> {
    let file = index.open().ok()?;
    metadata::file_names(file.size().ok()?, |offset, len| file.read_vec(offset, len).ok())
}

fn file_names(manifest: &Manifest) -> Vec<String> {
    manifest.files().iter().map(|file| file.name.clone()).collect()
}

/// Removes the files of a save that will not be committed. A file with a stock name stays, since
/// by now it may be another save's.
pub fn discard(context: &Context, folder: &Location, reports: &[impl Report]) {
    let indexes = reports.iter().filter_map(|report| report.index().ok());
    let opened = indexes.filter_map(|index| Some(metadata::Index::open(&index).ok()?.1));
    let mut files: Vec<_> = opened.flat_map(|report| file_names(&report)).collect();
    files.retain(|name| names::is_ours(name));
    remove_files(context, folder, &files);
}

/// Like [`discard`], for a save whose reports never arrived. Only the rank that was to commit it
/// can know that it will not be committed.
pub fn discard_by_token(context: &Context, folder: &Location, token: &str) {
    let mut files = folder.list().unwrap_or_default();
    let ranks = names::local_ranks(&files).into_iter().map(Some);
    let is_of_save = |name: &str| names::token_of_data_file(name) == Some(token);
    files.retain(|name| is_of_save(name));
    // Other code may have committed them, as a subclass of the writer can.
    for rank in ranks.chain([None]).filter(|_| !files.is_empty()) {
        match read_metadata(context, folder, rank) {
            Ok(found) if !found.manifest.files().iter().any(|it| is_of_save(&it.name)) => {}
            Err(error) if error.is_not_found() => {}
            _ => return,
        }
    }
    remove_files(context, folder, &files);
}

/// Deletes files and ignores failures, since a file that stays costs only space.
pub(super) fn remove_files(context: &Context, folder: &Location, names: &[String]) {
    if folder.limits().is_by_requests() {
        let _ = folder.delete(names, Deletion::Lazy);
        return;
    }
    let remove = |name: &String| folder.delete(&[name], Deletion::Lazy).or(Ok(()));
    let _ = context.uninterruptible().for_each(names, remove);
}
