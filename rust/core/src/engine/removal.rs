//! Which files a save may remove: its own, the replaced checkpoint's, and long-abandoned ones.

use std::borrow::Borrow;
use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use super::{Checkpoint, Context, Report, names};
use crate::format::{Manifest, metadata};
use crate::storage::{Access, DataFile};
use crate::{ErrorKind, Result};

/// An unreferenced file of ours that is younger may belong to a save in flight.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// What `new` makes needless. Decided before its rename, so that it cannot include what a later
/// save commits.
pub(super) fn obsolete_files(
    context: &Context,
    directory: &Path,
    new: &Manifest,
    present: &[String],
    just_written: &str,
) -> Result<Vec<String>> {
    let mut obsolete: HashSet<_> = files_of_checkpoint(context, directory)?.into_iter().collect();
    // By the file system's clock, which need not be this host's.
    let modified =
        |name: &str| context.storage.stat(&directory.join(name)).ok().map(|s| s.modified);
    let cutoff = modified(just_written).and_then(|now| now.checked_sub(ABANDONED_AFTER));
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

/// All but `.metadata` itself.
fn files_of_checkpoint(context: &Context, directory: &Path) -> Result<Vec<String>> {
    let (mut files, parts) = match files_in_index(context, directory) {
        Some(files) => (files, 0),
        None => match Checkpoint::open(context, directory, 0) {
            Ok(old) => (file_names(&old.manifest), old.local_ranks.unwrap_or(0) as u32),
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
            // What cannot be read names nothing, and is no reason to lose a good save.
            Err(_) => (Vec::new(), 0),
        },
    };
    files.retain(|name| names::is_data_file(name));
    files.extend((0..parts).map(|rank| names::metadata(Some(rank))));
    Ok(files)
}

/// Unverified, which spares reading all of a large file. Damage cannot turn a name into that of a
/// save in flight, whose token is random.
fn files_in_index(context: &Context, directory: &Path) -> Option<Vec<String>> {
    let path = directory.join(names::METADATA);
    let file = DataFile::buffered(&*context.storage, &path, Access::Read).ok()?;
    metadata::file_names(file.size().ok()?, |offset, len| file.read_vec(offset, len).ok())
}

fn file_names(manifest: &Manifest) -> Vec<String> {
    manifest.files().iter().map(|file| file.name.clone()).collect()
}

/// Removes the files of a save that will not be committed. One that has a stock name stays, since
/// by now it may be another save's.
pub fn discard(context: &Context, directory: &Path, reports: &[impl Report]) {
    let opened = reports.iter().filter_map(|report| report.open().ok());
    let files: Vec<_> = opened.flat_map(|report| file_names(report.borrow())).collect();
    remove_files(context, directory, files.iter().filter(|name| names::is_ours(name)));
}

/// A file that cannot be removed costs space, not correctness.
pub(super) fn remove_files<'a>(
    context: &Context,
    directory: &Path,
    names: impl IntoIterator<Item = &'a String>,
) {
    let paths: Vec<_> = names.into_iter().map(|name| directory.join(name)).collect();
    let _ =
        context.uninterruptible().for_each(&paths, |path| context.storage.remove(path).or(Ok(())));
}
