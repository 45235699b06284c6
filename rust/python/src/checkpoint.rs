//! An opened checkpoint: what is in it, and the checks before a load.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use dcpfast_core::Error;
use dcpfast_core::engine::{self, names};
use dcpfast_core::format::metadata::attributes;
use dcpfast_core::format::{Body, Entry};
use dcpfast_core::geometry::Coverage;
use dcpfast_core::ops;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::convert::dims;
use crate::errors::{detached, to_python};
use crate::location::{Context, Location};
use crate::table::{Row, Table};

#[pyclass(frozen, module = "dcpfast._native")]
pub struct Checkpoint {
    pub context: engine::Context,
    pub inner: Arc<engine::Checkpoint>,
}

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(
        py: Python<'_>,
        folder: &Location,
        context: &Context,
        own_rank: u32,
        world_size: u32,
    ) -> PyResult<Self> {
        let context = context.0.clone();
        let inner = detached(py, || {
            let mut checkpoint = engine::Checkpoint::open(&context, &folder.inner, own_rank)?;
            checkpoint.take_own_copies(own_rank, world_size).map(|()| checkpoint)
        })?;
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

    #[getter]
    fn saved_world_size(&self) -> Option<u32> {
        self.inner.manifest.origin.as_ref().map(|origin| origin.world_size)
    }

    fn file_sizes(&self) -> HashMap<&str, Option<u64>> {
        self.inner.manifest.files().iter().map(|file| (&*file.name, file.size)).collect()
    }

    fn audit_file(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        let (files, folder) = (self.inner.manifest.files(), self.inner.folder.path());
        detached(py, || {
            let file = files.iter().position(|file| file.name == name);
            let file =
                file.ok_or_else(|| Error::invalid(folder, format!("it has no file {name:?}")))?;
            engine::Reader::new(&self.context, self.inner.clone(), true).audit_file(file as u32)
        })
    }

    fn attributes(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let path = self.inner.folder.path().join(names::METADATA);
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
    ) -> PyResult<Row> {
        let manifest = &self.inner.manifest;
        let offsets = offsets.as_ref().map(dims).transpose()?.unwrap_or_default();
        let row = |entry| Some(Row::of(manifest, entry, manifest.find_row(entry, &offsets, hint)?));
        manifest.find(key).and_then(row).ok_or_else(|| {
            let problem = format!("the load plan wants a chunk at {offsets:?}, and there is none");
            to_python(py, &Error::invalid(self.inner.folder.path(), problem).for_key(key))
        })
    }

    fn row(&self, number: usize) -> Option<Row> {
        let manifest = &self.inner.manifest;
        manifest.records().get(number).map(|_| Row::of(manifest, manifest.entry_of(number), number))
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

    fn differing_keys(&self) -> Option<HashSet<&str>> {
        self.inner.parts.as_ref().map(|parts| parts.differing.iter().map(|it| &**it).collect())
    }

    fn own_copies(&self) -> &HashMap<String, (Vec<u64>, Vec<u64>)> {
        &self.inner.differing.own
    }

    fn foreign_copies(&self) -> &HashSet<String> {
        &self.inner.differing.foreign
    }

    fn has_copies(&self, py: Python<'_>) -> bool {
        py.detach(|| self.inner.has_copies())
    }

    fn with_own_copies(
        &self,
        py: Python<'_>,
        rank: u32,
        world_size: u32,
        saved_size: u32,
    ) -> PyResult<Self> {
        let inner = detached(py, || self.inner.with_own_copies(rank, world_size, saved_size))?;
        Ok(Self { context: self.context.clone(), inner: Arc::new(inner) })
    }

    fn lost_ranks(&self) -> Vec<u32> {
        self.inner.lost_ranks().to_vec()
    }

    fn pack_union(&self, py: Python<'_>) -> PyResult<Option<Vec<u8>>> {
        detached(py, || self.inner.pack_union())
    }

    fn archived_keys(&self, py: Python<'_>) -> HashSet<&str> {
        let manifest = &self.inner.manifest;
        let is_archive = |row| !matches!(manifest.record(row).body, Body::Dense { .. });
        let has_archive =
            |entry: &&Entry| entry.tensor.is_some() && entry.rows.clone().any(is_archive);
        py.detach(|| manifest.entries().iter().filter(has_archive).map(|it| &*it.key).collect())
    }

    fn open_wrappers(&self, py: Python<'_>, rows: Vec<usize>) -> PyResult<Wrappers> {
        let ops::Wrappers { stored, inner } =
            detached(py, || ops::Wrappers::open(&self.context, &self.inner, &rows))?;
        let (mut outlines, mut others) = (HashMap::new(), HashSet::new());
        for (row, stored) in rows.into_iter().zip(stored) {
            match stored {
                ops::Stored::Plain => {}
                ops::Stored::Other => drop(others.insert(row)),
                ops::Stored::Wrapper { outline, inner } => {
                    outlines.insert(row, (PyBytes::new(py, &outline).unbind(), inner.start));
                }
            }
        }
        let inner = Py::new(py, Self { context: self.context.clone(), inner: Arc::new(inner) })?;
        Ok(Wrappers { outlines, others, inner })
    }

    fn damage(&self, py: Python<'_>, row: usize, problem: &str) -> PyErr {
        to_python(py, &self.inner.damage(row, problem))
    }
}

#[pyclass(frozen, get_all, module = "dcpfast._native")]
pub struct Wrappers {
    outlines: HashMap<usize, (Py<PyBytes>, usize)>,
    others: HashSet<usize>,
    inner: Py<Checkpoint>,
}
