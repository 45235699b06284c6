//! Counts the writes of the whole process, so that a deadline can tell a slow save from a hung one.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static WRITES: AtomicU64 = AtomicU64::new(0);

/// Grows whenever a store has taken a part of a file, or has finished a file.
pub fn completed_writes() -> u64 {
    WRITES.load(Relaxed)
}

pub(super) fn count_write() {
    WRITES.fetch_add(1, Relaxed);
}
