//! A stretch of a file that one request writes, as references to the bytes that go there.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::checksums::RecordChecksums;
use super::{Piece, Probe};
use crate::Result;
use crate::error::IoContext;
use crate::format::checksum;
use crate::memory::Scratch;
use crate::store::Upload;

#[derive(Clone)]
enum Source {
    Head,
    Payload {
        piece: Piece,
        /// Which of the record's payloads it is part of.
        number: usize,
        /// Where the piece's first byte lies in the payload.
        at: u64,
        /// Whether the piece is the writer's own copy, and not the caller's.
        is_copy: bool,
        probe: Option<Arc<Probe>>,
    },
    Tail(usize),
}

/// Some of the bytes of one record.
#[derive(Clone)]
pub(super) struct Span {
    checksums: Arc<RecordChecksums>,
    source: Source,
    range: Range<usize>,
}

impl Span {
    pub fn head(checksums: &Arc<RecordChecksums>) -> Self {
        Self {
            checksums: checksums.clone(),
            source: Source::Head,
            range: 0..checksums.head().len(),
        }
    }

    pub fn payload(
        checksums: &Arc<RecordChecksums>,
        number: usize,
        piece: Piece,
        at: u64,
        probe: Option<Arc<Probe>>,
    ) -> Self {
        let range = 0..(*piece).as_ref().len();
        let source = Source::Payload { piece, number, at, is_copy: false, probe };
        Self { checksums: checksums.clone(), source, range }
    }

    pub fn tail(checksums: &Arc<RecordChecksums>, number: usize) -> Self {
        Self {
            checksums: checksums.clone(),
            source: Source::Tail(number),
            range: 0..checksums.tail_len(number),
        }
    }

    pub fn len(&self) -> u64 {
        self.range.len() as u64
    }

    /// Removes and returns up to `len` bytes.
    pub fn split_off_front(&mut self, len: u64) -> Self {
        let cut = self.range.start + len.min(self.len()) as usize;
        Self { range: std::mem::replace(&mut self.range.start, cut)..cut, ..self.clone() }
    }

    /// The same bytes, with no hold on the caller's piece, and so already probed.
    fn detached(self) -> Self {
        let Source::Payload { number, at, is_copy: false, ref probe, .. } = self.source else {
            return self;
        };
        let (piece, at) = (Arc::new(self.bytes().to_vec()), at + self.range.start as u64);
        probe.iter().for_each(|probe| probe.add(at, &piece));
        Self {
            source: Source::Payload { piece, number, at, is_copy: true, probe: None },
            range: 0..self.range.len(),
            ..self
        }
    }

    fn may_change(&self) -> bool {
        matches!(&self.source, Source::Payload { probe: Some(probe), .. } if probe.needs_a_copy())
    }

    /// Checksums and probes a payload's bytes, a block at a time so that they stay in the CPU's
    /// cache. With `room`, it copies each block there first, and reads the copy.
    fn inspect(&self, mut room: Option<&mut [u8]>) {
        let Source::Payload { number, at, probe, .. } = &self.source else { return };
        let (start, bytes) = (at + self.range.start as u64, self.bytes());
        for block in checksum::split(start..start + self.len()) {
            let within = (block.start - start) as usize..(block.end - start) as usize;
            let mut bytes = &bytes[within.clone()];
            if let Some(room) = &mut room {
                room[within.clone()].copy_from_slice(bytes);
                bytes = &room[within];
            }
            // The digest goes first, since it fetches from memory faster.
            probe.iter().for_each(|probe| probe.add(block.start, bytes));
            self.checksums.add(*number, block.start, bytes);
        }
    }

    fn bytes(&self) -> &[u8] {
        let whole = match &self.source {
            Source::Head => self.checksums.head(),
            Source::Payload { piece, .. } => (**piece).as_ref(),
            Source::Tail(number) => self.checksums.tail(*number),
        };
        &whole[self.range.clone()]
    }
}

#[derive(Default)]
pub(super) struct Segment {
    /// A multiple of the store's unit for parts.
    offset: u64,
    len: u64,
    spans: Vec<Span>,
}

impl Segment {
    pub fn at(offset: u64) -> Self {
        Self { offset, ..Self::default() }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn end(&self) -> u64 {
        self.offset + self.len
    }

    pub fn push(&mut self, span: Span) {
        self.len += span.len();
        self.spans.push(span);
    }

    /// Takes everything, and leaves the empty segment that follows.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::at(self.end()))
    }

    /// Takes the whole units, and leaves a copy of the rest, which holds on to no piece.
    pub fn take_whole_units(&mut self, unit: u64) -> Self {
        let Self { offset, len, spans } = std::mem::take(self);
        let whole = len / unit * unit;
        let mut front = Self::at(offset);
        self.offset = offset + whole;
        for mut span in spans {
            if front.len < whole {
                front.push(span.split_off_front(whole - front.len));
            }
            if span.len() > 0 {
                self.push(span.detached());
            }
        }
        front
    }

    /// Checksums the segment and writes it. If the store sends a copy anyway, or the bytes may
    /// change, it makes that copy first, and calls `released` once it has dropped the pieces.
    pub fn write(
        self,
        upload: &dyn Upload,
        scratch: &mut Scratch,
        released: impl Fn(),
    ) -> Result<()> {
        let Self { offset, len, ref spans } = self;
        if len == 0 {
            return Ok(());
        }
        let inspect_in_place = || spans.iter().for_each(|span| span.inspect(None));
        if !upload.sends_a_copy() && !spans.iter().any(Span::may_change) {
            inspect_in_place();
            return upload.write_part(
                offset,
                &Vec::from_iter(spans.iter().map(Span::bytes)),
                scratch,
            );
        }
        // Other workers may be waiting for these checksums, whatever becomes of the save.
        let room = scratch.get(len as usize).inspect_err(|_| inspect_in_place());
        self.gather(room.during("get a buffer", Path::new(""))?);
        released();
        upload.write_gathered(offset, len as usize, scratch)
    }

    /// Checksums the segment, and copies it.
    pub fn gather(self, mut room: &mut [u8]) {
        let mut frames = Vec::new();
        for span in &self.spans {
            let own;
            (own, room) = room.split_at_mut(span.range.len());
            match span.source {
                Source::Payload { .. } => span.inspect(Some(own)),
                Source::Head | Source::Tail(_) => frames.push((span, own)),
            }
        }
        // A tail waits for the checksums of its payloads.
        frames.into_iter().for_each(|(span, own)| own.copy_from_slice(span.bytes()));
    }
}
