"""Spares a default planner's set-up one of its walks through the state."""

from collections.abc import Callable

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner

from dcpfast import _compat


def set_up_quickly(
    planner: DefaultLoadPlanner | DefaultSavePlanner, set_up: Callable[[], None]
) -> None:
    """Flattening ShardedTensors walks the whole state again, so it sees first if there are any."""
    if planner.flatten_state_dict and planner.flatten_sharded_tensors:
        planner.flatten_sharded_tensors = False
        try:
            set_up()
        finally:
            planner.flatten_sharded_tensors = True
        kinds = set(map(type, planner.state_dict.values()))
        if not any(issubclass(kind, _compat.ShardedTensor) for kind in kinds):
            return
    set_up()
