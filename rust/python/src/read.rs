//! One rank's side of a load.

use std::sync::Arc;

use dcpfast_core::Error;
use dcpfast_core::engine;
use dcpfast_core::geometry::Dims;
use pyo3::prelude::*;

use crate::checkpoint::Checkpoint;
use crate::convert::{dims, mode_name};
use crate::errors::detached;
use crate::memory::{Destination, with_targets};

/// `dcpfast._io.native.Request`.
#[derive(FromPyObject)]
struct Request {
    row: usize,
    #[pyo3(from_py_with = dims)]
    offsets: Dims,
    address: u64,
    #[pyo3(from_py_with = dims)]
    sizes: Dims,
    #[pyo3(from_py_with = dims)]
    strides: Dims,
    itemsize: u64,
}

#[pyclass(frozen, get_all, module = "dcpfast._native")]
pub struct ReadSummary {
    io_mode: &'static str,
    bytes_read: u64,
    unverifiable: usize,
}

#[pyclass(module = "dcpfast._native")]
pub struct Reader {
    reader: engine::Reader,
    checkpoint: Arc<engine::Checkpoint>,
}

#[pymethods]
impl Reader {
    #[new]
    fn new(checkpoint: &Checkpoint, rows: Vec<usize>, verify: bool) -> Self {
        let mut reader = engine::Reader::new(&checkpoint.context, checkpoint.inner.clone(), verify);
        reader.announce(&rows);
        Self { reader, checkpoint: checkpoint.inner.clone() }
    }

    fn read(&mut self, py: Python<'_>, requests: Vec<Request>) -> PyResult<Vec<usize>> {
        let engine::Checkpoint { manifest, folder, .. } = &*self.checkpoint;
        let destination = |request: &Request| Destination {
            address: request.address,
            sizes: request.sizes.clone(),
            strides: request.strides.iter().map(|it| it.saturating_mul(request.itemsize)).collect(),
            element: request.itemsize,
            group: manifest.entries().partition_point(|entry| entry.rows.end <= request.row),
        };
        let overlapping = || Error::invalid(folder.path(), "a tensor's elements share memory");
        let mut foreign = Vec::new();
        detached(py, || {
            with_targets(&Vec::from_iter(requests.iter().map(destination)), |targets| {
                let batch = targets.into_iter().map(|(index, target)| {
                    let (row, offsets) = (requests[index].row, requests[index].offsets.clone());
                    Ok(engine::Request { row, offsets, target: target.ok_or_else(overlapping)? })
                });
                let batch = batch.collect::<Result<Vec<_>, Error>>()?;
                self.reader.read(&batch).map(|rows| foreign.extend(rows))
            })
        })?;
        Ok(foreign)
    }

    fn read_records(&mut self, py: Python<'_>, rows: Vec<usize>) -> PyResult<Vec<Vec<u8>>> {
        detached(py, || self.reader.read_records(&rows))
    }

    fn finish(&mut self, py: Python<'_>) -> PyResult<ReadSummary> {
        detached(py, || self.reader.settle())?;
        let engine::ReadStats { mode, bytes_read, unverifiable } = self.reader.stats();
        Ok(ReadSummary { io_mode: mode_name(mode), bytes_read, unverifiable })
    }
}
