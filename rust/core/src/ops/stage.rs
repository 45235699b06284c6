//! A hidden directory in which a result is built, so that it appears whole or not at all.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::source::parent_of;
use crate::engine::{Context, names, sync_ancestors, sync_directory};
use crate::error::IoContext;
use crate::{Error, ErrorKind, Result};

/// Dropping it removes whatever has not been published.
pub(super) struct Stage<'a> {
    context: &'a Context,
    pub path: PathBuf,
}

pub(super) fn taken(path: &Path) -> Error {
    Error::new(ErrorKind::Exists, path, "it already exists")
        .advise("Choose another destination, or allow overwriting (--overwrite)")
}

impl<'a> Stage<'a> {
    pub fn create(context: &'a Context, parent: &Path) -> Result<Self> {
        let stage = Self { context, path: parent.join(names::stage(&names::token()?)) };
        context.storage.create_directory(&stage.path).during("write in it", parent)?;
        Ok(stage)
    }

    /// Renames the stage itself, whose contents must be durable.
    pub fn publish_as(&self, folder: &Path) -> Result<()> {
        self.context.check_interrupt()?;
        self.rename(&self.path, folder, false)?;
        sync_ancestors(self.context, folder)
    }

    /// Moves durable files to the same names in `folder`, durably.
    pub fn publish_files(&self, names: &[String], folder: &Path, replace: bool) -> Result<()> {
        for name in names {
            let (to, parent) = (folder.join(name), parent_of(&folder.join(name)));
            self.context.storage.create_directory(&parent).during("create it", &parent)?;
            self.rename(&self.path.join(name), &to, replace)?;
        }
        sync_folders(self.context, folder, names)
    }

    fn rename(&self, from: &Path, to: &Path, replace: bool) -> Result<()> {
        match self.context.storage.publish(from, to, replace) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(taken(to)),
            outcome => outcome.map_err(|cause| Error::rename(to, &cause)),
        }
    }
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        // What stays costs only space, and `clean` finds it.
        let _ = remove_tree(self.context, &self.path);
    }
}

/// Syncs `root`, and the folders from it to each of these files.
pub(super) fn sync_folders(context: &Context, root: &Path, files: &[String]) -> Result<()> {
    let folders = files.iter().flat_map(|name| Path::new(name).ancestors().skip(1));
    let folders: BTreeSet<_> = folders.collect();
    folders.into_iter().try_for_each(|folder| sync_directory(context, &root.join(folder)))
}

/// Removes a file, a link or a directory. It follows no link.
pub(super) fn remove_tree(context: &Context, path: &Path) -> Result<()> {
    use io::ErrorKind::{IsADirectory, NotFound, PermissionDenied};
    // What unlinking a directory reports.
    let directory = if cfg!(target_os = "linux") { IsADirectory } else { PermissionDenied };
    match context.storage.remove(path) {
        Err(error) if error.kind() == NotFound => Ok(()),
        Err(error) if error.kind() == directory => {
            let inside = context.storage.list(path).during("remove it", path)?;
            inside.iter().try_for_each(|name| remove_tree(context, &path.join(name)))?;
            context.storage.remove_directory(path).during("remove it", path)
        }
        outcome => outcome.during("remove it", path),
    }
}

/// The files at or under `name` in `root`, relative to `root`.
pub(super) fn files_under(context: &Context, root: &Path, name: String) -> Result<Vec<String>> {
    use io::ErrorKind::{NotADirectory, NotFound};
    let (mut files, mut pending) = (Vec::new(), vec![name]);
    while let Some(name) = pending.pop() {
        context.check_interrupt()?;
        match context.storage.list(&root.join(&name)) {
            Err(error) if matches!(error.kind(), NotADirectory | NotFound) => files.push(name),
            outcome => {
                let inside = outcome.during("list it", &root.join(&name))?;
                pending.extend(inside.into_iter().map(|inner| format!("{name}/{inner}")));
            }
        }
    }
    Ok(files)
}
