"""Makes new tensors to load into: placed like the live ones, and of the kind that was saved."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import empty as empty_dtensor

from dcpfast._compat import DTensor, accelerator
from dcpfast._compat.dtensor import sharded_like
from dcpfast._io.wrapper_reads import allocated
from dcpfast._tensors import kinds, wrappers
from dcpfast._tensors.shards import ShardFinder, sole_shard
from dcpfast.training.load.saved.contents import Saved


class Wanted(NamedTuple):
    """A saved tensor that needs memory."""

    key: str
    shape: torch.Size
    dtype: torch.dtype
    live: Any
    """What is in its place now."""
    note: str | None = None
    order: Sequence[int] | None = None
    """As in its layout."""


def new_tensor(wanted: Wanted) -> torch.Tensor:
    """Returns plain memory that is placed like the live tensor, which itself may be an alias."""
    _, shape, dtype, live, _, order = wanted
    if kinds.is_distributed(live) and live.shape == shape:
        tensor = kinds.empty_like(live, dtype)
    elif isinstance(live, DTensor) and live.dim() == len(shape):
        mesh, placements = live.device_mesh, live.placements
        tensor = empty_dtensor(shape, dtype=dtype, device_mesh=mesh, placements=placements)
    else:
        tensor = torch.empty(shape, dtype=dtype, device=device_for(wanted))
    return in_order(tensor, order or range(len(shape)))


def device_for(wanted: Wanted) -> torch.device:
    live = wanted.live
    if isinstance(live, torch.Tensor) and not kinds.is_distributed(live) and not live.is_meta:
        return live.device
    return (accelerator() if wanted.note else None) or torch.device("cpu")


def has_order(array: torch.Tensor, order: Sequence[int]) -> bool:
    is_row_major = [*order] == sorted(order)
    return (array if is_row_major else array.permute([*order])).is_contiguous()


def in_order(empty: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Returns it, or one like it, with its dimensions in that order in memory."""
    if (local := sole_shard(empty)) is None or has_order(local, order):
        return empty
    local = torch.empty_permuted(local.shape, [*order], dtype=local.dtype, device=local.device)
    if not isinstance(empty, DTensor):
        return local
    mesh, shape = empty.device_mesh, empty.shape
    stride = torch.empty_permuted(shape, [*order], device="meta").stride()
    return DTensor.from_local(local, mesh, empty.placements, shape=shape, stride=stride)


class AsSaved(NamedTuple):
    tensor: torch.Tensor
    is_filled: bool = False
    lost_class: str | None = None
    """The saved class, if `tensor` is plain because that class cannot be resharded."""


def as_saved(saved: Saved, key: str, plain: torch.Tensor, device: torch.device) -> AsSaved:
    """Returns a tensor with the shards of `plain`, of the class that was saved under `key`."""
    shards = ShardFinder().shards(key, plain)[1]
    parts = saved.parts_of(key, shards)
    chunks = [part.chunk for part in parts if part is not None and not kinds.is_array(part.chunk)]
    if not chunks:
        return AsSaved(plain)
    first, local, is_filled = chunks[0], None, False
    if sole_shard(plain) is not None and [*map(type, chunks)] == [type(first)] * len(parts):
        shape = shards[0].box.sizes
        if kinds.is_wrapper(first):
            outline = wrappers.joined(key, shape, [*filter(None, parts)])
            local = None if outline is None else allocated(outline, device)
        elif len(parts) == 1 and first.shape == shape:
            local, is_filled = first.detach().to(device), True
    if local is None:
        return AsSaved(plain, lost_class=type(first).__name__)
    return AsSaved(sharded_like(plain, local) if isinstance(plain, DTensor) else local, is_filled)
