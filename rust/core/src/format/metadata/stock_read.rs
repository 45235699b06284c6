//! Reads the pickle of torch's `Metadata`. Objects are known by their fields, not their classes,
//! which have moved between releases and which some frameworks replace.

use std::cell::Cell;
use std::collections::HashMap;

use super::attributes::set_items;
use crate::format::pickle::opcode::*;
use crate::format::pickle::{Copier, Field, Graph, Pickle, Pickler, Value};
use crate::format::{
    Body, FileInfo, Manifest, MemoryFormat, Parsed, Properties, Record, TensorInfo, malformed,
    unsupported,
};
use crate::geometry::{Dims, Region};

pub(super) const PER_CHUNK_CLASSES: &[&str] =
    &["ChunkStorageMetadata", "MetadataIndex", "_StorageInfo"];
const METADATA_FIELDS: &[&str] = &["state_dict_metadata", "storage_data"];
const TENSOR_FIELDS: &[&str] = &["properties", "size", "chunks"];
/// The longest key or file name. One string can be referred to many times over.
const MAX_NAME: usize = 4096;
/// Fields of one object, each of which is compared with every name that is looked up.
const MAX_FIELDS: usize = 256;

pub(super) fn read(pickle: &Pickle) -> Parsed<Manifest> {
    let Pickle { graph, root, len } = pickle;
    let dict = |name| graph.attribute(*root, name).and_then(|dict| graph.pairs(dict));
    let entries = dict("state_dict_metadata");
    let entries = entries.ok_or_else(|| malformed!("its pickle is not a checkpoint's Metadata"))?;
    let locations = dict("storage_data").unwrap_or_default();
    let mut reader = Reader {
        graph,
        manifest: Manifest::default(),
        files: HashMap::new(),
        last_file: None,
        next_entry: 0,
        size_class: Cell::default(),
    };
    for &[key, entry] in entries {
        reader.entry(key, entry)?;
        // A real chunk takes dozens of bytes; only a list shared between keys can get here.
        if reader.manifest.records().len() > len / 16 {
            return Err(malformed!("it lists more chunks than it describes"));
        }
    }
    // Neighbouring locations belong to rows that lie far apart. Placed in a loop of their own,
    // their cache misses overlap.
    let mut found = Vec::new();
    for batch in locations.chunks(256) {
        for &[index, location] in batch {
            found.extend(reader.location(index, location)?);
        }
        reader.place(&found)?;
        found.clear();
    }
    reader.manifest.attributes = attributes(graph, *root, entries)?;
    Ok(reader.manifest)
}

#[derive(Clone, Copy)]
enum Name {
    Offsets,
    Sizes,
    Key,
    Hint,
    Offset,
    Path,
    Length,
    Transforms,
}

struct Reader<'g> {
    graph: &'g Graph<'g>,
    manifest: Manifest,
    files: HashMap<&'g str, u32>,
    /// Locations come file by file, and within a file in the order of the keys.
    last_file: Option<(&'g [u8], u32)>,
    next_entry: usize,
    size_class: Cell<Option<Value>>,
}

struct Location {
    entry: usize,
    offsets: Dims,
    hint: Option<usize>,
    record: Record,
}

impl<'g> Reader<'g> {
    fn field(&self, object: Value, name: &str) -> Option<Value> {
        let modest = self.graph.attributes(object).len() <= MAX_FIELDS;
        modest.then(|| self.graph.attribute(object, name))?.filter(|&value| value != Value::None)
    }

    /// Visits the fields of an object, which may be flat, that say where a chunk is.
    #[inline(always)]
    fn fields(&self, object: Value, mut visit: impl FnMut(Name, Field<'g>)) {
        let mut named = |name, field| {
            if let Some(name) = self.name_of(name) {
                visit(name, field);
            }
        };
        if self.graph.flat(object, &mut named).is_none() {
            let attributes = self.graph.attributes(object).iter().take(MAX_FIELDS);
            attributes.for_each(|&[name, value]| named(name, Field::Value(value)));
        }
    }

    #[inline(always)]
    fn name_of(&self, name: Value) -> Option<Name> {
        Some(match self.graph.raw_text(name)? {
            b"offsets" => Name::Offsets,
            b"sizes" => Name::Sizes,
            b"fqn" => Name::Key,
            b"index" => Name::Hint,
            b"offset" => Name::Offset,
            b"relative_path" => Name::Path,
            b"length" => Name::Length,
            b"transform_descriptors" => Name::Transforms,
            _ => return None,
        })
    }

    /// Returns false if the field is no `torch.Size`.
    #[inline]
    fn dims(&self, field: Field, into: &mut Dims) -> bool {
        into.clear();
        match field {
            Field::Call(class, numbers) if self.is_size_class(class) => {
                numbers.for_each(|n| into.push(n))
            }
            Field::Value(value) => {
                return self.graph.dims(value).map(|dims| *into = dims).is_some();
            }
            _ => return false,
        }
        true
    }

    #[inline]
    fn is_size_class(&self, class: Value) -> bool {
        if self.size_class.get() != Some(class) && self.graph.is_global(class, "torch", "Size") {
            self.size_class.set(Some(class));
        }
        self.size_class.get() == Some(class)
    }

    #[inline]
    fn unsigned(&self, field: Field) -> Option<u64> {
        match field {
            Field::Unsigned(number) => Some(number),
            Field::Value(value) => self.graph.unsigned(value),
            _ => None,
        }
    }

    #[inline]
    fn text(&self, field: Field<'g>) -> Option<&'g [u8]> {
        match field {
            Field::Text(text) => Some(text),
            Field::Value(value) => self.graph.raw_text(value),
            _ => None,
        }
    }

    fn entry(&mut self, key: Value, entry: Value) -> Parsed<()> {
        let key = name(self.graph.raw_text(key))?;
        let bad = |what| malformed!("key {key:?} has no valid {what}");
        if self.graph.attributes(entry).len() > MAX_FIELDS {
            return Err(bad("description"));
        }
        let class = self.graph.object(entry).and_then(|object| self.graph.global(object.callable));
        let Some(chunks) = self.field(entry, "chunks") else {
            class.filter(|class| class.1.contains("Bytes")).ok_or_else(|| bad("description"))?;
            self.manifest.add_entry(key.to_owned(), None)?;
            return self.manifest.add_row(Region::POINT).map(drop);
        };
        let properties = self.field(entry, "properties").and_then(|found| self.properties(found));
        let tensor = TensorInfo {
            properties: properties.ok_or_else(|| bad("properties"))?,
            shape: self
                .field(entry, "size")
                .and_then(|size| self.graph.dims(size))
                .ok_or_else(|| bad("size"))?,
        };
        self.manifest.add_entry(key.to_owned(), Some(tensor))?;
        let (mut offsets, mut sizes) = (Dims::new(), Dims::new());
        for &chunk in self.graph.sequence(chunks).ok_or_else(|| bad("chunks"))? {
            let (mut has_offsets, mut has_sizes) = (false, false);
            self.fields(chunk, |name, field| match name {
                Name::Offsets => has_offsets = self.dims(field, &mut offsets),
                Name::Sizes => has_sizes = self.dims(field, &mut sizes),
                _ => {}
            });
            if !(has_offsets && has_sizes) {
                return Err(bad("chunks"));
            }
            self.manifest.add_row(Region { offsets: &offsets, sizes: &sizes })?;
        }
        Ok(())
    }

    /// The state is a tuple of five, or of six from torch 2.15 on; or a plain `__dict__`.
    fn properties(&self, value: Value) -> Option<Properties> {
        let graph = self.graph;
        let Some(state) = graph.sequence(graph.object(value)?.state) else {
            return Some(Properties::plain(self.dtype(self.field(value, "dtype")?)?));
        };
        let &[dtype, layout, requires_grad, memory_format, pin_memory] = state.first_chunk()?;
        let argument = |call| graph.sequence(graph.object(call)?.args)?.first().copied();
        let layout = name(graph.raw_text(argument(layout)?)).ok()?.strip_prefix("torch.")?;
        Some(Properties {
            dtype: self.dtype(dtype)?.to_owned(),
            layout: layout.to_owned(),
            requires_grad: requires_grad == Value::Bool(true),
            memory_format: MemoryFormat::from_code(graph.unsigned(argument(memory_format)?)?)?,
            pin_memory: pin_memory == Value::Bool(true),
        })
    }

    fn dtype(&self, value: Value) -> Option<&'g str> {
        let (module, name) = self.graph.global(value)?;
        (module == "torch" && name.len() <= MAX_NAME).then_some(name)
    }

    fn location(&mut self, index: Value, location: Value) -> Parsed<Option<Location>> {
        let (mut key, mut offsets, mut hint) = (None, Dims::new(), None);
        self.fields(index, |name, field| match name {
            Name::Key => key = self.text(field),
            Name::Offset => _ = self.dims(field, &mut offsets),
            Name::Hint => hint = self.unsigned(field).map(|hint| hint as usize),
            _ => {}
        });
        let (mut path, mut offset, mut length) = (None, None, None);
        let mut transforms = Field::Value(Value::None);
        self.fields(location, |name, field| match name {
            Name::Path => path = self.text(field),
            Name::Offset => offset = self.unsigned(field),
            Name::Length => length = self.unsigned(field),
            Name::Transforms => transforms = field,
            _ => {}
        });
        let key = key.filter(|key| key.len() <= MAX_NAME);
        let key = key.ok_or_else(|| malformed!("it has a location with no valid key"))?;
        let unplaced = || malformed!("key \"{}\" has no valid location", key.escape_ascii());
        let (offset, length) = offset.zip(length).ok_or_else(unplaced)?;
        let record =
            Record { body: self.body(key, transforms)?, file: self.file(path)?, offset, length };
        let entry = self.manifest.position_near(key, &mut self.next_entry);
        Ok(entry.map(|entry| Location { entry, offsets, hint, record }))
    }

    /// torch never looks up a location that matches no chunk, and neither do we.
    fn place(&mut self, locations: &[Location]) -> Parsed<()> {
        let manifest = &self.manifest;
        let row =
            |at: &Location| manifest.find_row(&manifest.entries()[at.entry], &at.offsets, at.hint);
        let rows: Vec<_> = locations.iter().filter_map(|at| Some((row(at)?, at.record))).collect();
        rows.into_iter().try_for_each(|(row, record)| self.manifest.place(row, record, &[]))
    }

    fn file(&mut self, path: Option<&'g [u8]>) -> Parsed<u32> {
        if let Some((_, file)) =
            self.last_file.filter(|&(last, _)| path.is_some_and(|path| std::ptr::eq(last, path)))
        {
            return Ok(file);
        }
        let name = name(path)?;
        let file = match self.files.get(name) {
            Some(&file) => file,
            None => self.manifest.add_file(FileInfo { name: name.to_owned(), size: None })?,
        };
        self.files.insert(name, file);
        self.last_file = Some((name.as_bytes(), file));
        Ok(file)
    }

    fn body(&self, key: &[u8], transforms: Field) -> Parsed<Body> {
        let transforms = match transforms {
            Field::Value(Value::None) => return Ok(Body::Stock),
            Field::Value(transforms) => transforms,
            _ => Value::None,
        };
        let is_zstd = |name: &str| name.split('.').take(2).eq(["stream", "zstd/1"]);
        match self.graph.sequence(transforms) {
            Some([]) => Ok(Body::Stock),
            Some(&[only]) if self.graph.text(only).is_some_and(is_zstd) => Ok(Body::StockZstd),
            _ => Err(unsupported!(
                "key \"{}\" is stored through an extension other than stream.zstd. \
                 Load it with torch's FileSystemReader",
                key.escape_ascii()
            )),
        }
    }
}

fn name(text: Option<&[u8]>) -> Parsed<&str> {
    if text.is_some_and(|text| text.len() > MAX_NAME) {
        return Err(unsupported!("it has a name longer than the limit of {MAX_NAME} bytes"));
    }
    let name = text.and_then(|text| str::from_utf8(text).ok());
    name.ok_or_else(|| malformed!("it has a key or a file name that is not text"))
}

fn attributes(graph: &Graph, root: Value, entries: &[[Value; 2]]) -> Parsed<Vec<u8>> {
    let unknown = |object, known: &'static [&str]| {
        let is_unknown = move |pair: &&[Value; 2]| {
            graph.text(pair[0]).is_some_and(|name| !known.contains(&name))
        };
        graph.attributes(object).iter().filter(is_unknown)
    };
    let mut copier = Copier::new(graph);
    let mut out = Pickler::new(4);
    set_items(&mut copier, unknown(root, METADATA_FIELDS), out.ops(&[EMPTY_DICT]))?;
    out.ops(&[EMPTY_DICT]);
    for &[key, entry] in entries {
        if unknown(entry, TENSOR_FIELDS).next().is_some() {
            copier.copy(key, &mut out)?;
            let extra = unknown(entry, TENSOR_FIELDS);
            set_items(&mut copier, extra, out.ops(&[EMPTY_DICT]))?;
            out.ops(&[SETITEM]);
        }
    }
    out.ops(&[TUPLE2]);
    Ok(out.finish())
}
