//! The read pipeline.
//!
//! Requests are grouped by record, cut down to the blocks that they need, sorted by position and
//! merged into streams. A worker cuts its stream into jobs. It reads each with one request,
//! checks it, and copies out what did not land in its destination already.

mod audit;
mod fetch;
mod pauses;
mod plan;
mod stock;
mod workers;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use super::checkpoint::rereading;
use super::{Checkpoint, Context};
use crate::format::record::Layout;
use crate::format::zip::Verdict;
use crate::format::{Body, checksum};
use crate::geometry::{Dims, Region};
use crate::memory::{PAGE, Target, zeroed};
use crate::store::{IoMode, Limits};
use crate::{Error, Result, interrupt, lock};
use fetch::{Findings, Worker};
use pauses::Pauses;
use plan::{Check, Payload, Task};
use stock::Probed;
pub(crate) use stock::check_whole_record;
use workers::Workers;

/// A stock record up to this size is read whole, and parsed in memory. A larger one is first
/// probed at both ends, and then read like one of ours.
const SMALL_STOCK_RECORD: u64 = 1 << 20;

/// A box of one chunk, to be read into a target of the box's size and the entry's dtype.
pub struct Request<'a> {
    pub row: usize,
    /// Where the box starts within the chunk.
    pub offsets: Dims,
    pub target: Target<'a>,
}

#[derive(Clone, Copy, Debug)]
pub struct ReadStats {
    pub mode: IoMode,
    /// Taken from storage, which includes headers and the unused parts of blocks.
    pub bytes_read: u64,
    /// Records that were used, and have no checksum.
    pub unverifiable: usize,
}

/// Nothing that it has read may be trusted until [`Reader::settle`] has succeeded. Several threads
/// may read through one at once.
pub struct Reader {
    context: Context,
    checkpoint: Arc<Checkpoint>,
    verify: bool,
    limits: Limits,
    workers: Arc<Workers>,
    bytes_read: AtomicU64,
    notes: Mutex<Notes>,
    /// Set if chunks are read piece by piece, in order.
    pauses: Option<Pauses>,
}

/// Large stock records by row. `None` for one that only torch can decode.
type ProbedRows = BTreeMap<usize, Option<Arc<Probed>>>;

/// What the reads have learnt of records that stock torch wrote.
#[derive(Default)]
struct Notes {
    probed: ProbedRows,
    unsettled: Vec<(usize, Arc<Probed>)>,
    unverifiable: HashSet<usize>,
}

impl Notes {
    fn probed_among(&self, rows: impl Iterator<Item = usize>) -> ProbedRows {
        rows.filter_map(|row| Some((row, self.probed.get(&row)?.clone()))).collect()
    }
}

impl Reader {
    pub fn new(context: &Context, checkpoint: Arc<Checkpoint>, verify: bool) -> Self {
        let limits = checkpoint.folder.limits();
        let worker = |_| Worker::new(&checkpoint, limits.mode, verify);
        let workers = (0..context.reader_count(&limits)).map(worker).collect();
        Self {
            workers: Arc::new(Workers::new(workers)),
            bytes_read: AtomicU64::default(),
            context: context.clone(),
            checkpoint,
            verify,
            limits,
            notes: Mutex::default(),
            pauses: None,
        }
    }

    /// A new reader that uses this one's buffers and open files, and so keeps their readahead.
    #[must_use]
    pub fn successor(&self) -> Self {
        let new = Self::new(&self.context, self.checkpoint.clone(), self.verify);
        Self { workers: self.workers.clone(), ..new }
    }

    /// For a caller that goes through each chunk from its start to its end, in pieces of any size.
    /// Each byte is then read once.
    #[must_use]
    pub fn in_order(self) -> Self {
        Self { pauses: Some(Pauses::default()), ..self }
    }

    /// Announces the rows that will be read. A file of another format needs this, since its records
    /// are bare storages. Rows that view one storage share the work of checking it.
    pub fn announce(&self, rows: &[usize]) {
        let mut notes = lock(&self.notes);
        let mut storages = HashMap::<_, Arc<Probed>>::new();
        for &row in rows {
            let Some(plain) = self.checkpoint.layouts.get(&row).cloned() else { continue };
            let record = self.checkpoint.manifest.record(row);
            let storage = (record.file, record.offset, record.length, plain.crc);
            let probed = Arc::new(match storages.get(&storage) {
                Some(first) if first.has_checksum() => first.sharing_checks(plain),
                _ => Probed::new(plain, self.verify),
            });
            if !probed.has_checksum() && !probed.has_blocks() && self.verify {
                notes.unverifiable.insert(row);
            } else if probed.has_checksum() && !storages.contains_key(&storage) {
                notes.unsettled.push((row, probed.clone()));
            }
            storages.entry(storage).or_insert_with(|| probed.clone());
            notes.probed.insert(row, Some(probed));
        }
    }

    /// Returns the rows that hold no plain array of their entry's dtype. Their targets are left
    /// alone: only torch can decode them, from [`Self::read_records`].
    pub fn read(&self, requests: &[Request]) -> Result<Vec<usize>> {
        self.read_in(&self.context, 1, requests)
    }

    /// The same, for a thread other than the caller's, which has its own check for interrupts.
    /// It starts threads for its share among so many `reads` at once, since starting one takes as
    /// long as reading a few hundred KB from memory.
    pub fn read_until(
        &self,
        requests: &[Request],
        reads: usize,
        should_stop: interrupt::Check,
    ) -> Result<Vec<usize>> {
        let context = Context { should_stop: should_stop.clone(), ..self.context.clone() };
        interrupt::heeding(should_stop, || self.read_in(&context, reads, requests))
    }

    /// How many bytes its reads should ask for at once, if the store needs more than a disk does.
    pub fn bytes_in_flight(&self) -> Option<u64> {
        self.limits.bytes_in_flight
    }

    fn read_in(&self, context: &Context, reads: usize, requests: &[Request]) -> Result<Vec<usize>> {
        let manifest = &self.checkpoint.manifest;
        requests.iter().try_for_each(|request| self.check_request(request))?;
        let mut sorted: Vec<_> = requests.iter().filter(|r| !r.target.sizes.contains(&0)).collect();
        sorted.sort_by_key(|request| request.row);
        sorted.iter().for_each(|request| request.target.prepare_to_fill());
        let groups: Vec<_> = sorted.chunk_by(|a, b| a.row == b.row).collect();
        let is_worth_probing = |group: &&&[&Request]| {
            let row = group[0].row;
            let wanted = group.iter().map(|request| request.target.sizes.iter().product::<u64>());
            let is_piece =
                || wanted.sum::<u64>() < manifest.region(manifest.entry_of(row), row).volume();
            manifest.record(row).length > SMALL_STOCK_RECORD || self.pauses.is_some() && is_piece()
        };
        self.probe(context, groups.iter().filter(is_worth_probing).map(|group| group[0].row))?;
        let probed = lock(&self.notes).probed_among(groups.iter().map(|group| group[0].row));

        let (mut payloads, mut archives, mut foreign) = (Vec::new(), Vec::new(), Vec::new());
        for group in groups {
            let (row, record) = (group[0].row, manifest.record(group[0].row));
            match (self.payload(row, &probed), record.body, probed.get(&row)) {
                (Some((payload, layout)), ..) => payloads.push(payload.copying(&layout, group)),
                (_, Body::Stock | Body::StockZstd, None) => {
                    archives.push(Task::archive(row, record, group))
                }
                _ => foreign.push(row),
            }
        }
        self.pauses.iter().for_each(|pauses| pauses.plan(&mut payloads));
        let findings = self.run_among(context, reads, &payloads, archives)?;
        self.pauses.iter().try_for_each(|pauses| pauses.keep(&self.checkpoint, &payloads))?;
        lock(&self.notes).unverifiable.extend(findings.unverifiable);
        foreign.extend(findings.foreign);
        Ok(foreign)
    }

    /// The elements of a row whose layout is known without reading it.
    fn payload<'a>(&'a self, row: usize, probed: &'a ProbedRows) -> Option<(Payload<'a>, Layout)> {
        let manifest = &self.checkpoint.manifest;
        let (entry, record) = (manifest.entry_of(row), manifest.record(row));
        if !matches!(record.body, Body::Dense { .. }) {
            let probed = probed.get(&row)?.as_ref()?;
            return Some((probed.unread(row, record), probed.layout().clone()));
        }
        let check = Check::Against(manifest.blocks(row)).only_if(self.verify);
        let payload = Payload::new(row, record, manifest.checked_range(entry, row, record)?, check);
        Some((payload, Layout::row_major(entry.dtype()?, manifest.region(entry, row).sizes)))
    }

    /// The bytes of whole records, checked, and decompressed if need be.
    pub fn read_records(&self, rows: &[usize]) -> Result<Vec<Vec<u8>>> {
        let embedded = &self.checkpoint.embedded;
        let stored = Vec::from_iter(rows.iter().copied().filter(|row| !embedded.contains_key(row)));
        let mut stored = rereading(&self.limits, || self.read_records_once(&stored))?.into_iter();
        let record = |&row: &usize| {
            let Some(value) = embedded.get(&row) else {
                return Ok(stored.next().unwrap_or_default());
            };
            if self.verify && !value.is_checked() {
                lock(&self.notes).unverifiable.insert(row);
            }
            let manifest = &self.checkpoint.manifest;
            let file = || self.checkpoint.file(manifest.record(row).file);
            rereading(&self.limits, || value.record(file, &manifest.entry_of(row).key))
        };
        rows.iter().map(record).collect()
    }

    fn read_records_once(&self, rows: &[usize]) -> Result<Vec<Vec<u8>>> {
        let checkpoint = self.checkpoint.clone();
        let manifest = &checkpoint.manifest;
        rows.iter().try_for_each(|&row| self.check_row(row))?;
        // A length is not worth memory until the file has proved to be that long.
        checkpoint.check_files(&self.context, rows)?;
        let allocate = |&row| zeroed(manifest.record(row).length, checkpoint.folder.path());
        let mut buffers = rows.iter().map(allocate).collect::<Result<Vec<_>>>()?;

        let targets = buffers.iter_mut().filter_map(|bytes| {
            let len = bytes.len() as u64;
            Target::row_major(bytes, &[len], 1)
        });
        let targets: Vec<_> = targets.collect();
        let payloads = rows.iter().zip(&targets).map(|(&row, target)| {
            let record = manifest.record(row);
            let check = Check::Against(manifest.blocks(row));
            let check = check.only_if(self.verify && record.body == Body::Opaque);
            Payload::new(row, record, 0..record.length, check).copying_bytes(target)
        });
        let payloads: Vec<_> = payloads.collect();
        self.run(&payloads, Vec::new())?;
        drop(payloads);
        drop(targets);

        for (&row, bytes) in rows.iter().zip(&mut buffers) {
            let body = manifest.record(row).body;
            if body == Body::StockZstd {
                *bytes = stock::decompress(&checkpoint, row, bytes)?;
            }
            if self.verify && matches!(body, Body::Dense { .. }) {
                check_payload(&checkpoint, row, bytes)?;
            }
            if self.verify
                && body != Body::Opaque
                && stock::check_record(&checkpoint, row, bytes)? == Verdict::Unverifiable
            {
                lock(&self.notes).unverifiable.insert(row);
            }
        }
        Ok(buffers)
    }

    /// Checks the stock records that have been read to their ends, which takes no more reads.
    pub fn check_finished(&self) -> Result<()> {
        let unsettled = &mut lock(&self.notes).unsettled;
        let mut finished = unsettled.extract_if(.., |(_, probed)| probed.has_been_read());
        finished.try_for_each(|(row, probed)| probed.check(&self.checkpoint, row))
    }

    /// Finishes checking what was read. A stock record has one CRC for all of it, so this reads
    /// whatever blocks of it no request needed.
    pub fn settle(&self) -> Result<()> {
        let paused = self.pauses.as_ref().map(Pauses::take).unwrap_or_default();
        let probed = lock(&self.notes).probed_among(paused.iter().map(|&(row, _)| row));
        let ends_of_blocks = paused.into_iter().filter_map(|(row, resume)| {
            Some(Payload { resume: Some(resume), ..self.payload(row, &probed)?.0 })
        });
        self.run(&ends_of_blocks.collect::<Vec<_>>(), Vec::new())?;

        let unsettled = std::mem::take(&mut lock(&self.notes).unsettled);
        let manifest = &self.checkpoint.manifest;
        let rest = unsettled.iter().map(|(row, probed)| probed.unread(*row, manifest.record(*row)));
        self.run(&rest.collect::<Vec<_>>(), Vec::new())?;
        unsettled.iter().try_for_each(|(row, probed)| probed.check(&self.checkpoint, *row))
    }

    /// The rows that were used, and have no checksum.
    pub fn unverifiable(&self) -> impl Iterator<Item = usize> {
        lock(&self.notes).unverifiable.clone().into_iter()
    }

    pub fn stats(&self) -> ReadStats {
        ReadStats {
            mode: self.checkpoint.folder.limits().mode,
            bytes_read: self.bytes_read.load(Relaxed),
            unverifiable: lock(&self.notes).unverifiable.len(),
        }
    }

    #[cfg(test)]
    pub(super) fn largest_buffer(&self) -> usize {
        self.workers.map(|worker| worker.scratch.as_ref().len()).into_iter().max().unwrap_or(0)
    }

    fn check_row(&self, row: usize) -> Result<()> {
        let Checkpoint { manifest, folder, .. } = &*self.checkpoint;
        match manifest.records().get(row).map(|record| record.body) {
            None => Err(Error::invalid(folder.path(), format!("it has no row {row}"))),
            Some(Body::Absent) => {
                let error = Error::incomplete(folder.path(), "one of its chunks is stored nowhere");
                Err(error.for_key(&manifest.entry_of(row).key))
            }
            Some(_) => Ok(()),
        }
    }

    fn check_request(&self, Request { row, offsets, target }: &Request) -> Result<()> {
        let Checkpoint { manifest, folder, .. } = &*self.checkpoint;
        let wanted = Region { offsets, sizes: &target.sizes };
        if wanted.is_empty() {
            return Ok(());
        }
        self.check_row(*row)?;
        let entry = manifest.entry_of(*row);
        let chunk = manifest.region(entry, *row).sizes;
        let problem = if !wanted.lies_within(chunk) {
            format!(
                "{:?} elements from {offsets:?} lie outside its chunk of {chunk:?}",
                target.sizes
            )
        } else if entry.tensor.is_none() || entry.dtype().is_some_and(|d| d.size != target.element)
        {
            "it cannot be read into this dtype".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::invalid(folder.path(), problem).for_key(&entry.key))
    }

    fn probe(&self, context: &Context, rows: impl Iterator<Item = usize>) -> Result<()> {
        // Held throughout, so that two reads of one record share the CRCs that they learn.
        let mut notes = lock(&self.notes);
        let is_new = |row: &usize| {
            self.checkpoint.manifest.record(*row).body == Body::Stock
                && !notes.probed.contains_key(row)
        };
        let slots: Vec<_> = rows.filter(is_new).map(|row| (row, OnceLock::new())).collect();
        self.workers.run(context, 1, &slots, |worker, (row, slot)| {
            let probed = rereading(&self.limits, || worker.probe(*row));
            self.findings_of(worker);
            let probed = probed?;
            slot.get_or_init(|| probed.map(Arc::new));
            Ok(())
        })?;
        for (row, slot) in slots {
            let probed = slot.into_inner().flatten();
            match &probed {
                Some(probed) if probed.has_checksum() => {
                    notes.unsettled.push((row, probed.clone()))
                }
                Some(_) if self.verify => drop(notes.unverifiable.insert(row)),
                _ => {}
            }
            notes.probed.insert(row, probed);
        }
        Ok(())
    }

    fn run<'a>(&self, payloads: &'a [Payload<'a>], tasks: Vec<Task<'a>>) -> Result<Findings> {
        self.run_among(&self.context, 1, payloads, tasks)
    }

    fn run_among<'a>(
        &self,
        context: &Context,
        reads: usize,
        payloads: &'a [Payload<'a>],
        mut tasks: Vec<Task<'a>>,
    ) -> Result<Findings> {
        // A direct request is widened to whole pages. Past the size, it would take another huge
        // page, and the kernel would split it.
        let widening = if self.limits.mode == IoMode::Direct { 2 * PAGE } else { 0 };
        let size = context.request_size(&self.limits) - widening;
        payloads.iter().for_each(|payload| payload.add_tasks(size, &mut tasks));
        let all = Mutex::new(Findings::default());
        tasks.sort_unstable_by_key(|task| (task.file, task.range.start));
        let Limits { stream_sizes: (least, most), max_gap, .. } = self.limits;
        let total: u64 = tasks.iter().map(|task| task.range.end - task.range.start).sum();
        let share = total / self.workers.share(reads) as u64;
        let streams = plan::merge(&tasks, share.clamp(least, most).max(size), max_gap);
        self.workers.run(context, reads, &streams, |worker, stream| {
            let mut jobs = plan::merge(stream, size, max_gap).into_iter();
            let outcome = jobs.try_for_each(|job| rereading(&self.limits, || worker.run(job)));
            let (found, mut all) = (self.findings_of(worker), lock(&all));
            all.foreign.extend(found.foreign);
            all.unverifiable.extend(found.unverifiable);
            outcome
        })?;
        Ok(std::mem::take(&mut lock(&all)))
    }

    fn findings_of(&self, worker: &mut Worker) -> Findings {
        let found = worker.take_findings();
        self.bytes_read.fetch_add(found.bytes_read, Relaxed);
        found
    }
}

/// A dense record's own CRCs do not show that it is the one that belongs here.
fn check_payload(checkpoint: &Checkpoint, row: usize, record: &[u8]) -> Result<()> {
    let manifest = &checkpoint.manifest;
    let range = manifest.checked_range(manifest.entry_of(row), row, manifest.record(row));
    let Range { start, end } = range.unwrap_or_default();
    let blocks = record[start as usize..end as usize].chunks(checksum::BLOCK as usize);
    if blocks.map(checksum::crc).eq(manifest.blocks(row).iter().copied()) {
        return Ok(());
    }
    let offset = manifest.record(row).offset;
    Err(stock::mismatch(checkpoint, row, offset + start..offset + end))
}
