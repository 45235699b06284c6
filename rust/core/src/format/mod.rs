//! Encodes and decodes the file formats, with no I/O. `docs/format.md` describes the bytes.

pub mod checksum;
pub mod config;
mod cursor;
pub mod digest;
mod dtype;
pub mod fingerprint;
pub mod finite;
pub mod frameworks;
pub mod hub;
mod manifest;
pub mod metadata;
pub mod module_names;
pub mod nesting;
pub mod number;
pub mod pickle;
pub mod published;
pub mod record;
pub mod safetensors;
mod safetensors_sums;
pub mod saved;
pub mod schema;
pub mod settings;
pub mod zip;

pub use dtype::DType;
pub use manifest::{
    Body, Entry, FileInfo, Manifest, MemoryFormat, Origin, Properties, Record, TensorInfo,
};

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum FormatError {
    #[error("{0}")]
    Malformed(String),
    /// The input exceeds a stated limit, or uses a feature that this release lacks.
    #[error("{0}")]
    Unsupported(String),
}

/// The longest key, file name or class name. A pickle can refer to one string many times over, so
/// this is what keeps the work on it in proportion to its size.
pub const MAX_NAME: usize = 4096;

pub type Parsed<T> = Result<T, FormatError>;

macro_rules! malformed {
    ($($message:tt)*) => { $crate::format::FormatError::Malformed(format!($($message)*)) };
}
macro_rules! unsupported {
    ($($message:tt)*) => { $crate::format::FormatError::Unsupported(format!($($message)*)) };
}
pub(crate) use {malformed, unsupported};

fn long_name() -> FormatError {
    unsupported!("it has a name longer than the limit of {MAX_NAME} bytes")
}

/// Grows a vector whose size the input decides, so that running out of memory is an error.
#[inline]
fn reserve<T>(items: &mut Vec<T>, more: usize) -> Parsed<()> {
    #[cold]
    fn grow<T>(items: &mut Vec<T>, more: usize) -> Parsed<()> {
        items
            .try_reserve(more)
            .map_err(|_| unsupported!("it needs more memory than is available"))?;
        crate::pages::prefer_huge(items);
        Ok(())
    }
    if more > items.capacity() - items.len() { grow(items, more) } else { Ok(()) }
}
