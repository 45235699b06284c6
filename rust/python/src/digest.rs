//! The digests of many tensors in host memory, on several threads.

use dcpfast_core::format::digest;
use pyo3::prelude::*;

use crate::errors::detached;
use crate::location::Context;
use crate::memory::Loan;

/// About how many bytes a thread takes at a time.
const STRETCH: usize = 2 << 20;

/// `owner` holds the bytes. Each span starts `offset` bytes into its tensor.
#[pyfunction]
pub fn digests(
    py: Python<'_>,
    context: &Context,
    owner: Py<PyAny>,
    addresses: Vec<usize>,
    lengths: Vec<usize>,
    offset: usize,
) -> PyResult<Vec<u64>> {
    let loan = Loan::new(owner);
    let lend = |(address, len)| loan.piece(address, len);
    let spans = Vec::from_iter(addresses.into_iter().zip(lengths).map(lend));
    let (mut stretches, mut total) = (Vec::new(), 0);
    for (number, span) in spans.iter().enumerate() {
        for (at, bytes) in (offset..).step_by(STRETCH).zip((**span).as_ref().chunks(STRETCH)) {
            stretches.push((total / STRETCH, number, at, bytes));
            total += bytes.len();
        }
    }
    let jobs = Vec::from_iter(stretches.chunk_by(|a, b| a.0 == b.0));
    let sums = detached(py, || {
        context.0.map(&jobs, |job| {
            Ok(Vec::from_iter(job.iter().map(|&(.., at, bytes)| digest::of_bytes(at, bytes))))
        })
    })?;
    let mut found = vec![0u64; spans.len()];
    for (&(_, number, ..), sum) in stretches.iter().zip(sums.into_iter().flatten()) {
        found[number] = found[number].wrapping_add(sum);
    }
    Ok(found)
}

/// Finishes what a device has begun. Each run is the number of its first block, and its count.
#[pyfunction]
pub fn digests_of_block_sums(sums: &[u8], runs: Vec<(usize, usize)>) -> Vec<u64> {
    let mut sums = sums.as_chunks().0.iter().map(|&sum| u64::from_le_bytes(sum));
    let of_run = |(first, count)| digest::of_block_sums(first, sums.by_ref().take(count));
    runs.into_iter().map(of_run).collect()
}

#[pyfunction]
pub fn digest_coefficients() -> Vec<i64> {
    digest::IN_BLOCK.iter().map(|&coefficient| coefficient as i64).collect()
}
