//! Packs a manifest for sending between ranks, as its compressed index. This form is never stored.

use super::index;
use crate::format::{Manifest, Parsed, malformed};

/// The columns are so regular that the fastest level already shrinks them tenfold.
const LEVEL: i32 = 1;

pub fn pack(manifest: &Manifest) -> Parsed<Vec<u8>> {
    let mut bytes = Vec::new();
    index::encode(manifest, &mut bytes);
    zstd::bulk::compress(&bytes, LEVEL).map_err(|cause| malformed!("cannot pack a table: {cause}"))
}

pub fn unpack(packed: &[u8]) -> Parsed<Manifest> {
    let len = zstd::zstd_safe::get_frame_content_size(packed).ok().flatten();
    let len = len.filter(|&len| len <= super::MAX_LEN).unwrap_or(0) as usize;
    let bytes = zstd::bulk::decompress(packed, len);
    index::decode(&bytes.map_err(|cause| malformed!("cannot unpack a table: {cause}"))?)
}
