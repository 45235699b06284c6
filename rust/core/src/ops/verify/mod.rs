//! Checks the checksums, file sizes and coverage of a checkpoint, or of each in a run, and reports
//! all the damage it finds.

mod audit;
mod report;

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

pub use report::{Damage, Verification};

use super::inspect::file_sizes;
use super::source::{
    Format, Source, archive_at, damage_if_unknown, folder_of, holds_nothing, identify, look_at_top,
    step_contents, unless_foreign,
};
use super::{Progress, finite, steps};
use crate::catalog::Catalog;
use crate::engine::{Checkpoint, Context, names, read_metadata};
use crate::format::Manifest;
use crate::format::frameworks::is_lightnings;
use crate::store::Location;
use crate::{ErrorKind, Result};
use audit::Audit;
use report::damage;

pub fn verify(
    context: &Context,
    location: &Location,
    wants_finite: bool,
    progress: Progress,
) -> Result<Verification> {
    let verifier = Verifier { context, wants_finite, progress, share: (0, 1) };
    let catalog = Catalog::new(context.clone(), location.clone());
    let mut run = Verification { path: location.to_string(), ..Verification::default() };
    // What cannot be listed is no run, and is reported as a checkpoint is. The newest step comes
    // first, since a trainer may be deleting the oldest.
    let is_a_frameworks = catalog.is_a_frameworks().ok();
    if is_a_frameworks == Some(true) {
        for step in steps::of(context, location)? {
            let is_finished = || !step.why_unfinished(context).is_ok_and(|reason| reason.is_some());
            let report = if_finished(is_finished, || verifier.step(&step.location))?;
            report.into_iter().for_each(|report| run.add(Some(&step.name), report));
        }
    } else if is_a_frameworks.is_some() {
        for entry in &catalog.entries().unwrap_or_default() {
            let is_finished = || catalog.is_checkpoint(entry).unwrap_or(true);
            let report =
                if_finished(is_finished, || verifier.checkpoint(&catalog.location(entry)))?;
            report.into_iter().for_each(|report| run.add(Some(&entry.name), report));
        }
    }
    if run.checkpoints.is_empty() {
        return verifier.step(location);
    }
    // The folder may hold a model of its own too.
    if identify(context, location).map_or_else(|error| error.kind() != ErrorKind::Invalid, |_| true)
    {
        run.add(None, verifier.checkpoint(location)?);
    }
    if let Err(error) = catalog.check_record() {
        run.damaged.push(damage(&error, location.path()).ok_or(error)?);
    }
    run.checkpoints.reverse();
    run.ok = run.damaged.is_empty() && run.checkpoints.iter().all(|report| report.ok);
    Ok(run)
}

/// `None` for a folder that is no checkpoint, or that retention has taken meanwhile. Whatever keeps
/// that from being known is found, and reported, by the check itself.
fn if_finished(
    is_finished: impl Fn() -> bool,
    check: impl Fn() -> Result<Verification>,
) -> Result<Option<Verification>> {
    if !is_finished() {
        return Ok(None);
    }
    match check() {
        Ok(report) if report.ok => Ok(Some(report)),
        _ if !is_finished() => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub(super) struct Verifier<'a> {
    pub context: &'a Context,
    pub wants_finite: bool,
    pub progress: Progress<'a>,
    /// Its number among the processes that share the reading, and their count.
    pub share: (usize, usize),
}

impl Verifier<'_> {
    /// Checks a checkpoint, or all that a framework has put in the folder of a step.
    pub fn step(&self, location: &Location) -> Result<Verification> {
        let (context, folder) = (self.context, &folder_of(location));
        let mut report =
            Verification { path: folder.to_string(), ok: true, ..Verification::default() };
        let mut check = || {
            let Some(contents) = step_contents(context, folder)? else {
                report = self.checkpoint(location)?;
                return Ok(());
            };
            let mut own = HashSet::new();
            if look_at_top(context, folder)?.is_some() {
                report = self.noting_files(folder, &mut own)?;
            } else if contents.checkpoints.is_empty() && contents.torch_files.is_empty() {
                return Err(holds_nothing(folder));
            }
            for name in &contents.checkpoints {
                match unless_foreign(self.noting_files(&folder.join(name), &mut own))? {
                    Some(part) => report.absorb(name, part),
                    None => _ = report.unverifiable.insert(name.clone()),
                }
            }
            let loose = contents.torch_files.iter();
            let loose = loose.filter(|name| !own.contains(folder.join(name).path()));
            for name in loose.skip(self.share.0).step_by(self.share.1) {
                if let Err(error) = self.loose_file(folder, name, &mut report) {
                    report.damaged.push(damage(&error, folder.path()).ok_or(error)?);
                }
            }
            Ok(())
        };
        let is_a_step = location.name().is_some_and(is_lightnings);
        if let Err(error) = check() {
            let error = if is_a_step { damage_if_unknown(error) } else { error };
            report.damaged.push(damage(&error, folder.path()).ok_or(error)?);
        }
        report.ok &= report.damaged.is_empty();
        Ok(report)
    }

    fn loose_file(&self, folder: &Location, name: &str, report: &mut Verification) -> Result<()> {
        let file = folder.join(name);
        let Some(archive) =
            archive_at(self.context, &file)?.filter(|own| own.pickled.crc.is_some())
        else {
            report.unverifiable.insert(name.to_owned());
            return Ok(());
        };
        (report.records, report.one_save) = (report.records + 1, false);
        archive.check(self.context, &file).map(|bytes| report.bytes += bytes)
    }

    pub fn checkpoint(&self, location: &Location) -> Result<Verification> {
        self.noting_files(location, &mut HashSet::new())
    }

    /// Takes a stretch of the rows, which are in the order that they are stored.
    fn share_of(&self, mut rows: Vec<usize>, manifest: &Manifest) -> Vec<usize> {
        let len = |row: &usize| u128::from(manifest.record(*row).length);
        let (total, mut before) = (rows.iter().map(len).sum::<u128>().max(1), 0);
        let (own, count) = (self.share.0 as u128, self.share.1 as u128);
        rows.retain(|row| {
            let member = (before * count / total).min(count - 1);
            before += len(row);
            member == own
        });
        rows
    }

    /// Checks one checkpoint, and adds the paths of its files to `own`.
    fn noting_files(
        &self,
        location: &Location,
        own: &mut HashSet<PathBuf>,
    ) -> Result<Verification> {
        let Self { context, wants_finite, progress, .. } = *self;
        let (location, identified) = (folder_of(location), identify(context, location));
        let mut report = Verification { path: location.to_string(), ..Verification::default() };
        let folder = identified.as_ref().map_or(location, |it| it.folder.clone());
        let directory = folder.path();
        let source = match identified.and_then(|identified| Source::at(context, identified)) {
            Ok(source) => source,
            Err(error) => {
                report.damaged.push(damage(&error, directory).ok_or(error)?);
                return Ok(report);
            }
        };
        own.extend(source.manifest().files().iter().map(|file| directory.join(&file.name)));
        for entry in source.manifest().entries() {
            let checked = source.checkpoint.check_coverage(entry);
            report.damaged.extend(checked.err().and_then(|error| damage(&error, directory)));
        }
        // Each rank of a rank-local save loads its own copy of a shared key, so all are checked.
        let mut parts = Vec::new();
        for rank in source.checkpoint.parts.iter().flat_map(|it| &it.ranks).copied().map(Some) {
            let part = read_metadata(context, &folder, rank)?.manifest;
            parts.push((Arc::new(Checkpoint::of(folder.clone(), part)), rank));
        }
        // The same goes for the replicas in `torch.save` files by rank.
        if source.is_by_rank && source.format == Format::Pt {
            for file in 0..source.manifest().files().len() as u32 {
                parts
                    .push((Source::open(context, &source.checkpoint.file(file))?.checkpoint, None));
            }
        }
        if parts.is_empty() {
            parts.push((source.checkpoint.clone(), None));
        }
        let sizes = parts.iter().flat_map(|(part, _)| file_sizes(&part.manifest));
        let total = sizes.fold(0, u64::saturating_add);
        report.one_save = source.manifest().origin.is_some();
        for (checkpoint, rank) in &parts {
            let mut audit = Audit { context, source: &source, checkpoint, report: &mut report };
            let rows = audit.check_files(&names::metadata(*rank))?;
            audit.check_records(self.share_of(rows, &checkpoint.manifest), &|done| {
                progress(done, total)
            })?;
        }
        if report.damaged.is_empty() {
            match source.read_skipped(context) {
                Ok(skipped) => report.skipped.extend(skipped.into_keys()),
                Err(error) => report.damaged.push(damage(&error, directory).ok_or(error)?),
            }
        }
        if wants_finite {
            let damaged: BTreeSet<_> = report.damaged.iter().flat_map(|it| &it.key).collect();
            let intact = source.manifest().entries().iter().filter(|it| !damaged.contains(&it.key));
            // A file of the wrong size stops the search, and has been reported.
            report.finiteness = match finite::scan(context, &source, intact, progress) {
                Err(error) if !report.damaged.is_empty() && damage(&error, directory).is_some() => {
                    None
                }
                scanned => Some(scanned?),
            };
        }
        report.ok = report.damaged.is_empty()
            && report.finiteness.iter().all(|it| it.non_finite.is_empty());
        Ok(report)
    }
}
