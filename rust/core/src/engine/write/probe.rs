//! What the writer finds out about an array in passing, while the CPU's cache holds its bytes.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::format::{DType, digest, finite};

/// Its findings are complete once the writer has dropped all of the array's pieces.
pub struct Probe {
    digest: Option<AtomicU64>,
    is_live: bool,
    floats: Option<&'static DType>,
    has_non_finite: AtomicBool,
}

impl Probe {
    /// An array that `may_change` is written from a copy, so that its checksums and its digest are
    /// those of the bytes in the file. The writer makes one, unless the pieces `are_copies` already.
    /// With a dtype, the array is searched for NaNs and infinities.
    pub fn new(may_change: bool, are_copies: bool, floats: Option<&'static DType>) -> Self {
        let (digest, is_live) = (may_change.then(AtomicU64::default), may_change && !are_copies);
        Self { digest, is_live, floats, has_non_finite: false.into() }
    }

    /// Of the bytes that were written, if the array may change.
    pub fn digest(&self) -> Option<u64> {
        self.digest.as_ref().map(|digest| digest.load(Relaxed))
    }

    pub fn has_non_finite(&self) -> bool {
        self.has_non_finite.load(Relaxed)
    }

    pub(super) fn needs_a_copy(&self) -> bool {
        self.is_live
    }

    /// Takes the bytes that start at `at` in the array. They are whole elements, since a payload
    /// starts at a multiple of 64 in its file, and segments end at pages.
    pub(super) fn add(&self, at: u64, bytes: &[u8]) {
        if let Some(sum) = &self.digest {
            sum.fetch_add(digest::of_bytes(at as usize, bytes), Relaxed);
        }
        if self.floats.is_some_and(|dtype| !finite::is_finite(dtype, bytes)) {
            self.has_non_finite.store(true, Relaxed);
        }
    }
}
