//! The write pipeline.
//!
//! A file is a stream of records, produced front to back. The caller's thread only lays it out and
//! cuts it into page-aligned segments. Workers checksum and write those, several at a time, so small
//! records share one request and a large one keeps every worker busy.

mod pool;
mod rank;
mod segment;
mod tally;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::Context;
use super::commit::sync_directory;
use super::removal::remove_files;
use crate::error::IoContext;
use crate::format::record::Frame;
use crate::format::{Body, DType, FileInfo, Manifest, Parsed, Properties, Record, TensorInfo};
use crate::geometry::Region;
use crate::storage::IoMode;
use crate::{Error, Result};
use pool::{Job, Output, Pool};
pub use rank::{FilePlan, RankWriter};
use segment::{Part, Segment};
use tally::{Sums, Tally};

/// Files beyond these hold no descriptor between requests, so there may be any number of them.
const MAX_OPEN_FILES: usize = Context::MAX_THREADS;

/// Bytes to write, which must not change until the writer drops them.
pub type Piece = Arc<dyn AsRef<[u8]> + Send + Sync>;

#[derive(Clone, Copy)]
pub enum Content<'a> {
    /// The row-major bytes of a chunk, around which the writer makes a record.
    Dense { dtype: &'static DType, region: Region<'a> },
    /// A chunk that `torch.save` made a record of.
    Archive { dtype: &'a str, region: Region<'a>, len: u64 },
    /// A non-tensor value, as the planner serialised it.
    Value { len: u64 },
}

#[derive(Clone, Copy)]
pub struct Item<'a> {
    pub key: &'a str,
    pub content: Content<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId(usize);

#[derive(Clone, Copy, Debug)]
pub struct WriteStats {
    pub mode: IoMode,
    /// False if syncing was asked for, and the file system cannot do it.
    pub sync_supported: bool,
}

struct Stream {
    name: String,
    /// `None` once it is closed.
    output: Option<Arc<Output>>,
    /// What has not gone to the workers yet.
    segment: Segment,
    /// The record being written, and how much of its payload has come.
    current: Option<(Arc<Tally>, u64)>,
}

/// Writes data files. Dropping it before [`Writer::finish`] has succeeded removes them.
pub struct Writer {
    context: Context,
    directory: PathBuf,
    sync: bool,
    use_direct: Arc<AtomicBool>,
    segment_size: u64,
    pool: Pool,
    streams: Vec<Stream>,
    unclosed: usize,
    /// One entry per record. Its rows are placed at the end, when their checksums are known.
    report: Manifest,
    records: Vec<(Record, Arc<OnceLock<Sums>>)>,
}

impl Writer {
    pub fn create(context: &Context, directory: &Path, sync: bool) -> Result<Self> {
        context.storage.create_directory(directory).during("create it", directory)?;
        // With no sync to wait for, nothing is faster than the page cache.
        let use_direct = match context.mode {
            None if !sync => Arc::default(),
            _ => context.direct_flag(directory),
        };
        Ok(Self {
            context: context.clone(),
            directory: directory.to_owned(),
            sync,
            segment_size: context.request_size(use_direct.load(Relaxed)),
            pool: Pool::start(context, directory, &use_direct, sync)?,
            use_direct,
            streams: Vec::new(),
            unclosed: 0,
            report: Manifest::default(),
            records: Vec::new(),
        })
    }

    pub fn open_file(&mut self, name: String) -> FileId {
        self.unclosed += 1;
        let stays_open = self.unclosed <= MAX_OPEN_FILES;
        let output = Some(Arc::new(Output::new(self.directory.join(&name), stays_open)));
        self.streams.push(Stream { name, output, segment: Segment::default(), current: None });
        FileId(self.streams.len() - 1)
    }

    /// Bytes laid out so far.
    pub fn file_len(&self, FileId(file): FileId) -> u64 {
        self.streams[file].segment.end()
    }

    /// Starts a record, which ends once [`Self::append`] has been given all of its payload.
    pub fn begin(&mut self, FileId(file): FileId, item: Item) -> Result<()> {
        self.check_between_records(file)?;
        self.describe(item).map_err(|cause| Error::format(&self.directory, cause))?;
        let offset = self.streams[file].segment.end();
        let (len, frame) = match item.content {
            Content::Dense { dtype, region } => {
                (region.volume() * dtype.size, Some(Frame::new(dtype, region.sizes, offset)))
            }
            Content::Archive { len, .. } | Content::Value { len } => (len, None),
        };
        let tally = Arc::new(Tally::new(len, frame));
        let payload_at = tally.head().len() as u32;
        let body =
            if payload_at == 0 { Body::Opaque } else { Body::Dense { payload_at, frame_crc: 0 } };
        let record = Record { file: file as u32, offset, length: tally.record_len(), body };
        self.records.push((record, tally.sums()));
        self.push(file, Part::head(&tally))?;
        self.advance(file, tally, 0)
    }

    pub fn append(&mut self, FileId(file): FileId, piece: Piece) -> Result<()> {
        let len = (*piece).as_ref().len() as u64;
        match self.streams[file].current.take() {
            Some((tally, at)) if at + len <= tally.payload_len() => {
                self.push(file, Part::payload(&tally, piece, at))?;
                self.advance(file, tally, at + len)
            }
            None if len == 0 => Ok(()),
            _ => Err(Error::invalid(&self.directory, "a record was given too many bytes")),
        }
    }

    pub fn close_file(&mut self, FileId(file): FileId) -> Result<()> {
        self.check_between_records(file)?;
        self.unclosed -= 1;
        let stream = &mut self.streams[file];
        let segment = stream.segment.take();
        match stream.output.take() {
            Some(output) => self.pool.submit(file, Job { output, segment }),
            None => Ok(()),
        }
    }

    /// Starts writing all that it has been given, without waiting for segments to fill.
    pub fn flush(&mut self) -> Result<()> {
        (0..self.streams.len()).try_for_each(|file| {
            let segment = self.streams[file].segment.take_whole_pages();
            self.submit(file, segment)
        })
    }

    /// Waits until `released` says that the pieces it cares about have been dropped.
    pub fn wait_until(&mut self, released: impl Fn() -> bool) -> Result<()> {
        if !released() {
            self.flush()?;
        }
        self.pool.wait(&self.context, |_| released())
    }

    /// Makes the files durable, and reports what is in them.
    pub fn finish(mut self) -> Result<(Manifest, WriteStats)> {
        for file in 0..self.streams.len() {
            if self.streams[file].output.is_some() {
                self.close_file(FileId(file))?;
            }
        }
        self.pool.wait(&self.context, |unfinished| unfinished == 0)?;
        if self.sync && !self.streams.is_empty() {
            sync_directory(&self.context, &self.directory)?;
        }
        let report = self.report().map_err(|cause| Error::format(&self.directory, cause))?;
        self.streams.clear();
        let mode = if self.use_direct.load(Relaxed) { IoMode::Direct } else { IoMode::Buffered };
        Ok((report, WriteStats { mode, sync_supported: self.pool.sync_supported() }))
    }

    fn check_between_records(&self, file: usize) -> Result<()> {
        match &self.streams[file] {
            Stream { current: None, output: Some(_), .. } => Ok(()),
            _ => Err(Error::invalid(&self.directory, "a record is unfinished, or its file closed")),
        }
    }

    fn describe(&mut self, item: Item) -> Parsed<()> {
        let (dtype, region) = match item.content {
            Content::Dense { dtype, region } => (Some(dtype.name), region),
            Content::Archive { dtype, region, .. } => (Some(dtype), region),
            Content::Value { .. } => (None, Region::POINT),
        };
        let info =
            |dtype| TensorInfo { properties: Properties::plain(dtype), shape: region.sizes.into() };
        self.report.add_entry(item.key.to_owned(), dtype.map(info))?;
        self.report.add_row(region).map(drop)
    }

    fn advance(&mut self, file: usize, tally: Arc<Tally>, at: u64) -> Result<()> {
        if at == tally.payload_len() {
            return self.push(file, Part::tail(&tally));
        }
        self.streams[file].current = Some((tally, at));
        Ok(())
    }

    fn push(&mut self, file: usize, mut part: Part) -> Result<()> {
        while part.len() > 0 {
            let segment = &mut self.streams[file].segment;
            segment.push(part.split_off_front(self.segment_size - segment.len()));
            if segment.len() == self.segment_size {
                let full = segment.take();
                self.submit(file, full)?;
            }
        }
        Ok(())
    }

    fn submit(&mut self, file: usize, segment: Segment) -> Result<()> {
        match self.streams[file].output.clone() {
            Some(output) if segment.len() > 0 => self.pool.submit(file, Job { output, segment }),
            _ => Ok(()),
        }
    }

    fn report(&mut self) -> Parsed<Manifest> {
        let mut report = std::mem::take(&mut self.report);
        for Stream { name, segment, .. } in &self.streams {
            report.add_file(FileInfo { name: name.clone(), size: Some(segment.end()) })?;
        }
        for (row, (mut record, sums)) in self.records.drain(..).enumerate() {
            let sums = sums.wait();
            if let Body::Dense { frame_crc, .. } = &mut record.body {
                *frame_crc = sums.frame_crc;
            }
            report.place(row, record, &sums.blocks)?;
        }
        Ok(report)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.pool.stop();
        let files: Vec<_> = self.streams.drain(..).map(|stream| stream.name).collect();
        remove_files(&self.context, &self.directory, &files);
    }
}
