//! Whole transfers on top of [`File`]: it retries short and interrupted ones, and uses direct I/O
//! for the requests that are aligned, for as long as the file system takes it.

use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::Errno;

use super::{Access, File, IoMode, Storage};
use crate::error::{IoContext, is_unsupported};
use crate::memory::PAGE;
use crate::{Error, Result};

/// `IOV_MAX` on Linux and macOS.
const MAX_BUFFERS: usize = 1024;

pub struct DataFile {
    path: PathBuf,
    buffered: Box<dyn File>,
    direct: Option<Box<dyn File>>,
    /// Shared by the files of one operation, so that one refusal settles it for all.
    use_direct: Arc<AtomicBool>,
}

impl DataFile {
    pub fn buffered(storage: &dyn Storage, path: &Path, access: Access) -> Result<Self> {
        Self::open(storage, path, access, &Arc::default())
    }

    pub fn open(
        storage: &dyn Storage,
        path: &Path,
        access: Access,
        use_direct: &Arc<AtomicBool>,
    ) -> Result<Self> {
        let (action, again) = match access {
            Access::Read => ("open it", Access::Read),
            Access::Create | Access::Write => ("create it", Access::Write),
        };
        let buffered = storage.open(path, access, IoMode::Buffered).during(action, path)?;
        let wanted = use_direct.load(Relaxed);
        let direct = wanted.then(|| storage.open(path, again, IoMode::Direct).ok()).flatten();
        if direct.is_none() {
            use_direct.store(false, Relaxed);
        }
        Ok(Self { path: path.to_owned(), buffered, direct, use_direct: use_direct.clone() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_direct(&self) -> bool {
        self.direct.is_some() && self.use_direct.load(Relaxed)
    }

    pub fn size(&self) -> Result<u64> {
        self.buffered.size().during("get its size", &self.path)
    }

    /// Returns false if the file system cannot sync.
    pub fn sync(&self) -> Result<bool> {
        match self.buffered.sync() {
            Err(error) if is_unsupported(&error) => Ok(false),
            outcome => outcome.map(|()| true).during("sync it", &self.path),
        }
    }

    pub fn write_all(&self, mut buffers: &mut [IoSlice], mut offset: u64) -> Result<()> {
        IoSlice::advance_slices(&mut buffers, 0);
        while !buffers.is_empty() {
            let (file, count, mode) = self.route(buffers, offset);
            let written = self.settle(file.write_at(&buffers[..count], offset), mode);
            match written.map_err(|cause| Error::write(&self.path, &cause))? {
                Some(0) => return Err(Error::write(&self.path, &Errno::NOSPC.into())),
                Some(written) => {
                    IoSlice::advance_slices(&mut buffers, written);
                    offset += written as u64;
                }
                None => {}
            }
        }
        Ok(())
    }

    /// Reads from `offset` up to at least `end`. The buffers may go on past the end of the file.
    pub fn read_to(&self, mut buffers: &mut [IoSliceMut], mut offset: u64, end: u64) -> Result<()> {
        IoSliceMut::advance_slices(&mut buffers, 0);
        while offset < end {
            let (file, count, mode) = self.route(buffers, offset);
            let read = self.settle(file.read_at(&mut buffers[..count], offset), mode);
            match read.during("read it", &self.path)? {
                Some(0) => {
                    let problem = format!("it ends at byte {offset}, and needs {end}");
                    return Err(Error::incomplete(&self.path, problem));
                }
                Some(read) => {
                    IoSliceMut::advance_slices(&mut buffers, read);
                    offset += read as u64;
                }
                None => {}
            }
        }
        Ok(())
    }

    pub fn read_vec(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = zeroed(len, &self.path)?;
        self.read_to(&mut [IoSliceMut::new(&mut bytes)], offset, offset + len)?;
        Ok(bytes)
    }

    /// The handle for the next request, and how many of the buffers it takes.
    fn route(
        &self,
        buffers: &[impl Deref<Target = [u8]>],
        offset: u64,
    ) -> (&dyn File, usize, IoMode) {
        let buffers = &buffers[..buffers.len().min(MAX_BUFFERS)];
        if let Some(direct) = self.direct.as_ref().filter(|_| self.is_direct()) {
            let is_aligned = |buffer: &[u8]| {
                (buffer.as_ptr().addr() as u64 | buffer.len() as u64 | offset).is_multiple_of(PAGE)
            };
            let aligned = buffers.iter().take_while(|buffer| is_aligned(buffer)).count();
            if aligned > 0 {
                return (&**direct, aligned, IoMode::Direct);
            }
        }
        (&*self.buffered, buffers.len(), IoMode::Buffered)
    }

    /// `None` means: try again.
    fn settle(&self, outcome: io::Result<usize>, mode: IoMode) -> io::Result<Option<usize>> {
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(None),
            Err(error) if mode == IoMode::Direct && is_unsupported(&error) => {
                self.use_direct.store(false, Relaxed);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}

/// A buffer whose size a file decides, so that running out of memory is an error.
pub(crate) fn zeroed(len: u64, path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let len = usize::try_from(len).ok().filter(|&len| bytes.try_reserve_exact(len).is_ok());
    bytes.resize(len.ok_or(Errno::NOMEM.into()).during("hold it in memory", path)?, 0);
    Ok(bytes)
}
