//! Writes a DCP checkpoint: one data file for each rank, and the usual commit.

use std::collections::HashSet;

use super::Job;
use super::destination::Step;
use super::pump::{Pumped, Sink, carried_rows};
use super::select::Item;
use crate::engine::{self, CommitOptions, Content, FileId, Piece, Writer, names};
use crate::format::{Manifest, Origin, Parsed, nesting};
use crate::ops::source::Source;
use crate::store::{self, Location};
use crate::{Error, Result, VERSION};

struct DcpSink<'a> {
    source: &'a Source,
    items: &'a [Item<'a>],
    writer: Writer,
    token: &'a str,
    /// Each rank's data file, opened when the rank first has something to store.
    files: Vec<Option<FileId>>,
}

impl DcpSink<'_> {
    fn file(&mut self, rank: u32) -> FileId {
        let open = || self.writer.open_file(names::data_file(rank, 0, self.token));
        *self.files[rank as usize].get_or_insert_with(open)
    }
}

impl Sink for DcpSink<'_> {
    fn writer(&mut self) -> &mut Writer {
        &mut self.writer
    }

    fn begin(&mut self, item: usize, shard: usize) -> Result<()> {
        let Item { key, dtype: Some(dtype), shards, .. } = &self.items[item] else { return Ok(()) };
        let content = Content::Dense { dtype, region: shards[shard].cuboid.region() };
        let file = self.file(shards[shard].rank);
        self.writer.begin(file, engine::Item { key, content })
    }

    fn append(&mut self, item: usize, shard: usize, piece: Piece) -> Result<()> {
        let file = self.file(self.items[item].shards[shard].rank);
        self.writer.append(file, piece)
    }

    fn record(&mut self, item: usize, row: usize, bytes: Piece) -> Result<()> {
        let Item { key, entry, .. } = &self.items[item];
        let (region, len) =
            (self.source.manifest().region(entry, row), (*bytes).as_ref().len() as u64);
        let content = match &entry.tensor {
            Some(tensor) => Content::Archive { dtype: &tensor.properties.dtype, region, len },
            None => Content::Value { len },
        };
        let file = self.file(((row - entry.rows.start) % self.files.len()) as u32);
        self.writer.begin(file, engine::Item { key, content })?;
        self.writer.append(file, bytes)
    }
}

/// `before_commit` runs once all of the source has been read, and has passed its checksums.
pub(super) fn write(job: &Job, folder: &Location, before_commit: Step) -> Result<Pumped> {
    let Job { context, source, items, world_size, .. } = *job;
    let token = &store::token()?;
    let pump = job.pump()?;
    let writer = Writer::create(context, folder)?;
    let mut sink = DcpSink { source, items, writer, token, files: vec![None; world_size as usize] };
    let mut pumped = pump.run(&mut sink, job.progress)?;
    let plan = plan(job, &pumped.foreign, token).map_err(|e| Error::format(source.path(), e))?;
    before_commit()?;
    let report = pumped.finish(sink.writer, false)?;
    let options = CommitOptions {
        origin: Origin {
            writer: VERSION.to_owned(),
            save_id: token.clone(),
            world_size,
            rank: None,
        },
        overwrite: job.overwrite,
        stock_file_names: false,
        shared_filesystem: true,
        visibility_timeout: None,
    };
    engine::commit(context, folder, plan, &[report], &options)?;
    Ok(pumped)
}

fn plan(job: &Job, carried: &HashSet<usize>, save_id: &str) -> Parsed<Manifest> {
    let Job { source, items, .. } = *job;
    let (old, mut plan) = (source.manifest(), Manifest::default());
    for (index, item) in items.iter().enumerate() {
        plan.add_entry(item.key.clone(), item.entry.tensor.clone())?;
        match item.dtype.filter(|_| !carried.contains(&index)) {
            Some(dtype) => {
                plan.set_dtype(index, dtype.name);
                item.shards.iter().try_for_each(|s| plan.add_row(s.cuboid.region()).map(drop))?;
            }
            None => {
                let mut rows = carried_rows(source, item).into_iter();
                rows.try_for_each(|row| plan.add_row(old.region(item.entry, row)).map(drop))?;
            }
        }
    }
    let moves = items.iter().map(|item| (&*item.entry.key, (&*item.key, &*item.path)));
    let identity = [&*job.destination.location.to_string(), save_id];
    plan.attributes = nesting::follow(&old.attributes, &moves.collect(), identity)?;
    Ok(plan)
}
