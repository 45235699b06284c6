//! A stretch of a file that one request writes, as references to the bytes that go there.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use super::Piece;
use super::tally::Tally;
use crate::Result;
use crate::error::IoContext;
use crate::memory::{PAGE, Scratch};
use crate::storage::DataFile;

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
        let parts = self.parts.iter().map(Part::bytes);
        if !file.is_direct() {
            return file.write_all(&mut parts.map(IoSlice::new).collect::<Vec<_>>(), self.offset);
        }
        let scratch = scratch.get(self.len as usize).during("get a buffer", file.path())?;
        let mut at = 0;
        for bytes in parts {
            scratch[at..][..bytes.len()].copy_from_slice(bytes);
            at += bytes.len();
        }
        // Only a file's last segment ends within a page, which then goes through the page cache.
        let (pages, rest) = scratch.split_at((self.len / PAGE * PAGE) as usize);
        file.write_all(&mut [pages, rest].map(IoSlice::new), self.offset)
    }
}
