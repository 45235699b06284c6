//! Malformed and hostile pickles. `tests/plugin/test_metadata.py` checks good ones against Python.

use proptest::prelude::*;

use super::opcode::*;
use super::*;
use crate::format::{FormatError, Parsed};

fn rewrite(body: &[u8]) -> Parsed<Vec<u8>> {
    let input = [&[PROTO, 4], body].concat();
    let pickle = parse(&input)?;
    let mut out = Pickler::new(4);
    Copier::new(&pickle.graph).copy(pickle.root, &mut out)?;
    Ok(out.finish())
}

#[track_caller]
fn assert_refused(body: &[u8], reason: &str) {
    let message = rewrite(body).unwrap_err().to_string();
    assert!(message.contains(reason), "{message}");
}

#[test]
fn integers_of_every_width_round_trip() {
    let edges = [0, 255, 256, 65535, 65536, -1, 1 << 31, -(1 << 31) - 1, i64::MAX, i64::MIN];
    for int in edges {
        let mut out = Pickler::new(2);
        out.int(int);
        let bytes = out.finish();
        let pickle = parse(&bytes).unwrap();
        assert!(matches!(pickle.graph.view(pickle.root), View::Int(found) if found == int));
    }
}

#[test]
fn the_length_leaves_out_trailing_bytes() {
    assert_eq!(parse(b"\x80\x04N.trailer").unwrap().len, 4);
}

#[test]
fn text_protocols_are_refused() {
    assert!(matches!(parse(b"(dp0\n."), Err(FormatError::Malformed(_))));
}

#[test]
fn a_length_past_the_end_is_refused() {
    assert_refused(b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7fabc.", "ends in the middle");
}

#[test]
fn an_empty_stack_is_refused() {
    assert_refused(b"R.", "never made");
    assert_refused(b"N(\x85.", "never made");
}

#[test]
fn a_wild_memo_slot_is_refused() {
    assert_refused(b"Nr\xff\xff\xff\xff.", "out of order");
    assert_refused(b"h\x07.", "empty memo slot");
}

#[test]
fn changing_a_class_is_refused() {
    assert_refused(b"ctorch\nSize\n}b.", "no new object");
    assert_refused(b"ctorch\nSize\nNNs.", "no container");
}

#[test]
fn a_key_without_a_value_is_refused() {
    assert_refused(b"}(Nu.", "wrong kind");
}

#[test]
fn nesting_is_limited() {
    let nested = |depth| [&[NONE][..], &vec![TUPLE1; depth], &[STOP]].concat();
    assert!(rewrite(&nested(MAX_DEPTH)).is_ok());
    assert_refused(&nested(MAX_DEPTH + 1), "nests deeper");
    assert_refused(&nested(1_000_000), "nests deeper");
    assert_refused(&vec![MARK; 1_000_000], "nests deeper");
}

/// A list of tuples, each of which holds the one before `fan` times.
fn chain(levels: u8, fan: usize) -> Vec<u8> {
    let mut body = vec![EMPTY_LIST, MARK, EMPTY_TUPLE, MEMOIZE];
    for level in 0..levels {
        body.extend([&[MARK][..], &[BINGET, level].repeat(fan), &[TUPLE, MEMOIZE]].concat());
    }
    [&body[..], &[APPENDS, STOP]].concat()
}

#[test]
fn nesting_through_shared_values_is_limited() {
    assert_refused(&chain(200, 1), "nests deeper");
}

#[test]
fn exponential_sharing_is_limited() {
    assert_refused(&chain(60, 2), "expands to more");
}

#[test]
fn a_cycle_through_a_tuple_keeps_its_shape() {
    // t = ([],); t[0].append(t)
    let bytes = rewrite(b"]\x94\x85\x94h\x00h\x01a0.").unwrap();
    let Pickle { graph, root, .. } = parse(&bytes).unwrap();
    let list = graph.sequence(root).unwrap()[0];
    assert_eq!(graph.sequence(list).unwrap(), [root]);
}

proptest! {
    #![proptest_config(crate::seeded(20_000))]

    #[test]
    fn any_program_is_refused_or_rewritten_to_a_fixed_point(
        steps in prop::collection::vec(prop::sample::select(vec![
            &b"("[..], b"0", b"1", b"N", b"K\x01", b"]", b"}", b")", b"\x8f", b"\x85", b"\x86", b"t",
            b"a", b"e", b"s", b"u", b"\x90", b"\x91", b"R", b"\x81", b"\x92", b"b", b"\x94",
            b"h\x00", b"h\x01", b"cm\nn\n", b"\x8c\x01x", b"\x93",
        ]), 1..10),
    ) {
        let body = [b"(]\x94}\x94cm\nn\n)", &steps.concat()[..], b"t."].concat();
        if let Ok(once) = rewrite(&body) {
            prop_assert_eq!(&rewrite(&once[2..]).unwrap(), &once);
        }
    }
}
