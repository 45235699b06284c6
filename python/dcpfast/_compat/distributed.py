"""The private parts of torch's process groups and stores."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def default_group() -> dist.ProcessGroup:
    return c10d._get_default_group()


def store_of(group: dist.ProcessGroup) -> Any:
    """Returns the job's store, under a prefix that only the members of `group` use."""
    return c10d._get_process_group_store(group)


def under(prefix: str, store: Any) -> Any:
    return torch._C._distributed_c10d.PrefixStore(f"dcpfast/{prefix}", store)


def local_store() -> Any:
    """Returns a store for a rank that is alone."""
    return torch._C._distributed_c10d.HashStore()


def job_timeout() -> timedelta:
    """Returns the timeout that `init_process_group` was given, or else torch's default."""
    group, timeouts = default_group(), []
    for device in group._device_types:
        # A backend need not have options.
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):
            timeouts.append(group._get_backend(device).options._timeout)
    return max(timeouts, default=dist.default_pg_timeout)


def takes_cpu_tensors(group: Any) -> bool:
    return torch.device("cpu") in group._device_types


def has_nccl(group: Any) -> bool:
    """A group that has been destroyed has not."""
    return "cuda:nccl" in c10d._world.pg_backend_config.get(group, "").split(",")


def may_use(group: Any, device: torch.device) -> bool:
    """Whether a group that `has_nccl` is known to work on the device. Else NCCL could hang."""
    return bool(group.bound_device_id == device)
