//! The few file operations that the engine needs, so that they can be simulated and made to fail.

mod file;
mod local;
#[cfg(test)]
pub(crate) mod simulated;

use std::io::{self, IoSlice, IoSliceMut};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub use file::DataFile;
pub(crate) use file::zeroed;
pub use local::LocalStorage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Fails if the name is taken.
    Create,
    /// Another handle on a file that we created.
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoMode {
    /// Through the page cache.
    Buffered,
    /// Around it. Every request is aligned to [`PAGE`](crate::memory::PAGE).
    Direct,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    LocalDisk,
    Memory,
    /// Anything else, where what one host wrote may reach another late.
    Remote,
}

#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub len: u64,
    pub modified: SystemTime,
}

/// Each method is about one system call. Retries and fallbacks are in [`DataFile`].
pub trait Storage: Send + Sync {
    /// Opens a regular file; anything else is an error.
    fn open(&self, path: &Path, access: Access, mode: IoMode) -> io::Result<Box<dyn File>>;
    fn stat(&self, path: &Path) -> io::Result<Stat>;
    /// The absolute path of something that exists, with no link in it.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf>;
    /// The names in a directory. One that is not UTF-8 gets replacement characters, and so
    /// cannot be opened.
    fn list(&self, directory: &Path) -> io::Result<Vec<String>>;
    /// With its parents; one that exists is no error.
    fn create_directory(&self, directory: &Path) -> io::Result<()>;
    fn sync_directory(&self, directory: &Path) -> io::Result<()>;
    /// Renames a file or a directory atomically. Unless `replace` is set, it fails if `to` exists.
    fn publish(&self, from: &Path, to: &Path, replace: bool) -> io::Result<()>;
    /// Gives a file a second name, which must be free.
    fn link(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// It must be empty.
    fn remove_directory(&self, directory: &Path) -> io::Result<()>;
    fn medium(&self, directory: &Path) -> Medium;
}

/// Transfers may be short.
pub trait File: Send + Sync {
    fn read_at(&self, buffers: &mut [IoSliceMut], offset: u64) -> io::Result<usize>;
    fn write_at(&self, buffers: &[IoSlice], offset: u64) -> io::Result<usize>;
    fn sync(&self) -> io::Result<()>;
    fn size(&self) -> io::Result<u64>;
}
