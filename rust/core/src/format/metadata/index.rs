//! Our index: a whole [`Manifest`] as columns, each a 64-bit byte length and little-endian items.

use std::borrow::Cow;
use std::ops::Range;

use crate::format::cursor::Cursor;
use crate::format::manifest::is_name;
use crate::format::{
    Body, DType, FileInfo, Manifest, MemoryFormat, Origin, Parsed, Properties, Record, TensorInfo,
    checksum, malformed,
};
use crate::geometry::{Region, volume};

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
    with_length(out, |out| out.extend_from_slice(&manifest.attributes));
}

fn file_of(record: &Record) -> u32 {
    if record.body == Body::Absent { ABSENT } else { record.file }
}

fn flags(properties: &Properties) -> u8 {
    (u8::from(properties.requires_grad) * REQUIRES_GRAD)
        | (u8::from(properties.pin_memory) * PIN_MEMORY)
        | (properties.memory_format as u8) << MEMORY_FORMAT_SHIFT
}

fn column<const N: usize>(out: &mut Vec<u8>, items: impl IntoIterator<Item = [u8; N]>) {
    with_length(out, |out| out.extend(items.into_iter().flatten()));
}

fn with_length(out: &mut Vec<u8>, append: impl FnOnce(&mut Vec<u8>)) {
    out.extend([0; 8]);
    let start = out.len();
    append(out);
    let len = (out.len() - start) as u64;
    out[start - 8..start].copy_from_slice(&len.to_le_bytes());
}

/// Appends strings as two columns: their lengths, and their UTF-8 bytes.
fn strings<'s>(out: &mut Vec<u8>, items: impl Iterator<Item = &'s str> + Clone) {
    column(out, items.clone().map(|item| (item.len() as u32).to_le_bytes()));
    with_length(out, |out| items.for_each(|item| out.extend_from_slice(item.as_bytes())));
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

    #[inline]
    fn text(&mut self, column: Column) -> Parsed<&'a [u8]> {
        let len = self.of(column).u32()?;
        self.0[column as usize + 1].take(len.into())
    }

    fn string(&mut self, column: Column) -> Parsed<String> {
        Ok(utf8(self.text(column)?)?.to_owned())
    }
}

fn utf8(text: &[u8]) -> Parsed<&str> {
    str::from_utf8(text).map_err(|_| malformed!("its index holds text that is not UTF-8"))
}

fn numbers(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes)
}

/// Reads an index in place: each entry, followed by each of its rows. It allocates for neither.
pub struct Index<'a> {
    columns: Columns<'a>,
    /// The last entry's, which the next is likely to have too.
    dtype: (&'a str, Option<&'static DType>),
    coordinates: Vec<u64>,
    blocks: Vec<u32>,
}

pub struct IndexEntry<'a> {
    pub key: &'a [u8],
    /// `None` for a value.
    pub dtype: Option<&'a str>,
    pub row_count: u32,
    layout: &'a [u8],
    flags: u8,
    shape: &'a [u8],
}

pub struct IndexRow<'a> {
    pub region: Region<'a>,
    /// `None` if the row is stored nowhere.
    pub record: Option<Record>,
    pub blocks: &'a [u32],
}

impl<'a> Index<'a> {
    /// Returns it with a manifest of its origin, its files and its attributes.
    pub fn open(bytes: &'a [u8]) -> Parsed<(Self, Manifest)> {
        let mut input = Cursor::new(bytes);
        let mut next = |_| input.u64().and_then(|len| input.take(len)).map(Cursor::new);
        let mut columns =
            Columns((0..=Column::Attributes as usize).map(&mut next).collect::<Parsed<_>>()?);
        columns.0.push(input);
        let mut manifest = Manifest::default();
        manifest.origin = Some(Origin {
            writer: columns.string(Column::OriginText)?,
            save_id: columns.string(Column::OriginText)?,
            world_size: columns.of(Column::OriginNumbers).u32()?,
            rank: Some(columns.of(Column::OriginNumbers).u32()?).filter(|&rank| rank != NO_RANK),
        });
        while columns.has_more(Column::FileNames) {
            let name = columns.string(Column::FileNames)?;
            manifest
                .add_file(FileInfo { name, size: Some(columns.of(Column::FileSizes).u64()?) })?;
        }
        let attributes = columns.of(Column::Attributes);
        manifest.attributes = attributes.take(attributes.rest().len() as u64)?.to_vec();
        Ok((Self { columns, dtype: ("", None), coordinates: vec![], blocks: vec![] }, manifest))
    }

    /// Returns `None` after the last entry, if no column has anything left.
    #[inline]
    pub fn entry(&mut self) -> Parsed<Option<IndexEntry<'a>>> {
        let columns = &mut self.columns;
        if !columns.has_more(Column::Keys) {
            let is_spent = columns.0.iter().all(|column| column.rest().is_empty());
            let uneven = || malformed!("the columns of its index differ in length");
            return is_spent.then_some(None).ok_or_else(uneven);
        }
        let (key, dtype) = (columns.text(Column::Keys)?, columns.text(Column::DTypes)?);
        if dtype.iter().ne(self.dtype.0.as_bytes()) {
            let name = Some(utf8(dtype)?).filter(|name| name.is_empty() || is_name(name));
            let name = name.ok_or_else(|| malformed!("key {:?} has no valid dtype", shown(key)))?;
            self.dtype = (name, DType::named(name));
        }
        let dims = columns.of(Column::DimCounts).u8()?;
        Ok(Some(IndexEntry {
            key,
            dtype: Some(self.dtype.0).filter(|name| !name.is_empty()),
            row_count: columns.of(Column::RowCounts).u32()?,
            layout: columns.text(Column::Layouts)?,
            flags: columns.of(Column::Flags).u8()?,
            shape: columns.of(Column::Shapes).take(8 * u64::from(dims))?,
        }))
    }

    /// Reads the next row of the last entry.
    #[inline]
    pub fn row(&mut self, entry: &IndexEntry) -> Parsed<IndexRow<'_>> {
        let Self { columns, dtype: (_, dtype), coordinates, blocks } = self;
        coordinates.clear();
        coordinates
            .extend(numbers(columns.of(Column::Coordinates).take(2 * entry.shape.len() as u64)?));
        let (offsets, sizes) = coordinates.split_at(coordinates.len() / 2);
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
        let record = Some(record).filter(|record| record.file != ABSENT);
        blocks.clear();
        if let Some(record) = record {
            let checked = record.checked_range(|| volume(sizes)?.checked_mul((*dtype)?.size));
            let misfit = || malformed!("{:?} does not fit its record", shown(entry.key));
            let checked = checked.ok_or_else(misfit)?;
            let count = checksum::block_count(checked.end - checked.start);
            let sums = columns.of(Column::Blocks).take(4 * count as u64)?;
            blocks.extend(sums.as_chunks().0.iter().copied().map(u32::from_le_bytes));
        }
        Ok(IndexRow { region: Region { offsets, sizes }, record, blocks })
    }
}

fn shown(key: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(key)
}

impl IndexEntry<'_> {
    fn tensor(&self) -> Parsed<Option<TensorInfo>> {
        let (flags, layout) = (self.flags, utf8(self.layout)?);
        let unknown = || malformed!("key {:?} has unknown flags", shown(self.key));
        let memory_format = MemoryFormat::from_code((flags >> MEMORY_FORMAT_SHIFT).into());
        let memory_format = memory_format.ok_or_else(unknown)?;
        Ok(self.dtype.map(|dtype| TensorInfo {
            properties: Properties {
                dtype: dtype.to_owned(),
                layout: layout.to_owned(),
                requires_grad: flags & REQUIRES_GRAD != 0,
                memory_format,
                pin_memory: flags & PIN_MEMORY != 0,
            },
            shape: numbers(self.shape).collect(),
        }))
    }
}

pub fn decode(bytes: &[u8]) -> Parsed<Manifest> {
    let (mut index, mut manifest) = Index::open(bytes)?;
    while let Some(entry) = index.entry()? {
        manifest.add_entry(utf8(entry.key)?.to_owned(), entry.tensor()?)?;
        for _ in 0..entry.row_count {
            let IndexRow { region, record, blocks } = index.row(&entry)?;
            let row = manifest.add_row(region)?;
            record.map_or(Ok(()), |record| manifest.place(row, record, blocks))?;
        }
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
