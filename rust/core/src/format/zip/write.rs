//! Lays out a stored zip front to back. The bytes of large entries never pass through here.

use smallvec::SmallVec;

use super::*;
use crate::format::checksum;

const HAS_DESCRIPTOR: u16 = 1 << 3;
/// The extra field that torch pads with.
const PADDING_EXTRA: [u8; 2] = *b"FB";
/// 1980-01-01, the earliest valid date, so that equal content gives equal bytes.
const DATE: u16 = 0x21;
/// Of a large entry's data in its file, as torch aligns it.
pub const ALIGNMENT: u64 = 64;

#[derive(Clone)]
struct Written {
    name: SmallVec<[u8; 24]>,
    flags: u16,
    header_at: u64,
    len: u64,
    crc: u32,
}

impl Written {
    fn is_large(&self) -> bool {
        self.len >= OVERFLOW.into()
    }
}

/// Each method returns the archive's next bytes.
#[derive(Clone)]
pub struct Builder {
    /// Where the archive starts in its file. Only alignment depends on it.
    origin: u64,
    position: u64,
    /// A builder is cloned for each tail of a record, which for a plain chunk allocates nothing.
    entries: SmallVec<[Written; 4]>,
}

macro_rules! put {
    ($out:expr, $($field:expr),+) => {{ $($out.extend_from_slice(&$field.to_le_bytes());)+ }};
}

impl Builder {
    pub fn new(origin: u64) -> Self {
        Self { origin, position: 0, entries: SmallVec::new() }
    }

    /// A whole small entry.
    pub fn entry(&mut self, name: &str, data: &[u8]) -> Vec<u8> {
        let entry = self.next(name, 0, data.len() as u64, checksum::crc(data));
        let mut out = local_header(&entry, &[]);
        out.extend_from_slice(data);
        self.entries.push(entry);
        self.advance(out)
    }

    /// The header of an entry whose `len` bytes the caller writes next, and then [`Self::close`]s.
    pub fn open(&mut self, name: &str, len: u64) -> Vec<u8> {
        let entry = self.next(name, HAS_DESCRIPTOR, len, 0);
        let mut extra = Vec::new();
        if entry.is_large() {
            put!(extra, ZIP64_EXTRA, 16u16, 0u64, 0u64);
        }
        let unpadded = LOCAL_HEADER_LEN + (name.len() + extra.len() + 4) as u64;
        let start = self.origin + self.position + unpadded;
        let padding = (start.next_multiple_of(ALIGNMENT) - start) as u16;
        extra.extend_from_slice(&PADDING_EXTRA);
        put!(extra, padding);
        extra.resize(extra.len() + usize::from(padding), 0);
        let out = local_header(&entry, &extra);
        self.entries.push(entry);
        self.position += len;
        self.advance(out)
    }

    /// The descriptor that ends the open entry.
    pub fn close(&mut self, crc: u32) -> Vec<u8> {
        let mut out = Vec::new();
        if let Some(entry) = self.entries.last_mut() {
            entry.crc = crc;
            put!(out, DESCRIPTOR, crc);
            if entry.is_large() {
                put!(out, entry.len, entry.len);
            } else {
                put!(out, entry.len as u32, entry.len as u32);
            }
        }
        self.advance(out)
    }

    /// The central directory and the end records.
    pub fn finish(self) -> Vec<u8> {
        let mut out = Vec::with_capacity(128 * self.entries.len());
        self.entries.iter().for_each(|entry| central_header(entry, &mut out));
        let (count, len, at) = (self.entries.len() as u64, out.len() as u64, self.position);
        if at + len >= OVERFLOW.into() || count >= u16::MAX.into() {
            put!(out, END64, END64_LEN - 12, 45u16, 45u16, 0u32, 0u32, count, count, len, at);
            put!(out, END64_LOCATOR, 0u32, at + len, 1u32);
        }
        let count = u16::try_from(count).unwrap_or(u16::MAX);
        put!(out, END, 0u16, 0u16, count, count, narrow(len), narrow(at), 0u16);
        out
    }

    fn next(&self, name: &str, flags: u16, len: u64, crc: u32) -> Written {
        Written { name: name.as_bytes().into(), flags, header_at: self.position, len, crc }
    }

    fn advance(&mut self, out: Vec<u8>) -> Vec<u8> {
        self.position += out.len() as u64;
        out
    }
}

fn narrow(value: u64) -> u32 {
    u32::try_from(value).unwrap_or(OVERFLOW)
}

/// The fields that both kinds of header share, from "version needed" to the name's length.
fn common_fields(entry: &Written, len: u32, out: &mut Vec<u8>) {
    let version: u16 = if entry.is_large() || entry.header_at >= OVERFLOW.into() { 45 } else { 20 };
    put!(out, version, entry.flags, 0u16, 0u16, DATE, entry.crc, len, len, entry.name.len() as u16);
}

fn local_header(entry: &Written, extra: &[u8]) -> Vec<u8> {
    let deferred = entry.flags & HAS_DESCRIPTOR != 0 && !entry.is_large();
    let mut out = Vec::with_capacity(256 + extra.len());
    put!(out, LOCAL_HEADER);
    common_fields(entry, if deferred { 0 } else { narrow(entry.len) }, &mut out);
    put!(out, extra.len() as u16);
    out.extend_from_slice(&entry.name);
    out.extend_from_slice(extra);
    out
}

fn central_header(entry: &Written, out: &mut Vec<u8>) {
    let fields = [entry.len, entry.len, entry.header_at];
    let wide = fields.iter().filter(|&&field| narrow(field) == OVERFLOW);
    let wide_len = 8 * wide.clone().count() as u16;
    put!(out, CENTRAL_HEADER, 45u16);
    common_fields(entry, narrow(entry.len), out);
    let extra_len = if wide_len == 0 { 0 } else { 4 + wide_len };
    put!(out, extra_len, 0u16, 0u16, 0u16, 0u32, narrow(entry.header_at));
    out.extend_from_slice(&entry.name);
    if wide_len > 0 {
        put!(out, ZIP64_EXTRA, wide_len);
        wide.for_each(|field| put!(out, field));
    }
}
