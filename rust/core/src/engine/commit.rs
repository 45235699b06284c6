//! Makes written files the checkpoint, with one atomic put and no lock. `docs/format.md` lists the
//! steps and what a crash at each leaves; `engine/tests/crashes.rs` proves it.

use std::time::{Duration, Instant};

use super::assemble::{Report, assemble, check_whole};
use super::checkpoint::{is_worth_a_listing, read_metadata};
use super::context::{POLL, both};
use super::destination::{CommitOptions, check_destination, encode, taken};
use super::removal::{discard, obsolete_files, remove_files};
use super::{Context, names, stock_names};
use crate::format::{FileInfo, Manifest};
use crate::store::{Location, PutMode};
use crate::{Error, Result};

/// How long the coordinator waits for the ranks' files by default. NFS may cache the absence of a
/// name for a minute.
const LATE_STORE_TIMEOUT: Duration = Duration::from_secs(90);
const PROMPT_STORE_TIMEOUT: Duration = Duration::from_secs(10);

/// Commits the files of `reports` as the checkpoint that `plan` describes. If it fails before the
/// new checkpoint is visible, those files are removed.
pub fn commit(
    context: &Context,
    folder: &Location,
    mut plan: Manifest,
    reports: &[impl Report],
    options: &CommitOptions,
) -> Result<Manifest> {
    plan.origin = Some(options.origin.clone());
    let index = folder.join(names::metadata(options.origin.rank));
    let reason = options.reason_not_to_replace();
    let mut prepare = || {
        assemble(&mut plan, reports, folder.path())?;
        let check = || {
            check_whole(&plan, folder.path())?;
            if options.shared_filesystem {
                await_files(context, folder, plan.files(), options.visibility_timeout)?;
            }
            Ok(())
        };
        let ((), bytes) = both(check, || encode(&plan, &index))?;
        // A save that may replace anything has been checked already, as far as its put does not.
        reason.map_or(Ok(()), |_| check_destination(context, folder, options))?;
        let obsolete = reason.is_none().then(|| obsolete_files(context, folder, &plan));
        let obsolete = obsolete.transpose()?.unwrap_or_default();
        context.check_interrupt().map(|()| (bytes, obsolete))
    };
    let (bytes, obsolete) = prepare().inspect_err(|_| discard(context, folder, reports))?;

    let mode = if reason.is_some() { PutMode::Create } else { PutMode::Replace };
    if let Err(error) = index.put(&bytes, mode) {
        // A retried request can conflict with its own first try, so check whose metadata is there.
        let is_not_ours = match read_metadata(context, folder, options.origin.rank) {
            Ok(current) => current.manifest.files() != plan.files(),
            Err(error) => error.is_not_found(),
        };
        if is_not_ours && !error.is_in_doubt() {
            discard(context, folder, reports);
        }
        return Err(reason.filter(|_| error.is_conflict()).map_or(error, |it| taken(folder, it)));
    }
    drop(bytes);
    remove_files(context, folder, &obsolete);
    if options.stock_file_names && options.shared_filesystem {
        stock_names::recommit(context, folder, &mut plan)?;
    }
    Ok(plan)
}

/// Waits until every file can be seen from this host, at its full size.
pub(crate) fn await_files(
    context: &Context,
    folder: &Location,
    files: &[FileInfo],
    timeout: Option<Duration>,
) -> Result<()> {
    let is_late = folder.limits().shows_writes_late;
    let timeout =
        timeout.unwrap_or(if is_late { LATE_STORE_TIMEOUT } else { PROMPT_STORE_TIMEOUT });
    let is_whole = |file: &FileInfo, timeout| {
        let size = folder.join(&file.name).wait_until_visible(file.size.unwrap_or(0), timeout)?;
        Ok(size == file.size)
    };
    let (started, mut unseen) = (Instant::now(), Vec::from_iter(files));
    if let Some(sizes) =
        is_worth_a_listing(files.len(), files.len()).then(|| folder.sizes()).flatten()
    {
        unseen.retain(|file| sizes.get(&file.name) != file.size.as_ref());
    }
    loop {
        let still =
            context.map(&unseen, |&file| Ok((!is_whole(file, Duration::ZERO)?).then_some(file)))?;
        unseen = still.into_iter().flatten().collect();
        let Some(first) = unseen.first() else { return Ok(()) };
        if started.elapsed() >= timeout {
            let (count, waited) = (unseen.len(), timeout.as_secs_f64());
            let problem = format!(
                "after {waited} s the coordinator cannot see {count} of the ranks' files whole, this among them"
            );
            return Err(Error::incomplete(folder.join(&first.name).path(), problem).advise(
                "Nothing was committed. Save to a file system that all ranks share, or pass \
                 shared_filesystem=False and gather the files yourself",
            ));
        }
        context.check_interrupt()?;
        // A file that is too long is visible at once, and must not make this loop spin.
        if !is_whole(first, 5 * POLL)? {
            std::thread::sleep(POLL / 10);
        }
    }
}
