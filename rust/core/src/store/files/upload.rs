//! The uploads of the file store: files that are written at offsets, synced and closed.

use std::collections::BTreeSet;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use super::FileStore;
use super::handle::Handle;
use super::system::{Access, Medium};
use crate::error::IoContext;
use crate::memory::{PAGE, Scratch};
use crate::store::parent_of;
use crate::store::{IoMode, Object, Store, Upload, Uploads};
use crate::{Result, lock};

/// Further files hold no descriptor between their parts, so there may be any number of uploads.
pub(crate) const MAX_OPEN_FILES: usize = 64;

/// What the uploads of one group have in common.
struct Group {
    store: FileStore,
    folder: PathBuf,
    mode: IoMode,
    is_in_memory: bool,
    /// A bucket mount ends a file when it is closed, so there every unfinished file stays open.
    max_open_files: usize,
    open_files: AtomicUsize,
    /// The directories that have new names.
    changed: Mutex<BTreeSet<PathBuf>>,
    can_sync: AtomicBool,
    /// The file whose permissions the new ones get.
    model: OnceLock<PathBuf>,
}

pub(super) struct FileUploads(Arc<Group>);

impl FileUploads {
    pub fn new(store: &FileStore, folder: &Path) -> Self {
        let limits = store.limits(folder);
        Self(Arc::new(Group {
            store: store.clone(),
            folder: folder.to_owned(),
            mode: limits.mode,
            is_in_memory: store.system.medium(folder) == Medium::Memory,
            max_open_files: if limits.needs_parts_in_order { usize::MAX } else { MAX_OPEN_FILES },
            open_files: AtomicUsize::new(0),
            changed: Mutex::default(),
            can_sync: AtomicBool::new(true),
            model: OnceLock::new(),
        }))
    }
}

impl Uploads for FileUploads {
    fn create(&self, name: &str) -> Box<dyn Upload> {
        let (group, path) = (self.0.clone(), self.0.folder.join(name));
        Box::new(FileUpload { group, path, state: Mutex::default(), turn: Mutex::default() })
    }

    fn inherit_permissions(&self, model: &Path) {
        self.0.model.get_or_init(|| model.to_owned());
    }

    fn finish(&self, stand_alone: bool) -> Result<bool> {
        let Group { store, folder, changed, can_sync, .. } = &*self.0;
        store.sync_directories(lock(changed).iter().map(PathBuf::as_path))?;
        if stand_alone {
            store.sync_ancestors(folder)?;
        }
        Ok(can_sync.load(Relaxed))
    }
}

#[derive(Default)]
struct State {
    /// Whether a file of ours may be at the path.
    is_created: bool,
    kept_open: Option<Arc<Handle>>,
}

/// The first thread to need the file creates it.
struct FileUpload {
    group: Arc<Group>,
    path: PathBuf,
    state: Mutex<State>,
    turn: Mutex<()>,
}

impl FileUpload {
    fn open(&self) -> Result<Arc<Handle>> {
        let Group { store, mode, max_open_files, open_files, .. } = &*self.group;
        let mut state = lock(&self.state);
        if let Some(file) = &state.kept_open {
            return Ok(file.clone());
        }
        let file = Arc::new(match state.is_created {
            true => Handle::open(store, &self.path, Access::Write, *mode)?,
            false => self.create(&mut state)?,
        });
        let one_more = |count| (count < *max_open_files).then_some(count + 1);
        if open_files.fetch_update(Relaxed, Relaxed, one_more).is_ok() {
            state.kept_open = Some(file.clone());
        }
        Ok(file)
    }

    fn create(&self, state: &mut State) -> Result<Handle> {
        let Group { store, folder, mode, changed, .. } = &*self.group;
        let parent = parent_of(&self.path);
        if parent != folder {
            store.create_directory(parent)?;
        }
        let up_to_the_folder = parent.ancestors().take_while(|above| above.starts_with(folder));
        lock(changed).extend(up_to_the_folder.map(Path::to_owned));
        let created = Handle::open(store, &self.path, Access::Create, *mode);
        state.is_created = !created.as_ref().is_err_and(|error| error.is_conflict());
        created.and_then(|file| self.set_permissions(true).map(|()| file))
    }

    fn set_permissions(&self, is_unfinished: bool) -> Result<()> {
        let Some(model) = self.group.model.get() else { return Ok(()) };
        let copied = self.group.store.system.copy_permissions(model, &self.path, is_unfinished);
        copied.during("set its permissions", &self.path)
    }

    fn write(&self, file: Arc<Handle>, buffers: &mut [IoSlice], offset: u64) -> Result<()> {
        // tmpfs takes a file's writes in turn too, but the threads that wait for it keep their cores.
        let _turn = self.group.is_in_memory.then(|| lock(&self.turn));
        file.write_all(buffers, offset)?;
        release(file)
    }

    fn stop_keeping_open(&self) {
        if lock(&self.state).kept_open.take().is_some() {
            self.group.open_files.fetch_sub(1, Relaxed);
        }
    }
}

/// Closes a file, unless it is kept open or another thread is using it.
fn release(file: Arc<Handle>) -> Result<()> {
    Arc::into_inner(file).map_or(Ok(()), Handle::close)
}

impl Upload for FileUpload {
    fn write_part(&self, offset: u64, pieces: &[&[u8]], scratch: &mut Scratch) -> Result<()> {
        let file = self.open()?;
        if file.mode() == IoMode::Direct {
            let len = scratch.gather(pieces).during("get a buffer", &self.path)?.len();
            return self.write_gathered(offset, len, scratch).and_then(|()| release(file));
        }
        let mut buffers: Vec<_> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
        self.write(file, &mut buffers, offset)
    }

    fn sends_a_copy(&self) -> bool {
        self.group.mode == IoMode::Direct && !self.group.store.direct_refused.load(Relaxed)
    }

    fn write_gathered(&self, offset: u64, len: usize, scratch: &mut Scratch) -> Result<()> {
        let file = self.open()?;
        // Only a file's last part ends within a page, which then goes through the page cache.
        let (pages, rest) = scratch.as_ref()[..len].split_at(len - len % PAGE as usize);
        self.write(file, &mut [pages, rest].map(IoSlice::new), offset)
    }

    fn finish(&self) -> Result<()> {
        let file = self.open()?;
        self.stop_keeping_open();
        self.set_permissions(false)?;
        if self.group.store.options.sync && !file.sync()? {
            self.group.can_sync.store(false, Relaxed);
        }
        release(file)
    }

    fn abort(&self) {
        self.stop_keeping_open();
        if std::mem::take(&mut lock(&self.state).is_created) {
            let _ = self.group.store.system.remove(&self.path);
        }
    }
}
