//! Decodes the per-chunk objects of a stock `Metadata`, whether the parser left them flat or not.

use std::cell::Cell;

use crate::format::pickle::{Field, Graph, Slot, Value};
use crate::format::{Body, MAX_NAME, Parsed, malformed, unsupported};
use crate::geometry::Dims;

pub(super) const CLASSES: &[&str] = &["ChunkStorageMetadata", "MetadataIndex", "_StorageInfo"];
/// The most fields that an object may have, since every lookup compares a name with each of them.
pub(super) const MAX_FIELDS: usize = 256;

/// An item of `storage_data`.
#[derive(Default)]
pub(super) struct StorageItem<'g> {
    pub key: &'g [u8],
    pub offsets: Dims,
    pub hint: Option<u32>,
    pub path: &'g [u8],
    pub offset: u64,
    pub length: u64,
    pub body: Body,
}

/// The fields that are of use.
#[derive(Clone, Copy)]
enum Name {
    Offsets,
    Sizes,
    Key,
    Offset,
    Index,
    Path,
    Length,
    Transforms,
    Other,
}

pub(super) struct Decoder<'g> {
    graph: &'g Graph<'g>,
    size_class: Cell<Option<Slot>>,
    /// Millions of objects refer to the same few names. Each is kept at its slot's last bits.
    names: [Cell<Option<(Slot, Name)>>; 32],
}

impl<'g> Decoder<'g> {
    pub fn new(graph: &'g Graph<'g>) -> Self {
        Self { graph, size_class: Cell::default(), names: Default::default() }
    }

    /// Decodes a chunk's offsets and sizes. Returns false unless both are valid.
    #[inline]
    pub fn chunk(&self, chunk: Value, offsets: &mut Dims, sizes: &mut Dims) -> bool {
        let (mut has_offsets, mut has_sizes) = (false, false);
        self.fields(
            chunk,
            #[inline(always)]
            |name, field| match name {
                Name::Offsets => has_offsets = self.dims(field, offsets),
                Name::Sizes => has_sizes = self.dims(field, sizes),
                _ => {}
            },
        );
        has_offsets && has_sizes
    }

    pub fn locations(&self, items: &[[Value; 2]]) -> Parsed<Vec<StorageItem<'g>>> {
        let mut locations = Vec::new();
        locations.resize_with(items.len(), StorageItem::default);
        for (&[index, info], into) in items.iter().zip(&mut locations) {
            self.location(index, info, into)?;
        }
        Ok(locations)
    }

    #[inline(always)]
    fn location(&self, index: Value, info: Value, into: &mut StorageItem<'g>) -> Parsed<()> {
        let mut key = None;
        self.fields(
            index,
            #[inline(always)]
            |name, field| match name {
                Name::Key => key = self.text(field),
                Name::Offset => _ = self.dims(field, &mut into.offsets),
                Name::Index => into.hint = self.unsigned(field).map(|hint| hint as u32),
                _ => {}
            },
        );
        let (mut path, mut offset, mut length, mut body) = (None, None, None, Some(Body::Stock));
        self.fields(
            info,
            #[inline(always)]
            |name, field| match name {
                Name::Path => path = self.text(field),
                Name::Offset => offset = self.unsigned(field),
                Name::Length => length = self.unsigned(field),
                Name::Transforms => body = self.body(field),
                _ => {}
            },
        );
        let key = key.ok_or_else(|| malformed!("it has a location with no valid key"))?;
        let shown = || key.escape_ascii();
        match (path, offset, length, body) {
            (Some(path), Some(offset), Some(length), Some(body)) => {
                (into.key, into.path, into.body) = (key, path, body);
                (into.offset, into.length) = (offset, length);
                Ok(())
            }
            (.., Some(_)) => Err(malformed!("key \"{}\" has no valid location", shown())),
            (.., None) => Err(unsupported!(
                "key \"{}\" is stored through an extension other than stream.zstd. \
                 Load it with torch's FileSystemReader",
                shown()
            )),
        }
    }

    /// Visits an object's fields. It is inlined with its visitor, to keep the fields in registers.
    #[inline(always)]
    fn fields(&self, object: Value, mut visit: impl FnMut(Name, Field<'g>)) {
        if self
            .graph
            .flat(
                object,
                #[inline(always)]
                |name, field| visit(self.name_in(name), field),
            )
            .is_none()
        {
            for &[name, value] in self.graph.attributes(object).iter().take(MAX_FIELDS) {
                visit(self.name_of(name), Field::Value(value));
            }
        }
    }

    #[inline(always)]
    fn name_in(&self, slot: Slot) -> Name {
        let known = &self.names[slot.number() % self.names.len()];
        match known.get() {
            Some((own, name)) if own == slot => name,
            _ => {
                let name = self.name_of(self.graph.in_slot(slot));
                known.set(Some((slot, name)));
                name
            }
        }
    }

    #[inline(never)]
    fn name_of(&self, name: Value) -> Name {
        match self.graph.raw_text(name).unwrap_or_default() {
            b"offsets" => Name::Offsets,
            b"sizes" => Name::Sizes,
            b"fqn" => Name::Key,
            b"offset" => Name::Offset,
            b"index" => Name::Index,
            b"relative_path" => Name::Path,
            b"length" => Name::Length,
            b"transform_descriptors" => Name::Transforms,
            _ => Name::Other,
        }
    }

    /// Decodes a `torch.Size` into `into`. Returns false if the field is not one.
    #[inline(always)]
    fn dims(&self, field: Field, into: &mut Dims) -> bool {
        into.clear();
        match field {
            Field::Call(class, numbers) if self.is_size_class(class) => {
                for number in numbers {
                    into.push(number);
                }
            }
            Field::Value(value) if self.graph.add_dims(value, into).is_some() => {}
            _ => {
                into.clear();
                return false;
            }
        }
        true
    }

    #[inline(always)]
    fn is_size_class(&self, class: Slot) -> bool {
        self.size_class.get() == Some(class) || self.learns_size_class(class)
    }

    #[cold]
    fn learns_size_class(&self, class: Slot) -> bool {
        let is_size = self.graph.is_global(self.graph.in_slot(class), "torch", "Size");
        self.size_class.set(is_size.then_some(class));
        is_size
    }

    #[inline(always)]
    fn unsigned(&self, field: Field) -> Option<u64> {
        match field {
            Field::Unsigned(number) => Some(number),
            Field::Value(value) => self.graph.unsigned(value),
            _ => None,
        }
    }

    #[inline(always)]
    fn text(&self, field: Field<'g>) -> Option<&'g [u8]> {
        match field {
            Field::Text(text) => Some(text),
            Field::Value(value) => self.graph.raw_text(value).filter(|text| text.len() <= MAX_NAME),
            _ => None,
        }
    }

    /// Tells how a record is stored, or returns `None` for transforms that we cannot undo.
    fn body(&self, transforms: Field) -> Option<Body> {
        let is_zstd = |name: &str| name.split('.').take(2).eq(["stream", "zstd/1"]);
        match transforms {
            Field::Value(Value::None) => Some(Body::Stock),
            Field::Value(list) => match *self.graph.sequence(list)? {
                [] => Some(Body::Stock),
                [only] => self.graph.text(only).is_some_and(is_zstd).then_some(Body::StockZstd),
                _ => None,
            },
            _ => None,
        }
    }
}
