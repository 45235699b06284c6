"""Which of a planner's tensors are the state's own memory, and so can be used without a copy."""

from typing import Any, cast

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner

from . import _compat
from ._compat.dtensor import local_tensor

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_HOLDERS = (*_PLAIN, _compat.DTensor, _compat.ShardedTensor, _compat.Boxed)
_SHARD_ATTRIBUTES = frozenset(
    {"global_offsets", "__get_tensor_shard__", "__create_write_items__", "__create_chunk_list__"}
)
_SAVE_HOOKS = ("resolve_data", "lookup_object", "transform_object")
_LOAD_HOOKS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


def inherits(planner: object, base: type, method: str) -> bool:
    return getattr(getattr(planner, method, None), "__func__", None) is getattr(base, method)


def sole_shard(value: object) -> torch.Tensor | None:
    """The one plain tensor that this rank has of a value, if that is all there is to the value."""
    if type(value) is _compat.DTensor and _SHARD_ATTRIBUTES.isdisjoint(vars(value)):
        value = local_tensor(value)
    # Attributes can make a plain tensor stand for shards of a larger one.
    if type(value) in _PLAIN and _SHARD_ATTRIBUTES.isdisjoint(vars(value)):
        return cast(torch.Tensor, value)
    return None


def lent_tensors(planner: Any) -> dict[str, torch.Tensor | None]:
    """The keys for which the planner is known to hand out the state's own memory.

    For any other it may hand out a temporary, or one buffer again and again, which must be done
    with before the next is asked for. A key's tensor is given if there is no need to ask at all.
    """
    state = getattr(planner, "state_dict", None)
    if not isinstance(state, dict):
        return {}
    saving = isinstance(planner, DefaultSavePlanner)
    base, hooks = (DefaultSavePlanner, _SAVE_HOOKS) if saving else (DefaultLoadPlanner, _LOAD_HOOKS)
    if not all(inherits(planner, base, hook) for hook in hooks):
        return {}
    return {key: sole_shard(value) for key, value in state.items() if type(value) in _HOLDERS}
