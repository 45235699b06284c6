//! Emits the pickle of torch's `Metadata`, in a form that every torch from 2.6 on can load.

use std::collections::HashMap;

use super::METADATA_MODULE;
use super::attributes::{self, set_items};
use crate::format::pickle::opcode::*;
use crate::format::pickle::{Copier, Memo, Pickler};
use crate::format::{Entry, Manifest, Parsed, Properties, TensorInfo};

/// The opcodes that call `cls.__new__(cls)` and open the object's `__dict__`.
const OPEN: &[u8] = &[EMPTY_TUPLE, NEWOBJ, EMPTY_DICT, MARK];
const CLOSE: &[u8] = &[SETITEMS, BUILD];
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

/// The classes and names that every chunk repeats. They are memoized first, so that each use takes
/// two bytes.
struct Names {
    size_class: Memo,
    chunk_class: Memo,
    index_class: Memo,
    location_class: Memo,
    offsets: Memo,
    sizes: Memo,
    fqn: Memo,
    index: Memo,
    offset: Memo,
    relative_path: Memo,
    length: Memo,
}

struct Writer<'m> {
    manifest: &'m Manifest,
    out: Pickler,
    names: Names,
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
        let location_module = "torch.distributed.checkpoint.filesystem";
        let names = Names {
            size_class: out.global("torch", "Size").stash(),
            chunk_class: out.global(METADATA_MODULE, "ChunkStorageMetadata").stash(),
            index_class: out.global(METADATA_MODULE, "MetadataIndex").stash(),
            location_class: out.global(location_module, "_StorageInfo").stash(),
            offsets: out.text("offsets").stash(),
            sizes: out.text("sizes").stash(),
            fqn: out.text("fqn").stash(),
            index: out.text("index").stash(),
            offset: out.text("offset").stash(),
            relative_path: out.text("relative_path").stash(),
            length: out.text("length").stash(),
        };
        Self { manifest, out, names, keys: vec![], offsets: vec![], globals: HashMap::new() }
    }

    fn global(&mut self, module: &'m str, name: &'m str) -> &mut Pickler {
        let define = || self.out.global(module, name).stash();
        let memo = *self.globals.entry((module, name)).or_insert_with(define);
        self.out.get(memo)
    }

    fn size(&mut self, dims: &[u64]) -> &mut Pickler {
        self.out.get(self.names.size_class).dims(dims).ops(&[TUPLE1, REDUCE])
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
            self.out.get(self.names.chunk_class).ops(OPEN).get(self.names.offsets);
            let offsets = self.size(region.offsets).memoize();
            self.offsets.push(Some(offsets));
            self.out.get(self.names.sizes);
            match last_sizes {
                Some((sizes, memo)) if sizes == region.sizes => drop(self.out.get(memo)),
                _ => last_sizes = Some((region.sizes, self.size(region.sizes).memoize())),
            }
            self.out.ops(CLOSE).ops(&[APPEND]);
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
        let Self { manifest, out, names, .. } = self;
        let files: Vec<_> = manifest.files().iter().map(|f| out.text(&f.name).stash()).collect();
        let mut all_offsets = self.offsets.iter();
        for (entry, &key) in shown_entries(manifest).zip(&self.keys) {
            for (index, row) in entry.rows.clone().enumerate() {
                out.get(names.index_class).ops(OPEN).get(names.fqn).get(key).get(names.index);
                match all_offsets.next().copied().flatten() {
                    Some(offsets) => out.int(index as i64).get(names.offset).get(offsets),
                    None => out.ops(&[NONE]),
                };
                let record = manifest.record(row);
                out.ops(CLOSE).get(names.location_class).ops(OPEN);
                out.get(names.relative_path).get(files[record.file as usize]);
                out.get(names.offset).int(record.offset as i64);
                out.get(names.length).int(record.length as i64).ops(CLOSE).ops(&[SETITEM]);
            }
        }
    }
}
