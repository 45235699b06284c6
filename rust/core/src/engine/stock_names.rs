//! Gives data files the names that stock torch uses, for tools that upload them by name.
//!
//! Every save wants the same names, and a file that has one may be a crashed save's or a running
//! one's. So a save first commits under names of its own. Only one save can do that, and it then
//! owns the folder.

use super::destination::encode;
use super::removal::remove_files;
use super::{CommitOptions, Context, check_destination, names};
use crate::Result;
use crate::format::Manifest;
use crate::store::{Deletion, Location, PutMode};

/// Renames the files of a manifest, and returns each one's old name and its new one.
fn rename(manifest: &mut Manifest) -> Vec<(String, String)> {
    let own_names = manifest.rename_files(names::without_token);
    own_names.into_iter().map(|own| (own.clone(), names::without_token(&own))).collect()
}

/// Commits the checkpoint again, under stock names. It is whole at every step.
pub(super) fn recommit(
    context: &Context,
    folder: &Location,
    committed: &mut Manifest,
) -> Result<()> {
    let pairs = rename(committed);
    let (own, stock): (Vec<_>, Vec<_>) = pairs.iter().cloned().unzip();
    let index = folder.join(names::METADATA);
    let bytes = encode(committed, &index)?;
    folder.delete(&stock, Deletion::Lazy)?;
    match folder.share(folder, &pairs) {
        // With no hard links, the checkpoint is incomplete from here until the metadata follows.
        Err(error) if error.is_unsupported() => {
            folder.relocate(folder, &pairs, true)?;
            let back: Vec<_> = stock.iter().zip(&own).collect();
            index.put(&bytes, PutMode::Replace).inspect_err(|error| {
                let _ = (!error.is_in_doubt()).then(|| folder.relocate(folder, &back, true));
            })?;
        }
        shared => shared.and_then(|()| index.put(&bytes, PutMode::Replace))?,
    }
    remove_files(context, folder, &own);
    Ok(())
}

/// Gives this rank's file its stock name, on a disk that the coordinator cannot see.
pub(super) fn rename_own(
    context: &Context,
    folder: &Location,
    report: &mut Manifest,
    options: &CommitOptions,
) -> Result<()> {
    let pairs = rename(report);
    let own: Vec<_> = pairs.iter().map(|(own, _)| own.clone()).collect();
    check_destination(context, folder, options)
        .and_then(|()| folder.relocate(folder, &pairs, true))
        .inspect_err(|_| remove_files(context, folder, &own))
}
