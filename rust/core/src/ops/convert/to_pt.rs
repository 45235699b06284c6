//! Writes the nested state dict as `torch.save` would.

use std::path::Path;
use std::sync::Arc;

use super::pump::{Pumped, Sink, carried_rows, write_bare};
use super::select::Item;
use super::{Job, LeftOut};
use crate::engine::{FileId, Piece, Writer};
use crate::format::checksum;
use crate::format::nesting::Step;
use crate::format::saved::{self, Packer, Stored};
use crate::store::Location;
use crate::{Error, ErrorKind, Result};

struct PtSink<'a> {
    job: &'a Job<'a>,
    writer: Writer,
    file: FileId,
    packer: Packer,
    leaves: Vec<(&'a [Step], Stored<'a>)>,
    left_out: &'a mut Vec<LeftOut>,
    /// The CRC so far of the storage that is being written. `remaining` counts its bytes to come.
    crc: u32,
    remaining: u64,
}

impl PtSink<'_> {
    fn put(&mut self, bytes: Vec<u8>) -> Result<()> {
        write_bare(&mut self.writer, self.file, Arc::new(bytes))
    }

    fn close_if_full(&mut self) -> Result<()> {
        let tail = (self.remaining == 0).then(|| self.packer.close_storage(self.crc));
        tail.map_or(Ok(()), |tail| self.put(tail))
    }
}

impl Sink for PtSink<'_> {
    fn writer(&mut self) -> &mut Writer {
        &mut self.writer
    }

    fn begin(&mut self, item: usize, _: usize) -> Result<()> {
        let item @ Item { dtype: Some(dtype), .. } = &self.job.items[item] else { return Ok(()) };
        let (shape, first_key) = (item.entry.shape(), self.packer.next_key());
        self.leaves.push((&item.path, Stored::Tensor { dtype, shape, first_key }));
        (self.crc, self.remaining) = (0, item.byte_len());
        let head = self.packer.open_storage(self.remaining);
        self.put(head)?;
        self.close_if_full()
    }

    fn append(&mut self, _: usize, _: usize, piece: Piece) -> Result<()> {
        let bytes = (*piece).as_ref();
        self.crc = checksum::combine(self.crc, checksum::crc(bytes), bytes.len() as u64);
        self.remaining -= bytes.len() as u64;
        write_bare(&mut self.writer, self.file, piece)?;
        self.close_if_full()
    }

    fn record(&mut self, item: usize, _: usize, bytes: Piece) -> Result<()> {
        let (source, item) = (self.job.source, &self.job.items[item]);
        if carried_rows(source, item).len() > 1 {
            let problem = "it is no plain tensor, so only torch can join its chunks. Exclude it";
            let error = Error::new(ErrorKind::Unsupported, source.path(), problem);
            return Err(error.for_key(&item.entry.key));
        }
        let Ok((pickle, storages)) = saved::unpack((*bytes).as_ref()) else {
            let reason = "its planner stored it in a form that is not torch.save's";
            self.left_out.push(LeftOut { name: item.key.clone(), reason });
            return Ok(());
        };
        self.leaves.push((&item.path, Stored::Value { pickle, first_key: self.packer.next_key() }));
        storages.into_iter().try_for_each(|storage| {
            let entry = self.packer.storage(storage);
            self.put(entry)
        })
    }
}

/// Fails, before anything is read, if the keys cannot form a nested dict.
pub(super) fn check_nesting(items: &[Item]) -> Result<()> {
    let leaves: Vec<_> = items.iter().map(|item| (&*item.path, Stored::Nothing)).collect();
    saved::nest(&leaves).map(drop).map_err(|cause| Error::format(Path::new(""), cause))
}

pub(super) fn write(
    job: &Job,
    folder: &Location,
    name: &str,
    left_out: &mut Vec<LeftOut>,
) -> Result<Pumped> {
    let pump = job.pump()?;
    let mut writer = Writer::create(job.context, folder)?;
    let (file, (packer, head)) = (writer.open_file(name.to_owned()), Packer::start());
    let mut sink =
        PtSink { job, writer, file, packer, leaves: Vec::new(), left_out, crc: 0, remaining: 0 };
    sink.put(head)?;
    let mut pumped = pump.run(&mut sink, job.progress)?;
    let PtSink { mut writer, packer, leaves, .. } = sink;
    let pickle = saved::nest(&leaves).map_err(|cause| Error::format(job.source.path(), cause))?;
    write_bare(&mut writer, file, Arc::new(packer.finish(&pickle)))?;
    pumped.finish(writer, true)?;
    Ok(pumped)
}
