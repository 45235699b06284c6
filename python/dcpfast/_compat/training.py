"""The private parts of torch that resuming needs, other than FSDP's."""

from collections.abc import Iterable, Set
from typing import Any

import torch
from torch.distributed.checkpoint import _traverse
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from . import Boxed, DTensor, ShardedTensor


def reflatten(planner: DefaultLoadPlanner, saved: Set[str]) -> None:
    """Settle the planner's flat view of the state, so that making the plan does not replace it.

    The planner leaves out a ShardedTensor of which this rank has no shard, and starts again in the
    manner of torch 2.3 if it then finds a saved key that it has left out.
    """
    flat, paths, state = planner.state_dict, planner.mappings, planner.original_state_dict
    if not saved <= flat.keys():
        for key, path, value in _leaves(_traverse.traverse_state_dict, state):
            if key not in flat:
                flat[key], paths[key] = value, path
    if not flat.keys() <= saved:
        old = _leaves(_traverse.traverse_state_dict_v_2_3, state)
        if any(key in saved and key not in flat for key, _, _ in old):
            planner.state_dict = {key: value for key, _, value in old}
            planner.mappings = {key: path for key, path, _ in old}


def _leaves(traverse: Any, state: Any) -> list[tuple[str, tuple[Any, ...], Any]]:
    found = []
    traverse(state, lambda path, value: found.append((".".join(map(str, path)), path, value)))
    return found


def local_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The memory that this rank has of a tensor, free of autograd."""
    parts: Iterable[torch.Tensor]
    if isinstance(tensor, DTensor):
        parts = [tensor._local_tensor]
    elif isinstance(tensor, Boxed):
        parts = tensor.boxes.values()
    elif isinstance(tensor, ShardedTensor):
        parts = [shard.tensor for shard in tensor.local_shards()]
    else:
        parts = [tensor]
    return [part.detach() if part.requires_grad else part for part in parts]
