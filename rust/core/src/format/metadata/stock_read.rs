//! Reads the pickle of torch's `Metadata`. Objects are known by their fields, not their classes,
//! which have moved between releases and which some frameworks replace.

use std::collections::HashMap;

use super::attributes::set_items;
use crate::format::pickle::opcode::*;
use crate::format::pickle::{Copier, Graph, Pickle, Pickler, Value};
use crate::format::{
    Body, FileInfo, Manifest, MemoryFormat, Parsed, Properties, Record, TensorInfo, malformed,
    unsupported,
};
use crate::geometry::{Dims, Region};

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
    let mut reader = Reader { graph, manifest: Manifest::default(), files: HashMap::new() };
    for &[key, entry] in entries {
        reader.entry(key, entry)?;
        // A real chunk takes dozens of bytes; only a list shared between keys can get here.
        if reader.manifest.records().len() > len / 16 {
            return Err(malformed!("it lists more chunks than it describes"));
        }
    }
    for &[index, location] in locations {
        reader.location(index, location)?;
    }
    reader.manifest.attributes = attributes(graph, *root, entries)?;
    Ok(reader.manifest)
}

struct Reader<'g> {
    graph: &'g Graph<'g>,
    manifest: Manifest,
    files: HashMap<&'g str, u32>,
}

impl<'g> Reader<'g> {
    fn field(&self, object: Value, name: &str) -> Option<Value> {
        let modest = self.graph.attributes(object).len() <= MAX_FIELDS;
        modest.then(|| self.graph.attribute(object, name))?.filter(|&value| value != Value::None)
    }

    fn dims(&self, object: Value, name: &str) -> Option<Dims> {
        self.graph.dims(self.field(object, name)?)
    }

    fn unsigned(&self, object: Value, name: &str) -> Option<u64> {
        self.graph.unsigned(self.field(object, name)?)
    }

    fn name(&self, value: Option<Value>) -> Parsed<&'g str> {
        match value.and_then(|value| self.graph.raw_text(value)) {
            Some(name) if name.len() > MAX_NAME => {
                Err(unsupported!("it has a name longer than the limit of {MAX_NAME} bytes"))
            }
            name => name
                .and_then(|name| str::from_utf8(name).ok())
                .ok_or_else(|| malformed!("it has a key or a file name that is not text")),
        }
    }

    fn entry(&mut self, key: Value, entry: Value) -> Parsed<()> {
        let key = self.name(Some(key))?;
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
            shape: self.dims(entry, "size").ok_or_else(|| bad("size"))?,
        };
        self.manifest.add_entry(key.to_owned(), Some(tensor))?;
        for &chunk in self.graph.sequence(chunks).ok_or_else(|| bad("chunks"))? {
            let found = self.dims(chunk, "offsets").zip(self.dims(chunk, "sizes"));
            let (offsets, sizes) = found.ok_or_else(|| bad("chunks"))?;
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
        let layout = self.name(argument(layout)).ok()?.strip_prefix("torch.")?;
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

    fn location(&mut self, index: Value, location: Value) -> Parsed<()> {
        let key = self.name(self.field(index, "fqn"))?;
        let name = self.name(self.field(location, "relative_path"))?;
        let span = self.unsigned(location, "offset").zip(self.unsigned(location, "length"));
        let (offset, length) =
            span.ok_or_else(|| malformed!("key {key:?} has no valid location"))?;
        let body = self.body(key, location)?;
        let file = match self.files.get(name) {
            Some(&file) => file,
            None => self.manifest.add_file(FileInfo { name: name.to_owned(), size: None })?,
        };
        self.files.insert(name, file);

        // torch never looks up a location that matches no chunk, and neither do we.
        let Some(entry) = self.manifest.find(key) else { return Ok(()) };
        let offsets = self.dims(index, "offset").unwrap_or_default();
        let hint = self.unsigned(index, "index").map(|hint| hint as usize);
        match self.manifest.find_row(entry, &offsets, hint) {
            Some(row) => self.manifest.place(row, Record { file, offset, length, body }, &[]),
            None => Ok(()),
        }
    }

    fn body(&self, key: &str, location: Value) -> Parsed<Body> {
        let Some(transforms) = self.field(location, "transform_descriptors") else {
            return Ok(Body::Stock);
        };
        let is_zstd = |name: &str| name.split('.').take(2).eq(["stream", "zstd/1"]);
        match self.graph.sequence(transforms) {
            Some([]) => Ok(Body::Stock),
            Some(&[only]) if self.graph.text(only).is_some_and(is_zstd) => Ok(Body::StockZstd),
            _ => Err(unsupported!(
                "key {key:?} is stored through an extension other than stream.zstd. \
                 Load it with torch's FileSystemReader"
            )),
        }
    }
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
