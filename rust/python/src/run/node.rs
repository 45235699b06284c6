//! A run's folder on this node, and the way to the other nodes. Python refers to a step by its name.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use dcpfast_core::catalog::{self, Holding, LocalStep};
use dcpfast_core::memory::Scratch;
use dcpfast_core::store::{Peers, Placed};
use dcpfast_core::{Error, Result};
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;

use crate::errors::detached;
use crate::location::{Context, Location};

pub fn local_step(name: &str) -> PyResult<LocalStep> {
    LocalStep::parse(name)
        .ok_or_else(|| PyValueError::new_err("it is not the name of a local step"))
}

/// A function of a file's name, an offset, and the address and the length of memory to fill.
struct Fetch(Py<PyAny>);

impl Peers for Fetch {
    fn read(&self, name: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        let arguments = (name, offset, into.as_mut_ptr().expose_provenance(), into.len());
        Python::attach(|py| match self.0.call1(py, arguments) {
            Ok(_) => Ok(()),
            Err(raised) if raised.is_instance_of::<PyException>(py) => {
                Err(Error::invalid(Path::new(name), raised.value(py)))
            }
            Err(_) => Err(Error::interrupted()),
        })
    }
}

#[pyclass(frozen, module = "dcpfast._native")]
pub struct NodeFolder {
    inner: catalog::NodeFolder,
    local: Py<Location>,
}

#[pymethods]
impl NodeFolder {
    #[new]
    fn new(py: Python<'_>, local: Py<Location>, name: &str) -> PyResult<Self> {
        let inner = detached(py, || catalog::NodeFolder::claim(&local.get().inner, name))?;
        Ok(Self { inner, local })
    }

    fn label(&self, py: Python<'_>, root: &Location) -> PyResult<String> {
        detached(py, || self.inner.label(&root.inner))
    }

    fn id(&self, py: Python<'_>) -> PyResult<Option<String>> {
        detached(py, || Ok(self.inner.id()))
    }

    fn free_bytes(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        detached(py, || Ok(self.inner.free_bytes()))
    }

    fn steps(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        detached(py, || Ok(self.inner.steps()?.iter().map(LocalStep::name).collect()))
    }

    #[staticmethod]
    fn is_from_a_later_start(step: &str, other: &str) -> PyResult<bool> {
        Ok(local_step(step)?.is_from_a_later_start(&local_step(other)?))
    }

    fn location(&self, step: &str) -> PyResult<Location> {
        Ok(self.local.get().at(self.inner.step(&local_step(step)?)))
    }

    fn holding(&self, py: Python<'_>, step: &str) -> PyResult<Holding> {
        let step = local_step(step)?;
        detached(py, || self.inner.holding(&step))
    }

    fn remove(&self, py: Python<'_>, step: &str) -> PyResult<()> {
        let step = local_step(step)?;
        detached(py, || self.inner.remove(&step))
    }

    fn pull(
        &self,
        py: Python<'_>,
        context: &Context,
        step: &str,
        files: Holding,
        fetch: Py<PyAny>,
    ) -> PyResult<()> {
        let step = local_step(step)?;
        detached(py, || self.inner.pull(&context.0, &step, &files, Arc::new(Fetch(fetch))))
    }

    fn note_whole(&self, py: Python<'_>, step: &str) -> PyResult<()> {
        let step = local_step(step)?;
        detached(py, || self.inner.note_whole(&step))
    }
}

#[pyclass(module = "dcpfast._native")]
#[derive(Default)]
pub struct Lender(Scratch);

#[pymethods]
impl Lender {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn read(
        &mut self,
        py: Python<'_>,
        folder: &NodeFolder,
        step: &str,
        name: &str,
        offset: u64,
        length: usize,
    ) -> PyResult<usize> {
        let (step, buffer) = (local_step(step)?, self.0.get(length)?);
        detached(py, || folder.inner.lend(&step, name, offset, buffer))?;
        Ok(buffer.as_mut_ptr().expose_provenance())
    }
}

#[pyfunction]
pub fn scattered(
    folder: &Location,
    files: HashMap<String, (u64, bool)>,
    fetch: Py<PyAny>,
) -> Location {
    let placed = |(name, (len, is_on_this_node))| (name, Placed { len, is_on_this_node });
    folder
        .at(folder.inner.scattered(files.into_iter().map(placed).collect(), Arc::new(Fetch(fetch))))
}
