//! The store of a mounted file system. Syncs, renames, links and direct I/O occur only here.

mod handle;
mod local;
mod lock;
mod node;
mod put;
#[cfg(test)]
pub(crate) mod simulated;
pub(crate) mod system;
mod upload;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::parent_of;
use super::{Deletion, IoMode, Limits, NewName, Object, Options, PutMode, Stat, Store, Uploads};
use crate::error::{IoContext, is_unsupported};
use crate::memory::PAGE;
use crate::{Error, Result};
use handle::Handle;
use local::LocalFileSystem;
pub(crate) use node::{claim_private_folder, free_bytes};
use system::{Access, FileSystem, Medium};
use upload::FileUploads;
#[cfg(test)]
pub(crate) use upload::MAX_OPEN_FILES;

/// Direct reads that keep a local disk busy while some threads check and copy what they have read.
const DIRECT_READS: usize = 16;
/// It spans the zip headers and the padding between two payloads.
const MAX_GAP: u64 = 16 << 10;
const STREAM_SIZE: u64 = 16 << 20;
const COPY_PART_SIZE: u64 = 4 << 20;

#[derive(Clone)]
pub(crate) struct FileStore {
    system: Arc<dyn FileSystem>,
    options: Options,
    /// Set by the first refusal of direct I/O, so that no other file has to try.
    direct_refused: Arc<AtomicBool>,
}

impl FileStore {
    pub fn local(options: Options) -> Self {
        Self::on(Arc::new(LocalFileSystem), options)
    }

    pub fn on(system: Arc<dyn FileSystem>, options: Options) -> Self {
        Self { system, options, direct_refused: Arc::default() }
    }

    /// The error of a failed call, which names the dangling link if one is the cause.
    fn failure(&self, action: &str, path: &Path, cause: &io::Error) -> Error {
        use io::ErrorKind::{AlreadyExists, NotFound};
        let dangling = |link: &Path| {
            let target = self.system.link_target(link)?;
            let is_dangling = self.system.resolve(link).is_err_and(|e| e.kind() == NotFound);
            is_dangling.then(|| Error::dangling_link(path, link, &target))
        };
        // Creating a directory in place of a dangling link reports that the name is taken.
        let suspects =
            path.ancestors().filter(|_| matches!(cause.kind(), NotFound | AlreadyExists));
        suspects.filter_map(dangling).next().unwrap_or_else(|| Error::io(action, path, cause))
    }

    fn create_directory(&self, directory: &Path) -> Result<()> {
        let created = self.system.create_directory(directory);
        created.map_err(|cause| self.failure("create it", directory, &cause))
    }

    /// Makes the names in each directory durable, if the file system can.
    fn sync_directories<'p>(&self, directories: impl IntoIterator<Item = &'p Path>) -> Result<()> {
        let distinct: BTreeSet<_> = directories.into_iter().filter(|_| self.options.sync).collect();
        distinct.into_iter().try_for_each(|directory| match self.system.sync_directory(directory) {
            Err(error) if is_unsupported(&error) => Ok(()),
            outcome => outcome.during("sync it", directory),
        })
    }

    /// Makes the path to a directory durable, whichever process created it, and whenever.
    fn sync_ancestors(&self, directory: &Path) -> Result<()> {
        let absolute = std::path::absolute(directory).during("find it", directory)?;
        absolute.ancestors().skip(1).try_for_each(|ancestor| {
            match self.sync_directories([ancestor]) {
                // A directory that we may not open or change is not one that we created.
                Err(error) if error.is_forbidden() => Ok(()),
                outcome => outcome,
            }
        })
    }

    /// Gives each file its new name by `add`, and makes the new names durable.
    fn add_names(&self, names: &[NewName], add: impl Fn(&Path, &Path) -> Result<()>) -> Result<()> {
        let mut changed = BTreeSet::new();
        for (from, to) in names {
            let (old_folder, mut folder) = (parent_of(from), parent_of(to));
            if changed.insert(folder) && folder != old_folder {
                self.create_directory(folder)?;
                // The folders from here up to one that holds the old name may be new.
                while !old_folder.starts_with(folder) && folder != parent_of(folder) {
                    folder = parent_of(folder);
                    changed.insert(folder);
                }
            }
            add(from, to)?;
        }
        self.sync_directories(changed)
    }

    /// Moves a file to a free name with no rename. Any other move fails with `no_rename`.
    fn move_by_copy(&self, from: &Path, to: &Path, no_rename: Error) -> Result<()> {
        let source =
            self.open(from, IoMode::Buffered).ok().filter(|_| self.system.stat(to).is_err());
        let source = source.ok_or(no_rename)?;
        let uploads = FileUploads::new(self, parent_of(to));
        let upload = uploads.create(&to.file_name().unwrap_or_default().to_string_lossy());
        let copied = super::copy_parts(&*source, &*upload, COPY_PART_SIZE);
        copied.and_then(|()| upload.finish()).inspect_err(|_| upload.abort())?;
        self.sync_directories([parent_of(to)])?;
        self.system.remove(from).during("remove it", from)
    }

    /// Opening a file refreshes the size that NFS has cached, as a stat would not.
    fn fresh_size(&self, path: &Path) -> Result<Option<u64>> {
        match self.open(path, IoMode::Buffered) {
            Err(error) if error.is_not_found() => Ok(None),
            opened => opened?.size().map(Some),
        }
    }
}

impl Store for FileStore {
    fn id(&self) -> String {
        "files".to_owned()
    }

    fn options(&self) -> Options {
        self.options
    }

    fn with_options(&self, options: Options) -> Arc<dyn Store> {
        Arc::new(Self::on(self.system.clone(), options))
    }

    fn limits(&self, folder: &Path) -> Limits {
        let medium = self.system.medium(folder);
        // With no sync to wait for, no write is faster than one to the page cache.
        let by_default = medium == Medium::LocalDisk && self.options.sync;
        let wanted = self.options.mode.map_or(by_default, |mode| mode == IoMode::Direct);
        // A device wants large requests. A copy to or from the page cache wants small ones, so
        // that the bytes are still in the CPU's cache when they are checksummed.
        let (mode, request_size, reads_in_flight) = match self.direct_refused.load(Relaxed) {
            // A bucket mount takes one descriptor for a file, and direct I/O needs two.
            false if wanted && medium != Medium::Mount => (IoMode::Direct, 4 << 20, DIRECT_READS),
            _ => (IoMode::Buffered, 1 << 20, 1),
        };
        let stream_sizes = match (mode, medium) {
            (IoMode::Direct, _) | (_, Medium::Memory) => (0, 0),
            (_, Medium::LocalDisk) => (STREAM_SIZE, STREAM_SIZE),
            // Readahead alone may not cover a network's latency, so no thread stays idle.
            (_, Medium::Mount | Medium::Remote) => (0, STREAM_SIZE),
        };
        Limits {
            mode,
            request_size,
            stream_sizes,
            max_gap: MAX_GAP,
            bytes_in_flight: None,
            reads_in_flight,
            part_unit: PAGE,
            needs_parts_in_order: medium == Medium::Mount,
            shows_writes_late: matches!(medium, Medium::Mount | Medium::Remote),
            has_folders: medium != Medium::Mount,
        }
    }

    fn can_replace(&self, folder: &Path) -> bool {
        put::can_replace(self, folder)
    }

    fn open(&self, path: &Path, mode: IoMode) -> Result<Box<dyn Object>> {
        Ok(Box::new(Handle::open(self, path, Access::Read, mode)?))
    }

    fn stat(&self, path: &Path) -> Result<Stat> {
        self.system.stat(path).map_err(|cause| self.failure("open it", path, &cause))
    }

    fn list(&self, folder: &Path) -> Result<Vec<String>> {
        self.system.list(folder).map_err(|cause| self.failure("open it", folder, &cause))
    }

    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        self.system.resolve(path).map_err(|cause| self.failure("open it", path, &cause))
    }

    fn wait_until_visible(&self, path: &Path, len: u64, timeout: Duration) -> Result<Option<u64>> {
        super::look_until(len, timeout, |has_looked| {
            // A listing makes NFS forget that it found no such name a moment ago.
            let _ = has_looked.then(|| self.system.list(parent_of(path)));
            self.fresh_size(path)
        })
    }

    fn begin_uploads(&self, folder: &Path) -> Result<Box<dyn Uploads>> {
        self.create_directory(folder)?;
        Ok(Box::new(FileUploads::new(self, folder)))
    }

    fn put(&self, path: &Path, bytes: &[u8], mode: PutMode) -> Result<()> {
        put::put(self, path, bytes, mode)
    }

    fn share(&self, names: &[NewName]) -> Result<()> {
        self.add_names(names, |from, to| {
            self.system.link(from, to).map_err(|cause| Error::link(to, &cause))?;
            self.system.touch(to).during("set its time", to)
        })
    }

    fn copy_permissions(&self, model: &Path, to: &Path) -> Result<()> {
        self.system.copy_permissions(model, to, false).during("set its permissions", to)
    }

    fn relocate(&self, names: &[NewName], replace: bool) -> Result<()> {
        self.add_names(names, |from, to| {
            match self.system.rename(from, to, replace).map_err(|cause| Error::rename(to, &cause)) {
                Err(error) if error.is_unsupported() => self.move_by_copy(from, to, error),
                outcome => outcome,
            }
        })
    }

    fn delete(&self, folder: &Path, names: &[&str], deletion: Deletion) -> Result<()> {
        for path in names.iter().map(|name| folder.join(name)) {
            match self.system.remove(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                outcome => outcome.during("remove it", &path)?,
            }
        }
        match self.sync_directories((deletion == Deletion::Durable).then_some(folder)) {
            Err(error) if error.is_not_found() => Ok(()),
            outcome => outcome,
        }
    }

    fn delete_tree(&self, path: &Path) -> Result<()> {
        use io::ErrorKind::{IsADirectory, NotFound, PermissionDenied};
        // What unlinking a directory reports.
        let directory = if cfg!(target_os = "linux") { IsADirectory } else { PermissionDenied };
        match self.system.remove(path) {
            Err(error) if error.kind() == NotFound => Ok(()),
            Err(error) if error.kind() == directory => {
                self.list(path)?.iter().try_for_each(|name| self.delete_tree(&path.join(name)))?;
                self.delete_empty_folder(path)
            }
            outcome => outcome.during("remove it", path),
        }
    }

    fn delete_empty_folder(&self, folder: &Path) -> Result<()> {
        match self.system.remove_directory(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome.during("remove it", folder),
        }
    }
}
