//! Conversions of small values between Python and the core.

use dcpfast_core::geometry::Dims;
use dcpfast_core::store::IoMode;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

pub fn mode_name(mode: IoMode) -> &'static str {
    match mode {
        IoMode::Buffered => "buffered",
        IoMode::Direct => "direct",
    }
}

/// Takes a `torch.Size`, or any other sequence of sizes.
pub fn dims(sizes: &Bound<'_, PyAny>) -> PyResult<Dims> {
    match sizes.cast::<PyTuple>() {
        Ok(tuple) => tuple.iter_borrowed().map(|size| size.extract()).collect(),
        Err(_) => sizes.try_iter()?.map(|size| size?.extract()).collect(),
    }
}

/// Anything with `offsets` and `sizes`: our `Box`, or torch's `ChunkStorageMetadata`.
#[derive(FromPyObject)]
pub struct Chunk {
    #[pyo3(from_py_with = dims)]
    offsets: Dims,
    #[pyo3(from_py_with = dims)]
    sizes: Dims,
}

impl Chunk {
    pub fn region(&self) -> dcpfast_core::geometry::Region<'_> {
        dcpfast_core::geometry::Region { offsets: &self.offsets, sizes: &self.sizes }
    }
}
