//! A stretch of a file that one request writes, as references to the bytes that go there.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use super::Piece;
use super::tally::Tally;
use crate::Result;
use crate::error::IoContext;
use crate::memory::{PAGE, Scratch, whole_pages};
use crate::storage::DataFile;

/// Below this, copying costs less than one more buffer in the request.
const WORTH_BORROWING: u64 = 64 << 10;

#[derive(Clone)]
enum Source {
    Head,
    /// A piece, and where its first byte lies in the payload.
    Payload(Piece, u64),
    Tail,
}

/// Some of the bytes of one record.
#[derive(Clone)]
pub(super) struct Part {
    tally: Arc<Tally>,
    source: Source,
    range: Range<usize>,
}

impl Part {
    pub fn head(tally: &Arc<Tally>) -> Self {
        Self { tally: tally.clone(), source: Source::Head, range: 0..tally.head().len() }
    }

    pub fn payload(tally: &Arc<Tally>, piece: Piece, at: u64) -> Self {
        let range = 0..(*piece).as_ref().len();
        Self { tally: tally.clone(), source: Source::Payload(piece, at), range }
    }

    pub fn tail(tally: &Arc<Tally>) -> Self {
        Self { tally: tally.clone(), source: Source::Tail, range: 0..tally.tail_len() }
    }

    pub fn len(&self) -> u64 {
        self.range.len() as u64
    }

    /// Removes and returns up to `len` bytes.
    pub fn split_off_front(&mut self, len: u64) -> Self {
        let cut = self.range.start + len.min(self.len()) as usize;
        Self { range: std::mem::replace(&mut self.range.start, cut)..cut, ..self.clone() }
    }

    /// The same bytes, with no hold on the caller's piece.
    fn detached(self) -> Self {
        let Source::Payload(_, at) = self.source else { return self };
        Self::payload(&self.tally, Arc::new(self.bytes().to_vec()), at + self.range.start as u64)
    }

    fn bytes(&self) -> &[u8] {
        let whole = match &self.source {
            Source::Head => self.tally.head(),
            Source::Payload(piece, _) => (**piece).as_ref(),
            Source::Tail => self.tally.tail(),
        };
        &whole[self.range.clone()]
    }
}

#[derive(Default)]
pub(super) struct Segment {
    /// A multiple of the page size.
    offset: u64,
    len: u64,
    parts: Vec<Part>,
}

impl Segment {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn end(&self) -> u64 {
        self.offset + self.len
    }

    pub fn push(&mut self, part: Part) {
        self.len += part.len();
        self.parts.push(part);
    }

    /// Takes everything, and leaves the empty segment that follows.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self { offset: self.end(), ..Self::default() })
    }

    /// Takes the whole pages, and leaves a copy of the rest, which holds on to no piece.
    pub fn take_whole_pages(&mut self) -> Self {
        let Self { offset, len, parts } = std::mem::take(self);
        let whole = len / PAGE * PAGE;
        let mut front = Self { offset, ..Self::default() };
        self.offset = offset + whole;
        for mut part in parts {
            if front.len < whole {
                front.push(part.split_off_front(whole - front.len));
            }
            if part.len() > 0 {
                self.push(part.detached());
            }
        }
        front
    }

    /// Must come before [`Self::write`].
    pub fn checksum(&self) {
        for part in &self.parts {
            if let Source::Payload(_, at) = part.source {
                part.tally.add(at + part.range.start as u64, part.bytes());
            }
        }
    }

    pub fn write(&self, file: &DataFile, scratch: &mut Scratch) -> Result<()> {
        let mut buffers = if file.is_direct() {
            self.aligned(scratch.get(self.len as usize).during("get a buffer", file.path())?)
        } else {
            self.parts.iter().map(|part| IoSlice::new(part.bytes())).collect()
        };
        file.write_all(&mut buffers, self.offset)
    }

    /// The segment as page-aligned buffers. Pages that lie in memory as they do in the file are
    /// borrowed, and the rest is copied to its own place in `scratch`.
    fn aligned<'a>(&'a self, scratch: &'a mut [u8]) -> Vec<IoSlice<'a>> {
        let mut borrowed = Vec::new();
        let mut at = 0;
        for bytes in self.parts.iter().map(Part::bytes) {
            let pages = whole_pages(at as u64..(at + bytes.len()) as u64);
            let in_step = bytes.as_ptr().addr().wrapping_sub(at).is_multiple_of(PAGE as usize);
            let place = &mut scratch[at..at + bytes.len()];
            if in_step && pages.end - pages.start >= WORTH_BORROWING {
                let (from, to) = (pages.start as usize - at, pages.end as usize - at);
                place[..from].copy_from_slice(&bytes[..from]);
                place[to..].copy_from_slice(&bytes[to..]);
                borrowed.push((at + from, &bytes[from..to]));
            } else {
                place.copy_from_slice(bytes);
            }
            at += bytes.len();
        }
        let mut buffers = Vec::with_capacity(2 * borrowed.len() + 2);
        let mut done = 0;
        for (start, pages) in borrowed {
            buffers.extend([&scratch[done..start], pages]);
            done = start + pages.len();
        }
        // Only a file's last segment ends within a page, which then goes through the page cache.
        let whole = scratch.len() - scratch.len() % PAGE as usize;
        buffers.extend([&scratch[done..whole], &scratch[whole..]]);
        buffers.into_iter().filter(|buffer| !buffer.is_empty()).map(IoSlice::new).collect()
    }
}
