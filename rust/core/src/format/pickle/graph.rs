//! The values of one pickle, in two flat arenas. Strings stay in the input.

use super::flat::{self, Field};
use super::slots::{Slot, Slots};
use super::value::Value;
use crate::format::{MAX_NAME, Parsed, malformed, reserve, unsupported};
use crate::geometry::{Dims, MAX_DIMS};

/// The most nodes, and the most references to them, in one pickle.
const MAX_VALUES: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Construction {
    /// `callable(*args)`
    Call,
    /// `callable.__new__(callable, *args)`
    New,
    /// Like `New`, but `args` is the pair `(args, kwargs)`.
    NewWithKeywords,
}

#[derive(Clone, Copy, Debug)]
pub struct Object {
    pub construction: Construction,
    pub callable: Value,
    pub args: Value,
    pub state: Value,
    /// A list of what was appended to it, or `None`.
    pub items: Value,
    /// A dict of what was assigned into it, or `None`.
    pub entries: Value,
}

#[derive(Clone, Copy, Debug)]
pub enum View<'g> {
    None,
    Bool(bool),
    Int(i64),
    /// Little-endian two's complement.
    BigInt(&'g [u8]),
    Float(f64),
    /// UTF-8, except that Python lets lone surrogates through.
    Text(&'g [u8]),
    Bytes(&'g [u8]),
    ByteArray(&'g [u8]),
    Global {
        module: &'g [u8],
        name: &'g [u8],
    },
    Tuple(&'g [Value]),
    List(&'g [Value]),
    /// Alternating keys and values.
    Dict(&'g [Value]),
    Set(&'g [Value]),
    FrozenSet(&'g [Value]),
    Object(Object),
    Persistent(Value),
}

/// A range of the input or of the item arena.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Span {
    pub start: u32,
    pub len: u32,
}

impl Span {
    #[inline]
    fn of<T>(self, all: &[T]) -> &[T] {
        let start = self.start as usize;
        all.get(start..start + self.len as usize).unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Container {
    List,
    Dict,
    Set,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Node {
    Int(i64),
    BigInt(Span),
    Float(f64),
    Text(Span),
    Bytes(Span),
    ByteArray(Span),
    /// The module and the name, both `Text` nodes.
    Global(u32, u32),
    Tuple(Span),
    FrozenSet(Span),
    Container {
        kind: Container,
        items: Span,
        capacity: u32,
    },
    /// The object's five parts start at this item, in the order of [`Object`]'s fields.
    Object(Construction, u32),
    Persistent(Value),
}

const ARGS: usize = 1;
const STATE: usize = 2;
const ITEMS: usize = 3;
const ENTRIES: usize = 4;

pub struct Graph<'a> {
    input: &'a [u8],
    nodes: Vec<Node>,
    items: Vec<Value>,
    pub(super) memo: Slots,
}

impl<'a> Graph<'a> {
    pub(super) fn new(input: &'a [u8]) -> Parsed<Self> {
        Ok(Self { input, nodes: Vec::new(), items: Vec::new(), memo: Slots::for_input(input)? })
    }

    /// Visits the names and the values of a flat object's fields, and returns its class.
    #[inline(always)]
    pub fn flat(&self, value: Value, visit: impl FnMut(Slot, Field<'a>)) -> Option<Slot> {
        let Value::Flat(start) = value else { return None };
        Some(flat::read(self.input.get(start as usize..)?, &self.memo, visit)?.class)
    }

    #[inline]
    pub fn in_slot(&self, slot: Slot) -> Value {
        self.memo.value(slot)
    }

    #[inline]
    pub(super) fn node(&self, value: Value) -> Option<Node> {
        let Value::Node(id) = value else { return None };
        self.nodes.get(id as usize).copied()
    }

    /// Every value that has an identity, in the order in which the pickle makes them.
    pub fn nodes(&self) -> impl Iterator<Item = Value> + use<> {
        (0..self.nodes.len() as u32).map(Value::Node)
    }

    #[inline]
    pub(super) fn add(&mut self, node: Node) -> Parsed<Value> {
        let id = grow(&mut self.nodes, 1)?;
        self.nodes.push(node);
        Ok(Value::Node(id))
    }

    #[inline]
    pub(super) fn add_items(&mut self, items: &[Value]) -> Parsed<Span> {
        let start = grow(&mut self.items, items.len())?;
        self.items.extend_from_slice(items);
        Ok(Span { start, len: items.len() as u32 })
    }

    #[inline]
    pub(super) fn add_container(&mut self, kind: Container) -> Parsed<Value> {
        self.add(Node::Container { kind, items: Span::default(), capacity: 0 })
    }

    #[inline]
    pub(super) fn add_object(
        &mut self,
        construction: Construction,
        callable: Value,
        args: Value,
    ) -> Parsed<Value> {
        let parts = self.add_items(&[callable, args, Value::None, Value::None, Value::None])?;
        self.add(Node::Object(construction, parts.start))
    }

    /// Sets an object's state. A class is refused, since giving it a state would change the class.
    pub(super) fn set_state(&mut self, object: Value, state: Value) -> Parsed<()> {
        let slot = match self.node(object) {
            Some(Node::Object(_, parts)) => self.items.get_mut(parts as usize + STATE),
            _ => None,
        };
        let slot = slot.filter(|slot| **slot == Value::None);
        *slot.ok_or_else(|| malformed!("the pickle sets the state of what is no new object"))? =
            state;
        Ok(())
    }

    /// Turns `OrderedDict(list_of_pairs)`, as Python 2 pickled it, into a dict that is filled later.
    pub fn fill_from_arguments(&mut self, dict: Value, most_pairs: usize) -> Parsed<usize> {
        let (Some(Node::Object(_, parts)), Some(&[list])) =
            (self.node(dict), self.call(dict, "collections", "OrderedDict"))
        else {
            return Ok(0);
        };
        let pair = |&pair: &Value| <[Value; 2]>::try_from(self.sequence(pair)?).ok();
        let pairs = self.sequence(list).filter(|pairs| pairs.len() <= most_pairs);
        let pairs = pairs.and_then(|pairs| pairs.iter().map(pair).collect::<Option<Vec<_>>>());
        let pairs = pairs.ok_or_else(|| malformed!("the items of a dict are not pairs"))?;
        self.items[parts as usize + ARGS] = self.add(Node::Tuple(Span::default()))?;
        self.extend(dict, Container::Dict, pairs.as_flattened()).map(|()| pairs.len())
    }

    /// Gives a reference to a storage another persistent id.
    pub fn set_persistent_id(&mut self, reference: Value, id: &[Value]) -> Parsed<()> {
        if let (Value::Node(at), Some(Node::Persistent(_))) = (reference, self.node(reference)) {
            let id = self.add_items(id)?;
            self.nodes[at as usize] = Node::Persistent(self.add(Node::Tuple(id))?);
        }
        Ok(())
    }

    /// Adds to a container, or to the list or dict part of an object.
    pub(super) fn extend(&mut self, target: Value, kind: Container, new: &[Value]) -> Parsed<()> {
        let target = self.container_of(target, kind)?;
        let (Value::Node(id), Some(Node::Container { kind: found, mut items, mut capacity })) =
            (target, self.node(target))
        else {
            return Err(malformed!("the pickle adds items to what is no container"));
        };
        if found != kind || (kind == Container::Dict && !new.len().is_multiple_of(2)) {
            return Err(malformed!("the pickle adds the wrong kind of items to a container"));
        }
        let (old, len) = (items.start as usize, items.len as usize);
        if len > 0 && old + len == self.items.len() {
            // The container ends the arena, so it can grow in place.
            capacity = len as u32 + self.add_items(new)?.len;
        } else if len + new.len() > capacity as usize {
            let room = (len + new.len()).max(2 * len);
            items.start = grow(&mut self.items, room)?;
            capacity = room as u32;
            self.items.extend_from_within(old..old + len);
            self.items.resize(items.start as usize + room, Value::None);
        }
        self.items[items.start as usize + len..][..new.len()].copy_from_slice(new);
        items.len += new.len() as u32;
        self.nodes[id as usize] = Node::Container { kind, items, capacity };
        Ok(())
    }

    fn container_of(&mut self, target: Value, kind: Container) -> Parsed<Value> {
        let Some(Node::Object(_, parts)) = self.node(target) else { return Ok(target) };
        let part = parts as usize + if kind == Container::Dict { ENTRIES } else { ITEMS };
        if self.items[part] == Value::None && kind != Container::Set {
            self.items[part] = self.add_container(kind)?;
        }
        Ok(self.items[part])
    }

    #[inline]
    pub fn view(&self, value: Value) -> View<'_> {
        let node = match value {
            Value::Bool(flag) => return View::Bool(flag),
            Value::Int(int) => return View::Int(int.into()),
            Value::None | Value::Node(_) | Value::Flat(_) => self.node(value),
        };
        let Some(node) = node else { return View::None };
        match node {
            Node::Int(int) => View::Int(int),
            Node::BigInt(span) => View::BigInt(span.of(self.input)),
            Node::Float(float) => View::Float(float),
            Node::Text(span) => View::Text(span.of(self.input)),
            Node::Bytes(span) => View::Bytes(span.of(self.input)),
            Node::ByteArray(span) => View::ByteArray(span.of(self.input)),
            Node::Global(module, name) => View::Global {
                module: self.raw_text(Value::Node(module)).unwrap_or_default(),
                name: self.raw_text(Value::Node(name)).unwrap_or_default(),
            },
            Node::Tuple(span) => View::Tuple(span.of(&self.items)),
            Node::FrozenSet(span) => View::FrozenSet(span.of(&self.items)),
            Node::Container { kind, items, .. } => match kind {
                Container::List => View::List(items.of(&self.items)),
                Container::Dict => View::Dict(items.of(&self.items)),
                Container::Set => View::Set(items.of(&self.items)),
            },
            Node::Object(..) => self.object(value).map_or(View::None, View::Object),
            Node::Persistent(id) => View::Persistent(id),
        }
    }

    #[inline]
    pub fn object(&self, value: Value) -> Option<Object> {
        let Node::Object(construction, parts) = self.node(value)? else { return None };
        let [callable, args, state, items, entries] =
            *self.items.get(parts as usize..)?.first_chunk()?;
        Some(Object { construction, callable, args, state, items, entries })
    }

    #[inline]
    pub fn raw_text(&self, value: Value) -> Option<&'a [u8]> {
        let Node::Text(span) = self.node(value)? else { return None };
        Some(span.of(self.input))
    }

    /// Returns a string, if it is valid UTF-8 and short enough for a name.
    pub fn text(&self, value: Value) -> Option<&'a str> {
        str::from_utf8(self.raw_text(value).filter(|text| text.len() <= MAX_NAME)?).ok()
    }

    /// The module and the name of a class, a function or a constant.
    pub fn global(&self, value: Value) -> Option<(&'a str, &'a str)> {
        let Node::Global(module, name) = self.node(value)? else { return None };
        Some((self.text(Value::Node(module))?, self.text(Value::Node(name))?))
    }

    #[inline]
    pub fn is_global(&self, value: Value, module: &str, name: &str) -> bool {
        matches!(self.node(value), Some(Node::Global(m, n))
            if self.raw_text(Value::Node(n)) == Some(name.as_bytes())
                && self.raw_text(Value::Node(m)) == Some(module.as_bytes()))
    }

    #[inline]
    pub fn unsigned(&self, value: Value) -> Option<u64> {
        match (value, self.node(value)) {
            (Value::Int(int), _) => int.try_into().ok(),
            (_, Some(Node::Int(int))) => int.try_into().ok(),
            _ => self.numpy_unsigned(value),
        }
    }

    /// Decodes a NumPy integer, since a `torch.Size` keeps those that it is given.
    fn numpy_unsigned(&self, value: Value) -> Option<u64> {
        let (kind, digits) = self.numpy_scalar(value)?;
        let is_natural = kind.starts_with('u') || (kind.starts_with('i') && *digits.last()? < 0x80);
        let number = digits.iter().rev().fold(0, |high, &digit| high << 8 | u64::from(digit));
        is_natural.then_some(number)
    }

    /// The type code, such as `f8`, and the little-endian bytes of a NumPy scalar of up to 8 bytes.
    pub fn numpy_scalar(&self, value: Value) -> Option<(&'a str, Vec<u8>)> {
        let scalar = |module| self.call(value, module, "scalar");
        let &[dtype, digits] =
            scalar("numpy._core.multiarray").or_else(|| scalar("numpy.core.multiarray"))?
        else {
            return None;
        };
        let kind = self.text(*self.call(dtype, "numpy", "dtype")?.first()?)?;
        let order = self.text(*self.sequence(self.object(dtype)?.state)?.get(1)?)?;
        let digits: Vec<u8> = match (self.view(digits), self.call(digits, "_codecs", "encode")) {
            (View::Bytes(digits), _) => digits.iter().take(9).copied().collect(),
            // Protocol 2 has no bytes: it encodes text as Latin-1.
            (_, Some(&[text, _])) => self.text(text)?.chars().take(9).map(|c| c as u8).collect(),
            _ => return None,
        };
        (order != ">" && (1..=8).contains(&digits.len())).then_some((kind, digits))
    }

    /// The items of a tuple or a list.
    #[inline]
    pub fn sequence(&self, value: Value) -> Option<&[Value]> {
        match self.node(value)? {
            Node::Tuple(items) | Node::Container { kind: Container::List, items, .. } => {
                Some(items.of(&self.items))
            }
            _ => None,
        }
    }

    /// The arguments of `module.name(...)`, if that is what `value` is.
    #[inline]
    pub fn call(&self, value: Value, module: &str, name: &str) -> Option<&[Value]> {
        let object = self.object(value)?;
        self.is_global(object.callable, module, name).then(|| self.sequence(object.args))?
    }

    /// A `torch.Size`, or a tuple or a list of sizes.
    #[inline]
    pub fn dims(&self, value: Value) -> Option<Dims> {
        let mut dims = Dims::new();
        self.add_dims(value, &mut dims).map(|()| dims)
    }

    /// Appends [`Self::dims`]. If it returns `None`, it may have appended some of them.
    #[inline]
    pub fn add_dims(&self, value: Value, dims: &mut Dims) -> Option<()> {
        let items = match self.call(value, "torch", "Size") {
            Some(&[inner]) => self.sequence(inner)?,
            _ => self.sequence(value)?,
        };
        for &item in Some(items).filter(|items| items.len() <= MAX_DIMS)? {
            dims.push(self.unsigned(item)?);
        }
        Some(())
    }

    /// The `[key, value]` pairs of a dict, or of a subclass of dict.
    #[inline]
    pub fn pairs(&self, value: Value) -> Option<&[[Value; 2]]> {
        let dict = self.object(value).map_or(value, |object| object.entries);
        match self.node(dict) {
            Some(Node::Container { kind: Container::Dict, items, .. }) => {
                Some(items.of(&self.items).as_chunks().0)
            }
            _ => self.call(value, "collections", "OrderedDict")?.is_empty().then_some(&[]),
        }
    }

    /// The `[name, value]` pairs of an object's `__dict__`.
    #[inline]
    pub fn attributes(&self, value: Value) -> &[[Value; 2]] {
        self.object(value).and_then(|object| self.pairs(object.state)).unwrap_or_default()
    }

    #[inline]
    pub fn attribute(&self, value: Value, name: &str) -> Option<Value> {
        self.item(self.object(value)?.state, name)
    }

    /// The value that a dict has under a name.
    #[inline]
    pub fn item(&self, dict: Value, name: &str) -> Option<Value> {
        let named = |pair: &&[Value; 2]| self.raw_text(pair[0]) == Some(name.as_bytes());
        self.pairs(dict)?.iter().rfind(named).map(|pair| pair[1])
    }
}

/// Makes room for `more`, and returns the index of the first.
#[inline]
fn grow<T>(arena: &mut Vec<T>, more: usize) -> Parsed<u32> {
    if arena.len() + more > MAX_VALUES {
        return Err(unsupported!("the pickle holds more than the limit of {MAX_VALUES} values"));
    }
    reserve(arena, more)?;
    Ok(arena.len() as u32)
}
