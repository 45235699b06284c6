//! Joins what was planned with what the ranks report that they wrote.

use std::borrow::Borrow;
use std::path::Path;

use super::checkpoint::check_coverage;
use crate::format::{Body, Entry, Manifest, Parsed, metadata};
use crate::{Error, Result};

const FIX_THE_PLAN: &str = "Nothing was committed. Check that every rank saves its shards, \
    and that the planner hands out what it planned";

/// What one rank wrote: a manifest, or one that is still packed.
pub trait Report {
    fn open(&self) -> Parsed<impl Borrow<Manifest>>;
}

impl Report for Manifest {
    fn open(&self) -> Parsed<impl Borrow<Manifest>> {
        Ok(self)
    }
}

/// Reports are unpacked one at a time: a thousand would take more memory than the whole manifest.
impl Report for &[u8] {
    fn open(&self) -> Parsed<impl Borrow<Manifest>> {
        metadata::unpack(self)
    }
}

/// Fills in where each planned row is stored, and refuses a save that leaves any out.
pub(super) fn assemble(
    plan: &mut Manifest,
    reports: &[impl Report],
    directory: &Path,
) -> Result<()> {
    let mut retyped = vec![false; plan.entries().len()];
    // Planners list chunks in the order of the ranks, so each is likely to follow the last.
    let mut placed_so_far = vec![0; plan.entries().len()];
    for report in reports {
        let report = report.open().map_err(|cause| Error::invalid(directory, cause))?;
        let report: &Manifest = report.borrow();
        let first_file = plan.add_files_of(report);
        let mut expected = 0;
        for written in report.entries() {
            let refuse = |problem: &str| {
                Error::invalid(directory, problem).for_key(&written.key).advise(FIX_THE_PLAN)
            };
            let position = plan.position_near(written.key.as_bytes(), &mut expected);
            let position = position.ok_or_else(|| refuse("it was written but not planned"))?;
            settle_dtype(plan, position, written, &mut retyped[position]).map_err(refuse)?;
            for (written_row, region) in report.regions(written) {
                let planned = &plan.entries()[position];
                let row = plan.find_row(planned, region.offsets, Some(placed_so_far[position]));
                placed_so_far[position] += 1;
                let row = row.filter(|&row| plan.region(planned, row) == region);
                let row = match row {
                    None if region.is_empty() => continue,
                    None => return Err(refuse("a chunk was written that was not planned")),
                    Some(row) => row,
                };
                let placed = plan.place_like(row, (report, written_row), first_file);
                placed.map_err(|cause| Error::format(directory, cause))?;
            }
        }
    }
    if let Some(row) = plan.records().iter().position(|record| record.body == Body::Absent) {
        let error = Error::incomplete(directory, "no rank wrote one of its planned chunks");
        return Err(error.for_key(&plan.entry_of(row).key).advise(FIX_THE_PLAN));
    }
    // One rank's part of a rank-local save is expected to have holes. A reader checks the union.
    if plan.origin.as_ref().is_none_or(|origin| origin.rank.is_none()) {
        let whole = |entry| check_coverage(plan, entry, directory);
        plan.entries().iter().try_for_each(whole).map_err(|error| error.advise(FIX_THE_PLAN))?;
    }
    Ok(())
}

/// A planner may hand out another dtype than it planned, and a cached plan may be out of date.
/// The metadata gets the dtype that is in the files.
fn settle_dtype(
    plan: &mut Manifest,
    position: usize,
    written: &Entry,
    settled: &mut bool,
) -> std::result::Result<(), &'static str> {
    match (&plan.entries()[position].tensor, &written.tensor) {
        (None, None) => return Ok(()),
        (Some(planned), Some(found)) if planned.properties.dtype == found.properties.dtype => {}
        (Some(_), Some(_)) if *settled => return Err("its chunks differ in dtype"),
        (Some(_), Some(found)) => plan.set_dtype(position, &found.properties.dtype),
        _ => return Err("it is a tensor on some ranks only"),
    }
    *settled = true;
    Ok(())
}
