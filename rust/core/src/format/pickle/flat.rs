//! Flat objects: small objects that are read in place from the input, and get no node in the graph.
//!
//! A large `.metadata` is millions of tiny objects, each a few numbers and names, which Python
//! always pickles the same way. Recognising one whole is several times faster than running its
//! opcodes, and it takes no memory: it is read again when it is wanted. Anything unusual, and any
//! object that is referred to a second time, goes through the machine instead.

use super::opcode::*;
use super::slots::{Slot, Slots};
use super::value::Value;

/// The opcodes that follow a flat object's class.
pub(super) const OPENING: [u8; 6] = [EMPTY_TUPLE, NEWOBJ, MEMOIZE, EMPTY_DICT, MEMOIZE, MARK];
const MAX_FIELDS: usize = 8;
const MAX_NUMBERS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub enum Field<'a> {
    Value(Value),
    Unsigned(u64),
    Text(&'a [u8]),
    /// `callable((a, b, ...))`, which is how a `torch.Size` is pickled.
    Call(Slot, Numbers<'a>),
}

/// The opcodes of a few unsigned numbers.
#[derive(Clone, Copy, Debug)]
pub struct Numbers<'a>(&'a [u8]);

impl Iterator for Numbers<'_> {
    type Item = u64;

    #[inline(always)]
    fn next(&mut self) -> Option<u64> {
        let (number, rest) = unsigned(self.0)?;
        self.0 = rest;
        Some(number)
    }
}

pub(super) struct Extent {
    pub class: Slot,
    /// The object's length in the input.
    pub len: usize,
    /// The number of memo slots that the object fills.
    pub slots: usize,
}

/// Reads a flat object, if `input` starts with one. Its first opcode refers to its class.
#[inline(always)]
pub(super) fn read<'a>(
    input: &'a [u8],
    memo: &Slots,
    mut visit: impl FnMut(Slot, Field<'a>),
) -> Option<Extent> {
    let (class, rest) = reference(input, memo)?;
    let (mut rest, mut slots) = (rest.strip_prefix(&OPENING)?, 2);
    for _ in 0..=MAX_FIELDS {
        if let Some(rest) = rest.strip_prefix(&[SETITEMS, BUILD]) {
            return Some(Extent { class, len: input.len() - rest.len(), slots });
        }
        let (name, after_name) = reference(rest, memo)?;
        rest = field(after_name, memo, &mut slots, name, &mut visit)?;
    }
    None
}

#[inline(always)]
fn reference<'a>(input: &'a [u8], memo: &Slots) -> Option<(Slot, &'a [u8])> {
    match *input {
        [BINGET, slot, ref rest @ ..] => Some((memo.filled(slot.into())?, rest)),
        [LONG_BINGET, a, b, c, d, ref rest @ ..] => {
            Some((memo.filled(u32::from_le_bytes([a, b, c, d]))?, rest))
        }
        _ => None,
    }
}

#[inline(always)]
fn unsigned(input: &[u8]) -> Option<(u64, &[u8])> {
    match *input {
        [BININT1, a, ref rest @ ..] => Some((a.into(), rest)),
        [BININT2, a, b, ref rest @ ..] => Some((u16::from_le_bytes([a, b]).into(), rest)),
        [BININT, a, b, c, d @ ..0x80, ref rest @ ..] => {
            Some((u32::from_le_bytes([a, b, c, d]).into(), rest))
        }
        [LONG1, len @ 1..=8, ref rest @ ..] => {
            let (digits, rest) = rest.split_at_checked(len.into())?;
            let number = digits.iter().rev().fold(0, |high, &digit| high << 8 | u64::from(digit));
            (*digits.last()? < 0x80).then_some((number, rest))
        }
        _ => None,
    }
}

/// Each kind of field has a call of `visit` to itself, so that none is ever put together in memory.
#[inline(always)]
fn field<'a>(
    input: &'a [u8],
    memo: &Slots,
    slots: &mut usize,
    name: Slot,
    visit: &mut impl FnMut(Slot, Field<'a>),
) -> Option<&'a [u8]> {
    match *input {
        [NONE, ref rest @ ..] => {
            visit(name, Field::Value(Value::None));
            Some(rest)
        }
        [SHORT_BINUNICODE, len, ref rest @ ..] => {
            let (text, rest) = rest.split_at_checked(len.into())?;
            *slots += 1;
            visit(name, Field::Text(text));
            rest.strip_prefix(&[MEMOIZE])
        }
        [BINGET | LONG_BINGET, ..] => match reference(input, memo)? {
            (slot, rest @ [BINGET | LONG_BINGET | SETITEMS, ..]) => {
                visit(name, Field::Value(memo.value(slot)));
                Some(rest)
            }
            (callable, rest) => {
                let (numbers, rest) = tuple(rest, slots)?;
                *slots += 2;
                visit(name, Field::Call(callable, numbers));
                rest.strip_prefix(&[TUPLE1, MEMOIZE, REDUCE, MEMOIZE])
            }
        },
        _ => {
            let (number, rest) = unsigned(input)?;
            visit(name, Field::Unsigned(number));
            Some(rest)
        }
    }
}

#[inline(always)]
fn tuple<'a>(input: &'a [u8], slots: &mut usize) -> Option<(Numbers<'a>, &'a [u8])> {
    let (marked, first) = match input {
        [EMPTY_TUPLE, rest @ ..] => return Some((Numbers(&[]), rest)),
        [MARK, rest @ ..] => (true, rest),
        _ => (false, input),
    };
    let (mut rest, mut count) = (first, 0);
    while let Some((_, after)) = unsigned(rest).filter(|_| count < MAX_NUMBERS) {
        (rest, count) = (after, count + 1);
    }
    let closer =
        if marked { TUPLE } else { *[TUPLE1, TUPLE2, TUPLE3].get(count.checked_sub(1)?)? };
    *slots += 1;
    let [last, MEMOIZE, ref after @ ..] = *rest else { return None };
    (last == closer).then_some((Numbers(&first[..first.len() - rest.len()]), after))
}
