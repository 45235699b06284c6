//! The write pipeline.
//!
//! A file is a stream of records, produced front to back. The caller's thread only lays it out and
//! cuts it into segments, which are the parts of an upload. Workers checksum and write those,
//! several at a time, so small records share one request and a large one keeps every worker busy.

mod checksums;
mod head;
mod pool;
mod probe;
mod progress;
mod rank;
mod segment;
mod sharing;

use std::sync::{Arc, OnceLock};

use super::Context;
use super::removal::replaced_data_file;
use crate::format::record::{Frame, Frames};
use crate::format::{Body, DType, FileInfo, Manifest, Parsed, Properties, Record, TensorInfo};
use crate::geometry::Region;
use crate::store::{IoMode, Location, Upload, Uploads};
use crate::{Error, Result};
use checksums::{RecordChecksums, Sums};
use head::{Head, Nowhere, bare_span};
use pool::{Job, Output, Pool};
pub use probe::Probe;
pub use progress::completed_writes;
pub use rank::{FilePlan, RankWriter};
use segment::{Segment, Span};
pub use sharing::{GroupFile, Offer, rank_and_chain};

/// Bytes to write. They must not change until the writer drops them, unless their [`Probe`] says so.
pub type Piece = Arc<dyn AsRef<[u8]> + Send + Sync>;

#[derive(Clone, Copy)]
pub enum Content<'a> {
    /// The row-major bytes of a chunk, around which the writer makes a record.
    Dense { dtype: &'static DType, region: Region<'a> },
    /// The storages of a tensor subclass, in the order in which its pickle numbers them. The writer
    /// makes a record around them. No piece may hold bytes of two.
    Storages { dtype: &'a str, region: Region<'a>, pickle: &'a [u8], lens: &'a [u64] },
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
    /// False if syncing was asked for, and the store cannot do it.
    pub sync_supported: bool,
}

struct Stream {
    name: String,
    upload: Arc<dyn Upload>,
    /// `None` once it is closed.
    output: Option<Arc<Output>>,
    /// What has not gone to the workers yet.
    segment: Segment,
    current: Option<Position>,
    head: Option<Head>,
}

/// How far the bytes of the record that is being written have come.
struct Position {
    checksums: Arc<RecordChecksums>,
    payload: usize,
    at: u64,
}

/// Writes data files. Dropping it before [`Writer::finish`] has succeeded removes them.
pub struct Writer {
    context: Context,
    folder: Location,
    uploads: Box<dyn Uploads>,
    part_unit: u64,
    segment_size: u64,
    pool: Pool,
    streams: Vec<Stream>,
    frames: Frames,
    /// One entry per record. Its rows are placed at the end, when their checksums are known.
    report: Manifest,
    records: Vec<(Record, Arc<OnceLock<Sums>>)>,
}

/// The files of a save that replaces a checkpoint are as private as that checkpoint's.
fn begin_uploads(folder: &Location) -> Result<Box<dyn Uploads>> {
    let (uploads, has_permissions) = (folder.begin_uploads()?, !folder.limits().is_by_requests());
    if let Some(model) = has_permissions.then(|| replaced_data_file(folder)).flatten() {
        uploads.inherit_permissions(model.path());
    }
    Ok(uploads)
}

impl Writer {
    pub fn create(context: &Context, folder: &Location) -> Result<Self> {
        Self::with_uploads(context, folder, begin_uploads(folder)?)
    }

    /// Makes a writer that only computes checksums, for a store that needs a file's head first.
    pub fn for_rehearsal(context: &Context, folder: &Location) -> Result<Self> {
        Self::with_uploads(context, folder, Box::new(Nowhere))
    }

    fn with_uploads(
        context: &Context,
        folder: &Location,
        uploads: Box<dyn Uploads>,
    ) -> Result<Self> {
        let limits = folder.limits();
        let units = (context.request_size(&limits) / limits.part_unit).max(1);
        Ok(Self {
            context: context.clone(),
            folder: folder.clone(),
            uploads,
            part_unit: limits.part_unit,
            segment_size: units * limits.part_unit,
            pool: Pool::start(context, limits)?,
            streams: Vec::new(),
            frames: Frames::default(),
            report: Manifest::default(),
            records: Vec::new(),
        })
    }

    pub fn open_file(&mut self, name: String) -> FileId {
        let upload: Arc<dyn Upload> = self.uploads.create(&name).into();
        let output = Some(Arc::new(Output(upload.clone())));
        let segment = Segment::default();
        self.streams.push(Stream { name, upload, output, segment, current: None, head: None });
        FileId(self.streams.len() - 1)
    }

    /// Opens a file that starts with the checksums of its records. Unless `draft` `is_final`, it
    /// only keeps room, and the start of the file is written last.
    pub fn open_file_with_head(
        &mut self,
        name: String,
        draft: Vec<u8>,
        is_final: bool,
    ) -> Result<FileId> {
        let (file, draft) = (self.open_file(name), Arc::new(draft));
        let (first_record, held) = (self.records.len(), (!is_final).then(Vec::new));
        self.streams[file.0].head = Some(Head { draft: draft.clone(), first_record, held });
        self.push(file.0, bare_span(draft)).map(|()| file)
    }

    /// Closes such a file, and returns the head that `encode` has made of its records' block
    /// checksums. No other file may have been written meanwhile.
    pub fn close_file_with_head(
        &mut self,
        FileId(file): FileId,
        encode: impl FnOnce(&[u32]) -> Parsed<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        self.check_between_records(file)?;
        let last = self.streams[file].segment.take();
        self.submit(file, last)?;
        let path = self.folder.path().join(&self.streams[file].name);
        let waiting = self.streams[file].head.take();
        let waiting = waiting.ok_or_else(|| Error::invalid(&path, "it has no head"))?;
        let sums = || self.records[waiting.first_record..].iter().map(|(_, sums)| sums.get());
        self.pool.wait(&self.context, |_| sums().rev().all(|sums| sums.is_some()))?;
        let blocks = Vec::from_iter(sums().flatten().flat_map(|sums| sums.blocks.iter().copied()));
        let head = encode(&blocks).map_err(|cause| Error::format(&path, cause))?;
        let changed = || Error::invalid(&path, "its tensors changed while it was written");
        for segment in waiting.finish(&head).ok_or_else(changed)? {
            self.submit(file, segment)?;
        }
        self.close_file(FileId(file)).map(|()| head)
    }

    /// Bytes laid out so far.
    pub fn file_len(&self, FileId(file): FileId) -> u64 {
        self.streams[file].segment.end()
    }

    /// Starts a record, which ends once [`Self::append`] has been given all of its payload.
    pub fn begin(&mut self, FileId(file): FileId, item: Item) -> Result<()> {
        self.check_between_records(file)?;
        self.describe(item).map_err(|cause| Error::format(self.folder.path(), cause))?;
        let offset = self.streams[file].segment.end();
        let checksums = Arc::new(match item.content {
            Content::Dense { dtype, region } => {
                RecordChecksums::dense(self.frames.get(dtype, region.sizes, offset))
            }
            Content::Storages { lens: [], .. } => {
                return Err(Error::invalid(self.folder.path(), "a record has no storage"));
            }
            Content::Storages { pickle, lens, .. } => {
                RecordChecksums::archive(Frame::around(pickle, lens, offset))
            }
            Content::Archive { len, .. } | Content::Value { len } => RecordChecksums::unframed(len),
        });
        let length = checksums.record_len();
        let record = Record { file: file as u32, offset, length, body: Body::Absent };
        self.records.push((record, checksums.sums()));
        self.push(file, Span::head(&checksums))?;
        self.advance(file, Position { checksums, payload: 0, at: 0 })
    }

    pub fn append(&mut self, file: FileId, piece: Piece) -> Result<()> {
        self.append_probed(file, piece, None)
    }

    /// All pieces of one payload take the same probe.
    fn append_probed(
        &mut self,
        FileId(file): FileId,
        piece: Piece,
        probe: Option<Arc<Probe>>,
    ) -> Result<()> {
        let len = (*piece).as_ref().len() as u64;
        if len == 0 {
            return Ok(());
        }
        match self.streams[file].current.take() {
            Some(Position { checksums, payload, at })
                if Some(at + len) <= checksums.payload_len(payload) =>
            {
                self.push(file, Span::payload(&checksums, payload, piece, at, probe))?;
                self.advance(file, Position { checksums, payload, at: at + len })
            }
            _ => Err(Error::invalid(self.folder.path(), "a record was given too many bytes")),
        }
    }

    pub fn close_file(&mut self, FileId(file): FileId) -> Result<()> {
        self.check_between_records(file)?;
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
            let segment = self.streams[file].segment.take_whole_units(self.part_unit);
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

    /// Makes the files durable, and reports what is in them. They `stand_alone` unless a commit
    /// into the same folder is to follow.
    pub fn finish(mut self, stand_alone: bool) -> Result<(Manifest, WriteStats)> {
        for file in 0..self.streams.len() {
            if self.streams[file].output.is_some() {
                self.close_file(FileId(file))?;
            }
        }
        self.pool.wait(&self.context, |unfinished| unfinished == 0)?;
        let sync_supported = self.uploads.finish(stand_alone)?;
        let report = self.report().map_err(|cause| Error::format(self.folder.path(), cause))?;
        self.streams.clear();
        Ok((report, WriteStats { mode: self.folder.limits().mode, sync_supported }))
    }

    pub fn takes_a_record(&self, FileId(file): FileId) -> bool {
        matches!(self.streams[file], Stream { current: None, output: Some(_), .. })
    }

    fn check_between_records(&self, file: usize) -> Result<()> {
        if self.takes_a_record(FileId(file)) {
            return Ok(());
        }
        Err(Error::invalid(self.folder.path(), "a record is unfinished, or its file closed"))
    }

    fn describe(&mut self, item: Item) -> Parsed<()> {
        let (dtype, region) = match item.content {
            Content::Dense { dtype, region } => (Some(dtype.name), region),
            Content::Storages { dtype, region, .. } | Content::Archive { dtype, region, .. } => {
                (Some(dtype), region)
            }
            Content::Value { .. } => (None, Region::POINT),
        };
        let info =
            |dtype| TensorInfo { properties: Properties::plain(dtype), shape: region.sizes.into() };
        self.report.add_entry(item.key.to_owned(), dtype.map(info))?;
        self.report.add_row(region).map(drop)
    }

    /// Ends each payload that has all of its bytes, and the record with the last.
    fn advance(&mut self, file: usize, mut position: Position) -> Result<()> {
        while let Some(len) = position.checksums.payload_len(position.payload) {
            if position.at < len {
                self.streams[file].current = Some(position);
                break;
            }
            self.push(file, Span::tail(&position.checksums, position.payload))?;
            position = Position { payload: position.payload + 1, at: 0, ..position };
        }
        Ok(())
    }

    fn push(&mut self, file: usize, mut span: Span) -> Result<()> {
        while span.len() > 0 {
            let segment = &mut self.streams[file].segment;
            segment.push(span.split_off_front(self.segment_size - segment.len()));
            if segment.len() == self.segment_size {
                let full = segment.take();
                self.submit(file, full)?;
            }
        }
        Ok(())
    }

    fn submit(&mut self, file: usize, segment: Segment) -> Result<()> {
        let Stream { output: Some(output), head, .. } = &mut self.streams[file] else {
            return Ok(());
        };
        let segment = match head {
            _ if segment.len() == 0 => None,
            Some(head) => head.pass(segment),
            None => Some(segment),
        };
        segment.map_or(Ok(()), |segment| {
            self.pool.submit(file, Job { output: output.clone(), segment })
        })
    }

    fn report(&mut self) -> Parsed<Manifest> {
        let mut report = std::mem::take(&mut self.report);
        for Stream { name, segment, .. } in &self.streams {
            report.add_file(FileInfo { name: name.clone(), size: Some(segment.end()) })?;
        }
        for (row, (record, sums)) in self.records.drain(..).enumerate() {
            let Sums { blocks, body } = sums.wait();
            report.place(row, Record { body: *body, ..record }, blocks)?;
        }
        Ok(report)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.pool.stop();
        let uploads: Vec<_> = self.streams.drain(..).map(|stream| stream.upload).collect();
        let _ = self.context.uninterruptible().for_each(&uploads, |upload| {
            upload.abort();
            Ok(())
        });
    }
}
