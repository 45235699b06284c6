//! Gives data files the names that stock torch uses, for tools that upload them by name.
//!
//! Every save wants the same names, and a file that has one may be a crashed save's or a running
//! one's. So a save first commits under names of its own. Only one can, and the directory is its.

use std::io;
use std::path::Path;

use super::commit::{sync_directory, write_metadata};
use super::removal::remove_files;
use super::{CommitOptions, Context, check_destination, names};
use crate::error::{IoContext, is_unsupported};
use crate::format::Manifest;
use crate::{Error, Result};

/// Commits the checkpoint again, under stock names. It is whole at every step.
pub(super) fn recommit(
    context: &Context,
    directory: &Path,
    committed: &mut Manifest,
    sync: bool,
) -> Result<()> {
    let own_names = committed.rename_files(names::without_token);
    let temporary = names::temporary_metadata(&names::token()?);
    let sync_names = || if sync { sync_directory(context, directory) } else { Ok(()) };
    let switch = || {
        write_metadata(context, &directory.join(&temporary), committed, sync)?;
        context.uninterruptible().for_each(&own_names, |name| {
            let stock = directory.join(names::without_token(name));
            add_name(context, &directory.join(name), &stock).during("give it its name", &stock)
        })?;
        sync_names()?;
        let (from, to) = (directory.join(&temporary), directory.join(names::METADATA));
        context.storage.publish(&from, &to, true).map_err(|cause| Error::rename(&from, &cause))?;
        sync_names()
    };
    switch().inspect_err(|_| remove_files(context, directory, [&temporary]))?;
    remove_files(context, directory, &own_names);
    Ok(())
}

fn add_name(context: &Context, file: &Path, name: &Path) -> io::Result<()> {
    match context.storage.remove(name) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    match context.storage.link(file, name) {
        // With no hard links, the checkpoint is incomplete from here until the metadata follows.
        Err(error) if is_unsupported(&error) || error.kind() == io::ErrorKind::PermissionDenied => {
            context.storage.publish(file, name, true)
        }
        outcome => outcome,
    }
}

/// On a disk that the coordinator cannot see, the rank itself has to name its file.
pub(super) fn rename_own(
    context: &Context,
    directory: &Path,
    report: &mut Manifest,
    options: &CommitOptions,
) -> Result<()> {
    let own_names = report.rename_files(names::without_token);
    let rename = |name: &String| {
        check_destination(context, directory, options)?;
        let stock = directory.join(names::without_token(name));
        let renamed = context.storage.publish(&directory.join(name), &stock, true);
        renamed.map_err(|cause| Error::rename(&directory.join(name), &cause))
    };
    let renamed = own_names.iter().try_for_each(rename);
    renamed.inspect_err(|_| remove_files(context, directory, &own_names))?;
    if options.sync { sync_directory(context, directory) } else { Ok(()) }
}
