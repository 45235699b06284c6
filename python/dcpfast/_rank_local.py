"""Names a save with `use_collectives=False`, so that parts of two saves are never taken for one."""

import collections
import contextlib
import contextvars
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from . import _compat

_saves: collections.Counter[tuple[str, tuple[int, ...], Path]] = collections.Counter()
_given: contextvars.ContextVar[str | None] = contextvars.ContextVar("save_id", default=None)


@contextlib.contextmanager
def named(name: str | None) -> Iterator[None]:
    """For a save whose ranks have agreed on a name already, and may have lost the store."""
    token = _given.set(name)
    try:
        yield
    finally:
        _given.reset(token)


def save_id(path: Path, caller: _compat.Caller) -> str:
    """The same on every rank, with no collective: the job, and how often it has saved to `path`."""
    if (given := _given.get()) is not None:
        return given
    if caller.world_size == 1:
        return str(uuid.uuid4())
    # The first rank to ask names the job. The others get its answer without waiting for anyone.
    job = _compat.default_store().compare_set("dcpfast/job", "", str(uuid.uuid4())).decode()
    members = tuple(dist.get_process_group_ranks(caller.group)) if caller.group else ()
    _saves[job, members, path] += 1
    return f"{job}/{_saves[job, members, path]}"
