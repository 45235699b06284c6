//! A parsed location with its options, and the threads that an operation may use.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use dcpfast_core::engine::{self, aside};
use dcpfast_core::store::{self, IoMode, Options};
use pyo3::prelude::*;

use crate::errors::{detached, signal_raised, to_python};

#[pyclass(frozen, module = "dcpfast._native")]
pub struct Location {
    pub inner: store::Location,
    options: Options,
}

fn options(direct_io: Option<bool>, sync: bool) -> Options {
    let mode = direct_io.map(|direct| if direct { IoMode::Direct } else { IoMode::Buffered });
    Options { mode, sync }
}

impl Location {
    /// Another place in the same store.
    pub fn at(&self, inner: store::Location) -> Self {
        Self { inner, options: self.options }
    }
}

#[pymethods]
impl Location {
    #[new]
    #[pyo3(signature = (text, direct_io = None, sync = true))]
    fn new(py: Python<'_>, text: OsString, direct_io: Option<bool>, sync: bool) -> PyResult<Self> {
        let options = options(direct_io, sync);
        let inner = store::Location::parse(&text, options).map_err(|e| to_python(py, &e))?;
        Ok(Self { inner, options })
    }

    fn __getnewargs__(&self) -> (OsString, Option<bool>, bool) {
        let Options { mode, sync } = self.options;
        (self.inner.path().into(), mode.map(|mode| mode == IoMode::Direct), sync)
    }

    fn __str__(&self) -> OsString {
        self.inner.path().into()
    }

    #[getter]
    fn path(&self) -> PathBuf {
        self.inner.path().to_owned()
    }

    #[pyo3(signature = (*, direct_io, sync))]
    fn with_options(&self, direct_io: Option<bool>, sync: bool) -> Self {
        let options = options(direct_io, sync);
        Self { inner: self.inner.with_options(options), options }
    }

    fn absolute(&self, py: Python<'_>) -> PyResult<Self> {
        self.inner.absolute().map(|inner| self.at(inner)).map_err(|error| to_python(py, &error))
    }

    fn is_file(&self, py: Python<'_>) -> bool {
        let is_no_folder = || self.inner.list().is_err_and(|error| error.is_not_a_folder());
        py.detach(|| {
            self.inner.open().map_or_else(|e| e.is_forbidden() && is_no_folder(), |_| true)
        })
    }
}

#[pyclass(frozen, module = "dcpfast._native")]
pub struct Context(pub engine::Context);

#[pymethods]
impl Context {
    #[new]
    #[pyo3(signature = (*, threads, node_ranks))]
    fn new(threads: Option<usize>, node_ranks: usize) -> Self {
        let shared_out = engine::Context::local(node_ranks).with_threads(threads);
        Self(engine::Context { should_stop: Arc::new(signal_raised), ..shared_out })
    }
}

#[pyfunction]
pub fn put_aside(py: Python<'_>, folder: &Location) -> PyResult<Option<String>> {
    detached(py, || Ok(aside::put_aside(&folder.inner)?.map(|reason| reason.to_string())))
}

#[pyfunction]
pub fn remove_aside(py: Python<'_>, folder: &Location) -> PyResult<()> {
    detached(py, || aside::remove_aside(&folder.inner))
}

#[pyfunction]
pub fn find_aside(py: Python<'_>, folder: &Location) -> PyResult<Option<Location>> {
    detached(py, || Ok(aside::current(&folder.inner)?.map(|inner| folder.at(inner))))
}
