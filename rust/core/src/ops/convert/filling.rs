//! Fills a slab with the elements of a batch: as they are stored, cast, or as a mean of sources.

use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;

use super::items::{Item, Term};
use crate::engine::{Context, Reader, Request};
use crate::error::IoContext;
use crate::format::DType;
use crate::format::number::{self, part_to_average};
use crate::memory::Scratch;
use crate::ops::bands::{Carver, Cuboid, stored_rows};
use crate::ops::misuse;
use crate::ops::source::Source;
use crate::{Error, Result, interrupt, lock};

/// Elements that one thread computes at a time.
const STRETCH: usize = 1 << 18;

/// The overlap of a band and a shard, and its place in the slab.
pub(super) struct Part {
    pub shard: usize,
    pub cuboid: Cuboid,
    pub range: Range<usize>,
}

pub(super) struct Filler<'a> {
    context: &'a Context,
    /// A live model has no reader.
    readers: Vec<(&'a Source, Option<Reader>)>,
    /// The buffer for elements that have been read, and are still to be cast or averaged.
    inputs: Scratch,
}

fn size(dtype: Option<&DType>) -> usize {
    dtype.map_or(0, |dtype| dtype.size as usize)
}

impl<'a> Filler<'a> {
    /// Checks that the sources have what is wanted of each item: a box, or else its records.
    pub fn new(
        context: &'a Context,
        wanted: impl Iterator<Item = (&'a Item<'a>, Option<Cuboid>)>,
    ) -> Result<Self> {
        let mut rows = Vec::<(&Source, Vec<usize>)>::new();
        for (item, hull) in wanted {
            context.check_interrupt()?;
            for input @ Term { source, entry, .. } in item.inputs() {
                let (array, checkpoint) = (item.array(input), &source.checkpoint);
                array.entries().try_for_each(|entry| checkpoint.check_coverage(entry))?;
                let parts =
                    || array.parts(checkpoint, &Vec::from_iter(&hull)).into_iter().flatten();
                let own = match item.dtype {
                    Some(_) => parts().map(|part| part.row).collect(),
                    None => stored_rows(checkpoint, entry),
                };
                match rows.iter_mut().find(|(known, _)| std::ptr::eq(*known, source)) {
                    Some((_, rows)) => rows.extend(own),
                    None => rows.push((source, own)),
                }
            }
        }
        let readers = rows.into_iter().map(|(source, mut rows)| {
            rows.sort_unstable();
            rows.dedup();
            let reader = source.holder.is_none().then(|| source.reader(context, &rows));
            Ok((source, reader.transpose()?))
        });
        Ok(Self { context, readers: readers.collect::<Result<_>>()?, inputs: Scratch::default() })
    }

    fn position(readers: &[(&Source, Option<Reader>)], source: &Source) -> usize {
        readers.iter().position(|(known, _)| std::ptr::eq(*known, source)).unwrap_or(0)
    }

    /// `room` is the bytes that the slab needs, and that the inputs do. Returns whether each item
    /// has rows that only torch can decode.
    pub fn fill(
        &mut self,
        wanted: &[(&Item, &[Part])],
        slab: &mut Scratch,
        room: [usize; 2],
    ) -> Result<Vec<bool>> {
        let slab = slab.get(room[0]).during("get a buffer", Path::new(""))?;
        let inputs = self.inputs.get(room[1]).during("get a buffer", Path::new(""))?;
        let (mut after, mut before) = (Carver::new(slab), Carver::new(inputs));
        let mut requests: Vec<(Option<&Reader>, Vec<Request>)> =
            self.readers.iter().map(|(_, reader)| (reader.as_ref(), Vec::new())).collect();
        for &(item, parts) in wanted.iter().filter(|(_, parts)| !parts.is_empty()) {
            let boxes = Vec::from_iter(parts.iter().map(|part| &part.cuboid));
            for input @ Term { source, entry, .. } in item.inputs() {
                let (array, checkpoint) = (item.array(input), &source.checkpoint);
                let requests = &mut requests[Self::position(&self.readers, source)].1;
                for (Part { cuboid, range, .. }, held) in
                    parts.iter().zip(array.parts(checkpoint, &boxes))
                {
                    let bytes = match item.is_computed() {
                        true => before.take(cuboid.volume() as usize * size(entry.dtype())),
                        false => after.take_at(range.start, range.len()),
                    };
                    array.request(checkpoint, (cuboid, held), bytes, requests)?;
                }
            }
        }
        for ((source, _), (_, requests)) in self.readers.iter().zip(&requests) {
            source.holder.iter().try_for_each(|holder| holder.read(requests))?;
        }
        let foreign = self.context.map(&requests, |(reader, requests)| {
            let Some(reader) = reader else { return Ok(Vec::new()) };
            let foreign = reader.read_until(requests, 1, interrupt::current())?;
            reader.check_finished().map(|()| foreign)
        })?;
        drop(requests);
        let is_foreign = |item: &Item| {
            let rows = |input: Term| &foreign[Self::position(&self.readers, input.source)];
            item.inputs().any(|input| item.array(input).has_any_of(rows(input)))
        };
        let are_foreign = wanted.iter().map(|(item, _)| is_foreign(item)).collect();
        compute(self.context, wanted, inputs, slab).map(|()| are_foreign)
    }

    /// Reads and verifies rows that are not plain tensors.
    pub fn records(&self, rows: impl Iterator<Item = (&'a Source, usize)>) -> Result<Vec<Vec<u8>>> {
        let rows: Vec<_> =
            rows.map(|(source, row)| (Self::position(&self.readers, source), row)).collect();
        let mut records = Vec::new();
        for run in rows.chunk_by(|a, b| a.0 == b.0) {
            let reader = self.readers[run[0].0].1.as_ref();
            let reader = reader.ok_or_else(|| misuse("a live model has no records"))?;
            records.extend(reader.read_records(&Vec::from_iter(run.iter().map(|&(_, row)| row)))?);
        }
        Ok(records)
    }

    /// Finishes the checks of all that was read. Returns how many records had no checksum.
    pub fn settle(&self) -> Result<usize> {
        self.readers
            .iter()
            .filter_map(|(_, reader)| reader.as_ref())
            .map(|reader| reader.settle().map(|()| reader.stats().unverifiable))
            .sum()
    }
}

/// Turns the inputs, which lie by item, then by source and then by part, into the slab's elements.
fn compute(
    context: &Context,
    wanted: &[(&Item, &[Part])],
    mut inputs: &[u8],
    slab: &mut [u8],
) -> Result<()> {
    let (mut after, mut jobs) = (Carver::new(slab), Vec::new());
    for &(item, parts) in wanted.iter().filter(|(item, _)| item.is_computed()) {
        let (count, new_size) =
            (parts.iter().map(|it| it.cuboid.volume() as usize).sum::<usize>(), size(item.dtype));
        let take = |term: Term| {
            let own;
            (own, inputs) = inputs.split_at(count * size(term.entry.dtype()));
            own.chunks(STRETCH * size(term.entry.dtype()))
        };
        let mut terms: Vec<_> = item.inputs().map(take).collect();
        // The parts of a band lie end to end.
        let Some(first) = parts.first() else { continue };
        for target in
            after.take_at(first.range.start, count * new_size).chunks_mut(STRETCH * new_size)
        {
            let terms: Vec<_> = terms.iter_mut().filter_map(Iterator::next).collect();
            jobs.push((item, terms, Mutex::new(target)));
        }
    }
    context.for_each(&jobs, |(item, inputs, target)| {
        let target = &mut **lock(target);
        let terms = item.terms.iter().zip(inputs);
        let terms = terms.filter_map(|(term, &bytes)| {
            Some((part_to_average(term.entry.dtype()?)?, term.weight, bytes))
        });
        let terms: Vec<_> = terms.collect();
        let computed = match (item.dtype.and_then(part_to_average), item.cast) {
            (Some(to), _) if !terms.is_empty() => number::mean(&terms, to, target),
            (_, cast) => cast.map_or(Ok(()), |cast| cast.apply(inputs[0], target)),
        };
        computed.map_err(|number::Overflow| overflow(item))
    })
}

fn overflow(item: &Item) -> Error {
    let dtype = item.dtype.map_or("", |dtype| dtype.name);
    let problem =
        format!("it has a number that is too large for {dtype}, and would become infinite");
    Error::invalid(item.source.path(), problem)
        .for_key(&item.entry.key)
        .advise("Use a dtype with a wider range, or exclude the key")
}
