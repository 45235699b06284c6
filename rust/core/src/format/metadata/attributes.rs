//! The parts of `Metadata` that are carried, not interpreted: `planner_data`, `storage_meta` and
//! whatever a planner added. See [`Manifest::attributes`](crate::format::Manifest::attributes).

use std::collections::HashSet;

use crate::format::pickle::opcode::*;
use crate::format::pickle::{self, Copier, Graph, Pickler, Value};
use crate::format::{Parsed, malformed};

/// A pickle of two empty dicts.
const NOTHING: &[u8] = &[PROTO, 4, EMPTY_DICT, EMPTY_DICT, TUPLE2, STOP];

pub type Pairs = Vec<[Value; 2]>;

pub struct Attributes<'a> {
    pub graph: Graph<'a>,
    /// The attributes of `Metadata` itself, as `[name, value]`.
    pub top: Pairs,
    /// The extra attributes of its entries, as `[key, dict]`.
    pub per_entry: Pairs,
}

impl Attributes<'_> {
    pub fn get(&self, name: &str) -> Option<Value> {
        self.top.iter().find(|pair| self.graph.text(pair[0]) == Some(name)).map(|pair| pair[1])
    }
}

pub fn parse(bytes: &[u8]) -> Parsed<Attributes<'_>> {
    let pickle = pickle::parse(if bytes.is_empty() { NOTHING } else { bytes })?;
    let graph = pickle.graph;
    let named = |dict| named_pairs(&graph, dict).map(<[_]>::to_vec);
    let dicts = match graph.sequence(pickle.root) {
        Some(&[top, per_entry]) => named(top).zip(named(per_entry)),
        _ => None,
    };
    let (top, per_entry) = dicts.ok_or_else(|| malformed!("its attributes are not two dicts"))?;
    let fields = per_entry.iter().map(|pair| graph.pairs(pair[1]).map_or(0, <[_]>::len));
    if fields.sum::<usize>() > bytes.len() {
        return Err(malformed!("its entries list more attributes than they describe"));
    }
    Ok(Attributes { graph, top, per_entry })
}

/// Returns the items of a dict whose keys are distinct names. Python never pickles a key twice, and
/// a repeat would let four bytes of input make us process its value again.
fn named_pairs<'g>(graph: &'g Graph, dict: Value) -> Option<&'g [[Value; 2]]> {
    let mut seen = HashSet::new();
    let is_new = |pair: &[Value; 2]| graph.text(pair[0]).is_some_and(|name| seen.insert(name));
    graph.pairs(dict).filter(|pairs| pairs.iter().all(is_new))
}

/// Rewrites the attributes under the limits on nesting and size, so that Python can safely load
/// them.
pub fn vetted(bytes: &[u8]) -> Parsed<Vec<u8>> {
    merge(&[bytes])
}

/// Merges the attributes of a rank-local save's parts. The first part that has a name gives its
/// value, except that `planner_data` is the union of the parts' dicts, as in a collective save.
pub fn merge(parts: &[&[u8]]) -> Parsed<Vec<u8>> {
    let parts = parts.iter().map(|bytes| parse(bytes)).collect::<Parsed<Vec<_>>>()?;
    let mut copiers: Vec<_> = parts.iter().map(|part| Copier::new(&part.graph)).collect();
    let mappings: Option<Vec<_>> =
        if parts.len() > 1 { parts.iter().map(planner_mappings).collect() } else { None };
    let mut out = Pickler::new(4);
    let mut union = |dicts: Vec<&[[Value; 2]]>, skip: Option<&str>, out: &mut Pickler| {
        let mut seen: HashSet<_> = skip.into_iter().map(Some).collect();
        out.ops(&[EMPTY_DICT]);
        for ((pairs, part), copier) in dicts.into_iter().zip(&parts).zip(&mut copiers) {
            let unseen = pairs.iter().filter(|pair| seen.insert(part.graph.text(pair[0])));
            set_items(copier, unseen, out)?;
        }
        Parsed::Ok(())
    };
    let merged = mappings.as_ref().map(|_| "planner_data");
    union(parts.iter().map(|part| &part.top[..]).collect(), merged, &mut out)?;
    if let Some(mappings) = mappings {
        union(mappings, None, out.text("planner_data"))?;
        out.ops(&[SETITEM]);
    }
    union(parts.iter().map(|part| &part.per_entry[..]).collect(), None, &mut out)?;
    out.ops(&[TUPLE2]);
    Ok(out.finish())
}

/// `planner_data`, if it is a dict keyed by text, as the default planner's is.
pub fn planner_mappings<'p>(part: &'p Attributes) -> Option<&'p [[Value; 2]]> {
    named_pairs(&part.graph, part.get("planner_data")?)
}

/// Copies pairs into the dict on top of the stack.
pub fn set_items<'p>(
    copier: &mut Copier,
    pairs: impl IntoIterator<Item = &'p [Value; 2]>,
    out: &mut Pickler,
) -> Parsed<()> {
    for &[key, value] in pairs {
        copier.copy(key, out)?;
        copier.copy(value, out)?;
        out.ops(&[SETITEM]);
    }
    Ok(())
}
