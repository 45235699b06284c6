//! Flattens a pickled state dict as `dcp.save` would: through every dict, and through the lists
//! that hold a dict or a tensor.

use super::extract;
use crate::format::nesting::{Step, flat_key};
use crate::format::pickle::{Graph, MAX_DEPTH, Pickle, Value, View};
use crate::format::record::{Layout, plain_tensor};
use crate::format::{MAX_NAME, Parsed, unsupported};

/// A shared part is flattened once for each use, so a budget bounds the work and the memory.
const ALLOWANCE: usize = 16 << 20;
const MAX_GROWTH: usize = 64;
const COST_OF_A_STEP: usize = 32;

pub enum Leaf<'g> {
    /// `storage` is the key of its storage, and `value` its place in the pickle.
    Tensor { layout: Layout, storage: &'g str, value: Value },
    /// A pickle that numbers its storages from 0, and their keys in the file.
    Value(Vec<u8>, Vec<&'g str>),
}

#[derive(Default)]
pub struct Flat<'g> {
    pub leaves: Vec<(Vec<Step>, Leaf<'g>)>,
    /// The dicts whose keys were numbers, and are now text.
    pub numbered: Vec<String>,
    /// The dicts that had a class of their own or attributes, which flattening loses.
    pub decorated: Vec<String>,
}

pub fn flatten<'g>(pickle: &'g Pickle<'g>) -> Parsed<Flat<'g>> {
    let budget = ALLOWANCE + MAX_GROWTH * pickle.len;
    let mut walk = Walk { graph: &pickle.graph, path: Vec::new(), flat: Flat::default(), budget };
    if walk.dict(pickle.root).is_none() {
        return Err(unsupported!("it holds no dict keyed by names. Save a state dict instead"));
    }
    walk.visit(pickle.root)?;
    Ok(walk.flat)
}

struct Walk<'g> {
    graph: &'g Graph<'g>,
    path: Vec<Step>,
    flat: Flat<'g>,
    budget: usize,
}

impl<'g> Walk<'g> {
    fn spend(&mut self, cost: usize, depth: usize) -> Parsed<()> {
        let left = self.budget.checked_sub(cost + COST_OF_A_STEP).filter(|_| depth <= MAX_DEPTH);
        self.budget = left.ok_or_else(|| {
            unsupported!("it nests deeper than {MAX_DEPTH} levels, or repeats itself too often")
        })?;
        Ok(())
    }

    fn name(&self, key: Value) -> Option<String> {
        match self.graph.view(key) {
            View::Int(number) => Some(number.to_string()),
            _ => self.graph.text(key).map(str::to_owned),
        }
    }

    /// Returns the items of a dict keyed by text or integers. Any other dict stays one value.
    fn dict(&self, value: Value) -> Option<&'g [[Value; 2]]> {
        let is_name = |key| matches!(self.graph.view(key), View::Int(_) | View::Text(_));
        self.graph.pairs(value).filter(|pairs| pairs.iter().all(|pair| is_name(pair[0])))
    }

    fn is_worth_entering(&mut self, list: &[Value], depth: usize) -> Parsed<bool> {
        self.spend(list.len(), depth)?;
        for &item in list {
            let found = match self.graph.view(item) {
                View::List(inner) => self.is_worth_entering(inner, depth + 1)?,
                _ => self.graph.pairs(item).is_some() || plain_tensor(self.graph, item).is_some(),
            };
            if found {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn visit(&mut self, value: Value) -> Parsed<()> {
        let (graph, key, depth) = (self.graph, flat_key(&self.path), self.path.len());
        self.spend(2 * key.len() + COST_OF_A_STEP * depth, depth)?;
        // torch drops an empty dict when it flattens. Keeping it as a value lets it be restored.
        if let Some(pairs) = self.dict(value).filter(|pairs| !pairs.is_empty() || depth == 0) {
            if pairs.iter().any(|pair| graph.raw_text(pair[0]).is_none()) {
                self.flat.numbered.push(key.clone());
            }
            let is_ordered = graph.call(value, "collections", "OrderedDict").is_some();
            if graph.object(value).is_some_and(|dict| !is_ordered || dict.state != Value::None) {
                self.flat.decorated.push(key);
            }
            return pairs.iter().try_for_each(|&[name, item]| {
                let name = self.name(name).ok_or_else(|| {
                    unsupported!("a key is not UTF-8, or is past the limit of {MAX_NAME} bytes")
                })?;
                self.enter(Step::Name(name), item)
            });
        }
        if let View::List(items) = graph.view(value)
            && self.is_worth_entering(items, depth)?
        {
            return (0..).zip(items).try_for_each(|(at, &item)| self.enter(Step::Index(at), item));
        }
        let leaf = match plain_tensor(graph, value) {
            Some((layout, storage)) => Leaf::Tensor { layout, storage, value },
            None => {
                let (pickle, storages) = extract(graph, value)?;
                self.spend(pickle.len(), depth)?;
                Leaf::Value(pickle, storages)
            }
        };
        self.flat.leaves.push((self.path.clone(), leaf));
        Ok(())
    }

    fn enter(&mut self, step: Step, value: Value) -> Parsed<()> {
        self.path.push(step);
        self.visit(value)?;
        self.path.pop();
        Ok(())
    }
}
