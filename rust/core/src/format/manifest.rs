//! What a checkpoint holds and where, in flat columns with no allocation per chunk.
//!
//! An *entry* is one key. A *row* is one stored thing: a chunk of a tensor, or a non-tensor value.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::OnceLock;

use super::schema::{self, KeptByRanks};
use super::{DType, MAX_NAME, Parsed, long_name, malformed, reserve, unsupported};
use crate::geometry::{self, Coverage, Dims, MAX_DIMS, Region};
use crate::simd::prefetch;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemoryFormat {
    #[default]
    Contiguous = 0,
    ChannelsLast = 1,
    Preserve = 2,
}

impl MemoryFormat {
    /// Decodes torch's `_MEM_FORMAT_ENCODING`.
    pub fn from_code(code: u64) -> Option<Self> {
        [Self::Contiguous, Self::ChannelsLast, Self::Preserve].get(code as usize).copied()
    }
}

/// torch's `TensorProperties`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Properties {
    /// As in `torch.<dtype>`; possibly one that [`DType`] does not know.
    pub dtype: String,
    /// As in `torch.<layout>`.
    pub layout: String,
    pub requires_grad: bool,
    pub memory_format: MemoryFormat,
    pub pin_memory: bool,
}

impl Properties {
    pub fn plain(dtype: &str) -> Self {
        Self {
            dtype: dtype.to_owned(),
            layout: "strided".to_owned(),
            requires_grad: false,
            memory_format: MemoryFormat::Contiguous,
            pin_memory: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    pub properties: Properties,
    pub shape: Dims,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: String,
    /// `None` for a non-tensor value.
    pub tensor: Option<TensorInfo>,
    pub rows: Range<usize>,
    first_coordinate: usize,
}

impl Entry {
    /// `None` for a value, and for a dtype that only torch can decode.
    pub fn dtype(&self) -> Option<&'static DType> {
        DType::named(&self.tensor.as_ref()?.properties.dtype)
    }

    /// Empty for a value.
    pub fn shape(&self) -> &[u64] {
        self.tensor.as_ref().map_or(&[], |tensor| &tensor.shape)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Body {
    /// The row is listed, but stored nowhere.
    #[default]
    Absent,
    /// Written by stock torch: only the record itself says what is in it.
    Stock,
    /// Written by stock torch, and compressed with zstd.
    StockZstd,
    /// A row-major chunk that starts `payload_at` bytes into the record. Its block checksums cover
    /// the payload, and `frame_crc` the rest.
    Dense { payload_at: u32, frame_crc: u32 },
    /// Bytes that a planner or torch made. Its block checksums cover the whole record.
    Opaque,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub file: u32,
    pub offset: u64,
    pub length: u64,
    pub body: Body,
}

impl Record {
    /// The bytes that its block checksums cover. `payload_len` is asked only of a dense chunk.
    #[inline]
    pub(super) fn checked_range(
        self,
        payload_len: impl FnOnce() -> Option<u64>,
    ) -> Option<Range<u64>> {
        match self.body {
            Body::Opaque => Some(0..self.length),
            Body::Dense { payload_at, .. } => {
                let end = payload_len()?.checked_add(payload_at.into())?;
                (end <= self.length).then_some(payload_at.into()..end)
            }
            Body::Absent | Body::Stock | Body::StockZstd => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileInfo {
    /// Relative to the checkpoint's directory.
    pub name: String,
    /// The file's size, which stock torch does not record.
    pub size: Option<u64>,
}

/// The save that wrote a checkpoint of ours.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// The release of dcpfast.
    pub writer: String,
    pub save_id: String,
    pub world_size: u32,
    /// Set if this is one rank's part of a rank-local save.
    pub rank: Option<u32>,
}

#[derive(Debug, Default)]
pub struct Manifest {
    /// `None` if stock torch wrote it.
    pub origin: Option<Origin>,
    /// Everything else in `Metadata`, as a pickle of two dicts: its own attributes by name, and the
    /// unknown attributes of its entries by key. Empty if there is nothing.
    pub attributes: Vec<u8>,
    files: Vec<FileInfo>,
    entries: Vec<Entry>,
    /// For each chunk, its offsets and then its sizes.
    coordinates: Vec<u64>,
    records: Vec<Record>,
    /// For each row, where its checksums start and end in `blocks`.
    block_spans: Vec<(u32, u32)>,
    blocks: Vec<u32>,
    by_key: OnceLock<HashMap<String, usize>>,
    /// The rows of each entry in the order of their offsets.
    by_offsets: OnceLock<Vec<usize>>,
}

/// Methods that build a manifest. Entries are added in turn, each followed by its rows.
impl Manifest {
    pub fn add_file(&mut self, file: FileInfo) -> Parsed<u32> {
        let leaves = |part: &str| part == "..";
        let name = &file.name;
        if name.len() > MAX_NAME {
            return Err(long_name());
        }
        if name.is_empty() || name.starts_with('/') || name.contains('\0') {
            return Err(malformed!(
                "it names the data file {name:?}, which is not a relative path"
            ));
        }
        if name.split('/').any(leaves) {
            return Err(malformed!("it names the data file {name:?}, outside its directory"));
        }
        self.files.push(file);
        Ok(self.files.len() as u32 - 1)
    }

    pub fn add_entry(&mut self, key: String, tensor: Option<TensorInfo>) -> Parsed<()> {
        if key.len() > MAX_NAME {
            return Err(long_name());
        }
        if let Some(TensorInfo { properties, shape }) = &tensor {
            check_dims(&key, shape)?;
            if !is_name(&properties.dtype) || !is_name(&properties.layout) {
                return Err(malformed!("key {key:?} has no valid dtype and layout"));
            }
        }
        let (row, first_coordinate) = (self.records.len(), self.coordinates.len());
        reserve(&mut self.entries, 1)?;
        self.entries.push(Entry { key, tensor, rows: row..row, first_coordinate });
        self.by_key.take();
        Ok(())
    }

    /// Adds an absent row to the last entry. The row of a value has no dimensions.
    #[inline]
    pub fn add_row(&mut self, region: Region) -> Parsed<usize> {
        let entry = self.entries.last_mut().ok_or_else(|| malformed!("a chunk has no key"))?;
        let dims = entry.shape().len();
        if region.offsets.len() != dims || region.sizes.len() != dims {
            return Err(malformed!(
                "a chunk of {:?} has the wrong number of dimensions",
                entry.key
            ));
        }
        // A chunk that is no larger than its tensor is within the limits.
        if region.sizes.iter().zip(entry.shape()).any(|(size, dim)| size > dim) {
            check_dims(&entry.key, region.sizes)?;
        }
        if region.offsets.iter().any(|&offset| offset > i64::MAX as u64) {
            return Err(malformed!("a chunk of {:?} has an impossible offset", entry.key));
        }
        reserve(&mut self.coordinates, 2 * dims)?;
        reserve(&mut self.records, 1)?;
        reserve(&mut self.block_spans, 1)?;
        // A loop, since a call to copy so few numbers takes longer.
        for part in [region.offsets, region.sizes] {
            part.iter().for_each(|&number| self.coordinates.push(number));
        }
        self.records.push(Record::default());
        self.block_spans.push((0, 0));
        self.by_offsets.take();
        entry.rows.end += 1;
        Ok(entry.rows.end - 1)
    }

    /// Adds to the last entry an absent row for each row of an entry of `other`.
    pub fn add_rows_of(&mut self, other: &Manifest, like: &Entry) -> Parsed<()> {
        let Some(entry) = self.entries.last_mut().filter(|own| own.shape() == like.shape()) else {
            return other.regions(like).try_for_each(|(_, region)| self.add_row(region).map(drop));
        };
        // For a tensor of this shape, they have passed the checks of `add_row` already.
        let (count, len) = (like.rows.len(), 2 * like.shape().len() * like.rows.len());
        // Its later entries are likely to follow, and growing by steps would copy the columns.
        let rows_left = other.records.len() - like.rows.start;
        reserve(&mut self.coordinates, other.coordinates.len() - like.first_coordinate)?;
        reserve(&mut self.records, rows_left)?;
        reserve(&mut self.block_spans, rows_left)?;
        entry.rows.end += count;
        self.coordinates.extend_from_slice(&other.coordinates[like.first_coordinate..][..len]);
        self.records.resize(entry.rows.end, Record::default());
        self.block_spans.resize(entry.rows.end, (0, 0));
        self.by_offsets.take();
        Ok(())
    }

    /// Says where a row is stored. The file must have been added.
    #[inline]
    pub fn place(&mut self, row: usize, record: Record, blocks: &[u32]) -> Parsed<()> {
        let size = self.files.get(record.file as usize).map(|f| f.size.unwrap_or(i64::MAX as u64));
        let end = record.offset.checked_add(record.length);
        if size.zip(end).is_none_or(|(size, end)| end > size) {
            return Err(malformed!("{:?} lies outside its file", self.entry_of(row).key));
        }
        self.records[row] = record;
        if matches!(record.body, Body::Stock | Body::StockZstd) {
            return Ok(());
        }
        let start = self.blocks.len();
        let end = u32::try_from(start + blocks.len());
        let end = end.map_err(|_| unsupported!("it holds more than the limit of 1 PiB"))?;
        reserve(&mut self.blocks, blocks.len())?;
        self.blocks.extend(blocks.iter().copied());
        self.block_spans[row] = (start as u32, end);
        Ok(())
    }

    /// Gives a row the record of a row of `other`. `first_file` is where `other`'s files were
    /// added.
    pub fn place_like(
        &mut self,
        row: usize,
        (other, other_row): (&Manifest, usize),
        first_file: u32,
    ) -> Parsed<()> {
        let record = other.record(other_row);
        if record.body == Body::Absent {
            return Ok(());
        }
        self.place(
            row,
            Record { file: first_file + record.file, ..record },
            other.blocks(other_row),
        )
    }

    /// Adds all files of `other`, and returns the number of the first.
    pub fn add_files_of(&mut self, other: &Manifest) -> u32 {
        self.files.extend_from_slice(&other.files);
        (self.files.len() - other.files.len()) as u32
    }

    /// Renames every file, and returns the old names.
    pub(crate) fn rename_files(&mut self, rename: impl Fn(&str) -> String) -> Vec<String> {
        let swap = |file: &mut FileInfo| {
            let new = rename(&file.name);
            std::mem::replace(&mut file.name, new)
        };
        self.files.iter_mut().map(swap).collect()
    }

    /// The caller keeps the keys unique.
    pub(crate) fn set_key(&mut self, entry: usize, key: String) {
        self.entries[entry].key = key;
        self.by_key.take();
    }

    pub fn set_dtype(&mut self, entry: usize, dtype: &str) {
        if let Some(tensor) = &mut self.entries[entry].tensor {
            dtype.clone_into(&mut tensor.properties.dtype);
        }
    }
}

impl Manifest {
    pub fn files(&self) -> &[FileInfo] {
        &self.files
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn records(&self) -> &[Record] {
        &self.records
    }

    pub fn record(&self, row: usize) -> Record {
        self.records[row]
    }

    pub fn blocks(&self, row: usize) -> &[u32] {
        let (start, end) = self.block_spans[row];
        &self.blocks[start as usize..end as usize]
    }

    pub(super) fn block_count(&self) -> usize {
        self.blocks.len()
    }

    pub(super) fn coordinates(&self) -> &[u64] {
        &self.coordinates
    }

    fn by_key(&self) -> &HashMap<String, usize> {
        self.by_key.get_or_init(|| self.entries.iter().map(|e| e.key.clone()).zip(0..).collect())
    }

    pub fn kept_by_ranks(&self) -> Option<KeptByRanks> {
        KeptByRanks::among(self.entries.iter().map(|entry| &*entry.key))
    }

    /// See [`schema::as_own_copy`].
    pub fn as_own_copy<'k>(&self, key: &'k str) -> Option<[&'k str; 3]> {
        schema::as_own_copy(key, |key| self.position(key).is_some())
    }

    pub fn has_unique_keys(&self) -> bool {
        self.by_key().len() == self.entries.len()
    }

    pub fn position(&self, key: &str) -> Option<usize> {
        self.by_key().get(key).copied()
    }

    /// Like [`Self::position`], but faster for keys that mostly come in order. It tries `next`
    /// first, and leaves it just past the entry found.
    pub fn position_near(&self, key: &[u8], next: &mut usize) -> Option<usize> {
        let guess =
            self.entries.get(*next).filter(|entry| entry.key.as_bytes() == key).map(|_| *next);
        guess
            .or_else(|| self.position(str::from_utf8(key).ok()?))
            .inspect(|position| *next = position + 1)
    }

    pub fn find(&self, key: &str) -> Option<&Entry> {
        Some(&self.entries[self.position(key)?])
    }

    pub fn entry_of(&self, row: usize) -> &Entry {
        &self.entries[self.entries.partition_point(|entry| entry.rows.end <= row)]
    }

    /// Where a row of `entry` lies in its tensor.
    #[inline]
    pub fn region(&self, entry: &Entry, row: usize) -> Region<'_> {
        let dims = entry.shape().len();
        let start = entry.first_coordinate + 2 * dims * (row - entry.rows.start);
        let (offsets, sizes) = self.coordinates[start..start + 2 * dims].split_at(dims);
        Region { offsets, sizes }
    }

    pub fn regions(&self, entry: &Entry) -> impl Iterator<Item = (usize, Region<'_>)> + Clone {
        entry.rows.clone().map(move |row| (row, self.region(entry, row)))
    }

    /// The row that starts at `offsets`, as torch's `MetadataIndex` names it: `hint` is its likely
    /// place among the entry's rows. An empty chunk may share its offsets with a real one.
    #[inline]
    pub fn find_row(&self, entry: &Entry, offsets: &[u64], hint: Option<usize>) -> Option<usize> {
        let sort_key = |row: usize| self.sort_key(entry, row);
        let is_real_match = |&row: &usize| {
            let region = self.region(entry, row);
            region.offsets.iter().eq(offsets) && region.sizes.iter().all(|&size| size > 0)
        };
        let hinted = hint.and_then(|hint| entry.rows.clone().nth(hint));
        hinted.filter(is_real_match).or_else(|| {
            let sorted = &self.by_offsets.get_or_init(|| self.sort_rows())[entry.rows.clone()];
            let first = sorted.partition_point(|&row| sort_key(row).0 < offsets);
            sorted.get(first).copied().filter(|&row| sort_key(row).0 == offsets)
        })
    }

    /// Has the CPU fetch what is kept of an entry's row, which need not exist.
    #[inline]
    pub fn prefetch_row(&self, entry: &Entry, nth: usize) {
        let coordinate = entry.first_coordinate + 2 * entry.shape().len() * nth;
        prefetch(self.coordinates.as_ptr().wrapping_add(coordinate));
        prefetch(self.records.as_ptr().wrapping_add(entry.rows.start + nth));
        prefetch(self.block_spans.as_ptr().wrapping_add(entry.rows.start + nth));
    }

    fn sort_key(&self, entry: &Entry, row: usize) -> (&[u64], bool) {
        let region = self.region(entry, row);
        (region.offsets, region.is_empty())
    }

    fn sort_rows(&self) -> Vec<usize> {
        let mut rows: Vec<_> = (0..self.records.len()).collect();
        for entry in &self.entries {
            rows[entry.rows.clone()].sort_by_key(|&row| self.sort_key(entry, row));
        }
        rows
    }

    /// The bytes of a record that its block checksums cover.
    pub fn checked_range(&self, entry: &Entry, row: usize, record: Record) -> Option<Range<u64>> {
        record.checked_range(|| self.region(entry, row).volume().checked_mul(entry.dtype()?.size))
    }

    /// Whether the stored rows of an entry make up all of it, each element once.
    pub fn coverage(&self, entry: &Entry) -> Coverage {
        let stored = self.regions(entry).filter(|&(row, _)| self.records[row].body != Body::Absent);
        geometry::coverage(entry.shape(), stored.map(|(_, region)| region))
    }
}

/// Whether it can follow `torch.` in a pickle.
pub(super) fn is_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
}

#[inline]
fn check_dims(key: &str, dims: &[u64]) -> Parsed<()> {
    // Without its zeros, so that the strides of an empty tensor are in range too.
    let bytes = dims.iter().try_fold(DType::MAX_SIZE, |bytes, &dim| bytes.checked_mul(dim.max(1)));
    if dims.len() > MAX_DIMS || bytes.is_none_or(|bytes| bytes > i64::MAX as u64) {
        return Err(unsupported!(
            "key {key:?} is past the limit of {MAX_DIMS} dimensions and 2^59 elements"
        ));
    }
    Ok(())
}
