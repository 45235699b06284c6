//! Memory that I/O goes through: page-aligned buffers, and destinations that threads share.

#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::path::Path;

use memmap2::MmapMut;

use crate::Result;
use crate::error::IoContext;
use crate::geometry::{
    Coverage, Dims, Region, coverage, is_non_overlapping, reach, row_major_strides,
};

/// Direct I/O aligns addresses, offsets and lengths to this, which suits every common device.
pub const PAGE: u64 = 4096;
const HUGE_PAGE: usize = 2 << 20;

/// A page-aligned buffer that is mapped on first use, and costs memory only where it is touched.
///
/// All direct I/O goes through one, at the price of a copy. Its huge pages make one device request
/// of what, from a tensor's own scattered pages, would be several of hundreds of segments each.
#[derive(Default)]
pub struct Scratch(Option<MmapMut>);

impl Scratch {
    pub fn get(&mut self, len: usize) -> io::Result<&mut [u8]> {
        let map = match self.0.take().filter(|map| map.len() >= len) {
            Some(map) => map,
            None => {
                // A whole huge page would double what many threads with small requests hold.
                let unit = if len <= HUGE_PAGE / 2 { HUGE_PAGE / 2 } else { HUGE_PAGE };
                let map = MmapMut::map_anon(len.max(1).next_multiple_of(unit))?;
                #[cfg(target_os = "linux")]
                let _ = map.advise(memmap2::Advice::HugePage);
                map
            }
        };
        Ok(&mut self.0.insert(map)[..len])
    }

    /// Copies the pieces in, end to end.
    pub fn gather(&mut self, pieces: &[&[u8]]) -> io::Result<&mut [u8]> {
        let (gathered, mut at) = (self.get(pieces.iter().map(|piece| piece.len()).sum())?, 0);
        for piece in pieces {
            gathered[at..][..piece.len()].copy_from_slice(piece);
            at += piece.len();
        }
        Ok(gathered)
    }
}

impl AsRef<[u8]> for Scratch {
    fn as_ref(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}

/// A part of a buffer. It keeps the buffer from being reused for as long as it lives.
pub(crate) struct SharedPiece {
    pub buffer: std::sync::Arc<Scratch>,
    pub range: Range<usize>,
}

impl AsRef<[u8]> for SharedPiece {
    fn as_ref(&self) -> &[u8] {
        &(*self.buffer).as_ref()[self.range.clone()]
    }
}

/// Allocates a buffer whose size the file at `path` decides, so that a failure is an error.
pub(crate) fn zeroed(len: u64, path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let len = usize::try_from(len).ok().filter(|&len| bytes.try_reserve_exact(len).is_ok());
    bytes.resize(len.ok_or(rustix::io::Errno::NOMEM.into()).during("hold it in memory", path)?, 0);
    Ok(bytes)
}

/// Copies past the cache. An ordinary store first reads its line from memory, which is wasted on a
/// large tensor that is about to be overwritten.
#[cfg(target_arch = "x86_64")]
pub(crate) fn stream(destination: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    // SAFETY: any bytes are a valid `__m128i`.
    let (head, middle, tail) = unsafe { destination.align_to_mut::<__m128i>() };
    let (before, rest) = source.split_at(head.len());
    let (within, after) = rest.split_at(size_of_val(middle));
    head.copy_from_slice(before);
    tail.copy_from_slice(after);
    for (to, from) in middle.iter_mut().zip(within.as_chunks::<16>().0) {
        // SAFETY: `to` is aligned, `from` has 16 bytes, and the fence comes before any other access.
        unsafe { _mm_stream_si128(to, _mm_loadu_si128(from.as_ptr().cast())) }
    }
    // SAFETY: every x86-64 processor has it.
    unsafe { _mm_sfence() }
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn stream(destination: &mut [u8], source: &[u8]) {
    destination.copy_from_slice(source);
}

/// A strided array to read into. No two of its elements share a byte, so threads that write
/// different elements need no lock.
pub struct Target<'a> {
    start: *mut u8,
    len: u64,
    pub(crate) sizes: Dims,
    /// In bytes.
    pub(crate) strides: Dims,
    pub(crate) element: u64,
    memory: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a `&mut` to its elements, and every write through it is an `unsafe` call
// whose caller rules out races.
unsafe impl Send for Target<'_> {}
// SAFETY: as above.
unsafe impl Sync for Target<'_> {}

impl<'a> Target<'a> {
    /// `None` if the elements overlap or do not fit in `bytes`.
    pub fn strided(
        bytes: &'a mut [u8],
        sizes: &[u64],
        strides: &[u64],
        element: u64,
    ) -> Option<Self> {
        // SAFETY: `bytes` is borrowed exclusively for `'a`.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len() as u64, sizes, strides, element) }
    }

    pub fn row_major(bytes: &'a mut [u8], sizes: &[u64], element: u64) -> Option<Self> {
        Self::strided(bytes, sizes, &row_major_strides(sizes, element), element)
    }

    /// Cuts a row-major array into boxes. `None` unless they hold each of its elements once.
    pub fn tiles<'r>(
        bytes: &'a mut [u8],
        shape: &[u64],
        element: u64,
        boxes: impl Iterator<Item = Region<'r>> + Clone,
    ) -> Option<Vec<Self>> {
        let whole = Self::row_major(bytes, shape, element)?;
        let tile = |Region { offsets, sizes }| {
            let skipped: u64 = offsets.iter().zip(&whole.strides).map(|(at, step)| at * step).sum();
            let start = whole.start.wrapping_add(skipped as usize);
            let len = whole.len.checked_sub(skipped)?;
            // SAFETY: it lies within `bytes`, which is borrowed exclusively for `'a`, and shares no
            // element with another box.
            unsafe { Self::from_raw(start, len, sizes, &whole.strides, element) }
        };
        let is_exact = boxes.clone().all(|region| region.lies_within(shape))
            && coverage(shape, boxes.clone()) == Coverage::Exact;
        is_exact.then(|| boxes.map(tile).collect())?
    }

    /// `None` if the elements overlap or do not fit in `len` bytes.
    ///
    /// # Safety
    ///
    /// `len` bytes from `start` must stay allocated and writable for `'a`, and nothing else may use
    /// the bytes of the elements meanwhile. The bytes between elements may belong to others.
    pub unsafe fn from_raw(
        start: *mut u8,
        len: u64,
        sizes: &[u64],
        strides: &[u64],
        element: u64,
    ) -> Option<Self> {
        let used = reach(sizes, strides, element).filter(|&used| used <= len)?;
        (sizes.len() == strides.len() && is_non_overlapping(sizes, strides, element)).then(|| {
            Self {
                start,
                len: used,
                sizes: sizes.into(),
                strides: strides.into(),
                element,
                memory: PhantomData,
            }
        })
    }

    /// Most of the time that it takes to fill new memory goes to page faults.
    pub(crate) fn prepare_to_fill(&self) {
        if self.sizes.iter().product::<u64>() * self.element == self.len {
            crate::pages::prefer_huge_if_new(self.start, self.len as usize);
        }
    }

    /// The same elements with other dimensions: for each, the present one that runs along it, or
    /// none for a size of one. `None` if that uses a dimension twice, or drops a longer one.
    pub fn with_dims(self, dims: &[Option<usize>]) -> Option<Self> {
        let uses = |own| dims.iter().filter(|&&dim| dim == Some(own)).count();
        let is_kept = |(own, &size)| uses(own) == 1 || uses(own) == 0 && size == 1;
        let take = |numbers: &Dims, absent| -> Option<Dims> {
            dims.iter()
                .map(|dim| dim.map_or(Some(absent), |dim| numbers.get(dim).copied()))
                .collect()
        };
        let (sizes, strides) = (take(&self.sizes, 1)?, take(&self.strides, self.element)?);
        self.sizes.iter().enumerate().all(is_kept).then_some(Self { sizes, strides, ..self })
    }

    /// Its sizes, and its strides in bytes.
    pub fn layout(&self) -> (&[u64], &[u64]) {
        (&self.sizes, &self.strides)
    }

    /// From its first byte to its last.
    pub fn addresses(&self) -> Range<u64> {
        let start = self.start.addr() as u64;
        start..start + self.len
    }

    /// # Safety
    ///
    /// The range must hold only bytes of elements, and nothing else may use them while the slice
    /// lives.
    #[allow(clippy::mut_from_ref)]
    #[inline]
    pub(crate) unsafe fn bytes(&self, offset: u64, len: u64) -> &mut [u8] {
        assert!(offset <= self.len && len <= self.len - offset, "a run lies outside its target");
        // SAFETY: in bounds, as just checked; exclusive, as the caller promises.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset as usize), len as usize) }
    }
}
