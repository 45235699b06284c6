"""The ranks for a blocking save or load."""

import weakref

import torch.distributed as dist

from dcpfast._compat import distributed as compat
from dcpfast._io.ranks import Ranks, rank_and_size

_by_group: "weakref.WeakKeyDictionary[dist.ProcessGroup, Ranks]" = weakref.WeakKeyDictionary()


def ranks_of(group: dist.ProcessGroup | None) -> Ranks:
    """It is a collective. Beside a group that refuses host tensors, the ranks are private."""
    _, size = rank_and_size(group)
    if size == 1:
        return Ranks(group)
    members = group or compat.default_group()
    if members not in _by_group:
        _by_group[members] = Ranks(group, is_private=not compat.takes_cpu_tensors(members))
    return _by_group[members]
