//! Writes values of a parsed pickle into another, keeping shared and cyclic references.
//!
//! Everything that Python later unpickles passes through here, so this is also where nesting and
//! expansion are limited: hashing or printing a value that is too deep overflows Python's stack,
//! and one that repeats a shared part at each level takes exponential time.

use std::collections::HashMap;

use super::flat::Field;
use super::graph::{Construction, Graph, Object, View};
use super::opcode::*;
use super::pickler::{Memo, Pickler};
use super::value::Value;
use crate::format::{FormatError, Parsed, unsupported};

pub const MAX_DEPTH: usize = 128;
/// The most values that one value may stand for, counting a shared one each time it appears.
const MAX_EXPANSION: u64 = 1 << 28;
/// Python's stand-ins for classes that were not imported pickle as a call of this function.
const STAND_IN: (&str, &str) = ("dcpfast._inert", "inert_class");
const BATCH: usize = 1000;

pub(super) fn too_deep() -> FormatError {
    unsupported!("the pickle nests deeper than the limit of {MAX_DEPTH} levels")
}

#[derive(Clone, Copy)]
struct Extent {
    height: usize,
    weight: u64,
}

const LEAF: Extent = Extent { height: 0, weight: 1 };

pub struct Copier<'g> {
    graph: &'g Graph<'g>,
    written: HashMap<u32, (Memo, Extent)>,
    /// Set if the values may hold tensors: the first new storage key, and each old key's position
    /// in the new numbering.
    storages: Option<(usize, HashMap<&'g str, usize>)>,
    new_texts: Option<&'g HashMap<String, String>>,
}

impl<'g> Copier<'g> {
    pub fn new(graph: &'g Graph<'g>) -> Self {
        Self { graph, written: HashMap::new(), storages: None, new_texts: None }
    }

    /// Makes a copier for a `torch.save` archive's values, whose storages get keys from `first_key`
    /// on.
    pub fn renumbering_storages(graph: &'g Graph<'g>, first_key: usize) -> Self {
        Self { storages: Some((first_key, HashMap::new())), ..Self::new(graph) }
    }

    /// Writes each string that is a key of `new_texts` as its value there.
    #[must_use]
    pub fn replacing(self, new_texts: &'g HashMap<String, String>) -> Self {
        Self { new_texts: Some(new_texts), ..self }
    }

    /// The old keys of the storages that were met, in the order of their new ones.
    pub fn into_storages(self) -> Vec<&'g str> {
        let mut keys: Vec<_> = self.storages.into_iter().flat_map(|(_, keys)| keys).collect();
        keys.sort_unstable_by_key(|&(_, turn)| turn);
        keys.into_iter().map(|(key, _)| key).collect()
    }

    pub fn copy(&mut self, value: Value, out: &mut Pickler) -> Parsed<()> {
        self.value(value, out, 0).map(drop)
    }

    /// Makes the value that was written last replace `value` in every later copy.
    pub fn substitute(&mut self, value: Value, out: &mut Pickler) {
        self.remember(value, out, LEAF);
    }

    pub fn has_written(&self, value: Value) -> bool {
        self.recall(value).is_some()
    }

    fn value(&mut self, value: Value, out: &mut Pickler, depth: usize) -> Parsed<Extent> {
        let extent = match self.recall(value) {
            Some((memo, extent)) => {
                out.get(memo);
                extent
            }
            None if depth > MAX_DEPTH => return Err(too_deep()),
            None if matches!(value, Value::Flat(_)) => self.flat(value, out, depth)?,
            None => self.fresh(value, out, depth)?,
        };
        if depth + extent.height > MAX_DEPTH {
            return Err(too_deep());
        }
        Ok(extent)
    }

    fn recall(&self, value: Value) -> Option<(Memo, Extent)> {
        let Value::Node(id) = value else { return None };
        self.written.get(&id).copied()
    }

    fn remember(&mut self, value: Value, out: &mut Pickler, extent: Extent) {
        let Value::Node(id) = value else { return };
        match self.written.get(&id) {
            // A cycle led back here while the parts were written. That copy is the shared one.
            Some(&(memo, _)) => drop(out.ops(&[POP]).get(memo)),
            None => drop(self.written.insert(id, (out.memoize(), extent))),
        }
    }

    fn fresh(&mut self, value: Value, out: &mut Pickler, depth: usize) -> Parsed<Extent> {
        let mut extent = LEAF;
        let view = self.stand_in(value).unwrap_or(self.graph.view(value));
        match view {
            View::None => out.ops(&[NONE]),
            View::Bool(flag) => out.bool(flag),
            View::Int(int) => out.int(int),
            View::BigInt(digits) => match u8::try_from(digits.len()) {
                Ok(len) => out.ops(&[LONG1, len]).ops(digits),
                Err(_) => out.counted(LONG4, digits),
            },
            View::Float(float) => out.float(float),
            View::Text(text) => match self.new_texts.and_then(|it| it.get(self.graph.text(value)?))
            {
                Some(new) => out.text(new),
                None => out.counted(BINUNICODE, text),
            },
            View::Bytes(bytes) => out.counted(BINBYTES, bytes),
            View::ByteArray(bytes) => {
                out.ops(&[BYTEARRAY8]).ops(&(bytes.len() as u64).to_le_bytes()).ops(bytes)
            }
            View::Global { module, name } => out.any_global(module, name),
            View::Tuple(items) | View::FrozenSet(items) => {
                self.parts(items, out.ops(&[MARK]), depth, &mut extent)?;
                out.ops(&[if matches!(view, View::Tuple(_)) { TUPLE } else { FROZENSET }])
            }
            View::List(_) => out.ops(&[EMPTY_LIST]),
            View::Dict(_) => out.ops(&[EMPTY_DICT]),
            View::Set(_) => out.ops(&[EMPTY_SET]),
            View::Object(object) => {
                let opcode = self.constructor(object, out, depth, &mut extent)?;
                out.ops(&[opcode])
            }
            View::Persistent(id) => {
                self.storage(id, out, depth, &mut extent)?;
                out.ops(&[BINPERSID])
            }
        };
        let filled_already = self.recall(value).is_some();
        self.remember(value, out, extent);
        if !filled_already {
            self.fill(view, out, depth, &mut extent)?;
            if let Value::Node(id) = value {
                self.written.entry(id).and_modify(|known| known.1 = extent);
            }
        }
        Ok(extent)
    }

    /// Writes the persistent id of a storage, with its new key.
    fn storage(
        &mut self,
        id: Value,
        out: &mut Pickler,
        depth: usize,
        extent: &mut Extent,
    ) -> Parsed<()> {
        let refusal = || unsupported!("the pickle has a persistent id");
        let (Some((first_key, keys)), Some(&[kind, class, key, device, len])) =
            (&mut self.storages, self.graph.sequence(id))
        else {
            return Err(refusal());
        };
        let key = self.graph.text(key).ok_or_else(refusal)?;
        let next = keys.len();
        let new_key = (*first_key + *keys.entry(key).or_insert(next)).to_string();
        self.parts(&[kind, class], out.ops(&[MARK]), depth, extent)?;
        self.parts(&[device, len], out.text(&new_key), depth, extent)?;
        out.ops(&[TUPLE]);
        Ok(())
    }

    /// Writes a flat object. Nothing refers to it or to its parts, so none of it is memoized.
    fn flat(&mut self, value: Value, out: &mut Pickler, depth: usize) -> Parsed<Extent> {
        let (mut fields, mut extent) = (Vec::new(), LEAF);
        let graph = self.graph;
        let class = graph.flat(value, |name, field| fields.push((graph.in_slot(name), field)));
        let class = class.map(|class| graph.in_slot(class));
        self.parts(class.as_slice(), out, depth, &mut extent)?;
        out.ops(&[EMPTY_TUPLE, NEWOBJ, EMPTY_DICT, MARK]);
        for (name, field) in fields {
            self.parts(&[name], out, depth, &mut extent)?;
            let part = match field {
                Field::Value(part) => Some(part),
                Field::Call(callable, _) => Some(graph.in_slot(callable)),
                Field::Unsigned(_) | Field::Text(_) => None,
            };
            self.parts(part.as_slice(), out, depth, &mut extent)?;
            match field {
                Field::Value(_) => &mut *out,
                Field::Unsigned(number) => out.int(number as i64),
                Field::Text(text) => out.counted(BINUNICODE, text),
                Field::Call(_, numbers) => {
                    out.dims(&numbers.collect::<Vec<_>>()).ops(&[TUPLE1, REDUCE])
                }
            };
        }
        out.ops(&[SETITEMS, BUILD]);
        Ok(extent)
    }

    fn stand_in(&self, value: Value) -> Option<View<'g>> {
        let &[module, name] = self.graph.call(value, STAND_IN.0, STAND_IN.1)? else { return None };
        Some(View::Global {
            module: self.graph.raw_text(module)?,
            name: self.graph.raw_text(name)?,
        })
    }

    /// Writes the callable and its arguments, and returns the opcode that joins them.
    fn constructor(
        &mut self,
        object: Object,
        out: &mut Pickler,
        depth: usize,
        extent: &mut Extent,
    ) -> Parsed<u8> {
        let whole = [object.args];
        let (args, opcode) = match object.construction {
            Construction::Call => (&whole[..], REDUCE),
            Construction::New => (&whole[..], NEWOBJ),
            Construction::NewWithKeywords => {
                (self.graph.sequence(object.args).unwrap_or_default(), NEWOBJ_EX)
            }
        };
        self.parts(&[object.callable], out, depth, extent)?;
        self.parts(args, out, depth, extent)?;
        Ok(opcode)
    }

    /// Writes what goes into a mutable value once it exists.
    fn fill(
        &mut self,
        view: View<'g>,
        out: &mut Pickler,
        depth: usize,
        extent: &mut Extent,
    ) -> Parsed<()> {
        let (items, opcode) = match view {
            View::List(items) => (items, APPENDS),
            View::Dict(items) => (items, SETITEMS),
            View::Set(items) => (items, ADDITEMS),
            View::Object(object) => {
                self.fill(self.graph.view(object.items), out, depth, extent)?;
                self.fill(self.graph.view(object.entries), out, depth, extent)?;
                if object.state != Value::None {
                    self.parts(&[object.state], out, depth, extent)?;
                    out.ops(&[BUILD]);
                }
                return Ok(());
            }
            _ => return Ok(()),
        };
        for batch in items.chunks(BATCH) {
            self.parts(batch, out.ops(&[MARK]), depth, extent)?;
            out.ops(&[opcode]);
        }
        Ok(())
    }

    fn parts(
        &mut self,
        parts: &[Value],
        out: &mut Pickler,
        depth: usize,
        extent: &mut Extent,
    ) -> Parsed<()> {
        for &part in parts {
            let inner = self.value(part, out, depth + 1)?;
            extent.height = extent.height.max(inner.height + 1);
            extent.weight += inner.weight;
            if extent.weight > MAX_EXPANSION {
                return Err(unsupported!(
                    "the pickle expands to more than the limit of {MAX_EXPANSION} values"
                ));
            }
        }
        Ok(())
    }
}
