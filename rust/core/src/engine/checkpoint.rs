//! An opened checkpoint, and the checks that come before any tensor is touched.

use std::io::{self, IoSliceMut};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::context::{POLL, lock};
use super::{Context, names, rank_local};
use crate::error::IoContext;
use crate::format::{Body, Entry, Manifest, TensorInfo, checksum, metadata};
use crate::geometry::{Coverage, volume};
use crate::memory::Scratch;
use crate::storage::{Access, DataFile, IoMode, Medium};
use crate::{Error, ErrorKind, Result};

/// A large metadata file is read in pieces of this size, in parallel.
const PIECE: usize = 8 << 20;

/// How long after opening a checkpoint on a network file system its files may take to appear.
/// Short, since the coordinator has seen them all, and most often they are really gone.
const PATIENCE: Duration = Duration::from_secs(2);

const REPLACED: &str = "If another job has just saved to this path, load again. \
    Otherwise finish copying the checkpoint, or gather it from every node";

pub struct Checkpoint {
    pub directory: PathBuf,
    pub manifest: Manifest,
    /// Equal for two processes that opened the same save.
    pub fingerprint: String,
    /// The number of parts, if it was saved with `use_collectives=False`.
    pub local_ranks: Option<usize>,
    opened: Instant,
}

impl Checkpoint {
    /// Where the ranks of a rank-local save each stored their own copy of a key, that of
    /// `own_rank` is used.
    pub fn open(context: &Context, directory: &Path, own_rank: u32) -> Result<Self> {
        let (mut whole, mut ranks) = (read_part(context, directory, None)?, Vec::new());
        if whole.is_none() {
            // Listing makes NFS forget that it found no such name a moment ago.
            ranks =
                names::local_ranks(&context.storage.list(directory).during("open it", directory)?);
            whole = read_part(context, directory, None)?;
        }
        let (manifest, fingerprint, local_ranks) = match whole {
            Some((manifest, fingerprint)) => (manifest, fingerprint, None),
            None => {
                let (manifest, fingerprint) =
                    rank_local::open(context, directory, &ranks, own_rank)?;
                (manifest, fingerprint, Some(ranks.len()))
            }
        };
        let save_id = manifest.origin.as_ref().map_or("stock", |origin| &origin.save_id);
        let fingerprint = format!("{save_id}/{fingerprint:08x}");
        Ok(Self { fingerprint, local_ranks, ..Self::of(directory.to_owned(), manifest) })
    }

    /// Of a manifest that came from elsewhere: another format, or one rank's part.
    pub(crate) fn of(directory: PathBuf, manifest: Manifest) -> Self {
        let (fingerprint, opened) = (String::new(), Instant::now());
        Self { directory, manifest, fingerprint, local_ranks: None, opened }
    }

    pub fn file_path(&self, file: u32) -> PathBuf {
        self.directory.join(&self.manifest.files()[file as usize].name)
    }

    /// Blames a row's file and key.
    pub(crate) fn damage(&self, row: usize, problem: impl std::fmt::Display) -> Error {
        let path = self.file_path(self.manifest.record(row).file);
        Error::corrupt(&path, problem).for_key(&self.manifest.entry_of(row).key)
    }

    pub fn check_coverage(&self, entry: &Entry) -> Result<()> {
        check_coverage(&self.manifest, entry, &self.directory)
    }

    /// Checks that the files of these rows are there, at the right size.
    pub fn check_files(&self, context: &Context, rows: &[usize]) -> Result<()> {
        let manifest = &self.manifest;
        let end = |row| manifest.record(row).offset + manifest.record(row).length;
        let mut last_rows = vec![None; manifest.files().len()];
        for &row in rows.iter().filter(|&&row| manifest.record(row).body != Body::Absent) {
            let last = last_rows[manifest.record(row).file as usize].get_or_insert(row);
            if end(row) > end(*last) {
                *last = row;
            }
        }
        let last_rows: Vec<_> = last_rows.into_iter().flatten().collect();
        context.for_each(&last_rows, |&row| {
            let checked = self.check_file(context, manifest.record(row).file, end(row));
            checked.map_err(|error| error.for_key(&manifest.entry_of(row).key))
        })
    }

    /// `needed` counts only for a stock file, whose size is not on record.
    pub(crate) fn check_file(&self, context: &Context, file: u32, needed: u64) -> Result<()> {
        let path = self.file_path(file);
        let expected = self.manifest.files()[file as usize].size;
        let least = expected.unwrap_or(needed);
        let judge = |size: io::Result<u64>| match size {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(missing(&path)),
            Ok(found) if found < least => {
                Err(Error::incomplete(&path, format!("it has {found} bytes of {least}")))
            }
            Ok(found) if expected.is_some_and(|expected| found > expected) => {
                Err(Error::corrupt(&path, format!("it has {found} bytes, not {least}")))
            }
            size => size.map(drop).during("open it", &path),
        };
        let may_be_late = |checked: &Result<()>| {
            checked.as_ref().is_err_and(|error| error.kind() == ErrorKind::Incomplete)
                && context.storage.medium(&self.directory) == Medium::Remote
        };
        let mut checked = judge(context.storage.stat(&path).map(|found| found.len));
        while may_be_late(&checked) {
            // A listing refreshes the names that NFS has cached, and an open the size.
            let _ = context.storage.list(&self.directory);
            let opened = context.storage.open(&path, Access::Read, IoMode::Buffered);
            checked = judge(opened.and_then(|file| file.size()));
            if checked.is_ok() || self.opened.elapsed() >= PATIENCE {
                break;
            }
            std::thread::sleep(POLL);
        }
        checked
    }
}

pub(super) fn missing(path: &Path) -> Error {
    Error::incomplete(path, "this data file is missing").advise(REPLACED)
}

pub(super) fn check_coverage(manifest: &Manifest, entry: &Entry, directory: &Path) -> Result<()> {
    let checked = check_tiling(manifest.coverage(entry), entry.tensor.as_ref(), directory);
    checked.map_err(|error| error.for_key(&entry.key))
}

pub(super) fn check_tiling(
    coverage: Coverage,
    tensor: Option<&TensorInfo>,
    directory: &Path,
) -> Result<()> {
    Err(match (coverage, tensor) {
        (Coverage::Exact, _) => return Ok(()),
        (Coverage::Short { .. }, None) => {
            Error::incomplete(directory, "its value is stored nowhere")
        }
        (Coverage::Short { missing }, Some(TensorInfo { shape, .. })) => {
            let all = volume(shape).unwrap_or(0);
            let problem = format!("no chunk holds {missing} of the {all} elements of {shape:?}");
            Error::incomplete(directory, problem)
        }
        (Coverage::Tangled, _) => {
            Error::corrupt(directory, "its chunks overlap, or lie outside the tensor")
        }
    })
}

/// One metadata file and a CRC that identifies it; `None` if there is no such file.
pub(crate) fn read_part(
    context: &Context,
    directory: &Path,
    rank: Option<u32>,
) -> Result<Option<(Manifest, u32)>> {
    let path = directory.join(names::metadata(rank));
    let file = match DataFile::buffered(&*context.storage, &path, Access::Read) {
        Err(error) if error.is_not_found() => return Ok(None),
        outcome => outcome?,
    };
    let len = file.size()?;
    metadata::check_len(len).map_err(|cause| Error::format(&path, cause))?;
    // Huge pages spare a large file tens of thousands of page faults.
    let mut buffer = Scratch::default();
    let bytes = buffer.get(len as usize).during("hold it in memory", &path)?;
    let pieces: Vec<_> =
        bytes.chunks_mut(PIECE).map(Mutex::new).zip((0..).step_by(PIECE)).collect();
    context.for_each(&pieces, |&(ref piece, at)| {
        let piece = &mut **lock(piece);
        let end = at + piece.len() as u64;
        file.read_to(&mut [IoSliceMut::new(piece)], at, end)
    })?;
    let manifest = metadata::decode(bytes).map_err(|cause| Error::format(&path, cause))?;
    let fingerprint = match (&manifest.origin, bytes.last_chunk()) {
        (Some(origin), _) if origin.rank != rank => {
            let problem = format!("it was saved as {}, and renamed", names::metadata(origin.rank));
            return Err(Error::corrupt(&path, problem));
        }
        // Ours ends in its own CRC, which makes the CRC of the whole file a constant.
        (Some(_), Some(&crc)) => u32::from_le_bytes(crc),
        _ => checksum::crc(bytes),
    };
    Ok(Some((manifest, fingerprint)))
}
