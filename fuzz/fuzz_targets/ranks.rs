//! The pickle of one rank's DTensors.

#![no_main]

use dcpfast_core::format::pickle;
use dcpfast_core::format::saved::{self, Leaf, Placed};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(pickle) = pickle::parse(input) else { return };
    for (_, leaf) in saved::flatten(&pickle, true).map(|flat| flat.leaves).unwrap_or_default() {
        if let Leaf::Placed(Placed { offsets, whole, .. }) = leaf {
            assert!(offsets.len() == whole.len() && offsets.iter().zip(&whole).all(|(at, len)| at <= len));
        }
    }
});
