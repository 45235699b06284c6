//! Packs a manifest for sending between ranks, as its compressed index. This form is never stored.

use super::index;
use crate::format::{Manifest, Parsed, malformed};

/// It finds longer matches than the fastest level, which halves the coordinator's time to unpack.
const LEVEL: i32 = 3;

pub fn pack(manifest: &Manifest) -> Parsed<Vec<u8>> {
    let packed = zstd::bulk::compress(&index_of(manifest), LEVEL);
    packed.map_err(|cause| malformed!("cannot pack a table: {cause}"))
}

pub fn unpack(packed: &[u8]) -> Parsed<Manifest> {
    index::decode(&index_in(packed)?)
}

pub fn index_of(manifest: &Manifest) -> Vec<u8> {
    let mut bytes = Vec::new();
    index::encode(manifest, &mut bytes);
    bytes
}

pub fn index_in(packed: &[u8]) -> Parsed<Vec<u8>> {
    let len = zstd::zstd_safe::get_frame_content_size(packed).ok().flatten();
    let len = len.filter(|&len| len <= super::MAX_LEN).unwrap_or(0) as usize;
    let bytes = zstd::bulk::decompress(packed, len);
    bytes.map_err(|cause| malformed!("cannot unpack a table: {cause}"))
}
