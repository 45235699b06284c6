//! One rank's side of a save.

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::Arc;

use dcpfast_core::engine::{self, Content, FilePlan, Item, Offer, Probe, RankWriter};
use dcpfast_core::format::{DType, metadata};
use dcpfast_core::geometry::Region;
use dcpfast_core::{Error, Result};
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyBytes, PyList};

use crate::commit::Destination;
use crate::convert::{Chunk, mode_name};
use crate::errors::detached;
use crate::location::Location;
use crate::memory::Loan;

/// `dcpfast._io.native.Piece`, without its owner.
struct Piece {
    key: Option<PyBackedStr>,
    dtype: Option<PyBackedStr>,
    chunk: Option<Chunk>,
    address: Option<usize>,
    length: usize,
    array: Option<usize>,
    is_weight: bool,
    subclass: Option<Subclass>,
    lane: usize,
    is_copy: bool,
}

/// `dcpfast._io.native.Subclass`.
#[derive(FromPyObject)]
struct Subclass {
    pickle: PyBackedBytes,
    storage_lengths: Vec<u64>,
}

impl Piece {
    /// Describes the record that this piece starts, if it starts one.
    fn item(&self) -> Result<Option<Item<'_>>> {
        let Some(key) = &self.key else { return Ok(None) };
        let (len, region) =
            (self.length as u64, self.chunk.as_ref().map_or(Region::POINT, Chunk::region));
        let content = match (self.dtype.as_deref(), &self.subclass, self.address) {
            (None, ..) => Content::Value { len },
            (Some(dtype), Some(Subclass { pickle, storage_lengths: lens }), _) => {
                Content::Storages { dtype, region, pickle, lens }
            }
            (Some(dtype), None, None) => Content::Archive { dtype, region, len },
            (Some(dtype), None, Some(_)) => {
                let unknown = || Error::invalid(Path::new(""), "unknown dtype");
                Content::Dense { dtype: DType::named(dtype).ok_or_else(unknown)?, region }
            }
        };
        Ok(Some(Item { key, content }))
    }
}

#[pyclass(frozen, get_all, module = "dcpfast._native")]
pub struct WriteSummary {
    report: Py<PyBytes>,
    files: usize,
    io_mode: &'static str,
    is_synced: bool,
}

#[pyclass(frozen, module = "dcpfast._native")]
pub struct GroupFile(engine::GroupFile);

#[pymethods]
impl GroupFile {
    #[new]
    fn new(group: usize, offered: Vec<String>, barred: Vec<String>) -> Self {
        Self(Offer { offered, barred }.file_for(group))
    }

    #[getter]
    fn has_earlier(&self) -> bool {
        self.0.earlier.is_some()
    }
}

#[pyfunction]
pub fn checksums_by_key(py: Python<'_>, report: &[u8]) -> PyResult<HashMap<String, u64>> {
    let report = detached(py, || metadata::unpack(report).map_err(crate::table::invalid))?;
    let mut sums = HashMap::<_, u64>::new();
    for entry in report.entries() {
        // Chunks may be written in any order, so their checksums are added up.
        let blocks = entry.rows.clone().flat_map(|row| report.blocks(row));
        *sums.entry(entry.key.clone()).or_default() += blocks.map(|&it| u64::from(it)).sum::<u64>();
    }
    Ok(sums)
}

#[pyclass(module = "dcpfast._native")]
pub struct Writer {
    /// Declared before the loans, so that its threads end before they do.
    writer: Option<RankWriter>,
    /// One for each batch from number `first_loan` on.
    loans: VecDeque<Loan>,
    first_loan: usize,
    /// By the number of their array.
    probes: Vec<Option<Arc<Probe>>>,
    process: u32,
}

#[pymethods]
impl Writer {
    #[new]
    #[pyo3(signature = (destination, *, rank, token, file_per_record, planned_bytes))]
    fn new(
        py: Python<'_>,
        destination: &Destination,
        rank: u32,
        token: Option<&str>,
        file_per_record: bool,
        planned_bytes: u64,
    ) -> PyResult<Self> {
        let Destination { context, folder, options } = destination;
        let folder = &folder.planning(planned_bytes);
        let files = if file_per_record { FilePlan::PerRecord } else { FilePlan::PerThread };
        let writer =
            detached(py, || RankWriter::create(context, folder, rank, token, files, options))?;
        Ok(Self::of(writer.expecting(planned_bytes)))
    }

    #[staticmethod]
    #[pyo3(signature = (destination, *, rank, token, planned_bytes, file, earlier))]
    fn of_group(
        py: Python<'_>,
        destination: &Destination,
        rank: u32,
        token: &str,
        planned_bytes: u64,
        file: &GroupFile,
        earlier: Option<&Location>,
    ) -> PyResult<Self> {
        let Destination { context, folder, options } = destination;
        let (folder, earlier) = (&folder.planning(planned_bytes), earlier.map(|it| &it.inner));
        let create =
            || RankWriter::of_group(context, folder, (rank, token), &file.0, earlier, options);
        detached(py, create).map(Self::of)
    }

    #[getter]
    fn lanes(&self) -> usize {
        self.writer.as_ref().map_or(0, RankWriter::lane_count)
    }

    fn write(
        &mut self,
        py: Python<'_>,
        pieces: &Bound<'_, PyList>,
        may_change: bool,
    ) -> PyResult<usize> {
        let pieces = pieces.to_tuple();
        let loan = Loan::new(pieces.clone().into_any().unbind());
        let borrow = |given: Bound<'_, PyAny>| {
            let (
                key,
                dtype,
                chunk,
                owner,
                address,
                length,
                array,
                is_weight,
                subclass,
                lane,
                is_copy,
            ) = given.extract()?;
            let piece = Piece {
                key,
                dtype,
                chunk,
                address,
                length,
                array,
                is_weight,
                subclass,
                lane,
                is_copy,
            };
            let bytes = match piece.address {
                Some(address) => loan.piece(address, piece.length),
                None => {
                    let record = Bound::<PyAny>::cast_into::<PyBytes>(owner)?;
                    loan.piece(record.as_bytes().as_ptr() as usize, record.as_bytes().len())
                }
            };
            Ok((self.probe_for(&piece, may_change), piece, bytes))
        };
        let pieces = pieces.iter().map(borrow).collect::<PyResult<Vec<_>>>()?;
        self.loans.push_back(loan);
        let writer = &mut self.writer;
        detached(py, || {
            let writer = writer.as_mut().ok_or_else(closed)?;
            pieces.into_iter().try_for_each(|(probe, piece, bytes)| {
                writer.select(piece.lane)?;
                piece.item()?.map(|item| writer.begin(item)).transpose()?;
                writer.append(bytes, probe)
            })
        })?;
        Ok(self.first_loan + self.loans.len() - 1)
    }

    fn wait(&mut self, py: Python<'_>, batch: usize) -> PyResult<()> {
        let Self { writer, loans, first_loan, .. } = self;
        let count = (batch + 1).saturating_sub(*first_loan).min(loans.len());
        let returned = || loans.range(..count).all(Loan::is_returned);
        detached(py, || writer.as_mut().ok_or_else(closed)?.wait_until(returned))?;
        loans.drain(..count);
        *first_loan += count;
        Ok(())
    }

    fn digests(&self) -> Vec<u64> {
        self.probes.iter().flatten().filter_map(|probe| probe.digest()).collect()
    }

    fn non_finite(&self) -> Vec<usize> {
        let is_found =
            |&array: &usize| self.probes[array].as_deref().is_some_and(Probe::has_non_finite);
        (0..self.probes.len()).filter(is_found).collect()
    }

    fn finish(&mut self, py: Python<'_>) -> PyResult<WriteSummary> {
        let writer = self.take();
        let (packed, files, stats) = detached(py, || {
            let (report, stats) = writer.ok_or_else(closed)?.finish()?;
            let packed = metadata::pack(&report).map_err(crate::table::invalid)?;
            Ok((packed, report.files().len(), stats))
        })?;
        let (report, io_mode) = (PyBytes::new(py, &packed).unbind(), mode_name(stats.mode));
        Ok(WriteSummary { report, files, io_mode, is_synced: stats.sync_supported })
    }

    fn close(&mut self, py: Python<'_>) {
        let writer = self.take();
        py.detach(|| drop(writer));
        self.loans.clear();
    }
}

impl Writer {
    fn of(writer: RankWriter) -> Self {
        let (loans, process) = (VecDeque::new(), std::process::id());
        Self { writer: Some(writer), loans, first_loan: 0, probes: Vec::new(), process }
    }

    fn probe_for(&mut self, piece: &Piece, may_change: bool) -> Option<Arc<Probe>> {
        let array = piece.array.filter(|_| may_change || piece.is_weight)?;
        let floats = || piece.dtype.as_deref().filter(|_| piece.is_weight).and_then(DType::named);
        self.probes.resize(self.probes.len().max(array + 1), None);
        Some(
            self.probes[array]
                .get_or_insert_with(|| Probe::new(may_change, piece.is_copy, floats()).into())
                .clone(),
        )
    }

    fn take(&mut self) -> Option<RankWriter> {
        // A forked child has no threads to wait for, and the files are its parent's.
        if self.process != std::process::id() {
            std::mem::forget(self.writer.take());
        }
        self.writer.take()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // Its threads may be asking Python for keys.
        if let Some(writer) = self.take() {
            Python::attach(|py| py.detach(|| drop(writer)));
        }
    }
}

fn closed() -> Error {
    Error::invalid(Path::new(""), "the writer is closed")
}
