//! Tensor memory, which Python describes by address. Everything here trusts the package's own
//! Python layer (`_tensors/arrays.py`) to have checked each address against the tensor's storage.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Arc;

use dcpfast_core::engine::Piece;
use dcpfast_core::geometry::{self, Dims, reach};
use dcpfast_core::memory::Target;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Keeps Python objects alive for as long as the writer holds pieces of their memory. The owner of
/// a tensor's memory is its storage, since the tensor itself can be pointed elsewhere.
pub struct Loan {
    owners: Option<Py<PyAny>>,
    pieces: Arc<()>,
}

struct LentBytes {
    address: usize,
    len: usize,
    _loan: Arc<()>,
}

impl AsRef<[u8]> for LentBytes {
    fn as_ref(&self) -> &[u8] {
        if self.len == 0 {
            // An empty tensor's address is 0.
            return &[];
        }
        // SAFETY: the loan keeps the owner of these bytes alive while this piece exists, and the
        // state being saved does not change during the save.
        unsafe { from_raw_parts(self.address as *const u8, self.len) }
    }
}

impl Loan {
    pub fn new(owners: Py<PyAny>) -> Self {
        Self { owners: Some(owners), pieces: Arc::default() }
    }

    /// The bytes must belong to one of the owners.
    pub fn piece(&self, address: usize, len: usize) -> Piece {
        Arc::new(LentBytes { address, len, _loan: self.pieces.clone() })
    }

    pub fn is_returned(&self) -> bool {
        Arc::strong_count(&self.pieces) == 1
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.is_returned() {
            std::mem::forget(self.owners.take());
        }
    }
}

/// Copies a column-major matrix to `target` in row-major order. The stride is in elements.
#[pyfunction]
pub fn transpose(
    py: Python<'_>,
    target: usize,
    source: usize,
    shape: (NonZeroUsize, NonZeroUsize),
    stride: usize,
    itemsize: usize,
) -> PyResult<()> {
    fn of<const N: usize>(target: usize, source: usize, [rows, columns, stride]: [usize; 3]) {
        // SAFETY: the caller keeps both alive during the call, and nothing else uses the target.
        let (target, source) = unsafe {
            (
                from_raw_parts_mut(target as *mut [u8; N], rows * columns),
                from_raw_parts(source as *const [u8; N], (columns - 1) * stride + rows),
            )
        };
        geometry::transpose(target, source, columns, stride);
    }
    let copy = match itemsize {
        1 => of::<1>,
        2 => of::<2>,
        4 => of::<4>,
        8 => of::<8>,
        16 => of::<16>,
        _ => return Err(PyValueError::new_err("no dtype has elements of this size")),
    };
    py.detach(|| copy(target, source, [shape.0.get(), shape.1.get(), stride]));
    Ok(())
}

/// A tensor to read into, whose storage its Python caller keeps alive during the call.
pub struct Destination {
    pub address: u64,
    pub sizes: Dims,
    /// In bytes.
    pub strides: Dims,
    pub element: u64,
    /// Destinations of one group are parts of one tensor, so their elements are distinct even if
    /// they interleave.
    pub group: usize,
}

impl Destination {
    fn addresses(&self) -> Range<u64> {
        let len = reach(&self.sizes, &self.strides, self.element).unwrap_or(0);
        self.address..self.address.saturating_add(len)
    }
}

/// Calls `read` with the destinations as targets, each beside its index. Those that may share
/// memory, as tied weights do, come in separate calls and in their given order. A destination
/// whose own elements overlap gets no target.
pub fn with_targets<E>(
    destinations: &[Destination],
    mut read: impl FnMut(Vec<(usize, Option<Target>)>) -> Result<(), E>,
) -> Result<(), E> {
    let waves = waves(destinations);
    let mut order: Vec<_> = (0..destinations.len()).collect();
    order.sort_by_key(|&index| waves[index]);
    for wave in order.chunk_by(|&a, &b| waves[a] == waves[b]) {
        let target = |&index: &usize| {
            let place @ Destination { address, sizes, strides, element, .. } = &destinations[index];
            let (start, len) = (*address as *mut u8, place.addresses().end - address);
            // SAFETY: the caller keeps the tensor alive and unused during the call, and no other
            // target of this wave has any of its elements.
            (index, unsafe { Target::from_raw(start, len, sizes, strides, *element) })
        };
        read(wave.iter().map(target).collect())?;
    }
    Ok(())
}

/// Numbers the groups within each cluster of overlapping address ranges.
fn waves(destinations: &[Destination]) -> Vec<usize> {
    let mut spans: Vec<_> = destinations.iter().map(Destination::addresses).zip(0..).collect();
    spans.sort_unstable_by_key(|(span, _)| span.start);
    let mut end = 0;
    let clusters = spans.chunk_by_mut(|(last, _), (next, _)| {
        end = last.end.max(end);
        next.start < end
    });
    let mut waves = vec![0; destinations.len()];
    for cluster in clusters.filter(|cluster| cluster.len() > 1) {
        cluster.sort_unstable_by_key(|&(_, index): &(_, usize)| index);
        let mut groups = HashMap::new();
        for &(_, index) in &*cluster {
            let next = groups.len();
            waves[index] = *groups.entry(destinations[index].group).or_insert(next);
        }
    }
    waves
}
