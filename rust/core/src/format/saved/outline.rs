//! Rewrites the pickle of a `torch.save` file so that torch can load it without its plain tensors.

use std::collections::HashSet;

use super::{Leaf, PROTOCOL, flatten};
use crate::format::Parsed;
use crate::format::nesting::flat_key;
use crate::format::pickle::opcode::{APPENDS, EMPTY_LIST, MARK, REDUCE, TUPLE, TUPLE2};
use crate::format::pickle::{Copier, Pickle, Pickler};
use crate::format::record::Layout;

/// A plain tensor that the outline leaves out.
pub struct Omitted<'g> {
    pub key: String,
    pub layout: Layout,
    pub storage: &'g str,
}

pub struct Outline<'g> {
    /// A pair: a list with a tensor on the meta device for each of `omitted`, and the file's state,
    /// in which those very tensors stand for the real ones.
    pub pickle: Vec<u8>,
    /// The file's keys of the storages that the pickle still refers to, which it numbers from 0.
    pub storages: Vec<&'g str>,
    pub omitted: Vec<Omitted<'g>>,
}

pub fn outline<'g>(pickle: &'g Pickle<'g>) -> Parsed<Outline<'g>> {
    let leaves = flatten(pickle)?.leaves;
    // Unpickling an object may compute with its tensors, so those must be real.
    let mut within_values = HashSet::new();
    for (_, leaf) in &leaves {
        if let Leaf::Value(_, storages) = leaf {
            within_values.extend(storages.iter().copied());
        }
    }
    let mut copier = Copier::renumbering_storages(&pickle.graph, 0);
    let (mut out, mut omitted) = (Pickler::new(PROTOCOL), Vec::new());
    out.ops(&[EMPTY_LIST, MARK]);
    for (path, leaf) in leaves {
        let Leaf::Tensor { layout, storage, value } = leaf else { continue };
        // Tied weights are one tensor under two keys.
        if !within_values.contains(storage) && !copier.has_written(value) {
            out.global("torch._utils", "_rebuild_meta_tensor_no_storage").ops(&[MARK]);
            out.global("torch", layout.dtype.name).dims(&layout.shape);
            out.dims(&vec![0; layout.shape.len()]).bool(false).ops(&[TUPLE, REDUCE]);
            copier.substitute(value, &mut out);
            omitted.push(Omitted { key: flat_key(&path), layout, storage });
        }
    }
    copier.copy(pickle.root, out.ops(&[APPENDS]))?;
    out.ops(&[TUPLE2]);
    Ok(Outline { pickle: out.finish(), storages: copier.into_storages(), omitted })
}
