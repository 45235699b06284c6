//! Our index: a whole [`Manifest`] as columns, each a 64-bit byte length and little-endian items.

use std::ops::Range;

use crate::format::cursor::Cursor;
use crate::format::{
    Body, FileInfo, Manifest, MemoryFormat, Origin, Parsed, Properties, Record, TensorInfo,
    malformed,
};
use crate::geometry::{Dims, Region};

const NO_RANK: u32 = u32::MAX;
/// The payload offset that marks an opaque row. A real payload follows a zip header, so is not at
/// 0.
const OPAQUE: u32 = 0;
/// The file number that marks a row which is not stored.
const ABSENT: u32 = u32::MAX;
const REQUIRES_GRAD: u8 = 1;
const PIN_MEMORY: u8 = 2;
const MEMORY_FORMAT_SHIFT: u8 = 2;

/// Fails unless dcpfast wrote every row, since no other row has the checksums that an index needs.
pub(super) fn check_complete(manifest: &Manifest) -> Parsed<()> {
    let is_ours = |record: &Record| matches!(record.body, Body::Dense { .. } | Body::Opaque);
    match manifest.records().iter().all(is_ours) {
        true => Ok(()),
        false => Err(malformed!("a chunk has no checksums to put in the index")),
    }
}

/// Appends a manifest's index. Its rows must be written by dcpfast or, in a plan, absent.
pub fn encode(manifest: &Manifest, out: &mut Vec<u8>) {
    let (files, entries, records) = (manifest.files(), manifest.entries(), manifest.records());
    let origin = manifest.origin.clone().unwrap_or_default();
    let tensors = || entries.iter().map(|entry| entry.tensor.as_ref());
    let properties = || tensors().map(|tensor| tensor.map(|tensor| &tensor.properties));
    let frames = records.iter().map(|record| match record.body {
        Body::Dense { payload_at, frame_crc } => (payload_at, frame_crc),
        _ => (OPAQUE, 0),
    });

    strings(out, [&*origin.writer, &*origin.save_id].into_iter());
    column(out, [origin.world_size, origin.rank.unwrap_or(NO_RANK)].map(u32::to_le_bytes));
    strings(out, files.iter().map(|file| &*file.name));
    column(out, files.iter().map(|file| file.size.unwrap_or(0).to_le_bytes()));
    strings(out, entries.iter().map(|entry| &*entry.key));
    strings(out, properties().map(|found| found.map_or("", |found| &found.dtype)));
    strings(out, properties().map(|found| found.map_or("", |found| &found.layout)));
    column(out, properties().map(|found| [found.map_or(0, flags)]));
    column(out, entries.iter().map(|entry| [entry.shape().len() as u8]));
    column(out, entries.iter().flat_map(|entry| entry.shape()).map(|dim| dim.to_le_bytes()));
    column(out, entries.iter().map(|entry| (entry.rows.len() as u32).to_le_bytes()));
    column(out, manifest.coordinates().iter().map(|coordinate| coordinate.to_le_bytes()));
    column(out, records.iter().map(|record| file_of(record).to_le_bytes()));
    column(out, records.iter().map(|record| record.offset.to_le_bytes()));
    column(out, records.iter().map(|record| record.length.to_le_bytes()));
    column(out, frames.clone().map(|(payload_at, _)| payload_at.to_le_bytes()));
    column(out, frames.map(|(_, frame_crc)| frame_crc.to_le_bytes()));
    column(out, (0..records.len()).flat_map(|row| manifest.blocks(row)).map(|b| b.to_le_bytes()));
    column(out, [&manifest.attributes]);
}

fn file_of(record: &Record) -> u32 {
    if record.body == Body::Absent { ABSENT } else { record.file }
}

fn flags(properties: &Properties) -> u8 {
    (u8::from(properties.requires_grad) * REQUIRES_GRAD)
        | (u8::from(properties.pin_memory) * PIN_MEMORY)
        | (properties.memory_format as u8) << MEMORY_FORMAT_SHIFT
}

fn column(out: &mut Vec<u8>, items: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    out.extend([0; 8]);
    let start = out.len();
    items.into_iter().for_each(|item| out.extend_from_slice(item.as_ref()));
    let len = (out.len() - start) as u64;
    out[start - 8..start].copy_from_slice(&len.to_le_bytes());
}

/// Appends strings as two columns: their lengths, and their UTF-8 bytes.
fn strings<'s>(out: &mut Vec<u8>, items: impl Iterator<Item = &'s str> + Clone) {
    column(out, items.clone().map(|item| (item.len() as u32).to_le_bytes()));
    column(out, items);
}

/// The columns in the order that they are stored. Each is consumed as the manifest is built.
#[derive(Clone, Copy)]
enum Column {
    OriginText = 0,
    OriginNumbers = 2,
    FileNames = 3,
    FileSizes = 5,
    Keys = 6,
    DTypes = 8,
    Layouts = 10,
    Flags = 12,
    DimCounts,
    Shapes,
    RowCounts,
    Coordinates,
    Files,
    Offsets,
    Lengths,
    PayloadOffsets,
    FrameCrcs,
    Blocks,
    Attributes,
}

struct Columns<'a>(Vec<Cursor<'a>>);

impl<'a> Columns<'a> {
    #[inline]
    fn of(&mut self, column: Column) -> &mut Cursor<'a> {
        &mut self.0[column as usize]
    }

    fn has_more(&mut self, column: Column) -> bool {
        !self.of(column).rest().is_empty()
    }

    fn string(&mut self, column: Column) -> Parsed<String> {
        let len = self.of(column).u32()?;
        let text = str::from_utf8(self.0[column as usize + 1].take(len.into())?);
        Ok(text.map_err(|_| malformed!("its index holds text that is not UTF-8"))?.to_owned())
    }

    #[inline]
    fn dims(&mut self, column: Column, count: usize) -> Parsed<Dims> {
        let bytes = self.of(column).take(8 * count as u64)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
    }
}

pub fn decode(bytes: &[u8]) -> Parsed<Manifest> {
    let mut input = Cursor::new(bytes);
    let mut next = |_| input.u64().and_then(|len| input.take(len)).map(Cursor::new);
    let mut columns =
        Columns((0..=Column::Attributes as usize).map(&mut next).collect::<Parsed<_>>()?);
    let mut manifest = Manifest::default();
    manifest.origin = Some(Origin {
        writer: columns.string(Column::OriginText)?,
        save_id: columns.string(Column::OriginText)?,
        world_size: columns.of(Column::OriginNumbers).u32()?,
        rank: Some(columns.of(Column::OriginNumbers).u32()?).filter(|&rank| rank != NO_RANK),
    });
    while columns.has_more(Column::FileNames) {
        let name = columns.string(Column::FileNames)?;
        manifest.add_file(FileInfo { name, size: Some(columns.of(Column::FileSizes).u64()?) })?;
    }
    while columns.has_more(Column::Keys) {
        decode_entry(&mut columns, &mut manifest)?;
    }
    let attributes = columns.of(Column::Attributes);
    manifest.attributes = attributes.take(attributes.rest().len() as u64)?.to_vec();
    if columns.0.iter().chain([&input]).any(|column| !column.rest().is_empty()) {
        return Err(malformed!("the columns of its index differ in length"));
    }
    Ok(manifest)
}

/// Returns the file names of the index at `place`, reading only its first columns.
pub(super) fn file_names(
    mut place: Range<u64>,
    read: impl Fn(u64, u64) -> Option<Vec<u8>>,
) -> Option<Vec<String>> {
    let mut take = |len: u64| {
        let end = place.start.checked_add(len).filter(|&end| end <= place.end)?;
        read(std::mem::replace(&mut place.start, end), len)
    };
    let next = |_| take(8).and_then(|len| take(Cursor::new(&len).u64().ok()?));
    let bytes: Vec<_> = (0..Column::FileSizes as usize).map(next).collect::<Option<_>>()?;
    let mut columns = Columns(bytes.iter().map(|column| Cursor::new(column)).collect());
    let mut names = Vec::new();
    while columns.has_more(Column::FileNames) {
        names.push(columns.string(Column::FileNames).ok().filter(|name| !name.is_empty())?);
    }
    Some(names)
}

fn decode_entry(columns: &mut Columns, manifest: &mut Manifest) -> Parsed<()> {
    let key = columns.string(Column::Keys)?;
    let (dtype, layout) = (columns.string(Column::DTypes)?, columns.string(Column::Layouts)?);
    let flags = columns.of(Column::Flags).u8()?;
    let dims = columns.of(Column::DimCounts).u8()?.into();
    let shape = columns.dims(Column::Shapes, dims)?;
    let memory_format = MemoryFormat::from_code((flags >> MEMORY_FORMAT_SHIFT).into());
    let properties = Properties {
        dtype,
        layout,
        requires_grad: flags & REQUIRES_GRAD != 0,
        memory_format: memory_format.ok_or_else(|| malformed!("key {key:?} has unknown flags"))?,
        pin_memory: flags & PIN_MEMORY != 0,
    };
    let tensor = (!properties.dtype.is_empty()).then_some(TensorInfo { properties, shape });
    manifest.add_entry(key, tensor)?;

    let mut blocks = Vec::new();
    for _ in 0..columns.of(Column::RowCounts).u32()? {
        let offsets = columns.dims(Column::Coordinates, dims)?;
        let sizes = columns.dims(Column::Coordinates, dims)?;
        let row = manifest.add_row(Region { offsets: &offsets, sizes: &sizes })?;
        let frame_crc = columns.of(Column::FrameCrcs).u32()?;
        let record = Record {
            file: columns.of(Column::Files).u32()?,
            offset: columns.of(Column::Offsets).u64()?,
            length: columns.of(Column::Lengths).u64()?,
            body: match columns.of(Column::PayloadOffsets).u32()? {
                OPAQUE => Body::Opaque,
                payload_at => Body::Dense { payload_at, frame_crc },
            },
        };
        if record.file == ABSENT {
            continue;
        }
        let entry = &manifest.entries()[manifest.entries().len() - 1];
        let count = manifest.block_count(entry, row, record);
        let count = count.ok_or_else(|| malformed!("{:?} does not fit its record", entry.key))?;
        let sums = columns.of(Column::Blocks).take(4 * count as u64)?;
        blocks.clear();
        blocks.extend(sums.as_chunks().0.iter().copied().map(u32::from_le_bytes));
        manifest.place(row, record, &blocks)?;
    }
    Ok(())
}
