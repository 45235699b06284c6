//! Emits pickle opcodes. Numbers, text, globals and tuples keep to what `torch.load` accepts with
//! `weights_only=True`, and so does the memo under protocol 2.

use super::opcode::*;
use crate::format::{Parsed, reserve};

/// A value that was written once and can be referred to again.
#[derive(Clone, Copy, Debug)]
pub struct Memo(u32);

pub struct Pickler {
    bytes: Vec<u8>,
    protocol: u8,
    memo_len: u32,
}

impl Pickler {
    pub fn new(protocol: u8) -> Self {
        // Room for the pickle of one tensor.
        let mut bytes = Vec::with_capacity(256);
        bytes.extend([PROTO, protocol]);
        Self { bytes, protocol, memo_len: 0 }
    }

    /// Makes room for this many more bytes.
    pub fn reserve(&mut self, len: usize) -> Parsed<()> {
        reserve(&mut self.bytes, len)
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.push(STOP);
        self.bytes
    }

    #[inline]
    pub fn ops(&mut self, opcodes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(opcodes);
        self
    }

    pub fn bool(&mut self, flag: bool) -> &mut Self {
        self.ops(&[if flag { NEWTRUE } else { NEWFALSE }])
    }

    #[inline]
    pub fn int(&mut self, int: i64) -> &mut Self {
        let bytes @ [a, b, c, d, ..] = int.to_le_bytes();
        match int {
            0..=0xff => self.ops(&[BININT1, a]),
            0x100..=0xffff => self.ops(&[BININT2, a, b]),
            -0x8000_0000..=0x7fff_ffff => self.ops(&[BININT, a, b, c, d]),
            _ => self.ops(&[LONG1, 8]).ops(&bytes),
        }
    }

    pub fn float(&mut self, float: f64) -> &mut Self {
        self.ops(&[BINFLOAT]).ops(&float.to_be_bytes())
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.counted(BINUNICODE, text.as_bytes())
    }

    /// Writes an opcode, a four-byte length and that many bytes.
    pub(super) fn counted(&mut self, opcode: u8, bytes: &[u8]) -> &mut Self {
        self.ops(&[opcode]).ops(&(bytes.len() as u32).to_le_bytes()).ops(bytes)
    }

    /// Writes a reference to a global. Neither name may hold a newline.
    pub fn global(&mut self, module: &str, name: &str) -> &mut Self {
        self.ops(&[GLOBAL]).ops(module.as_bytes()).ops(b"\n").ops(name.as_bytes()).ops(b"\n")
    }

    /// Like [`Self::global`], for names that came from a file and so may hold anything.
    pub(super) fn any_global(&mut self, module: &[u8], name: &[u8]) -> &mut Self {
        let protocol = self.protocol;
        if protocol < 4 && !module.contains(&b'\n') && !name.iter().any(|b| b"\n.".contains(b)) {
            return self.ops(&[GLOBAL]).ops(module).ops(b"\n").ops(name).ops(b"\n");
        }
        self.counted(BINUNICODE, module).counted(BINUNICODE, name);
        match protocol {
            // Python looks up a nested name only under protocol 4.
            ..4 => self.ops(&[PROTO, 4, STACK_GLOBAL, PROTO, protocol]),
            _ => self.ops(&[STACK_GLOBAL]),
        }
    }

    /// Writes a tuple of sizes.
    #[inline]
    pub fn dims(&mut self, dims: &[u64]) -> &mut Self {
        let short = [EMPTY_TUPLE, TUPLE1, TUPLE2, TUPLE3].get(dims.len()).copied();
        if short.is_none() {
            self.ops(&[MARK]);
        }
        for &dim in dims {
            self.int(dim as i64);
        }
        self.ops(&[short.unwrap_or(TUPLE)])
    }

    /// Remembers the value on top of the stack.
    #[inline]
    pub fn memoize(&mut self) -> Memo {
        let slot = self.memo_len;
        self.memo_len += 1;
        match self.protocol {
            ..4 => self.ops(&[LONG_BINPUT]).ops(&slot.to_le_bytes()),
            _ => self.ops(&[MEMOIZE]),
        };
        Memo(slot)
    }

    /// Remembers the value on top of the stack, and takes it off.
    pub fn stash(&mut self) -> Memo {
        let memo = self.memoize();
        self.ops(&[POP]);
        memo
    }

    #[inline]
    pub fn get(&mut self, Memo(slot): Memo) -> &mut Self {
        match slot.to_le_bytes() {
            [a, 0, 0, 0] => self.ops(&[BINGET, a]),
            [a, b, c, d] => self.ops(&[LONG_BINGET, a, b, c, d]),
        }
    }
}
