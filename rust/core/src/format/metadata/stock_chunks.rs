//! Decodes the per-chunk objects of a stock `Metadata`, whether the parser left them flat or not.

use std::cell::Cell;

use crate::format::pickle::{Field, Graph, Value};
use crate::format::{Body, MAX_NAME, Parsed, malformed, unsupported};
use crate::geometry::Dims;

pub(super) const CLASSES: &[&str] = &["ChunkStorageMetadata", "MetadataIndex", "_StorageInfo"];
/// The most fields that an object may have, since every lookup compares a name with each of them.
pub(super) const MAX_FIELDS: usize = 256;

/// An item of `storage_data`.
pub(super) struct StorageItem<'g> {
    pub key: &'g [u8],
    pub offsets: Dims,
    pub hint: Option<u32>,
    pub path: &'g [u8],
    pub offset: u64,
    pub length: u64,
    pub body: Body,
}

pub(super) struct Decoder<'g> {
    graph: &'g Graph<'g>,
    size_class: Cell<Option<Value>>,
}

impl<'g> Decoder<'g> {
    pub fn new(graph: &'g Graph<'g>) -> Self {
        Self { graph, size_class: Cell::default() }
    }

    /// Decodes a chunk's offsets and sizes. Returns false unless both are valid.
    #[inline]
    pub fn chunk(&self, chunk: Value, offsets: &mut Dims, sizes: &mut Dims) -> bool {
        let (mut has_offsets, mut has_sizes) = (false, false);
        self.fields(
            chunk,
            #[inline(always)]
            |name, field| match name {
                b"offsets" => has_offsets = self.dims(field, offsets),
                b"sizes" => has_sizes = self.dims(field, sizes),
                _ => {}
            },
        );
        has_offsets && has_sizes
    }

    pub fn locations(&self, items: &[[Value; 2]]) -> Parsed<Vec<StorageItem<'g>>> {
        let mut locations = Vec::with_capacity(items.len());
        for &[index, info] in items {
            locations.push(self.location(index, info)?);
        }
        Ok(locations)
    }

    #[inline(always)]
    fn location(&self, index: Value, info: Value) -> Parsed<StorageItem<'g>> {
        let (mut key, mut offsets, mut hint) = (None, Dims::new(), None);
        self.fields(
            index,
            #[inline(always)]
            |name, field| match name {
                b"fqn" => key = self.name(field),
                b"offset" => _ = self.dims(field, &mut offsets),
                b"index" => hint = self.unsigned(field).map(|hint| hint as u32),
                _ => {}
            },
        );
        let (mut path, mut offset, mut length, mut body) = (None, None, None, Some(Body::Stock));
        self.fields(
            info,
            #[inline(always)]
            |name, field| match name {
                b"relative_path" => path = self.name(field),
                b"offset" => offset = self.unsigned(field),
                b"length" => length = self.unsigned(field),
                b"transform_descriptors" => body = self.body(field),
                _ => {}
            },
        );
        let key = key.ok_or_else(|| malformed!("it has a location with no valid key"))?;
        let shown = || key.escape_ascii();
        match (path, offset, length, body) {
            (Some(path), Some(offset), Some(length), Some(body)) => {
                Ok(StorageItem { key, offsets, hint, path, offset, length, body })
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
    fn fields(&self, object: Value, mut visit: impl FnMut(&[u8], Field<'g>)) {
        let text = |name| self.graph.raw_text(name).unwrap_or_default();
        if self
            .graph
            .flat(
                object,
                #[inline(always)]
                |name, field| visit(text(name), field),
            )
            .is_none()
        {
            for &[name, value] in self.graph.attributes(object).iter().take(MAX_FIELDS) {
                visit(text(name), Field::Value(value));
            }
        }
    }

    /// Decodes a `torch.Size` into `into`. Returns false if the field is not one.
    #[inline(always)]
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
    fn name(&self, field: Field<'g>) -> Option<&'g [u8]> {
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
