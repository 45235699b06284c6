//! The folders of a Checkpointer's run.

use std::collections::HashSet;

use dcpfast_core::catalog::{self, Retention};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::detached;
use crate::location::{Context, Location};

#[pyclass(frozen, from_py_object, module = "dcpfast._native")]
#[derive(Clone)]
pub struct CatalogEntry(catalog::Entry);

#[pymethods]
impl CatalogEntry {
    #[new]
    fn new(name: String) -> PyResult<Self> {
        let entry = catalog::Entry::parse(name).map(Self);
        entry.ok_or_else(|| PyValueError::new_err("it is not the name of a run's folder"))
    }

    fn __getnewargs__(&self) -> (&str,) {
        (&self.0.name,)
    }

    #[staticmethod]
    fn of_step(step: u64) -> Self {
        Self(catalog::Entry::of_step(step))
    }

    #[staticmethod]
    fn of_rescue(step: u64, id: &str) -> Self {
        Self(catalog::Entry::of_rescue(step, id))
    }

    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    #[getter]
    fn step(&self) -> u64 {
        self.0.step
    }
}

#[pyclass(frozen, module = "dcpfast._native")]
pub struct Catalog {
    inner: catalog::Catalog,
    root: Py<Location>,
}

#[pymethods]
impl Catalog {
    #[new]
    fn new(root: Py<Location>, context: &Context) -> Self {
        Self { inner: catalog::Catalog::new(context.0.clone(), root.get().inner.clone()), root }
    }

    fn location(&self, entry: &CatalogEntry) -> Location {
        self.root.get().at(self.inner.location(&entry.0))
    }

    fn entries(&self, py: Python<'_>) -> PyResult<Vec<CatalogEntry>> {
        detached(py, || Ok(self.inner.entries()?.into_iter().map(CatalogEntry).collect()))
    }

    fn has_checkpoints(&self, py: Python<'_>) -> PyResult<bool> {
        detached(py, || self.inner.has_checkpoints())
    }

    fn why_unfinished(
        &self,
        py: Python<'_>,
        entry: &CatalogEntry,
        entries: Vec<CatalogEntry>,
    ) -> PyResult<Option<String>> {
        let entries: Vec<_> = entries.into_iter().map(|entry| entry.0).collect();
        detached(py, || self.inner.why_unfinished(&entry.0, &entries))
    }

    fn begin_save(&self, py: Python<'_>, step: u64) -> PyResult<()> {
        detached(py, || self.inner.begin_save(step))
    }

    fn end_save(&self, py: Python<'_>, step: u64) -> PyResult<()> {
        detached(py, || self.inner.end_save(step))
    }

    fn record_refusal(
        &self,
        py: Python<'_>,
        rescue: &CatalogEntry,
        rank: u32,
        reason: &Bound<'_, pyo3::types::PyString>,
    ) -> PyResult<()> {
        // A path in the reason may hold bytes that are not UTF-8.
        let reason = reason.to_string_lossy();
        detached(py, || self.inner.record_refusal(&rescue.0, rank, &reason))
    }

    fn committed_parts(&self, py: Python<'_>, rescue: &CatalogEntry) -> PyResult<usize> {
        detached(py, || self.inner.committed_parts(&rescue.0))
    }

    #[pyo3(signature = (step, *, keep, keep_every, damaged))]
    fn apply_retention(
        &self,
        py: Python<'_>,
        step: u64,
        keep: Option<usize>,
        keep_every: Option<u64>,
        damaged: HashSet<String>,
    ) -> Vec<String> {
        let retention = Retention { keep, keep_every, damaged };
        py.detach(|| retention.apply(&self.inner, step).iter().map(ToString::to_string).collect())
    }
}
