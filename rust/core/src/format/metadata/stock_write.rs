//! Emits the pickle of torch's `Metadata`, in a form that every torch from 2.6 on can load.

use std::collections::HashMap;

use super::METADATA_MODULE;
use super::attributes::{self, set_items};
use crate::format::pickle::opcode::*;
use crate::format::pickle::{Copier, Memo, Pickler};
use crate::format::{Entry, Manifest, Parsed, Properties, TensorInfo};

/// The opcodes that call `cls.__new__(cls)` and open the object's `__dict__`.
const OPEN: &[u8] = &[EMPTY_TUPLE, NEWOBJ, EMPTY_DICT, MARK];
/// About what a row takes of the whole file, and each of its coordinates besides.
const ROW_LEN: usize = 128;
const NUMBER_LEN: usize = 12;

pub(super) fn write(manifest: &Manifest) -> Parsed<Vec<u8>> {
    let attributes = attributes::parse(&manifest.attributes)?;
    let graph = &attributes.graph;
    let per_entry = attributes.per_entry.iter();
    let per_entry: HashMap<_, _> =
        per_entry.filter_map(|&[key, dict]| graph.text(key).zip(graph.pairs(dict))).collect();
    let mut copier = Copier::new(graph);
    let mut writer = Writer::new(manifest);
    let numbers = manifest.coordinates().len() * NUMBER_LEN + manifest.block_count() * 4;
    writer.out.reserve(manifest.records().len() * ROW_LEN + numbers)?;

    writer.out.global(METADATA_MODULE, "Metadata").ops(OPEN);
    writer.out.text("state_dict_metadata").ops(&[EMPTY_DICT]);
    for entry in shown_entries(manifest) {
        writer.entry(entry);
        let extra = per_entry.get(&*entry.key).copied().unwrap_or_default();
        set_items(&mut copier, extra, writer.out.ops(&[SETITEMS]))?;
        writer.out.ops(&[BUILD, SETITEM]);
    }
    writer.out.text("storage_data").ops(&[EMPTY_DICT]);
    writer.storage_data();
    set_items(&mut copier, &attributes.top, writer.out.ops(&[SETITEMS]))?;
    writer.out.ops(&[BUILD]);
    Ok(writer.out.finish())
}

/// Stock torch sees only the keys that the caller saved: its converters would pass any other on.
fn shown_entries(manifest: &Manifest) -> impl Iterator<Item = &Entry> {
    let kept = manifest.kept_by_ranks();
    let is_shown = move |entry: &&Entry| !kept.is_some_and(|kept| kept.has_added(&entry.key));
    manifest.entries().iter().filter(is_shown)
}

// The memo slots of the classes and names that every chunk repeats. They are filled first, so that
// each use takes two bytes, and a chunk is mostly constant runs of opcodes.
const SIZE_CLASS: u8 = 0;
const CHUNK_CLASS: u8 = 1;
const INDEX_CLASS: u8 = 2;
const LOCATION_CLASS: u8 = 3;
const OFFSETS: u8 = 4;
const SIZES: u8 = 5;
const FQN: u8 = 6;
const INDEX: u8 = 7;
const OFFSET: u8 = 8;
const RELATIVE_PATH: u8 = 9;
const LENGTH: u8 = 10;

/// Opens an object of a class, and names its first attribute.
const fn open(class: u8, name: u8) -> [u8; 8] {
    [BINGET, class, OPEN[0], OPEN[1], OPEN[2], OPEN[3], BINGET, name]
}

struct Writer<'m> {
    manifest: &'m Manifest,
    out: Pickler,
    /// The memo slot of each entry's key.
    keys: Vec<Memo>,
    /// The memo slot of each shown row's offsets, or `None` for a value.
    offsets: Vec<Option<Memo>>,
    /// The classes and constants of entries, by module and name.
    globals: HashMap<(&'m str, &'m str), Memo>,
}

impl<'m> Writer<'m> {
    fn new(manifest: &'m Manifest) -> Self {
        let mut out = Pickler::new(4);
        out.global("torch", "Size").stash();
        out.global(METADATA_MODULE, "ChunkStorageMetadata").stash();
        out.global(METADATA_MODULE, "MetadataIndex").stash();
        out.global("torch.distributed.checkpoint.filesystem", "_StorageInfo").stash();
        for name in ["offsets", "sizes", "fqn", "index", "offset", "relative_path", "length"] {
            out.text(name).stash();
        }
        Self { manifest, out, keys: vec![], offsets: vec![], globals: HashMap::new() }
    }

    fn global(&mut self, module: &'m str, name: &'m str) -> &mut Pickler {
        let define = || self.out.global(module, name).stash();
        let memo = *self.globals.entry((module, name)).or_insert_with(define);
        self.out.get(memo)
    }

    #[inline(always)]
    fn size(&mut self, dims: &[u64]) -> &mut Pickler {
        self.out.ops(&[BINGET, SIZE_CLASS]).dims(dims).ops(&[TUPLE1, REDUCE])
    }

    /// Writes an entry's key, and its object up to the last attribute that torch knows.
    fn entry(&mut self, entry: &'m Entry) {
        self.keys.push(self.out.text(&entry.key).memoize());
        let Some(TensorInfo { properties, shape }) = &entry.tensor else {
            self.offsets.extend(entry.rows.clone().map(|_| None));
            self.global(METADATA_MODULE, "BytesStorageMetadata").ops(OPEN);
            return;
        };
        self.global(METADATA_MODULE, "TensorStorageMetadata").ops(OPEN).text("properties");
        self.properties(properties);
        self.out.text("size");
        self.size(shape).text("chunks").ops(&[EMPTY_LIST]);
        let mut last_sizes = None;
        for (_, region) in self.manifest.regions(entry) {
            self.out.ops(&open(CHUNK_CLASS, OFFSETS));
            let offsets = self.size(region.offsets).memoize();
            self.offsets.push(Some(offsets));
            self.out.ops(&[BINGET, SIZES]);
            match last_sizes {
                Some((sizes, memo)) if sizes == region.sizes => drop(self.out.get(memo)),
                _ => last_sizes = Some((region.sizes, self.size(region.sizes).memoize())),
            }
            self.out.ops(&[SETITEMS, BUILD, APPEND]);
        }
    }

    /// Writes exactly five fields: torch 2.15 added a sixth, on which older releases fail.
    fn properties(&mut self, properties: &'m Properties) {
        self.global(METADATA_MODULE, "TensorProperties").ops(&[EMPTY_TUPLE, NEWOBJ, MARK]);
        self.global("torch", &properties.dtype);
        self.global("torch.serialization", "_get_layout")
            .text(&format!("torch.{}", properties.layout))
            .ops(&[TUPLE1, REDUCE])
            .bool(properties.requires_grad);
        self.global(METADATA_MODULE, "_MEM_FORMAT_ENCODING")
            .int(properties.memory_format as i64)
            .ops(&[TUPLE1, REDUCE])
            .bool(properties.pin_memory)
            .ops(&[TUPLE, BUILD]);
    }

    fn storage_data(&mut self) {
        let Self { manifest, out, .. } = self;
        let files: Vec<_> = manifest.files().iter().map(|f| out.text(&f.name).stash()).collect();
        let mut all_offsets = self.offsets.iter();
        for (entry, &key) in shown_entries(manifest).zip(&self.keys) {
            for (index, row) in entry.rows.clone().enumerate() {
                out.ops(&open(INDEX_CLASS, FQN)).get(key).ops(&[BINGET, INDEX]);
                match all_offsets.next().copied().flatten() {
                    Some(offsets) => out.int(index as i64).ops(&[BINGET, OFFSET]).get(offsets),
                    None => out.ops(&[NONE]),
                };
                let record = manifest.record(row);
                out.ops(&[SETITEMS, BUILD]).ops(&open(LOCATION_CLASS, RELATIVE_PATH));
                out.get(files[record.file as usize]).ops(&[BINGET, OFFSET]);
                out.int(record.offset as i64).ops(&[BINGET, LENGTH]);
                out.int(record.length as i64).ops(&[SETITEMS, BUILD, SETITEM]);
            }
        }
    }
}
