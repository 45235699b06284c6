//! The checksums of one record, gathered from whichever workers hold parts of it.
//!
//! A record is a head, and then one or more payloads, each followed by a tail. A tail holds the CRCs
//! of the payloads before it.

use std::sync::atomic::{AtomicUsize, Ordering::AcqRel};
use std::sync::{Arc, Mutex, OnceLock};

use smallvec::{SmallVec, ToSmallVec};

use crate::format::record::Frame;
use crate::format::{Body, checksum};
use crate::lock;

pub(super) struct Sums {
    pub blocks: SmallVec<[u32; 4]>,
    pub body: Body,
}

/// Bytes within one block. Segments and pieces do not end where blocks do.
struct Fragment {
    at: u64,
    len: u64,
    crc: u32,
}

/// Sums `bytes`, which start at `at` in what the block checksums cover.
fn fragments(at: u64, bytes: &[u8]) -> impl Iterator<Item = Fragment> {
    checksum::split(at..at + bytes.len() as u64).map(move |range| {
        let crc = checksum::crc(&bytes[(range.start - at) as usize..(range.end - at) as usize]);
        Fragment { at: range.start, len: range.end - range.start, crc }
    })
}

#[derive(Default)]
struct Progress {
    fragments: Vec<Fragment>,
    summed: u64,
}

#[derive(Default)]
struct Payload {
    /// Where it starts in what the block checksums cover.
    start: u64,
    len: u64,
    tail_len: usize,
    progress: Mutex<Progress>,
    crc: OnceLock<u32>,
    tail: OnceLock<Vec<u8>>,
}

pub(super) struct RecordChecksums {
    frame: Option<Arc<Frame>>,
    /// Whether the block checksums cover only the one payload, and not the whole record.
    is_dense: bool,
    payloads: SmallVec<[Payload; 1]>,
    unfinished: AtomicUsize,
    sums: Arc<OnceLock<Sums>>,
}

impl RecordChecksums {
    pub fn dense(frame: Arc<Frame>) -> Self {
        Self::new(&frame.storage_lens().to_smallvec(), Some(frame), true)
    }

    pub fn archive(frame: Frame) -> Self {
        Self::new(&frame.storage_lens().to_smallvec(), Some(frame.into()), false)
    }

    /// For a record that the caller gives whole.
    pub fn unframed(len: u64) -> Self {
        Self::new(&[len].to_smallvec(), None, false)
    }

    fn new(lens: &SmallVec<[u64; 1]>, frame: Option<Arc<Frame>>, is_dense: bool) -> Self {
        let mut start = frame.as_ref().filter(|_| !is_dense).map_or(0, |f| f.head().len() as u64);
        let tail_lens = frame.as_deref().map(Frame::tail_lens).unwrap_or_default();
        let payloads = lens.iter().enumerate().map(|(number, &len)| {
            let tail_len = tail_lens.get(number).copied().unwrap_or(0);
            let payload = Payload { start, len, tail_len, ..Payload::default() };
            start += len + tail_len as u64;
            payload
        });
        let (payloads, unfinished) = (payloads.collect(), lens.len().into());
        let this = Self { frame, is_dense, payloads, unfinished, sums: Arc::default() };
        (0..lens.len()).filter(|&number| lens[number] == 0).for_each(|n| this.add(n, 0, &[]));
        this
    }

    pub fn head(&self) -> &[u8] {
        self.frame.as_deref().map_or(&[], Frame::head)
    }

    /// `None` past the last payload.
    pub fn payload_len(&self, number: usize) -> Option<u64> {
        self.payloads.get(number).map(|payload| payload.len)
    }

    pub fn tail_len(&self, number: usize) -> usize {
        self.payloads[number].tail_len
    }

    pub fn record_len(&self) -> u64 {
        let rest = self.payloads.iter().map(|payload| payload.len + payload.tail_len as u64);
        self.head().len() as u64 + rest.sum::<u64>()
    }

    /// The result outlives this object, and is set once every payload has been added.
    pub fn sums(&self) -> Arc<OnceLock<Sums>> {
        self.sums.clone()
    }

    /// Waits for the payloads up to this one to be added. That is never long: a file's segments are
    /// taken in order, and a worker adds all that it holds before it does anything that can block or
    /// fail.
    pub fn tail(&self, number: usize) -> &[u8] {
        let Some(frame) = &self.frame else { return &[] };
        self.payloads[number].tail.get_or_init(|| {
            let crcs = self.payloads[..=number].iter().map(|payload| *payload.crc.wait());
            frame.tail(&crcs.collect::<SmallVec<[_; 4]>>())
        })
    }

    /// Adds the bytes that start at `at` in a payload.
    pub fn add(&self, number: usize, at: u64, bytes: &[u8]) {
        let payload = &self.payloads[number];
        let new: SmallVec<[_; 2]> = fragments(payload.start + at, bytes).collect();
        let mut progress = lock(&payload.progress);
        progress.fragments.extend(new);
        progress.summed += bytes.len() as u64;
        if progress.summed < payload.len {
            return;
        }
        progress.fragments.sort_unstable_by_key(|fragment| fragment.at);
        let combine = |crc, next: &Fragment| checksum::combine(crc, next.crc, next.len);
        payload.crc.get_or_init(|| progress.fragments.iter().fold(0, combine));
        drop(progress);
        if self.unfinished.fetch_sub(1, AcqRel) == 1 {
            self.sums.get_or_init(|| self.complete());
        }
    }

    fn complete(&self) -> Sums {
        let mut blocks = SmallVec::new();
        let mut push = |Fragment { at, len, crc }| match blocks.get_mut(checksum::block_of(at)) {
            Some(block) => *block = checksum::combine(*block, crc, len),
            None => blocks.push(crc),
        };
        let take = |payload: &Payload| std::mem::take(&mut lock(&payload.progress).fragments);
        if self.is_dense {
            self.payloads.iter().flat_map(take).for_each(push);
            let frame_crc = checksum::crc_of_parts([self.head(), self.tail(0)]);
            let body = Body::Dense { payload_at: self.head().len() as u32, frame_crc };
            return Sums { blocks, body };
        }
        fragments(0, self.head()).for_each(&mut push);
        for (number, payload) in self.payloads.iter().enumerate() {
            take(payload).into_iter().for_each(&mut push);
            fragments(payload.start + payload.len, self.tail(number)).for_each(&mut push);
        }
        Sums { blocks, body: Body::Opaque }
    }
}
