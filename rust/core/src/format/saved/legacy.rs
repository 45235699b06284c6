//! The format of `torch.save` before torch 1.6: five pickles, and then each storage after its length.

use std::collections::HashMap;
use std::ops::Range;

use super::extract;
use crate::format::cursor::cut_short;
use crate::format::pickle::{self, Graph, Pickle, Value, View};
use crate::format::{DType, Parsed, malformed, unsupported};

/// The first pickle is this number.
const MAGIC: [u8; 10] = [0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19];
const VERSION: u64 = 1001;
/// A storage's number of elements comes first, in this many bytes.
pub const COUNT_LEN: u64 = 8;

/// A file, as the zip format would have it.
pub struct Legacy {
    /// The state, in a pickle that numbers its storages from 0.
    pub pickle: Vec<u8>,
    /// Where each of those storages lies in the file.
    pub storages: Vec<Range<u64>>,
    /// Where the file states a number of elements, and what that must be.
    pub counts: Vec<(u64, u64)>,
    /// Where the last storage ends.
    pub len: u64,
}

/// How many bytes [`starts_as_one`] needs.
pub const SIGNATURE_LEN: u64 = 32;

pub fn starts_as_one(head: &[u8]) -> bool {
    pickle::parse(head)
        .is_ok_and(|first| matches!(first.graph.view(first.root), View::BigInt(it) if it == MAGIC))
}

/// Parses the start of a file. `None` if its pickles go on past `head`.
pub fn parse(head: &[u8]) -> Parsed<Option<Legacy>> {
    let (mut pickles, mut at) = (Vec::new(), 0);
    while pickles.len() < 5 {
        match pickle::parse(&head[at..]) {
            Err(error) if error == cut_short() || head.len() - at < 2 => return Ok(None),
            parsed => pickles.push(parsed?),
        }
        at += pickles[pickles.len() - 1].len;
    }
    let [_, version, system, state, keys] = &mut pickles[..] else { return Ok(None) };
    if version.graph.unsigned(version.root) != Some(VERSION) {
        return Err(unsupported!("it is from a version of torch.save that is not known"));
    }
    let order = system.graph.item(system.root, "little_endian");
    if order == Some(Value::Bool(false)) {
        return Err(unsupported!("it is not little-endian"));
    }
    let references = modernize(state)?;
    let mut counts = Vec::new();
    let (mut places, mut len) = (HashMap::new(), at as u64);
    let lost = || malformed!("its list of storages does not match its tensors");
    for &key in keys.graph.sequence(keys.root).ok_or_else(lost)? {
        let key = key_of(&keys.graph, key).ok_or_else(lost)?;
        let &(count, element) = references.sizes.get(&key).ok_or_else(lost)?;
        let start = len.checked_add(COUNT_LEN).ok_or_else(lost)?;
        counts.push((len, count));
        len = count.checked_mul(element).and_then(|it| it.checked_add(start)).ok_or_else(lost)?;
        places.insert(key, start..len);
    }
    let (pickle, used) = extract(&state.graph, state.root)?;
    let locate = |key: &str| {
        let (root, part) = references.parts.get(key)?;
        let whole = places.get(root)?;
        let end = whole.start.checked_add(part.end).filter(|&end| end <= whole.end)?;
        Some(whole.start + part.start..end)
    };
    let storages = used.into_iter().map(locate).collect::<Option<_>>().ok_or_else(lost)?;
    Ok(Some(Legacy { pickle, storages, counts, len }))
}

#[derive(Default)]
struct References {
    /// The number of elements of each stored storage, and their size.
    sizes: HashMap<String, (u64, u64)>,
    /// For each key that the pickle uses, a stored storage and bytes of it. They are all of its
    /// bytes, unless the key is that of a view.
    parts: HashMap<String, (String, Range<u64>)>,
}

fn key_of(graph: &Graph, key: Value) -> Option<String> {
    graph.text(key).map(str::to_owned)
}

/// Rewrites what old releases of torch and Python pickled in another way.
fn modernize(Pickle { graph, len, .. }: &mut Pickle) -> Parsed<References> {
    // One list of pairs could be the argument of any number of dicts.
    let (mut references, mut most_pairs) = (References::default(), *len);
    for node in graph.nodes() {
        most_pairs -= graph.fill_from_arguments(node, most_pairs)?;
        if let View::Persistent(id) = graph.view(node) {
            let id = references.add(graph, id).ok_or_else(|| {
                unsupported!("it holds a whole module, or an unknown storage. Save a state dict")
            })?;
            graph.set_persistent_id(node, &id)?;
        }
    }
    Ok(references)
}

impl References {
    /// Returns the persistent id that the zip format would have.
    fn add(&mut self, graph: &Graph, id: Value) -> Option<[Value; 5]> {
        let &[kind, class, root, device, count, view] = graph.sequence(id)? else { return None };
        let element = DType::storage_element(graph.global(class)?.1)?;
        let size = (graph.unsigned(count)?, element);
        let (key, first, count) = match graph.sequence(view) {
            Some(&[key, first, count]) => (key, graph.unsigned(first)?, count),
            _ => (root, 0, count),
        };
        let end = first.checked_add(graph.unsigned(count)?)?.checked_mul(element)?;
        // An empty storage may be shared by tensors of several dtypes.
        let known = *self.sizes.entry(key_of(graph, root)?).or_insert(size);
        self.parts.insert(key_of(graph, key)?, (key_of(graph, root)?, first * element..end));
        (known == size || known.0 == 0).then_some([kind, class, key, device, count])
    }
}
