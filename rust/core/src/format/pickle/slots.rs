//! A pickle's memo. Python memoizes nearly every value but refers back to very few, so only the
//! slots that may be referred to are kept.

use super::opcode::LONG_BINGET;
use super::value::Value;
use crate::format::{Parsed, reserve};

/// The slots that a one-byte reference can name. All of them are kept.
const SHORT: usize = 256;

/// A slot that has been filled, and that the input refers to. So it is one of those kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(u32);

impl Slot {
    pub fn number(self) -> usize {
        self.0 as usize
    }
}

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
        for (stretch, start) in input.chunks(64).zip((0..).step_by(64)) {
            let mut found = places_of(LONG_BINGET, stretch);
            while found != 0 {
                let at = start + found.trailing_zeros() as usize;
                found &= found - 1;
                let Some(&slot) = input[at + 1..].first_chunk() else { break };
                // Filling a slot takes at least a byte, so a slot past `at` cannot have been
                // filled yet.
                let slot = u32::from_le_bytes(slot) as usize;
                if slot >= at {
                    continue;
                }
                if let Some(more) = (slot / 64).checked_sub(wanted.len()) {
                    reserve(&mut wanted, more + 1)?;
                    wanted.resize(slot / 64 + 1, 0);
                }
                wanted[slot / 64] |= 1 << (slot % 64);
            }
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

    /// Checks a reference of the input's, which costs far less than following it.
    #[inline(always)]
    pub fn filled(&self, slot: u32) -> Option<Slot> {
        ((slot as usize) < self.len).then_some(Slot(slot))
    }

    #[inline(always)]
    pub fn value(&self, slot: Slot) -> Value {
        self.get(slot.number()).unwrap_or(Value::None)
    }

    #[inline(always)]
    pub fn get(&self, slot: usize) -> Option<Value> {
        if slot < SHORT {
            return self.kept.get(slot).copied();
        }
        let up_to_it = self.word(slot) << (63 - slot % 64);
        let before = *self.kept_before.get(slot / 64).filter(|_| up_to_it >> 63 == 1)?;
        self.kept.get((before + up_to_it.count_ones() - 1) as usize).copied()
    }
}

/// Returns a bit for each of up to 64 bytes, set if it is `byte`. A search for each would take
/// longer to start than to end, since every tenth byte may be one.
#[inline(always)]
fn places_of(byte: u8, stretch: &[u8]) -> u64 {
    let Ok(whole) = <&[u8; 64]>::try_from(stretch) else {
        return stretch.iter().rev().fold(0, |bits, &own| bits << 1 | u64::from(own == byte));
    };
    let mut flags = [0; 64];
    flags.iter_mut().zip(whole).for_each(|(flag, &own)| *flag = u8::from(own == byte));
    // The product has the lowest bit of each of eight bytes in its highest byte.
    let gather = |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080);
    flags.as_chunks().0.iter().fold(0, |bits, eight| bits >> 8 | gather(eight) & 0xff << 56)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn every_place_of_a_byte_is_found(bytes in prop::collection::vec(0..3u8, 60..=64)) {
            let places = bytes.iter().zip(0..).map(|(&byte, at)| u64::from(byte == 1) << at);
            prop_assert_eq!(super::places_of(1, &bytes), places.sum::<u64>());
        }
    }
}
