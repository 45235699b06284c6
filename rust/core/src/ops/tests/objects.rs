//! Tests the tools on a store with no folders, no rename and no append.

use super::*;
use crate::store::memory::MemoryStore;

#[test]
fn a_model_goes_through_every_format_in_a_bucket_and_back_to_files() {
    let (system, bucket) = (Simulated::new(Disk::default()), MemoryStore::default());
    let original = model(&[vec![300, 400], vec![7]], 1);
    put(&system, "/hub/model.safetensors", &original);
    put(&system, "/hub/more/config.json", b"{}");
    let plain = Options::default;
    let steps = [
        // The same path in another store is not the source.
        (bucket.at("/hub"), Options { mesh: Some(vec![3]), ..plain() }),
        (bucket.at("/shards"), Options { max_shard_size: Some(1000), ..plain() }),
        (bucket.at("/a.pt"), plain()),
        (system.at("/last.safetensors"), plain()),
    ];
    let mut last = system.at("/hub");
    for (next, options) in steps {
        run_between(&last, &next, &options, 1 << 16).unwrap();
        assert!(verify(&context(), &next, false, &|_, _| {}).unwrap().ok);
        last = next;
    }
    assert_eq!(contents(&last), Some(original));
    assert_eq!(contents(&bucket.at("/shards/more/config.json")).unwrap(), b"{}");
    assert_eq!(bucket.at("/").list().unwrap(), ["a.pt", "hub", "shards"]);
    assert_eq!(bucket.at("/shards").list().unwrap().len(), 4);
    assert_eq!(bucket.unfinished_uploads(), 0);
}
