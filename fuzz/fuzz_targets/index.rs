//! Our index, behind a footer whose checksum is right.

#![no_main]

use dcpfast_core::format::{checksum, metadata};

libfuzzer_sys::fuzz_target!(|index: &[u8]| {
    let len = (index.len() as u64).to_le_bytes();
    let mut file = [index, &len, &1u32.to_le_bytes(), b"DCPFAST\0"].concat();
    file.extend(checksum::crc(&file).to_le_bytes());
    let Ok(manifest) = metadata::decode(&file) else { return };
    for entry in manifest.entries() {
        _ = manifest.coverage(entry);
        for (row, region) in manifest.regions(entry) {
            assert!(manifest.find_row(entry, region.offsets, None).is_some());
            _ = manifest.checked_range(entry, row, manifest.record(row));
        }
    }
    _ = metadata::encode(&manifest);
});
