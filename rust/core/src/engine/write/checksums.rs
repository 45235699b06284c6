//! The checksums of one record, gathered from whichever workers hold parts of it.

use std::sync::{Arc, Mutex, OnceLock};

use smallvec::SmallVec;

use crate::format::checksum;
use crate::format::record::Frame;
use crate::lock;

pub(super) struct Sums {
    pub blocks: SmallVec<[u32; 4]>,
    /// Of the record's bytes before and after the payload.
    pub frame_crc: u32,
}

/// Payload bytes within one block. Segments and pieces do not end where blocks do.
struct Fragment {
    at: u64,
    len: u64,
    crc: u32,
}

#[derive(Default)]
struct Progress {
    fragments: Vec<Fragment>,
    summed: u64,
}

pub(super) struct RecordChecksums {
    payload_len: u64,
    frame: Option<Frame>,
    tail_len: usize,
    progress: Mutex<Progress>,
    tail: OnceLock<Vec<u8>>,
    sums: Arc<OnceLock<Sums>>,
}

impl RecordChecksums {
    pub fn new(payload_len: u64, frame: Option<Frame>) -> Self {
        let tail_len = frame.as_ref().map_or(0, |frame| frame.tail(0).len());
        let (progress, tail, sums) = Default::default();
        let checksums = Self { payload_len, frame, tail_len, progress, tail, sums };
        if payload_len == 0 {
            checksums.complete(Vec::new());
        }
        checksums
    }

    pub fn head(&self) -> &[u8] {
        self.frame.as_ref().map_or(&[], Frame::head)
    }

    pub fn payload_len(&self) -> u64 {
        self.payload_len
    }

    pub fn tail_len(&self) -> usize {
        self.tail_len
    }

    pub fn record_len(&self) -> u64 {
        (self.head().len() + self.tail_len) as u64 + self.payload_len
    }

    /// The result outlives this object, and is set once the whole payload has been added.
    pub fn sums(&self) -> Arc<OnceLock<Sums>> {
        self.sums.clone()
    }

    /// Waits for the whole payload to be added. That is never long: a file's segments are taken in
    /// order, and a worker adds all that it holds before it does anything that can block or fail.
    pub fn tail(&self) -> &[u8] {
        self.tail.wait()
    }

    /// Adds payload bytes that start at `at`.
    pub fn add(&self, at: u64, bytes: &[u8]) {
        let fragments = checksum::split(at..at + bytes.len() as u64).map(|range| {
            let crc = checksum::crc(&bytes[(range.start - at) as usize..(range.end - at) as usize]);
            Fragment { at: range.start, len: range.end - range.start, crc }
        });
        let fragments: SmallVec<[_; 2]> = fragments.collect();
        let mut progress = lock(&self.progress);
        progress.fragments.extend(fragments);
        progress.summed += bytes.len() as u64;
        if progress.summed == self.payload_len {
            self.complete(std::mem::take(&mut progress.fragments));
        }
    }

    fn complete(&self, mut fragments: Vec<Fragment>) {
        fragments.sort_unstable_by_key(|fragment| fragment.at);
        let mut blocks = SmallVec::from_elem(0, checksum::block_count(self.payload_len));
        for Fragment { at, len, crc } in fragments {
            let block = &mut blocks[checksum::block_of(at)];
            *block = checksum::combine(*block, crc, len);
        }
        let whole = || checksum::combine_blocks(blocks.iter().copied(), self.payload_len);
        let tail = self.frame.as_ref().map(|frame| frame.tail(whole())).unwrap_or_default();
        let frame_crc = checksum::crc_of_parts([self.head(), &tail]);
        self.sums.get_or_init(|| Sums { blocks, frame_crc });
        self.tail.get_or_init(|| tail);
    }
}
