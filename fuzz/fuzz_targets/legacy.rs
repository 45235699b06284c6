//! A `torch.save` file from before torch 1.6.

#![no_main]

use dcpfast_core::format::{pickle, saved};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(Some(found)) = saved::legacy::parse(input) else { return };
    assert!(found.storages.iter().all(|bytes| bytes.start <= bytes.end && bytes.end <= found.len));
    _ = saved::flatten(&pickle::parse(&found.pickle).unwrap(), false);
});
