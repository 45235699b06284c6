//! Reads the pickle of torch's `Metadata`. Objects are known by their fields, not their classes,
//! which have moved between releases and which some frameworks replace.

use std::collections::HashMap;
use std::sync::mpsc;
use std::thread;

use super::attributes::set_items;
use super::stock_chunks::{Decoder, MAX_FIELDS, StorageItem};
use crate::format::pickle::opcode::*;
use crate::format::pickle::{Copier, Graph, Pickle, Pickler, Value};
use crate::format::{
    FileInfo, MAX_NAME, Manifest, MemoryFormat, Parsed, Properties, Record, TensorInfo, long_name,
    malformed,
};
use crate::geometry::{Dims, Region};

const METADATA_FIELDS: &[&str] = &["state_dict_metadata", "storage_data"];
const TENSOR_FIELDS: &[&str] = &["properties", "size", "chunks"];
const LEAST_CHUNK: usize = 16;
/// The items of `storage_data` are decoded in batches. If there are several, a thread runs ahead.
const BATCH: usize = 1024;
const BATCHES_AHEAD: usize = 64;

pub(super) fn read(pickle: &Pickle) -> Parsed<Manifest> {
    let Pickle { graph, root, len } = pickle;
    let dict = |name| graph.attribute(*root, name).and_then(|dict| graph.pairs(dict));
    let entries = dict("state_dict_metadata");
    let entries = entries.ok_or_else(|| malformed!("its pickle is not a checkpoint's Metadata"))?;
    let batches = || dict("storage_data").unwrap_or_default().chunks(BATCH);
    let decoded = || {
        let decoder = Decoder::new(graph);
        batches().map(move |batch| decoder.locations(batch))
    };
    let mut reader = Reader {
        graph,
        decoder: Decoder::new(graph),
        manifest: Manifest::default(),
        files: HashMap::new(),
        last_file: None,
        next_entry: 0,
        unclaimed: *len,
    };
    thread::scope(|scope| {
        let (sender, ahead) = mpsc::sync_channel(BATCHES_AHEAD);
        let run_ahead = move || decoded().try_for_each(|batch| sender.send(batch).ok());
        let helper =
            (batches().len() > 1).then(|| thread::Builder::new().spawn_scoped(scope, run_ahead));
        entries.iter().try_for_each(|&[key, entry]| reader.entry(key, entry))?;
        match helper {
            Some(Ok(_)) => ahead.into_iter().try_for_each(|batch| reader.place(&batch?)),
            _ => decoded().try_for_each(|batch| reader.place(&batch?)),
        }
    })?;
    reader.manifest.attributes = attributes(graph, *root, entries)?;
    Ok(reader.manifest)
}

struct Reader<'g> {
    graph: &'g Graph<'g>,
    decoder: Decoder<'g>,
    manifest: Manifest,
    files: HashMap<&'g str, u32>,
    /// The last file seen. Items come file by file, and within a file in the order of the keys.
    last_file: Option<(&'g [u8], u32)>,
    next_entry: usize,
    /// Bytes of the pickle that no key, field or chunk has accounted for yet.
    unclaimed: usize,
}

impl<'g> Reader<'g> {
    fn field(&self, object: Value, name: &str) -> Option<Value> {
        let modest = self.graph.attributes(object).len() <= MAX_FIELDS;
        modest.then(|| self.graph.attribute(object, name))?.filter(|&value| value != Value::None)
    }

    /// Charges a key or its chunks the `bytes` that they take at least in a real file. A pickle
    /// that shares its keys or chunks could otherwise expand to a thousand times its size.
    fn claim(&mut self, bytes: usize) -> Parsed<()> {
        let left = self.unclaimed.checked_sub(bytes);
        self.unclaimed = left.ok_or_else(|| malformed!("it lists more than it describes"))?;
        Ok(())
    }

    fn entry(&mut self, key: Value, entry: Value) -> Parsed<()> {
        let key = name(self.graph.raw_text(key))?;
        let bad = |what| malformed!("key {key:?} has no valid {what}");
        if self.graph.attributes(entry).len() > MAX_FIELDS {
            return Err(bad("description"));
        }
        self.claim(key.len() + self.graph.attributes(entry).len())?;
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
        let chunks = self.graph.sequence(chunks).ok_or_else(|| bad("chunks"))?;
        self.claim(chunks.len() * tensor.shape.len().max(LEAST_CHUNK))?;
        self.manifest.add_entry(key.to_owned(), Some(tensor))?;
        let (mut offsets, mut sizes) = (Dims::new(), Dims::new());
        for &chunk in chunks {
            if !self.decoder.chunk(chunk, &mut offsets, &mut sizes) {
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
        (module == "torch").then_some(name)
    }

    fn place(&mut self, locations: &[StorageItem<'g>]) -> Parsed<()> {
        // Neighbouring items belong to rows that lie far apart. Finding the rows in a separate loop
        // lets their cache misses overlap.
        let Self { manifest, next_entry, .. } = self;
        let row_of = |at: &StorageItem| {
            let entry = &manifest.entries()[manifest.position_near(at.key, next_entry)?];
            manifest.find_row(entry, &at.offsets, at.hint.map(|hint| hint as usize))
        };
        let rows: Vec<_> = locations.iter().map(row_of).collect();
        for (&StorageItem { path, offset, length, body, .. }, row) in locations.iter().zip(rows) {
            let record = Record { file: self.file(path)?, offset, length, body };
            // torch never looks up a location that matches no chunk, and neither do we.
            row.map(|row| self.manifest.place(row, record, &[])).transpose()?;
        }
        Ok(())
    }

    fn file(&mut self, path: &'g [u8]) -> Parsed<u32> {
        if let Some((_, file)) = self.last_file.filter(|&(last, _)| std::ptr::eq(last, path)) {
            return Ok(file);
        }
        let name = name(Some(path))?;
        let file = match self.files.get(name) {
            Some(&file) => file,
            None => self.manifest.add_file(FileInfo { name: name.to_owned(), size: None })?,
        };
        self.files.insert(name, file);
        self.last_file = Some((path, file));
        Ok(file)
    }
}

fn name(text: Option<&[u8]>) -> Parsed<&str> {
    if text.is_some_and(|text| text.len() > MAX_NAME) {
        return Err(long_name());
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
