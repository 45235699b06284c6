//! The keys of a checkpoint, as reports list them.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use crate::format::DType;
use crate::geometry::{Region, volume};

#[derive(Debug, Default, Serialize)]
pub struct Contents {
    pub tensors: BTreeMap<String, TensorSummary>,
    pub values: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct TensorSummary {
    pub dtype: String,
    pub shape: Vec<u64>,
    /// The number of chunks, including empty ones.
    pub chunks: usize,
    /// How many pieces each dimension is cut into.
    pub grid: Vec<usize>,
    /// The total size of its elements, or `None` for a dtype whose size only torch knows.
    pub bytes: Option<u64>,
}

impl TensorSummary {
    pub(super) fn new<'r>(
        dtype: &str,
        shape: &[u64],
        chunks: impl Iterator<Item = Region<'r>> + Clone,
    ) -> Self {
        let pieces = |dim: usize| {
            let filled = chunks.clone().filter(|chunk| !chunk.is_empty());
            filled.map(|chunk| chunk.offsets[dim]).collect::<HashSet<_>>().len().max(1)
        };
        Self {
            dtype: dtype.to_owned(),
            shape: shape.to_vec(),
            grid: (0..shape.len()).map(pieces).collect(),
            chunks: chunks.count(),
            bytes: DType::named(dtype).zip(volume(shape)).map(|(dtype, count)| dtype.size * count),
        }
    }
}
