//! An opened checkpoint: what is in it, and the checks before a load.

use std::path::PathBuf;
use std::sync::Arc;

use dcpfast_core::engine::{self, Context, names};
use dcpfast_core::format::Entry;
use dcpfast_core::format::metadata::attributes;
use dcpfast_core::geometry::Coverage;
use dcpfast_core::{Error, ErrorKind};
use pyo3::prelude::*;

use crate::errors::{detached, to_python};
use crate::settings::{Settings, dims};
use crate::table::Table;

#[pyclass(frozen, module = "dcpfast._native")]
pub struct Checkpoint {
    pub context: Context,
    pub inner: Arc<engine::Checkpoint>,
}

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(
        py: Python<'_>,
        directory: PathBuf,
        settings: &Settings,
        own_rank: u32,
    ) -> PyResult<Self> {
        let context = settings.0.clone();
        let inner = detached(py, || engine::Checkpoint::open(&context, &directory, own_rank))?;
        Ok(Self { context, inner: Arc::new(inner) })
    }

    #[getter]
    fn fingerprint(&self) -> &str {
        &self.inner.fingerprint
    }

    #[getter]
    fn is_ours(&self) -> bool {
        self.inner.manifest.origin.is_some()
    }

    fn attributes(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let path = self.inner.directory.join(names::METADATA);
        detached(py, || {
            attributes::vetted(&self.inner.manifest.attributes)
                .map_err(|cause| Error::format(&path, cause))
        })
    }

    #[getter]
    fn table(&self) -> Table {
        Table::of(self.inner.clone())
    }

    fn find(
        &self,
        py: Python<'_>,
        key: &str,
        offsets: Option<Bound<'_, PyAny>>,
        hint: Option<usize>,
    ) -> PyResult<(usize, Option<&str>, u64)> {
        let manifest = &self.inner.manifest;
        let offsets = offsets.as_ref().map(dims).transpose()?.unwrap_or_default();
        let row = manifest.find(key).and_then(|entry| manifest.find_row(entry, &offsets, hint));
        row.and_then(|row| self.describe(row)).ok_or_else(|| {
            let problem = format!("the load plan wants a chunk at {offsets:?}, and there is none");
            to_python(
                py,
                &Error::new(ErrorKind::Invalid, &self.inner.directory, problem).for_key(key),
            )
        })
    }

    fn describe(&self, row: usize) -> Option<(usize, Option<&str>, u64)> {
        let manifest = &self.inner.manifest;
        let length = manifest.records().get(row)?.length;
        Some((row, manifest.entry_of(row).tensor.as_ref().map(|t| &*t.properties.dtype), length))
    }

    fn key_of(&self, row: usize) -> Option<&str> {
        let manifest = &self.inner.manifest;
        manifest.records().get(row).map(|_| &*manifest.entry_of(row).key)
    }

    fn broken_keys(&self, py: Python<'_>) -> Vec<&str> {
        let manifest = &self.inner.manifest;
        let is_broken = |entry: &&Entry| manifest.coverage(entry) != Coverage::Exact;
        py.detach(|| manifest.entries().iter().filter(is_broken).map(|entry| &*entry.key).collect())
    }

    fn check_key(&self, py: Python<'_>, key: &str) -> PyResult<()> {
        let entry = self.inner.manifest.find(key);
        detached(py, || entry.map_or(Ok(()), |entry| self.inner.check_coverage(entry)))
    }

    fn check_files(&self, py: Python<'_>, rows: Vec<usize>) -> PyResult<()> {
        detached(py, || self.inner.check_files(&self.context, &rows))
    }
}
