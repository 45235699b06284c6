//! A store in memory with the limits of an object store: no folders, no rename and no append. An
//! upload is invisible until it is finished, and all of its parts but the last have one size.
//!
//! Tests run the engine on it, to show that the engine needs nothing of POSIX.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IoSliceMut, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, SystemTime};

use super::*;
use crate::{Error, lock};

pub const PART_SIZE: u64 = 80 << 10;

type Objects = BTreeMap<PathBuf, (Arc<Vec<u8>>, SystemTime)>;

#[derive(Default)]
struct Bucket {
    objects: Mutex<Objects>,
    changed: Condvar,
    /// The parts of each unfinished upload, by their offsets.
    uploads: Mutex<BTreeMap<PathBuf, BTreeMap<u64, Vec<u8>>>>,
}

#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Bucket>);

/// Its errors have a meaning and no errno.
fn failure(path: &Path, meaning: io::ErrorKind) -> Error {
    Error::io("use it", path, &meaning.into())
}

impl MemoryStore {
    pub fn at(&self, path: impl AsRef<Path>) -> Location {
        Location::new(Arc::new(self.clone()), path.as_ref())
    }

    /// A bucket charges for these until they are aborted.
    pub fn unfinished_uploads(&self) -> usize {
        lock(&self.0.uploads).len()
    }

    fn get(&self, path: &Path) -> Result<(Arc<Vec<u8>>, SystemTime)> {
        let found = lock(&self.0.objects).get(path).cloned();
        found.ok_or_else(|| failure(path, io::ErrorKind::NotFound))
    }

    fn insert(&self, path: &Path, bytes: Arc<Vec<u8>>, mode: PutMode) -> Result<()> {
        let mut objects = lock(&self.0.objects);
        match (mode, objects.get(path)) {
            (PutMode::Create, Some(_)) => return Err(failure(path, io::ErrorKind::AlreadyExists)),
            (PutMode::ReplaceIfUnchanged(expected), old)
                if old.is_none_or(|old| *old.0 != expected) =>
            {
                return Err(Error::changed(path));
            }
            _ => objects.insert(path.to_owned(), (bytes, SystemTime::now())),
        };
        self.0.changed.notify_all();
        Ok(())
    }
}

impl Store for MemoryStore {
    fn id(&self) -> String {
        format!("memory {:p}", Arc::as_ptr(&self.0))
    }

    fn options(&self) -> Options {
        Options::default()
    }

    fn with_options(&self, _: Options) -> Arc<dyn Store> {
        Arc::new(self.clone())
    }

    fn limits(&self, _: &Path) -> Limits {
        Limits {
            mode: IoMode::Buffered,
            request_size: PART_SIZE,
            stream_sizes: (0, 0),
            max_gap: 0,
            bytes_in_flight: Some(8 * PART_SIZE),
            reads_in_flight: 0,
            needs_parts_in_order: false,
            part_unit: PART_SIZE,
            shows_writes_late: false,
            has_folders: false,
        }
    }

    fn can_replace(&self, _: &Path) -> bool {
        true
    }

    fn open(&self, path: &Path, _: IoMode) -> Result<Box<dyn Object>> {
        Ok(Box::new(MemoryObject { path: path.to_owned(), bytes: self.get(path)?.0 }))
    }

    fn stat(&self, path: &Path) -> Result<Stat> {
        self.get(path).map(|(bytes, modified)| Stat { len: bytes.len() as u64, modified })
    }

    fn list(&self, folder: &Path) -> Result<Vec<String>> {
        let objects = lock(&self.0.objects);
        let below = objects.keys().filter_map(|path| path.strip_prefix(folder).ok()?.iter().next());
        let names: BTreeSet<_> = below.map(|name| name.to_string_lossy().into_owned()).collect();
        match (names.is_empty(), objects.contains_key(folder)) {
            (true, true) => Err(failure(folder, io::ErrorKind::NotADirectory)),
            (true, false) => Err(failure(folder, io::ErrorKind::NotFound)),
            (false, _) => Ok(names.into_iter().collect()),
        }
    }

    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        self.get(path).map(drop).or_else(|_| self.list(path).map(drop)).map(|()| path.to_owned())
    }

    fn wait_until_visible(&self, path: &Path, len: u64, timeout: Duration) -> Result<Option<u64>> {
        let size = |objects: &Objects| objects.get(path).map(|(bytes, _)| bytes.len() as u64);
        let is_lacking = |objects: &mut Objects| size(objects) < Some(len);
        let waited = self.0.changed.wait_timeout_while(lock(&self.0.objects), timeout, is_lacking);
        Ok(size(&waited.unwrap().0))
    }

    fn begin_uploads(&self, folder: &Path) -> Result<Box<dyn Uploads>> {
        Ok(Box::new(MemoryUpload { store: self.clone(), path: folder.to_owned() }))
    }

    fn put(&self, path: &Path, bytes: &[u8], mode: PutMode) -> Result<()> {
        self.insert(path, Arc::new(bytes.to_vec()), mode)
    }

    fn share(&self, names: &[NewName]) -> Result<()> {
        names.iter().try_for_each(|(from, to)| self.insert(to, self.get(from)?.0, PutMode::Create))
    }

    fn relocate(&self, names: &[NewName], replace: bool) -> Result<()> {
        let mode = if replace { PutMode::Replace } else { PutMode::Create };
        names.iter().try_for_each(|(from, to)| {
            self.insert(to, self.get(from)?.0, mode)?;
            lock(&self.0.objects).remove(from);
            Ok(())
        })
    }

    fn delete(&self, folder: &Path, names: &[&str], _: Deletion) -> Result<()> {
        names.iter().for_each(|name| drop(lock(&self.0.objects).remove(&folder.join(name))));
        Ok(())
    }

    fn delete_tree(&self, path: &Path) -> Result<()> {
        lock(&self.0.objects).retain(|name, _| !name.starts_with(path));
        Ok(())
    }

    fn delete_empty_folder(&self, folder: &Path) -> Result<()> {
        self.list(folder).map_or(Ok(()), |_| Err(failure(folder, io::ErrorKind::DirectoryNotEmpty)))
    }
}

struct MemoryObject {
    path: PathBuf,
    bytes: Arc<Vec<u8>>,
}

impl Object for MemoryObject {
    fn path(&self) -> &Path {
        &self.path
    }

    fn size(&self) -> Result<u64> {
        Ok(self.bytes.len() as u64)
    }

    fn mode(&self) -> IoMode {
        IoMode::Buffered
    }

    fn read(&self, buffers: &mut [IoSliceMut], offset: u64, end: u64) -> Result<()> {
        let range = self.bytes.get(offset as usize..end as usize);
        let mut range =
            range.ok_or_else(|| Error::ends_early(&self.path, self.bytes.len() as u64, end))?;
        range.read_vectored(buffers).map(drop).during("read it", &self.path)
    }
}

/// An upload, or with the path of a folder, a group of them.
struct MemoryUpload {
    store: MemoryStore,
    path: PathBuf,
}

impl Uploads for MemoryUpload {
    fn create(&self, name: &str) -> Box<dyn Upload> {
        Box::new(Self { store: self.store.clone(), path: self.path.join(name) })
    }

    fn finish(&self, _: bool) -> Result<bool> {
        Ok(true)
    }
}

impl Upload for MemoryUpload {
    fn write_part(&self, offset: u64, pieces: &[&[u8]], _: &mut Scratch) -> Result<()> {
        let mut uploads = lock(&self.store.0.uploads);
        uploads.entry(self.path.clone()).or_default().insert(offset, pieces.concat());
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let parts = lock(&self.store.0.uploads).remove(&self.path).unwrap_or_default();
        let mut bytes = Vec::new();
        for (offset, part) in parts {
            let is_in_place = offset == bytes.len() as u64 && offset.is_multiple_of(PART_SIZE);
            assert!(is_in_place && part.len() as u64 <= PART_SIZE, "a part has the wrong size");
            bytes.extend(part);
        }
        self.store.insert(&self.path, Arc::new(bytes), PutMode::Replace)
    }

    fn abort(&self) {
        lock(&self.store.0.uploads).remove(&self.path);
        lock(&self.store.0.objects).remove(&self.path);
    }
}
