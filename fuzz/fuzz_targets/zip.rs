//! A stock record, whole and by its ends.

#![no_main]

use dcpfast_core::format::record;
use dcpfast_core::format::zip::{Excerpt, check_whole};
use dcpfast_core::geometry::reach;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = check_whole(bytes);
    let (head, tail) = bytes.split_at(bytes.len() / 2);
    _ = record::parse(Excerpt { head, tail, len: 1 << 33 }, true);
    let Ok(Some(plain)) = record::parse(Excerpt::whole(bytes), false) else { return };
    let payload = &bytes[plain.payload.start as usize..plain.payload.end as usize];
    let record::Layout { dtype, shape, strides, start, .. } = plain.layout;
    let used = reach(&shape, &strides, dtype.size).unwrap();
    assert!(used == 0 || start + used <= payload.len() as u64);
});
