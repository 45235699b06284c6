//! The options that every operation takes.

use std::sync::Arc;

use dcpfast_core::engine::Context;
use dcpfast_core::geometry::Dims;
use dcpfast_core::storage::IoMode;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

#[pyclass(frozen, module = "dcpfast._native")]
pub struct Settings(pub Context);

#[pymethods]
impl Settings {
    #[new]
    fn new(threads: Option<usize>, local_ranks: usize, direct_io: Option<bool>) -> Self {
        Self(Context {
            mode: direct_io.map(|direct| if direct { IoMode::Direct } else { IoMode::Buffered }),
            should_stop: Arc::new(crate::errors::signal_raised),
            ..Context::local(local_ranks).with_threads(threads)
        })
    }
}

pub fn mode_name(mode: IoMode) -> &'static str {
    match mode {
        IoMode::Buffered => "buffered",
        IoMode::Direct => "direct",
    }
}

/// A `torch.Size`, or any other sequence of sizes.
pub fn dims(sizes: &Bound<'_, PyAny>) -> PyResult<Dims> {
    match sizes.cast::<PyTuple>() {
        Ok(tuple) => tuple.iter_borrowed().map(|size| size.extract()).collect(),
        Err(_) => sizes.try_iter()?.map(|size| size?.extract()).collect(),
    }
}
