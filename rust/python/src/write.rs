//! One rank's side of a save.

use std::collections::VecDeque;
use std::path::Path;

use dcpfast_core::engine::{Content, FilePlan, Item, Piece, RankWriter};
use dcpfast_core::format::{DType, metadata};
use dcpfast_core::geometry::{Dims, Region};
use dcpfast_core::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use crate::commit::Destination;
use crate::errors::detached;
use crate::memory::Loan;
use crate::settings::{dims, mode_name};

struct Header {
    key: String,
    /// The dtype, offsets and sizes of a chunk; `None` for a value.
    chunk: Option<(String, Dims, Dims)>,
    /// Set if the piece is the whole record, not the start of a chunk's elements.
    serialized_len: Option<u64>,
}

impl Header {
    fn item(&self) -> Result<Item<'_>> {
        let content = match (&self.chunk, self.serialized_len) {
            (None, len) => Content::Value { len: len.unwrap_or(0) },
            (Some((dtype, offsets, sizes)), len) => {
                let region = Region { offsets, sizes };
                match (len, DType::named(dtype)) {
                    (Some(len), _) => Content::Archive { dtype, region, len },
                    (None, Some(dtype)) => Content::Dense { dtype, region },
                    (None, None) => return Err(Error::invalid(Path::new(""), "unknown dtype")),
                }
            }
        };
        Ok(Item { key: &self.key, content })
    }
}

#[pyclass(module = "dcpfast._native")]
pub struct Writer {
    /// Declared before the loans, so that its threads end before they do.
    writer: Option<RankWriter>,
    /// One for each batch from number `first_loan` on.
    loans: VecDeque<Loan>,
    first_loan: usize,
    process: u32,
}

#[pymethods]
impl Writer {
    #[new]
    fn new(
        py: Python<'_>,
        destination: &Destination,
        rank: u32,
        file_per_record: bool,
    ) -> PyResult<Self> {
        let Destination { context, directory, options } = destination;
        let files = if file_per_record { FilePlan::PerRecord } else { FilePlan::PerThread };
        let writer = detached(py, || RankWriter::create(context, directory, rank, files, options))?;
        Ok(Self {
            writer: Some(writer),
            loans: VecDeque::new(),
            first_loan: 0,
            process: std::process::id(),
        })
    }

    fn write(&mut self, py: Python<'_>, steps: &Bound<'_, PyList>) -> PyResult<usize> {
        let steps = steps.to_tuple();
        let loan = Loan::new(steps.clone().into_any().unbind());
        let steps =
            steps.iter().map(|step| parse_step(&step, &loan)).collect::<PyResult<Vec<_>>>()?;
        self.loans.push_back(loan);
        let writer = &mut self.writer;
        detached(py, || {
            let writer = writer.as_mut().ok_or_else(closed)?;
            steps.into_iter().try_for_each(|(header, piece)| {
                header.map(|header| writer.begin(header.item()?)).transpose()?;
                writer.append(piece)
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

    fn finish(&mut self, py: Python<'_>) -> PyResult<(Vec<u8>, usize, &'static str, bool)> {
        let writer = self.take();
        detached(py, || {
            let (report, stats) = writer.ok_or_else(closed)?.finish()?;
            let packed =
                metadata::pack(&report).map_err(|cause| Error::invalid(Path::new(""), cause))?;
            Ok((packed, report.files().len(), mode_name(stats.mode), stats.sync_supported))
        })
    }

    fn close(&mut self, py: Python<'_>) {
        let writer = self.take();
        py.detach(|| drop(writer));
        self.loans.clear();
    }
}

impl Writer {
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
        self.take();
    }
}

fn closed() -> Error {
    Error::invalid(Path::new(""), "the writer is closed")
}

fn parse_step(step: &Bound<'_, PyAny>, loan: &Loan) -> PyResult<(Option<Header>, Piece)> {
    type Chunk<'py> = (String, Bound<'py, PyAny>, Bound<'py, PyAny>);
    type Step<'py> =
        (Option<String>, Option<Chunk<'py>>, Bound<'py, PyAny>, Option<(usize, usize)>);
    let (key, chunk, owner, span): Step = step.extract()?;
    let (address, len) = match span {
        Some(span) => span,
        None => {
            owner.cast::<PyBytes>().map(|b| (b.as_bytes().as_ptr() as usize, b.as_bytes().len()))?
        }
    };
    let chunk = chunk.map(|(dtype, at, sizes)| PyResult::Ok((dtype, dims(&at)?, dims(&sizes)?)));
    let (chunk, serialized_len) = (chunk.transpose()?, span.is_none().then_some(len as u64));
    Ok((key.map(|key| Header { key, chunk, serialized_len }), loan.piece(address, len)))
}
