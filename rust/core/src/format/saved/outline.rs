//! Rewrites the pickle of a wrapper subclass so that torch can load it without its inner tensors.

use super::PROTOCOL;
use crate::format::Parsed;
use crate::format::pickle::opcode::{APPENDS, EMPTY_LIST, MARK, REDUCE, TUPLE, TUPLE2};
use crate::format::pickle::{Copier, Pickle, Pickler, Value};
use crate::format::record::{Layout, plain_tensor};
use crate::geometry::{Dims, volume};

/// A plain tensor that the outline leaves out.
pub struct Omitted<'g> {
    pub layout: Layout,
    pub storage: &'g str,
}

pub struct Outline<'g> {
    /// A pair: a list with a tensor on the meta device for each of `omitted`, and the wrapper,
    /// in which those very tensors stand for the real ones.
    pub pickle: Vec<u8>,
    /// The file's keys of the storages that the pickle still refers to, which it numbers from 0.
    pub storages: Vec<&'g str>,
    pub omitted: Vec<Omitted<'g>>,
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
        (is_array && !is_parameter).then(|| (value, Omitted { layout, storage }))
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
        // Two attributes may be one tensor.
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
