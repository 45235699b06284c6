//! A worker of the read pipeline: reads one job, checks it, and delivers it.
//!
//! Workers write into targets that they share. That is sound because a target's elements do not
//! overlap, each is copied from one place in one payload, and each byte of a payload belongs to one
//! task.

#![allow(unsafe_code)]

use std::io::IoSliceMut;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::plan::{Check, Payload, Task, Transfer, Work};
use super::stock::{self, Probed};
use super::{Request, SMALL_STOCK_RECORD};
use crate::Result;
use crate::engine::Checkpoint;
use crate::engine::checkpoint::missing_if_not_found;
use crate::error::IoContext;
use crate::format::zip::Excerpt;
use crate::format::{Body, checksum};
use crate::memory::{self, PAGE, Scratch};
use crate::store::{IoMode, Object};

/// Below this, copying costs less than one more buffer in the request.
const WORTH_READING_IN_PLACE: u64 = 16 << 10;
/// A shorter run is copied through the cache.
const WORTH_STREAMING: u64 = 16 << 10;
/// A plain record has all its headers this close to its ends, even if they are page-aligned.
const PROBE: u64 = 32 << 10;
/// And this close if they are not, which is tried first for a small record.
const SHORT_PROBE: u64 = 1280;
/// Widening a piece below this size to whole pages would read much of it twice.
const WORTH_READING_DIRECTLY: u64 = 64 << 10;

/// The rows that turned out to need the caller's attention, and what it took to read them all.
#[derive(Default)]
pub(super) struct Findings {
    pub foreign: Vec<usize>,
    pub unverifiable: Vec<usize>,
    pub bytes_read: u64,
}

pub(super) struct Worker {
    checkpoint: Arc<Checkpoint>,
    mode: IoMode,
    verify: bool,
    /// Jobs come in file order, so one open file is enough however many there are.
    file: Option<((u32, IoMode), Arc<dyn Object>)>,
    pub scratch: Scratch,
    findings: Findings,
}

/// The part of a task that a buffered read puts straight into its target.
struct InPlace<'a> {
    /// Within the file.
    start: u64,
    bytes: &'a mut [u8],
}

impl Worker {
    pub fn new(checkpoint: &Arc<Checkpoint>, mode: IoMode, verify: bool) -> Self {
        Self {
            checkpoint: checkpoint.clone(),
            mode,
            verify,
            file: None,
            scratch: Scratch::default(),
            findings: Findings::default(),
        }
    }

    pub fn take_findings(&mut self) -> Findings {
        std::mem::take(&mut self.findings)
    }

    fn open(&mut self, id: u32, mode: IoMode) -> Result<Arc<dyn Object>> {
        if let Some((_, file)) = self.file.as_ref().filter(|(open, _)| *open == (id, mode)) {
            return Ok(file.clone());
        }
        let file = self.checkpoint.file(id).open_lazily(mode).map_err(missing_if_not_found)?;
        let file = Arc::<dyn Object>::from(file);
        self.file = Some(((id, mode), file.clone()));
        Ok(file)
    }

    /// Parses a stock record from its two ends.
    pub fn probe(&mut self, row: usize) -> Result<Option<Probed>> {
        let is_small = self.checkpoint.manifest.record(row).length <= SMALL_STOCK_RECORD;
        if is_small && let Some(probed) = self.probe_with(row, SHORT_PROBE, IoMode::Buffered)? {
            return Ok(Some(probed));
        }
        self.probe_with(row, PROBE, self.mode)
    }

    fn probe_with(&mut self, row: usize, len: u64, mode: IoMode) -> Result<Option<Probed>> {
        let record = self.checkpoint.manifest.record(row);
        let (len, end) = (len.min(record.length), record.offset + record.length);
        let ends = self.open(record.file, mode).and_then(|file| {
            Ok((file.read_vec(record.offset, len)?, file.read_vec(end - len, len)?))
        });
        let (head, tail) =
            ends.map_err(|e| e.for_key(&self.checkpoint.manifest.entry_of(row).key))?;
        self.findings.bytes_read += 2 * len;
        let excerpt = Excerpt { head: &head, tail: &tail, len: record.length };
        let plain = stock::parse(&self.checkpoint, row, excerpt, self.verify)?;
        Ok(plain.map(|plain| Probed::new(plain, self.verify)))
    }

    pub fn run(&mut self, tasks: &[Task]) -> Result<()> {
        let (Some(first), Some(last)) = (tasks.first(), tasks.last()) else { return Ok(()) };
        let checkpoint = self.checkpoint.clone();
        let blame =
            |error: crate::Error| error.for_key(&checkpoint.manifest.entry_of(first.row).key);
        let is_piece =
            matches!(first.work, Work::Blocks(it) if it.resume.is_some() || it.pause.is_some());
        let is_small = is_piece && last.range.end - first.range.start < WORTH_READING_DIRECTLY;
        let mode = if is_small { IoMode::Buffered } else { self.mode };
        let file = self.open(first.file, mode).map_err(blame)?;
        let direct = file.mode() == IoMode::Direct;
        let unit = if direct { PAGE } else { 1 };
        let (start, end) = (first.range.start / unit * unit, last.range.end);
        let scratch = self.scratch.get((end.next_multiple_of(unit) - start) as usize);
        let scratch = scratch.during("get a buffer", file.path())?;
        let in_place = tasks.iter().map(|task| if direct { None } else { in_place(task) });
        let mut in_place: Vec<_> = in_place.collect();
        let read = file.read(&mut scatter(scratch, start, &mut in_place), start, end);
        read.map_err(missing_if_not_found).map_err(blame)?;
        self.findings.bytes_read += end - start;

        for (task, in_place) in tasks.iter().zip(in_place) {
            let bytes = &mut scratch
                [(task.range.start - start) as usize..(task.range.end - start) as usize];
            match task.work {
                Work::Blocks(payload) => {
                    deliver(&checkpoint, payload, task.range.start, bytes, in_place)?;
                }
                Work::Archive(requests) => {
                    unpack(
                        &checkpoint,
                        task.row,
                        requests,
                        bytes,
                        self.verify,
                        &mut self.findings,
                    )?;
                }
            }
        }
        Ok(())
    }
}

fn in_place<'a>(task: &Task<'a>) -> Option<InPlace<'a>> {
    let Work::Blocks(payload @ Payload { signs: None, .. }) = task.work else { return None };
    let [Transfer { copy, target }] = &payload.transfers[..] else { return None };
    let run = copy.as_single_run()?;
    let run_start = payload.start + run.source;
    let range = task.range.start.max(run_start)..task.range.end.min(run_start + run.len);
    let len = range.end.checked_sub(range.start).filter(|&len| len >= WORTH_READING_IN_PLACE)?;
    // SAFETY: these bytes of the run come from this task's range, so no other task has them, and
    // `deliver` copies only what lies before and after them.
    let bytes = unsafe { target.bytes(range.start - run_start, len) };
    Some(InPlace { start: range.start, bytes })
}

/// The buffers of one request: `scratch`, which stands for the file from `start` on, with the
/// in-place parts swapped in.
fn scatter<'b>(
    mut scratch: &'b mut [u8],
    mut start: u64,
    in_place: &'b mut [Option<InPlace>],
) -> Vec<IoSliceMut<'b>> {
    let mut buffers = Vec::new();
    for part in in_place.iter_mut().flatten() {
        let (before, rest) = scratch.split_at_mut((part.start - start) as usize);
        scratch = &mut rest[part.bytes.len()..];
        start = part.start + part.bytes.len() as u64;
        buffers.extend([before, part.bytes]);
    }
    buffers.push(scratch);
    buffers.into_iter().filter(|buffer| !buffer.is_empty()).map(IoSliceMut::new).collect()
}

/// Checks and copies out `bytes`, which stand for the file from `start` on.
fn deliver(
    checkpoint: &Checkpoint,
    payload: &Payload,
    start: u64,
    bytes: &mut [u8],
    in_place: Option<InPlace>,
) -> Result<()> {
    let in_place = in_place.unwrap_or(InPlace { start, bytes: &mut [] });
    let (before, rest) = bytes.split_at_mut((in_place.start - start) as usize);
    let after = &mut rest[in_place.bytes.len()..];
    let before_at = start - payload.start;
    let in_place_at = before_at + before.len() as u64;
    let after_at = in_place_at + in_place.bytes.len() as u64;

    let parts = [(before_at, &*before), (in_place_at, &*in_place.bytes), (after_at, &*after)];
    for block in checksum::split(before_at..after_at + after.len() as u64) {
        // A block is copied right after its checksum, while it is still in the cache.
        let copy = || {
            for (at, part) in [parts[0], parts[2]].into_iter().filter(|_| payload.signs.is_none()) {
                copy_runs(payload, at.max(block.start), clip(part, at, &block));
            }
        };
        let crc = || {
            let before = payload.resume.filter(|&(at, _)| at == block.start).map_or(0, |it| it.1);
            let own = checksum::crc_of_parts(parts.map(|(at, part)| clip(part, at, &block)));
            checksum::combine(before, own, block.end - block.start)
        };
        if let Some((_, so_far)) = payload.pause.as_ref().filter(|(at, _)| *at == block.end) {
            so_far.store(crc(), Relaxed);
            copy();
            continue;
        }
        let index = checksum::block_of(block.start);
        let intact = match payload.check {
            Check::Skip => true,
            Check::Against(sums) => sums[index] == crc(),
            Check::Learn(sums) => {
                let crc = crc();
                *sums[index].get_or_init(|| crc) == crc
            }
        };
        if !intact {
            return Err(stock::mismatch(
                checkpoint,
                payload.row,
                payload.start + block.start..payload.start + block.end,
            ));
        }
        copy();
    }
    if payload.signs.is_some() {
        copy_out(payload, before_at, before);
        copy_out(payload, after_at, after);
    }
    Ok(())
}

/// The part of `bytes`, which start at `at`, that lies in `range`.
fn clip<'b>(bytes: &'b [u8], at: u64, range: &Range<u64>) -> &'b [u8] {
    let index = |offset: u64| offset.saturating_sub(at).min(bytes.len() as u64) as usize;
    &bytes[index(range.start)..index(range.end)]
}

/// `bytes` are those of the payload from `at` on.
fn copy_out(payload: &Payload, at: u64, bytes: &mut [u8]) {
    if let Some((signs, dtype)) = payload.signs {
        signs.apply(dtype, bytes);
    }
    copy_runs(payload, at, bytes);
}

fn copy_runs(payload: &Payload, at: u64, bytes: &[u8]) {
    if bytes.is_empty() {
        return;
    }
    for Transfer { copy, target } in &payload.transfers {
        copy.for_each_run(&(at..at + bytes.len() as u64), |run| {
            // SAFETY: the run comes from this task's range, so no other task has its target.
            let destination = unsafe { target.bytes(run.target, run.len) };
            let source = &bytes[(run.source - at) as usize..][..run.len as usize];
            match run.len >= WORTH_STREAMING {
                true => memory::stream(destination, source),
                false => destination.copy_from_slice(source),
            }
        });
    }
}

/// Parses, checks and copies out a whole stock record.
fn unpack(
    checkpoint: &Checkpoint,
    row: usize,
    requests: &[&Request],
    bytes: &mut [u8],
    verify: bool,
    findings: &mut Findings,
) -> Result<()> {
    let record = checkpoint.manifest.record(row);
    let mut decompressed;
    let mut bytes = bytes;
    if record.body == Body::StockZstd {
        decompressed = stock::decompress(checkpoint, row, bytes)?;
        bytes = &mut decompressed;
    }
    let Some(plain) = stock::parse(checkpoint, row, Excerpt::whole(bytes), verify)? else {
        findings.foreign.push(row);
        return Ok(());
    };
    let stored = &mut bytes[plain.payload.start as usize..plain.payload.end as usize];
    match plain.crc {
        Some(crc) if verify && crc != checksum::crc(stored) => {
            return Err(stock::mismatch(
                checkpoint,
                row,
                record.offset..record.offset + record.length,
            ));
        }
        None if verify => findings.unverifiable.push(row),
        _ => {}
    }
    let payload = Payload::new(row, record, plain.payload, Check::Skip);
    copy_out(&payload.copying(&plain.layout, requests), 0, stored);
    Ok(())
}
