//! A stock `.metadata`, and the rewriting of any pickle.

#![no_main]

use dcpfast_core::format::metadata::{self, attributes};
use dcpfast_core::format::pickle::{self, Copier, Pickler};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(manifest) = metadata::decode(bytes) {
        manifest.entries().iter().for_each(|entry| _ = manifest.coverage(entry));
        _ = attributes::vetted(&manifest.attributes);
    }
    let Ok(parsed) = pickle::parse(bytes) else { return };
    let mut out = Pickler::new(4);
    if Copier::new(&parsed.graph).copy(parsed.root, &mut out).is_ok() {
        assert!(pickle::parse(&out.finish()).is_ok(), "a rewritten pickle does not parse");
    }
});
