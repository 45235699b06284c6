//! The coordinator's side of a save.

use std::path::PathBuf;
use std::time::Duration;

use dcpfast_core::VERSION;
use dcpfast_core::engine::{self, CommitOptions, Context};
use dcpfast_core::format::Origin;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::errors::detached;
use crate::settings::Settings;
use crate::table::{Table, manifest_of};

#[pyclass(frozen, module = "dcpfast._native")]
pub struct Destination {
    pub context: Context,
    pub directory: PathBuf,
    pub options: CommitOptions,
}

#[pymethods]
impl Destination {
    #[new]
    #[pyo3(signature = (
        directory, settings, *, save_id, world_size, alone_as, overwrite, sync, shared_filesystem,
        visibility_timeout, stock_file_names = false
    ))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        directory: PathBuf,
        settings: &Settings,
        save_id: String,
        world_size: u32,
        alone_as: Option<u32>,
        overwrite: bool,
        sync: bool,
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
            sync,
            shared_filesystem,
            visibility_timeout,
            stock_file_names,
        };
        Self { context: settings.0.clone(), directory, options }
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || engine::check_destination(&self.context, &self.directory, &self.options))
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
                engine::commit(&self.context, &self.directory, plan, &reports, &self.options)?;
            committed.attributes = Vec::new();
            Ok(Table::new(committed))
        })
    }

    fn discard(&self, py: Python<'_>, reports: Vec<PyBackedBytes>) -> PyResult<()> {
        detached(py, || {
            engine::discard(&self.context, &self.directory, &packed(&reports));
            Ok(())
        })
    }
}

fn packed(reports: &[PyBackedBytes]) -> Vec<&[u8]> {
    reports.iter().map(|report| &**report).collect()
}
