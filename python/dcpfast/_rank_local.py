"""Names a save with `use_collectives=False`, so that parts of two saves are never taken for one."""

import uuid

import torch.distributed as dist

from . import _compat


def save_id(caller: _compat.Caller) -> str:
    """The same on every rank.

    It takes one small broadcast, on the group on which DCP ends such a save with a barrier. The
    job's store would not do: it outlives a restart, after which old parts would pass for new.
    """
    names = [str(uuid.uuid4())]
    if caller.world_size > 1:
        first = dist.get_global_rank(caller.group, 0) if caller.group else 0
        dist.broadcast_object_list(names, first, caller.group)
    return names[0]
