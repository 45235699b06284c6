//! Rewrites the pickle of a `torch.save` archive so that torch can load it without its plain tensors.

use std::collections::HashSet;

use super::{Leaf, PROTOCOL, flatten};
use crate::format::Parsed;
use crate::format::nesting::flat_key;
use crate::format::pickle::opcode::{APPENDS, EMPTY_LIST, MARK, REDUCE, TUPLE, TUPLE2};
use crate::format::pickle::{Copier, Pickle, Pickler, Value, View};
use crate::format::record::{Layout, plain_tensor};
use crate::geometry::{Dims, volume};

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

/// Modules whose objects are rebuilt with no side effect, and without a look at their tensors.
const INERT_MODULES: &[&str] = &[
    "__builtin__",
    "_codecs",
    "argparse",
    "builtins",
    "collections",
    "datetime",
    "numpy",
    "numpy._core.multiarray",
    "numpy.core.multiarray",
    "pathlib",
    "torch",
    "torch._utils",
    "torch.serialization",
    "torch.storage",
];

/// Outlines a state dict. `None` if it is past the limits of [`flatten`], or names a class that might
/// notice the stand-ins.
pub fn outline<'g>(pickle: &'g Pickle<'g>) -> Option<Outline<'g>> {
    let graph = &pickle.graph;
    let is_inert = |value| match graph.view(value) {
        View::Global { module, .. } => INERT_MODULES.iter().any(|it| it.as_bytes() == module),
        _ => true,
    };
    let leaves = graph.nodes().all(is_inert).then(|| flatten(pickle))?.ok()?.leaves;
    // Unpickling an object may compute with its tensors, so those must be real.
    let mut within_values = HashSet::new();
    for (_, leaf) in &leaves {
        if let Leaf::Value(_, storages) = leaf {
            within_values.extend(storages.iter().copied());
        }
    }
    let tensors = leaves.into_iter().filter_map(|(path, leaf)| {
        let Leaf::Tensor { layout, storage, value } = leaf else { return None };
        let omitted = Omitted { key: flat_key(&path), layout, storage };
        (!within_values.contains(storage)).then_some((value, omitted))
    });
    without(pickle, tensors).ok()
}

/// Outlines the record of a wrapper subclass, which torch rebuilds by setting its attributes.
/// `None` if the pickle is of anything else.
pub fn wrapper_outline<'g>(pickle: &'g Pickle<'g>) -> Parsed<Option<Outline<'g>>> {
    let graph = &pickle.graph;
    let rebuild = graph.call(pickle.root, "torch._tensor", "_rebuild_from_type_v2");
    let is_wrapper = |&it: &Value| graph.is_global(it, "torch._utils", "_rebuild_wrapper_subclass");
    if !rebuild.and_then(<[Value]>::first).is_some_and(is_wrapper) {
        return Ok(None);
    }
    let tensors = graph.nodes().filter_map(|value| {
        let (layout, storage) = plain_tensor(graph, value)?;
        // A class may branch on a scalar's value, which a stand-in does not have.
        let is_array = volume(&layout.shape) > Some(1);
        let is_parameter = graph.call(value, "torch._utils", "_rebuild_parameter").is_some();
        (is_array && !is_parameter)
            .then(|| (value, Omitted { key: String::new(), layout, storage }))
    });
    without(pickle, tensors).map(Some)
}

fn without<'g>(
    pickle: &'g Pickle<'g>,
    tensors: impl Iterator<Item = (Value, Omitted<'g>)>,
) -> Parsed<Outline<'g>> {
    let mut copier = Copier::renumbering_storages(&pickle.graph, 0);
    let (mut out, mut omitted) = (Pickler::new(PROTOCOL), Vec::new());
    out.ops(&[EMPTY_LIST, MARK]);
    for (value, tensor) in tensors {
        // Tied weights are one tensor under two keys.
        if !copier.has_written(value) {
            let Layout { dtype, shape, strides, .. } = &tensor.layout;
            let strides: Dims = strides.iter().map(|stride| stride / dtype.size).collect();
            out.global("torch._utils", "_rebuild_meta_tensor_no_storage").ops(&[MARK]);
            out.global("torch", dtype.name).dims(shape);
            out.dims(&strides).bool(false).ops(&[TUPLE, REDUCE]);
            copier.substitute(value, &mut out);
            omitted.push(tensor);
        }
    }
    copier.copy(pickle.root, out.ops(&[APPENDS]))?;
    out.ops(&[TUPLE2]);
    Ok(Outline { pickle: out.finish(), storages: copier.into_storages(), omitted })
}
