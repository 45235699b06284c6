//! A tensor record: the `torch.save` archive of one chunk.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::pickle::opcode::*;
use super::pickle::{self, Graph, Pickler, Value, View};
use super::zip::{ALIGNMENT, Archive, Builder, Excerpt};
use super::{DType, Parsed, malformed};
use crate::geometry::{Dims, reach, row_major_strides, volume};

/// What surrounds the bytes of a chunk's storages to make a record.
pub struct Frame {
    head: Vec<u8>,
    /// With the first storage open.
    zip: Builder,
    storage_lens: SmallVec<[u64; 1]>,
    tail_lens: SmallVec<[usize; 1]>,
}

/// Makes each frame of plain chunks once, since a model has few shapes.
#[derive(Default)]
pub struct Frames(HashMap<(&'static str, Dims, u64), Arc<Frame>>);

impl Frames {
    /// As [`Frame::new`].
    pub fn get(&mut self, dtype: &'static DType, shape: &[u64], origin: u64) -> Arc<Frame> {
        let origin = origin % ALIGNMENT;
        let known = self.0.entry((dtype.name, shape.into(), origin));
        known.or_insert_with(|| Frame::new(dtype, shape, origin).into()).clone()
    }
}

impl Frame {
    /// For the row-major bytes of a plain chunk, in a record that starts at `origin` in its file.
    /// The shape's volume must be in range.
    pub fn new(dtype: &DType, shape: &[u64], origin: u64) -> Self {
        let mut out = Pickler::new(2);
        pickle_tensor(&mut out, dtype, shape, "0");
        Self::around(&out.finish(), &[volume(shape).unwrap_or(0) * dtype.size], origin)
    }

    /// For a pickle that numbers its storages from 0. It must have at least one.
    pub fn around(pickle: &[u8], storage_lens: &[u64], origin: u64) -> Self {
        let mut zip = Builder::new(origin);
        let head = [
            zip.entry("archive/data.pkl", pickle),
            zip.entry("archive/byteorder", b"little"),
            zip.entry("archive/version", b"3\n"),
            zip.open("archive/data/0", storage_lens.first().copied().unwrap_or(0)),
        ];
        let (head, storage_lens) = (head.concat(), storage_lens.into());
        let mut this = Self { head, zip, storage_lens, tail_lens: SmallVec::new() };
        this.tail_lens =
            this.tails(this.storage_lens.iter().map(|_| 0)).map(|tail| tail.len()).collect();
        this
    }

    pub fn head(&self) -> &[u8] {
        &self.head
    }

    pub fn storage_lens(&self) -> &[u64] {
        &self.storage_lens
    }

    /// The bytes that follow a storage, given its CRC and those of the storages before it.
    pub fn tail(&self, crcs: &[u32]) -> Vec<u8> {
        self.tails(crcs.iter().copied()).last().unwrap_or_default()
    }

    /// The lengths of all tails, which do not depend on the CRCs.
    pub fn tail_lens(&self) -> &[usize] {
        &self.tail_lens
    }

    fn tails(&self, crcs: impl Iterator<Item = u32>) -> impl Iterator<Item = Vec<u8>> {
        let mut zip = self.zip.clone();
        crcs.zip(1..).map(move |(crc, next)| {
            let descriptor = zip.close(crc);
            let following = match self.storage_lens.get(next) {
                Some(&len) => zip.open(&format!("archive/data/{next}"), len),
                None => std::mem::replace(&mut zip, Builder::new(0)).finish(),
            };
            [descriptor, following].concat()
        })
    }
}

/// Pickles a row-major tensor whose bytes are the archive's entry `data/<storage_key>`.
pub fn pickle_tensor(out: &mut Pickler, dtype: &DType, shape: &[u64], storage_key: &str) {
    let count = volume(shape).unwrap_or(0);
    let (rebuild, module, storage, storage_len) = match dtype.storage {
        Some(storage) => ("_rebuild_tensor_v2", "torch", storage, count),
        None => ("_rebuild_tensor_v3", "torch.storage", "UntypedStorage", count * dtype.size),
    };
    out.global("torch._utils", rebuild).ops(&[MARK, MARK]).text("storage");
    out.global(module, storage).text(storage_key).text("cpu").int(storage_len as i64);
    out.ops(&[TUPLE, BINPERSID]).int(0).dims(shape).dims(&row_major_strides(shape, 1));
    out.bool(false).global("collections", "OrderedDict").ops(&[EMPTY_TUPLE, REDUCE]);
    if dtype.storage.is_none() {
        out.global("torch", dtype.name);
    }
    out.ops(&[TUPLE, REDUCE]);
}

/// How the elements of a plain tensor lie in its storage.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub dtype: &'static DType,
    pub shape: Dims,
    /// In bytes, as is `start`.
    pub strides: Dims,
    pub start: u64,
    pub signs: Signs,
}

impl Layout {
    pub fn row_major(dtype: &'static DType, shape: &[u64]) -> Self {
        let strides = row_major_strides(shape, dtype.size);
        Self { dtype, shape: shape.into(), strides, start: 0, signs: Signs::default() }
    }

    /// Whether all of its elements lie within a storage of `len` bytes.
    pub fn fits(&self, len: u64) -> bool {
        let needed = reach(&self.shape, &self.strides, self.dtype.size);
        needed.is_some_and(|needed| needed <= len.saturating_sub(self.start))
    }
}

/// The floats of each element that a lazily conjugated or negated view stores with the wrong sign.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Signs {
    real: bool,
    imaginary: bool,
}

impl Signs {
    pub fn any(self) -> bool {
        self.real || self.imaginary
    }

    /// Turns whole stored elements into their values.
    pub fn apply(self, dtype: &DType, elements: &mut [u8]) {
        if !self.any() {
            return;
        }
        let floats = elements.chunks_exact_mut((dtype.size / dtype.floats.max(1)) as usize);
        let flips = [self.real, self.imaginary].into_iter().take(dtype.floats as usize).cycle();
        for (float, _) in floats.zip(flips).filter(|&(_, flip)| flip) {
            float.last_mut().into_iter().for_each(|top| *top ^= 0x80);
        }
    }
}

/// A record that holds one plain tensor.
#[derive(Clone, Debug)]
pub struct PlainRecord {
    pub layout: Layout,
    /// The storage's bytes within the record.
    pub payload: Range<u64>,
    /// `None` if the record was saved without checksums.
    pub crc: Option<u32>,
    /// The checksum of each block of the payload, which only our safetensors files have.
    pub blocks: Option<Arc<[u32]>>,
}

/// Parses a record, checking everything that it reads; the payload is left to the caller.
/// `None` means that only torch can decode it: a tensor subclass, say.
pub fn parse(source: Excerpt, verify: bool) -> Parsed<Option<PlainRecord>> {
    let Some(archive) = Archive::parse(source)? else { return Ok(None) };
    let pickled = archive.find(b"data.pkl").ok_or_else(|| malformed!("it has no data.pkl"))?;
    let byte_order = archive.find(b"byteorder");
    if verify && archive.has_checksums() {
        [pickled].into_iter().chain(byte_order).try_for_each(|member| archive.check(member))?;
    }
    let little_endian = byte_order.is_none_or(|order| archive.bytes(order) == Some(b"little"));
    let Some(pickled) = archive.bytes(pickled).filter(|_| little_endian && archive.is_stored())
    else {
        return Ok(None);
    };
    let pickle = pickle::parse(pickled)?;
    let Some((layout, key)) = plain_tensor(&pickle.graph, pickle.root) else { return Ok(None) };
    let storage = archive.find(format!("data/{key}").as_bytes());
    let storage = storage.ok_or_else(|| malformed!("its tensor's bytes are missing"))?;
    if !layout.fits(storage.data.end - storage.data.start) {
        return Err(malformed!("its tensor reaches past its bytes"));
    }
    let crc = archive.has_checksums().then_some(storage.crc);
    Ok(Some(PlainRecord { layout, payload: storage.data.clone(), crc, blocks: None }))
}

/// The layout and the storage key of a pickled `torch.Tensor` or `Parameter`.
pub fn plain_tensor<'a>(graph: &Graph<'a>, value: Value) -> Option<(Layout, &'a str)> {
    let parameter = graph.call(value, "torch._utils", "_rebuild_parameter");
    // torch 0.4 pickled a parameter by its class, and torch 0.3 a tensor with no flags.
    let parameter = parameter.or_else(|| graph.call(value, "torch.nn.parameter", "Parameter"));
    let value = parameter.and_then(<[Value]>::first).copied().unwrap_or(value);
    let rebuilt_by = |function| graph.call(value, "torch._utils", function);
    let typed = rebuilt_by("_rebuild_tensor_v2").or_else(|| rebuilt_by("_rebuild_tensor"));
    let args = typed.or_else(|| rebuilt_by("_rebuild_tensor_v3"))?;
    let (&[storage, start, shape, strides], rest) = args.split_first_chunk()?;
    // Skip `requires_grad` and the hooks.
    let rest = rest.get(2..).unwrap_or_default();
    let View::Persistent(id) = graph.view(storage) else { return None };
    let &[_, class, key, _device, _len] = graph.sequence(id)? else { return None };
    let (dtype, flags) = match typed {
        Some(_) => (DType::of_storage(graph.global(class)?.1)?, rest.first()),
        None => (DType::named(graph.global(*rest.first()?)?.1)?, rest.get(1)),
    };
    let (shape, strides) = (graph.dims(shape)?, graph.dims(strides)?);
    let strides: Dims = strides.iter().map(|s| s.checked_mul(dtype.size)).collect::<Option<_>>()?;
    let start = graph.unsigned(start)?.checked_mul(dtype.size)?;
    let signs = signs(graph, flags.copied().unwrap_or(Value::None), dtype)?;
    (shape.len() == strides.len())
        .then_some((Layout { dtype, shape, strides, start, signs }, graph.text(key)?))
}

fn signs(graph: &Graph, flags: Value, dtype: &DType) -> Option<Signs> {
    let mut signs = Signs::default();
    let flags =
        if flags == Value::None { &[] } else { graph.pairs(flags).filter(|f| f.len() <= 2)? };
    for &[name, set] in flags {
        match (graph.text(name)?, set) {
            ("conj", Value::Bool(true)) if dtype.floats == 2 => signs.imaginary ^= true,
            ("neg", Value::Bool(true)) if dtype.floats > 0 => {
                signs = Signs { real: !signs.real, imaginary: !signs.imaginary };
            }
            _ => return None,
        }
    }
    Some(signs)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::format::checksum;
    use crate::format::zip::{Verdict, check_whole};

    fn record(dtype: &DType, shape: &[u64], payload: &[u8]) -> Vec<u8> {
        let frame = Frame::new(dtype, shape, 0);
        [frame.head(), payload, &frame.tail(&[checksum::crc(payload)])].concat()
    }

    #[test]
    fn every_dtype_parses_back() {
        for dtype in DType::all() {
            let payload: Vec<u8> = (0..6 * dtype.size as u8).collect();
            let bytes = record(dtype, &[2, 3], &payload);
            let found = parse(Excerpt::whole(&bytes), true).unwrap().unwrap();
            assert_eq!(found.layout, Layout::row_major(dtype, &[2, 3]));
            assert_eq!(bytes[found.payload.start as usize..found.payload.end as usize], payload);
            assert_eq!(check_whole(&bytes), Ok(Verdict::Verified));
        }
    }

    #[test]
    fn a_payload_starts_at_a_multiple_of_64_in_its_file() {
        for origin in 0..200 {
            let frame = Frame::new(DType::named("uint8").unwrap(), &[checksum::BLOCK], origin);
            assert_eq!((origin + frame.head().len() as u64) % 64, 0);
        }
    }

    #[test]
    fn records_around_4_gib_parse_from_their_ends() {
        for len in [(1 << 32) - 1000, (1 << 32) - 2, (1 << 32) - 1, 1 << 32, 1 << 40] {
            let frame = Frame::new(DType::named("uint8").unwrap(), &[len], 0);
            let (head, tail) = (frame.head(), &frame.tail(&[7]));
            let start = head.len() as u64;
            let excerpt = Excerpt { head, tail, len: start + len + tail.len() as u64 };
            let found = parse(excerpt, true).unwrap().unwrap();
            assert_eq!((found.payload, found.crc), (start..start + len, Some(7)));
        }
    }

    #[test]
    fn no_flipped_bit_changes_a_tensor_unnoticed() {
        let dtype = DType::named("int16").unwrap();
        let good = record(dtype, &[2, 2], b"abcdefgh");
        for bit in 0..8 * good.len() {
            let mut bytes = good.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(check_whole(&bytes), Ok(Verdict::Unverifiable), "bit {bit}");
            let Ok(Some(found)) = parse(Excerpt::whole(&bytes), true) else { continue };
            let payload = &bytes[found.payload.start as usize..found.payload.end as usize];
            if found.crc.unwrap() == checksum::crc(payload) {
                assert_eq!(payload, b"abcdefgh");
                assert_eq!(found.layout, Layout::row_major(dtype, &[2, 2]));
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(20_000))]

        #[test]
        fn a_record_that_parses_lies_within_its_bytes(
            edits in prop::collection::vec(
                (any::<prop::sample::Index>(), prop_oneof![Just(0), Just(0xff), any::<u8>()], 1..5usize),
                1..4,
            ),
        ) {
            let mut bytes = record(DType::named("int16").unwrap(), &[2, 2], b"abcdefgh");
            for (at, byte, count) in edits {
                let at = at.index(bytes.len());
                bytes[at..].iter_mut().take(count).for_each(|old| *old = byte);
            }
            let _ = check_whole(&bytes);
            if let Ok(Some(PlainRecord { layout, payload, .. })) = parse(Excerpt::whole(&bytes), false) {
                let used = reach(&layout.shape, &layout.strides, layout.dtype.size).unwrap();
                prop_assert!(used == 0 || payload.start + layout.start + used <= payload.end);
                prop_assert!(payload.end <= bytes.len() as u64);
            }
        }
    }

    #[test]
    fn a_name_that_is_listed_twice_is_refused() {
        let mut zip = Builder::new(0);
        let entries = [b"ab", b"cd"].map(|bytes| zip.entry("archive/data/0", bytes)).concat();
        let error = check_whole(&[entries, zip.finish()].concat()).unwrap_err();
        assert!(error.to_string().contains("a name twice"), "{error}");
    }

    #[test]
    fn every_truncation_is_refused() {
        let good = record(DType::named("uint8").unwrap(), &[3], b"abc");
        for len in 0..good.len() {
            assert!(parse(Excerpt::whole(&good[..len]), true).is_err());
        }
    }
}
