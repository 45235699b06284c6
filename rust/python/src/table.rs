//! A manifest, of which Python makes objects only as it needs them.

use std::path::Path;
use std::sync::Arc;

use dcpfast_core::Error;
use dcpfast_core::engine::Checkpoint;
use dcpfast_core::format::{
    Body, Entry, FormatError, Manifest, MemoryFormat, Properties, TensorInfo, metadata,
};
use dcpfast_core::geometry::{Dims, Region, overlaps};
use pyo3::exceptions::PyIndexError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString, PyTuple};

use crate::errors::{detached, to_python};
use crate::settings::dims;

/// dtype, layout, `requires_grad`, memory format and `pin_memory`.
type PropertyFields<Text> = (Text, Text, bool, u64, bool);

enum Holder {
    Own(Box<Manifest>),
    Checkpoint(Arc<Checkpoint>),
}

#[pyclass(frozen, module = "dcpfast._native")]
pub struct Table(Holder);

pub fn invalid(cause: FormatError) -> Error {
    Error::invalid(Path::new(""), cause)
}

impl Table {
    pub fn new(manifest: Manifest) -> Self {
        Self(Holder::Own(Box::new(manifest)))
    }

    pub fn of(checkpoint: Arc<Checkpoint>) -> Self {
        Self(Holder::Checkpoint(checkpoint))
    }

    fn manifest(&self) -> &Manifest {
        match &self.0 {
            Holder::Own(manifest) => manifest,
            Holder::Checkpoint(checkpoint) => &checkpoint.manifest,
        }
    }

    fn regions(&self, entry: usize) -> PyResult<impl Iterator<Item = Region<'_>>> {
        let entry =
            self.manifest().entries().get(entry).ok_or_else(|| PyIndexError::new_err(entry))?;
        Ok(self.manifest().regions(entry).map(|(_, region)| region))
    }
}

#[pymethods]
impl Table {
    #[new]
    fn unpack(py: Python<'_>, packed: &[u8]) -> PyResult<Self> {
        detached(py, || metadata::unpack(packed).map(Self::new).map_err(invalid))
    }

    fn __getnewargs__(&self, py: Python<'_>) -> PyResult<(Vec<u8>,)> {
        detached(py, || Ok((metadata::pack(self.manifest()).map_err(invalid)?,)))
    }

    #[staticmethod]
    fn pack(py: Python<'_>, entries: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
        let manifest = manifest_of(entries)?;
        detached(py, || metadata::pack(&manifest).map_err(invalid))
    }

    fn entries<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        let describe = |entry: &Entry| {
            let properties = entry.tensor.as_ref().map(|tensor| -> PropertyFields<&str> {
                let p = &tensor.properties;
                (&p.dtype, &p.layout, p.requires_grad, p.memory_format as u64, p.pin_memory)
            });
            (&entry.key, properties, PyTuple::new(py, entry.shape())?).into_pyobject(py)
        };
        self.manifest().entries().iter().map(describe).collect()
    }

    fn chunks<'py>(
        &self,
        py: Python<'py>,
        entry: usize,
    ) -> PyResult<Vec<[Bound<'py, PyTuple>; 2]>> {
        let pair = |region: Region| {
            Ok([PyTuple::new(py, region.offsets)?, PyTuple::new(py, region.sizes)?])
        };
        self.regions(entry)?.map(pair).collect()
    }

    fn locations<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let manifest = self.manifest();
        let names: Vec<_> =
            manifest.files().iter().map(|file| PyString::new(py, &file.name)).collect();
        let locations = manifest.records().iter().map(|record| {
            let name = names.get(record.file as usize).filter(|_| record.body != Body::Absent)?;
            Some((name, record.offset, record.length, record.body == Body::StockZstd))
        });
        PyList::new(py, locations)
    }

    fn overlaps<'py>(
        &self,
        py: Python<'py>,
        entry: usize,
        chunks: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        let boxes =
            chunks.try_iter()?.map(|chunk| corners(&chunk?)).collect::<PyResult<Vec<_>>>()?;
        let wanted: Vec<_> =
            boxes.iter().map(|(offsets, sizes)| Region { offsets, sizes }).collect();
        let stored: Vec<_> = self.regions(entry)?.collect();
        let describe = |(w, s): (usize, usize)| {
            let (want, have) = (wanted[w], stored[s]);
            let start = |d: usize| want.offsets[d].max(have.offsets[d]);
            let end = |d: usize| {
                (want.offsets[d].saturating_add(want.sizes[d])).min(have.offsets[d] + have.sizes[d])
            };
            let tuple =
                |each: &dyn Fn(usize) -> u64| PyTuple::new(py, (0..want.offsets.len()).map(each));
            let into_wanted = tuple(&|d| start(d) - want.offsets[d])?;
            let into_stored = tuple(&|d| start(d) - have.offsets[d])?;
            let lengths = tuple(&|d| end(d) - start(d))?;
            (w, into_wanted, s, PyTuple::new(py, have.offsets)?, into_stored, lengths)
                .into_pyobject(py)
        };
        overlaps(&wanted, &stored).into_iter().map(describe).collect()
    }
}

/// The offsets and sizes of a `ChunkStorageMetadata`.
fn corners(chunk: &Bound<'_, PyAny>) -> PyResult<(Dims, Dims)> {
    let offsets = dims(&chunk.getattr(intern!(chunk.py(), "offsets"))?)?;
    let sizes = dims(&chunk.getattr(intern!(chunk.py(), "sizes"))?)?;
    if offsets.len() != sizes.len() {
        return Err(pyo3::exceptions::PyValueError::new_err(
            "a chunk's offsets and sizes differ in length",
        ));
    }
    Ok((offsets, sizes))
}

/// From the entries that `_native.pyi` describes. Its rows are stored nowhere.
pub fn manifest_of(entries: &Bound<'_, PyAny>) -> PyResult<Manifest> {
    type Tensor<'py> = (PropertyFields<String>, Bound<'py, PyAny>, Bound<'py, PyAny>);
    let refuse = |cause| to_python(entries.py(), &invalid(cause));
    let mut manifest = Manifest::default();
    for entry in entries.try_iter()? {
        let (key, tensor): (String, Option<Tensor>) = entry?.extract()?;
        let Some(((dtype, layout, requires_grad, memory_format, pin_memory), shape, chunks)) =
            tensor
        else {
            manifest.add_entry(key, None).map_err(refuse)?;
            manifest.add_row(Region::POINT).map_err(refuse)?;
            continue;
        };
        let memory_format = MemoryFormat::from_code(memory_format).unwrap_or_default();
        let properties = Properties { dtype, layout, requires_grad, memory_format, pin_memory };
        manifest
            .add_entry(key, Some(TensorInfo { properties, shape: dims(&shape)? }))
            .map_err(refuse)?;
        if chunks.is_exact_instance_of::<PyTuple>() {
            let (table, entry): (Bound<Table>, usize) = chunks.extract()?;
            table
                .get()
                .regions(entry)?
                .try_for_each(|region| manifest.add_row(region).map(drop))
                .map_err(refuse)?;
            continue;
        }
        for chunk in chunks.try_iter()? {
            let (offsets, sizes) = corners(&chunk?)?;
            manifest.add_row(Region { offsets: &offsets, sizes: &sizes }).map_err(refuse)?;
        }
    }
    Ok(manifest)
}
