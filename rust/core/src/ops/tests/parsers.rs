//! Damaged and hostile safetensors and `torch.save` files give an error or the right bytes.

use std::hash::RandomState;

use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::ErrorKind;
use crate::format::pickle::Pickler;
use crate::format::record::pickle_tensor;
use crate::format::{pickle, safetensors, saved};

fn weights() -> Vec<u8> {
    model(&[vec![3, 2], vec![], vec![0, 2], vec![5]], 1)
}

fn converted(name: &str, bytes: &[u8], to: &str) -> Result<Vec<u8>> {
    let storage = Simulated::new(Disk::default());
    put(&storage, name, bytes);
    run(&storage, name, to, &Options::default(), 1 << 16)?;
    Ok(get(&storage, to).unwrap())
}

/// `{"a": [tensor, {1: (tensor, "x")}], "b": [1, 2], "c": {}}`
fn nested_pickle() -> Vec<u8> {
    let (mut out, dtype) = (Pickler::new(2), DType::named("int16").unwrap());
    pickle_tensor(out.ops(b"}(").text("a").ops(b"]("), dtype, &[2, 2], "0");
    pickle_tensor(out.ops(b"}").int(1), dtype, &[4], "0");
    out.text("x").ops(b"\x86se").text("b").ops(b"](").int(1).int(2).ops(b"e").text("c").ops(b"}u");
    out.finish()
}

fn edited(mut bytes: Vec<u8>, edits: &[(Index, u8)]) -> Vec<u8> {
    edits.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
    bytes
}

fn edits(byte: impl Strategy<Value = u8>) -> impl Strategy<Value = Vec<(Index, u8)>> {
    prop::collection::vec((any::<Index>(), byte), 1..4)
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn a_header_that_parses_accounts_for_every_byte(
        edits in edits(prop::sample::select(&b"0123456789,[]-e\"UF"[..])),
    ) {
        let json = &weights()[8..];
        let json = edited(json[..json.len() - 24].to_vec(), &edits);
        if let Ok(header) = safetensors::parse_header(&json) {
            let lens = header.tensors.iter().map(|(t, _)| t.shape.iter().product::<u64>() * t.dtype.size);
            prop_assert_eq!(lens.sum::<u64>(), header.data_len);
            let tensors: Vec<_> = header.tensors.iter().map(|(tensor, _)| tensor.clone()).collect();
            let again = safetensors::encode_header(&tensors, &header.metadata).unwrap();
            prop_assert_eq!(safetensors::parse_header(&again[8..]).unwrap().tensors, header.tensors);
        }
    }

    #[test]
    fn a_pickle_with_good_checksums_is_refused_or_converts_to_itself(edits in edits(any::<u8>())) {
        let file = saved::pack(&edited(nested_pickle(), &edits), &[b"abcdefgh".to_vec()]);
        saved::digest(&file, &RandomState::new());
        // A stride of 0 lets a few bytes stand for any number.
        let storage = Simulated::new(Disk::default());
        put(&storage, "/in.pt", &file);
        let found = inspect(&context(), &storage.at("/in.pt"));
        if found.is_ok_and(|found| found.contents.tensors.values().all(|t| t.bytes < Some(1 << 20))) {
            run(&storage, "/in.pt", "/out.pt", &Options::default(), 1 << 16).unwrap();
            let compared = diff(&context(), &storage.at("/in.pt"), &storage.at("/out.pt"), &|_, _| {});
            prop_assert!(compared.unwrap().identical);
        }
    }
}

#[test]
fn no_damaged_byte_of_a_pt_file_changes_a_tensor_unnoticed() {
    let good = converted("/in.safetensors", &weights(), "/out.pt").unwrap();
    let mut refused = 0;
    for at in 0..good.len() {
        let mut bytes = good.clone();
        bytes[at] ^= 1 << (at % 8);
        match converted("/in.pt", &bytes, "/out.safetensors") {
            Ok(found) => assert_eq!(found, weights(), "byte {at}"),
            Err(_) => refused += 1,
        }
    }
    assert!((good.len() / 2..good.len()).contains(&refused), "{refused} of {}", good.len());
}

#[test]
fn every_truncation_is_refused() {
    let pt = converted("/in.safetensors", &weights(), "/out.pt").unwrap();
    for (name, good) in [("/in.pt", pt), ("/in.safetensors", weights())] {
        assert!((0..good.len()).all(|len| converted(name, &good[..len], "/out.pt").is_err()));
    }
}

#[test]
fn a_zip_directory_that_is_longer_than_the_first_read() {
    let many = model(&vec![vec![1]; 5000], 1);
    let pt = converted("/in.safetensors", &many, "/out.pt").unwrap();
    let storage = Simulated::new(Disk::default());
    put(&storage, "/in.pt", &pt);
    assert_eq!(inspect(&context(), &storage.at("/in.pt")).unwrap().contents.tensors.len(), 5000);
}

#[test]
fn malformed_headers_are_refused() {
    let field = |dtype, shape, offsets| {
        format!(r#"{{"dtype": "{dtype}", "shape": {shape}, "data_offsets": {offsets}}}"#)
    };
    let first = field("U8", "[4]", "[0, 4]");
    for (second, message) in [
        (field("U8", "[4]", "[2, 6]"), "overlap"),
        (field("U8", "[4]", "[5, 9]"), "gap"),
        (field("U8", "[4]", "[8, 4]"), "does not match"),
        (field("F32", "[4]", "[4, 8]"), "does not match"),
        (field("U8", "[4294967296, 4294967296]", "[4, 4]"), "does not match"),
        (field("U8", "[-1]", "[4, 5]"), "no valid description"),
        (field("F6_E2M3", "[4]", "[4, 7]"), "unknown dtype"),
        (field("F4", "[2, 1]", "[4, 5]"), "half a byte"),
        ("[".repeat(100_000), "damaged"),
        ("[".repeat(100_000) + &"]".repeat(100_000), "past the limit"),
        (format!(r#"{first}, "a": {first}"#), "twice"),
    ] {
        let json = format!(r#"{{"a": {first}, "b": {second}}}"#);
        let error = safetensors::parse_header(json.as_bytes()).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[test]
fn a_dict_whose_items_are_its_arguments_is_not_taken_for_an_empty_one() {
    let pickled = b"\x80\x02ccollections\nOrderedDict\n]X\x01\0\0\0aK\x01\x86a\x85R.";
    let error = converted("/in.pt", &saved::pack(pickled, &[]), "/out.pt").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}

#[test]
fn a_dict_that_holds_itself_or_doubles_at_each_level_is_refused() {
    let mut doubling = Pickler::new(2);
    let mut inner = doubling.ops(b"}").text("x").int(1).ops(b"s").stash();
    for _ in 0..60 {
        inner = doubling.ops(b"}(").text("l").get(inner).text("r").get(inner).ops(b"u").stash();
    }
    doubling.get(inner);
    let mut cyclic = Pickler::new(2);
    let own = cyclic.ops(b"}").memoize();
    cyclic.text("self").get(own).ops(b"s");
    for pickled in [doubling.finish(), cyclic.finish()] {
        assert!(pickle::parse(&pickled).is_ok());
        let error = converted("/in.pt", &saved::pack(&pickled, &[]), "/out.pt").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
    }
}
