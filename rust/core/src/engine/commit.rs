//! Makes written files the checkpoint, with one rename and no lock. `docs/format.md` lists the
//! steps and what a crash at each leaves; `engine/tests/crashes.rs` proves it.

use std::io::{self, IoSlice};
use std::path::Path;
use std::time::{Duration, Instant};

use super::assemble::{Report, assemble};
use super::checkpoint::read_part;
use super::context::POLL;
use super::removal::{discard, obsolete_files, remove_files};
use super::{Context, names, stock_names};
use crate::error::{IoContext, is_unsupported};
use crate::format::{FileInfo, Manifest, Origin, metadata};
use crate::storage::{Access, DataFile, Medium};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Debug)]
pub struct CommitOptions {
    pub origin: Origin,
    pub overwrite: bool,
    pub sync: bool,
    /// False if the ranks write to disks of their own, which the committing rank cannot see.
    pub shared_filesystem: bool,
    /// How long to wait for other hosts' files to appear. `None` chooses by the file system.
    pub visibility_timeout: Option<Duration>,
    /// Each rank writes exactly one file, which ends up as `__{rank}_0.distcp`.
    pub stock_file_names: bool,
}

impl CommitOptions {
    /// Why this save cannot take a directory that holds a checkpoint, if it cannot.
    fn reason_not_to_replace(&self) -> Option<&'static str> {
        if self.origin.rank.is_some() {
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
            (!self.overwrite).then_some("Save to a new directory, or allow overwriting")
        }
    }
}

fn taken(directory: &Path, reason: &'static str) -> Error {
    Error::new(ErrorKind::Exists, directory, "it already holds a checkpoint").advise(reason)
}

/// Fails if the directory holds a checkpoint that this save may not replace.
pub fn check_destination(
    context: &Context,
    directory: &Path,
    options: &CommitOptions,
) -> Result<()> {
    if options.stock_file_names && options.origin.rank.is_some() {
        let problem = "a save with use_collectives=False cannot have stock file names";
        return Err(Error::new(ErrorKind::Unsupported, directory, problem));
    }
    let Some(reason) = options.reason_not_to_replace() else { return Ok(()) };
    let present = match context.storage.list(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        outcome => outcome.during("list it", directory)?,
    };
    let ranks = names::local_ranks(&present);
    // The other ranks of a rank-local save may have committed their parts already.
    let is_peer = |rank| {
        let part = read_part(context, directory, Some(rank)).ok().flatten();
        let theirs = part.and_then(|(part, _)| part.origin);
        options.origin.rank.is_some_and(|own| !ranks.contains(&own))
            && theirs.is_some_and(|theirs| theirs.save_id == options.origin.save_id)
    };
    if present.iter().any(|name| name == names::METADATA)
        || !ranks.first().copied().is_none_or(is_peer)
    {
        return Err(taken(directory, reason));
    }
    Ok(())
}

/// Commits the files of `reports` as the checkpoint that `plan` describes. If it fails before the
/// new checkpoint is visible, those files are removed.
pub fn commit(
    context: &Context,
    directory: &Path,
    mut plan: Manifest,
    reports: &[impl Report],
    options: &CommitOptions,
) -> Result<Manifest> {
    plan.origin = Some(options.origin.clone());
    let temporary = names::temporary_metadata(&names::token()?);
    let commit = Commit { context, directory, options, temporary: &temporary };
    let discard = || {
        discard(context, directory, reports);
        remove_files(context, directory, [&temporary]);
    };
    let obsolete = commit.prepare(&mut plan, reports).inspect_err(|_| discard())?;

    let (from, to) =
        (directory.join(&temporary), directory.join(names::metadata(options.origin.rank)));
    let reason = options.reason_not_to_replace();
    if let Err(error) = context.storage.publish(&from, &to, reason.is_none()) {
        // Over a network, a rename can report failure and yet have happened.
        let current = read_part(context, directory, options.origin.rank);
        let is_another = |part: &Manifest| part.files() != plan.files();
        if current.is_ok_and(|current| current.is_none_or(|(part, _)| is_another(&part)))
            && context.storage.stat(&from).is_ok()
        {
            discard();
        }
        return Err(match reason.filter(|_| error.kind() == io::ErrorKind::AlreadyExists) {
            Some(reason) => taken(directory, reason),
            None => Error::rename(&from, &error),
        });
    }
    if options.sync {
        sync_directory(context, directory)?;
    }
    remove_files(context, directory, &obsolete);
    if options.stock_file_names && options.shared_filesystem {
        stock_names::recommit(context, directory, &mut plan, options.sync)?;
    }
    Ok(plan)
}

pub(super) fn write_metadata(
    context: &Context,
    path: &Path,
    manifest: &Manifest,
    sync: bool,
) -> Result<()> {
    let bytes = metadata::encode(manifest).map_err(|cause| Error::format(path, cause))?;
    let file = DataFile::buffered(&*context.storage, path, Access::Create)?;
    file.write_all(&mut [IoSlice::new(&bytes)], 0)?;
    if sync { file.sync().map(drop) } else { Ok(()) }
}

pub(crate) fn sync_directory(context: &Context, directory: &Path) -> Result<()> {
    match context.storage.sync_directory(directory) {
        Err(error) if is_unsupported(&error) => Ok(()),
        outcome => outcome.during("sync it", directory),
    }
}

/// Makes the path to a directory durable, whichever process made it, and whenever.
pub(crate) fn sync_ancestors(context: &Context, directory: &Path) -> Result<()> {
    use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
    let absolute = std::path::absolute(directory).during("find it", directory)?;
    absolute.ancestors().skip(1).try_for_each(|ancestor| {
        match context.storage.sync_directory(ancestor) {
            // One that we cannot open or change is not one that we made.
            Err(e)
                if is_unsupported(&e)
                    || matches!(e.kind(), PermissionDenied | ReadOnlyFilesystem) =>
            {
                Ok(())
            }
            outcome => outcome.during("sync it", ancestor),
        }
    })
}

struct Commit<'a> {
    context: &'a Context,
    directory: &'a Path,
    options: &'a CommitOptions,
    temporary: &'a str,
}

impl Commit<'_> {
    /// Everything before the rename. Returns the files to remove after it.
    fn prepare(&self, plan: &mut Manifest, reports: &[impl Report]) -> Result<Vec<String>> {
        let Self { context, directory, options, .. } = *self;
        assemble(plan, reports, directory)?;
        context.storage.create_directory(directory).during("create it", directory)?;
        if options.shared_filesystem {
            self.await_files(plan.files())?;
        }
        check_destination(context, directory, options)?;

        write_metadata(context, &directory.join(self.temporary), plan, options.sync)?;
        let present = context.storage.list(directory).during("list it", directory)?;
        if options.sync && !present.iter().any(|name| name == names::METADATA) {
            sync_ancestors(context, directory)?;
        }
        let mut obsolete = Vec::new();
        if options.reason_not_to_replace().is_none() {
            obsolete = obsolete_files(context, directory, plan, &present, self.temporary)?;
        }
        context.check_interrupt()?;
        Ok(obsolete)
    }

    fn await_files(&self, files: &[FileInfo]) -> Result<()> {
        let Self { context, directory, options, .. } = *self;
        // NFS may cache the absence of a name for a minute.
        let by_medium = if context.storage.medium(directory) == Medium::Remote { 90 } else { 10 };
        let patience = options.visibility_timeout.unwrap_or(Duration::from_secs(by_medium));
        let started = Instant::now();
        let mut unseen: Vec<_> = files.iter().collect();
        loop {
            // Opening a file refreshes the size that NFS has cached, as a stat would not.
            let still = context.map(&unseen, |&file| {
                match DataFile::buffered(
                    &*context.storage,
                    &directory.join(&file.name),
                    Access::Read,
                ) {
                    Err(error) if error.is_not_found() => Ok(Some(file)),
                    opened => Ok((Some(opened?.size()?) != file.size).then_some(file)),
                }
            })?;
            unseen = still.into_iter().flatten().collect();
            let Some(first) = unseen.first() else { return Ok(()) };
            if started.elapsed() >= patience {
                let (count, waited) = (unseen.len(), patience.as_secs_f64());
                let problem = format!(
                    "after {waited} s the coordinator cannot see {count} of the ranks' files whole, this among them"
                );
                return Err(Error::incomplete(&directory.join(&first.name), problem).advise(
                    "Nothing was committed. Save to a file system that all ranks share, or pass \
                     shared_filesystem=False and gather the files yourself",
                ));
            }
            context.check_interrupt()?;
            std::thread::sleep((started.elapsed() / 4).clamp(POLL / 10, 5 * POLL));
            context.storage.list(directory).during("list it", directory)?;
        }
    }
}
