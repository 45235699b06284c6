//! The atomic put of the file store: a temporary file, a sync, a rename and another sync.

use std::io::IoSlice;
use std::path::Path;

use super::FileStore;
use super::handle::Handle;
use super::system::Access;
use crate::store::location::parent_of;
use crate::store::{IoMode, Object, PutMode, token};
use crate::{Error, Result};

pub(super) fn put(store: &FileStore, path: &Path, bytes: &[u8], mode: PutMode) -> Result<()> {
    let folder = parent_of(path);
    store.create_directory(folder)?;
    let is_new = store.system.stat(path).is_err();
    // An earlier put of this name made the path to it durable.
    if is_new {
        store.sync_ancestors(folder)?;
    }
    if is_new && bytes.is_empty() && mode == PutMode::Replace {
        // An empty file is whole from the start. A marker so leaves no temporary file in a crash.
        match Handle::open(store, path, Access::Create, IoMode::Buffered) {
            Err(error) if error.is_conflict() => by_rename(store, path, bytes, mode)?,
            created => created.and_then(Handle::close).map_err(Error::in_doubt)?,
        }
    } else {
        by_rename(store, path, bytes, mode)?;
    }
    store.sync_directories([folder]).map_err(Error::in_doubt)
}

fn by_rename(store: &FileStore, path: &Path, bytes: &[u8], mode: PutMode) -> Result<()> {
    let temporary = &parent_of(path).join(format!(".metadata.{}.tmp", token()?));
    let publish = || {
        write(store, temporary, bytes)?;
        let _lock = match mode {
            PutMode::ReplaceIfUnchanged(expected) => Some(lock_unchanged(store, path, expected)?),
            _ => None,
        };
        store.system.rename(temporary, path, mode != PutMode::Create).map_err(|cause| {
            let error = Error::rename(temporary, &cause);
            // Over a network, a rename can report failure and yet have happened.
            if store.system.stat(temporary).is_ok() { error } else { error.in_doubt() }
        })
    };
    publish().inspect_err(|_| drop(store.system.remove(temporary)))
}

fn write(store: &FileStore, path: &Path, bytes: &[u8]) -> Result<()> {
    let file = Handle::open(store, path, Access::Create, IoMode::Buffered)?;
    file.write_all(&mut [IoSlice::new(bytes)], 0)?;
    if store.options.sync {
        file.sync()?;
    }
    file.close()
}

/// Locks the file at `path` until the result is dropped, if it holds the expected bytes.
fn lock_unchanged(store: &FileStore, path: &Path, expected: &[u8]) -> Result<Handle> {
    let locked = match Handle::open(store, path, Access::Write, IoMode::Buffered) {
        Err(error) if error.is_not_found() => return Err(Error::changed(path)),
        opened => opened?,
    };
    locked.lock_if_possible()?;
    // Opened again, since whoever held the lock may have put another file at this path.
    let present = Handle::open(store, path, Access::Read, IoMode::Buffered)?;
    let len = expected.len() as u64;
    if present.size()? == len && present.read_vec(0, len)? == expected {
        return Ok(locked);
    }
    Err(Error::changed(path))
}
