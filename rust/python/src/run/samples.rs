//! Reads a fixed sample of many tensors' memory in one call.

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::memory::peek;

/// How many places of a tensor are read.
const PLACES: usize = 8;
/// The bytes at each place. They lie within one cache line, so they cost no more than one would.
const WIDTH: usize = 16;
const SAMPLE_LEN: usize = PLACES * WIDTH;
/// The golden ratio's fraction, in 32 bits. Its multiples fall in no one row or column.
const GOLDEN: u64 = 0x9E37_79B9;

/// The offset of a place, which lies in its own share of the `len` bytes.
fn offset(place: usize, len: usize) -> usize {
    let share = len / PLACES / WIDTH;
    let fraction = (place as u64 * GOLDEN) as u32;
    let within = ((share as u128 * u128::from(fraction)) >> 32) as usize;
    // The first bytes and the last are both read.
    if place + 1 == PLACES { len - WIDTH } else { (place * share + within) * WIDTH }
}

/// Where some tensors lie in host memory.
#[pyclass(frozen, module = "dcpfast._native")]
pub struct Spans(Vec<(usize, usize)>);

#[pymethods]
impl Spans {
    #[new]
    fn new(mut spans: Vec<(usize, usize)>) -> Self {
        spans.retain(|&(_, len)| len > 0);
        Self(spans)
    }

    /// It keeps the GIL, so that no other Python thread frees a tensor meanwhile.
    fn sample<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let total = self.0.iter().map(|&(_, len)| len.min(SAMPLE_LEN)).sum();
        PyBytes::new_with(py, total, |mut rest| {
            for &(address, len) in &self.0 {
                let sample;
                (sample, rest) = rest.split_at_mut(len.min(SAMPLE_LEN));
                if len <= SAMPLE_LEN {
                    peek(address, sample);
                    continue;
                }
                for (place, bytes) in sample.chunks_exact_mut(WIDTH).enumerate() {
                    peek(address + offset(place, len), bytes);
                }
            }
            Ok(())
        })
    }
}
