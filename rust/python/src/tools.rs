//! The tools. Each returns its report as JSON, so that Python and the commands say the same.

use std::ffi::OsString;
use std::path::Path;

use dcpfast_cli::Program;
use dcpfast_core::ops::{self, CleanOptions, Options, Selection, parse_age, parse_size};
use dcpfast_core::{Error, Result};
use pyo3::prelude::*;
use serde::Serialize;

use crate::errors::detached;
use crate::location::{Context, Location};

fn reported<R: Serialize>(
    py: Python<'_>,
    run: impl FnOnce() -> Result<R> + Send,
) -> PyResult<String> {
    detached(py, || {
        serde_json::to_string(&run()?).map_err(|cause| Error::invalid(Path::new(""), cause))
    })
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Request {
    to: Option<String>,
    mesh: Option<Vec<u32>>,
    place: Vec<(String, String)>,
    include: Vec<String>,
    exclude: Vec<String>,
    rename: Vec<(String, String)>,
    dtype: Option<String>,
    max_shard_size: Option<String>,
    max_memory: Option<String>,
    overwrite: bool,
    dry_run: bool,
}

#[pyfunction]
pub fn convert(
    py: Python<'_>,
    source: &Location,
    destination: &Location,
    context: &Context,
    request: Request,
) -> PyResult<String> {
    let Request { mesh, place, include, exclude, rename, dtype, overwrite, dry_run, .. } = request;
    reported(py, || {
        let options = Options {
            to: request.to.as_deref().map(str::parse).transpose()?,
            mesh,
            place,
            selection: Selection { include, exclude, rename, dtype },
            max_shard_size: request.max_shard_size.as_deref().map(parse_size).transpose()?,
            max_memory: request.max_memory.as_deref().map(parse_size).transpose()?,
            overwrite,
            dry_run,
        };
        ops::convert(&context.0, &source.inner, &destination.inner, &options, &|_, _| {})
    })
}

#[pyfunction]
pub fn inspect(py: Python<'_>, path: &Location, context: &Context) -> PyResult<String> {
    reported(py, || ops::inspect(&context.0, &path.inner))
}

#[pyfunction]
pub fn verify(py: Python<'_>, path: &Location, context: &Context) -> PyResult<String> {
    reported(py, || ops::verify(&context.0, &path.inner, &|_, _| {}))
}

#[pyfunction]
pub fn diff(py: Python<'_>, a: &Location, b: &Location, context: &Context) -> PyResult<String> {
    reported(py, || ops::diff(&context.0, &a.inner, &b.inner, &|_, _| {}))
}

#[pyfunction]
pub fn clean(
    py: Python<'_>,
    path: &Location,
    context: &Context,
    remove: bool,
    older_than: Option<&str>,
) -> PyResult<String> {
    reported(py, || {
        let older_than = older_than.map(parse_age).transpose()?;
        ops::clean(&context.0, &path.inner, CleanOptions { remove, older_than })
    })
}

#[pyfunction]
pub fn run_command(py: Python<'_>, name: &str, arguments: Vec<OsString>) -> u8 {
    let program = if name == "reshard" { Program::Reshard } else { Program::Dcpfast };
    py.detach(|| dcpfast_cli::run(program, arguments))
}
