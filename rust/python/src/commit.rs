//! The coordinator's side of a save.

use std::path::PathBuf;
use std::time::Duration;

use dcpfast_core::engine::{self, CommitOptions, Context};
use dcpfast_core::format::{
    Manifest, MemoryFormat, Origin, Parsed, Properties, TensorInfo, metadata,
};
use dcpfast_core::geometry::Region;
use dcpfast_core::{Error, VERSION};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::errors::{detached, to_python};
use crate::settings::{Settings, dims};

/// dtype, layout, `requires_grad`, memory format and `pin_memory`.
pub type PropertyFields<Text> = (Text, Text, bool, u64, bool);
type PlannedTensor<'py> = (PropertyFields<String>, Bound<'py, PyAny>, Bound<'py, PyAny>);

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
        visibility_timeout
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
    ) -> Self {
        let origin = Origin { writer: VERSION.to_owned(), save_id, world_size, rank: alone_as };
        let visibility_timeout = visibility_timeout
            .map(|secs| Duration::try_from_secs_f64(secs).unwrap_or(Duration::MAX));
        let options =
            CommitOptions { origin, overwrite, sync, shared_filesystem, visibility_timeout };
        Self { context: settings.0.clone(), directory, options }
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || engine::check_destination(&self.context, &self.directory, &self.options))
    }

    fn commit(
        &self,
        py: Python<'_>,
        entries: Vec<(String, Option<PlannedTensor<'_>>)>,
        attributes: Vec<u8>,
        reports: Vec<PyBackedBytes>,
    ) -> PyResult<()> {
        let mut plan = Manifest::default();
        plan.attributes = attributes;
        for (key, tensor) in entries {
            self.add_entry(py, &mut plan, key, tensor)?;
        }
        detached(py, || {
            let reports = reports.iter().map(|report| metadata::decode_index(report));
            let reports = reports.collect::<Parsed<Vec<_>>>();
            let reports = reports.map_err(|cause| Error::invalid(&self.directory, cause))?;
            engine::commit(&self.context, &self.directory, plan, &reports, &self.options).map(drop)
        })
    }
}

impl Destination {
    fn add_entry(
        &self,
        py: Python<'_>,
        plan: &mut Manifest,
        key: String,
        tensor: Option<PlannedTensor<'_>>,
    ) -> PyResult<()> {
        let refuse = |cause| to_python(py, &Error::invalid(&self.directory, cause));
        let Some(((dtype, layout, requires_grad, memory_format, pin_memory), shape, chunks)) =
            tensor
        else {
            plan.add_entry(key, None).map_err(refuse)?;
            return plan.add_row(Region::POINT).map(drop).map_err(refuse);
        };
        let memory_format = MemoryFormat::from_code(memory_format).unwrap_or_default();
        let properties = Properties { dtype, layout, requires_grad, memory_format, pin_memory };
        plan.add_entry(key, Some(TensorInfo { properties, shape: dims(&shape)? }))
            .map_err(refuse)?;
        for chunk in chunks.try_iter()? {
            let chunk = chunk?;
            let offsets = dims(&chunk.getattr(pyo3::intern!(py, "offsets"))?)?;
            let sizes = dims(&chunk.getattr(pyo3::intern!(py, "sizes"))?)?;
            plan.add_row(Region { offsets: &offsets, sizes: &sizes }).map_err(refuse)?;
        }
        Ok(())
    }
}
