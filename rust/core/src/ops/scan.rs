//! Reads tensors band by band, in bounded memory, to look at their elements.

use super::Progress;
use super::arrays::Array;
use super::bands::{Carver, Cuboid, bands};
use super::source::Source;
use crate::Result;
use crate::engine::{Context, Reader};
use crate::error::IoContext;
use crate::format::Entry;
use crate::memory::Scratch;

const BATCH_BYTES: u64 = 32 << 20;
/// Elements that one thread looks at in one go.
pub(super) const STRETCH: usize = 1 << 18;

pub(super) struct Scanner<'a> {
    pub source: &'a Source,
    pub reader: Reader,
    buffer: Scratch,
}

impl<'a> Scanner<'a> {
    pub fn new<'e>(
        context: &Context,
        source: &'a Source,
        entries: impl Iterator<Item = &'e Entry>,
    ) -> Result<Self> {
        Ok(Self { source, reader: source.prepare(context, entries)?, buffer: Scratch::default() })
    }

    /// The bytes of each band; `None` for those of a tensor that only torch can decode.
    pub fn read(&mut self, bands: &[(Array, &Cuboid)]) -> Result<Vec<Option<&[u8]>>> {
        let checkpoint = &self.source.checkpoint;
        let lens = bands
            .iter()
            .map(|(array, band)| array.dtype().map(|it| (band.volume() * it.size) as usize));
        let buffer =
            self.buffer.get(lens.clone().flatten().sum::<usize>().max(BATCH_BYTES as usize));
        let buffer = buffer.during("get a buffer", self.source.path())?;
        let (mut carver, mut requests) = (Carver::new(buffer), Vec::new());
        for (&(array, band), len) in bands.iter().zip(lens.clone()) {
            let Some(len) = len.filter(|&len| len > 0) else { continue };
            let parts = array.parts(checkpoint, &[band]).remove(0);
            array.request(checkpoint, (band, parts), carver.take(len), &mut requests)?;
        }
        let foreign = self.reader.read(&requests)?;
        drop(requests);
        let mut carver = Carver::new(buffer);
        let band = |(&(array, _), len): (&(Array, _), Option<usize>)| {
            Some(&*carver.take(len?)).filter(|_| !array.has_any_of(&foreign))
        };
        Ok(bands.iter().zip(lens).map(band).collect())
    }
}

/// Cuts arrays, each a shape and the size of an element, into batches of bands. `visit` is given the
/// number of each band's array.
pub(super) fn for_each_batch(
    context: &Context,
    arrays: &[(&[u64], u64)],
    progress: Progress,
    mut visit: impl FnMut(&[(usize, Cuboid)]) -> Result<()>,
) -> Result<()> {
    let cut = |array: usize| {
        bands(arrays[array].0, BATCH_BYTES / arrays[array].1).map(move |it| (array, it))
    };
    let len = |(array, band): &(usize, Cuboid)| band.volume() * arrays[*array].1;
    let sizes = arrays.iter().map(|&(shape, width)| Cuboid::whole(shape).volume() * width);
    let (mut done, total) = (0, sizes.fold(0, u64::saturating_add));
    let mut all = (0..arrays.len()).flat_map(cut).peekable();
    while all.peek().is_some() {
        context.check_interrupt()?;
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(band) = all.next_if(|band| bytes + len(band) <= BATCH_BYTES) {
            bytes += len(&band);
            batch.push(band);
        }
        visit(&batch)?;
        done += bytes;
        progress(done, total);
    }
    Ok(())
}

/// The bytes of up to `count` elements from the start of each tensor. They are verified only if
/// `is_trusted`, which can take all of a record.
pub(super) fn first_elements(
    context: &Context,
    source: &Source,
    entries: &[&Entry],
    count: u64,
    is_trusted: bool,
) -> Result<Vec<Option<Vec<u8>>>> {
    let (mut scanner, mut found) =
        (Scanner::new(context, source, entries.iter().copied())?, Vec::new());
    for entries in entries.chunks(1024) {
        let starts: Vec<_> =
            entries.iter().filter_map(|it| bands(it.shape(), count).next()).collect();
        let read = scanner
            .read(&Vec::from_iter(entries.iter().copied().map(Array::Stored).zip(&starts)))?;
        found.extend(read.into_iter().map(|bytes| bytes.map(<[u8]>::to_vec)));
    }
    if is_trusted {
        scanner.reader.settle()?;
    }
    Ok(found)
}
