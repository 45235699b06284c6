//! The coordinator's side of a save.

use std::time::Duration;

use dcpfast_core::VERSION;
use dcpfast_core::engine::{self, CommitOptions};
use dcpfast_core::format::Origin;
use dcpfast_core::store;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::errors::detached;
use crate::location::{Context, Location};
use crate::table::{Table, manifest_of};

#[pyclass(frozen, module = "dcpfast._native")]
pub struct Destination {
    pub context: engine::Context,
    pub folder: store::Location,
    pub options: CommitOptions,
}

#[pymethods]
impl Destination {
    #[new]
    #[pyo3(signature = (
        folder, context, *, save_id, world_size, alone_as, overwrite, shared_filesystem,
        visibility_timeout, stock_file_names
    ))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        folder: &Location,
        context: &Context,
        save_id: String,
        world_size: u32,
        alone_as: Option<u32>,
        overwrite: bool,
        shared_filesystem: bool,
        visibility_timeout: Option<f64>,
        stock_file_names: bool,
    ) -> Self {
        let origin = Origin { writer: VERSION.to_owned(), save_id, world_size, rank: alone_as };
        let visibility_timeout = visibility_timeout
            .map(|secs| Duration::try_from_secs_f64(secs).unwrap_or(Duration::MAX));
        let options = CommitOptions {
            origin,
            overwrite,
            shared_filesystem,
            visibility_timeout,
            stock_file_names,
        };
        Self { context: context.0.clone(), folder: folder.inner.clone(), options }
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || engine::check_destination(&self.context, &self.folder, &self.options))
    }

    fn commit(
        &self,
        py: Python<'_>,
        entries: &Bound<'_, PyAny>,
        attributes: Vec<u8>,
        reports: Vec<PyBackedBytes>,
    ) -> PyResult<Table> {
        let mut plan = manifest_of(entries)?;
        plan.attributes = attributes;
        detached(py, || {
            let reports = packed(&reports);
            let mut committed =
                engine::commit(&self.context, &self.folder, plan, &reports, &self.options)?;
            committed.attributes = Vec::new();
            Ok(Table::new(committed))
        })
    }

    fn discard(&self, py: Python<'_>, reports: Vec<PyBackedBytes>) -> PyResult<()> {
        detached(py, || {
            engine::discard(&self.context, &self.folder, &packed(&reports));
            Ok(())
        })
    }

    fn discard_by_token(&self, py: Python<'_>, token: &str) {
        py.detach(|| engine::discard_by_token(&self.context, &self.folder, token));
    }
}

fn packed(reports: &[PyBackedBytes]) -> Vec<&[u8]> {
    reports.iter().map(|report| &**report).collect()
}
