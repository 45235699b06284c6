//! Pickles flat keys as the nested state dict that they came from.

use std::collections::HashMap;

use super::{PROTOCOL, Shape};
use crate::format::nesting::{Step, flat_key};
use crate::format::pickle::opcode::*;
use crate::format::pickle::{self, Copier, MAX_DEPTH, Pickler};
use crate::format::record::pickle_tensor;
use crate::format::{DType, FormatError, Parsed, unsupported};

/// Items of a list that were not selected become `None`, as in torch, up to this many in all.
const MAX_HOLES: u64 = 1 << 24;

/// A leaf whose storages are in the file, with keys from `first_key` on.
pub enum Stored<'a> {
    Nothing,
    Tensor { dtype: &'static DType, shape: &'a [u64], first_key: usize },
    Value { pickle: Vec<u8>, first_key: usize },
}

type Leaves<'l, 'a> = Vec<&'l (&'a [Step], Stored<'a>)>;

/// What lies under a key of `shapes` is nested as that says, and not by its paths.
pub fn nest(leaves: &[(&[Step], Stored)], shapes: &HashMap<String, Shape>) -> Parsed<Vec<u8>> {
    let mut nester = Nester { out: Pickler::new(PROTOCOL), holes: 0, shapes };
    nester.level(leaves.iter().collect(), 0)?;
    Ok(nester.out.finish())
}

struct Nester<'s> {
    out: Pickler,
    shapes: &'s HashMap<String, Shape>,
    holes: u64,
}

fn clash(path: &[Step]) -> FormatError {
    unsupported!("the keys under {:?} fit into no dict or list. Rename some", flat_key(path))
}

impl Nester<'_> {
    /// Pickles the dict, list or single value that holds `leaves`, which share `depth` steps.
    fn level(&mut self, leaves: Leaves, depth: usize) -> Parsed<()> {
        let here = leaves.first().map_or(&[][..], |(path, _)| &path[..depth]);
        if let Some(shape) = (depth > 0).then(|| self.shapes.get(&flat_key(here))).flatten()
            && let Some(mut in_order) = in_order_of(shape, &flat_key(here), &leaves)
        {
            return shape.pickle(&mut self.out, &mut |out| {
                in_order.next().map_or(Ok(()), |leaf| pickle_leaf(out, leaf))
            });
        }
        if let [(path, leaf)] = leaves[..]
            && path.len() == depth
        {
            return pickle_leaf(&mut self.out, leaf);
        }
        let (mut groups, mut positions) = (Vec::<(&Step, Leaves)>::new(), HashMap::new());
        for leaf in leaves {
            let step =
                leaf.0.get(depth).filter(|_| depth < MAX_DEPTH).ok_or_else(|| clash(here))?;
            let position = *positions.entry(step).or_insert(groups.len());
            groups.extend((position == groups.len()).then(|| (step, Vec::new())));
            groups[position].1.push(leaf);
        }
        let index = |step: &Step| if let Step::Index(at) = step { Some(*at) } else { None };
        let is_list = groups.first().is_some_and(|(step, _)| index(step).is_some());
        groups.sort_by_key(|(step, _)| index(step));
        self.out.ops(&[if is_list { EMPTY_LIST } else { EMPTY_DICT }]);
        let mut len = 0;
        for (step, group) in groups {
            match step {
                Step::Name(name) if !is_list => drop(self.out.text(name)),
                &Step::Number(number) if !is_list => drop(self.out.int(number)),
                &Step::Index(at) if is_list && at - len <= MAX_HOLES - self.holes => {
                    self.out.ops(&[NONE, APPEND].repeat((at - len) as usize));
                    (self.holes, len) = (self.holes + at - len, at + 1);
                }
                _ => return Err(clash(here)),
            }
            self.level(group, depth + 1)?;
            self.out.ops(&[if is_list { APPEND } else { SETITEM }]);
        }
        Ok(())
    }
}

/// Orders the leaves under `root` as `shape` has them. `None` unless it has exactly those.
fn in_order_of<'l, 'a>(
    shape: &Shape,
    root: &str,
    leaves: &Leaves<'l, 'a>,
) -> Option<std::vec::IntoIter<&'l Stored<'a>>> {
    let mut by_key: HashMap<_, _> = leaves.iter().map(|it| (flat_key(it.0), &it.1)).collect();
    let in_order = shape.keys(root).into_iter().map(|key| by_key.remove(&key));
    let in_order = in_order.collect::<Option<Vec<_>>>()?;
    by_key.values().all(|leaf| matches!(leaf, Stored::Nothing)).then(|| in_order.into_iter())
}

fn pickle_leaf(out: &mut Pickler, leaf: &Stored) -> Parsed<()> {
    match leaf {
        Stored::Nothing => drop(out.ops(&[NONE])),
        Stored::Tensor { dtype, shape, first_key } => {
            pickle_tensor(out, dtype, shape, &first_key.to_string());
        }
        Stored::Value { pickle, first_key } => {
            let pickle = pickle::parse(pickle)?;
            Copier::renumbering_storages(&pickle.graph, *first_key).copy(pickle.root, out)?;
        }
    }
    Ok(())
}
