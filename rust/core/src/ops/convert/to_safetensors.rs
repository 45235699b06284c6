//! Writes one safetensors file, or the shards and the index of a Hugging Face folder.

use std::cmp::Reverse;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::pump::{Pumped, Sink, write_bare};
use super::select::Item;
use super::{Job, LeftOut};
use crate::engine::{FileId, Piece, Writer};
use crate::format::nesting;
use crate::format::safetensors::{self, Metadata, Tensor};
use crate::ops::source::{HUB_INDEX, HUB_WEIGHTS};
use crate::store::Location;
use crate::{Error, ErrorKind, Result};

/// A file, and the items in it.
pub(super) struct Volume {
    pub name: String,
    items: Range<usize>,
}

fn tensor(item: &Item) -> Option<Tensor> {
    Some(Tensor { key: item.key.clone(), dtype: item.dtype?, shape: item.entry.shape().into() })
}

/// Removes the items that the format has no place for.
pub(super) fn leave_out(items: &mut Vec<Item>, left_out: &mut Vec<LeftOut>) {
    items.retain(|item| {
        let reason = match tensor(item) {
            Some(tensor) if tensor.is_storable() => return true,
            _ if item.entry.tensor.is_none() => "safetensors holds only tensors",
            _ => "safetensors cannot hold a tensor of this type or name",
        };
        left_out.push(LeftOut { name: item.key.clone(), reason });
        false
    });
}

/// Splits the items among files, in order. Within a file, wider dtypes go first, so that every
/// tensor is aligned.
pub(super) fn split(items: &mut [Item], max_size: u64) -> Vec<Volume> {
    let (mut ranges, mut size) = (Vec::<Range<usize>>::new(), 0u64);
    for (index, item) in items.iter().enumerate() {
        size = size.saturating_add(item.byte_len());
        match ranges.last_mut() {
            Some(last) if size <= max_size => last.end += 1,
            _ => {
                size = item.byte_len();
                ranges.push(index..index + 1);
            }
        }
    }
    let count = ranges.len();
    let volume = |(range, number): (Range<usize>, usize)| {
        items[range.clone()].sort_by_key(|item| Reverse(item.dtype.map(|dtype| dtype.size)));
        let shard = format!("model-{number:05}-of-{count:05}.safetensors");
        Volume { name: if count == 1 { HUB_WEIGHTS.to_owned() } else { shard }, items: range }
    };
    ranges.into_iter().zip(1..).map(volume).collect()
}

struct SafetensorsSink<'a> {
    job: &'a Job<'a>,
    volumes: std::iter::Peekable<std::slice::Iter<'a, Volume>>,
    metadata: Metadata,
    writer: Writer,
    file: Option<FileId>,
}

impl Sink for SafetensorsSink<'_> {
    fn writer(&mut self) -> &mut Writer {
        &mut self.writer
    }

    fn begin(&mut self, item: usize, shard: usize) -> Result<()> {
        let Some(volume) = self.volumes.next_if(|next| next.items.start == item) else {
            return Ok(());
        };
        let file = self.writer.open_file(volume.name.clone());
        self.file.replace(file).into_iter().try_for_each(|full| self.writer.close_file(full))?;
        let tensors: Vec<_> =
            self.job.items[volume.items.clone()].iter().filter_map(tensor).collect();
        let header = safetensors::encode_header(&tensors, &self.metadata);
        let header = header.map_err(|cause| Error::format(Path::new(&volume.name), cause))?;
        self.append(item, shard, Arc::new(header))
    }

    fn append(&mut self, _: usize, _: usize, piece: Piece) -> Result<()> {
        self.file.map_or(Ok(()), |file| write_bare(&mut self.writer, file, piece))
    }

    fn record(&mut self, item: usize, _: usize, _: Piece) -> Result<()> {
        let problem = "it is no plain tensor, which is all that safetensors holds. Exclude it";
        let error = Error::new(ErrorKind::Unsupported, self.job.source.path(), problem);
        Err(error.for_key(&self.job.items[item].entry.key))
    }
}

/// Writes the files, and an index if there are several.
pub(super) fn write(job: &Job, folder: &Location, volumes: &[Volume]) -> Result<Pumped> {
    let metadata = nesting::safetensors_metadata(&job.source.manifest().attributes);
    let mut metadata = metadata.map_err(|cause| Error::format(job.source.path(), cause))?;
    // transformers refuses a file that does not state its format.
    metadata.entry("format".to_owned()).or_insert_with(|| "pt".to_owned());
    let pump = job.pump()?;
    let writer = Writer::create(job.context, folder)?;
    let mut sink =
        SafetensorsSink { job, volumes: volumes.iter().peekable(), metadata, writer, file: None };
    let mut pumped = pump.run(&mut sink, job.progress)?;
    if volumes.len() > 1 {
        let places = volumes.iter().flat_map(|volume| {
            job.items[volume.items.clone()].iter().map(|item| (&*item.key, &*volume.name))
        });
        let total_size = job.items.iter().map(Item::byte_len).sum();
        let index = safetensors::encode_index(&places.collect(), total_size);
        let file = sink.writer.open_file(HUB_INDEX.to_owned());
        write_bare(&mut sink.writer, file, Arc::new(index))?;
    }
    pumped.finish(sink.writer, true)?;
    Ok(pumped)
}
