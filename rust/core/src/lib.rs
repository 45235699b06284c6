//! Parallel, checksummed, crash-safe I/O for `torch.distributed.checkpoint` directories.
//!
//! [`format`] and [`geometry`] are pure. [`storage`] is the only code that touches a file system.
//! [`engine`] joins them into one write pipeline, one read pipeline and the commit. [`ops`] builds
//! the tools on those: reshard, convert, verify, diff, inspect and clean.

pub mod engine;
mod error;
pub mod format;
pub mod geometry;
pub mod memory;
pub mod ops;
pub mod storage;

pub use error::{Error, ErrorKind, Result};

/// The release that this build is, as recorded in the checkpoints that it writes.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Property tests try the same cases on every run. Finding new ones is the job of `fuzz/`.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(8), ..Config::with_cases(cases) }
}
