//! A pickle's memo. Python memoizes nearly every value but refers back to very few, so only the
//! slots that may be referred to are kept.

use super::opcode::LONG_BINGET;
use super::value::Value;
use crate::format::{Parsed, reserve};

/// The slots that a one-byte reference can name. All of them are kept.
const SHORT: usize = 256;

pub(super) struct Slots {
    /// A bit for each slot that is kept.
    wanted: Vec<u64>,
    /// For each word of `wanted` up to the present slot, how many are kept before it.
    kept_before: Vec<u32>,
    kept: Vec<Value>,
    len: usize,
}

impl Slots {
    /// Finds the slots to keep. Every byte that looks like a long reference counts as one, which
    /// can only keep too many.
    pub fn for_input(input: &[u8]) -> Parsed<Self> {
        let mut wanted = vec![u64::MAX; SHORT / 64];
        for at in memchr::memchr_iter(LONG_BINGET, input) {
            let Some(&slot) = input[at + 1..].first_chunk() else { break };
            // Filling a slot takes at least a byte, so a slot past `at` cannot have been filled
            // yet.
            let Some(slot) = Some(u32::from_le_bytes(slot) as usize).filter(|&slot| slot < at)
            else {
                continue;
            };
            if let Some(more) = (slot / 64 + 1).checked_sub(wanted.len()) {
                reserve(&mut wanted, more)?;
                wanted.resize(slot / 64 + 1, 0);
            }
            wanted[slot / 64] |= 1 << (slot % 64);
        }
        Ok(Self { wanted, kept_before: Vec::new(), kept: Vec::new(), len: 0 })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn word(&self, slot: usize) -> u64 {
        self.wanted.get(slot / 64).copied().unwrap_or(0)
    }

    #[inline]
    pub fn push(&mut self, value: Value) -> Parsed<()> {
        if self.word(self.len) >> (self.len % 64) & 1 == 1 {
            self.kept_before.resize(self.len / 64 + 1, self.kept.len() as u32);
            reserve(&mut self.kept, 1)?;
            self.kept.push(value);
        }
        self.len += 1;
        Ok(())
    }

    /// Passes over the next `count` slots, fewer than 64, unless one of them is wanted.
    #[inline]
    pub fn skip(&mut self, count: usize) -> bool {
        let ahead = u128::from(self.word(self.len + 64)) << 64 | u128::from(self.word(self.len));
        let unwanted = ahead >> (self.len % 64) & ((1 << count) - 1) == 0;
        self.len += if unwanted { count } else { 0 };
        unwanted
    }

    #[inline]
    pub fn get(&self, slot: usize) -> Option<Value> {
        if slot < SHORT {
            return self.kept.get(slot).copied();
        }
        let up_to_it = self.word(slot) << (63 - slot % 64);
        let before = *self.kept_before.get(slot / 64).filter(|_| up_to_it >> 63 == 1)?;
        self.kept.get((before + up_to_it.count_ones() - 1) as usize).copied()
    }
}
