//! A stock `.metadata`, and the rewriting of any pickle.

#![no_main]

use dcpfast_core::format::metadata::{self, attributes};
use dcpfast_core::format::{nesting, saved};
use dcpfast_core::format::pickle::{self, Copier, Pickler};

/// In our index they are a pickle that nothing has looked at yet.
fn as_attributes(bytes: &[u8]) {
    let Ok(paths) = nesting::paths(bytes) else { return };
    _ = attributes::merge(&[bytes, bytes]);
    _ = nesting::added_attributes(bytes);
    _ = nesting::safetensors_metadata(bytes);
    let moves = paths.iter().skip(1).map(|(key, path)| (&**key, (&**key, &**path)));
    if let Ok(followed) = nesting::follow(bytes, &moves.collect(), ["a", "b"]) {
        assert!(pickle::parse(&followed).is_ok());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(manifest) = metadata::decode(bytes) {
        manifest.entries().iter().for_each(|entry| _ = manifest.coverage(entry));
        as_attributes(&manifest.attributes);
    }
    as_attributes(bytes);
    let Ok(parsed) = pickle::parse(bytes) else { return };
    _ = saved::wrapper_outline(&parsed);
    let mut out = Pickler::new(4);
    if Copier::new(&parsed.graph).copy(parsed.root, &mut out).is_ok() {
        assert!(pickle::parse(&out.finish()).is_ok(), "a rewritten pickle does not parse");
    }
});
