//! A manifest, of which Python makes objects only as it needs them.

use std::path::Path;
use std::sync::Arc;

use dcpfast_core::Error;
use dcpfast_core::engine::Checkpoint;
use dcpfast_core::format::{
    self, Body, Entry, FormatError, Manifest, MemoryFormat, TensorInfo, metadata,
};
use dcpfast_core::geometry::{Dims, Region, overlaps};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::convert::{Chunk, dims};
use crate::errors::{detached, to_python};

/// One stored thing: a chunk of a tensor, or a value.
#[pyclass(frozen, get_all, module = "dcpfast._native")]
pub struct Row {
    number: usize,
    dtype: Option<String>,
    length: u64,
}

impl Row {
    pub fn of(manifest: &Manifest, entry: &Entry, number: usize) -> Self {
        let dtype = entry.tensor.as_ref().map(|tensor| tensor.properties.dtype.clone());
        Self { number, dtype, length: manifest.record(number).length }
    }
}

#[pyclass(frozen, get_all, module = "dcpfast._native")]
pub struct Properties {
    dtype: String,
    layout: String,
    requires_grad: bool,
    memory_format: u64,
    pin_memory: bool,
}

#[pymethods]
impl Properties {
    #[new]
    #[pyo3(signature = (*, dtype, layout, requires_grad, memory_format, pin_memory))]
    fn new(
        dtype: String,
        layout: String,
        requires_grad: bool,
        memory_format: u64,
        pin_memory: bool,
    ) -> Self {
        Self { dtype, layout, requires_grad, memory_format, pin_memory }
    }
}

impl From<format::Properties> for Properties {
    fn from(properties: format::Properties) -> Self {
        let format::Properties { dtype, layout, requires_grad, memory_format, pin_memory } =
            properties;
        Self { dtype, layout, requires_grad, memory_format: memory_format as u64, pin_memory }
    }
}

impl From<&Properties> for format::Properties {
    fn from(properties: &Properties) -> Self {
        Self {
            dtype: properties.dtype.clone(),
            layout: properties.layout.clone(),
            requires_grad: properties.requires_grad,
            memory_format: MemoryFormat::from_code(properties.memory_format).unwrap_or_default(),
            pin_memory: properties.pin_memory,
        }
    }
}

#[pyclass(frozen, get_all, module = "dcpfast._native")]
pub struct TableEntry {
    key: Py<PyString>,
    properties: Option<Py<Properties>>,
    shape: Py<PyTuple>,
}

#[pyclass(frozen, get_all, module = "dcpfast._native")]
pub struct Record {
    file: Py<PyString>,
    offset: u64,
    length: u64,
    is_compressed: bool,
}

#[pyclass(frozen, get_all, module = "dcpfast._native")]
pub struct Overlap {
    wanted: usize,
    wanted_offsets: Py<PyTuple>,
    in_wanted: Py<PyTuple>,
    stored: usize,
    stored_offsets: Py<PyTuple>,
    in_stored: Py<PyTuple>,
    sizes: Py<PyTuple>,
    row: Py<Row>,
}

/// `dcpfast._io.native.Entry`.
#[derive(FromPyObject)]
struct PlannedEntry<'py>(
    String,
    Option<Bound<'py, Properties>>,
    #[pyo3(from_py_with = dims)] Dims,
    Bound<'py, PyAny>,
);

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

    fn entry(&self, number: usize) -> PyResult<&Entry> {
        self.manifest().entries().get(number).ok_or_else(|| PyIndexError::new_err(number))
    }

    fn regions(&self, entry: usize) -> PyResult<impl Iterator<Item = Region<'_>>> {
        Ok(self.manifest().regions(self.entry(entry)?).map(|(_, region)| region))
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

    fn entries(&self, py: Python<'_>) -> PyResult<Vec<TableEntry>> {
        // Neighbours mostly have equal properties, and then share one object.
        let mut last: Option<(&format::Properties, Py<Properties>)> = None;
        let mut entries = Vec::new();
        for entry in self.manifest().entries() {
            let own = entry.tensor.as_ref().map(|tensor| &tensor.properties);
            if let Some(own) = own.filter(|&own| last.as_ref().is_none_or(|last| last.0 != own)) {
                last = Some((own, Py::new(py, Properties::from(own.clone()))?));
            }
            entries.push(TableEntry {
                key: PyString::new(py, &entry.key).unbind(),
                properties: own.and(last.as_ref()).map(|(_, shared)| shared.clone_ref(py)),
                shape: PyTuple::new(py, entry.shape())?.unbind(),
            });
        }
        Ok(entries)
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

    fn records(&self, py: Python<'_>) -> Vec<Option<Record>> {
        let manifest = self.manifest();
        let names: Vec<_> =
            manifest.files().iter().map(|file| PyString::new(py, &file.name)).collect();
        let describe = |&format::Record { file, offset, length, body }| {
            let file = names.get(file as usize).filter(|_| body != Body::Absent)?.clone().unbind();
            Some(Record { file, offset, length, is_compressed: body == Body::StockZstd })
        };
        manifest.records().iter().map(describe).collect()
    }

    fn overlaps(&self, py: Python<'_>, entry: usize, boxes: Vec<Chunk>) -> PyResult<Vec<Overlap>> {
        let wanted: Vec<_> = boxes.iter().map(Chunk::region).collect();
        if wanted.iter().any(|region| region.offsets.len() != region.sizes.len()) {
            return Err(PyValueError::new_err("a chunk's offsets and sizes differ in length"));
        }
        let (stored, entry): (Vec<_>, _) = (self.regions(entry)?.collect(), self.entry(entry)?);
        let describe = |(w, s): (usize, usize)| {
            let (want, have) = (wanted[w], stored[s]);
            let start = |d: usize| want.offsets[d].max(have.offsets[d]);
            let end = |d: usize| {
                (want.offsets[d].saturating_add(want.sizes[d])).min(have.offsets[d] + have.sizes[d])
            };
            // They are mostly all zeros, and then share one object.
            let zeros = PyTuple::new(py, want.offsets.iter().map(|_| 0))?.unbind();
            let tuple = |each: &dyn Fn(usize) -> u64| match (0..want.offsets.len()).map(each) {
                all if all.clone().all(|number| number == 0) => Ok(zeros.clone_ref(py)),
                all => PyTuple::new(py, all).map(Bound::unbind),
            };
            Ok(Overlap {
                wanted: w,
                wanted_offsets: tuple(&|d| want.offsets[d])?,
                in_wanted: tuple(&|d| start(d) - want.offsets[d])?,
                stored: s,
                stored_offsets: tuple(&|d| have.offsets[d])?,
                in_stored: tuple(&|d| start(d) - have.offsets[d])?,
                sizes: tuple(&|d| end(d) - start(d))?,
                row: Py::new(py, Row::of(self.manifest(), entry, entry.rows.start + s))?,
            })
        };
        overlaps(&wanted, &stored).into_iter().map(describe).collect()
    }
}

/// Builds a manifest from planned entries. Its rows are stored nowhere.
pub fn manifest_of(entries: &Bound<'_, PyAny>) -> PyResult<Manifest> {
    let refuse = |cause| to_python(entries.py(), &invalid(cause));
    let mut manifest = Manifest::default();
    for entry in entries.try_iter()? {
        let PlannedEntry(key, properties, shape, boxes) = entry?.extract()?;
        let tensor = properties.map(|it| TensorInfo { properties: it.get().into(), shape });
        let is_value = tensor.is_none();
        manifest.add_entry(key, tensor).map_err(refuse)?;
        let mut add = |region: Region| manifest.add_row(region).map(drop).map_err(refuse);
        if is_value {
            add(Region::POINT)?;
        } else if boxes.is_instance_of::<pyo3::types::PyList>() {
            boxes.try_iter()?.try_for_each(|chunk| add(chunk?.extract::<Chunk>()?.region()))?;
        } else {
            let (table, entry): (Bound<Table>, usize) = boxes.extract()?;
            let table = table.get();
            manifest.add_rows_of(table.manifest(), table.entry(entry)?).map_err(refuse)?;
        }
    }
    Ok(manifest)
}
