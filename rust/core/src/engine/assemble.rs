//! Joins what was planned with what the ranks report that they wrote.

use std::path::Path;
use std::sync::mpsc;

use super::checkpoint::check_coverage;
use super::context::both;
use crate::format::metadata::{self, Index, IndexRow};
use crate::format::{Body, FormatError, Manifest, Parsed, Record};
use crate::{Error, Result};

const FIX_THE_PLAN: &str = "Nothing was committed. Check that every rank saves its shards, \
    and that the planner hands out what it planned";

/// Only so many reports are unpacked at a time: a thousand would take more than the whole manifest.
const REPORTS_AT_ONCE: usize = 16;
const ENTRIES_AHEAD: usize = 3;

/// What one rank wrote: a manifest, or one that is still packed.
pub trait Report: Sync {
    /// The bytes of its [`Index`].
    fn index(&self) -> Parsed<Vec<u8>>;
}

impl Report for Manifest {
    fn index(&self) -> Parsed<Vec<u8>> {
        Ok(metadata::index_of(self))
    }
}

impl Report for &[u8] {
    fn index(&self) -> Parsed<Vec<u8>> {
        metadata::index_in(self)
    }
}

/// What the reports so far have said of a planned entry.
#[derive(Clone, Default)]
struct Progress {
    has_dtype: bool,
    /// Planners list chunks in the order of the ranks, so each is likely to follow the last.
    rows: usize,
}

/// Fills in where each planned row is stored, and refuses a save that leaves any out.
pub(super) fn assemble<R: Report>(
    plan: &mut Manifest,
    reports: &[R],
    directory: &Path,
) -> Result<()> {
    let mut progress = vec![Progress::default(); plan.entries().len()];
    let (sender, unpacked) = mpsc::sync_channel(1);
    let unpack = move || {
        let indexes = |batch: &[R]| Vec::from_iter(batch.iter().map(R::index));
        // The receiver goes only with an error of its own.
        let _ = reports.chunks(REPORTS_AT_ONCE).try_for_each(|batch| sender.send(indexes(batch)));
        Ok(())
    };
    let add = |index: Parsed<Vec<u8>>| {
        let index = index.map_err(|cause| Error::invalid(directory, cause))?;
        add_report(plan, &index, &mut progress, directory)
    };
    both(|| unpacked.into_iter().flatten().try_for_each(add), unpack)?;
    if let Some(row) = plan.records().iter().position(|record| record.body == Body::Absent) {
        let error = Error::incomplete(directory, "no rank wrote one of its planned chunks");
        return Err(error.for_key(&plan.entry_of(row).key).advise(FIX_THE_PLAN));
    }
    Ok(())
}

/// Refuses a save in which the chunks of a tensor do not make up all of it.
pub(super) fn check_whole(plan: &Manifest, directory: &Path) -> Result<()> {
    // One rank's part of a rank-local save is expected to have holes. A reader checks the union.
    if plan.origin.as_ref().is_none_or(|origin| origin.rank.is_none()) {
        let whole = |entry| check_coverage(plan, entry, directory);
        plan.entries().iter().try_for_each(whole).map_err(|error| error.advise(FIX_THE_PLAN))?;
    }
    Ok(())
}

fn add_report(
    plan: &mut Manifest,
    index: &[u8],
    progress: &mut [Progress],
    directory: &Path,
) -> Result<()> {
    let invalid = |cause: FormatError| Error::invalid(directory, cause);
    let (mut report, files) = Index::open(index).map_err(invalid)?;
    let (first_file, mut expected) = (plan.add_files_of(&files), 0);
    while let Some(written) = report.entry().map_err(invalid)? {
        let refuse = |problem: &str| {
            let key = String::from_utf8_lossy(written.key);
            Error::invalid(directory, problem).for_key(&key).advise(FIX_THE_PLAN)
        };
        let position = plan.position_near(written.key, &mut expected);
        let position = position.ok_or_else(|| refuse("it was written but not planned"))?;
        // A report has a row of each entry, and those lie far apart.
        if let Some(later) = plan.entries().get(position + ENTRIES_AHEAD) {
            plan.prefetch_row(later, progress[position + ENTRIES_AHEAD].rows);
        }
        let Progress { has_dtype, rows } = &mut progress[position];
        settle_dtype(plan, position, written.dtype, has_dtype).map_err(refuse)?;
        for _ in 0..written.row_count {
            let IndexRow { region, record, blocks } = report.row(&written).map_err(invalid)?;
            let planned = &plan.entries()[position];
            let row = plan.find_row(planned, region.offsets, Some(*rows));
            *rows += 1;
            let row =
                match row.filter(|&row| plan.region(planned, row).sizes.iter().eq(region.sizes)) {
                    None if region.is_empty() => continue,
                    None => return Err(refuse("a chunk was written that was not planned")),
                    Some(row) => row,
                };
            if let Some(record) = record {
                // Its files are the plan's last, so a number past them is refused.
                let record = Record { file: first_file.saturating_add(record.file), ..record };
                plan.place(row, record, blocks).map_err(|cause| Error::format(directory, cause))?;
            }
        }
    }
    Ok(())
}

/// A planner may hand out another dtype than it planned, and a cached plan may be out of date.
/// The metadata gets the dtype that is in the files.
fn settle_dtype(
    plan: &mut Manifest,
    position: usize,
    written: Option<&str>,
    settled: &mut bool,
) -> std::result::Result<(), &'static str> {
    match (&plan.entries()[position].tensor, written) {
        (None, None) => return Ok(()),
        // A loop, since a call to compare so few bytes takes longer.
        (Some(planned), Some(found)) if planned.properties.dtype.bytes().eq(found.bytes()) => {}
        (Some(_), Some(_)) if *settled => return Err("its chunks differ in dtype"),
        (Some(_), Some(found)) => plan.set_dtype(position, found),
        _ => return Err("it is a tensor on some ranks only"),
    }
    *settled = true;
    Ok(())
}
