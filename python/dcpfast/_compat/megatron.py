"""The private parts of Megatron-Core's planners. Nothing here imports it."""

from collections.abc import Iterable
from typing import Any

import torch

from dcpfast import _compat

STRATEGIES = "megatron.core.dist_checkpointing.strategies"
_PLANNERS, _HOLDERS = f"{STRATEGIES}.torch", f"{STRATEGIES}.checkpointable"
_DEFAULT_PLANNERS = "torch.distributed.checkpoint.default_planner"


def has_its_hooks(planner: object, hooks: Iterable[str]) -> bool:
    """Whether each is Megatron's or torch's. They act only on quantized tensors."""
    functions = (getattr(planner, hook, None) for hook in hooks)
    modules = {getattr(function, "__globals__", {}).get("__name__") for function in functions}
    return modules - {_DEFAULT_PLANNERS} == {_PLANNERS}


def shards_of(holder: Any) -> list[torch.Tensor]:
    """Returns the tensors that a value of such a planner's state stands for, if it knows them."""
    if type(holder) is _compat.ShardedTensor:
        return _compat.local_tensors(holder)
    if type(holder).__module__ != _HOLDERS:
        return []
    parts = getattr(holder, "_local_shards", [holder])
    return [part._data for part in parts] if all(hasattr(one, "_data") for one in parts) else []
