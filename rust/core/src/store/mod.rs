//! Where checkpoints are kept. A [`Location`] is a path in a [`Store`], and a store offers what a
//! checkpoint needs. It is not a file system: it has no append, and it need not have renames or
//! folders. `conformance.rs` tests each guarantee below against every implementation.
//!
//! An *object* is a named sequence of bytes, which never changes once it is whole. A *folder* is a
//! prefix of names. A change is *durable* if it survives a power cut; a store that was opened with
//! [`Options::sync`] off promises that of no change.

#[cfg(test)]
mod conformance;
pub(crate) mod files;
mod location;
#[cfg(test)]
pub(crate) mod memory;
mod objects;
mod paths;
mod scattered;

use std::collections::HashMap;
use std::io::IoSliceMut;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

pub use location::Location;
pub use objects::{
    Keys, Libraries, Server, ServerQuery, StorageOptions, is_credential, set_libraries,
};
pub use scattered::{Peers, Placed};

use crate::Result;
use crate::error::IoContext;
use crate::memory::{Scratch, zeroed};

/// The number of hex digits in a [`token`].
pub(crate) const TOKEN_LEN: usize = 16;

/// 64 random bits, so that no two writers choose the same name.
pub fn token() -> Result<String> {
    let bits = getrandom::u64().map_err(|cause| std::io::Error::other(cause.to_string()));
    Ok(format!("{:0TOKEN_LEN$x}", bits.during("get random bytes", Path::new(""))?))
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}

/// How a store is to be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// `None` lets the store choose.
    pub mode: Option<IoMode>,
    /// Whether changes are made durable.
    pub sync: bool,
    /// How many processes work in the folder at once, and so share an object store's rates.
    pub ranks: u32,
    /// About how many bytes will be written. It fixes the size of an object store's parts.
    pub planned_bytes: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self { mode: None, sync: true, ranks: 1, planned_bytes: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoMode {
    /// Through the host's page cache.
    Buffered,
    /// Around the cache. Requests are widened to whole pages, and get no read-ahead.
    Direct,
}

/// How a store must be used, and how it is best used, for the objects of one folder.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The mode of uploads, and the best one for reading many bytes.
    pub mode: IoMode,
    /// The size of request that gives the best speed.
    pub request_size: u64,
    /// The least and the most of a file that one thread should read in order. A kernel reads ahead
    /// only of a reader that does, so threads that take turns would each wait for every request.
    pub stream_sizes: (u64, u64),
    /// Reading across a gap of this size costs less than another request.
    pub max_gap: u64,
    /// For a store that is reached by requests over a network, how much of them one process may have
    /// under way. Each takes long, and its bytes may be damaged on their way.
    pub bytes_in_flight: Option<u64>,
    /// How many reads a node needs in flight to keep the store busy.
    pub reads_in_flight: usize,
    /// Every part of an upload but the last must have a multiple of this many bytes.
    pub part_unit: u64,
    /// Whether an upload's parts must come one at a time, from the first to the last.
    pub needs_parts_in_order: bool,
    /// Whether an object that another host has finished may take a while to be visible here.
    pub shows_writes_late: bool,
    /// Whether a folder exists apart from its objects, and so can be empty and can be moved.
    pub has_folders: bool,
}

impl Limits {
    pub fn is_by_requests(&self) -> bool {
        self.bytes_in_flight.is_some()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub len: u64,
    /// By the store's clock, which need not be this host's.
    pub modified: SystemTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PutMode<'a> {
    /// The name must be free. Of several writers that race, one succeeds.
    Create,
    /// The name may be taken. Of several writers that race, the last wins.
    Replace,
    /// The object must hold these bytes. Of several writers that race in this mode, one succeeds,
    /// except on a file system that has no locks.
    ReplaceIfUnchanged(&'a [u8]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletion {
    /// It makes every earlier change to the folder's names durable too, even one that failed.
    Durable,
    /// The object may be back after a power cut. This is cheaper, and suits what nothing refers to.
    Lazy,
}

/// An existing name, and a new one for the same object.
pub type NewName = (PathBuf, PathBuf);

/// Errors are told apart by meaning, as with [`crate::Error::is_not_found`], and not by errno.
pub trait Store: Send + Sync {
    /// Equal for two stores in which the same path means the same object.
    fn id(&self) -> String;

    fn options(&self) -> Options;

    /// The same store, used in another way.
    fn with_options(&self, options: Options) -> Arc<dyn Store>;

    /// The path that means the same whatever becomes of the working directory.
    fn absolute(&self, path: &Path) -> Result<PathBuf> {
        std::path::absolute(path).during("find it", path)
    }

    fn limits(&self, folder: &Path) -> Limits;

    /// Whether a put or a move can replace an object of this folder. If not, trying is an error that
    /// [is unsupported](crate::Error). It may find out by trying.
    fn can_replace(&self, folder: &Path) -> bool;

    /// Opens an object for reads of ranges. If it is replaced or deleted meanwhile, a read gives
    /// the old bytes or fails. `mode` is a preference.
    fn open(&self, path: &Path, mode: IoMode) -> Result<Box<dyn Object>>;

    /// As [`Self::open`], but an object that does not exist may fail only when it is read.
    fn open_lazily(&self, path: &Path, mode: IoMode) -> Result<Box<dyn Object>> {
        self.open(path, mode)
    }

    /// The answer may come from a cache if the store [shows writes late](Limits).
    fn stat(&self, path: &Path) -> Result<Stat>;

    /// The names of the objects and folders directly in a folder, in any order. The listing is
    /// fresh, and whatever it shows can then be opened. A name that is not UTF-8 gets replacement
    /// characters, and so cannot be opened.
    ///
    /// A folder with nothing in it is listed as empty, or is not found. An object is not a folder.
    fn list(&self, folder: &Path) -> Result<Vec<String>>;

    /// The sizes of the objects directly in a folder, if a listing gives them for free.
    fn sizes_in(&self, _folder: &Path) -> Option<HashMap<String, u64>> {
        None
    }

    /// The one path that all aliases of an existing object or folder stand for.
    fn resolve(&self, path: &Path) -> Result<PathBuf>;

    /// Waits until an object has at least `len` bytes, and returns the size that it last saw. With
    /// no timeout it looks once.
    fn wait_until_visible(&self, path: &Path, len: u64, timeout: Duration) -> Result<Option<u64>>;

    /// Starts a group of new objects in a folder.
    fn begin_uploads(&self, folder: &Path) -> Result<Box<dyn Uploads>>;

    /// Writes a small object atomically and durably: at every moment the name has all the old bytes
    /// or all the new. It keeps the old object's permissions. If `mode` forbids the write, the
    /// error [is a conflict](crate::Error).
    ///
    /// After an error the object is as it was, unless the error is [in doubt](crate::Error). A
    /// crash may leave a temporary object, named `.metadata.{token}.tmp`, in the same folder.
    ///
    /// A file system with no rename writes a new object in place. A bucket mount shows it only once
    /// it is closed, but a crash may close it early.
    fn put(&self, path: &Path, bytes: &[u8], mode: PutMode) -> Result<()>;

    /// Durably gives each object a second name, which must be free, with no transfer through this
    /// host. Either name can then be deleted alone. The object is as young as its new name, so that a
    /// purge of old files spares it. The error of a store that cannot do this
    /// [is unsupported](crate::Error).
    fn share(&self, names: &[NewName]) -> Result<()>;

    /// Lets those use an object who may use `model`, if that exists, and nobody else. It does
    /// nothing in a store whose objects have no permissions of their own.
    fn copy_permissions(&self, _model: &Path, _to: &Path) -> Result<()> {
        Ok(())
    }

    /// Durably moves each object, in turn, to a new name, which must be free unless `replace` is
    /// set. It appears there whole, and a crash may leave it under both names.
    ///
    /// A store that [has folders](Limits) also moves a whole folder, atomically.
    fn relocate(&self, names: &[NewName], replace: bool) -> Result<()>;

    /// Deletes objects of a folder. One that does not exist is no error. Of an alias, only the
    /// alias goes.
    fn delete(&self, folder: &Path, names: &[&str], deletion: Deletion) -> Result<()>;

    /// Lazily deletes an object, or a folder with all that is in it. It follows no alias.
    fn delete_tree(&self, path: &Path) -> Result<()>;

    /// Lazily deletes a folder that must be empty.
    fn delete_empty_folder(&self, folder: &Path) -> Result<()>;
}

/// An opened object. Any number of threads may read it at once.
pub trait Object: Send + Sync {
    fn path(&self) -> &Path;

    fn size(&self) -> Result<u64>;

    /// The mode of its next read. A direct one is fastest if it is aligned to pages.
    fn mode(&self) -> IoMode;

    /// Fills the buffers from `offset` up to at least `end`; they may reach past the object's end.
    /// An object that ends before `end` is incomplete.
    fn read(&self, buffers: &mut [IoSliceMut], offset: u64, end: u64) -> Result<()>;

    fn read_vec(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = zeroed(len, self.path())?;
        self.read(&mut [IoSliceMut::new(&mut bytes)], offset, offset + len)?;
        Ok(bytes)
    }
}

/// The objects that one writer adds to a folder.
pub trait Uploads: Send + Sync {
    /// The name is relative to the folder, and must be the caller's alone. This does no I/O.
    fn create(&self, name: &str) -> Box<dyn Upload>;

    /// Each new object gets [the permissions of](Store::copy_permissions) `model` before any bytes.
    fn inherit_permissions(&self, _model: &Path) {}

    /// Makes the finished uploads durable. Unless they `stand_alone`, they need to be so only once
    /// a later [`Store::put`] into the folder has succeeded, on any host.
    ///
    /// Returns false if durability was asked for and the store cannot give it.
    fn finish(&self, stand_alone: bool) -> Result<bool>;
}

/// One new object. It must end in `finish` or `abort`; until then it may or may not be visible.
pub trait Upload: Send + Sync {
    /// Writes one part, which is the pieces end to end. Unless the store [needs them in
    /// order](Limits), parts may come in any order and from any number of threads.
    /// The store may use `scratch`, and is done with both when it returns.
    fn write_part(&self, offset: u64, pieces: &[&[u8]], scratch: &mut Scratch) -> Result<()>;

    /// Whether [`Self::write_part`] copies the pieces into `scratch`, as direct I/O and a request do.
    fn sends_a_copy(&self) -> bool {
        false
    }

    /// Writes a part that the caller has copied to the first `len` bytes of `scratch`.
    fn write_gathered(&self, offset: u64, len: usize, scratch: &mut Scratch) -> Result<()> {
        self.write_part(offset, &[&scratch.as_ref()[..len]], &mut Scratch::default())
    }

    /// Ends the upload, after all of its parts. Every failure of a write is reported by now.
    fn finish(&self) -> Result<()>;

    /// Deletes all that was written, finished or not. What it cannot delete costs only space.
    fn abort(&self);
}

/// Implements [`Store::wait_until_visible`]. `look` is told whether it has looked before.
fn look_until(
    len: u64,
    timeout: Duration,
    look: impl Fn(bool) -> Result<Option<u64>>,
) -> Result<Option<u64>> {
    let (started, mut size) = (Instant::now(), look(false)?);
    let mut may_look_again = !timeout.is_zero();
    while size < Some(len) && may_look_again {
        let pause = Duration::from_millis(5).max(started.elapsed() / 4);
        std::thread::sleep(pause.min(timeout));
        size = look(true)?;
        may_look_again = started.elapsed() < timeout;
    }
    Ok(size)
}

/// Copies an object through this host, for a store that cannot move it.
fn copy_parts(source: &dyn Object, upload: &dyn Upload, part_size: u64) -> Result<()> {
    let (size, mut scratch) = (source.size()?, Scratch::default());
    (0..size).step_by(part_size as usize).try_for_each(|offset| {
        let len = part_size.min(size - offset);
        let part = scratch.get(len as usize).during("get a buffer", source.path())?;
        source.read(&mut [IoSliceMut::new(part)], offset, offset + len)?;
        upload.write_gathered(offset, len as usize, &mut scratch)
    })
}
