"""Tells when a planner hands out the state's own memory, which can be used with no copy."""

from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner

from dcpfast import _compat
from dcpfast._tensors.kinds import PLAIN_TYPES, is_wrapper
from dcpfast._tensors.layouts import check_layout

_HOLDERS = (*PLAIN_TYPES, _compat.DTensor, _compat.ShardedTensor, _compat.Boxed)
_SAVE_HOOKS = ("resolve_data", "lookup_object", "transform_object")
_LOAD_HOOKS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


def inherits(planner: object, base: type, method: str) -> bool:
    return getattr(getattr(planner, method, None), "__func__", None) is getattr(base, method)


def lent_tensors(planner: Any) -> dict[str, torch.Tensor]:
    """Returns the state's tensors whose own memory the planner is known to hand out, by key.

    For any other key it may hand out a temporary, or one buffer again and again. A DTensor that
    DCP cannot describe is refused, whether it is lent or not.
    """
    state = getattr(planner, "state_dict", None)
    if not isinstance(state, dict):
        return {}
    for key, value in state.items():
        if isinstance(value, _compat.DTensor):
            check_layout(key, value)
    saving = isinstance(planner, DefaultSavePlanner)
    base, hooks = (DefaultSavePlanner, _SAVE_HOOKS) if saving else (DefaultLoadPlanner, _LOAD_HOOKS)
    if not all(inherits(planner, base, hook) for hook in hooks):
        return {}
    return {key: it for key, it in state.items() if type(it) in _HOLDERS or is_wrapper(it)}


def hand_back_value(planner: object, key: str) -> None:
    """Copies a loaded value into the caller's state dict.

    With `flatten_state_dict=False`, a default planner puts the value only into its own copy.
    """
    if isinstance(planner, DefaultLoadPlanner) and not planner.flatten_state_dict:
        given = getattr(planner, "original_state_dict", ())
        own = getattr(planner.load_bytes, "__module__", "").startswith(("torch.", "dcpfast."))
        if own and key in given:
            planner.original_state_dict[key] = planner.state_dict[key]
