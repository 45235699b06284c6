//! The fingerprint of a box of a tensor, on several threads.

use dcpfast_core::format::fingerprint::of_box;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::convert::{Chunk, dims};
use crate::errors::detached;
use crate::location::Context;
use crate::memory::Loan;

/// The bytes that one thread takes at a time. It is a multiple of any element's size.
const STRETCH: usize = 2 << 20;

/// `owner` holds the box's row-major bytes, at `address`.
#[pyfunction]
pub fn fingerprint(
    context: &Context,
    shape: &Bound<'_, PyAny>,
    chunk: Chunk,
    element: u64,
    owner: Py<PyAny>,
    address: usize,
) -> PyResult<u128> {
    let (py, shape, part) = (shape.py(), dims(shape)?, chunk.region());
    if [part.offsets.len(), part.sizes.len()] != [shape.len(); 2] {
        return Err(PyValueError::new_err("the box and the tensor differ in their dimensions"));
    }
    let loan = Loan::new(owner);
    let piece = loan.piece(address, (part.volume() * element) as usize);
    let stretches = Vec::from_iter((0..).step_by(STRETCH).zip((*piece).as_ref().chunks(STRETCH)));
    let sums = detached(py, || {
        context.0.map(&stretches, |&(at, bytes)| Ok(of_box(&shape, part, element, at, bytes)))
    })?;
    Ok(sums.into_iter().fold(0, u128::wrapping_add))
}
