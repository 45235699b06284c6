//! Finds where the local tensor of a pickled DTensor lies in the whole one.

use super::tensors::describe;
use crate::format::pickle::{Graph, Value};
use crate::geometry::{Dims, MAX_DIMS, chunk, volume};

pub struct Local {
    pub tensor: Value,
    pub offsets: Dims,
    /// The shape of the whole tensor.
    pub whole: Dims,
    pub is_whole: bool,
}

/// More than any of torch's objects has. Many DTensors share one mesh, and each looks through it.
const MAX_ATTRIBUTES: usize = 64;

fn item(graph: &Graph, dict: Value, name: &str) -> Option<Value> {
    (graph.pairs(dict)?.len() <= MAX_ATTRIBUTES).then(|| graph.item(dict, name))?
}

fn attribute(graph: &Graph, object: Value, name: &str) -> Option<Value> {
    item(graph, graph.object(object)?.state, name)
}

/// Whether it is a DTensor, or the ShardedTensor of FSDP1.
pub fn is_distributed(graph: &Graph, value: Value) -> bool {
    let class = || match graph.call(value, "torch._tensor", "_rebuild_from_type_v2") {
        Some(args) => args.get(1).copied(),
        None => Some(graph.object(value)?.callable),
    };
    let class = class().and_then(|class| graph.global(class));
    class.is_some_and(|(module, name)| {
        module.starts_with("torch.distributed.") && ["DTensor", "ShardedTensor"].contains(&name)
    })
}

/// `None` unless it is a DTensor whose local tensor is one box of the whole. A partial sum is not.
pub fn local_of(graph: &Graph, value: Value) -> Option<Local> {
    let state = *graph.call(value, "torch._tensor", "_rebuild_from_type_v2")?.get(3)?;
    // A class with slots has a pair of dicts for its state.
    let slots = graph.sequence(state).and_then(<[Value]>::last).copied().unwrap_or(state);
    let (tensor, spec) = (item(graph, slots, "_local_tensor")?, item(graph, slots, "_spec")?);
    let mesh = attribute(graph, spec, "mesh")?;
    let (counts, whole) = (mesh_shape(graph, mesh)?, describe(graph, value)?.shape);
    let (mut offsets, mut sizes) = (Dims::from_elem(0, whole.len()), whole.clone());
    let found = describe(graph, tensor).filter(|_| !is_distributed(graph, tensor))?.shape;
    let is_whole = found == whole;
    if volume(&found) == Some(0) && found.len() == whole.len() {
        return Some(Local { tensor, offsets, whole, is_whole });
    }
    let coordinate = graph.dims(attribute(graph, mesh, "_coordinate_on_dim")?)?;
    for (dim, mesh_dims) in split_order(graph, spec, &counts, whole.len())?.iter().enumerate() {
        for &mesh_dim in mesh_dims {
            let (start, size) =
                chunk(sizes[dim], *counts.get(mesh_dim)?, *coordinate.get(mesh_dim)?);
            (offsets[dim], sizes[dim]) = (offsets[dim] + start, size);
        }
    }
    (found == sizes).then_some(Local { tensor, offsets, whole, is_whole })
}

/// Older releases of torch keep a tensor of the ranks, and newer ones a layout in either of two forms.
fn mesh_shape(graph: &Graph, mesh: Value) -> Option<Dims> {
    let of_layout = |layout| {
        let axes =
            attribute(graph, layout, "axes").or_else(|| attribute(graph, layout, "shape"))?;
        let size = |&axis: &Value| {
            let sizes = attribute(graph, axis, "shape").unwrap_or(axis);
            graph.unsigned(sizes).or_else(|| volume(&graph.dims(sizes)?))
        };
        graph
            .sequence(axes)
            .filter(|axes| axes.len() <= MAX_DIMS)?
            .iter()
            .map(size)
            .collect::<Option<Dims>>()
    };
    let shape: Dims = match attribute(graph, mesh, "mesh") {
        Some(ranks) => describe(graph, ranks)?.shape,
        None => of_layout(attribute(graph, mesh, "_layout")?)?,
    };
    volume(&shape).is_some_and(|ranks| ranks > 0).then_some(shape)
}

/// For each dimension of the tensor, the dimensions of the mesh that split it, the first cut first.
fn split_order(graph: &Graph, spec: Value, counts: &[u64], dims: usize) -> Option<Vec<Vec<usize>>> {
    let placements = graph.sequence(attribute(graph, spec, "placements")?)?;
    (placements.len() == counts.len()).then_some(())?;
    let mut order = vec![Vec::new(); dims];
    for (mesh_dim, &placement) in placements.iter().enumerate().rev() {
        let object = graph.object(placement)?;
        let field = |name, position: usize| {
            let in_tuple = || graph.sequence(object.state)?.get(position).copied();
            graph.unsigned(attribute(graph, placement, name).or_else(in_tuple)?)
        };
        // A strided shard is cut after later dimensions of the mesh have made this many pieces.
        let pieces_before = match graph.global(object.callable)?.1 {
            "Replicate" => continue,
            "Shard" => 1,
            "_StridedShard" => field("split_factor", 1)?,
            _ => return None,
        };
        let cuts = order.get_mut(field("dim", 0)? as usize)?;
        let pieces = |cuts: &[usize]| cuts.iter().map(|&it| counts[it]).product::<u64>();
        let position = (0..=cuts.len()).find(|&end| pieces(&cuts[..end]) == pieces_before)?;
        cuts.insert(position, mesh_dim);
    }
    // Newer releases can state another order.
    let stated = attribute(graph, spec, "shard_order").and_then(|it| graph.sequence(it));
    for &entry in stated.filter(|stated| stated.len() <= dims).unwrap_or_default() {
        let &[dim, mesh_dims] = graph.sequence(graph.object(entry)?.args)? else { return None };
        let cuts = order.get_mut(graph.unsigned(dim)? as usize)?;
        *cuts = graph.dims(mesh_dims)?.iter().map(|&it| it as usize).collect();
    }
    Some(order)
}
