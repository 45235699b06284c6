//! Recognizes the pickled tensors that only torch can decode: subclasses, and sparse or quantized
//! ones.

use crate::format::pickle::{Graph, Value, View};
use crate::format::record::plain_tensor;
use crate::format::{DType, Properties, TensorInfo};

/// A parameter may hold a subclass, which is rebuilt by another function.
const MAX_WRAPPING: usize = 4;

/// The dtype, layout and shape of a pickled tensor of any kind.
pub fn describe(graph: &Graph, value: Value) -> Option<TensorInfo> {
    let object = graph.object(value)?;
    let (mut function, mut args) = (object.callable, graph.sequence(object.args)?);
    for _ in 0..MAX_WRAPPING {
        let (module, name) = graph.global(function)?;
        (function, args) = match (module, name, args) {
            ("torch._tensor", "_rebuild_from_type_v2", &[function, _, args, _]) => {
                (function, graph.sequence(args)?)
            }
            (
                "torch._utils",
                "_rebuild_parameter"
                | "_rebuild_parameter_with_state"
                | "_rebuild_device_tensor_from_cpu_tensor",
                &[data, ..],
            ) => {
                let data = graph.object(data)?;
                (data.callable, graph.sequence(data.args)?)
            }
            ("torch._utils", ..) => return rebuilt_by(graph, name, args),
            _ => return None,
        };
    }
    None
}

fn rebuilt_by(graph: &Graph, function: &str, args: &[Value]) -> Option<TensorInfo> {
    let named = |dtype| Some(graph.global(dtype)?.1);
    let (dtype, shape, layout) = match (function, args) {
        ("_rebuild_wrapper_subclass", &[_, dtype, shape, ..])
        | ("_rebuild_meta_tensor_no_storage", &[dtype, shape, ..])
        | ("_rebuild_tensor_v3", &[_, _, shape, _, _, _, dtype, ..]) => {
            (named(dtype)?, shape, None)
        }
        ("_rebuild_tensor_v2" | "_rebuild_qtensor", &[storage, _, shape, ..]) => {
            let View::Persistent(id) = graph.view(storage) else { return None };
            (DType::storage_dtype(named(*graph.sequence(id)?.get(1)?)?)?, shape, None)
        }
        ("_rebuild_sparse_tensor", &[layout, parts]) => {
            let layout = graph.call(layout, "torch.serialization", "_get_layout")?.first()?;
            let layout = graph.text(*layout)?.strip_prefix("torch.")?;
            let indices = if layout == "sparse_coo" { 1 } else { 2 };
            let &[values, shape] = graph.sequence(parts)?.get(indices..)?.first_chunk()?;
            (plain_tensor(graph, values)?.0.dtype.name, shape, Some(layout))
        }
        _ => return None,
    };
    let mut properties = Properties::plain(dtype);
    layout.into_iter().for_each(|layout| layout.clone_into(&mut properties.layout));
    Some(TensorInfo { properties, shape: graph.dims(shape)? })
}
