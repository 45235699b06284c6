"""Makes gloo groups of our own, beside a process group of any backend.

torch does not know of them. So only their members take part in making them, and they are freed
with their owner.
"""

import secrets
import time
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from dcpfast._compat import distributed as compat
from dcpfast.errors import NotSupported

_POLL = 0.002
_groups_made: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


def private_gloo_group(members: dist.ProcessGroup) -> tuple[Any, Any]:
    """Returns a new group, and a part of the job's store that is new too. It is a collective."""
    if dist.get_backend(members) == "mpi":
        raise NotSupported("gloo cannot connect the ranks of an MPI group, which has no store")
    number = _groups_made[members] = _groups_made.get(members, 0) + 1
    store, timeout = compat.under(f"group{number}", compat.store_of(members)), compat.job_timeout()
    rank, size = dist.get_rank(members), dist.get_world_size(members)
    # torchrun restarts the ranks on the same store, where the dead ones' addresses still are.
    name = _ask_for_name(store, timeout) if rank else _hand_out_name(store, size - 1, timeout)
    store = compat.under(name, store)
    return dist.ProcessGroupGloo(store, rank, size, timeout), store


def _ask_for_name(store: Any, timeout: timedelta) -> str:
    """No process has had this ticket before, so only a live first rank can have answered it."""
    answer = f"answer{store.add('tickets', 1)}"
    store.wait([answer], timeout)
    name: str = store.get(answer).decode()
    store.add(f"{name}/joined", 1)
    return name


def _hand_out_name(store: Any, others: int, timeout: timedelta) -> str:
    """Answers every ticket, even a dead rank's, until all the other ranks have the new name."""
    name, give_up = secrets.token_hex(8), time.monotonic() + timeout.total_seconds()
    answered = store.add("answered", 0)
    while (joined := store.add(f"{name}/joined", 0)) < others:
        if time.monotonic() > give_up:
            raise TimeoutError(f"only {joined + 1} of {others + 1} ranks came within {timeout}")
        for ticket in range(answered + 1, store.add("tickets", 0) + 1):
            store.set(f"answer{ticket}", name)
            answered = ticket
        time.sleep(_POLL)
    store.set("answered", str(answered))
    return name
