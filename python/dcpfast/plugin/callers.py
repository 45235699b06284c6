"""Finds the ranks in a save or a load, since DCP does not tell a writer or a reader."""

import uuid
import warnings

import torch.distributed as dist

from dcpfast._compat.dcp import Caller
from dcpfast.errors import CheckpointError


def ranks_of(
    group: dist.ProcessGroup | None, found: Caller | None, warn_as: str | None = None
) -> Caller:
    """Returns the ranks of the user's group, or else of DCP's, or else of the default group.

    The default group is a guess. If `warn_as` gives a class's name, a warning says so.
    """
    if group is None and found is not None:
        return found
    if not dist.is_initialized():
        return Caller(0, 1, None)
    ranks = Caller(dist.get_rank(group), dist.get_world_size(group), group)
    if ranks.rank < 0:
        raise CheckpointError("this rank is not in process_group")
    if group is None and ranks.world_size > 1 and warn_as is not None:
        warnings.warn(
            f"{warn_as} was not called by dcp.save or dcp.load in a way that it knows, so it "
            f"assumes that all {ranks.world_size} ranks take part. Pass process_group= to it",
            RuntimeWarning,
            stacklevel=3,
        )
    return ranks


def agreed_save_id(ranks: Caller) -> str:
    """Gives all ranks one id for a save with `use_collectives=False`.

    The id keeps the parts of two saves from being mixed. It costs one small broadcast, on the group
    that DCP uses for the barrier at the end of such a save. The job's store cannot carry the id: it
    outlives a restart, after which old parts would look like new ones.
    """
    names = [str(uuid.uuid4())]
    if ranks.world_size > 1:
        first = dist.get_global_rank(ranks.group, 0) if ranks.group else 0
        dist.broadcast_object_list(names, first, ranks.group)
    return names[0]
