//! From requests to the byte ranges that are read together.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;

use super::Request;
use crate::format::record::{Layout, Signs};
use crate::format::{DType, Record, checksum};
use crate::geometry::StridedCopy;
use crate::memory::Target;

/// What becomes of each block's CRC.
#[derive(Clone, Copy)]
pub(super) enum Check<'a> {
    Skip,
    Against(&'a [u32]),
    /// It is noted, to be combined with the others when all are known.
    Learn(&'a [OnceLock<u32>]),
}

impl Check<'_> {
    pub fn only_if(self, wanted: bool) -> Self {
        if wanted { self } else { Self::Skip }
    }
}

pub(super) struct Transfer<'a> {
    pub copy: StridedCopy,
    pub target: &'a Target<'a>,
}

/// Checksummed bytes in a file, and where they are to go.
pub(super) struct Payload<'a> {
    pub row: usize,
    pub file: u32,
    /// Where it starts in the file.
    pub start: u64,
    pub len: u64,
    pub check: Check<'a>,
    /// Set if the stored elements need their signs flipped.
    pub signs: Option<(Signs, &'static DType)>,
    /// With none, the blocks whose CRC is still to be learnt are read.
    pub transfers: Vec<Transfer<'a>>,
    /// Where within a block an earlier read stopped, and the CRC of the block up to there.
    pub resume: Option<(u64, u32)>,
    /// Where within a block this read stops, and a place for the CRC of the block up to there.
    pub pause: Option<(u64, AtomicU32)>,
}

impl<'a> Payload<'a> {
    /// `range` lies within the record.
    pub fn new(row: usize, record: Record, range: Range<u64>, check: Check<'a>) -> Self {
        let (start, len) = (record.offset + range.start, range.end - range.start);
        let (file, transfers) = (record.file, Vec::new());
        Self { row, file, start, len, check, signs: None, transfers, resume: None, pause: None }
    }

    /// The boxes of the requests must lie within `layout`, and `layout` within the payload.
    pub fn copying(mut self, layout: &Layout, requests: &[&'a Request<'a>]) -> Self {
        self.signs = layout.signs.any().then_some((layout.signs, layout.dtype));
        self.transfers.extend(requests.iter().map(|Request { offsets, target, .. }| {
            let skipped: u64 =
                offsets.iter().zip(&layout.strides).map(|(at, step)| at * step).sum();
            let Target { sizes, strides, element, .. } = target;
            let start = layout.start + skipped;
            Transfer {
                copy: StridedCopy::new(sizes, *element, start, &layout.strides, strides),
                target,
            }
        }));
        self
    }

    /// `target` is a plain array of as many bytes as the payload has.
    pub fn copying_bytes(mut self, target: &'a Target<'a>) -> Self {
        if self.len > 0 {
            let copy = StridedCopy::new(&[self.len], 1, 0, &[1], &[1]);
            self.transfers.push(Transfer { copy, target });
        }
        self
    }

    /// Adds a task for each stretch of needed blocks, of at most `size` bytes.
    pub fn add_tasks(&'a self, size: u64, tasks: &mut Vec<Task<'a>>) {
        let first = tasks.len();
        for block in checksum::split(self.hull()).filter(|block| self.needs(block)) {
            let range = self.start + block.start..self.start + block.end;
            match tasks[first..].last_mut() {
                Some(last)
                    if last.range.end == range.start && range.end - last.range.start <= size =>
                {
                    last.range.end = range.end;
                }
                _ => tasks.push(Task {
                    row: self.row,
                    file: self.file,
                    range,
                    work: Work::Blocks(self),
                }),
            }
        }
    }

    /// From the first byte that is wanted to the last.
    pub fn wanted(&self) -> Range<u64> {
        let ranges = self.transfers.iter().map(|transfer| transfer.copy.source_range());
        let hull = ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        hull.or(self.resume.map(|(at, _)| at..at + 1)).unwrap_or(0..self.len)
    }

    /// What is wanted, in whole blocks if they are to be checked by this read alone.
    fn hull(&self) -> Range<u64> {
        let Range { start, end } = self.wanted();
        if matches!(self.check, Check::Skip) {
            return start..end;
        }
        let start = self.resume.map_or(start - start % checksum::BLOCK, |(at, _)| at);
        let block_end = end.next_multiple_of(checksum::BLOCK).min(self.len);
        start..self.pause.as_ref().map_or(block_end, |(at, _)| *at)
    }

    fn needs(&self, block: &Range<u64>) -> bool {
        match (&self.transfers[..], self.check) {
            ([], Check::Learn(sums)) if self.resume.is_none() => {
                sums[checksum::block_of(block.start)].get().is_none()
            }
            ([], _) => true,
            (transfers, _) => transfers.iter().any(|transfer| transfer.copy.touches(block)),
        }
    }
}

pub(super) enum Work<'a> {
    Blocks(&'a Payload<'a>),
    /// A whole stock record, to be parsed once it is in memory.
    Archive(&'a [&'a Request<'a>]),
}

/// No two tasks of one payload overlap, which is what lets workers share its targets.
pub(super) struct Task<'a> {
    pub row: usize,
    pub file: u32,
    /// Within the file.
    pub range: Range<u64>,
    pub work: Work<'a>,
}

impl<'a> Task<'a> {
    pub fn archive(row: usize, record: Record, requests: &'a [&'a Request<'a>]) -> Self {
        let range = record.offset..record.offset + record.length;
        Self { row, file: record.file, range, work: Work::Archive(requests) }
    }
}

/// Groups sorted tasks: close neighbours in one file, within `size` bytes.
pub(super) fn merge<'t, 'a>(tasks: &'t [Task<'a>], size: u64, max_gap: u64) -> Vec<&'t [Task<'a>]> {
    let mut start = tasks.first().map_or(0, |task| task.range.start);
    let groups = tasks.chunk_by(|last, next| {
        let gap = next.range.start.checked_sub(last.range.end).filter(|_| next.file == last.file);
        let joins = gap.is_some_and(|gap| gap <= max_gap) && next.range.end - start <= size;
        if !joins {
            start = next.range.start;
        }
        joins
    });
    groups.collect()
}
