"""Everything that touches a private name of torch, or depends on its version."""

import copy
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint.filesystem import _StorageInfo, _StoragePrefix
from torch.distributed.tensor import DTensor

from .boxed import Boxed

__all__ = ["Boxed", "DTensor", "ShardedTensor"]


def storage_info(file: str, offset: int, length: int, compressed: bool) -> Any:
    info = _StorageInfo(file, offset, length)
    if compressed:
        info.transform_descriptors = ["stream.zstd/1"]
    return info


def rank_prefix(rank: int) -> Any:
    """A save plan's `storage_data` as the stock writer makes it, since plans are cached."""
    return _StoragePrefix(f"__{rank}_")


def rank_of_prefix(storage_data: object) -> int | None:
    digits = storage_data.prefix.strip("_") if isinstance(storage_data, _StoragePrefix) else ""
    return int(digits) if digits.isdecimal() else None


class Caller(NamedTuple):
    """The ranks that take part in a `dcp.save` or a `dcp.load`."""

    rank: int
    world_size: int
    group: dist.ProcessGroup | None
    planner: object = None


def dcp_caller() -> Caller | None:
    """The `dcp.save` or `dcp.load` that is setting up the calling writer or reader, if any.

    DCP tells them neither its process group nor its world size nor its planner, so this looks at
    its frame.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "local_step" and module.startswith("torch.distributed.check"):
            world = frame.f_locals.get("distW")
            if world is not None:
                planner = frame.f_locals.get("planner")
                return Caller(world.rank, world.get_world_size(), world.group, planner)
        frame = frame.f_back
    return None


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def settled(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or the result of the collective that it stands for."""
    return tensor.wait() if type(tensor) is AsyncCollectiveTensor else tensor


def version_of(tensor: torch.Tensor) -> int:
    """Grows with each change in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def storage_users(tensor: torch.Tensor) -> int:
    """Grows by one with each tensor that views the same memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def accelerator_in_use() -> bool:
    """Whether pinning memory is possible without starting a device that this process left alone."""
    device = torch._C._get_accelerator()
    started = getattr(getattr(torch, device.type, None), "is_initialized", None)
    return device.type != "cpu" and started is not None and bool(started())


def with_local_tensors(
    tensor: DTensor | ShardedTensor | Boxed, replace: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """The same distributed tensor over other local tensors, made with no collective."""
    if isinstance(tensor, DTensor):
        return DTensor(replace(tensor._local_tensor), tensor._spec, requires_grad=False)
    if isinstance(tensor, Boxed):
        boxes = {offsets: replace(box) for offsets, box in tensor.boxes.items()}
        return Boxed(tensor.shape, tensor.dtype, boxes)
    metadata = tensor.metadata()
    twin: Any = torch.Tensor._make_wrapper_subclass(
        type(tensor), metadata.size, dtype=metadata.tensor_properties.dtype
    )
    twin.__dict__.update(tensor.__dict__)
    twin._local_shards = [copy.copy(shard) for shard in tensor.local_shards()]
    for shard in twin._local_shards:
        shard.tensor = replace(shard.tensor)
    return twin  # type: ignore[no-any-return]
