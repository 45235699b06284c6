//! A hash of what a `torch.save` file holds, whatever its zip headers, its pickle's memo, the keys
//! of its storages and the order of its sets and dicts.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use super::Opened;
use crate::format::pickle::{MAX_DEPTH, Value, View};

/// Hashes the contents of a `torch.save` file. Any other input is hashed as raw bytes.
pub fn digest(bytes: &[u8], hasher: &RandomState) -> u64 {
    let of_contents = Opened::new(bytes).ok().and_then(|file| {
        Digest { file: &file, hasher, known: HashMap::new(), storages: HashMap::new() }
            .of(file.pickle.root, 0)
    });
    of_contents.unwrap_or_else(|| hasher.hash_one(bytes))
}

struct Digest<'a> {
    file: &'a Opened<'a>,
    hasher: &'a RandomState,
    known: HashMap<u32, u64>,
    /// Each storage's hash, cached because many tensors may view one storage.
    storages: HashMap<&'a str, u64>,
}

impl Digest<'_> {
    fn all(&mut self, values: &[Value], depth: usize) -> Option<Vec<u64>> {
        values.iter().map(|&value| self.of(value, depth + 1)).collect()
    }

    /// Hashes groups of `width` values, so that the order of the groups does not matter.
    fn unordered(&mut self, values: &[Value], width: usize, depth: usize) -> Option<u64> {
        let all = self.all(values, depth)?;
        Some(all.chunks(width).map(|group| self.hasher.hash_one(group)).fold(0, u64::wrapping_add))
    }

    fn of(&mut self, value: Value, depth: usize) -> Option<u64> {
        let Value::Node(id) = value else { return self.fresh(value, depth) };
        if let Some(&known) = self.known.get(&id) {
            return Some(known);
        }
        // A cycle that leads back to this value finds this placeholder.
        self.known.insert(id, depth as u64);
        let digest = self.fresh(value, depth)?;
        self.known.insert(id, digest);
        Some(digest)
    }

    fn fresh(&mut self, value: Value, depth: usize) -> Option<u64> {
        let (graph, hasher) = (&self.file.pickle.graph, self.hasher);
        // Protocol 2 has no sets: it calls the class on a list.
        if let Some(&[list]) = graph.call(value, "__builtin__", "set") {
            return Some(
                hasher.hash_one(("set", self.unordered(graph.sequence(list)?, 1, depth)?)),
            );
        }
        let view = graph.view(value);
        let contents = match view {
            _ if depth > MAX_DEPTH => return None,
            View::None => 0,
            View::Bool(flag) => flag.into(),
            View::Int(int) => int as u64,
            View::Float(float) => float.to_bits(),
            View::BigInt(bytes)
            | View::Text(bytes)
            | View::Bytes(bytes)
            | View::ByteArray(bytes) => hasher.hash_one(bytes),
            View::Global { module, name } => hasher.hash_one((module, name)),
            View::Tuple(items) | View::List(items) => hasher.hash_one(self.all(items, depth)?),
            View::Dict(items) => self.unordered(items, 2, depth)?,
            View::Set(items) | View::FrozenSet(items) => self.unordered(items, 1, depth)?,
            View::Object(it) => {
                let parts = [it.callable, it.args, it.state, it.items, it.entries];
                hasher.hash_one(self.all(&parts, depth)?)
            }
            View::Persistent(id) => {
                let &[_, class, key, _device, _len] = graph.sequence(id)? else { return None };
                let key = graph.text(key)?;
                let bytes = self.file.storage(key).ok()?;
                let bytes = *self.storages.entry(key).or_insert_with(|| hasher.hash_one(bytes));
                hasher.hash_one((self.of(class, depth + 1)?, bytes))
            }
        };
        Some(hasher.hash_one((std::mem::discriminant(&view), contents)))
    }
}
