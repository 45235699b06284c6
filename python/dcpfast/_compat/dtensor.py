"""The private parts of DTensor."""

import torch
from torch.distributed.tensor import DTensor


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """`to_local()` without its trip through autograd."""
    return tensor._local_tensor


def split_factor(placement: object) -> int:
    """Into how many groups a `_StridedShard` cuts its dimension first; 1 for a `Shard`."""
    return int(getattr(placement, "split_factor", 1))


def layout_of(tensor: DTensor) -> object:
    """Equal for two DTensors whose shards lie alike, for as long as both live."""
    spec = tensor._spec
    return id(spec.mesh), spec.placements, tensor.shape, getattr(spec, "shard_order", None)
