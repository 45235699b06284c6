//! Parallel, checksummed, crash-safe I/O for `torch.distributed.checkpoint` directories.
//!
//! Each module uses only those before it. [`geometry`] and [`format`] do no I/O. [`store`] is the
//! only code that touches storage. [`engine`] has the write pipeline, the read pipeline and the
//! commit. [`catalog`] keeps the checkpoints of a run. [`ops`] has the tools, and the readers of
//! other formats. `docs/architecture.md` describes how they work together.

pub mod catalog;
pub mod engine;
mod error;
pub mod format;
pub mod geometry;
pub mod interrupt;
pub mod memory;
pub mod ops;
mod pages;
mod simd;
mod size;
pub mod store;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use error::{Error, ErrorKind, Result};

/// The release that this build is, as recorded in the checkpoints that it writes.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Ignores poisoning, since a panic on another thread fails the whole operation anyway.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Property tests try the same cases on every run. Finding new ones is the job of `fuzz/`.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(8), ..Config::with_cases(cases) }
}
