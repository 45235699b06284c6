"""Names a save with `use_collectives=False`, so that parts of two saves are never taken for one."""

import collections
import uuid
from pathlib import Path

import torch.distributed as dist

from . import _compat

_saves: collections.Counter[tuple[str, tuple[int, ...], Path]] = collections.Counter()


def save_id(path: Path, caller: _compat.Caller) -> str:
    """The same on every rank, with no collective: the job, and how often it has saved to `path`."""
    if caller.world_size == 1:
        return str(uuid.uuid4())
    # The first rank to ask names the job. The others get its answer without waiting for anyone.
    job = _compat.default_store().compare_set("dcpfast/job", "", str(uuid.uuid4())).decode()
    members = tuple(dist.get_process_group_ranks(caller.group)) if caller.group else ()
    _saves[job, members, path] += 1
    return f"{job}/{_saves[job, members, path]}"
