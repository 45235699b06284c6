//! The pickle machine: one loop over the opcodes, with no recursion.

use super::flat;
use super::graph::{Construction, Container, Graph, Node, Span};
use super::opcode::*;
use super::slots::Slot;
use super::value::Value;
use crate::format::cursor::Cursor;
use crate::format::{FormatError, Parsed, malformed, unsupported};

/// Python flushes lists and dicts every 1,000 items, so only a huge tuple comes near this.
const MAX_STACK: usize = 1 << 22;
/// Each level of nesting opens at most a few marks.
const MAX_MARKS: usize = 4 * super::MAX_DEPTH;

pub struct Pickle<'a> {
    pub graph: Graph<'a>,
    pub root: Value,
    /// Where the pickle ends in the input.
    pub len: usize,
}

/// Parses the pickle at the start of `input`.
pub fn parse(input: &[u8]) -> Parsed<Pickle<'_>> {
    parse_with_flat(input, &[])
}

/// Like [`parse`], but objects of the classes with these names may be left as [`Value::Flat`].
pub fn parse_with_flat<'a>(input: &'a [u8], flat_classes: &'a [&'a str]) -> Parsed<Pickle<'a>> {
    if u32::try_from(input.len()).is_err() {
        return Err(unsupported!("the pickle is larger than the limit of 4 GiB"));
    }
    if !matches!(input, [PROTO, 2..=5, ..]) {
        return Err(malformed!("it is not a pickle of protocol 2 to 5"));
    }
    let mut machine = Machine {
        whole: input,
        input: Cursor::new(input),
        graph: Graph::new(input)?,
        stack: Vec::new(),
        marks: Vec::new(),
        flat_classes,
        recent_flat_classes: [None; 2],
    };
    let root = machine.run()?;
    Ok(Pickle { graph: machine.graph, root, len: machine.input.position() })
}

struct Machine<'a> {
    whole: &'a [u8],
    input: Cursor<'a>,
    graph: Graph<'a>,
    stack: Vec<Value>,
    marks: Vec<usize>,
    flat_classes: &'a [&'a str],
    /// The last two flat classes seen. There are two because a dict's keys and values alternate.
    recent_flat_classes: [Option<Slot>; 2],
}

impl Machine<'_> {
    fn run(&mut self) -> Parsed<Value> {
        loop {
            match self.input.u8()? {
                STOP if self.stack.len() == 1 && self.marks.is_empty() => return self.pop(),
                STOP => return Err(malformed!("the pickle stops before it is complete")),
                PROTO => drop(self.input.u8()?),
                FRAME => drop(self.input.u64()?),
                MARK if self.marks.len() < MAX_MARKS => self.marks.push(self.stack.len()),
                MARK => return Err(super::copy::too_deep()),
                POP => drop(self.pop()?),
                POP_MARK => self.pop_mark().map(|start| self.stack.truncate(start))?,
                MEMOIZE => self.put(self.graph.memo.len())?,
                BINPUT => self.input.u8().and_then(|slot| self.put(slot.into()))?,
                LONG_BINPUT => self.input.u32().and_then(|slot| self.put(slot as usize))?,
                APPEND => self.extend(Container::List, self.last(1)?)?,
                SETITEM => self.extend(Container::Dict, self.last(2)?)?,
                APPENDS => self.pop_mark().and_then(|at| self.extend(Container::List, at))?,
                SETITEMS => self.pop_mark().and_then(|at| self.extend(Container::Dict, at))?,
                ADDITEMS => self.pop_mark().and_then(|at| self.extend(Container::Set, at))?,
                BUILD => {
                    let state = self.pop()?;
                    self.graph.set_state(self.top()?, state)?;
                }
                opcode => {
                    let value = self.produce(opcode)?;
                    if self.stack.len() == MAX_STACK {
                        return Err(unsupported!(
                            "the pickle has more than the limit of {MAX_STACK} values open at once"
                        ));
                    }
                    self.stack.push(value);
                }
            }
        }
    }

    /// Runs an opcode that pushes one value.
    #[inline]
    fn produce(&mut self, opcode: u8) -> Parsed<Value> {
        let node = match opcode {
            NONE => return Ok(Value::None),
            NEWTRUE => return Ok(Value::Bool(true)),
            NEWFALSE => return Ok(Value::Bool(false)),
            BININT1 => return Ok(Value::Int(self.input.u8()?.into())),
            BININT2 => return Ok(Value::Int(self.input.u16()?.into())),
            BININT => return Ok(Value::Int(i32::from_le_bytes(self.input.array()?))),
            BINGET => return self.input.u8().and_then(|slot| self.get(slot.into(), 2)),
            LONG_BINGET => return self.input.u32().and_then(|slot| self.get(slot, 5)),
            EMPTY_LIST => return self.graph.add_container(Container::List),
            EMPTY_DICT => return self.graph.add_container(Container::Dict),
            EMPTY_SET => return self.graph.add_container(Container::Set),
            REDUCE => return self.construct(Construction::Call),
            NEWOBJ => return self.construct(Construction::New),
            NEWOBJ_EX => {
                let pair = self.produce(TUPLE2)?;
                self.stack.push(pair);
                return self.construct(Construction::NewWithKeywords);
            }
            LONG1 => self.long(1)?,
            LONG4 => self.long(4)?,
            BINFLOAT => Node::Float(f64::from_be_bytes(self.input.array()?)),
            SHORT_BINUNICODE => Node::Text(self.counted(1)?.0),
            BINUNICODE => Node::Text(self.counted(4)?.0),
            BINUNICODE8 => Node::Text(self.counted(8)?.0),
            SHORT_BINSTRING => self.string(1)?,
            BINSTRING => self.string(4)?,
            SHORT_BINBYTES => Node::Bytes(self.counted(1)?.0),
            BINBYTES => Node::Bytes(self.counted(4)?.0),
            BINBYTES8 => Node::Bytes(self.counted(8)?.0),
            BYTEARRAY8 => Node::ByteArray(self.counted(8)?.0),
            EMPTY_TUPLE => Node::Tuple(Span::default()),
            TUPLE1 => Node::Tuple(self.collect(self.last(1)?)?),
            TUPLE2 => Node::Tuple(self.collect(self.last(2)?)?),
            TUPLE3 => Node::Tuple(self.collect(self.last(3)?)?),
            TUPLE => Node::Tuple(self.pop_mark().and_then(|start| self.collect(start))?),
            FROZENSET => Node::FrozenSet(self.pop_mark().and_then(|start| self.collect(start))?),
            BINPERSID => Node::Persistent(self.pop()?),
            GLOBAL => {
                let (module, name) = (self.line()?, self.line()?);
                self.global(module, name)?
            }
            STACK_GLOBAL => {
                let (name, module) = (self.pop()?, self.pop()?);
                self.global(module, name)?
            }
            _ => {
                let at = self.input.position() - 1;
                return Err(malformed!("the pickle has the bad opcode {opcode:#04x} at byte {at}"));
            }
        };
        self.graph.add(node)
    }

    /// Where the top `count` values start, provided that no mark lies among them.
    #[inline]
    fn last(&self, count: usize) -> Parsed<usize> {
        let floor = self.marks.last().copied().unwrap_or(0);
        self.stack.len().checked_sub(count).filter(|&start| start >= floor).ok_or_else(underflow)
    }

    #[inline]
    fn top(&self) -> Parsed<Value> {
        Ok(self.stack[self.last(1)?])
    }

    #[inline]
    fn pop(&mut self) -> Parsed<Value> {
        let value = self.top()?;
        self.stack.pop();
        Ok(value)
    }

    #[inline]
    fn pop_mark(&mut self) -> Parsed<usize> {
        self.marks.pop().ok_or_else(underflow)
    }

    #[inline]
    fn collect(&mut self, start: usize) -> Parsed<Span> {
        let items = self.graph.add_items(&self.stack[start..])?;
        self.stack.truncate(start);
        Ok(items)
    }

    #[inline]
    fn extend(&mut self, kind: Container, start: usize) -> Parsed<()> {
        let target = self.stack[self.last(self.stack.len() - start + 1)?];
        self.graph.extend(target, kind, &self.stack[start..])?;
        self.stack.truncate(start);
        Ok(())
    }

    #[inline]
    fn construct(&mut self, construction: Construction) -> Parsed<Value> {
        let (args, callable) = (self.pop()?, self.pop()?);
        if !matches!(self.graph.node(args), Some(Node::Tuple(_))) {
            return Err(malformed!("the pickle has arguments that are not a tuple"));
        }
        self.graph.add_object(construction, callable, args)
    }

    /// Memoizes the top value. Python numbers its slots in order, so any other order is refused.
    #[inline]
    fn put(&mut self, slot: usize) -> Parsed<()> {
        // Python 2 started at 1.
        if slot == 1 && self.graph.memo.len() == 0 {
            self.graph.memo.push(Value::None)?;
        }
        if slot != self.graph.memo.len() {
            return Err(malformed!("the pickle fills its memo out of order"));
        }
        self.graph.memo.push(self.top()?)
    }

    #[inline]
    fn get(&mut self, slot: u32, width: usize) -> Parsed<Value> {
        let slot = self.graph.memo.filled(slot);
        let slot = slot.ok_or_else(|| malformed!("the pickle reads an empty memo slot"))?;
        Ok(self.flat_object(slot, width).unwrap_or_else(|| self.graph.in_slot(slot)))
    }

    /// Passes over a flat object, if one starts with the reference of `width` bytes just read.
    #[inline]
    fn flat_object(&mut self, class: Slot, width: usize) -> Option<Value> {
        self.input.rest().strip_prefix(&flat::OPENING)?;
        if !self.recent_flat_classes.contains(&Some(class)) {
            let (_, name) = self.graph.global(self.graph.in_slot(class))?;
            self.flat_classes.contains(&name).then_some(())?;
            self.recent_flat_classes = [Some(class), self.recent_flat_classes[0]];
        }
        let start = self.input.position() - width;
        let extent = flat::read(&self.whole[start..], &self.graph.memo, |_, _| ())?;
        self.graph.memo.skip(extent.slots).then_some(())?;
        self.input.take((extent.len - width) as u64).ok()?;
        Some(Value::Flat(start as u32))
    }

    /// Reads a length of `width` bytes, and then that many bytes.
    #[inline]
    fn counted(&mut self, width: u8) -> Parsed<(Span, &[u8])> {
        let len = match width {
            1 => self.input.u8()?.into(),
            4 => self.input.u32()?.into(),
            _ => self.input.u64()?,
        };
        let start = self.input.position() as u32;
        let bytes = self.input.take(len)?;
        Ok((Span { start, len: len as u32 }, bytes))
    }

    /// Python 2 had one type for text and bytes.
    fn string(&mut self, width: u8) -> Parsed<Node> {
        let (span, bytes) = self.counted(width)?;
        Ok(if str::from_utf8(bytes).is_ok() { Node::Text(span) } else { Node::Bytes(span) })
    }

    fn long(&mut self, width: u8) -> Parsed<Node> {
        let (span, digits) = self.counted(width)?;
        if digits.len() > 8 {
            return Ok(Node::BigInt(span));
        }
        let negative = digits.last().is_some_and(|&top| top >= 0x80);
        let mut extended = [if negative { 0xff } else { 0 }; 8];
        extended[..digits.len()].copy_from_slice(digits);
        Ok(Node::Int(i64::from_le_bytes(extended)))
    }

    fn line(&mut self) -> Parsed<Value> {
        let (start, rest) = (self.input.position() as u32, self.input.rest());
        let len = rest.iter().position(|&byte| byte == b'\n').unwrap_or(rest.len());
        self.input.take(len as u64 + 1)?;
        self.graph.add(Node::Text(Span { start, len: len as u32 }))
    }

    fn global(&self, module: Value, name: Value) -> Parsed<Node> {
        match (module, name, self.graph.raw_text(module).and(self.graph.raw_text(name))) {
            (Value::Node(module), Value::Node(name), Some(_)) => Ok(Node::Global(module, name)),
            _ => Err(malformed!("the pickle names a class by what is not text")),
        }
    }
}

#[cold]
fn underflow() -> FormatError {
    malformed!("the pickle uses a value that it never made")
}
