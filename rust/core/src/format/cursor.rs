//! Bounds-checked reading of little-endian fields.

use super::{FormatError, Parsed, malformed};

pub(super) struct Cursor<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.bytes.get(self.position..).unwrap_or_default()
    }

    #[inline]
    pub fn take(&mut self, len: u64) -> Parsed<&'a [u8]> {
        let taken = usize::try_from(len).ok().and_then(|len| self.rest().get(..len));
        let taken = taken.ok_or_else(cut_short)?;
        self.position += taken.len();
        Ok(taken)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let array = *self.rest().first_chunk().ok_or_else(cut_short)?;
        self.position += N;
        Ok(array)
    }

    #[inline]
    pub fn u8(&mut self) -> Parsed<u8> {
        let byte = *self.bytes.get(self.position).ok_or_else(cut_short)?;
        self.position += 1;
        Ok(byte)
    }

    #[inline]
    pub fn u16(&mut self) -> Parsed<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Parsed<u64> {
        self.array().map(u64::from_le_bytes)
    }
}

#[cold]
pub(super) fn cut_short() -> FormatError {
    malformed!("it ends in the middle of a field")
}
