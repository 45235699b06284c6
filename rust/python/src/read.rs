//! One rank's side of a load.

use std::sync::Arc;

use dcpfast_core::Error;
use dcpfast_core::engine::{self, Request};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::checkpoint::Checkpoint;
use crate::errors::{detached, to_python};
use crate::memory::{Destination, with_targets};
use crate::settings::{dims, mode_name};

#[pyclass(module = "dcpfast._native")]
pub struct Reader {
    reader: engine::Reader,
    checkpoint: Arc<engine::Checkpoint>,
}

#[pymethods]
impl Reader {
    #[new]
    fn new(checkpoint: &Checkpoint, verify: bool) -> Self {
        let reader = engine::Reader::new(&checkpoint.context, checkpoint.inner.clone(), verify);
        Self { reader, checkpoint: checkpoint.inner.clone() }
    }

    fn read(&mut self, py: Python<'_>, requests: &Bound<'_, PyList>) -> PyResult<Vec<usize>> {
        type Sizes<'py> = Bound<'py, PyAny>;
        let engine::Checkpoint { manifest, directory, .. } = &*self.checkpoint;
        let (mut sources, mut destinations) = (Vec::new(), Vec::new());
        for request in requests {
            let (row, offsets, address, sizes, strides, element): (
                usize,
                Sizes,
                u64,
                Sizes,
                Sizes,
                u64,
            ) = request.extract()?;
            let strides = dims(&strides)?.iter().map(|step| step.saturating_mul(element)).collect();
            let group = manifest.entries().partition_point(|entry| entry.rows.end <= row);
            sources.push((row, dims(&offsets)?));
            destinations.push(Destination {
                address,
                sizes: dims(&sizes)?,
                strides,
                element,
                group,
            });
        }
        let mut foreign = Vec::new();
        detached(py, || {
            with_targets(&destinations, |targets| {
                let requests = targets.into_iter().map(|(index, target)| {
                    let (row, offsets) = sources[index].clone();
                    let overlapping =
                        || Error::invalid(directory, "a tensor's elements share memory");
                    Ok(Request { row, offsets, target: target.ok_or_else(overlapping)? })
                });
                let requests = requests.collect::<Result<Vec<_>, Error>>()?;
                self.reader.read(&requests).map(|rows| foreign.extend(rows))
            })
        })?;
        Ok(foreign)
    }

    fn read_records(&mut self, py: Python<'_>, rows: Vec<usize>) -> PyResult<Vec<Vec<u8>>> {
        detached(py, || self.reader.read_records(&rows))
    }

    fn is_stock(&self) -> bool {
        self.checkpoint.manifest.origin.is_none()
    }

    fn damage(&self, py: Python<'_>, row: usize, problem: &str) -> PyErr {
        let manifest = &self.checkpoint.manifest;
        let path = self.checkpoint.file_path(manifest.record(row).file);
        to_python(py, &Error::corrupt(&path, problem).for_key(&manifest.entry_of(row).key))
    }

    fn finish(&mut self, py: Python<'_>) -> PyResult<(&'static str, u64, usize)> {
        detached(py, || self.reader.settle())?;
        let stats = self.reader.stats();
        Ok((mode_name(stats.mode), stats.bytes_read, stats.unverifiable))
    }
}
